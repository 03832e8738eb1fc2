"""Detects a dead or hung Triton or worker process, which Triton's readiness does not report."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

import psutil

from meanflow_serve.clients.connection import Connection
from meanflow_serve.errors import MeanFlowError, Unavailable
from meanflow_serve.server.admission import BacklogTable
from meanflow_serve.server.triton.cleanup import STATUS_DEAD, get_process_status
from meanflow_serve.server.triton.process import TritonProcess
from meanflow_serve.server.triton.staging import StagedModel
from meanflow_serve.system.deadlines import Stopwatch
from meanflow_serve.system.tasks import run_until_first_completed, sleep_excluding_suspend

POLL_INTERVAL_SECONDS = 0.25
STOPPED_TIMEOUT_SECONDS = 3  # longer than a profiler suspends a process
# A model has hung if no request completes for the longer of these two durations.
STALL_TIMEOUT_BATCHES, MIN_STALL_TIMEOUT_SECONDS = 10, 5


async def count_completed_requests(connection: Connection, staged: StagedModel) -> int | None:
    """Returns the requests that have left the last stage, or None if the model was replaced."""
    if not (last_stage := (await connection.get_statistics()).get(staged.stage_names[-1])):
        return None
    return last_stage.inference_stats.success.count + last_stage.inference_stats.fail.count


async def watch_processes(triton: TritonProcess, live_models: Mapping[str, StagedModel]) -> None:
    """Raises when Triton or a worker exits or stays stopped. `live_models` may change."""
    workers: dict[str, list[psutil.Process]] = {}
    stopwatch = Stopwatch()
    last_healthy_time = 0.0
    while True:
        triton.check_alive()
        workers = {
            name: workers[name] if name in workers else triton.find_workers(name)
            for staged in live_models.values()
            for name in staged.stage_names
        }
        now, stopped_stage = stopwatch.get_elapsed_seconds(), None
        for stage, processes in workers.items():
            statuses = set(map(get_process_status, processes))
            if STATUS_DEAD in statuses:
                raise MeanFlowError(f"The worker of {stage} died.")
            stopped_stage = stage if psutil.STATUS_STOPPED in statuses else stopped_stage
        if stopped_stage is None:
            last_healthy_time = now
        elif now > last_healthy_time + STOPPED_TIMEOUT_SECONDS:
            raise MeanFlowError(f"The worker of {stopped_stage} is stopped.")
        await asyncio.sleep(POLL_INTERVAL_SECONDS)


async def watch_progress(
    connection: Connection, live_models: Mapping[str, StagedModel], backlog: BacklogTable
) -> None:
    """Raises when a model hangs, or Triton is unavailable in two consecutive checks."""
    was_unavailable = False
    while True:
        try:
            for staged in list(live_models.values()):
                await _check_progress(connection, staged, backlog)
            was_unavailable = False
        except Unavailable as error:
            if was_unavailable:  # a single failure may be the host resuming from suspend
                raise MeanFlowError(f"Triton is not responding. {error}") from error
            was_unavailable = True
            await sleep_excluding_suspend(2 * POLL_INTERVAL_SECONDS)


async def _check_progress(
    connection: Connection, staged: StagedModel, backlog: BacklogTable
) -> None:
    """Raises if the model has hung.

    If requests are pending and none completes, their own process may be what has stopped, so this
    sends a canary request.
    """
    completed_count = await count_completed_requests(connection, staged)
    has_pending = backlog.get_backlog(staged.info.name) > 0
    await asyncio.sleep(1 + 2 * staged.info.batch_seconds * has_pending)

    async def has_progressed() -> bool:
        count = await count_completed_requests(connection, staged)
        return count is None or count != completed_count

    if not has_pending or await has_progressed():
        return
    timeout = max(MIN_STALL_TIMEOUT_SECONDS, STALL_TIMEOUT_BATCHES * staged.info.batch_seconds)

    async def wait_for_completion() -> None:
        with suppress(MeanFlowError):
            await connection.generate(staged.private_copy.ensemble_directory.name, [0], [0])
        while not await has_progressed():
            await asyncio.sleep(POLL_INTERVAL_SECONDS)

    await run_until_first_completed(wait_for_completion(), sleep_excluding_suspend(timeout))
    if not await has_progressed():
        raise MeanFlowError(f"{staged.info.name} has hung: no response for {timeout:.0f} s.")
