"""Runs a server's main coroutine until a stop signal arrives."""

import asyncio
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import uvicorn

from meanflow_serve.system.signals import get_stop_signals


def run_until_signal(main: Coroutine[Any, Any, None]) -> None:
    """Runs `main` until a stop signal cancels it. A second signal interrupts its cleanup."""
    config = uvicorn.Config(app="", log_config=None)
    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        loop = runner.get_loop()
        task = loop.create_task(main)
        received_sighup = False

        def handle_signal(signal_number: int, _: object) -> None:
            nonlocal received_sighup
            # A closing terminal and its shell each send SIGHUP, so repeats are ignored.
            if signal_number not in (signal.SIGINT, signal.SIGTERM):
                if received_sighup:
                    return
                received_sighup = True
            if not task.done():
                loop.call_soon_threadsafe(task.cancel)

        for signal_number in get_stop_signals():
            signal.signal(signal_number, handle_signal)
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)
