"""Rewrites that are exact up to float32 rounding."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meanflow_serve.export.rewrites.layers import find_layers, replace_layers
from meanflow_serve.export.rewrites.traced_conditioning import fold_traced_conditioning
from meanflow_serve.model.generator import Generator, use_ieee_float32
from meanflow_serve.model.wrapping.network import TracedNetwork

# Maps three kernel taps to two along one axis, as [subpixel offset, folded tap, original tap].
TAP_SUM_MATRICES = [[[1.0, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]]


def fold_conditioning(generator: Generator, folds_traced_layers: bool = True) -> Generator:
    # Only one-step models are folded: a table per step would exceed the layers that it replaces.
    if generator.spec.steps > 1 or isinstance(generator, FoldedGenerator):
        return generator
    with use_ieee_float32():
        return FoldedGenerator(generator, folds_traced_layers)


def apply_exact_rewrites(generator: Generator) -> Generator:
    generator = fold_conditioning(generator)
    norms = find_layers(generator, nn.GroupNorm)
    layers: dict[str, nn.Module] = {name: DecomposedGroupNorm(norm) for name, norm in norms.items()}
    if generator.decoder is not None:
        from diffusers.models.upsampling import Upsample2D

        for name, upsampler in find_layers(generator, Upsample2D).items():
            layers[name] = FoldedUpsampling(upsampler.conv)
    return replace_layers(generator, layers)


class FoldedGenerator(Generator):
    """Replaces the conditioning with a per-class table, for r = 0, t = 1 and fixed guidance."""

    def __init__(self, generator: Generator, folds_traced_layers: bool = True) -> None:
        network = generator.network
        if folds_traced_layers and isinstance(network, TracedNetwork):
            network = fold_traced_conditioning(network)
        super().__init__(generator.spec, network, generator.decoder)
        classes = torch.arange(self.num_classes, device=self.device)
        with torch.no_grad():
            self.table = nn.Buffer(generator.compute_conditioning(0.0, 1.0, classes))
        self.eval()

    def compute_conditioning(self, r: float, t: float, class_id: Tensor) -> Tensor:
        assert (r, t) == (0, 1)
        return self.table.index_select(0, class_id)


class DecomposedGroupNorm(nn.Module):
    """GroupNorm as two per-channel reductions and a multiply-add that fuses with the next op.

    nn.GroupNorm exports as an instance norm, for which a channels-last engine must reorder the
    entire tensor twice.
    """

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.groups, self.eps = norm.num_groups, norm.eps
        self.weight, self.bias = (
            nn.Parameter(values.detach().view(self.groups, -1))
            for values in (norm.weight, norm.bias)
        )

    def _average_groups(self, channel_values: Tensor) -> Tensor:
        return channel_values.unflatten(1, (self.groups, -1)).mean(2, keepdim=True)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 2:  # a reduction over no axes would reduce over all of them
            return self(x[:, :, None])[:, :, 0]
        spatial_axes = tuple(range(2, x.ndim))
        mean = self._average_groups(x.mean(spatial_axes))
        # Squaring the L2 norm avoids materializing x**2.
        mean_square = (
            self._average_groups(torch.linalg.vector_norm(x, dim=spatial_axes).square())
            / x[0, 0].numel()
        )
        scale = self.weight * ((mean_square - mean * mean).clamp(min=0) + self.eps).rsqrt()
        shape = (-1, x.shape[1], *(1 for _ in spatial_axes))
        return x * scale.reshape(shape) + (self.bias - scale * mean).reshape(shape)


class _SubpixelConv(nn.Conv2d):
    """The 2x2 convolution for one subpixel of each 2x2 output block, padded on its two sides."""

    def __init__(self, conv: nn.Conv2d, row: int, column: int) -> None:
        super().__init__(conv.in_channels, conv.out_channels, 2, device="meta")
        taps = conv.weight.new_tensor(TAP_SUM_MATRICES)
        self.weight = nn.Parameter((taps[row] @ conv.weight @ taps[column].T).contiguous())
        self.bias = conv.bias
        self.pad_widths = (1 - column, column, 1 - row, row)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv2d(F.pad(input, self.pad_widths), weight, bias)


class FoldedUpsampling(nn.Module):
    """Nearest-neighbor 2x upsampling followed by a 3x3 convolution, at 4/9 of the FLOPs.

    The 3x3 window of an output pixel covers only 2x2 distinct input pixels. Each subpixel of a 2x2
    output block is therefore a 2x2 convolution of the input, with summed taps. The four run
    separately, since one wide convolution is slower once its output exceeds the cache.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.corners = nn.ModuleList(
            _SubpixelConv(conv, row, col) for row in (0, 1) for col in (0, 1)
        )

    def forward(self, x: Tensor, output_size: None = None) -> Tensor:
        # Unlike in pixel_shuffle, the subpixel is the outer index, so the copies are contiguous.
        y = torch.cat([corner(x) for corner in self.corners], dim=1)
        _, channels, height, width = y.shape
        blocks = y.reshape(-1, 2, 2, channels // 4, height, width).permute(0, 3, 4, 1, 5, 2)
        return blocks.reshape(-1, channels // 4, 2 * height, 2 * width)
