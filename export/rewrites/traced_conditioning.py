"""Precomputes the layers of a user-defined network that do not depend on z, for each class."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node

from meanflow_serve.model.fx_graph import aten, get_op_name
from meanflow_serve.model.wrapping.network import TracedNetwork

TABLE_SIZE_ALLOWANCE = 2**22  # the tables may have this many more elements than the network
CLASS_CHUNK_SIZE = 64
PROBE_BATCH_SIZES = (2, 3)  # an axis that has both sizes in turn is the batch axis


def fold_traced_conditioning(network: TracedNetwork) -> TracedNetwork:
    """Returns a network for r = 0 and t = 1, in which those layers are lookups by class ID."""
    module = network.graph
    layers = _find_conditioning_layers(module)
    if not layers:
        return network
    probes = [_run_layers(network, layers, torch.zeros(n).long()) for n in PROBE_BATCH_SIZES]
    row_sizes = {
        name: probes[0][name][0].numel()
        for name in layers
        if _has_batch_axis([probe[name] for probe in probes])
    }

    graph = copy.deepcopy(module.graph)
    class_id = graph.find_nodes(op="placeholder")[-1]
    for node in [node for node in graph.nodes if node.name in row_sizes]:
        with graph.inserting_before(node):
            table = graph.create_node("get_attr", f"table_{node.name}")
            node.replace_all_uses_with(
                graph.call_function(aten.index_select.default, (table, 0, class_id))
            )
        graph.erase_node(node)
    _remove_unused_nodes(graph)  # also the lookups of layers that only other such layers read
    attributes = {node.target for node in graph.find_nodes(op="get_attr")}
    names = [name for name in row_sizes if f"table_{name}" in attributes]
    weight_count = sum(map(Tensor.numel, module.parameters()))
    table_size = network.num_classes * sum(row_sizes[name] for name in names)
    if table_size > weight_count + TABLE_SIZE_ALLOWANCE:
        return network
    class_chunks = torch.arange(network.num_classes).split(CLASS_CHUNK_SIZE)
    chunks = [_run_layers(network, names, classes) for classes in class_chunks]
    tables = {f"table_{name}": torch.cat([chunk[name] for chunk in chunks]) for name in names}
    members = {**dict(module.named_children()), **dict(module.named_buffers()), **tables}
    return network.replace_graph(GraphModule(members, graph))


def _remove_unused_nodes(graph: Graph) -> None:
    """Unlike `eliminate_dead_code`, this needs no owning module. A trace has no side effects."""
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)


def _reads_only_metadata(node: Node) -> bool:
    """Returns whether `node` uses only the shape, dtype and device of its tensor argument."""
    name = get_op_name(node)
    return name in ("getattr", "sym_size") or name.startswith("new_") or name.endswith("_like")


def _find_conditioning_layers(module: GraphModule) -> list[str]:
    """Returns the names of the nodes that call a layer, and do not depend on the values of z."""
    z_dependent_nodes = set(module.graph.find_nodes(op="placeholder")[:1])
    for node in module.graph.nodes:
        if z_dependent_nodes.intersection(node.all_input_nodes) and not _reads_only_metadata(node):
            z_dependent_nodes.add(node)
    nodes = module.graph.find_nodes(op="call_module")
    return [node.name for node in nodes if node not in z_dependent_nodes]


def _has_batch_axis(outputs: list[Tensor]) -> bool:
    """Returns whether the outputs for PROBE_BATCH_SIZES have one row per sample."""
    expected_shapes = [(size, *outputs[0].shape[1:]) for size in PROBE_BATCH_SIZES]
    return [output.shape for output in outputs] == expected_shapes


def _run_layers(network: TracedNetwork, names: list[str], class_id: Tensor) -> dict[str, Any]:
    """Runs only the part of the graph that computes the nodes `names`, and returns their values."""
    graph = copy.deepcopy(network.graph.graph)
    graph.output_node().args = ({node.name: node for node in graph.nodes if node.name in names},)
    _remove_unused_nodes(graph)
    zeros = network.anchor.new_zeros(len(class_id))
    z = network.anchor.expand(len(class_id), *network.shape)
    return Interpreter(network.graph, graph=graph).run(z, zeros, zeros + 1, class_id.to(z.device))
