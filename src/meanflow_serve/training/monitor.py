"""Reports training progress to a progress bar, log.jsonl, TensorBoard and preview images."""

import json
import logging
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tqdm import tqdm

from meanflow_serve.protocol.encoding import encode_image
from meanflow_serve.system.files import RUN_PREVIEWS_DIRECTORY, write_file
from meanflow_serve.training.config import TrainingConfig
from meanflow_serve.training.run_directory import LOG_FILE, LOG_LINE_PATTERN
from meanflow_serve.training.trainer import StepMetrics

log = logging.getLogger(__name__)

LOG_INTERVAL_STEPS = 50


class _SafeStderr:
    """A stderr proxy for the progress bar that ignores a closed stream or a full disk."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def __eq__(self, other: object) -> bool:
        return other is sys.stderr  # tqdm detects the terminal width only for sys.stderr

    def write(self, text: str) -> None:
        with suppress(OSError):
            sys.stderr.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            sys.stderr.flush()


class TrainingMonitor:
    """Records training progress. A write error is logged once and does not stop training."""

    def __init__(self, output_directory: Path, step: int, config: TrainingConfig) -> None:
        self.output_directory, self.config = output_directory, config
        self.log_path = output_directory / LOG_FILE
        # A killed run may have logged steps after its last checkpoint. They are removed from
        # log.jsonl here, and purged from TensorBoard by the START event.
        if self.log_path.exists():
            lines = LOG_LINE_PATTERN.finditer(self.log_path.read_bytes())
            write_file(self.log_path, b"".join(line[0] for line in lines if int(line[1]) <= step))
        (event_directory := output_directory / "tensorboard").mkdir(exist_ok=True)
        # Avoids SummaryWriter, which blocks forever once a write error has killed its thread.
        self.writer = EventsWriter(str(event_directory / "events"), f".{secrets.token_hex(4)}")
        self._add_event(step + 1, session_log=SessionLog(status=SessionLog.START))
        self.progress_bar = tqdm(
            initial=step, total=config.steps, unit="step", mininterval=1, file=_SafeStderr()
        )
        self.pending_metrics: list[StepMetrics] = []
        self.last_log_time, self.has_write_failed = time.monotonic(), False

    def close(self) -> None:
        self.progress_bar.close()
        with suppress(OSError):
            self.writer.close()

    def record_step(self, step: int, metrics: StepMetrics) -> None:
        """Records a step, and logs the means of the finite metrics every LOG_INTERVAL_STEPS."""
        self.progress_bar.update()
        if metrics.is_finite:
            self.pending_metrics.append(metrics)
        if not self.pending_metrics or (step % LOG_INTERVAL_STEPS and step != self.config.steps):
            return
        means = {
            name: fmean(getattr(entry, name) for entry in self.pending_metrics)
            for name in asdict(metrics)
        }
        seconds, self.last_log_time = time.monotonic() - self.last_log_time, time.monotonic()
        means["images_per_second"] = len(self.pending_metrics) * self.config.batch_size / seconds
        self.pending_metrics.clear()
        self.progress_bar.set_postfix(error=means["error"], refresh=False)
        with self._suppress_write_errors():
            with self.log_path.open("a") as file:
                print(json.dumps({"step": step, **means}), file=file)
            for name, value in means.items():
                self._add_event(step, summary=summary.scalar(name, value))

    def record_distance(self, step: int, distance: float) -> None:
        log.info("The snapshot of step %d has a Frechet distance of %.4g.", step, distance)
        with self._suppress_write_errors():
            self._add_event(step, summary=summary.scalar("distance", distance))

    def save_preview(self, step: int, grid: NDArray[np.uint8]) -> None:
        path = self.output_directory / RUN_PREVIEWS_DIRECTORY / f"{step:07d}.png"
        with self._suppress_write_errors():
            path.parent.mkdir(exist_ok=True)
            write_file(path, encode_image(grid, "png"))
            self._add_event(
                step,
                summary=summary.image(
                    "preview", np.broadcast_to(grid, (*grid.shape[:2], 3)), dataformats="HWC"
                ),
            )

    def _add_event(self, step: int, **fields: Any) -> None:
        self.writer.write_event(Event(wall_time=time.time(), step=step, **fields))

    @contextmanager
    def _suppress_write_errors(self) -> Iterator[None]:
        try:
            yield
            self.writer.flush()
        except OSError as error:
            if not self.has_write_failed:
                log.warning("Cannot write logs in %s: %s.", self.output_directory, error.strerror)
            self.has_write_failed = True
