"""The GPU kernels as PyTorch custom operators, which torch.compile treats as opaque calls.

Images are [N,H,W,C]. `statistics` is [N,blocks,2,C], with the sum and the sum of squares of each
block of an image, so that a GroupNorm needs no reduction pass over the image. `affine` is [N,2,C],
with that GroupNorm's per-channel gain and shift.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.library import custom_op
from torch.nn import functional as F
from triton import cdiv, next_power_of_2

from meanflow_serve.engines.gpu import kernels
from meanflow_serve.engines.gpu.configs import PIXEL_BLOCKS
from meanflow_serve.engines.winograd import Matrix, get_transforms

CHANNEL_MULTIPLE = 32
TILE_SIZE = 4  # of a Winograd tile
# Each axis of the input transform is divided by this to stay in fp16's range. The output undoes it.
TRANSFORM_SCALE = 4
STATISTICS_BLOCK = PIXEL_BLOCKS[0]  # for the few norms that do not follow a fused convolution


def _launch_kernel(
    kernel: Any, block: Sequence[int], count: int, images: Tensor, *arguments: Any
) -> None:
    """Runs a kernel over `count` pixels or tiles of each image."""
    (rows, columns, warps), channels = block, images.shape[3]
    columns = math.gcd(columns, channels)
    grid = cdiv(count, rows) * (channels // columns), len(images)
    kernel[grid](*arguments, channels, rows, columns, num_warps=warps)


def _count_tiles(height: int, width: int) -> int:
    return cdiv(height, TILE_SIZE) * cdiv(width, TILE_SIZE)


def _allocate_statistics(images: Tensor, is_winograd: bool, block: Sequence[int]) -> Tensor:
    batch_size, height, width, channels = images.shape
    block_count = cdiv(_count_tiles(height, width) if is_winograd else height * width, block[0])
    return images.new_empty(batch_size, block_count, 2, channels, dtype=torch.float32)


def _count_pixels(images: Tensor | None) -> int:
    return 1 if images is None else images.shape[1] * images.shape[2]


def _flatten_factors(factors: Sequence[Matrix], scale: float) -> list[tuple[float, ...]]:
    """Returns `scale` times a transform as exactly two flat matrices, as the kernels expect."""
    first, second, *_ = *factors, np.eye(len(factors[0]))
    return [tuple(matrix.round(12).ravel().tolist()) for matrix in (first * scale, second)]


def transform_weight(weight: Tensor, upsamples: bool) -> Tensor:
    """Returns the Winograd transform of a 3x3 weight as [points, out_channels, in_channels]."""
    matrix = torch.tensor(get_transforms(TILE_SIZE, upsamples).weights).float().to(weight.device)
    # Unlike a matmul, a multiplication and a sum stay in float32 when TF32 is enabled.
    rows = (matrix[:, None, None, :, None] * weight.float()).sum(3)
    return (rows[:, None] * matrix[:, None, None, :]).sum(4).flatten(0, 1).half().contiguous()


@custom_op("meanflow::compute_statistics", mutates_args=())
def compute_statistics(x: Tensor) -> Tensor:
    statistics, pixels = _allocate_statistics(x, False, STATISTICS_BLOCK), _count_pixels(x)
    epilogue = None, None, None, statistics, 1.0, 1  # no bias, addend or output
    _launch_kernel(kernels.apply_epilogue, STATISTICS_BLOCK, pixels, x, x, *epilogue, pixels)
    return statistics


compute_statistics.register_fake(lambda x: _allocate_statistics(x, False, STATISTICS_BLOCK))


def _allocate_affine(statistics: Tensor, *_: object) -> Tensor:
    return statistics.new_empty(statistics.shape[0], 2, statistics.shape[3])


@custom_op("meanflow::compute_affine", mutates_args=())
def compute_affine(
    statistics: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, pixels: int
) -> Tensor:
    (batch_size, block_count, _, channels), affine = statistics.shape, _allocate_affine(statistics)
    columns = next_power_of_2(group_size := channels // groups)
    rows = min(next_power_of_2(block_count), max(1, 4096 // columns))
    sizes = block_count, pixels, channels, group_size, rows, columns
    kernels.reduce_statistics[groups, batch_size](
        statistics, weight, bias, affine, eps, *sizes, num_warps=8
    )
    return affine


compute_affine.register_fake(_allocate_affine)


def _allocate_outputs(
    x: Tensor, weight: Tensor, upsamples: bool, dtype: torch.dtype, block: Sequence[int]
) -> tuple[Tensor, Tensor]:
    (batch_size, height, width, _), is_winograd = x.shape, weight.ndim == 3
    factor = 2 if upsamples else 1
    out = x.new_empty(
        batch_size, height * factor, width * factor, weight.shape[is_winograd], dtype=dtype
    )
    return out, _allocate_statistics(out, is_winograd, block)


@custom_op("meanflow::convolve_3x3", mutates_args=())
def convolve_3x3(
    x: Tensor,
    weight: Tensor,
    upsamples: bool,
    dtype: torch.dtype,
    output_block: Sequence[int],
    input_block: Sequence[int],
    affine: Tensor | None,
    bias: Tensor,
    addend: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Returns (conv(x) + bias + addend) * scale in `dtype`, and its GroupNorm statistics.

    With `affine`, x first passes through that GroupNorm and SiLU. With `upsamples`, it is then
    upsampled 2x. A `weight` from `transform_weight` selects Winograd's algorithm. `addend` is
    either full-size or 1x1, which is broadcast.
    """
    out, statistics = _allocate_outputs(x, weight, upsamples, dtype, output_block)
    epilogue = bias, addend, out, statistics, scale, _count_pixels(addend)
    if weight.ndim == 4:
        convolved = _convolve_direct(x, affine, weight, upsamples, input_block)
        pixels = _count_pixels(out)
        _launch_kernel(
            kernels.apply_epilogue, output_block, pixels, out, convolved, *epilogue, pixels
        )
        return out, statistics
    transforms = get_transforms(TILE_SIZE, upsamples)
    tile_count = _count_tiles(*out.shape[1:3])
    tiles = weight.new_empty(len(weight), len(x) * tile_count, x.shape[3])
    input_constants = (
        *_flatten_factors(transforms.inputs, 1 / TRANSFORM_SCALE),
        transforms.window_size,
        *x.shape[1:3],
    )
    _launch_kernel(
        kernels.transform_input, input_block, tile_count, x, x, affine, tiles, *input_constants
    )
    output_constants = (
        *_flatten_factors(transforms.outputs, TRANSFORM_SCALE),
        transforms.point_count,
        TILE_SIZE,
        *out.shape[1:3],
    )
    _launch_kernel(
        kernels.transform_output,
        output_block,
        tile_count,
        out,
        tiles @ weight.mT,
        *epilogue,
        *output_constants,
    )
    return out, statistics


convolve_3x3.register_fake(lambda *arguments: _allocate_outputs(*arguments[:5]))


def _convolve_direct(
    x: Tensor, affine: Tensor | None, weight: Tensor, upsamples: bool, block: Sequence[int]
) -> Tensor:
    if affine is not None:
        unnormalized, x = x, torch.empty_like(x, dtype=torch.float16)
        _launch_kernel(
            kernels.apply_prologue,
            block,
            _count_pixels(x),
            x,
            unnormalized,
            affine,
            x,
            _count_pixels(x),
        )
    x = x.half().movedim(3, 1)
    x = F.interpolate(x, scale_factor=2.0) if upsamples else x
    return F.conv2d(x, weight, padding=1).movedim(1, 3).contiguous()


@custom_op("meanflow::compute_attention", mutates_args=())
def compute_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Computes attention on [N,tokens,d] as two GEMMs, for a d too large for a fused kernel."""
    scores = torch.bmm(q, k.mT, torch.float32) if q.is_cuda else q.float() @ k.float().mT
    return scores.mul_(scale).softmax(2).half() @ v


compute_attention.register_fake(lambda q, k, v, scale: q.new_empty(*q.shape[:2], v.shape[2]))
