"""Worker processes that isolate the threads and memory of each benchmarked implementation."""

import multiprocessing
import os
import signal
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress


@contextmanager
def start_worker() -> Iterator[tuple[ProcessPoolExecutor, int]]:
    """Yields a single-process pool and its PID. Kills it on exit, as it may still be compiling."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pid = pool.submit(os.getpid).result()
        try:
            yield pool, pid
        finally:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
