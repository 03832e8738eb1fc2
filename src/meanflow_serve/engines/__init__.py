"""The inference engines that run an export. The parity check and Triton use the same code.

To add an engine, write a module with `get_runtime` and `load_engine`, and describe it in ENGINES.
Code outside this package reads the descriptor, and never compares an engine's name. This module
imports no runtime library.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanflow_serve.engines.failures import raise_if_programming_error
from meanflow_serve.errors import MeanFlowError, describe_root_cause, summarize_error

ONNX_FILE = "model.onnx"
PLAN_FILE = "model.plan"  # a TensorRT plan, built from ONNX_FILE
PROGRAM_FILE = "model.pt2"  # a torch.export program
LAYER_CONFIGS_FILE = "methods.json"  # the llvm engine's kernel configuration per quantized layer
KERNEL_CONFIGS_FILE = "kernels.json"  # the tuned configurations of the custom GPU kernels
TUNED_BATCH_SIZE = 8  # the batch size that a TensorRT plan's batched profile is optimized for

# An engine maps noise [N,C,H,W] and class IDs [N,1] to pixels [N,H,W,C] and `finite` [N,1].
EngineOutputs = tuple[NDArray[np.uint8], NDArray[np.bool_]]
Engine = Callable[[NDArray[np.float32], NDArray[np.int64]], EngineOutputs]


@dataclass(frozen=True)
class Runtime:
    """The library that built an engine. A TensorRT plan requires the same one to run."""

    name: str
    version: str
    gpu: str | None = None  # the GPU model that a plan targets; None if built without a GPU

    def __str__(self) -> str:
        return f"{self.name} {self.version}" + (f" on {self.gpu}" if self.gpu else "")


@dataclass(frozen=True)
class EngineSetup:
    precision: str  # the precision of the layers that are not quantized individually
    device: str
    noise_shape: tuple[int, int, int]
    batch_sizes: tuple[int, ...]  # the batch sizes to compile for, always including 1
    library_name: str | None = None  # the TensorRT package that built the plan; None for default
    float32_residuals: bool = True  # False only in benchmarks of unmodified OpenVINO


@dataclass(frozen=True)
class NativeBackend:
    """A built-in Triton backend that computes exactly what the parity check validated."""

    # If the backend loads only files built by its own version of the runtime: the environment
    # variable in which NVIDIA's container image states that version.
    version_variable: str | None = None
    cuda_parameters: Mapping[str, str] = field(default_factory=dict)  # for its CUDA accelerator

    def supports_version(self, runtime_version: str) -> bool:
        """Returns whether the backend can load a file built by `runtime_version`."""
        if self.version_variable is None:
            return True
        backend_version = os.environ.get(self.version_variable, "")
        return _parse_version(backend_version) == _parse_version(runtime_version)


def _parse_version(version: str) -> list[str]:
    """Returns the first four components of `version`, without a suffix such as -1+cuda13.0."""
    return re.findall(r"[0-9]+", version)[:4]


@dataclass(frozen=True, kw_only=True)
class EngineDescriptor:
    """An engine's files and capabilities."""

    module: str  # a module of this package, with `get_runtime` and `load_engine`
    package_prefix: str  # the prefix of its runtime's distribution names
    backend: str  # the backend name in the stored Triton configuration
    native_backend: NativeBackend | None = None  # None if only the Python backend can run it
    trace_file: str  # the trace format: ONNX_FILE or PROGRAM_FILE
    builds_plan: bool = False  # compiles the trace to a GPU-specific PLAN_FILE
    uses_torch_compile: bool = False  # compiles at every load, which is slow even on a CPU
    supports_batching: bool = True  # False if it is traced and compiled for batch size 1 only

    # The supported precisions per device type, fastest first.
    cpu_precisions: tuple[str, ...] = ()
    gpu_precisions: tuple[str, ...] = ()
    supports_int8: bool = False  # individual layers can be int8 on a CPU
    # Generates a CPU kernel per layer. Layers can then be int16, or int8 without VNNI.
    generates_cpu_kernels: bool = False
    custom_kernel_precision: str | None = None  # the precision in which it can use `engines.gpu`

    # These control `--engine auto`.
    is_auto_on_cpu: bool = True  # if False, it runs on a CPU only when requested by name
    required_cpu_precision: str | None = None  # likewise, on a CPU that lacks this precision
    is_tuned_for_cpu: bool = False  # timed against the CPU baseline, if that applies
    is_cpu_baseline: bool = False  # the first choice for a small model, or on a CPU with AMX
    is_gpu_baseline: bool = False  # the first choice on a GPU

    @property
    def model_file(self) -> str:
        """The file of an export that the engine loads."""
        return PLAN_FILE if self.builds_plan else self.trace_file

    def get_fallback_precision(
        self, directory: Path, precision: str, float_precision: str, unsupported: Collection[str]
    ) -> str | None:
        """Returns the precision that an export runs in on a CPU without the `unsupported` ones.

        `directory` holds the engine's files, and `precision` and `float_precision` are from the
        export's manifest. Returns None if the arithmetic is unchanged.
        """
        float_precision = "fp32" if float_precision in unsupported else float_precision
        if not self.generates_cpu_kernels:
            return "int8" if precision == "int8" else float_precision
        layer_configs = json.loads((directory / LAYER_CONFIGS_FILE).read_text())
        formats = {config["format"] for config in layer_configs.values()}
        if "int8" not in formats:  # "int7" weights do not require VNNI
            return None
        return "int8" if "int7" in formats else "int16" if "int16" in formats else float_precision


