import os
from types import SimpleNamespace

import pytest

from meanflow_serve.errors import StallTimeoutError
from meanflow_serve.system import deadlines


def count_checks_until_timeout(monkeypatch, get_interval_seconds, cpu_seconds_per_check):
    """Returns the number of checks that pass under a 600 s deadline, and the error message."""
    clock = SimpleNamespace(now=0, check_count=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(deadlines, "time", clock)
    monkeypatch.setattr(
        deadlines, "_get_cpu_seconds", lambda _: clock.check_count * cpu_seconds_per_check
    )
    deadline = deadlines.Deadline("It", 600, list)
    with pytest.raises(StallTimeoutError) as exc_info:
        while clock.check_count < 1000:
            clock.now += get_interval_seconds(clock.check_count)
            deadline.check()
            clock.check_count += 1
    return clock.check_count, str(exc_info.value)


def test_deadline_uses_full_timeout_when_busy_and_stall_timeout_when_idle(monkeypatch):
    assert count_checks_until_timeout(monkeypatch, lambda _: 1, 0.05) == (
        600,
        "It has hung: timed out after 600 s.",
    )
    assert count_checks_until_timeout(monkeypatch, lambda _: 1, 0.001)[0] == 60


def test_deadline_excludes_suspended_time(monkeypatch):
    assert (
        count_checks_until_timeout(monkeypatch, lambda check: 30_000 if check == 5 else 1, 0)[0]
        >= 59
    )


def test_cpu_time_includes_descendants():
    process_seconds, parent_tree_seconds = (
        deadlines._get_cpu_seconds([pid]) for pid in (os.getpid(), os.getppid())
    )
    assert (
        parent_tree_seconds >= process_seconds >= os.times().user - 0.5
        and deadlines._get_cpu_seconds([]) == 0
    )
