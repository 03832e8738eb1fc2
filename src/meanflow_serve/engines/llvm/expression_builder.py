"""Converts the graph nodes of a prologue or an epilogue to a kernel expression."""

from collections.abc import Collection
from functools import cache
from typing import Any

from torch.fx import Node

from meanflow_serve.engines.llvm.expressions import ACCUMULATOR, ELEMENTWISE_OPERATIONS, Expression
from meanflow_serve.engines.llvm.gemm_layers import get_float32_shape
from meanflow_serve.engines.llvm.memory import CACHE_LINE_WORDS
from meanflow_serve.model.fx_graph import get_node_arguments, get_op_name


def is_elementwise(node: Node) -> bool:
    """Returns whether `node` is one of ELEMENTWISE_OPERATIONS, on float32 tensors."""
    name = get_op_name(node)
    expected_kwargs = {"approximate": "tanh"} if name == "gelu" else {}
    is_float32 = all(map(get_float32_shape, [node, *node.all_input_nodes]))
    return name in ELEMENTWISE_OPERATIONS and node.kwargs == expected_kwargs and is_float32


def is_rowwise(node: Any) -> bool:
    """Returns whether `node` acts along the last axis only, at cache-line granularity."""

    def is_aligned(x: Node, chunk_count: int = 1) -> bool:
        shape = get_float32_shape(x)
        return bool(shape) and shape[-1] % (chunk_count * CACHE_LINE_WORDS) == 0

    match get_op_name(node), node.args:
        case "layer_norm" | "rms_norm", (x, [_], *_):
            return is_aligned(x) and get_node_arguments(node)["eps"] is not None
        case "chunk", (x, chunk_count, -1):
            return is_aligned(x, chunk_count)
        case "getitem", (chunks, _):
            return get_op_name(chunks) == "chunk" and is_rowwise(chunks)
        case "cat", (tensors, -1):
            return all(map(is_aligned, tensors))
    return False


def build_expression(
    root: Node, fused_nodes: Collection[Node], operands: list[Node], layer: Node | None = None
) -> Expression:
    """Returns the expression that computes `root` through `fused_nodes`.

    Each other node that it reads is appended to `operands`, except `layer`, which is ACCUMULATOR.
    """

    def convert(argument: Any) -> Any:
        return argument if isinstance(argument, int | float) else convert_node(argument)

    @cache  # without it, the time would double with each node that has two users
    def convert_node(node: Any) -> Any:
        if node is layer:
            return ACCUMULATOR
        if node not in fused_nodes:
            if node not in operands:
                operands.append(node)
            return Expression("operand", (operands.index(node),))
        match name := get_op_name(node):
            case "layer_norm" | "rms_norm":
                arguments = get_node_arguments(node)
                x = convert(arguments["input"])
                x = Expression("subtract_mean", (x,)) if name == "layer_norm" else x
                x = Expression("normalize_rms", (x, arguments["eps"]))
                for operation, key in (("mul", "weight"), ("add", "bias")):
                    if arguments.get(key):
                        x = Expression(operation, (x, convert(arguments[key])))
                return x
            case "getitem":
                x, chunk_count = node.args[0].args[:2]
                return Expression("select_chunk", (convert(x), node.args[1], chunk_count))
            case "cat":
                return Expression(name, tuple(map(convert, node.args[0])))
            case "mul" | "div" if node.args[1] == 1:
                return convert(node.args[0])
        return Expression(name, tuple(map(convert, node.args)))

    return convert(root)
