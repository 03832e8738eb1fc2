"""Supervises Triton: validates loaded models, restarts it on failure, and applies updates."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from meanflow_serve.clients.connection import Connection
from meanflow_serve.errors import (
    InsufficientSpaceError,
    MeanFlowError,
    StallTimeoutError,
    Unavailable,
    summarize_error,
)
from meanflow_serve.repository import ExportedModel
from meanflow_serve.server import limits
from meanflow_serve.server.admission import BacklogTable
from meanflow_serve.server.settings import (
    DRAIN_TIMEOUT_SECONDS,
    ServerSettings,
    format_local_address,
)
from meanflow_serve.server.triton import watchdog
from meanflow_serve.server.triton.directories import TritonDirectories
from meanflow_serve.server.triton.full_parity import require_full_parity
from meanflow_serve.server.triton.installation import TritonInstallation
from meanflow_serve.server.triton.placement import Placement
from meanflow_serve.server.triton.process import TritonProcess
from meanflow_serve.server.triton.smoke_check import EngineRejectedError, run_smoke_check
from meanflow_serve.server.triton.staging import StagedModel
from meanflow_serve.server.triton.storage import TritonStorage
from meanflow_serve.server.triton.updates import UpdateTracker
from meanflow_serve.system.deadlines import Deadline
from meanflow_serve.system.processes import UnexpectedChildError, run_in_child, run_with_restarts
from meanflow_serve.system.tasks import (
    run_periodically,
    run_to_completion,
    run_until_first_completed,
)

log = logging.getLogger(__name__)

PlaceModel = Callable[[ExportedModel], Placement]

LOAD_POLL_INTERVAL_SECONDS = 0.05
UPDATE_POLL_INTERVAL_SECONDS = 0.5
FILE_CHECK_INTERVAL_SECONDS = 1
RESTART_DELAY_SECONDS = 0.5
MAX_TRITON_POLL_DELAY_SECONDS = 1.5  # Triton detects a change in its repository within this time


@asynccontextmanager
async def supervise_triton(
    installation: TritonInstallation,
    directories: TritonDirectories,
    placements: list[Placement],
    settings: ServerSettings,
    backlog: BacklogTable,
) -> AsyncIterator["TritonSupervisor"]:
    """Yields a supervisor once all models are validated. Drains and stops Triton on exit."""
    supervisor = TritonSupervisor(installation, directories, settings, backlog)
    async with aclosing(supervisor.connection):
        with supervisor.storage.translate_write_errors():
            for placement in placements:
                staged = supervisor.staging.add_model(placement)
                supervisor.live_models[staged.info.name] = staged
        await supervisor.start()
        try:
            yield supervisor
        finally:
            await supervisor.stop()


class TritonSupervisor:
    triton: TritonProcess

    def __init__(
        self,
        installation: TritonInstallation,
        directories: TritonDirectories,
        settings: ServerSettings,
        backlog: BacklogTable,
    ) -> None:
        self.connection = Connection(
            format_local_address(settings.host, settings.grpc_port),
            unix_socket=directories.socket_address,
        )
        self.storage = TritonStorage(installation, directories)
        self._backlog, self._max_queue = backlog, settings.max_queue
        self.staging = self.storage.staging
        self.live_models: dict[str, StagedModel] = {}
        self._installation, self._directories = installation, directories

    async def start(self) -> None:
        """Starts Triton, and publishes the models once all have passed validation."""
        with self.storage.translate_write_errors():
            await run_to_completion(asyncio.to_thread(self.storage.prepare_files, self.live_models))
            self.triton = TritonProcess(self._installation, self._directories)
        try:
            deadline = self._create_load_deadline(self.live_models.values())
            await run_until_first_completed(
                self._validate_and_publish_models(), self._watch_for_exit(), deadline.watch()
            )
        except BaseException as error:
            self.triton.kill()
            for staged in self.live_models.values():
                # Triton's error message contains the name of the stage that failed.
                if staged.private_copy.engine_directory.name in str(error):
                    raise EngineRejectedError(staged.placement, str(error)) from error
            raise
        self.triton.is_serving = True

    async def _check_files(self) -> None:
        if not self.storage.is_intact(self.live_models):
            raise MeanFlowError(f"Files were removed from {self._directories.storage_directory}.")

    def _create_load_deadline(self, models: Collection[StagedModel]) -> Deadline:
        """Returns a deadline, starting now, for loading and validating `models`."""
        timeout_seconds = sum(
            limits.compute_load_timeout(staged.info, staged.file_bytes) for staged in models
        )
        stage_names = [name for staged in models for name in staged.stage_names]
        get_pids = partial(
            self.triton.get_stage_pids,
            stage_names,
            any(staged.uses_native_backend for staged in models),
        )
        engine_names = ", ".join(staged.private_copy.engine_directory.name for staged in models)
        return Deadline(f"Loading {engine_names}", timeout_seconds, get_pids)

    async def _validate_and_publish_models(self) -> None:
        throughputs = [await self._validate_model(staged) for staged in self.live_models.values()]
        for staged, images_per_second in zip(self.live_models.values(), throughputs, strict=True):
            self._publish_model(staged, images_per_second)
        for staged in self.live_models.values():
            await self._wait_until_published(staged)

    def _publish_model(self, staged: StagedModel, images_per_second: float) -> None:
        """Sets the queue limits from the measured throughput, and lets clients call the model."""
        info = staged.info
        info.images_per_second = float(f"{images_per_second:.4g}")
        info.max_queue = self._max_queue or limits.compute_queue_length(info)
        self._backlog.set_limits(info, info.max_queue)
        with self.storage.translate_write_errors():
            self.staging.publish_model(staged, {*self.live_models, info.name})

    async def _watch_for_exit(self) -> None:
        while True:
            self.triton.check_alive()
            await asyncio.sleep(LOAD_POLL_INTERVAL_SECONDS)

    async def _validate_model(self, staged: StagedModel) -> float:
        """Waits for Triton to load `staged`, validates it, and returns its images per second."""
        names = [directory.name for directory in staged.directories]
        while True:
            with suppress(Unavailable):
                index = await self.connection.get_repository_index()
                entries = [index[name] for name in names if name in index]
                if [entry.state for entry in entries] == ["READY"] * len(names):
                    break
                for entry in entries:
                    if entry.state == "UNAVAILABLE":
                        cause = summarize_error(MeanFlowError(entry.reason))
                        raise MeanFlowError(f"Triton cannot load {entry.name}: {cause}")
                self.triton.check_configs_accepted(names)
            await asyncio.sleep(LOAD_POLL_INTERVAL_SECONDS)
        images_per_second = await run_smoke_check(self.connection, staged)
        await require_full_parity(self.connection, staged, str(self._installation))
        return images_per_second

    async def _wait_until_published(self, staged: StagedModel) -> None:
        while True:
            with suppress(Unavailable):
                config = await self.connection.get_model_config(staged.info.name)
                if config.ensemble_scheduling.step[0].model_name == staged.stage_names[0]:
                    return
            await asyncio.sleep(LOAD_POLL_INTERVAL_SECONDS)

    async def run(self, repository: Path | None, place_model: PlaceModel) -> None:
        """Serves until canceled, or until Triton reaches the limit on consecutive failures.

        New exports in `repository` are loaded on the devices that `place_model` selects.
        """
        updates = repository and UpdateTracker(
            repository, self._directories.failed_updates_directory
        )
        restart_failed = False

        async def watch_for_failure() -> None:
            monitors = [
                watchdog.watch_processes(self.triton, self.live_models),
                watchdog.watch_progress(self.connection, self.live_models, self._backlog),
                run_periodically(FILE_CHECK_INTERVAL_SECONDS, self._check_files),
            ]
            if updates:
                monitors.append(
                    run_periodically(
                        UPDATE_POLL_INTERVAL_SECONDS,
                        partial(self._apply_update, updates, place_model),
                    )
                )
            try:
                await run_until_first_completed(*monitors)
            except MeanFlowError:
                self.triton.kill()
                raise

        async def restart_triton() -> None:
            nonlocal restart_failed
            await asyncio.sleep(RESTART_DELAY_SECONDS)
            # If the live models no longer load, a newer export may.
            if restart_failed and updates and (model := updates.find_update(self.live_models)):
                self.live_models[model.ensemble_directory.name] = await self._stage_model(
                    model, place_model
                )
            restart_failed = True
            await self.start()
            restart_failed = False
            log.info("Triton is serving again.")

        await run_with_restarts(watch_for_failure, "Restarting Triton.", restart_triton)

    async def _apply_update(self, updates: UpdateTracker, place_model: PlaceModel) -> None:
        """Switches to a new export, if there is one."""
        if not (model := await asyncio.to_thread(updates.find_update, dict(self.live_models))):
            return
        name, staged = model.ensemble_directory.name, None
        try:
            staged = await self._stage_model(model, place_model)
            await self._switch_model(staged)
        except InsufficientSpaceError as error:
            updates.set_update_status(name, failed=True)
            if updates.schedule_retry(model):
                log.error("The update of %s is postponed until space is free. %s", name, error)
        except (MeanFlowError, OSError, UnexpectedChildError) as error:
            updates.set_update_status(name, failed=True)
            # A hung load blocks all later loads, so Triton must be restarted.
            if staged and isinstance(error, StallTimeoutError):
                if not any(map(self.triton.find_workers, staged.stage_names)):
                    updates.retry_once(model)  # Triton may have hung before it loaded this model
                raise MeanFlowError(f"Not switching to the new {name}. {error}") from error
            if not self.storage.is_intact(self.live_models):  # deleted files caused the failure
                updates.schedule_retry(model)
            log.error("Not switching to the new %s. %s", name, error)
        except asyncio.CancelledError:
            updates.retry_once(model)
            raise

    async def _stage_model(self, model: ExportedModel, place_model: PlaceModel) -> StagedModel:
        placement = await run_in_child(
            partial(place_model, model), "Preparing the model", enforce_deadline=True
        )
        with self.storage.translate_write_errors():
            return await run_to_completion(asyncio.to_thread(self.staging.add_model, placement))

    async def _switch_model(self, staged: StagedModel) -> None:
        """Validates `staged` while the old model serves, then moves the public name to it."""
        log.info("Loading %s.", staged.placement.model.engine_directory.stem)
        old_model = self.live_models.get(staged.info.name)

        async def load_model() -> None:
            try:
                self._publish_model(staged, await self._validate_model(staged))
            except MeanFlowError:
                with suppress(Unavailable):  # the watchdog handles an unavailable Triton
                    await self._wait_for_pending_loads(staged)
                self.staging.remove_model(staged)
                raise
            self.live_models[staged.info.name] = staged
            await self._wait_until_published(staged)

        await run_until_first_completed(load_model(), self._create_load_deadline([staged]).watch())
        log.info("Now serving %s, with fingerprint %s.", staged.info, staged.info.fingerprint)
        if old_model:
            with suppress(Unavailable):  # the watchdog handles an unavailable Triton
                await self._wait_until_drained(old_model)
            await run_to_completion(asyncio.to_thread(self.staging.remove_model, old_model))

    async def _wait_for_pending_loads(self, staged: StagedModel) -> None:
        """Waits until no stage is loading, since Triton hangs if its files are deleted mid-load."""
        is_loading = True
        while is_loading:
            await asyncio.sleep(MAX_TRITON_POLL_DELAY_SECONDS)
            index = await self.connection.get_repository_index()
            is_loading = any(
                index[name].state == "LOADING" for name in staged.stage_names if name in index
            )

    async def _wait_until_drained(self, replaced: StagedModel) -> None:
        """Waits until no request is pending, or `replaced` completes none for two batches."""
        previous_count = None
        while self._backlog.get_backlog(replaced.info.name):
            count = await watchdog.count_completed_requests(self.connection, replaced)
            if count == previous_count:
                return
            previous_count = count
            await asyncio.sleep(MAX_TRITON_POLL_DELAY_SECONDS + 2 * replaced.info.batch_seconds)

    async def stop(self) -> None:
        """Drains the queues first, since a stopping Triton fails the requests that reach it."""
        try:
            if self.triton.is_serving:
                for name in self.live_models:
                    self._backlog.close_queue(name)
                with suppress(TimeoutError):
                    async with asyncio.timeout(DRAIN_TIMEOUT_SECONDS):
                        while any(map(self._backlog.get_backlog, self.live_models)):
                            await asyncio.sleep(LOAD_POLL_INTERVAL_SECONDS)
                await self.triton.stop()
        finally:
            self.triton.kill()
