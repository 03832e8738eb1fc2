"""Private directories, and a cleaner process that removes them even if the server is killed."""

import os
import secrets
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from meanflow_serve.errors import MeanFlowError
from meanflow_serve.system.host import SHARED_MEMORY_DIRECTORY
from meanflow_serve.system.processes import start_python_module

STATUS_DEAD = psutil.STATUS_ZOMBIE


@contextmanager
def reserve_private_directories(*parents: Path) -> Iterator[list[Path]]:
    """Yields a unique path in each of `parents`, which a cleaner process removes on exit.

    The cleaner also kills any Triton that runs from the first path. It waits for EOF on its stdin,
    which occurs even if this process is killed.
    """
    name = f"meanflow-{secrets.token_hex(6)}"
    directories = [parent / name for parent in parents]
    with start_python_module(__name__) as cleaner:
        assert cleaner.stdin is not None
        cleaner.stdin.write(b"\0".join(map(os.fsencode, directories)))
        cleaner.stdin.flush()
        yield directories


def create_private_directory(directory: Path) -> Path:
    """Creates `directory` with mode 0700 if it is missing. Raises if another user owns it."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    if directory.lstat().st_uid != os.getuid():
        raise MeanFlowError(f"{directory} is owned by another user. Restart the server.")
    return directory


def kill_triton(directory: Path) -> None:
    """Kills the Triton that runs from `directory` and its workers, and frees its shared memory."""
    processes = [
        process
        for process in psutil.process_iter(["name", "cmdline"])
        if str(process.info["name"]).startswith(("tritonserver", "triton_python"))
        and any(f"{directory}/" in argument for argument in process.info["cmdline"] or [])
    ]
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(os.getpgid(process.pid), signal.SIGKILL)
    # Polls the status, since `wait` can hang in a container whose init does not reap orphans.
    deadline = time.monotonic() + 5
    while set(map(get_process_status, processes)) - {STATUS_DEAD} and time.monotonic() < deadline:
        time.sleep(0.01)
    for region in SHARED_MEMORY_DIRECTORY.glob(f"{directory.name}_*"):
        region.unlink(missing_ok=True)


def get_process_status(process: psutil.Process) -> str:
    """Returns the psutil status of `process`, or STATUS_DEAD if it no longer exists."""
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return STATUS_DEAD


def _run_cleaner() -> None:
    # A service manager signals all processes at once, and the cleaner must outlive the others.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    directories = [Path(os.fsdecode(name)) for name in sys.stdin.buffer.read().split(b"\0") if name]
    if directories:
        kill_triton(directories[0])
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    _run_cleaner()
