"""A training run: initialization or resumption, the training loop, and checkpointing."""

import json
import logging
import signal
import threading
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from meanflow_serve.checkpoints.native import Checkpoint
from meanflow_serve.data.dataset import LOADER_VERSION, LOADER_VERSION_1, load_dataset
from meanflow_serve.errors import MeanFlowError, summarize_error, translate_disk_full_errors
from meanflow_serve.model.decoder import VaeDecoder, load_vae
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.image_grid import make_preview_grid
from meanflow_serve.system.files import RUN_CHECKPOINT_FILE, lock_directory
from meanflow_serve.system.signals import get_stop_signals
from meanflow_serve.training.config import resolve_initial_state
from meanflow_serve.training.distributed import DistributedContext
from meanflow_serve.training.image_cache import BatchLoader, CacheManifest, ImageCache
from meanflow_serve.training.monitor import TrainingMonitor
from meanflow_serve.training.objective import NoiseAndTimesteps
from meanflow_serve.training.run_directory import (
    EMA_FILE,
    check_file_ownership,
    remove_partial_saves,
)
from meanflow_serve.training.snapshots import SnapshotManager, SnapshotMetric
from meanflow_serve.training.trainer import Trainer

log = logging.getLogger(__name__)

SAVE_INTERVAL_SECONDS = 120
SAVE_INTERVAL_FACTOR = 20  # the interval is also at least this multiple of a save's duration
MAX_CONSECUTIVE_SKIPS = 10  # the run fails after this many consecutive non-finite steps
DISK_FULL_HINT = "The last checkpoint is intact. Free disk space, and rerun the command to resume."


def train(
    data_path: Path,
    output_directory: Path,
    settings: dict[str, Any],
    device: str = "auto",
    cache_directory: Path | None = None,
) -> None:
    """Starts or resumes a run. `settings` contains the TrainingConfig fields that the user set."""
    distributed = DistributedContext.from_environment(device)
    cache_directory = cache_directory or output_directory / "cache"
    with translate_disk_full_errors(output_directory, DISK_FULL_HINT), ExitStack() as stack:
        output_directory.mkdir(parents=True, exist_ok=True)
        if distributed.is_main_process:
            message = f"Another run is training in {output_directory}. Choose another --out."
            stack.enter_context(lock_directory(output_directory, message))
            remove_partial_saves(output_directory)
        distributed = stack.enter_context(distributed.join_process_group())
        try:
            run = TrainingRun(data_path, output_directory, settings, distributed, cache_directory)
            distributed.check_same_state(ascii((run.step, run.config, run.data_digest)))
            run.train_to_completion()
        except torch.OutOfMemoryError as error:
            raise MeanFlowError(
                f"{summarize_error(error).partition(' Including')[0]:.300}\n"
                "Stop other GPU processes, increase --accumulate, or choose a smaller --model."
            ) from error


