"""The host properties that determine which engines can run, and that a bug report needs."""

import platform
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

import torch

from meanflow_serve import __version__
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.server.triton.installation import TritonInstallation
from meanflow_serve.system import host
from meanflow_serve.system.devices import GpuInfo, find_driver, find_gpus, get_cpu_precisions

PACKAGES = (
    *("torch", "numpy", "diffusers", "onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu"),
    *("llvmlite", "openvino", "tensorrt", "tensorrt-rtx", "tritonclient"),
)
# CPU features that affect engine throughput.
X86_FLAGS = ("avx2", "avx512_f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_bf16", "amx_int8")
ARM_FLAGS = ("neon", "sve", "bf16", "i8mm")


@dataclass(frozen=True)
class HostInfo:
    """The field names are the keys under "machine" in `meanflow check --json`."""

    system: str
    versions: dict[str, str | None]  # None for a package that is not installed
    cuda: str | None  # the CUDA version that PyTorch was built for
    processor: str  # CPU model name
    cores: int
    features: list[str]  # the supported subset of X86_FLAGS and ARM_FLAGS
    cpu_precisions: list[str]
    memory: int  # in bytes
    free_shared_memory: int | None  # in bytes
    driver: str | None
    gpus: tuple[GpuInfo, ...]
    triton: str | None  # description of the Triton installation
    triton_problem: str | None  # the error message if there is no usable installation

    @classmethod
    def detect(cls) -> "HostInfo":
        try:
            triton, triton_problem = str(TritonInstallation.find()), None
        except MeanFlowError as error:
            triton, triton_problem = None, str(error)
        cpu_info, driver = torch.cpu.get_capabilities(), find_driver()
        return cls(
            system=platform.platform(),
            versions={
                "meanflow-serve": __version__,
                "python": platform.python_version(),
                **{name: _get_package_version(name) for name in PACKAGES},
            },
            cuda=torch.version.cuda,
            processor=cpu_info["cpu_name"],
            cores=host.get_cpu_count(),
            features=[name for name in (*X86_FLAGS, *ARM_FLAGS) if cpu_info.get(name)],
            cpu_precisions=sorted(get_cpu_precisions()),
            memory=host.get_memory_limit(),
            free_shared_memory=host.get_free_shared_memory(),
            driver=driver.version if driver else None,
            gpus=find_gpus(),
            triton=triton,
            triton_problem=triton_problem,
        )

    def __str__(self) -> str:
        cuda = f"is built for CUDA {self.cuda}" if self.cuda else "is built without CUDA"
        shared = self.free_shared_memory
        gpus = [_describe_gpu(gpu) for gpu in self.gpus] or ["none"]
        missing_packages = [
            name for name, installed_version in self.versions.items() if not installed_version
        ]
        if self.versions["onnxruntime-gpu"]:  # this distribution provides the onnxruntime module
            missing_packages = [name for name in missing_packages if name != "onnxruntime"]
        lines = [
            ("Versions", ", ".join(f"{k} {v}" for k, v in self.versions.items() if v)),
            ("Not installed", ", ".join(missing_packages)),
            ("System", self.system),
            ("CPU", f"{self.processor}, {self.cores} cores, with {' '.join(self.features)}"),
            ("Memory", _format_gigabytes(self.memory)),
            ("Shared memory", "none" if shared is None else f"{_format_gigabytes(shared)} free"),
            ("Driver", f"{self.driver or 'no NVIDIA driver detected'}; PyTorch {cuda}"),
            *(("GPU", text) for text in gpus),
            ("Triton", self.triton or self.triton_problem),
        ]
        return "\n".join(f"{label + ':':<15}{text}" for label, text in lines)


def _get_package_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _format_gigabytes(byte_count: int) -> str:
    return f"{byte_count / 1e9:.3g} GB" if byte_count < 1e12 else f"{byte_count / 1e9:.0f} GB"


def _describe_gpu(gpu: GpuInfo) -> str:
    if gpu.problem:
        return f"{gpu} cannot be used: {gpu.problem}"
    assert gpu.memory and gpu.capability
    major, minor = gpu.capability
    return f"{gpu}, {_format_gigabytes(gpu.memory)}, compute capability {major}.{minor}"
