"""Export options, and the candidate engines that they allow."""

import re
from dataclasses import dataclass, replace
from itertools import groupby

from meanflow_serve.engines import ENGINES, EngineDescriptor, Runtime, get_engine_runtime
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.protocol.fidelity import DEFAULT_MIN_PSNR
from meanflow_serve.protocol.inputs import DEFAULT_MODEL_NAME
from meanflow_serve.system.devices import Devices, find_gpus, get_cpu_precisions, has_amx

# The per-layer integer precisions that each `--precision` value allows.
ALLOWED_INTEGER_PRECISIONS = {
    "auto": ("int16", "int8"),
    "int8": ("int16", "int8"),
    "no-int8": ("int16",),
    "int16": ("int16",),
}
MAX_BATCH_LIMIT = 4096
# From this size, the llvm engine is faster than OpenVINO without AMX.
LARGE_MODEL_WEIGHT_COUNT = 20_000_000
SLOW_FP16_CAPABILITY = (6, 1)  # these GPUs run fp16 at 1/64 of the float32 rate


@dataclass(frozen=True)
class ExportOptions:
    name: str = DEFAULT_MODEL_NAME
    engine: str = "auto"
    precision: str = "auto"
    device: str = "auto"
    max_batch: int | None = None
    min_psnr: float = DEFAULT_MIN_PSNR
    fingerprint: str | None = None  # if set, an export with a different fingerprint is rejected

    def __post_init__(self) -> None:
        # The name becomes a directory name. A dot is reserved for the stage directories.
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", self.name):
            raise MeanFlowError(
                f"Invalid model name {self.name!r}. Use up to 64 letters, digits, - and _."
            )
        if self.engine not in ("auto", *ENGINES):
            raise MeanFlowError(f"Unknown engine {self.engine!r}. Use auto, {', '.join(ENGINES)}.")
        if self.max_batch is not None and self.max_batch not in range(1, MAX_BATCH_LIMIT + 1):
            raise MeanFlowError(
                f"--max-batch must be from 1 to {MAX_BATCH_LIMIT}, not {self.max_batch}."
            )
        if not 0 <= self.min_psnr <= 100:
            raise MeanFlowError(f"--min-psnr must be from 0 to 100 dB, not {self.min_psnr}.")


@dataclass(frozen=True)
class Candidate:
    """An engine, precision and device set that an export can try."""

    engine: str
    precision: str
    devices: Devices
    custom_kernels: bool = False  # whether it uses the kernels of `engines.gpu`

    @property
    def descriptor(self) -> EngineDescriptor:
        return ENGINES[self.engine]

    @property
    def is_runnable(self) -> bool:
        """Whether this host can run it. A TensorRT plan can be built without a GPU."""
        return bool(self.devices.gpus or self.descriptor.cpu_precisions)

    @property
    def runs_on_cpu(self) -> bool:
        return self.is_runnable and not self.devices.gpus

    @property
    def integer_precisions(self) -> list[str]:
        """The precisions that individual layers can be quantized to, highest first."""
        has_kernels = self.descriptor.generates_cpu_kernels
        has_int8 = self.descriptor.supports_int8 and (has_kernels or "int8" in get_cpu_precisions())
        return ["int16"] * (has_kernels and self.precision == "fp32") + ["int8"] * has_int8

    def get_runtime(self) -> Runtime:
        """Returns the engine's library and version. Raises if it is unavailable on this host."""
        runtime = get_engine_runtime(self.engine, self.devices.primary_device)
        if runtime.gpu:
            gpu_names = sorted({str(find_gpus()[index].name) for index in self.devices.gpus})
            if len(gpu_names) > 1:
                raise MeanFlowError(
                    "a TensorRT plan is specific to one GPU model, but --device selects "
                    f"{' and '.join(gpu_names)}. Select GPUs of one model."
                )
        return runtime

    def __str__(self) -> str:
        name = f"{self.engine} {self.precision}" + " with custom kernels" * self.custom_kernels
        return name + (f" on {self.devices}" if self.is_runnable else "")


