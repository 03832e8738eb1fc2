"""Loads one engine in a child process, runs the parity check on it, and times it.

An engine can crash, be OOM-killed, or leave CUDA in an error state that persists until the process
exits. The child process isolates the next candidate from that, and has a deadline in case it hangs.
"""

import logging
import time
import timeit
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from meanflow_serve.engines import PORTABLE_ENGINE, Engine, EngineOutputs, EngineSetup, open_engine
from meanflow_serve.engines.failures import raise_if_programming_error
from meanflow_serve.engines.timing import EngineTiming
from meanflow_serve.errors import MeanFlowError, describe_root_cause
from meanflow_serve.export.options import Candidate
from meanflow_serve.export.parity import ParityResult, ValidationSamples
from meanflow_serve.system.processes import call_in_child

log = logging.getLogger(__name__)

MAX_CPU_BATCH_SECONDS = 1.0  # the target duration of a CPU batch of the default maximum size
# Each batch size is timed for this duration, within these limits on the run count.
TIMING_DURATION_SECONDS, MIN_TIMED_RUNS, MAX_TIMED_RUNS = 1.0, 3, 200


@dataclass(frozen=True)
class PrecisionBreakdown:
    """The fractions of the FLOPs per image that are quantized to each integer precision."""

    int8: float = 0.0
    int16: float = 0.0
    saving: float = 0.0  # the expected saving, as a fraction of the unquantized engine's time
    layers: tuple[str, ...] = ()  # each quantized layer, with its number format

    @property
    def fractions(self) -> dict[str, float]:
        """The FLOP fraction of each integer precision in use, lowest precision first."""
        return {name: x for name, x in (("int8", self.int8), ("int16", self.int16)) if x}

    def __str__(self) -> str:
        return " and ".join(
            f"{fraction:.0%} in {name}" for name, fraction in self.fractions.items()
        )


@dataclass(frozen=True)
class BuiltEngine:
    """An engine's files and validation results. It may have failed the parity check."""

    candidate: Candidate
    directory: Path
    validation_samples: ValidationSamples
    max_batch: int
    parity: ParityResult
    # The duration of each run at batch sizes 1 and `max_batch`, including host-device copies.
    # Empty for a plan that was built without a GPU.
    run_seconds: dict[int, list[float]]
    breakdown: PrecisionBreakdown = PrecisionBreakdown()
    other_timings: tuple[EngineTiming, ...] = ()  # of the precisions that were not selected

    @property
    def precision(self) -> str:
        return next(iter(self.breakdown.fractions), self.candidate.precision)

    @property
    def timing(self) -> EngineTiming:
        candidate = self.candidate
        milliseconds = {size: round(1e3 * min(runs), 4) for size, runs in self.run_seconds.items()}
        return EngineTiming(
            candidate.engine,
            self.precision,
            candidate.devices.primary_device,
            candidate.custom_kernels,
            milliseconds,
        )

    @property
    def timings(self) -> tuple[EngineTiming, ...]:
        return (self.timing, *self.other_timings) if self.run_seconds else ()

    def add_timings(self, other: "BuiltEngine") -> "BuiltEngine":
        return replace(self, other_timings=(*self.other_timings, *other.timings))


def tune_engine(candidate: Candidate, directory: Path, setup: EngineSetup) -> None:
    """Writes the engine's GPU-specific files, if it has any, next to the trace in `directory`."""
    if candidate.descriptor.builds_plan:
        from meanflow_serve.export.trt_plan import build_plan

        build_plan(directory, directory, setup)
    if candidate.custom_kernels:
        from meanflow_serve.engines.gpu.tuning import tune_program

        tune_program(directory, setup)


class _TimedEngine:
    """Records the time of every call, so that the parity check's runs also count as timed runs."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.run_seconds: defaultdict[int, list[float]] = defaultdict(list)  # by batch size

    def __call__(self, noise: NDArray[np.float32], class_id: NDArray[np.int64]) -> EngineOutputs:
        start = time.perf_counter()
        outputs = self.engine(noise, class_id)
        self.run_seconds[len(noise)].append(time.perf_counter() - start)
        return outputs


# The `max_batch`, `parity` and `run_seconds` of a BuiltEngine.
_ValidationResults = tuple[int, ParityResult, dict[int, list[float]]]


@dataclass(frozen=True)
class ValidationRun:
    candidate: Candidate
    directory: Path  # contains the trace
    setup: EngineSetup
    validation_samples: ValidationSamples
    max_batch: int
    limit_batch_by_time: bool  # whether to reduce `max_batch` to meet MAX_CPU_BATCH_SECONDS

    def run(self) -> BuiltEngine:
        results = call_in_child(self._run_in_child, "the validation process")
        return BuiltEngine(self.candidate, self.directory, self.validation_samples, *results)

    def _run_in_child(self) -> _ValidationResults:
        """Converts a runtime's failure to a MeanFlowError, so that the parent can fall back."""
        try:
            return self._run()
        except MeanFlowError:
            raise
        except Exception as error:  # each runtime defines its own exception classes
            raise_if_programming_error(error)
            log.debug("%s failed.", self.candidate, exc_info=True)
            raise MeanFlowError(describe_root_cause(error)) from error

    def _run(self) -> _ValidationResults:
        samples, max_batch = self.validation_samples, self.max_batch
        tune_engine(self.candidate, self.directory, self.setup)
        if not self.candidate.is_runnable:
            portable_engine = open_engine(PORTABLE_ENGINE, self.directory, self.setup)
            return max_batch, samples.evaluate_parity(portable_engine, (), min(3, max_batch)), {}
        engine = _TimedEngine(open_engine(self.candidate.engine, self.directory, self.setup))
        if self.limit_batch_by_time:
            max_batch = self._find_max_batch(engine)
        parity = samples.evaluate_parity(engine, self.setup.batch_sizes, max_batch)
        return max_batch, parity, {n: self._time_batch(engine, n) for n in sorted({1, max_batch})}

    def _time_batch(self, engine: _TimedEngine, batch_size: int) -> list[float]:
        run_batch, seconds = self._bind_batch(engine, batch_size), engine.run_seconds[batch_size]
        while len(seconds) < MIN_TIMED_RUNS or (
            len(seconds) < MAX_TIMED_RUNS and sum(seconds) < TIMING_DURATION_SECONDS
        ):
            run_batch()
        return seconds

    def _bind_batch(self, engine: Engine, batch_size: int) -> Callable[[], object]:
        samples = self.validation_samples
        rows = np.arange(batch_size) % len(samples.seed)
        return partial(engine, samples.noise[rows], samples.class_id[rows, None])

    def _find_max_batch(self, engine: Engine) -> int:
        batch_size = 1
        while batch_size < self.max_batch:
            # Takes the minimum of two runs, since the first also allocates buffers.
            seconds = min(timeit.repeat(self._bind_batch(engine, batch_size), number=1, repeat=2))
            if 2 * seconds > MAX_CPU_BATCH_SECONDS:
                break
            batch_size *= 2
        return batch_size
