"""The fusion pass that the CPU and GPU kernels share.

An operation between two layers would read and write its whole tensor once more. So the pass finds
each kernel's prologue (operations applied as it loads its input) and epilogue (operations applied
as it stores its output). A backend's `Lowering` states what it can fuse, and emits the kernels.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Protocol

from torch.fx import GraphModule, Node

from meanflow_serve.engines.fusion.patterns import (
    AttentionMatch,
    GroupNormMatch,
    LayerMatch,
    Match,
    find_matches,
)
from meanflow_serve.model.fx_graph import get_example_value

# A longer chain stays in PyTorch, so that no kernel expression exceeds the recursion limit.
MAX_FUSED_NODES = 64


class Lowering(Protocol):
    """A backend's kernels. Each `lower_*` method inserts nodes and returns the output node."""

    skips_casts: bool  # whether its kernels read any floating-point dtype

    def is_supported(self, match: Match) -> bool: ...

    def can_fuse_prologue(self, match: LayerMatch | AttentionMatch, root: Node, node: Node) -> bool:
        """Returns whether `node` can join the prologue that computes the kernel's input `root`."""

    def can_fuse_epilogue(self, layer: LayerMatch, epilogue: Sequence[Node], node: Node) -> bool:
        """Returns whether `node` can follow the nodes that are already in `epilogue`."""

    def lower_layer(
        self, layer: LayerMatch, prologue: Collection[Node], epilogue: Sequence[Node]
    ) -> Node: ...

    def lower_attention(
        self, attention: AttentionMatch, prologues: Sequence[Collection[Node]]
    ) -> Node: ...

    def lower_group_norm(self, norm: GroupNormMatch) -> Node:
        """Emits a statistics kernel and a per-channel multiply-add, which a prologue can fuse."""


def fuse_program(program: GraphModule, lowering: Lowering) -> GraphModule:
    """Replaces every match that `lowering` supports. The remaining nodes run in PyTorch."""
    matches = list(filter(lowering.is_supported, find_matches(program, lowering.skips_casts)))
    kernel_nodes = {
        node
        for match in matches
        if not isinstance(match, GroupNormMatch)
        for node in match.input_path
    }

    def find_prologues(match: LayerMatch | AttentionMatch) -> list[set[Node]]:
        return [
            _find_prologue(root, kernel_nodes, partial(lowering.can_fuse_prologue, match, root))
            for root in match.inputs
        ]

    # In graph order, an operation between two layers becomes the first layer's epilogue.
    for match in matches:
        epilogue = _find_epilogue(match, lowering) if isinstance(match, LayerMatch) else []
        output = epilogue[-1] if epilogue else match.node
        with program.graph.inserting_before(output):
            if isinstance(match, LayerMatch):
                replacement = lowering.lower_layer(match, find_prologues(match)[0], epilogue)
            elif isinstance(match, AttentionMatch):
                replacement = lowering.lower_attention(match, find_prologues(match))
            else:
                replacement = lowering.lower_group_norm(match)
        replacement.meta["val"] = get_example_value(output)
        output.replace_all_uses_with(replacement)
        _erase_if_unused(output)
    program.graph.eliminate_dead_code()
    return GraphModule(program, program.graph)  # a new module drops the weights that no node reads


def _find_prologue(
    root: Node, kernel_nodes: Collection[Node], can_fuse: Callable[[Node], bool]
) -> set[Node]:
    """Returns the fusible nodes that compute `root`, and whose results only kernels need."""
    prologue: set[Node] = set()
    frontier = {root}
    while frontier and len(prologue) < MAX_FUSED_NODES:
        frontier.remove(node := max(frontier))  # the last in graph order, so its users are decided
        if can_fuse(node) and all(user in prologue or user in kernel_nodes for user in node.users):
            prologue.add(node)
            frontier.update(node.all_input_nodes)
    return prologue


def _find_epilogue(layer: LayerMatch, lowering: Lowering) -> list[Node]:
    """Returns the chain of fusible nodes after `layer`, each the only user of the previous one."""
    epilogue: list[Node] = []
    node = layer.node
    while len(node.users) == 1 and len(epilogue) < MAX_FUSED_NODES:
        (node,) = node.users
        if not lowering.can_fuse_epilogue(layer, epilogue, node):
            break
        epilogue.append(node)
    return epilogue


def _erase_if_unused(node: Any) -> None:
    """Erases a dead node and its dead inputs, so that later matches do not count them as users."""
    if not node.users and node.op == "call_function" and not node._erased:
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for input_node in inputs:
            _erase_if_unused(input_node)