def _is_eligible(candidate: Candidate, options: ExportOptions) -> bool:
    """Returns whether the candidate suits its devices, or is requested although it is slow."""
    if gpu_indices := candidate.devices.gpus:
        capabilities = [gpu.capability for gpu in find_gpus() if gpu.index in gpu_indices]
        is_slow = candidate.precision == "fp16" and SLOW_FP16_CAPABILITY in capabilities
        return not is_slow or options.precision == "fp16"
    engine, required = candidate.descriptor, candidate.descriptor.required_cpu_precision
    if not engine.is_auto_on_cpu or (required and required not in get_cpu_precisions()):
        return options.engine == candidate.engine
    return candidate.precision in get_cpu_precisions()


def list_candidates(
    options: ExportOptions, devices: Devices, weight_count: int = 0
) -> list[Candidate]:
    """Returns the candidates that `options` allows, in order of preference."""
    # `--device auto` falls back to the CPU if no engine can use the GPU.
    targets = [devices, Devices()] if devices.gpus and options.device == "auto" else [devices]
    available = [
        candidate
        for target in targets
        for name, engine in ENGINES.items()
        for precision in (engine.gpu_precisions if target.gpus else engine.cpu_precisions)
        if _is_eligible(candidate := Candidate(name, precision, target), options)
    ]
    uses_cpu_baseline = _uses_cpu_baseline(options, weight_count)

    def get_rank(candidate: Candidate) -> tuple[bool, bool]:
        """Orders GPU before CPU candidates, and on each device the baseline first."""
        if candidate.runs_on_cpu:
            return True, not (uses_cpu_baseline and candidate.descriptor.is_cpu_baseline)
        return False, not candidate.descriptor.is_gpu_baseline

    available.sort(key=get_rank)
    if (requested := ENGINES.get(options.engine)) and requested.builds_plan:
        get_engine_runtime(options.engine, devices.primary_device)  # fails early if not installed
        # A plan can be built even if `devices` has no GPU.
        available = [Candidate(options.engine, name, devices) for name in requested.gpu_precisions]
    allowed = [
        candidate
        for candidate in available
        if options.engine in ("auto", candidate.engine)
        and options.precision
        in ("auto", "no-int8", candidate.precision, *candidate.integer_precisions)
    ]
    if not allowed:
        raise MeanFlowError(
            f"--engine {options.engine} --precision {options.precision} is not available on this "
            f"host. Available: {', '.join(map(str, available))}."
        )
    return allowed


def _uses_cpu_baseline(options: ExportOptions, weight_count: int) -> bool:
    """Returns whether the CPU baseline may be fastest: for a small model, or with AMX."""
    return weight_count < LARGE_MODEL_WEIGHT_COUNT or (has_amx() and options.precision != "fp32")


def add_custom_kernel_candidates(candidates: list[Candidate]) -> list[Candidate]:
    """Returns `candidates` with a custom-kernel variant after each engine that supports one."""
    result = []
    for _, group in groupby(candidates, lambda candidate: (candidate.engine, candidate.devices)):
        first, *others = group
        result += [first, *others]
        if first.precision == first.descriptor.custom_kernel_precision:
            result.append(replace(first, custom_kernels=True))
    return result


def group_candidates(
    candidates: list[Candidate], options: ExportOptions, weight_count: int
) -> list[list[Candidate]]:
    """Splits `candidates` into groups whose engines must be timed to find the fastest."""
    uses_cpu_baseline = _uses_cpu_baseline(options, weight_count)

    def get_group_key(candidate: Candidate) -> object:
        is_compared_on_cpu = uses_cpu_baseline and candidate.descriptor.is_tuned_for_cpu
        is_compared = candidate.devices.gpus or is_compared_on_cpu
        return candidate.devices if is_compared else candidate.engine

    return [list(group) for _, group in groupby(candidates, get_group_key)]
