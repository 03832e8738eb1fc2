"""Device discovery, GPU and CPU capabilities, and parsing of the `--device` option.

The driver and `torch.cuda.device_count` list a GPU even when CUDA cannot use it.
This module creates no CUDA context, which would allocate memory on every GPU.
"""

import logging
import os
import re
import warnings
from dataclasses import dataclass
from functools import cache

from meanflow_serve.errors import MeanFlowError, summarize_error

log = logging.getLogger(__name__)

# The minimum Linux driver version for each major CUDA version.
MIN_DRIVER_VERSIONS = {"11": 450, "12": 525, "13": 580}
# Values of ONEDNN_MAX_CPU_ISA.
ISAS_WITHOUT_VNNI = ("SSE41", "AVX", "AVX2", "AVX512_CORE")
ISAS_WITHOUT_BFLOAT16 = (*ISAS_WITHOUT_VNNI, "AVX2_VNNI", "AVX512_CORE_VNNI")


@dataclass(frozen=True)
class GpuInfo:
    """The field names are the keys of each entry of "gpus" in `meanflow check --json`."""

    index: int
    name: str | None = None
    memory: int | None = None  # in bytes
    capability: tuple[int, int] | None = None
    problem: str | None = None  # why the GPU is unusable, with the remedy; None if it is usable

    def __str__(self) -> str:
        return f"GPU {self.index}" + (f" ({self.name})" if self.name else "")


@dataclass(frozen=True)
class DriverInfo:
    version: str
    gpu_names: tuple[str, ...]


def find_driver() -> DriverInfo | None:
    """Queries NVML, which works even if the driver is too old for CUDA. Returns None on failure."""
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        names = tuple(map(pynvml.nvmlDeviceGetName, handles))
        return DriverInfo(pynvml.nvmlSystemGetDriverVersion(), names)
    except pynvml.NVMLError:
        return None


@cache
def find_gpus() -> tuple[GpuInfo, ...]:
    """Returns the GPUs that CUDA_VISIBLE_DEVICES exposes, in PyTorch's index order."""
    import torch

    if torch.version.cuda is None:
        are_gpus_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        driver = None if are_gpus_hidden else find_driver()
        problem = f"PyTorch {torch.__version__} is built without CUDA. Install its CUDA build."
        return tuple(
            GpuInfo(index, name, problem=problem)
            for index, name in enumerate(driver.gpu_names if driver else ())
        )

    # PyTorch's multi-line warnings for these cases are replaced by `problem`.
    with warnings.catch_warnings(action="ignore"):
        device_count = torch.cuda.device_count()
        try:
            if device_count:
                torch.cuda.init()
            return tuple(map(_query_gpu, range(torch.cuda.device_count())))
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            return _describe_cuda_init_failure(device_count, error)


def _query_gpu(index: int) -> GpuInfo:
    import torch

    properties, targets = torch.cuda.get_device_properties(index), torch.cuda.get_arch_list()
    capability, problem = (properties.major, properties.minor), None
    if not any(_is_arch_compatible(target, capability) for target in targets):
        problem = (
            f"it has compute capability {properties.major}.{properties.minor}, and PyTorch "
            f"{torch.__version__} is built for {', '.join(targets)}. Install a compatible build."
        )
    return GpuInfo(index, properties.name, properties.total_memory, capability, problem)


def _is_arch_compatible(target: str, capability: tuple[int, int]) -> bool:
    """Checks a build target: `sm_80` runs on 8.x GPUs, and `compute_80` on 8.0 or later."""
    target_capability = divmod(int(re.sub(r"[^0-9]", "", target)), 10)
    return target_capability <= capability and (
        target.startswith("compute") or target_capability[0] == capability[0]
    )


