"""The torch engine: torch.compile with CUDA graphs. It requires no runtime besides PyTorch."""

import logging
import os
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.export.passes import move_to_device_pass

from meanflow_serve.engines import KERNEL_CONFIGS_FILE, Engine, EngineOutputs, EngineSetup, Runtime
from meanflow_serve.engines.artifact_cache import CachedArtifact
from meanflow_serve.engines.cuda_graphs import capture_cuda_graphs
from meanflow_serve.engines.gpu.configs import read_configs
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.model.fx_graph import prepare_program
from meanflow_serve.model.generator import make_zero_inputs, use_ieee_float32
from meanflow_serve.system.files import hash_file

log = logging.getLogger(__name__)


def get_runtime(device: str) -> Runtime:
    # PyTorch looks for these compilers. It generates CPU kernels in C++, and GPU launchers in C.
    compiler_variable, compilers = (
        ("CXX", ["g++", "clang++"]) if device == "cpu" else ("CC", ["gcc", "clang"])
    )
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if not (
        has_headers and (os.environ.get(compiler_variable) or any(map(shutil.which, compilers)))
    ):
        raise MeanFlowError(
            f"torch.compile needs a compiler. Install {compilers[0]} and Python's headers."
        )
    return Runtime("torch", str(torch.__version__))


def load_engine(path: Path, setup: EngineSetup) -> Engine:
    if setup.device != "cpu":
        torch.cuda.set_device(setup.device)  # avoids an extra CUDA context on GPU 0
    # The artifacts are PyTorch's own cache entries, which it looks up by graph, GPU and settings.
    gpu_name = None if setup.device == "cpu" else torch.cuda.get_device_name(setup.device)
    files = filter(Path.exists, (path, path.with_name(KERNEL_CONFIGS_FILE)))
    artifact = CachedArtifact(
        f"compiled {setup.precision} code of the torch engine",
        (list(map(hash_file, files)), replace(setup, device=str(gpu_name))),
    )
    cache_info = artifact.load(lambda file: torch.compiler.load_cache_artifacts(file.read_bytes()))
    engine = _compile_program(path, setup)
    if not cache_info and (saved := torch.compiler.save_cache_artifacts()):
        artifact.store(lambda file: file.write(saved[0]))
    return engine


def _compile_program(path: Path, setup: EngineSetup) -> Engine:
    program = prepare_program(move_to_device_pass(torch.export.load(path), setup.device))
    if not path.with_name(KERNEL_CONFIGS_FILE).exists():
        return compile_engine(program, setup)
    tuned_gpu_name, configs = read_configs(path.parent)
    if tuned_gpu_name != (gpu_name := torch.cuda.get_device_name(setup.device)):
        log.warning(
            "The custom kernels were tuned on %s, so %s runs without them. "
            "Export the model on this GPU to use them.",
            *(tuned_gpu_name, gpu_name),
        )
        return compile_engine(program, setup)
    # Imported lazily, since only CUDA builds of PyTorch include the Triton compiler.
    from meanflow_serve.engines.gpu.lowering import fuse_gpu_kernels

    return compile_engine(fuse_gpu_kernels(program, lambda shape: configs[shape.key]), setup)


def compile_engine(generator: nn.Module, setup: EngineSetup) -> Engine:
    """Returns a torch.compile engine, which compiles for batch size 1 and for a dynamic size."""
    # Tensor cores prefer channels-last, but Inductor skips that layout for a dynamic batch size.
    launch = torch.compile(generator, fullgraph=True, options={"force_layout_optimization": True})
    if setup.device != "cpu":
        # A graph replays the kernels chosen at capture, so these settings are needed only here.
        with (
            enable_cudnn_benchmark(),
            use_ieee_float32() if setup.precision == "fp32" else nullcontext(),
        ):
            return capture_cuda_graphs(launch, setup)

    @use_ieee_float32()
    def run_batch(noise: NDArray[np.float32], class_id: NDArray[np.int64]) -> EngineOutputs:
        pixels, finite = launch(torch.tensor(noise), torch.tensor(class_id))
        return pixels.numpy(), finite.numpy()

    # Compiles now, so that the result is cached, and a failure is reported as a failure to load.
    for batch_size in sorted({1, min(2, max(setup.batch_sizes))}):
        run_batch(*(x.numpy() for x in make_zero_inputs(batch_size, setup.noise_shape, "cpu")))
    return run_batch


@contextmanager
def enable_cudnn_benchmark() -> Iterator[None]:
    """Makes cuDNN benchmark its kernels for each convolution, within the block."""
    previous, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous
