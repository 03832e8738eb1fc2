"""A sweep's output directory: its table, plot, image grids and resumable intermediate files."""

import json
import logging
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanflow_serve.errors import MeanFlowError, check_format_version
from meanflow_serve.evaluation.frechet import FeatureStatistics
from meanflow_serve.system.files import (
    SWEEP_GRIDS_DIRECTORY,
    SWEEP_PLOT_FILE,
    SWEEP_WORK_DIRECTORY,
    atomic_write,
    lock_directory,
    write_file,
)
from meanflow_serve.system.row_file import RowFile, save_progress_periodically

log = logging.getLogger(__name__)

TABLE_FILE = "results.csv"
ROWS_DIRECTORY = "rows"
RULES_MARKER_FILE = "rules-2"  # an empty file in the work directory; release 0.6.0 did not write it
ROW_FORMAT_VERSION = 1
SAVE_INTERVAL_SECONDS = 2.0
READ_BATCH_SIZE = 1024
# A missing or corrupt work file is recomputed.
CORRUPT_FILE_ERRORS = (FileNotFoundError, EOFError, KeyError, ValueError, zipfile.BadZipFile)

Features = NDArray[np.float32]


@dataclass(frozen=True)
class SweepDirectory:
    path: Path

    @staticmethod
    def check_overwrite(path: Path) -> None:
        """Raises if a sweep in `path` would overwrite a file that no sweep wrote."""
        outputs = [path / name for name in (TABLE_FILE, SWEEP_PLOT_FILE) if (path / name).exists()]
        if path.is_file() or (outputs and not (path / SWEEP_WORK_DIRECTORY).is_dir()):
            raise MeanFlowError(
                f"{[*outputs, path][0]} was not written by a sweep. Choose another --out."
            )

    @staticmethod
    def uses_legacy_rules(path: Path) -> bool:
        """Returns whether release 0.6.0 started the sweep in `path`.

        Such a sweep keeps that release's parsing of --classes and its reference count.
        """
        work_directory = path / SWEEP_WORK_DIRECTORY
        has_rows = any((path / SWEEP_GRIDS_DIRECTORY).glob("*.png")) and work_directory.is_dir()
        return has_rows and not (work_directory / RULES_MARKER_FILE).exists()

    @classmethod
    @contextmanager
    def open_locked(cls, path: Path) -> Iterator["SweepDirectory"]:
        """Creates the subdirectories of `path`, and holds its exclusive lock."""
        for name in (SWEEP_WORK_DIRECTORY, SWEEP_GRIDS_DIRECTORY, ROWS_DIRECTORY):
            (path / name).mkdir(parents=True, exist_ok=True)
        with lock_directory(path / SWEEP_WORK_DIRECTORY, f"Another sweep is writing to {path}."):
            if not cls.uses_legacy_rules(path):
                (path / SWEEP_WORK_DIRECTORY / RULES_MARKER_FILE).touch()
            yield cls(path)

    def get_grid_path(self, key: str) -> Path:
        return self.path / SWEEP_GRIDS_DIRECTORY / f"{key}.png"

    def read_result(self, key: str) -> dict[str, Any] | None:
        if not (path := self.path / ROWS_DIRECTORY / f"{key}.json").exists():
            return None
        try:
            result = dict(json.loads(path.read_bytes()))
        except (TypeError, ValueError) as error:
            raise MeanFlowError(f"{path} is corrupt. Delete it to recompute the row.") from error
        check_format_version(path, "sweep", result.get("format_version"), ROW_FORMAT_VERSION)
        return result

    def save_result(self, key: str, result: dict[str, Any]) -> None:
        """Stores a row's result, and deletes its intermediate features."""
        record = json.dumps(result | {"format_version": ROW_FORMAT_VERSION}, indent=2)
        write_file(self.path / ROWS_DIRECTORY / f"{key}.json", record)
        shutil.rmtree(self.path / SWEEP_WORK_DIRECTORY / key)

    def load_or_compute_reference(
        self, key: str, compute_statistics: Callable[[], FeatureStatistics]
    ) -> FeatureStatistics:
        """Returns the reference's statistics and features, cached on disk under `key`."""
        path = self.path / SWEEP_WORK_DIRECTORY / f"reference-{key}.npz"
        with suppress(*CORRUPT_FILE_ERRORS), np.load(path) as arrays:
            record = json.loads(str(arrays["record"]))
            return FeatureStatistics(arrays["mu"], arrays["sigma"], record, arrays["features"])
        statistics = compute_statistics()
        if statistics.features is not None:
            with atomic_write(path) as file:
                np.savez(
                    file,
                    mu=statistics.mu,
                    sigma=statistics.sigma,
                    features=statistics.features,
                    record=json.dumps(statistics.record),
                )
        return statistics

    def read_engine_metadata(self, key: str) -> dict[str, Any] | None:
        """Returns the metadata of the engine that started an unfinished row, if there is one."""
        with suppress(*CORRUPT_FILE_ERRORS):
            return json.loads((self.path / SWEEP_WORK_DIRECTORY / key / "engine.json").read_bytes())
        return None

    def iterate_features(
        self,
        key: str,
        engine_metadata: dict[str, Any],
        dimension: int,
        compute_features: Callable[[int], Iterator[Features]],
    ) -> Iterator[Features]:
        """Yields a row's saved features, then the rest from `compute_features(start)`."""
        directory = self.path / SWEEP_WORK_DIRECTORY / key
        saved_metadata = self.read_engine_metadata(key)
        if not saved_metadata or saved_metadata["fingerprint"] != engine_metadata["fingerprint"]:
            if saved_metadata:
                log.warning("The row's engine has changed. Restarting the row.")
            shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(exist_ok=True)
        write_file(directory / "engine.json", json.dumps(engine_metadata))
        row_file, progress_path = RowFile(directory / "features", 4 * dimension), directory / "done"
        image_count = 0
        with suppress(*CORRUPT_FILE_ERRORS):
            image_count = min(row_file.create_and_count_rows(), int(progress_path.read_text()))
        if image_count:
            log.info("Resuming at image %d.", image_count)
        for start in range(0, image_count, READ_BATCH_SIZE):
            element_count = min(READ_BATCH_SIZE, image_count - start) * dimension
            offset = row_file.get_row_offset(start)
            values = np.fromfile(row_file.path, np.float32, element_count, offset=offset)
            yield values.reshape(-1, dimension)
        with save_progress_periodically(
            progress_path, lambda: str(image_count), row_file.flush, SAVE_INTERVAL_SECONDS
        ) as save_if_due:
            for batch in compute_features(image_count):
                row_file.write_rows([(image_count, batch)])
                image_count += len(batch)
                save_if_due()
                yield batch
