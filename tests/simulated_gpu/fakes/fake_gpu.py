"""A fake GPU backed by the device `cpu:0`, which exercises every GPU code path.

Streams are no-ops. CUDA graphs keep their real semantics: capture computes nothing, and replay
reads and writes the tensors that were captured.
"""

import json
import os
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import torch

from meanflow_serve.system import devices

os.environ["TRITON_INTERPRET"] = "1"  # the custom kernels run in the Triton interpreter

GPU_NAME = "Fake GPU"
devices.find_gpus = lambda: (devices.GpuInfo(0, GPU_NAME, 16 * 2**30, (8, 9)),)
devices.Devices.primary_device = property(lambda self: "cpu:0" if self.gpus else "cpu")


class FakeCudaGraph:
    active_capture = None

    def __init__(self):
        self.kernels = []

    def replay(self):
        for kernel in self.kernels:
            kernel()


@contextmanager
def capture_graph(graph, pool, stream, capture_error_mode):
    FakeCudaGraph.active_capture = graph
    try:
        yield
    finally:
        FakeCudaGraph.active_capture = None


def enqueue_kernel(kernel, capturable=True):
    """Runs `kernel` now, or records it for replay if a graph is being captured."""
    if FakeCudaGraph.active_capture:
        FakeCudaGraph.active_capture.kernels.append(kernel)
        return capturable
    kernel()
    return True


def compile_for_graphs(module, **options):
    """Compiles with aot_eager unless REAL_COMPILER is set, as Inductor takes a minute on a CPU."""
    if "REAL_COMPILER" not in os.environ:
        options = {"fullgraph": options["fullgraph"], "backend": "aot_eager"}
    compiled = torch.no_grad()(torch.compile(module, **options))

    def launch(*inputs):
        outputs = [torch.zeros_like(x) for x in compiled(*inputs)]
        enqueue_kernel(
            lambda: [a.copy_(b) for a, b in zip(outputs, compiled(*inputs), strict=True)]
        )
        return outputs

    return launch


class ModuleProxy:
    """Forwards attribute access to `module`, except for `overrides`."""

    def __init__(self, module, **overrides):
        vars(self).update(overrides, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


FAKE_STREAM = SimpleNamespace(cuda_stream=1, synchronize=lambda: None)
FAKE_CUDA = SimpleNamespace(
    CUDAGraph=FakeCudaGraph,
    Stream=lambda: FAKE_STREAM,
    empty_cache=lambda: None,
    current_stream=lambda: FAKE_STREAM,
    get_device_name=lambda device: GPU_NAME,
    graph=capture_graph,
    graph_pool_handle=object,
    set_device=lambda device: None,
    stream=nullcontext,
    synchronize=lambda: None,
)
FAKE_TORCH = ModuleProxy(
    torch,
    cuda=FAKE_CUDA,
    compile=compile_for_graphs,
    empty=lambda *sizes, pin_memory=False, **options: torch.empty(*sizes, **options),
)

from meanflow_serve.engines import cuda_graphs, py_torch, tensor_rt  # noqa: E402
from meanflow_serve.engines.gpu import tuning  # noqa: E402
from meanflow_serve.export import parity, validation_run  # noqa: E402


def time_kernels(run, *arguments, **options):
    run()
    return 1.0


def get_simulated_timing(built_engine, get_timing=validation_run.BuiltEngine.timing.fget):
    """Reads per-image times from SIMULATED_MILLISECONDS, keyed by engine name or "custom"."""
    name = "custom" if built_engine.candidate.custom_kernels else built_engine.candidate.engine
    image_milliseconds = json.loads(os.environ.get("SIMULATED_MILLISECONDS", "{}")).get(name, 1.0)
    return replace(
        get_timing(built_engine),
        milliseconds={size: size * image_milliseconds for size in built_engine.run_seconds},
    )


cuda_graphs.torch = py_torch.torch = tensor_rt.torch = tuning.torch = FAKE_TORCH
tuning.do_bench_cudagraph = time_kernels
validation_run.BuiltEngine.timing = property(get_simulated_timing)
validation_run.TIMING_DURATION_SECONDS = parity.SAMPLE_FLOPS_BUDGET = 0  # the interpreter is slow
devices.has_bfloat16 = lambda device: True

if sys.modules.get("onnxruntime", True):
    import fake_tensorrt

    fake_tensorrt.install_fakes(FAKE_TORCH, ModuleProxy, enqueue_kernel)
