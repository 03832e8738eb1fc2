"""Selects the fastest configuration of an implementation that reaches 40 dB PSNR."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from meanflow_serve.protocol.fidelity import DEFAULT_MIN_PSNR

# A stage maps arrays to arrays. An implementation is a pipeline of one or more stages.
Stage = Callable[..., Sequence[Any]]
# The alternative configurations of one stage: maps a label to a function that loads the stage.
StageConfigs = dict[str, Callable[[], Stage]]

MAX_TIMED_RUNS, MAX_TIMED_SECONDS = 5, 2.0  # timing of a configuration stops at either limit


@dataclass(frozen=True)
class AutotuneResult:
    label: str
    run: Stage
    notes: list[str]  # the timings and rejections, as sentences for the report


def select_fastest_config(
    stages: list[StageConfigs], inputs: Sequence[Any], measure_psnr: Callable[[Stage], float]
) -> AutotuneResult:
    """Loads the fastest pipeline with `measure_psnr` >= 40 dB, or the slowest if none qualifies.

    Stages are timed separately, so the timing cost is linear in the number of configurations.
    """
    seconds, notes = {}, []
    combinations = list(product(*stages))
    if len(combinations) == 1:
        return AutotuneResult(
            ", ".join(combinations[0]), _load_pipeline(stages, combinations[0]), notes
        )

    for configs in stages:
        for label, load in configs.items():
            seconds[label], outputs = _measure_min_seconds(load(), inputs)
            notes.append(f"{label} took {seconds[label] * 1e3:,.0f} ms.")
        inputs = outputs
    for labels in sorted(combinations, key=lambda labels: sum(map(seconds.get, labels))):
        label, pipeline = ", ".join(labels), _load_pipeline(stages, labels)
        if (min_psnr := measure_psnr(pipeline)) >= DEFAULT_MIN_PSNR:
            break
        notes.append(f"{label} was rejected at {min_psnr:.1f} dB.")
    return AutotuneResult(label, pipeline, notes)


def _measure_min_seconds(stage: Stage, inputs: Sequence[Any]) -> tuple[float, Sequence[Any]]:
    outputs, seconds = stage(*inputs), []  # untimed warmup run, which allocates buffers
    while len(seconds) < MAX_TIMED_RUNS and sum(seconds) < MAX_TIMED_SECONDS:
        start = time.perf_counter()
        stage(*inputs)
        seconds.append(time.perf_counter() - start)
    return min(seconds), outputs


def _load_pipeline(stages: list[StageConfigs], labels: Sequence[str]) -> Stage:
    loaded_stages = [configs[label]() for configs, label in zip(stages, labels, strict=True)]

    def run_pipeline(*arrays: Any) -> Sequence[Any]:
        for stage in loaded_stages:
            arrays = stage(*arrays)
        return arrays

    return run_pipeline
