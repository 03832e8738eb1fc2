"""FX graph helpers for the passes that replace traced operations with layers or kernels."""

import operator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.operator_schemas import normalize_function

aten = torch.ops.aten


def load_program(path: Path) -> GraphModule:
    return prepare_program(torch.export.load(path))


def prepare_program(exported: ExportedProgram) -> GraphModule:
    """Returns a new module of `exported`, for an engine to fuse or compile."""
    return insert_required_copies(canonicalize_graph(exported))


def canonicalize_graph(exported: ExportedProgram) -> GraphModule:
    """Removes no-ops, in-place operations, and views that depend on the traced strides."""
    if any(node.is_impure() and get_op_name(node).endswith("_") for node in exported.graph.nodes):
        exported = exported.run_decompositions({})  # fusion may defer reading an operand
    # The guards only record specializations for the traced batch size, which engines redo.
    program = exported.module(check_guards=False)
    for node in list(program.graph.nodes):
        name = get_op_name(node)
        # args[2] is dropout's `train` flag.
        if name in ("_assert_tensor_metadata", "contiguous") or (
            name == "dropout" and not node.args[2]
        ):
            node.replace_all_uses_with(node.args[0])
            program.graph.erase_node(node)
        elif node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    program.recompile()
    return program


def insert_required_copies(program: GraphModule) -> GraphModule:
    """Makes the input of each reinterpreting view contiguous, since engines choose the strides."""
    targets = aten.view_as_complex.default, aten.view.dtype
    views = [node for node in program.graph.nodes if node.target in targets]
    for node in views:
        with program.graph.inserting_before(node):
            copy = program.graph.call_function(aten.contiguous.default, node.args[:1])
        copy.meta["val"] = get_example_value(node.args[0])
        node.update_arg(0, copy)
    if views:
        program.recompile()
    return program


def get_example_value(node: Any) -> Any:
    """Returns the fake tensor that tracing recorded for `node`, or None if there is none."""
    return node.meta.get("val") if isinstance(node, Node) else None


def get_op_name(node: Node) -> str:
    """Returns the operator name, such as "add", or "" for a placeholder or get_attr node."""
    return node.target.__name__.partition(".")[0] if callable(node.target) else ""


def get_node_arguments(node: Node) -> dict[str, Any]:
    """Returns the arguments of an ATen node by name, including defaults."""
    assert callable(node.target)
    normalized = normalize_function(node.target, node.args, node.kwargs, None, None, True)
    assert normalized is not None
    return normalized.kwargs


def get_weight_and_bias(program: GraphModule, node: Node) -> tuple[Tensor, Tensor | None] | None:
    """Returns a node's weight and bias, or None if either is computed in the graph."""
    arguments = get_node_arguments(node)
    nodes = arguments["weight"], arguments["bias"]
    if not arguments["weight"] or any(x and x.op != "get_attr" for x in nodes):
        return None
    weight, bias = (x and operator.attrgetter(x.target)(program).detach() for x in nodes)
    return weight, bias


def is_dense_same_convolution(node: Node) -> bool:
    """Returns whether a convolution is 1x1 or 3x3, with stride 1, "same" padding and one group."""
    arguments = get_node_arguments(node)
    kernel_size = list(get_example_value(arguments["weight"]).shape[2:])
    settings = [list(arguments[name]) for name in ("stride", "dilation", "padding")]
    expected_settings = [[1, 1], [1, 1], [kernel_size[0] // 2] * 2]
    return (
        kernel_size in ([1, 1], [3, 3])
        and settings == expected_settings
        and arguments["groups"] == 1
    )


def is_nearest_2x_upsampling(node: Any) -> bool:
    """Returns whether `node` is nearest-neighbor upsampling by 2 in both height and width."""
    if node.target != aten.upsample_nearest2d.vec:
        return False
    input_size, output_size = (get_example_value(x).shape[2:] for x in (node.args[0], node))
    factors = get_node_arguments(node)["scale_factors"]
    return [2 * n for n in input_size] == list(output_size) and factors in (None, [2.0, 2.0])
