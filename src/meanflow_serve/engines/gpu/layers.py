"""The modules that replace traced layers. Each takes and returns channels-last [N,C,H,W]."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meanflow_serve.engines.gpu import operators
from meanflow_serve.engines.gpu.configs import ConvolutionShape, LayerConfigs


def _to_nhwc(x: Tensor) -> Tensor:
    return x.movedim(1, 3).contiguous()


class FusedConvolution(nn.Module):
    """A 3x3 convolution with a fused prologue and epilogue; see `operators.convolve_3x3`."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        shape: ConvolutionShape,
        scale: float,
        configs: LayerConfigs,
    ) -> None:
        super().__init__()
        self.upsamples, self.scale, self.dtype = shape.upsamples, scale, shape.dtype
        self.single_image_config, self.batch_config = configs
        if any(config.winograd for config in configs):
            self.winograd_weight = nn.Buffer(operators.transform_weight(weight, self.upsamples))
        if not all(config.winograd for config in configs):
            self.weight = nn.Buffer(weight.contiguous(memory_format=torch.channels_last))
        self.bias = nn.Buffer((weight.new_zeros(len(weight)) if bias is None else bias).float())

    def forward(
        self, x: Tensor, affine: Tensor | None, addend: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        addend = None if addend is None else _to_nhwc(addend)
        config = self.batch_config if x.shape[0] > 1 else self.single_image_config
        out, statistics = operators.convolve_3x3(
            _to_nhwc(x),
            self.winograd_weight if config.winograd else self.weight,
            self.upsamples,
            self.dtype,
            config.output_block,
            config.input_block,
            affine,
            self.bias,
            addend,
            self.scale,
        )
        return out.movedim(3, 1), statistics


class GroupNormAffine(nn.Module):
    """Returns a GroupNorm's gain and shift as [N,2,C]. It reads x only if `statistics` is None."""

    def __init__(self, weight: Tensor, bias: Tensor, groups: int, eps: float) -> None:
        super().__init__()
        self.weight, self.bias = nn.Buffer(weight), nn.Buffer(bias)
        self.groups, self.eps = groups, eps

    def forward(self, x: Tensor, statistics: Tensor | None) -> Tensor:
        statistics = operators.compute_statistics(_to_nhwc(x)) if statistics is None else statistics
        pixels = x.shape[2] * x.shape[3]
        return operators.compute_affine(
            statistics, self.weight, self.bias, self.groups, self.eps, pixels
        )


def apply_affine(x: Tensor, affine: Tensor) -> Tensor:
    return x * affine[:, 0, :, None, None] + affine[:, 1, :, None, None]


def convolve_1x1(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Runs a 1x1 convolution as a GEMM, which adds the bias without another pass over memory."""
    return F.linear(_to_nhwc(x), weight.flatten(1), bias).movedim(3, 1)


def compute_unfused_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    out = operators.compute_attention(*(x.flatten(0, 1).half() for x in (q, k, v)), scale)
    return out.unflatten(0, (-1, q.shape[1])).to(q.dtype)