def _describe_cuda_init_failure(gpu_count: int, error: Exception) -> tuple[GpuInfo, ...]:
    import torch

    driver, cuda_version = find_driver(), str(torch.version.cuda)
    min_version = MIN_DRIVER_VERSIONS.get(cuda_version.partition(".")[0])
    required_driver = (
        f"NVIDIA driver {min_version} or later" if min_version else "a compatible NVIDIA driver"
    )
    installed_driver = f", and this host has {driver.version}" if driver else ""
    cause = summarize_error(error).partition(". ")[0].rstrip(".")
    problem = (
        f"CUDA failed to initialize ({cause}). PyTorch {torch.__version__} has CUDA "
        f"{cuda_version}, which needs {required_driver}{installed_driver}."
    )
    # If CUDA_VISIBLE_DEVICES hides some GPUs, the driver's indices differ from PyTorch's.
    names = (
        driver.gpu_names if driver and len(driver.gpu_names) == gpu_count else [None] * gpu_count
    )
    return tuple(GpuInfo(index, name, problem=problem) for index, name in enumerate(names))


@dataclass(frozen=True)
class Devices:
    """The GPUs to use. An empty tuple means the CPU."""

    gpus: tuple[int, ...] = ()

    @property
    def primary_device(self) -> str:
        return f"cuda:{self.gpus[0]}" if self.gpus else "cpu"

    def __str__(self) -> str:
        return "cuda:" + ",".join(map(str, self.gpus)) if self.gpus else "cpu"


def resolve_devices(option: str) -> Devices:
    """Parses `--device`. An unusable GPU is skipped with a warning, or raises if it is named."""
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+(,[0-9]+)*)?", option):
        raise MeanFlowError(f"Unknown device {option!r}. Use auto, cpu, cuda, cuda:0 or cuda:0,1.")
    if option == "cpu":
        return Devices()
    gpus = find_gpus()
    usable_devices = Devices(tuple(gpu.index for gpu in gpus if not gpu.problem))
    if option == "auto" or (option == "cuda" and usable_devices.gpus):
        for gpu in gpus:
            if gpu.problem:
                log.warning("%s cannot be used: %s Using %s.", gpu, gpu.problem, usable_devices)
        return usable_devices

    hint = "Use --device auto or --device cpu."
    requested_indices = tuple(dict.fromkeys(map(int, re.findall(r"[0-9]+", option)))) or (0,)
    if max(requested_indices) >= len(gpus):
        raise MeanFlowError(
            f"Device {option} does not exist: PyTorch sees {len(gpus)} NVIDIA GPUs. {hint}"
        )
    for index in requested_indices:
        if problem := gpus[index].problem:
            raise MeanFlowError(f"{gpus[index]} cannot be used: {problem}\n{hint}")
    return Devices(requested_indices)


def get_cpu_precisions() -> set[str]:
    """Returns the precisions that this CPU supports natively. Emulation is slower than float32.

    OpenVINO and PyTorch honor ONEDNN_MAX_CPU_ISA, so the precisions that it disables are omitted.
    """
    import torch

    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper()
    has_vnni = torch.cpu._is_vnni_supported() or torch.cpu.get_capabilities().get("avx_vnni")
    flags = {
        "bf16": torch.cpu._is_avx512_bf16_supported() and max_isa not in ISAS_WITHOUT_BFLOAT16,
        "int16": torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"),
        # Without VNNI, the accumulators of an int8 dot product saturate.
        "int8": has_vnni and max_isa not in ISAS_WITHOUT_VNNI,
    }
    return {"fp32", *(name for name, is_supported in flags.items() if is_supported)}


def has_amx() -> bool:
    """Returns whether the CPU has Intel AMX, which accelerates bfloat16 and int8 GEMMs."""
    import torch

    return "bf16" in get_cpu_precisions() and bool(torch.cpu.get_capabilities().get("amx_bf16"))


def has_bfloat16(device: str) -> bool:
    import torch

    if device == "cpu":
        return "bf16" in get_cpu_precisions()
    return torch.cuda.get_device_capability(device) >= (8, 0)
