"""Detects new exports in a served repository, and tracks failed updates and their retries."""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from meanflow_serve.errors import MeanFlowError
from meanflow_serve.protocol.info import is_public_model
from meanflow_serve.repository import CONFIG_FILE, ExportedModel
from meanflow_serve.server.triton.staging import StagedModel

log = logging.getLogger(__name__)

RETRY_INTERVAL_SECONDS = 5


class UpdateTracker:
    def __init__(self, repository: Path, failed_updates_directory: Path) -> None:
        self.repository, self._failed_updates_directory = repository, failed_updates_directory
        # Maps an ensemble directory to its file signatures, or its read error, at the last attempt.
        self._attempted_states: dict[Path, object] = {}
        self._retried_models: set[ExportedModel] = set()
        self._retry_times: dict[ExportedModel, float] = {}  # in time.monotonic() seconds

    def find_update(self, live_models: Mapping[str, StagedModel]) -> ExportedModel | None:
        """Returns an export that is not live, once per change of its files or scheduled retry."""
        for marker in self._failed_updates_directory.glob("*"):
            if not (self.repository / marker.name / CONFIG_FILE).exists():
                self.set_update_status(marker.name, failed=False)
        for config_path in sorted(self.repository.glob(f"*/{CONFIG_FILE}")):
            directory = config_path.parent
            if not is_public_model(directory.name):  # a stage, or an export in progress
                continue
            try:
                model = _load_export(directory, _get_file_signature(config_path))
                if model is None or model in (
                    staged.placement.model for staged in live_models.values()
                ):
                    self._attempted_states.pop(directory, None)
                    self.set_update_status(directory.name, failed=False)
                elif self._record_state(
                    directory, _get_export_state(model)
                ) or self._consume_due_retry(model):
                    return model
            except (MeanFlowError, OSError) as error:
                if self._record_state(directory, str(error)):
                    self.set_update_status(directory.name, failed=True)
                    log.error("Not loading %s. %s", directory, error)
        return None

    def set_update_status(self, name: str, failed: bool) -> None:
        """Creates or removes the marker file that the gateway processes report as a metric."""
        with suppress(OSError):
            if failed:
                self._failed_updates_directory.mkdir(exist_ok=True)
                (self._failed_updates_directory / name).touch()
            else:
                (self._failed_updates_directory / name).unlink()

    def retry_once(self, model: ExportedModel) -> None:
        """Retries an export that was loading when Triton failed. Only once: it may be the cause."""
        if model not in self._retried_models:
            self._retried_models.add(model)
            self._attempted_states.pop(model.ensemble_directory, None)

    def schedule_retry(self, model: ExportedModel) -> bool:
        """Schedules a retry after RETRY_INTERVAL_SECONDS. Returns whether it is the first retry."""
        is_first = model not in self._retry_times
        self._retry_times[model] = time.monotonic() + RETRY_INTERVAL_SECONDS
        return is_first

    def _consume_due_retry(self, model: ExportedModel) -> bool:
        if is_due := time.monotonic() > self._retry_times.get(model, math.inf):
            self._retry_times[model] = math.inf
        return is_due

    def _record_state(self, directory: Path, state: object) -> bool:
        """Stores `state`, and returns whether it differs from the last attempt's."""
        has_changed = self._attempted_states.get(directory) != state
        self._attempted_states[directory] = state
        return has_changed


@lru_cache(maxsize=256)
def _load_export(directory: Path, file_signature: object) -> ExportedModel | None:
    """Parses an ensemble's config. `file_signature` only invalidates the cached result."""
    return ExportedModel.from_directory(directory)


def _get_file_signature(path: Path) -> object:
    stat = path.stat()
    return path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _get_export_state(model: ExportedModel) -> object:
    return model, [
        _get_file_signature(path)
        for stage in model.stage_directories
        for path in sorted(stage.rglob("*"))
    ]
