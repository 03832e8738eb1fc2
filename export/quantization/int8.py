"""Static int8 quantization of convolutions and linear layers, calibrated on generated samples.

Scales are static, so that an image does not depend on its batch. Each input channel is first
divided by a power of its range and the weights are multiplied by the same factor, which migrates
activation outliers to the weights (SmoothQuant, Xiao et al., 2023).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meanflow_serve.export.rewrites.layers import find_layers, register_forward_hooks
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.noise import make_noise

# Narrower layers stay in float: they are cheap, and are the error-sensitive first and last layers.
MIN_CHANNEL_COUNT = 64
# Widens the calibrated range, since clipping causes far more error than a larger scale does.
RANGE_MARGIN = 1.1
# SmoothQuant's alpha. It is above 0.5, since activations have heavier tails than weights, and
# rounding them costs 6 dB more.
MIGRATION_STRENGTH = 0.7

CalibrationInputs = tuple[Sequence[int], Sequence[int]]  # class IDs and seeds


@dataclass(frozen=True)
class ActivationStatistics:
    low: Tensor  # the minimum of each input channel during calibration
    high: Tensor  # the maximum
    flops: int  # per image


def _emit_onnx_node(operator: str, dtype: torch.dtype, *inputs: Tensor) -> Tensor:
    return torch.onnx.ops.symbolic(
        operator, inputs, {"axis": 0}, dtype=dtype, shape=inputs[0].shape
    )


class Int8Layer(nn.Module):
    """A layer that exports to ONNX as int8. In PyTorch it applies fake quantization.

    `step` and `zero` are the input's scale and zero point, and `weight_step` is the per-channel
    weight scale. Their names are stored in the ONNX graph.
    """

    def __init__(self, layer: nn.Linear | nn.Conv2d, statistics: ActivationStatistics) -> None:
        super().__init__()
        self.bias, self.flops = layer.bias, statistics.flops
        self.apply_weights = layer._conv_forward if isinstance(layer, nn.Conv2d) else F.linear
        weight = layer.weight.detach()
        kernel_axes = (1,) * (weight.ndim - 2)
        absmaxes = (
            torch.maximum(statistics.high, -statistics.low),
            weight.abs().transpose(0, 1).flatten(1).amax(1),
        )
        # The clamp bounds the smoothing factor of a channel with zero activations or weights.
        input_absmax, weight_absmax = (
            absmax.clamp(min=absmax.max() * 1e-3 + 1e-20) for absmax in absmaxes
        )
        smoothing = weight_absmax ** (1 - MIGRATION_STRENGTH) / input_absmax**MIGRATION_STRENGTH

        low = RANGE_MARGIN * (statistics.low * smoothing).min().clamp(max=0)
        high = RANGE_MARGIN * (statistics.high * smoothing).max().clamp(min=1e-20)
        self.smoothing = nn.Buffer(smoothing.view(-1, *kernel_axes))
        self.step = nn.Buffer((high - low) / 255)
        self.zero = nn.Buffer((-low / self.step).round().to(torch.uint8))

        weight = weight / self.smoothing
        weight_step = weight.abs().flatten(1).amax(1).clamp(min=1e-20) / 127
        quantized = weight / weight_step.view(-1, 1, *kernel_axes)
        self.weight = nn.Buffer(quantized.round().to(torch.int8))
        self.weight_step = nn.Buffer(weight_step)

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.smoothing
        if torch.onnx.is_in_onnx_export():
            quantized = _emit_onnx_node("QuantizeLinear", torch.uint8, x, self.step, self.zero)
            x = _emit_onnx_node("DequantizeLinear", torch.float32, quantized, self.step, self.zero)
            # The zero point is omitted: if layers share one, OpenVINO leaves some in float.
            weight = _emit_onnx_node(
                "DequantizeLinear", torch.float32, self.weight, self.weight_step
            )
        else:
            x = (((x / self.step).round() + self.zero).clamp(0, 255) - self.zero) * self.step
            weight = (self.weight.movedim(0, -1) * self.weight_step).movedim(-1, 0)
        return self.apply_weights(x, weight, self.bias)


def calibrate_int8_layers(
    generator: Generator,
    class_id: Sequence[int],
    seed: Sequence[int],
    network_inputs: CalibrationInputs = ((), ()),
) -> dict[str, Int8Layer]:
    """Returns a calibrated int8 version of each layer with at least MIN_CHANNEL_COUNT channels.

    `network_inputs` are additional samples that skip the decoder, so they are cheaper.
    """
    layers = {
        name: layer
        for name, layer in find_layers(generator, nn.Linear, nn.Conv2d).items()
        if min(layer.weight.shape[:2]) >= MIN_CHANNEL_COUNT
    }
    statistics: dict[str, ActivationStatistics] = {}

    def update_statistics(
        name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor
    ) -> None:
        x = inputs[0]
        if x.ndim == 2:  # a conditioning layer has one row per image, so it stays in float
            return
        other_axes = (0, 2, 3) if isinstance(layer, nn.Conv2d) else tuple(range(x.ndim - 1))
        low, high = x.amin(other_axes), x.amax(other_axes)
        if name in statistics:
            low, high = low.minimum(statistics[name].low), high.maximum(statistics[name].high)
        statistics[name] = ActivationStatistics(
            low, high, 2 * output[0].numel() * layers[name].weight[0].numel()
        )

    with register_forward_hooks(layers, update_statistics):
        generator.images(class_id, seed)
        for sample_class, sample_seed in zip(*network_inputs, strict=True):
            noise = make_noise([sample_seed], generator.noise_shape)
            generator.sample(noise, torch.tensor([sample_class]))
    return {name: Int8Layer(layers[name], statistics[name]) for name in statistics}
