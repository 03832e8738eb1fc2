"""Builds one candidate engine and runs the parity check on it.

The reference images, rewrites and traces are all computed on the CPU. Only the validation run uses
a GPU, so an export is the same on every host, and a busy GPU fails only the GPU candidates.
"""

import logging
import math
import secrets
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch.export import ExportedProgram

from meanflow_serve.engines import ONNX_FILE, EngineSetup
from meanflow_serve.errors import ParityError
from meanflow_serve.export.options import Candidate, ExportOptions
from meanflow_serve.export.parity import ValidationSamples
from meanflow_serve.export.rewrites.exact import apply_exact_rewrites, fold_conditioning
from meanflow_serve.export.rewrites.fp16 import convert_to_fp16
from meanflow_serve.export.rewrites.layers import copy_to_cpu
from meanflow_serve.export.sample_generation import EngineInputs, generate_validation_samples
from meanflow_serve.export.trace import trace_program, write_onnx_graph, write_program
from meanflow_serve.export.validation_run import BuiltEngine, PrecisionBreakdown, ValidationRun
from meanflow_serve.export.workload import Workload
from meanflow_serve.model.generator import Generator, use_ieee_float32

log = logging.getLogger(__name__)


class EngineBuilder:
    """Builds engines for one generator. They share validation samples, rewrites and traces."""

    def __init__(
        self,
        generator: Generator,
        work_directory: Path,
        options: ExportOptions,
        is_baseline: bool = False,
    ) -> None:
        """With `is_baseline`, PyTorch computes all validation samples and wrapped conditioning.

        Releases before 0.8.0 did so, and their exports' quantized layers depend on it.
        """
        self.work_directory, self.options, self.is_baseline = work_directory, options, is_baseline
        self.generator = copy_to_cpu(generator)

    @cached_property
    def folded_generator(self) -> Generator:
        """The generator for engines with custom kernels, which subsume the other rewrites."""
        return fold_conditioning(self.generator, folds_traced_layers=not self.is_baseline)

    @cached_property
    def unbatched_program(self) -> ExportedProgram:
        """The trace of `folded_generator` at batch size 1, for the CPU kernels."""
        return trace_program(self.folded_generator, batched=False)

    @cached_property
    def rewritten_generator(self) -> Generator:
        with use_ieee_float32():
            return apply_exact_rewrites(self.folded_generator)

    @cached_property
    def workload(self) -> Workload:
        return Workload.from_generator(self.rewritten_generator)

    @cached_property
    def validation_samples(self) -> ValidationSamples:
        engine_inputs = EngineInputs(
            self.folded_generator, lambda: self.unbatched_program, self.options.min_psnr
        )
        return generate_validation_samples(
            self.generator, self.workload, None if self.is_baseline else engine_inputs
        )

    def build(self, candidate: Candidate) -> BuiltEngine:
        """Builds and validates `candidate`. The result may have failed the parity check."""
        candidate.get_runtime()  # fails early if the runtime is not installed
        calibration_inputs = self.validation_samples.get_calibration_inputs()
        log.info("Building %s.", candidate)
        # The engines that load ONNX share one trace per float width.
        name = "graph" if candidate.descriptor.trace_file == ONNX_FILE else candidate.engine
        name += "-custom" * candidate.custom_kernels
        directory = self.work_directory / f"{name}-{16 if candidate.precision == 'fp16' else 32}"
        if not directory.exists():
            write_files = partial(
                self.write_trace, candidate, calibration_inputs=calibration_inputs
            )
            _write_new_directory(directory, write_files)
        return self._run_validation(candidate, directory)

    def write_trace(
        self,
        candidate: Candidate,
        directory: Path,
        calibration_inputs: tuple[Sequence[int], Sequence[int]],
    ) -> None:
        """Writes the candidate's trace. `calibration_inputs` are class IDs and seeds for fp16."""
        engine = candidate.descriptor
        if engine.generates_cpu_kernels:
            return torch.export.save(self.unbatched_program, directory / engine.trace_file)
        generator = self.folded_generator if candidate.custom_kernels else self.rewritten_generator
        if candidate.precision == "fp16":
            generator = convert_to_fp16(generator, *calibration_inputs)
        if engine.trace_file == ONNX_FILE:
            write_onnx_graph(generator, directory / ONNX_FILE)
        else:
            write_program(generator, directory / engine.trace_file, engine.supports_batching)

    def build_quantized(
        self,
        candidate: Candidate,
        write_files: Callable[[Path], None],
        breakdown: PrecisionBreakdown,
    ) -> BuiltEngine:
        """Validates the partly quantized engine that `write_files(directory)` writes."""
        directory = self.work_directory / f"quantized-{secrets.token_hex(4)}"
        _write_new_directory(directory, write_files)
        built = replace(self._run_validation(candidate, directory), breakdown=breakdown)
        log.info("With %s, %s.", breakdown, built.parity)
        return built

    def passes_parity(self, built: BuiltEngine) -> bool:
        return built.parity.psnr_lower_bound >= self.options.min_psnr

    def require_parity(self, built: BuiltEngine) -> BuiltEngine:
        """Returns `built` if it passed the parity check, and raises ParityError otherwise."""
        if not self.passes_parity(built):
            raise ParityError(
                f"{built.parity}, below {self.options.min_psnr:g}. "
                f"--min-psnr {math.floor(built.parity.psnr_lower_bound)} would allow it."
            )
        log.info("Parity check passed: %s.", built.parity)
        if built.run_seconds:
            log.info("Timed %s.", built.timing)
        return built

    def _run_validation(self, candidate: Candidate, directory: Path) -> BuiltEngine:
        max_batch = self.options.max_batch or self.workload.get_default_max_batch(candidate)
        setup = EngineSetup(
            candidate.precision,
            candidate.devices.primary_device,
            self.rewritten_generator.noise_shape,
            self.workload.get_compiled_batch_sizes(candidate, max_batch),
        )
        if not candidate.is_runnable:
            log.warning(
                "The plan cannot run without a GPU. Its ONNX graph is validated in ONNX Runtime, "
                "and `meanflow serve` validates the plan before serving it."
            )
        limit_batch_by_time = candidate.runs_on_cpu and not self.options.max_batch
        return ValidationRun(
            candidate, directory, setup, self.validation_samples, max_batch, limit_batch_by_time
        ).run()


def _write_new_directory(directory: Path, write_files: Callable[[Path], None]) -> None:
    """Creates and fills `directory`. Removes it on failure, so that no partial trace is reused."""
    directory.mkdir()
    try:
        write_files(directory)
    except BaseException:
        shutil.rmtree(directory)
        raise
