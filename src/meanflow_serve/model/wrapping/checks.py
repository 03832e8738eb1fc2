"""Validates a user-defined network, so that an image depends only on its model, class and seed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter, Node

from meanflow_serve.errors import MeanFlowError, NonFiniteImageError
from meanflow_serve.model.fx_graph import get_node_arguments
from meanflow_serve.model.noise import make_noise
from meanflow_serve.model.wrapping.source_locations import (
    format_node_location,
    translate_user_errors,
)

TRACING_HINT = "Its Python code must not depend on a tensor's values, or on the size of the batch."
EXAMPLE_BATCH_SIZE = 7  # unlikely to equal the size of any other axis
RELATIVE_TOLERANCE = 1e-3  # a larger relative L2 error is not explained by rounding
# PyTorch's built-in operators, and the higher-order operator that `torch.no_grad` traces to.
BUILTIN_OP_PREFIXES = ("aten::", "prims::", "wrap_with_set_grad_enabled")


def make_example_inputs(
    noise_shape: Sequence[int], num_classes: int, device: torch.device
) -> tuple[Tensor, ...]:
    """Returns z, r, t and class_id with distinct rows. Row 0 is a step from t = 1 to r = 0."""
    r, t = torch.linspace(0, 0.4, EXAMPLE_BATCH_SIZE), torch.linspace(1, 0.5, EXAMPLE_BATCH_SIZE)
    class_id = (
        torch.linspace(num_classes - 1, 0, EXAMPLE_BATCH_SIZE, dtype=torch.float64).round().long()
    )
    return tuple(
        x.to(device) for x in (make_noise(range(EXAMPLE_BATCH_SIZE), noise_shape), r, t, class_id)
    )


def validate_output(output: object, z: Tensor, location: str) -> Tensor:
    if not (isinstance(output, Tensor) and output.shape == z.shape and output.is_floating_point()):
        description = (
            f"{output.dtype} of {list(output.shape)}"
            if isinstance(output, Tensor)
            else f"a {type(output).__name__}"
        )
        raise MeanFlowError(
            f"The network must return u as one tensor with the shape of z, {list(z.shape)}. "
            f"It returned {description}.{location}"
        )
    if not output.isfinite().all():
        raise NonFiniteImageError(f"The network produced NaN or infinity.{location}")
    return output.clone()


def _get_all_nodes(program: ExportedProgram) -> list[Node]:
    return [
        node
        for module in program.graph_module.modules()
        if isinstance(module, GraphModule)
        for node in module.graph.nodes
    ]


def check_operators(program: ExportedProgram, location: str) -> None:
    for node in _get_all_nodes(program):
        target: Any = node.target
        if not isinstance(target, torch._ops.OperatorBase) or target.name().startswith(
            BUILTIN_OP_PREFIXES
        ):
            continue
        if isinstance(target, torch._ops.HigherOrderOperator):
            raise MeanFlowError(
                f"The network uses PyTorch's {target.name()}, whose subgraphs an engine "
                f"cannot run. For a branch, compute both results and use torch.where.{location}"
            )
        raise MeanFlowError(
            f"The network calls the custom operator {target.name()}, which an engine cannot "
            f"run without your code. Write it with built-in PyTorch operators."
            f"{format_node_location(node)}"
        )


def _is_random_op(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments = get_node_arguments(node)
    return bool(arguments.get("dropout_p", True) and arguments.get("train", True))


def _exceeds_tolerance(actual: Tensor, expected: Tensor) -> bool:
    return (
        actual.shape != expected.shape
        or not (actual - expected).norm() <= RELATIVE_TOLERANCE * expected.norm()
    )


def check_determinism(
    program: ExportedProgram, first_output: Tensor, second_output: Tensor, location: str
) -> None:
    """Rejects random operators, mutated state, and outputs that differ between two calls.

    Two calls can miss rare randomness such as 10% label dropout, so the graph is inspected too.
    """
    problem = "The network is not deterministic"
    for node in filter(_is_random_op, _get_all_nodes(program)):
        raise MeanFlowError(
            f"{problem}, since it draws random numbers. A seed must determine the image."
            f"{format_node_location(node) or location}"
        )
    signature = program.graph_signature
    for name in (*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()):
        raise MeanFlowError(f"{problem}, since it mutates {name.removeprefix('u.')}.{location}")
    if _exceeds_tolerance(second_output, first_output):
        raise MeanFlowError(f"{problem}. Look for Python's or NumPy's random numbers.{location}")


def check_batch_independence(
    graph: GraphModule, inputs: Sequence[Tensor], expected: Tensor, location: str
) -> None:
    """Checks that the trace matches `expected`, for each row at any batch size and index."""
    if _exceeds_tolerance(graph(*inputs), expected):
        raise MeanFlowError(
            "The traced graph's output differs from the network's. Look for state that persists "
            f"between calls, and for computation outside PyTorch.{location}"
        )
    for rows in ([3, 0], [5]):
        subset_inputs = [x[rows] for x in inputs]
        with translate_user_errors(
            f"The network fails on a batch of {len(rows)}", TRACING_HINT, location
        ):
            output = graph(*subset_inputs)
        if _exceeds_tolerance(output, expected[rows]):
            raise MeanFlowError(
                "The network mixes the rows of a batch, so an image would depend on other "
                f"requests.{_locate_cross_row_op(graph, inputs, rows) or location}"
            )


def _locate_cross_row_op(graph: GraphModule, inputs: Sequence[Tensor], rows: list[int]) -> str:
    """Returns the source location of the first node whose output depends on other rows."""
    full_run, subset_run = (Interpreter(graph, garbage_collect_values=False) for _ in range(2))
    full_run.run(*inputs)
    subset_run.run(*(x[rows] for x in inputs))
    for node in graph.graph.nodes:
        full, subset = full_run.env[node], subset_run.env[node]
        is_batched = isinstance(full, Tensor) and (full.shape[:1], subset.shape[:1]) == (
            (EXAMPLE_BATCH_SIZE,),
            (len(rows),),
        )
        if is_batched and _exceeds_tolerance(subset.float(), full[rows].float()):
            return format_node_location(node)
    return ""