class TrainingRun:
    def __init__(
        self,
        data_path: Path,
        output_directory: Path,
        settings: dict[str, Any],
        distributed: DistributedContext,
        cache_directory: Path,
    ) -> None:
        self.output_directory, self.distributed = output_directory, distributed
        self.checkpoint_path = output_directory / RUN_CHECKPOINT_FILE
        checkpoint = (
            Checkpoint.read(self.checkpoint_path) if self.checkpoint_path.exists() else None
        )
        state = checkpoint.training if checkpoint else None
        if checkpoint and not state:
            raise MeanFlowError(
                f"{self.checkpoint_path} has no training state to resume. "
                "Choose another --out, and pass this checkpoint to --init."
            )
        if distributed.is_main_process:
            check_file_ownership(output_directory, checkpoint.model_config if checkpoint else None)
        self.loader_version = state.get("data_rules", LOADER_VERSION_1) if state else LOADER_VERSION
        dataset_mismatch_error = MeanFlowError(
            f"{self.checkpoint_path} was trained on a different dataset than {data_path}. "
            "Choose another --out, and pass this checkpoint to --init."
        )
        vae = None
        if distributed.local_rank == 0:  # only one rank per host reads the image files
            if self.loader_version != LOADER_VERSION:
                log.info("An earlier release started this run. Using that release's data loader.")
            dataset = load_dataset(data_path, self.loader_version)
            if checkpoint and len(checkpoint.model_config.class_names) != len(dataset.class_names):
                raise dataset_mismatch_error
            initial_state = resolve_initial_state(checkpoint, settings, dataset.summary)
            config, model_config = initial_state.config, initial_state.model_config
            if config.batch_size < distributed.world_size:
                raise MeanFlowError(
                    "--batch-size is the global batch size, so it must be at least the number of "
                    f"ranks ({distributed.world_size})."
                )
            if config.measure and not config.snapshots:
                raise MeanFlowError("--measure evaluates snapshots, so --snapshots cannot be 0.")
            if distributed.is_main_process:
                # Created early, so that a missing feature extractor fails before decoding starts.
                metric = (
                    SnapshotMetric(config, dataset, distributed.device) if config.measure else None
                )
                self.snapshots = SnapshotManager(output_directory, config, metric)
            if latents := model_config.latents:
                vae = (initial_state.vae or load_vae(latents.vae)).to(distributed.device)
            image_cache = ImageCache(dataset, model_config, vae, config.flip, cache_directory)
            # A resumed run writes nothing to the cache until the dataset digest is verified.
            digest, keys = image_cache.hash_images(store=not state)
            if state and state["data"] != digest:
                raise dataset_mismatch_error
            if checkpoint and distributed.is_main_process:
                self.snapshots.move_abandoned_snapshots(checkpoint)
            manifest = image_cache.fill(digest, keys)
            distributed.send_to_local_ranks(json.dumps(asdict(manifest)))
        else:
            manifest = TypeAdapter(CacheManifest).validate_python(
                json.loads(distributed.receive_local_message())
            )
            initial_state = resolve_initial_state(checkpoint, settings, manifest.summary)
        self.config, model_config = initial_state.config, initial_state.model_config
        self.data_digest = manifest.digest
        self.batch_loader = BatchLoader(*manifest.open_rows(), model_config.latents)

        self.trainer = Trainer(model_config, self.config, distributed, initial_state.weights)
        self.step: int = state["step"] if state else 0
        if checkpoint and state:
            self.trainer.load_state(checkpoint.ema, state)
        if distributed.is_main_process:
            self.generator = Generator(
                model_config.spec,
                self.trainer.ema,
                VaeDecoder(vae, model_config.latents) if model_config.latents else None,
            )
            log.info(
                "%s at %d pixels on %d x %s: %d images in %d classes, step %d of %d.",
                self.config.model,
                self.config.size,
                distributed.world_size,
                self.trainer.device.type,
                len(self.batch_loader.labels),
                len(model_config.class_names),
                self.step,
                self.config.steps,
            )

    def train_to_completion(self) -> None:
        """Trains to the last step, or until a stop signal arrives, and then saves a checkpoint."""
        self.trainer.synchronize_ranks()
        stop_event = threading.Event()
        with ExitStack() as stack:
            for signal_number in get_stop_signals():
                previous_handler = signal.signal(signal_number, lambda *_: stop_event.set())
                stack.callback(signal.signal, signal_number, previous_handler)
            monitor = None
            if self.distributed.is_main_process:
                monitor = TrainingMonitor(self.output_directory, self.step, self.config)
                stack.callback(monitor.close)
                self._save_snapshot_if_due(monitor)  # a killed run may have missed its last one
            self._run_steps(stop_event, monitor)
            if monitor:
                self._save_checkpoint(monitor)
            # Barrier: if a rank exited with an error, torchrun would kill rank 0 during the save.
            self.distributed.all_reduce_any(False)
        if monitor:
            log.info("Saved step %d in %s.", self.step, self.checkpoint_path)
        if self.step < self.config.steps:
            raise KeyboardInterrupt

    def _run_steps(self, stop_event: threading.Event, monitor: TrainingMonitor | None) -> None:
        skip_count, next_save_time = 0, time.monotonic() + SAVE_INTERVAL_SECONDS
        while self.step < self.config.steps:
            if self.distributed.all_reduce_any(stop_event.is_set()):
                break
            metrics = self.trainer.train_step(self.step, *self._load_batch(self.step))
            self.step += 1
            skip_count = 0 if metrics.is_finite else skip_count + 1
            if skip_count == MAX_CONSECUTIVE_SKIPS:
                raise MeanFlowError(
                    f"Training diverged at step {self.step}; the non-finite steps were not saved. "
                    "Rerun with a lower --learning-rate."
                )
            if monitor is None:
                continue
            monitor.record_step(self.step, metrics)
            if skip_count:
                log.warning("Step %d was skipped: its loss or gradient is not finite.", self.step)
            elif (now := time.monotonic()) > next_save_time or self.snapshots.is_due(self.step):
                self._save_checkpoint(monitor)
                duration = time.monotonic() - now
                next_save_time = now + max(SAVE_INTERVAL_SECONDS, SAVE_INTERVAL_FACTOR * duration)
                self._save_snapshot_if_due(monitor)

    def _save_snapshot_if_due(self, monitor: TrainingMonitor) -> None:
        """Saves a due snapshot. Call it after a checkpoint, so a resume never repeats its step."""
        if not self.snapshots.is_due(self.step):
            return
        checkpoint = Checkpoint(self.trainer.model_config, self.trainer.ema.state_dict())
        try:
            distance = self.snapshots.save_snapshot(self.step, checkpoint, self.generator)
        except (OSError, RuntimeError, MeanFlowError) as error:  # must not abort training
            log.warning(
                "Cannot save the snapshot of step %d: %s", self.step, summarize_error(error)
            )
        else:
            if distance is not None:
                monitor.record_distance(self.step, distance)

    def _load_batch(self, step: int) -> tuple[Tensor, Tensor, NoiseAndTimesteps]:
        """Returns the batch for `step`, seeded by the step so that no RNG state needs saving."""
        config = self.config
        seed = np.random.SeedSequence([config.seed, step], spawn_key=[0]).generate_state(1)[0]
        rng = torch.Generator().manual_seed(int(seed))
        x, class_id = self.batch_loader.load_batch(
            step, config.batch_size, config.seed, rng, self.distributed.batch_slice
        )
        template = x[:1].expand(config.batch_size, -1, -1, -1)  # has the global batch's shape
        noise = NoiseAndTimesteps.sample_like(template, rng, config.time_mean, config.time_std)
        return x, class_id, noise

    def _save_checkpoint(self, monitor: TrainingMonitor) -> None:
        # The preview raises if the weights produce NaN, which prevents saving such weights.
        preview = make_preview_grid(self.generator)
        model_config, ema = self.trainer.model_config, self.trainer.ema.state_dict()
        state = {
            "step": self.step,
            "recipe": asdict(self.config),
            "data": self.data_digest,
            "data_rules": self.loader_version,
            "snapshots": dict(self.snapshots.index.digests),
            **self.trainer.get_state(),
        }
        self.output_directory.mkdir(parents=True, exist_ok=True)  # a cleanup job may delete it
        Checkpoint(model_config, ema, state).save(self.checkpoint_path)
        Checkpoint(model_config, ema).save(self.output_directory / EMA_FILE)
        monitor.save_preview(self.step, preview)
