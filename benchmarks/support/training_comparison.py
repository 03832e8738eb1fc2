"""Times the training step of several trainer variants, each in a separate process."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch

from meanflow_serve.checkpoints.native import ModelConfig
from meanflow_serve.model.networks.dit import Architecture, DiT
from meanflow_serve.system.devices import has_bfloat16
from meanflow_serve.system.host import retain_freed_memory
from meanflow_serve.training.config import TrainingConfig
from meanflow_serve.training.distributed import DistributedContext
from meanflow_serve.training.objective import NoiseAndTimesteps
from meanflow_serve.training.trainer import Trainer
from support.baseline_trainer import BaselineTrainer
from support.report import get_peak_rss_bytes, reset_peak_rss
from support.workers import start_worker

# Maps a label to `TrainingConfig` overrides. None selects `BaselineTrainer`.
TRAINER_VARIANTS = {
    "Baseline, eager": None,
    "Baseline, with tuned allocator": None,
    "meanflow-serve, eager": {"optimizer": "adam"},
    "meanflow-serve, compiled": {"optimizer": "adam", "compile": True},
    "meanflow-serve, compiled, with Muon": {"optimizer": "muon", "compile": True},
}
GPU_TRAINER_VARIANTS = ("Baseline, eager", "meanflow-serve, eager", "meanflow-serve, compiled")


class TrainingWorker:
    """The state of one worker process, stored on the class so that it persists between tasks."""

    @classmethod
    def start(cls, variant: str, model: str, batch_size: int, device: str, precision: str) -> None:
        """Builds the trainer of `variant` and runs three warmup steps."""
        is_tiny = model.upper().startswith("T")
        architecture = Architecture.from_name(model, *((1, 28, "x") if is_tiny else (4, 32, "u")))
        # The baseline implements only the original MeanFlow objective, so all variants use it.
        shared_options = {
            "objective": "mf",
            "batch_size": batch_size,
            "precision": precision,
            "accumulate": 1,
        }
        config = TrainingConfig(**shared_options, **TRAINER_VARIANTS[variant] or {})
        model_config = ModelConfig(
            architecture, tuple(map(str, range(10 if is_tiny else 1000))), config.guidance
        )
        if "allocator" in variant:
            retain_freed_memory()
        if TRAINER_VARIANTS[variant] is None:
            network = DiT(architecture, len(model_config.class_names)).to(device)
            cls.trainer = BaselineTrainer(network, model_config.guidance, precision == "bf16")
        else:
            cls.trainer = Trainer(model_config, config, DistributedContext(device))
        cls.x = torch.randn(batch_size, architecture.channels, architecture.side, architecture.side)
        cls.device, cls.rng = device, torch.Generator()
        for step in range(3):
            cls.time_step(step)
        reset_peak_rss([os.getpid()])

    @classmethod
    def time_step(cls, step: int) -> float:
        batch = cls.x, torch.arange(len(cls.x)) % 10, NoiseAndTimesteps.sample_like(cls.x, cls.rng)
        start = time.perf_counter()
        cls.trainer.train_step(step, *batch)
        if cls.device != "cpu":
            torch.cuda.synchronize(cls.device)
        return time.perf_counter() - start

    @classmethod
    def get_peak_bytes(cls) -> int:
        on_cpu = cls.device == "cpu"
        return (
            get_peak_rss_bytes([os.getpid()])
            if on_cpu
            else torch.cuda.max_memory_allocated(cls.device)
        )


def choose_precision(device: str) -> str:
    return "bf16" if has_bfloat16(device) else "fp32"


def measure_steps(
    variants: Sequence[str],
    worker_arguments: tuple[str, int, str, str],
    round_count: int,
    exclusive_timing: Callable[[], AbstractContextManager[None]] = nullcontext,
    timeout_seconds: float | None = None,
) -> dict[str, tuple[float, int]]:
    """Returns each variant's median step time in seconds and peak memory in bytes.

    `worker_arguments` is (model, batch_size, device, precision), for `TrainingWorker.start`.
    """
    with ExitStack() as stack:
        pools = {variant: stack.enter_context(start_worker())[0] for variant in variants}
        futures = [
            pool.submit(TrainingWorker.start, variant, *worker_arguments)
            for variant, pool in pools.items()
        ]
        for future in as_completed(futures, timeout_seconds):
            future.result()
        seconds = {variant: [] for variant in variants}
        with exclusive_timing():
            for step in range(3, 3 + round_count):
                for variant, pool in pools.items():
                    seconds[variant].append(pool.submit(TrainingWorker.time_step, step).result())
                    time.sleep(0.05)  # lets this variant's spin-waiting threads go idle
        return {
            variant: (
                statistics.median(seconds[variant]),
                pool.submit(TrainingWorker.get_peak_bytes).result(),
            )
            for variant, pool in pools.items()
        }
