"""Lowers the fusion pass's matches to the custom GPU kernels. torch.compile handles the rest.

A 3x3 convolution's prologue is GroupNorm, SiLU and 2x upsampling. Its epilogue is the bias, one
addend, a constant scale and the statistics for the next GroupNorm.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from meanflow_serve.engines.fusion import fuse_program
from meanflow_serve.engines.fusion.patterns import (
    AttentionMatch,
    GroupNormMatch,
    LayerMatch,
    Match,
    is_float_cast,
)
from meanflow_serve.engines.gpu import layers
from meanflow_serve.engines.gpu.configs import ConvolutionShape, LayerConfigs
from meanflow_serve.engines.gpu.operators import CHANNEL_MULTIPLE
from meanflow_serve.model.fx_graph import (
    aten,
    get_example_value,
    get_node_arguments,
    get_op_name,
    get_weight_and_bias,
)

MAX_FLASH_HEAD_DIM = 256  # the limit of PyTorch's fused attention kernels
MAX_MATERIALIZED_SCORES = 4096**2  # per attention head

SelectConfigs = Callable[[ConvolutionShape], LayerConfigs]


def fuse_gpu_kernels(program: GraphModule, select_configs: SelectConfigs) -> GraphModule:
    """Returns the program with custom kernels. Only convolutions traced in fp16 get them."""
    return fuse_program(program, GpuLowering(program, select_configs))


class GpuLowering:
    """Implements `fusion.Lowering`. Its kernels have one fixed prologue and epilogue."""

    skips_casts = True

    def __init__(self, program: GraphModule, select_configs: SelectConfigs) -> None:
        self.program, self.graph, self.select_configs = program, program.graph, select_configs
        self.statistics: dict[Node, Node] = {}  # GroupNorm statistics, by fused convolution output
        # A convolution stays in float32 if its values are near fp16's limit. The residual stream
        # may then be near it too.
        convolutions = self.graph.find_nodes(op="call_function", target=aten.conv2d.default)
        is_all_half = all(get_example_value(node).dtype == torch.float16 for node in convolutions)
        self.output_dtype = torch.float16 if is_all_half else torch.float32

    def is_supported(self, match: Match) -> bool:
        if isinstance(match, LayerMatch):
            weight = match.weight
            is_aligned = not any(channels % CHANNEL_MULTIPLE for channels in weight.shape[:2])
            return weight.ndim == 4 and weight.dtype == torch.float16 and is_aligned
        if isinstance(match, GroupNormMatch):
            is_aligned = get_example_value(match.node).shape[1] % CHANNEL_MULTIPLE == 0
            return is_aligned and get_weight_and_bias(self.program, match.node) is not None
        q, k, v = (get_example_value(x).shape for x in match.inputs)
        return (
            self.output_dtype == torch.float16
            and q == k == v
            and q[3] > MAX_FLASH_HEAD_DIM
            and q[2] ** 2 <= MAX_MATERIALIZED_SCORES
        )

    def can_fuse_prologue(self, match: LayerMatch | AttentionMatch, root: Node, node: Any) -> bool:
        is_silu = node is root and get_op_name(node) == "silu"
        return is_silu and node.args[0].target is layers.apply_affine

    def can_fuse_epilogue(self, layer: LayerMatch, epilogue: Sequence[Node], node: Node) -> bool:
        return layer.is_3x3 and _match_epilogue(layer.node, [*epilogue, node]) is not None

    def lower_layer(
        self, layer: LayerMatch, prologue: Collection[Node], epilogue: Sequence[Node]
    ) -> Node:
        if not layer.is_3x3:
            bias = get_node_arguments(layer.node)["bias"]
            return self._call(layers.convolve_1x1, *layer.node.args[:2], bias)
        x, affine = layer.inputs[0].args[0].args if prologue else (layer.inputs[0], None)
        addend, scale = _match_epilogue(layer.node, epilogue) or (None, 1.0)
        shape = ConvolutionShape(
            input_channels=layer.weight.shape[1],
            output_channels=layer.weight.shape[0],
            height=get_example_value(x).shape[2],
            width=get_example_value(x).shape[3],
            upsamples=layer.upsamples,
            has_norm=affine is not None,
            addend_size=tuple(get_example_value(addend).shape[2:]) if addend else (),
            dtype=self.output_dtype,
        )
        configs = self.select_configs(shape)
        module = layers.FusedConvolution(layer.weight, layer.bias, shape, scale, configs)
        results = self._call(module, x, affine, addend)
        output, statistics = (self._call(operator.getitem, results, i) for i in (0, 1))
        expected = get_example_value([layer.node, *epilogue][-1])
        output.meta["val"], self.statistics[output] = expected.to(self.output_dtype), statistics
        return self._call(aten.to.dtype, output, expected.dtype)

    def lower_attention(
        self, attention: AttentionMatch, prologues: Sequence[Collection[Node]]
    ) -> Node:
        return self._call(layers.compute_unfused_attention, *attention.inputs, attention.scale)

    def lower_group_norm(self, norm: GroupNormMatch) -> Node:
        weight, bias = cast(tuple[Tensor, Tensor], get_weight_and_bias(self.program, norm.node))
        module = layers.GroupNormAffine(weight, bias, norm.group_count, norm.eps)
        x = _skip_casts(norm.node.args[0])
        return self._call(layers.apply_affine, x, self._call(module, x, self.statistics.get(x)))

    def _call(self, function: Any, *arguments: Any) -> Node:
        if not isinstance(function, nn.Module):
            return self.graph.call_function(function, arguments)
        name = f"fused_{len(list(self.program.children()))}"
        self.program.add_module(name, function)
        return self.graph.call_module(name, arguments)


def _skip_casts(node: Any) -> Node:
    """Returns the input of a chain of casts, since the kernels read any floating-point dtype."""
    return _skip_casts(node.args[0]) if is_float_cast(node) else node


def _match_epilogue(convolution: Node, nodes: Sequence[Node]) -> tuple[Node | None, float] | None:
    """Returns (addend, scale) if `nodes` compute (convolution + addend) * scale, and else None."""
    addend, scale = None, 1.0
    shape = get_example_value(convolution).shape
    for previous, node in zip([convolution, *nodes], nodes, strict=False):
        if is_float_cast(node):
            continue
        if len(node.args) != 2 or node.kwargs:
            return None
        other = next((x for x in node.args if x is not previous), None)
        value = get_example_value(other)
        is_addend = isinstance(value, Tensor) and value.shape in (shape, (*shape[:2], 1, 1))
        is_scaling = node.target in (aten.mul.Tensor, aten.div.Tensor)
        if node.target == aten.add.Tensor and is_addend and not addend and scale == 1:
            addend = _skip_casts(other)
        elif is_scaling and isinstance(other, int | float) and other:
            scale *= other if node.target == aten.mul.Tensor else 1 / other
        else:
            return None
    return addend, scale
