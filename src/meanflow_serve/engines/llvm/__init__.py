"""The tuned engine for x86 CPUs: custom kernels that LLVM compiles at their first call.

It runs a program that was traced at batch size 1. Linear layers, convolutions, norms and attention
become kernels, and the remaining operations run in PyTorch. A batch runs one image at a time,
since one image of a large model already saturates the cores.
"""

from collections.abc import Mapping
from pathlib import Path

import llvmlite
import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx import GraphModule

from meanflow_serve.engines import (
    Engine,
    EngineOutputs,
    EngineSetup,
    Runtime,
    combine_fixed_batch_engines,
)
from meanflow_serve.engines.artifact_cache import CachedArtifact
from meanflow_serve.engines.llvm.cpu_target import get_cpu_target
from meanflow_serve.engines.llvm.gemm_configs import read_gemm_configs, select_fastest_tiling
from meanflow_serve.engines.llvm.gemm_layers import find_gemm_layers
from meanflow_serve.engines.llvm.graph_rewrites import rewrite_for_kernels
from meanflow_serve.engines.llvm.lowering import fuse_cpu_kernels
from meanflow_serve.engines.llvm.program import FusedProgram
from meanflow_serve.engines.llvm.tiling import GemmConfig
from meanflow_serve.model.fx_graph import load_program
from meanflow_serve.model.generator import use_ieee_float32
from meanflow_serve.system import host
from meanflow_serve.system.files import hash_file


def get_runtime(device: str) -> Runtime:
    get_cpu_target()
    return Runtime("llvmlite", llvmlite.__version__)


def load_engine(path: Path, setup: EngineSetup) -> Engine:
    torch.set_num_threads(thread_count := min(torch.get_num_threads(), host.get_cpu_count()))
    overrides = read_gemm_configs(path.parent)
    artifact = CachedArtifact(
        f"packed {setup.precision} weights of the llvm engine",
        (hash_file(path), overrides, setup.precision, get_cpu_target(), thread_count),
    )
    if not (program := artifact.load(FusedProgram.load)):
        program = compile_program(load_program(path), setup.precision, overrides)
        artifact.store(program.save)
        host.release_freed_memory()  # returns the unpacked float32 weights' pages to the OS
    run_program = program.create_function()

    @use_ieee_float32()
    def generate_image(noise: NDArray[np.float32], class_id: NDArray[np.int64]) -> EngineOutputs:
        pixels, finite = run_program(torch.tensor(noise), torch.tensor(class_id))
        return pixels.numpy(), finite.numpy()

    return combine_fixed_batch_engines({1: generate_image})


def compile_program(
    program: GraphModule, precision: str, overrides: Mapping[str, GemmConfig]
) -> FusedProgram:
    """Fuses `program`, and packs its weights. `overrides` is keyed by a layer's weight name."""
    configs = {
        layer.weight_name: select_fastest_tiling(layer.shape, precision).config
        for layer in find_gemm_layers(rewrite_for_kernels(program))
    }
    fused = fuse_cpu_kernels(program, {**configs, **overrides}, get_cpu_target())
    return FusedProgram.from_module(fused)
