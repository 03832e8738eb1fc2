"""The operations of a traced graph that a custom kernel can replace."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from meanflow_serve.model.fx_graph import (
    aten,
    get_example_value,
    get_node_arguments,
    get_weight_and_bias,
    is_dense_same_convolution,
    is_nearest_2x_upsampling,
)


def is_float_cast(node: Node) -> bool:
    return node.target == aten.to.dtype and all(
        get_example_value(x).is_floating_point() for x in (node, node.args[0])
    )


@dataclass(frozen=True)
class LayerMatch:
    """A linear layer, or a dense 1x1 or 3x3 "same" convolution, with constant weights."""

    node: Node
    weight_name: str
    weight: Tensor
    bias: Tensor | None
    skips_casts: bool  # whether the kernel reads any floating-point dtype

    @property
    def is_3x3(self) -> bool:
        return self.weight.shape[2:] == (3, 3)

    @property
    def input_path(self) -> list[Any]:
        """The layer's node, and then the casts and the 2x upsampling that its kernel absorbs."""
        path: list[Any] = [self.node]
        can_upsample = self.is_3x3
        while True:
            producer = path[-1].args[0]
            if can_upsample and is_nearest_2x_upsampling(producer):
                can_upsample = False
            elif not (self.skips_casts and is_float_cast(producer)):
                return path
            path.append(producer)

    @property
    def upsamples(self) -> bool:
        return any(map(is_nearest_2x_upsampling, self.input_path))

    @property
    def inputs(self) -> tuple[Any, ...]:
        return self.input_path[-1].args[:1]


@dataclass(frozen=True)
class AttentionMatch:
    """Scaled dot-product attention on [N, heads, tokens, head_dim], with no mask or dropout."""

    node: Node
    scale: float

    @property
    def input_path(self) -> list[Node]:
        return [self.node]

    @property
    def inputs(self) -> tuple[Any, ...]:
        return self.node.args[:3]


@dataclass(frozen=True)
class GroupNormMatch:
    """A GroupNorm of [N, C, H, W], with a weight and a bias."""

    node: Node
    group_count: int
    eps: float


Match = LayerMatch | AttentionMatch | GroupNormMatch


def find_matches(program: GraphModule, skips_casts: bool = False) -> list[Match]:
    """Returns the matches in graph order."""
    matches = (_match_node(program, node, skips_casts) for node in program.graph.nodes)
    return [match for match in matches if match]


def _match_node(program: GraphModule, node: Node, skips_casts: bool) -> Match | None:
    if node.target in (aten.linear.default, aten.conv2d.default):
        weights = get_weight_and_bias(program, node)
        if weights and (node.target == aten.linear.default or is_dense_same_convolution(node)):
            weight_name = get_node_arguments(node)["weight"].target
            return LayerMatch(node, weight_name, *weights, skips_casts)
    elif node.target == aten.group_norm.default:
        arguments = get_node_arguments(node)
        if get_example_value(node).ndim == 4 and arguments["weight"] and arguments["bias"]:
            return GroupNormMatch(node, arguments["num_groups"], arguments["eps"])
    elif node.target == aten.scaled_dot_product_attention.default:
        arguments = get_node_arguments(node)
        is_plain = not any(arguments[name] for name in ("attn_mask", "dropout_p", "is_causal"))
        shapes = [get_example_value(x).shape for x in node.args[:3]]
        if is_plain and len(shapes[0]) == 4 and isinstance(head_dim := shapes[0][3], int):
            scale = arguments["scale"]
            return AttentionMatch(node, head_dim**-0.5 if scale is None else scale)
    return None
