import asyncio
import os
import threading
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from meanflow_serve import MeanFlowError
from meanflow_serve.errors import StallTimeoutError
from meanflow_serve.system import deadlines, processes
from meanflow_serve.system.processes import UnexpectedChildError


def count_runs_until_failure_limit(monkeypatch, lifetimes, restart_seconds=0, error=MeanFlowError):
    """Returns the run count. Each run fails after the next of `lifetimes`, or else at once."""
    clock, runs = SimpleNamespace(now=0, monotonic=lambda: clock.now), []
    monkeypatch.setattr(processes, "time", clock)

    async def run():
        clock.now += lifetimes[len(runs)] if len(runs) < len(lifetimes) else 0
        runs.append(clock.now)
        assert len(runs) < 100
        raise error("It died.")

    async def restart():
        clock.now += restart_seconds

    with pytest.raises(MeanFlowError, match=r"Giving up after 5 consecutive failures\. It died\."):
        asyncio.run(processes.run_with_restarts(run, "Again.", restart))
    return len(runs)


def test_stable_run_resets_failure_count(monkeypatch):
    assert count_runs_until_failure_limit(monkeypatch, []) == 5
    assert count_runs_until_failure_limit(monkeypatch, [0, 0, 0, 60]) == 8


def test_restart_time_does_not_count_as_uptime(monkeypatch):
    assert count_runs_until_failure_limit(monkeypatch, [], restart_seconds=600) == 5


def test_unexpected_child_error_triggers_restart(monkeypatch):
    assert count_runs_until_failure_limit(monkeypatch, [], error=UnexpectedChildError) == 5


def call_through_asyncio(function, description):
    return asyncio.run(processes.run_in_child(function, description, enforce_deadline=True))


@pytest.mark.parametrize("call", [processes.call_in_child, call_through_asyncio])
def test_stalled_child_is_killed(call, monkeypatch):
    monkeypatch.setattr(deadlines, "STALL_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(processes, "CHECK_INTERVAL_SECONDS", 0.05)
    children = psutil.Process().children()
    with pytest.raises(StallTimeoutError, match="The child has hung"):
        call(partial(time.sleep, 600), "The child")
    assert set(psutil.Process().children()) <= set(children)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (partial(len, 1), UnexpectedChildError, "The child raised TypeError"),
        (threading.Lock, UnexpectedChildError, "cannot pickle"),
        (partial(os.stat, ""), FileNotFoundError, "No such file"),
        (partial(os._exit, 3), MeanFlowError, "The child ended with status 3"),
    ],
)
def test_child_failure_raises_in_parent(function, error, message):
    with pytest.raises(error, match=message) as exc_info:
        processes.call_in_child(function, "The child")
    assert isinstance(exc_info.value, MeanFlowError) == (error is MeanFlowError)


def test_call_in_child_works_inside_running_event_loop():
    async def get_child_result():
        return processes.call_in_child(partial(len, bytes(2**20)), "The child")

    assert asyncio.run(get_child_result()) == 2**20
