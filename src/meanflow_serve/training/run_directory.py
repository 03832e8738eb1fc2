"""The files in a run's output directory, and the check against overwriting user files."""

import re
from contextlib import suppress
from pathlib import Path

from meanflow_serve.checkpoints.native import Checkpoint, ModelConfig
from meanflow_serve.checkpoints.snapshots import SNAPSHOT_DIRECTORY, SNAPSHOT_INDEX_FILE
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.system.files import RUN_CHECKPOINT_FILE, RUN_PREVIEWS_DIRECTORY

EMA_FILE, LOG_FILE = "ema.pt", "log.jsonl"
LOG_LINE_PATTERN = re.compile(rb'\{"step": (\d+), "error": [^,]+, "error_r_equals_t": [^{}\n]+\}\n')


def check_file_ownership(output_directory: Path, resumed_config: ModelConfig | None) -> None:
    """Raises if the run would overwrite a file in `output_directory` that it did not write.

    `resumed_config` is None for a new run. A new run cannot own an EMA file or a preview, because
    the checkpoint is saved before them.
    """
    conflicts = []
    if not resumed_config:
        conflicts = sorted((output_directory / RUN_PREVIEWS_DIRECTORY).glob("[0-9]" * 7 + ".png"))
        if (output_directory / SNAPSHOT_DIRECTORY / SNAPSHOT_INDEX_FILE).exists():
            conflicts.append(output_directory / SNAPSHOT_DIRECTORY)
    ema_path, log_path = output_directory / EMA_FILE, output_directory / LOG_FILE
    if ema_path.exists() and not (resumed_config and _has_model_config(ema_path, resumed_config)):
        conflicts.append(ema_path)
    if log_path.exists():
        with log_path.open("rb") as file:
            if (first_line := file.readline(1000)) and not LOG_LINE_PATTERN.match(first_line):
                conflicts.append(log_path)
    if conflicts:
        raise MeanFlowError(
            f"Training would overwrite {conflicts[-1]}, which is not from this run. "
            "Move it, or choose another --out."
        )


def _has_model_config(checkpoint_path: Path, model_config: ModelConfig) -> bool:
    with suppress(MeanFlowError):
        return Checkpoint.read(checkpoint_path).model_config == model_config
    return False


def remove_partial_saves(output_directory: Path) -> None:
    """Deletes the temporary files of a run that was killed while saving."""
    for pattern in (f".{RUN_CHECKPOINT_FILE}", f".{EMA_FILE}", f"{SNAPSHOT_DIRECTORY}/.*.pt"):
        for path in output_directory.glob(f"{pattern}.*.partial"):
            path.unlink()
