"""Publishes and rolls back exports atomically, so a repository never has a partial model."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from meanflow_serve.errors import MeanFlowError, translate_disk_full_errors
from meanflow_serve.export.triton_config import create_ensemble_config, create_stage_config
from meanflow_serve.repository import (
    CONFIG_FILE,
    PREVIOUS_CONFIG_FILE,
    STAGE_NAMES,
    ExportedModel,
    Manifest,
    find_stage_directories,
    read_config,
    write_config,
    write_ensemble,
)
from meanflow_serve.system.files import atomic_move


@contextmanager
def open_workspace(repository: Path, name: str) -> Iterator[Path]:
    """Yields a hidden work directory in `repository`, holding the export lock for `name`."""
    work_directory, ensemble_directory = repository / f".{name}.work", repository / name
    with translate_disk_full_errors(repository, "Free some space, and export again."):
        repository.mkdir(parents=True, exist_ok=True)
        with FileLock(repository / f".{name}.lock"):
            if ensemble_directory.exists() and not _is_meanflow_export(ensemble_directory):
                raise MeanFlowError(
                    f"{ensemble_directory} exists and is not a MeanFlow export. "
                    "Choose another --name or --repository."
                )
            shutil.rmtree(work_directory, ignore_errors=True)  # left by an export that was killed
            (work_directory / "engine").mkdir(parents=True)
            try:
                yield work_directory
            finally:
                shutil.rmtree(work_directory, ignore_errors=True)


def _is_meanflow_export(ensemble_directory: Path) -> bool:
    """Returns whether a directory is an export. A corrupt one is identified by its stages."""
    with suppress(MeanFlowError):
        if (ensemble_directory / CONFIG_FILE).exists():
            return ExportedModel.from_directory(ensemble_directory) is not None
    return ensemble_directory.is_dir() and bool(find_stage_directories(ensemble_directory))


def publish_export(work_directory: Path, repository: Path, manifest: Manifest) -> ExportedModel:
    """Moves the stages in under new names, then switches the ensemble with one atomic rename."""
    info = manifest.info
    # Two exports can share a fingerprint and differ in their batch sizes, hence the random suffix.
    build_name = f"{info.name}.{info.fingerprint}-{secrets.token_hex(2)}"
    stage_models = {stage: f"{build_name}.{stage}" for stage in STAGE_NAMES}
    manifest.write(work_directory / "engine")
    for stage, name in stage_models.items():
        write_config(work_directory / stage, create_stage_config(stage, name, manifest))
        if stage != "engine":
            (work_directory / stage / "1").mkdir()
            (work_directory / stage / "1" / "model.py").write_text(
                f"from meanflow_serve.server.stages.{stage} import TritonPythonModel\n"
            )
        atomic_move(work_directory / stage, repository / name)
    ensemble_directory = repository / info.name
    _replace_ensemble_config(
        ensemble_directory, create_ensemble_config(stage_models, info), work_directory
    )

    # Only this export and the previous one keep their stages.
    model = ExportedModel(
        ensemble_directory, tuple(repository / name for name in stage_models.values())
    )
    previous = ExportedModel.from_directory_if_intact(ensemble_directory, PREVIOUS_CONFIG_FILE)
    retained_directories = {
        *model.stage_directories,
        *(previous.stage_directories if previous else ()),
    }
    for directory in set(find_stage_directories(ensemble_directory)) - retained_directories:
        shutil.rmtree(directory)
    return model


def _replace_ensemble_config(ensemble_directory: Path, config: Any, work_directory: Path) -> None:
    """Replaces an ensemble's configuration, and keeps the old one for rollback if intact."""
    # Both files are written before either is moved, so a full disk changes nothing.
    if current_export := ExportedModel.from_directory_if_intact(ensemble_directory):
        write_config(work_directory, read_config(ensemble_directory), PREVIOUS_CONFIG_FILE)
    write_ensemble(ensemble_directory, config, work_directory)
    if current_export:
        atomic_move(
            work_directory / PREVIOUS_CONFIG_FILE, ensemble_directory / PREVIOUS_CONFIG_FILE
        )


def roll_back_export(repository: Path, name: str) -> ExportedModel:
    """Swaps a model's current and previous exports, and returns the new current one."""
    ensemble_directory = repository / name
    if not _is_meanflow_export(ensemble_directory):
        raise MeanFlowError(
            f"{repository} has no export named {name!r}. Check the path and --name."
        )
    with open_workspace(repository, name) as work_directory:
        previous = ExportedModel.from_directory(ensemble_directory, PREVIOUS_CONFIG_FILE)
        if previous is None or not all(stage.is_dir() for stage in previous.stage_directories):
            raise MeanFlowError(f"{ensemble_directory} has no earlier export to roll back to.")
        _replace_ensemble_config(
            ensemble_directory,
            read_config(ensemble_directory, PREVIOUS_CONFIG_FILE),
            work_directory,
        )
    return previous
