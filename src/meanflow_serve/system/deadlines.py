"""Deadlines for operations that may hang. Time during which the host is suspended is excluded.

Loading or validating a model can take many minutes, so a fixed timeout must be long. A hung
process usually uses no CPU time, which is detected much sooner.
"""

import asyncio
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from meanflow_serve.errors import StallTimeoutError

CHECK_INTERVAL_SECONDS = 1.0
# An operation has stalled if it uses less than this fraction of one core for this many seconds.
MIN_CPU_UTILIZATION, STALL_TIMEOUT_SECONDS = 0.02, 60


class Stopwatch:
    """Measures elapsed time, excluding suspension. Read it every CHECK_INTERVAL_SECONDS or less."""

    def __init__(self) -> None:
        self._elapsed_seconds, self._last_read_time = 0.0, time.monotonic()

    def get_elapsed_seconds(self) -> float:
        now = time.monotonic()
        # A longer gap between two reads means that the process was suspended.
        self._elapsed_seconds += min(now - self._last_read_time, 1.5 * CHECK_INTERVAL_SECONDS)
        self._last_read_time = now
        return self._elapsed_seconds


class Deadline:
    """Expires after `timeout_seconds`, or when `get_pids()` and their descendants stall."""

    def __init__(
        self, description: str, timeout_seconds: float, get_pids: Callable[[], Collection[int]]
    ) -> None:
        self._description = description
        self._timeout_seconds = timeout_seconds
        self._get_pids = get_pids
        self._stopwatch = Stopwatch()
        self._last_progress_time = self._last_cpu_seconds = 0.0

    def check(self) -> None:
        """Raises StallTimeoutError if it has expired. Call it every CHECK_INTERVAL_SECONDS."""
        now, cpu_seconds = self._stopwatch.get_elapsed_seconds(), _get_cpu_seconds(self._get_pids())
        if abs(cpu_seconds - self._last_cpu_seconds) >= MIN_CPU_UTILIZATION * STALL_TIMEOUT_SECONDS:
            self._last_progress_time, self._last_cpu_seconds = now, cpu_seconds
        if now - self._last_progress_time > STALL_TIMEOUT_SECONDS:
            raise StallTimeoutError(
                f"{self._description} has hung: no CPU activity for {STALL_TIMEOUT_SECONDS:g} s."
            )
        if now > self._timeout_seconds:
            raise StallTimeoutError(
                f"{self._description} has hung: timed out after {self._timeout_seconds:.0f} s."
            )

    async def watch(self) -> None:
        """Raises StallTimeoutError when the deadline expires, and never returns."""
        while True:
            await asyncio.sleep(CHECK_INTERVAL_SECONDS)
            self.check()


def _get_cpu_seconds(pids: Collection[int]) -> float:
    """Returns the total CPU time of the processes `pids` and all their descendants."""
    import psutil  # imported lazily: the light client uses Stopwatch and does not install psutil

    processes, cpu_seconds = [], 0.0
    for pid in pids:
        with suppress(psutil.Error):
            processes += [root := psutil.Process(pid), *root.children(recursive=True)]
    for process in processes:
        with suppress(psutil.Error):
            cpu_seconds += sum(process.cpu_times()[:4])  # user and system, with reaped children's
    return cpu_seconds
