"""Builds, validates and benchmarks every engine and precision, using the exporter's builder.

This module needs neither Triton nor the gateway's dependencies, so it runs on a bare GPU host.
"""

import logging
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from meanflow_serve.engines import ENGINES
from meanflow_serve.engines.failures import raise_if_programming_error
from meanflow_serve.errors import (
    MeanFlowError,
    NonFiniteImageError,
    ParityError,
    describe_root_cause,
)
from meanflow_serve.export.builder import EngineBuilder
from meanflow_serve.export.options import Candidate, ExportOptions, add_custom_kernel_candidates
from meanflow_serve.export.parity import NonFiniteOutputError
from meanflow_serve.export.quantization.search import quantize_engine
from meanflow_serve.export.rewrites.layers import has_3x3_convolution
from meanflow_serve.model.generator import Generator
from meanflow_serve.system.devices import Devices, get_cpu_precisions, resolve_devices

log = logging.getLogger(__name__)

# In dB. Reduced precision can fail the parity check, but a PSNR below this is not rounding error.
MIN_IMPRECISE_PSNR = 25.0

CheckStatus = Literal["passed", "imprecise", "wrong", "failed", "skipped"]


@dataclass(frozen=True)
class BatchTiming:
    batch: int
    milliseconds: float
    images_per_second: float


@dataclass(frozen=True)
class EngineCheckResult:
    """One row of the report. The field names are the keys of `meanflow check --json`."""

    engine: str
    precision: str
    device: str
    status: CheckStatus = "skipped"
    reason: str | None = None
    worst_psnr: float | None = None  # minimum over the validation samples, in dB
    timings: list[BatchTiming] = field(default_factory=list)  # at batch sizes 1 and --max-batch
    custom_kernels: bool = False

    def __str__(self) -> str:
        parts = [
            "custom kernels" if self.custom_kernels else None,
            f"{self.worst_psnr:.1f} dB" if self.worst_psnr is not None else None,
            *(
                f"batch {t.batch}: {t.milliseconds:.2f} ms, {t.images_per_second:.1f} images/s"
                for t in self.timings
            ),
            self.reason,
        ]
        columns = f"{self.engine:<9} {self.precision:<5} {self.device:<7} {self.status:<10}"
        return columns + "; ".join(filter(None, parts))


def check_engines(generator: Generator, options: ExportOptions) -> Iterator[EngineCheckResult]:
    """Yields a result for each engine and precision that `options` allows, GPU engines first."""
    gpu = Devices(resolve_devices(options.device).gpus[:1])
    with tempfile.TemporaryDirectory(prefix="meanflow-check-") as work_directory:
        builder = EngineBuilder(generator, Path(work_directory), options)
        for result in _list_requested_checks(options, gpu):
            devices = gpu if result.device != "cpu" else Devices()
            try:
                candidate = _create_candidate(result, devices)
            except MeanFlowError as error:
                yield replace(result, reason=describe_root_cause(error))
            else:
                candidates = [candidate]
                if has_3x3_convolution(generator):
                    candidates = add_custom_kernel_candidates(candidates)
                for variant in candidates:
                    yield _run_check(
                        builder, variant, replace(result, custom_kernels=variant.custom_kernels)
                    )


def _list_requested_checks(options: ExportOptions, gpu: Devices) -> list[EngineCheckResult]:
    """Returns a "skipped" result for each requested combination, even if this host lacks it."""
    gpu_name = gpu.primary_device if gpu.gpus else "cuda"
    results = [
        EngineCheckResult(engine, precision, device)
        for device in {"auto": [gpu_name, "cpu"], "cpu": ["cpu"]}.get(options.device, [gpu_name])
        for engine, descriptor in ENGINES.items()
        for precision in (
            (*descriptor.cpu_precisions, *["int8"] * descriptor.supports_int8)
            if device == "cpu"
            else descriptor.gpu_precisions
        )
        if options.engine in ("auto", engine) and options.precision in ("auto", precision)
    ]
    if not results:
        raise MeanFlowError(
            f"Unsupported combination: --engine {options.engine} --precision {options.precision} "
            f"--device {options.device}. Omit these options to check every combination."
        )
    return results


def _create_candidate(result: EngineCheckResult, devices: Devices) -> Candidate:
    """Returns the candidate to build for `result`, or raises with the reason to skip it."""
    precision = result.precision
    if result.device != "cpu" and not devices.gpus:
        raise MeanFlowError("no usable GPU was found.")
    if precision == "int8":  # unquantized layers use the engine's fastest precision
        engine_precisions = ENGINES[result.engine].cpu_precisions
        precision = next(name for name in engine_precisions if name in get_cpu_precisions())
    candidate = Candidate(result.engine, precision, devices)
    supported = candidate.integer_precisions if result.precision == "int8" else get_cpu_precisions()
    if not (devices.gpus or result.precision in supported):
        raise MeanFlowError(f"this CPU has no {result.precision} instructions.")
    candidate.get_runtime()
    return candidate


def _run_check(
    builder: EngineBuilder, candidate: Candidate, result: EngineCheckResult
) -> EngineCheckResult:
    """Builds `candidate` and returns `result` with its status, PSNR and timings."""
    try:
        engine = builder.build(candidate)
        if result.precision == "int8":
            if not builder.passes_parity(engine):  # int8 needs a baseline with PSNR headroom
                engine = builder.build(replace(candidate, precision="fp32"))
            engine = quantize_engine(
                builder, engine, engine.candidate.integer_precisions, required_precision="int8"
            )
    except NonFiniteImageError:  # the float32 reference failed, so no engine can be validated
        raise
    except NonFiniteOutputError as error:
        return replace(result, status="wrong", reason=describe_root_cause(error))
    except ParityError as error:
        return replace(result, status="imprecise", reason=describe_root_cause(error))
    except Exception as error:
        raise_if_programming_error(error)
        log.debug("%s failed.", candidate, exc_info=True)
        return replace(result, status="failed", reason=describe_root_cause(error))

    medians = {size: statistics.median(runs) for size, runs in engine.run_seconds.items()}
    timings = [BatchTiming(size, 1e3 * median, size / median) for size, median in medians.items()]
    result = replace(result, worst_psnr=engine.parity.min_psnr, timings=timings)
    if builder.passes_parity(engine):
        breakdown = f"it uses {engine.breakdown}." if engine.breakdown.fractions else None
        return replace(result, status="passed", reason=breakdown)
    is_wrong = result.precision == "fp32" or engine.parity.min_psnr < MIN_IMPRECISE_PSNR
    reason = f"{engine.parity}, below {builder.options.min_psnr:g}."
    return replace(result, status="wrong" if is_wrong else "imprecise", reason=reason)
