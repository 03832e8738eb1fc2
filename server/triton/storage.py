"""Writes Triton's model and backend files, detects their deletion, and restores them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from meanflow_serve.errors import MeanFlowError, translate_disk_full_errors
from meanflow_serve.repository import CONFIG_FILE
from meanflow_serve.server.triton.directories import TritonDirectories
from meanflow_serve.server.triton.installation import TritonInstallation
from meanflow_serve.server.triton.staging import DISK_FULL_HINT, StagedModel, StagingRepository


class TritonStorage:
    def __init__(self, installation: TritonInstallation, directories: TritonDirectories) -> None:
        self._installation, self._directories = installation, directories
        self._backend_paths: list[Path] = []
        with self.translate_write_errors():
            directories.create()  # a temporary file cleaner may have run during a long export
            self.staging = StagingRepository(directories.storage_link, installation)
            self.prepare_files({})

    @contextmanager
    def translate_write_errors(self) -> Iterator[None]:
        """Converts a failed write to the temporary directory into a MeanFlowError."""
        try:
            with translate_disk_full_errors(
                self._directories.storage_directory.parent, DISK_FULL_HINT
            ):
                yield
        except OSError as error:
            raise MeanFlowError(str(error)) from error

    def prepare_files(self, live_models: Mapping[str, StagedModel]) -> None:
        """Writes any missing file that a new Triton process needs."""
        self._directories.create()
        self.staging.reset_to_models(live_models.values())
        if not (self._backend_paths and all(map(Path.exists, self._backend_paths))):
            self._installation.write_backends(
                backends := self._directories.storage_link / "backends"
            )
            self._backend_paths = list(backends.rglob("*"))

    def is_intact(self, live_models: Mapping[str, StagedModel]) -> bool:
        """Returns whether every file exists that Triton needs now or for the next update."""
        paths = [
            self._directories.socket_path,
            *self._backend_paths,
            *(self.staging.models_directory / name / CONFIG_FILE for name in live_models),
        ]
        return all(map(Path.exists, paths)) and all(
            map(self.staging.is_intact, live_models.values())
        )
