"""The linear layers and convolutions of a traced program that the GEMM kernel supports."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from meanflow_serve.engines.fusion.patterns import LayerMatch, find_matches
from meanflow_serve.engines.llvm.tiling import CHANNEL_MULTIPLE, GemmShape
from meanflow_serve.model.fx_graph import get_example_value


class GemmLayer(NamedTuple):
    weight_name: str
    shape: GemmShape


def get_float32_shape(node: Any) -> tuple[int, ...]:
    """Returns the static shape of a float32 tensor, and () for any other value."""
    value = get_example_value(node)
    if not (isinstance(value, Tensor) and value.dtype == torch.float32):
        return ()
    return tuple(value.shape) if all(isinstance(size, int) for size in value.shape) else ()


def get_gemm_shape(layer: LayerMatch) -> GemmShape | None:
    """Returns None unless the layer is float32, has batch size 1, and has aligned channels."""
    match get_float32_shape(layer.node), layer.weight.shape:
        case (1, token_count, _), (output_channels, input_channels):
            height, width = 1, token_count
        case (1, _, height, width), (output_channels, input_channels, _, _):
            pass
        case _:
            return None
    if input_channels % CHANNEL_MULTIPLE:
        return None
    return GemmShape(height, width, input_channels, output_channels, layer.is_3x3, layer.upsamples)


def find_gemm_layers(program: GraphModule) -> list[GemmLayer]:
    """Lists each supported layer once for every time that it runs."""
    return [
        GemmLayer(match.weight_name, shape)
        for match in find_matches(program)
        if isinstance(match, LayerMatch) and (shape := get_gemm_shape(match))
    ]
