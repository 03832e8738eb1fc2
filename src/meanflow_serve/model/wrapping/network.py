"""A network that runs a traced graph, with standard nn modules in place of ATen operations.

The exporter's graph rewrites match those modules, so they apply however the source was written:
with subclasses, functional calls or computed weights.
"""

import copy
import operator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from meanflow_serve.model.fx_graph import (
    aten,
    canonicalize_graph,
    get_node_arguments,
    get_op_name,
    insert_required_copies,
)
from meanflow_serve.model.networks.base import Network
from meanflow_serve.model.networks.layers import Attend

# These restrict the trace to the traced batch sizes. `check_batch_independence` tests other sizes.
ASSERTION_OPS = ("_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size")
# The trace has no in-place operations, so these are no-ops that would only prevent fusion.
COPY_OPS = ("alias", "clone", "detach")


class TracedNetwork(Network):
    def __init__(
        self, program: ExportedProgram, shape: tuple[int, int, int], num_classes: int
    ) -> None:
        super().__init__()
        self.shape, self.num_classes = shape, num_classes
        graph = _convert_ops_to_modules(canonicalize_graph(program))
        self._code = graph.code  # for the fingerprint, which does not depend on memory layout
        self.graph = insert_required_copies(graph)
        # `anchor` is a dummy parameter, so that a network without weights still has a device.
        example_z = program.example_inputs[0][0]
        self.anchor = nn.Parameter(example_z.new_zeros(1), requires_grad=False)

    @property
    def structure(self) -> str:
        sizes = [list(tensor.shape) for tensor in self.state_dict().values()]
        layers = [repr(layer) for layer in self.graph.children()]
        return repr((self.shape, sizes, layers, self._code))

    def replace_graph(self, graph: GraphModule) -> "TracedNetwork":
        """Returns a copy that runs `graph`, which must take the same inputs."""
        return copy.deepcopy(self, {id(self.graph): graph.eval()})

    def condition(self, r: Tensor, t: Tensor, class_id: Tensor) -> Tensor:
        return torch.stack([r, t, class_id.float()], dim=1)

    def velocity(self, z: Tensor, t: Tensor, conditioning: Tensor) -> Tensor:
        r, t, class_id = conditioning.unbind(1)
        return self.graph(z, r, t, class_id.long()).float()


def _convert_ops_to_modules(program: GraphModule) -> GraphModule:
    """Copies the graph into a module with generated attribute names and no hard-coded device."""
    root, graph = nn.Module(), torch.fx.Graph()
    node_map: dict[Node, Node] = {}
    layer_names: dict[object, str] = {}

    @cache
    def evaluate_constant(node: Node) -> Any:
        """Evaluates a node that does not depend on any graph input."""
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(program).detach()
        function: Any = node.target
        return function(
            *map_arg(node.args, evaluate_constant), **map_arg(node.kwargs, evaluate_constant)
        )

    input_dependent_nodes: set[Node] = set()
    for node in program.graph.nodes:
        if node.op == "placeholder" or input_dependent_nodes.intersection(node.all_input_nodes):
            input_dependent_nodes.add(node)
        if node.op == "output":
            graph.output(node_map[node.all_input_nodes[0]])
        elif node.op == "get_attr":
            name = f"constant_{len(node_map)}"
            root.register_buffer(name, evaluate_constant(node))
            node_map[node] = graph.get_attr(name)
        elif get_op_name(node) in ASSERTION_OPS:
            continue
        elif get_op_name(node) in COPY_OPS:
            node_map[node] = node_map[node.all_input_nodes[0]]
            continue
        elif not input_dependent_nodes.intersection(_get_parameter_nodes(node)) and (
            layer := _make_equivalent_layer(node, evaluate_constant)
        ):
            # Calls that share weights and settings share one module.
            name = layer_names.setdefault(
                (repr(layer), *_get_parameter_nodes(node)), f"layer_{len(layer_names)}"
            )
            root.add_module(name, layer)
            operands = node.args[: 3 if isinstance(layer, Attend) else 1]
            node_map[node] = graph.call_module(name, map_arg(operands, node_map.__getitem__))
        else:
            kwargs = dict(map_arg(node.kwargs, node_map.__getitem__))
            if "device" in kwargs:
                z = next(iter(graph.nodes))
                kwargs["device"] = graph.call_function(getattr, (z, "device"))
            args = map_arg(node.args, node_map.__getitem__)
            node_map[node] = graph.create_node(node.op, node.target, args, kwargs)
        if node in node_map:
            node_map[node].meta["stack_trace"] = node.meta.get("stack_trace")
    graph.owning_module = module = GraphModule(root, graph)
    graph.eliminate_dead_code()
    # The new module drops unreferenced tensors. The rest are cloned, so that further training of
    # the user's network does not affect the generator.
    return GraphModule(module, graph)._apply(Tensor.clone).eval().requires_grad_(False)


def _get_parameter_nodes(node: Node) -> tuple[Node | None, ...]:
    """Returns the weight and bias nodes of a linear, conv2d or group_norm node, and else ()."""
    if node.target not in (aten.linear.default, aten.conv2d.default, aten.group_norm.default):
        return ()
    arguments = get_node_arguments(node)
    return arguments["weight"], arguments["bias"]


def _make_equivalent_layer(node: Node, evaluate_constant: Any) -> nn.Module | None:
    """Returns an nn module that computes exactly what `node` does, or None if there is none."""
    is_attention = node.target == aten.scaled_dot_product_attention.default
    if not (is_attention or _get_parameter_nodes(node)) or node.meta["val"].dtype != torch.float32:
        return None
    arguments = get_node_arguments(node)
    if is_attention:
        has_no_options = not any(
            arguments[name] for name in ("attn_mask", "is_causal", "enable_gqa")
        )
        has_default_scale = arguments["scale"] in (
            None,
            arguments["query"].meta["val"].shape[-1] ** -0.5,
        )
        return Attend() if has_no_options and has_default_scale else None
    weight, bias = map_arg((arguments["weight"], arguments["bias"]), evaluate_constant)
    layer: nn.Module
    with torch.device("meta"):
        if node.target == aten.linear.default and weight.ndim == 2:
            layer = nn.Linear(weight.shape[1], len(weight), bias is not None)
        elif node.target == aten.conv2d.default and arguments["groups"] == 1:
            out_channels, in_channels, *kernel_size = weight.shape
            settings: Any = {
                name: tuple(arguments[name] * 2)[:2]  # expands [n] to (n, n)
                for name in ("stride", "padding", "dilation")
            }
            layer = nn.Conv2d(
                in_channels, out_channels, tuple(kernel_size), bias=bias is not None, **settings
            )
        elif node.target == aten.group_norm.default and weight is not None and bias is not None:
            layer = nn.GroupNorm(arguments["num_groups"], len(weight), arguments["eps"])
        else:
            return None
    state = {"weight": weight} | ({} if bias is None else {"bias": bias})
    layer.load_state_dict(state, assign=True)
    return layer
