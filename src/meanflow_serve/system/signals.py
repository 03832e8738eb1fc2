"""The signals that request a graceful shutdown."""

import signal


def get_stop_signals() -> list[signal.Signals]:
    """Returns SIGINT, SIGTERM, and SIGHUP unless it is ignored, as under `nohup`."""
    sighup = getattr(signal, "SIGHUP", None)  # not defined on Windows
    optional_signals = [sighup] if sighup and signal.getsignal(sighup) != signal.SIG_IGN else []
    return [signal.SIGINT, signal.SIGTERM, *optional_signals]
