"""Compiles the custom GPU kernels to machine code for each GPU generation, without running them."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from meanflow_serve.engines.gpu import layers
from meanflow_serve.engines.gpu.configs import (
    PIXEL_BLOCKS,
    TILE_BLOCKS,
    ConvolutionShape,
    KernelConfig,
)


@pytest.mark.parametrize("capability", [75, 80, 89, 90, 120])
def test_every_kernel_compiles(capability, monkeypatch, tmp_path):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # compiled kernels are cached by device
        get_current_stream=lambda device: 0,
    )
    run, compiled_names = JITFunction.run, set()

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        assert kernel.asm["cubin"] and kernel.metadata.shared <= 48 * 1024
        compiled_names.add(kernel.name)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(JITFunction, "run", compile_only)
    direct = [(128, False, KernelConfig(False, block, block)) for block in PIXEL_BLOCKS]
    winograd = [
        (256, block == TILE_BLOCKS[1], KernelConfig(True, block, block)) for block in TILE_BLOCKS
    ]
    for channels, upsamples, config in direct + winograd:
        shape = ConvolutionShape(
            channels, channels, 8, 8, upsamples, not upsamples, (), torch.float16
        )
        x, weight = torch.zeros(1, channels, 8, 8).half(), torch.zeros(channels, channels, 3, 3)
        ones = torch.ones(channels)
        affine = layers.GroupNormAffine(ones, ones, 32, 1e-6)(x, None)
        convolution = layers.FusedConvolution(weight.half(), None, shape, 1.0, (config, config))
        convolution(x, *((None, None) if upsamples else (affine, x)))
    assert compiled_names == {
        "apply_prologue",
        "apply_epilogue",
        "transform_input",
        "transform_output",
        "reduce_statistics",
    }