# The CPU engines are ordered fastest first for a large model.
ENGINES = {
    "tensorrt": EngineDescriptor(
        module="tensor_rt",
        package_prefix="tensorrt",
        backend="tensorrt",
        native_backend=NativeBackend(version_variable="TRT_VERSION"),
        trace_file=ONNX_FILE,
        builds_plan=True,
        gpu_precisions=("fp16", "fp32"),
    ),
    "torch": EngineDescriptor(
        module="py_torch",
        package_prefix="torch",
        backend="torch",
        trace_file=PROGRAM_FILE,
        uses_torch_compile=True,
        cpu_precisions=("fp32",),
        gpu_precisions=("fp16", "fp32"),
        custom_kernel_precision="fp16",
        is_auto_on_cpu=False,  # it is slower than the other engines, and requires a C++ compiler
        is_gpu_baseline=True,
    ),
    "llvm": EngineDescriptor(
        module="llvm",
        package_prefix="llvmlite",
        backend="llvm",
        trace_file=PROGRAM_FILE,
        supports_batching=False,
        cpu_precisions=("int16", "fp32"),
        supports_int8=True,
        generates_cpu_kernels=True,
        required_cpu_precision="int16",
        is_tuned_for_cpu=True,
    ),
    "openvino": EngineDescriptor(
        module="open_vino",
        package_prefix="openvino",
        backend="openvino",
        native_backend=None,  # Triton's OpenVINO backend would choose its own precision
        trace_file=ONNX_FILE,
        cpu_precisions=("bf16", "fp32"),
        supports_int8=True,
        is_tuned_for_cpu=True,
        is_cpu_baseline=True,  # it batches a small model, and is the only engine that uses AMX
    ),
    "onnx": EngineDescriptor(
        module="onnx_runtime",
        package_prefix="onnxruntime",
        backend="onnxruntime",
        # TF32 is disabled, as it was during the parity check.
        native_backend=NativeBackend(cuda_parameters={"use_tf32": "0"}),
        trace_file=ONNX_FILE,
        cpu_precisions=("fp32",),
        gpu_precisions=("fp16", "fp32"),
    ),
}
PORTABLE_ENGINE = "onnx"  # runs any ONNX_FILE on any CPU
# Keyed by backend name, which must equal the export's `Runtime.name`. That excludes TensorRT for
# RTX, whose plans Triton's TensorRT backend cannot read.
NATIVE_BACKENDS = {
    engine.backend: engine.native_backend for engine in ENGINES.values() if engine.native_backend
}


def get_profile_batch_sizes(max_batch: int) -> tuple[int, ...]:
    """Returns the batch size that each optimization profile of a TensorRT plan is tuned for."""
    return tuple(sorted({min(TUNED_BATCH_SIZE, max_batch), 1}, reverse=True))


def combine_fixed_batch_engines(engines: Mapping[int, Engine]) -> Engine:
    """Returns an engine for any batch size. `engines` maps a batch size to an engine for it."""

    def run_batch(noise: NDArray[np.float32], class_id: NDArray[np.int64]) -> EngineOutputs:
        results: list[NDArray[Any]] = []
        start = 0
        while start < len(noise):
            batch_size = max(size for size in engines if start + size <= len(noise))
            rows = slice(start, start + batch_size)
            outputs = engines[batch_size](noise[rows], class_id[rows])
            results = results or [np.empty((len(noise), *x.shape[1:]), x.dtype) for x in outputs]
            results[0][rows], results[1][rows] = outputs  # copied, as engines reuse their buffers
            start += batch_size
        return results[0], results[1]

    return run_batch


def get_engine_runtime(engine: str, device: str) -> Runtime:
    """Returns the engine's library and version. Raises if it cannot run on `device`."""
    try:
        return import_module(f"{__name__}.{ENGINES[engine].module}").get_runtime(device)
    except ImportError as error:
        raise_if_programming_error(error)
        raise MeanFlowError(
            f"the {engine} engine's runtime is not installed or fails to import: "
            f"{summarize_error(error)}"
        ) from error


def limit_openmp_spinning() -> None:
    """Shortens OpenMP's busy-waiting. It has an effect only before PyTorch is imported.

    By default, threads spin for milliseconds at each barrier, which makes an engine many times
    slower when the host has other load.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def open_engine(engine: str, directory: Path, setup: EngineSetup) -> Engine:
    """Loads the named engine from its model file in `directory`."""
    limit_openmp_spinning()
    descriptor = ENGINES[engine]
    try:
        module = import_module(f"{__name__}.{descriptor.module}")
        return module.load_engine(directory / descriptor.model_file, setup)
    except MeanFlowError:
        raise
    except Exception as error:  # each runtime defines its own exception classes
        raise_if_programming_error(error)
        raise MeanFlowError(
            f"{engine} cannot load {descriptor.model_file}: {describe_root_cause(error)}"
        ) from error
