"""The TensorRT engine, for GPUs. It also supports TensorRT for RTX, which has the same API."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meanflow_serve.engines import Engine, EngineSetup, Runtime
from meanflow_serve.engines.cuda_graphs import capture_cuda_graphs
from meanflow_serve.errors import MeanFlowError, summarize_error
from meanflow_serve.protocol import tensors

TENSORRT, RTX = "tensorrt", "tensorrt_rtx"


def import_library(device: str, name: str | None = None) -> Any:
    """Imports the library `name`. The default prefers `tensorrt`, which has a Triton backend."""
    names = [name] if name else [RTX] if device == "cpu" else [TENSORRT, RTX]
    for module_name in filter(find_spec, names):
        try:
            return import_module(module_name)
        except (ImportError, OSError) as error:
            raise MeanFlowError(
                f"{module_name} is installed but fails to import: {summarize_error(error)}"
            ) from error
    raise MeanFlowError(
        'TensorRT is not installed for this host. In the checkout, run `pip install ".[gpu]"` '
        'for TensorRT, which needs an NVIDIA GPU, or `pip install ".[rtx]"` for TensorRT for RTX, '
        "which builds a plan without one."
    )


def get_runtime(device: str, name: str | None = None) -> Runtime:
    trt = import_library(device, name)
    # An unsupported version would raise AttributeError later, which counts as a programming error.
    if not hasattr(trt.ICudaEngine, "device_memory_size_v2"):
        raise MeanFlowError(f"{trt.__name__} {trt.__version__} is too old. Upgrade it.")
    gpu = None if device == "cpu" else torch.cuda.get_device_name(device)
    return Runtime(trt.__name__, trt.__version__, gpu)


def is_plan_compatible(path: Path, plan_runtime: Runtime, device: str) -> bool:
    """Returns whether the plan at `path` can run on `device` without a rebuild."""
    if not (path.exists() and find_spec(plan_runtime.name)):
        return False
    host_runtime = get_runtime(device, plan_runtime.name)
    if plan_runtime.name != RTX or plan_runtime.version != host_runtime.version:
        return plan_runtime == host_runtime
    # A TensorRT for RTX plan can support several GPU models, which its header specifies.
    trt = import_library(device, RTX)
    torch.cuda.set_device(device)
    reader = trt.Runtime(get_logger(trt))
    with path.open("rb") as file:
        validity, _ = reader.get_engine_validity(file.read(reader.engine_header_size))
    return validity != trt.EngineValidity.INVALID


@cache
def get_logger(trt: Any) -> Any:
    """Returns a silent logger that records the last error, for use in exception messages.

    A build without a GPU logs errors even when it succeeds. The logger is cached because TensorRT
    uses the first one that it receives for the lifetime of the process.
    """

    class ErrorRecorder(trt.ILogger):  # type: ignore[misc]
        last_error = ""

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.last_error = message

    return ErrorRecorder()


class _PlanRunner:
    """Launches a TensorRT plan, on device memory and a stream that PyTorch owns."""

    def __init__(self, path: Path, setup: EngineSetup) -> None:
        trt = self.trt = import_library(setup.device, setup.library_name)
        torch.cuda.set_device(setup.device)
        self.logger = get_logger(trt)
        self.runtime = trt.Runtime(self.logger)
        self.engine = self.runtime.deserialize_cuda_engine(path.read_bytes())
        self._check_result(self.engine)
        self.context_config = self._create_context_config()
        # A captured graph keeps its context's shapes, so each batch size has a context.
        memory_bytes = self.engine.device_memory_size_v2  # all contexts share this memory
        self.memory = torch.empty(max(memory_bytes, 1), dtype=torch.uint8, device=setup.device)
        self.contexts = {}
        for batch_size in setup.batch_sizes:
            context = self.contexts[batch_size] = self.engine.create_execution_context(
                self.context_config
            )
            self._check_result(context)
            if batch_size == 1:  # the last optimization profile is tuned for this size
                last_profile = self.engine.num_optimization_profiles - 1
                stream = torch.cuda.current_stream().cuda_stream
                self._check_result(context.set_optimization_profile_async(last_profile, stream))
            context.set_device_memory(self.memory.data_ptr(), memory_bytes)
            input_shapes = tensors.get_engine_input_shapes(batch_size, setup.noise_shape)
            for name, shape in input_shapes.items():
                self._check_result(context.set_input_shape(name, shape))

    def _create_context_config(self) -> Any:
        strategy = self.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self.trt.__name__ != RTX:
            return strategy
        config = self.engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(strategy)
        # By default it tunes kernels in the background, and a graph would keep the untuned ones.
        eager = self.trt.DynamicShapesKernelSpecializationStrategy.EAGER
        config.dynamic_shapes_kernel_specialization_strategy = eager
        config.cuda_graph_strategy = self.trt.CudaGraphStrategy.DISABLED  # graphs do not nest
        # This cache lets the contexts share the kernels that they compile.
        self.kernel_cache = config.create_runtime_cache()
        config.set_runtime_cache(self.kernel_cache)
        return config

    def can_capture(self, batch_size: int, stream: int) -> bool:
        return self.trt.__name__ != RTX or self.contexts[batch_size].is_stream_capturable(stream)

    def _check_result(self, result: object) -> None:
        if not result:
            raise MeanFlowError(
                f"TensorRT cannot run the plan: {self.logger.last_error}\n"
                "Try a smaller --max-batch, or --engine torch."
            )

    def __call__(self, noise: Tensor, class_id: Tensor) -> tuple[Tensor, Tensor]:
        context = self.contexts[len(noise)]
        outputs = []
        for name in tensors.ENGINE_OUTPUTS:
            dtype = getattr(torch, tensors.DTYPES[name])
            outputs.append(noise.new_empty(tuple(context.get_tensor_shape(name)), dtype=dtype))
        pixels, finite = outputs
        names = tensors.ENGINE_INPUTS + tensors.ENGINE_OUTPUTS
        for name, tensor in zip(names, (noise, class_id, pixels, finite), strict=True):
            self._check_result(context.set_tensor_address(name, tensor.data_ptr()))
        self._check_result(context.execute_async_v3(torch.cuda.current_stream().cuda_stream))
        return pixels, finite


def load_engine(path: Path, setup: EngineSetup) -> Engine:
    runner = _PlanRunner(path, setup)
    return capture_cuda_graphs(runner, setup, runner.can_capture)
