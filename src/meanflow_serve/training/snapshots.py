"""Saves periodic snapshots of the EMA weights, and evaluates them to track the best one."""

import logging
import os
import tempfile
from functools import cached_property
from pathlib import Path

import numpy as np

from meanflow_serve.checkpoints.native import Checkpoint
from meanflow_serve.checkpoints.snapshots import (
    BEST_SNAPSHOT_FILE,
    SNAPSHOT_DIRECTORY,
    SnapshotIndex,
    get_snapshot_path,
    hash_weights,
)
from meanflow_serve.clients.sample_plan import SamplePlan
from meanflow_serve.data.dataset import ImageDataset
from meanflow_serve.evaluation.fid import FeatureOptions, FeaturePipeline
from meanflow_serve.evaluation.frechet import FeatureStatistics, compute_frechet_distance
from meanflow_serve.model.generator import Generator
from meanflow_serve.training.config import TrainingConfig

log = logging.getLogger(__name__)

DEFAULT_SNAPSHOT_COUNT = 10
MIN_DEFAULT_INTERVAL_STEPS = 500


class SnapshotMetric:
    """The Fréchet distance between generated samples and an equal number of training images.

    It does not use the training RNG state, so it does not affect the trained weights.
    """

    def __init__(self, config: TrainingConfig, dataset: ImageDataset, device: str) -> None:
        self.dataset, self.sample_count = dataset, config.measure_count
        weights = os.environ.get("MEANFLOW_FID_WEIGHTS") if config.measure == "inception" else None
        options = FeatureOptions(config.measure, Path(weights) if weights else None, device=device)
        self.pipeline = FeaturePipeline(options, {}, has_images=True)
        self.image_size = (config.size or dataset.image_size,) * 2
        # Stored in the snapshot index as `measure`, to detect a change of metric.
        self.name = f"{self.pipeline.extractor_name} on {self.sample_count} images"

    @cached_property
    def reference_statistics(self) -> FeatureStatistics:
        permutation = np.random.default_rng(0).permutation(len(self.dataset.labels))
        indices = np.sort(permutation[: self.sample_count])
        batches = self.dataset.iter_batches(indices, self.pipeline.batch_size, self.image_size, 3)
        return FeatureStatistics.from_batches(map(self.pipeline.extractor, batches))

    def __call__(self, generator: Generator) -> float:
        rows = np.array(list(SamplePlan(self.sample_count).iterate_rows(generator.num_classes)))
        batch_size = self.pipeline.batch_size
        batches = np.split(rows, range(batch_size, self.sample_count, batch_size))
        images = (generator.images(class_id=batch[:, 0], seed=batch[:, 1]) for batch in batches)
        features = (self.pipeline.extract_features(batch, self.image_size) for batch in images)
        return compute_frechet_distance(
            FeatureStatistics.from_batches(features), self.reference_statistics
        )


class SnapshotManager:
    """Writes and deletes a run's snapshots, and maintains their index."""

    def __init__(
        self, output_directory: Path, config: TrainingConfig, metric: SnapshotMetric | None
    ) -> None:
        self.output_directory, self.config, self.metric = output_directory, config, metric
        self.best_path = output_directory / SNAPSHOT_DIRECTORY / BEST_SNAPSHOT_FILE
        default_interval = max(MIN_DEFAULT_INTERVAL_STEPS, config.steps // DEFAULT_SNAPSHOT_COUNT)
        self.interval_steps = config.snapshot_every or default_interval
        self.index = SnapshotIndex.read(output_directory)

    def move_abandoned_snapshots(self, checkpoint: Checkpoint) -> None:
        """Moves the snapshots that are not ancestors of `checkpoint` to a new subdirectory."""
        index = self.index
        if not (abandoned_steps := index.find_abandoned_steps(checkpoint)):
            return
        paths = [get_snapshot_path(self.output_directory, step) for step in abandoned_steps]
        if index.best_step in abandoned_steps:
            paths.append(self.best_path)
            index.measure = index.best_step = index.best_distance = None
        directory = Path(tempfile.mkdtemp(prefix="abandoned-", dir=self.best_path.parent))
        for path in filter(Path.exists, paths):
            path.rename(directory / path.name)
        index.steps = [step for step in index.steps if step not in abandoned_steps]
        index.former_best_steps = [step for step in index.former_best_steps if step in index.steps]
        index.digests = {step: index.digests[step] for step in index.digests if step in index.steps}
        index.write(self.output_directory)
        log.warning(
            "Moved the snapshots that are not ancestors of the checkpoint to %s.", directory
        )

    def is_due(self, step: int) -> bool:
        is_final_evaluation = self.metric is not None and step == self.config.steps
        is_scheduled = step > 0 and (step % self.interval_steps == 0 or is_final_evaluation)
        is_saved = (
            step in self.index.steps and get_snapshot_path(self.output_directory, step).exists()
        )
        return is_scheduled and self.config.snapshots > 0 and not is_saved

    def save_snapshot(
        self, step: int, checkpoint: Checkpoint, generator: Generator
    ) -> float | None:
        """Saves a snapshot and deletes the oldest ones. Returns its distance if `metric` is set."""
        index, path = self.index, get_snapshot_path(self.output_directory, step)
        if path.exists():
            log.warning("Skipped the snapshot: %s exists and is not from this run.", path)
            return None
        distance = self.metric(generator) if self.metric else None
        if self.metric and index.measure not in (None, self.metric.name):
            self._reevaluate_best(self.metric, generator)
        index.digests[step] = hash_weights(checkpoint.ema)
        # The index is written before the snapshot, so a killed run still owns the file on resume.
        index.steps = sorted({*index.steps, step})
        index.write(self.output_directory)
        if self.metric and distance is not None:
            self._save_if_best(step, checkpoint, self.metric.name, distance)
        checkpoint.save(path)
        best_steps = {index.best_step, *index.former_best_steps}
        for expired_step in set(index.steps[: -self.config.snapshots]) - best_steps:
            get_snapshot_path(self.output_directory, expired_step).unlink(missing_ok=True)
            index.steps.remove(expired_step)
            index.digests.pop(expired_step, None)
        index.write(self.output_directory)
        return distance

    def _reevaluate_best(self, metric: SnapshotMetric, generator: Generator) -> None:
        """Recomputes the best distance with `metric`, since different metrics are incomparable."""
        index = self.index
        assert index.best_step is not None
        index.former_best_steps = sorted({*index.former_best_steps, index.best_step})
        if self.best_path.exists():
            network = Checkpoint.read(self.best_path).build_network().to(generator.device)
            index.best_distance = metric(Generator(generator.spec, network, generator.decoder))
            index.measure = metric.name

    def _save_if_best(
        self, step: int, checkpoint: Checkpoint, metric_name: str, distance: float
    ) -> None:
        index, path = self.index, self.best_path
        best_distance = index.best_distance if index.measure == metric_name else None
        if best_distance is not None and best_distance < distance:
            return
        if index.best_step is None and path.exists():
            log.warning("Skipped the best snapshot: %s exists and is not from this run.", path)
            return
        index.measure, index.best_step, index.best_distance = metric_name, step, distance
        index.write(self.output_directory)
        checkpoint.save(path)
