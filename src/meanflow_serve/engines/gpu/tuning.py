"""Autotunes the custom kernels on the exporting host's GPU, for each convolution shape.

`triton.autotune` would choose again in each process, and cannot compare algorithms that consist of
several kernels. So the export times them with Triton's benchmark function, and stores the result.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from triton.testing import do_bench_cudagraph

from meanflow_serve.engines import PROGRAM_FILE, EngineSetup
from meanflow_serve.engines.gpu import configs
from meanflow_serve.engines.gpu.configs import ConvolutionShape, KernelConfig, LayerConfigs
from meanflow_serve.engines.gpu.layers import FusedConvolution
from meanflow_serve.engines.gpu.lowering import fuse_gpu_kernels
from meanflow_serve.engines.py_torch import enable_cudnn_benchmark
from meanflow_serve.model.fx_graph import load_program

log = logging.getLogger(__name__)

# A configuration replaces an earlier one only if it saves this fraction of the layer's time, so
# that timing noise does not change the arithmetic.
MIN_KERNEL_SAVING = 0.05
GRAPH_MILLISECONDS = 5  # the duration of the CUDA graph that is replayed to time a layer


def tune_program(directory: Path, setup: EngineSetup) -> None:
    """Times each convolution of the program in `directory`, and stores the fastest kernels."""
    log.info("Autotuning the custom kernels.")
    torch.cuda.set_device(setup.device)
    selected: dict[str, LayerConfigs] = {}
    tune = cache(lambda shape, batch_size: tune_layer(shape, batch_size, setup.device))

    def select_configs(shape: ConvolutionShape) -> LayerConfigs:
        selected[shape.key] = tune(shape, 1), tune(shape, max(setup.batch_sizes))
        return selected[shape.key]

    fuse_gpu_kernels(load_program(directory / PROGRAM_FILE), select_configs)
    configs.write_configs(directory, torch.cuda.get_device_name(setup.device), selected)
    torch.cuda.empty_cache()


def tune_layer(shape: ConvolutionShape, batch_size: int, device: str) -> KernelConfig:
    """Selects the direct or the Winograd algorithm, and then each of its two block sizes."""
    milliseconds = cache(lambda config: time_layer(shape, config, batch_size, device))
    best = _select_fastest([configs.DIRECT_CONFIG, configs.WINOGRAD_CONFIG], milliseconds)
    blocks = best.block_options
    best = _select_fastest([replace(best, input_block=block) for block in blocks], milliseconds)
    best = _select_fastest([replace(best, output_block=block) for block in blocks], milliseconds)
    log.debug("%s at batch %d: %s, %.4f ms.", shape, batch_size, best, milliseconds(best))
    return best


def _select_fastest(
    options: Sequence[KernelConfig], milliseconds: Callable[[KernelConfig], float]
) -> KernelConfig:
    best = options[0]
    for config in options[1:]:
        if milliseconds(config) <= (1 - MIN_KERNEL_SAVING) * milliseconds(best):
            best = config
    return best


def time_layer(
    shape: ConvolutionShape, config: KernelConfig, batch_size: int, device: str
) -> float:
    """Returns the layer's median time in milliseconds, on random values since zeros run faster."""

    def make_images(*size: int) -> torch.Tensor:
        images = torch.randn(batch_size, *size, device=device, dtype=shape.dtype)
        return images.contiguous(memory_format=torch.channels_last)

    inputs, outputs = shape.input_channels, shape.output_channels
    weight = torch.randn(outputs, inputs, 3, 3, device=device).half() / inputs
    layer = FusedConvolution(weight, None, shape, 1.0, (config, config))
    x = make_images(inputs, shape.height, shape.width)
    affine = torch.randn(batch_size, 2, inputs, device=device) if shape.has_norm else None
    addend = make_images(outputs, *shape.addend_size) if shape.addend_size else None
    # The engine is built with this setting too, so cuDNN runs the same kernels there.
    with enable_cudnn_benchmark():
        return do_bench_cudagraph(
            lambda: layer(x, affine, addend), GRAPH_MILLISECONDS, return_mode="median"
        )
