"""Rewrites operations of a program as equivalent ones that the kernels support."""

from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from meanflow_serve.engines.llvm.gemm_layers import get_float32_shape
from meanflow_serve.engines.llvm.tiling import CHANNEL_MULTIPLE
from meanflow_serve.model.fx_graph import (
    aten,
    get_example_value,
    get_node_arguments,
    get_weight_and_bias,
)


def rewrite_for_kernels(program: GraphModule) -> GraphModule:
    """Applies the rewrites in place, and returns `program`."""
    for node in list(program.graph.nodes):
        with program.graph.inserting_before(node):
            replacement = None
            if node.target == aten.group_norm.default:
                replacement = _rewrite_token_group_norm(node)
            elif node.target == aten.conv2d.default:
                replacement = _rewrite_strided_convolution(program, node)
        if replacement:
            node.replace_all_uses_with(replacement)
            program.graph.erase_node(node)
    return program


def _call(function: Any, x: Node, *arguments: Any) -> Node:
    """Inserts a call with its example value, from which the fusion pass reads the shape."""
    node = x.graph.call_function(function, (x, *arguments))
    node.meta["val"] = function(*map_arg(node.args, get_example_value))
    return node


def _rewrite_token_group_norm(node: Node) -> Node | None:
    """Normalizes [N,C,tokens] as an image, since PyTorch would transpose it for each reader."""
    if len(get_float32_shape(node)) != 3:
        return None
    x, *arguments = get_node_arguments(node).values()
    normalized = _call(aten.group_norm.default, _call(aten.unsqueeze.default, x, 3), *arguments)
    return _call(aten.squeeze.dim, normalized, 3)


def _rewrite_strided_convolution(program: GraphModule, node: Node) -> Node | None:
    """Computes a strided convolution as a 1x1 convolution of its patches (im2col)."""
    arguments, weights = get_node_arguments(node), get_weight_and_bias(program, node)
    stride, padding, dilation = (
        [*arguments[name] * 2][:2] for name in ("stride", "padding", "dilation")
    )
    is_dense = arguments["groups"] == 1 and dilation == [1, 1]
    if not (weights and is_dense and min(stride) > 1 and len(get_float32_shape(node)) == 4):
        return None
    _, channels, height, width = weights[0].shape
    if channels % CHANNEL_MULTIPLE:
        return None
    x = arguments["input"]
    if any(padding):
        x = _call(aten.pad.default, x, [padding[1]] * 2 + [padding[0]] * 2)
    x = _call(aten.unfold.default, x, 2, height, stride[0])
    x = _call(aten.unfold.default, x, 3, width, stride[1])
    patches = _call(aten.flatten.using_ints, _call(aten.permute.default, x, [0, 2, 3, 4, 5, 1]), 3)

    name = f"{node.name}_patch_weight"
    program.register_buffer(name, weights[0].permute(0, 2, 3, 1).flatten(1)[..., None, None])
    weight = program.graph.get_attr(name)
    weight.meta["val"] = get_example_value(x).new_empty(program.get_buffer(name).shape)
    image = _call(aten.permute.default, patches, [0, 3, 1, 2])
    return _call(aten.conv2d.default, image, weight, arguments["bias"])
