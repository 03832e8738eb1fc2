"""The index of a training run's snapshots, which are checkpoints with only the EMA weights."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError
from torch import Tensor

from meanflow_serve.checkpoints.files import read_checkpoint_file
from meanflow_serve.checkpoints.native import Checkpoint, is_native_checkpoint
from meanflow_serve.errors import MeanFlowError, check_format_version
from meanflow_serve.system.files import RUN_CHECKPOINT_FILE, write_file

SNAPSHOT_DIRECTORY, SNAPSHOT_INDEX_FILE, BEST_SNAPSHOT_FILE = "snapshots", "index.json", "best.pt"
INDEX_FORMAT_VERSION = 1


def get_snapshot_path(run_directory: Path, step: int) -> Path:
    return run_directory / SNAPSHOT_DIRECTORY / f"{step:07d}.pt"


def hash_weights(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]


class SnapshotIndex(BaseModel, extra="forbid"):
    """The schema of index.json. The trainer deletes or replaces only the files listed here."""

    format_version: int
    steps: list[int] = []
    measure: str | None = None  # identifies the metric that selected best_step
    best_step: int | None = None
    best_distance: float | None = None
    former_best_steps: list[int] = []  # best steps under earlier metrics; never deleted
    digests: dict[int, str] = {}  # step -> hash_weights(snapshot); absent in release 0.6.0

    def find_abandoned_steps(self, checkpoint: Checkpoint) -> list[int]:
        """Returns the snapshot steps that are not in the history of `checkpoint`.

        These exist if the run's checkpoint was restored from a backup.
        """
        assert checkpoint.training is not None
        last_step, history = checkpoint.training["step"], checkpoint.training.get("snapshots")

        def is_abandoned(step: int) -> bool:
            if step > last_step or step not in self.digests:
                return step > last_step
            if step == last_step:  # a snapshot is written after the checkpoint of its step
                return self.digests[step] != hash_weights(checkpoint.ema)
            return history is not None and self.digests[step] != history.get(step)

        return list(filter(is_abandoned, self.steps))

    @classmethod
    def read(cls, run_directory: Path) -> "SnapshotIndex":
        if not (path := run_directory / SNAPSHOT_DIRECTORY / SNAPSHOT_INDEX_FILE).exists():
            return cls(format_version=INDEX_FORMAT_VERSION)
        try:
            index = cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise MeanFlowError(
                f"{path} is not a valid snapshot index. Move or rename it."
            ) from error
        check_format_version(path, "snapshot index", index.format_version, INDEX_FORMAT_VERSION)
        return index

    def write(self, run_directory: Path) -> None:
        (run_directory / SNAPSHOT_DIRECTORY).mkdir(exist_ok=True)
        path = run_directory / SNAPSHOT_DIRECTORY / SNAPSHOT_INDEX_FILE
        write_file(path, self.model_dump_json(indent=2))


def list_run_checkpoints(model: str | None) -> list[tuple[str | None, int | None, str | None]]:
    """Expands a MODEL argument into (checkpoint path, training step, `model`) tuples.

    A run directory expands to its snapshots and its last checkpoint. Any other `model` is returned
    as the only entry, with the step None.
    """
    if model is None or not (last_path := Path(model).expanduser() / RUN_CHECKPOINT_FILE).is_file():
        return [(model, None, model)]
    content = read_checkpoint_file(last_path)
    checkpoint = Checkpoint.parse(content, last_path) if is_native_checkpoint(content) else None
    if not (checkpoint and checkpoint.training):
        return [(model, None, model)]
    index = SnapshotIndex.read(last_path.parent)
    steps = set(index.steps) - set(index.find_abandoned_steps(checkpoint))
    paths = {
        step: path for step in steps if (path := get_snapshot_path(last_path.parent, step)).exists()
    }
    paths.setdefault(checkpoint.training["step"], last_path)
    return [(str(paths[step]), step, model) for step in sorted(paths)]
