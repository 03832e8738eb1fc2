"""Describes a host by the properties that can change an engine's arithmetic or speed."""

import os
import platform
import re
from importlib.metadata import distributions
from pathlib import Path

from meanflow_serve import __version__
from meanflow_serve.engines import ENGINES
from meanflow_serve.system.devices import Devices, find_gpus

RUNTIME_PREFIXES = tuple(engine.package_prefix for engine in ENGINES.values())
ISA_LIMIT_VARIABLES = ("ATEN_CPU_CAPABILITY", "DNNL_MAX_CPU_ISA", "ONEDNN_MAX_CPU_ISA")
# Other CPU flags, such as security mitigations, change with the kernel and not with the hardware.
ARITHMETIC_FLAG_PATTERN = re.compile(r"\b(?:amx|asimd|avx|bf16|f16c|fma|i8mm|sve)\w*")
CPU_MODEL_PATTERN = re.compile(r"^(?:model name|cpu family|model|CPU part)\s*: (.*)", re.MULTILINE)
CPU_INFO_PATH = Path("/proc/cpuinfo")


def describe_host(devices: Devices) -> str:
    """Returns a string that is equal on hosts with the same device models and runtime versions.

    PyTorch is imported only if `devices` has GPUs, so a CPU repository starts without it.
    """
    runtimes = {
        f"{package.name} {package.version}"
        for package in distributions()
        if str(package.name).startswith(RUNTIME_PREFIXES)
    }
    gpu_names = {str(find_gpus()[index].name) for index in devices.gpus}
    hardware = sorted(gpu_names) or _describe_cpu()
    return "; ".join([*hardware, f"meanflow-serve {__version__}", *sorted(runtimes)])


def _describe_cpu() -> list[str]:
    # This is part of cache keys and manifests. psutil reports neither the CPU model nor its flags.
    first_core = CPU_INFO_PATH.read_text().partition("\n\n")[0] if CPU_INFO_PATH.exists() else ""
    model = " ".join([platform.machine(), *CPU_MODEL_PATTERN.findall(first_core)])
    limits = [f"{name}={os.environ[name]}" for name in ISA_LIMIT_VARIABLES if name in os.environ]
    return [model, " ".join(sorted(ARITHMETIC_FLAG_PATTERN.findall(first_core))), *limits]
