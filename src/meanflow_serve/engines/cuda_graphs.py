"""Replays an engine's kernels as one CUDA graph per batch size, with pinned host buffers."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meanflow_serve.engines import Engine, EngineOutputs, EngineSetup, combine_fixed_batch_engines
from meanflow_serve.model.generator import make_zero_inputs

log = logging.getLogger(__name__)

# Maps noise and class IDs on the GPU to pixels and `finite`, on the current stream.
LaunchFunction = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

WARMUP_RUN_COUNT = 3  # compiling, tuning and allocating cannot be captured


class _CudaGraphRunner:
    """Runs one batch size, including the copies from and to host arrays."""

    def __init__(
        self, launch: LaunchFunction, setup: EngineSetup, batch_size: int, stream: torch.cuda.Stream
    ) -> None:
        # A graph holds addresses of memory that `launch` owns, so it is kept alive here.
        self.launch, self.stream = launch, stream
        self.graph: torch.cuda.CUDAGraph | None = None
        with torch.cuda.stream(stream), torch.no_grad():
            self.inputs = make_zero_inputs(batch_size, setup.noise_shape, setup.device)
            for _ in range(WARMUP_RUN_COUNT):
                self.outputs = launch(*self.inputs)
        stream.synchronize()
        self.host_inputs, self.host_outputs = (
            [torch.empty(x.shape, dtype=x.dtype, pin_memory=True) for x in tensors]
            for tensors in (self.inputs, self.outputs)
        )

    def capture(self, pool: Any) -> None:
        self.graph = torch.cuda.CUDAGraph()
        # By default, a CUDA call from any other thread of the process would invalidate the capture.
        with torch.no_grad(), torch.cuda.graph(self.graph, pool, self.stream, "thread_local"):
            self.outputs = self.launch(*self.inputs)

    def __call__(self, noise: NDArray[np.float32], class_id: NDArray[np.int64]) -> EngineOutputs:
        arrays = noise, class_id
        with torch.cuda.stream(self.stream):
            for array, host, x in zip(arrays, self.host_inputs, self.inputs, strict=True):
                host.numpy()[...] = array
                x.copy_(host, non_blocking=True)
            if self.graph:
                self.graph.replay()
            else:
                self.outputs = self.launch(*self.inputs)
            for host, x in zip(self.host_outputs, self.outputs, strict=True):
                host.copy_(x, non_blocking=True)
        self.stream.synchronize()
        return self.host_outputs[0].numpy(), self.host_outputs[1].numpy()


def capture_cuda_graphs(
    launch: LaunchFunction,
    setup: EngineSetup,
    can_capture: Callable[[int, int], bool] | None = None,
) -> Engine:
    """Captures a CUDA graph for each batch size for which `can_capture(size, stream)` holds."""
    torch.cuda.set_device(setup.device)
    torch.cuda.synchronize()
    # One graph runs at a time and its outputs are copied out, so all can share memory.
    stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    runners = {}
    # Captures batch size 1, then the rest in descending order. torch.compile tunes its kernels for
    # the first size above 1, and smaller graphs fit in the memory of a larger one.
    for batch_size in sorted(setup.batch_sizes, key=lambda size: (size > 1, -size)):
        runners[batch_size] = _CudaGraphRunner(launch, setup, batch_size, stream)
        if can_capture is None or can_capture(batch_size, stream.cuda_stream):
            runners[batch_size].capture(pool)
        else:
            log.warning(
                "Batch size %d cannot be captured as a CUDA graph, and will be slower.", batch_size
            )
    return combine_fixed_batch_engines(runners)
