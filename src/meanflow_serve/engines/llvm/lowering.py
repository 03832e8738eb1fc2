"""Lowers the fusion pass's matches to LLVM kernels, for float32 programs of batch size 1."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from meanflow_serve.engines.fusion import fuse_program
from meanflow_serve.engines.fusion.patterns import AttentionMatch, GroupNormMatch, LayerMatch, Match
from meanflow_serve.engines.llvm.attention import HEAD_DIM_MULTIPLE, AttentionKernel, AttentionSpec
from meanflow_serve.engines.llvm.cpu_target import CpuTarget
from meanflow_serve.engines.llvm.expression_builder import (
    build_expression,
    is_elementwise,
    is_rowwise,
)
from meanflow_serve.engines.llvm.gemm import GemmKernel
from meanflow_serve.engines.llvm.gemm_layers import get_float32_shape, get_gemm_shape
from meanflow_serve.engines.llvm.group_norm import GroupNormKernel, GroupNormSpec
from meanflow_serve.engines.llvm.memory import CACHE_LINE_WORDS
from meanflow_serve.engines.llvm.tiling import GemmConfig, GemmTiling
from meanflow_serve.model.fx_graph import aten, get_node_arguments, get_op_name


def fuse_cpu_kernels(
    program: GraphModule, configs: Mapping[str, GemmConfig], target: CpuTarget
) -> GraphModule:
    """Returns the program with LLVM kernels. `configs` is keyed by each layer's weight name."""
    return fuse_program(program, CpuLowering(program.graph, configs, target))


class CpuLowering:
    """Implements `fusion.Lowering`. Its kernels evaluate any elementwise expression."""

    skips_casts = False

    def __init__(self, graph: Graph, configs: Mapping[str, GemmConfig], target: CpuTarget) -> None:
        self.graph, self.configs, self.target = graph, configs, target
        # A multi-step model runs each layer several times, with one copy of its weights.
        self.packed_weights: dict[object, Tensor] = {}

    def is_supported(self, match: Match) -> bool:
        if isinstance(match, LayerMatch):
            return get_gemm_shape(match) is not None
        if isinstance(match, GroupNormMatch):
            shape = get_float32_shape(match.node)
            return shape[:1] == (1,) and shape[1] % CACHE_LINE_WORDS == 0
        q, k, v = map(get_float32_shape, match.inputs)
        return q[:1] == (1,) and q[:2] == k[:2] and k == v and q[3] % HEAD_DIM_MULTIPLE == 0

    def can_fuse_prologue(self, match: LayerMatch | AttentionMatch, root: Node, node: Node) -> bool:
        # A broadcast operand is cheaper to compute once, outside the kernel, so shapes must agree.
        root_shape = get_float32_shape(root)
        is_convolution = isinstance(match, LayerMatch) and match.weight.ndim == 4
        if is_convolution or root_shape[-1] % CACHE_LINE_WORDS:  # the kernel loads partial rows
            return is_elementwise(node) and get_float32_shape(node) == root_shape
        if not (is_elementwise(node) or is_rowwise(node)):
            return False
        shape = get_float32_shape(node.args[0] if get_op_name(node) == "chunk" else node)
        return shape[:-1] == root_shape[:-1] and shape[-1] % CACHE_LINE_WORDS == 0

    def can_fuse_epilogue(self, layer: LayerMatch, epilogue: Sequence[Node], node: Node) -> bool:
        # The kernel pads unaligned output channels, which the operands do not have.
        is_aligned = len(layer.weight) % CACHE_LINE_WORDS == 0
        is_same_shape = get_float32_shape(node) == get_float32_shape(layer.node)
        return is_aligned and is_elementwise(node) and is_same_shape

    def lower_layer(
        self, layer: LayerMatch, prologue: Collection[Node], epilogue: Sequence[Node]
    ) -> Node:
        shape = get_gemm_shape(layer)
        assert shape is not None
        tiling = GemmTiling(shape, self.configs[layer.weight_name], self.target)
        if (key := (tiling, *layer.node.args[1:3])) not in self.packed_weights:
            self.packed_weights[key] = tiling.pack_weights(layer.weight, layer.bias)
        operands: list[Node] = []
        kernel = GemmKernel(
            tiling,
            self.packed_weights[key],
            channel_axis=-3 if layer.weight.ndim == 4 else -1,
            prologue=build_expression(layer.inputs[0], prologue, operands),
            epilogue=build_expression([layer.node, *epilogue][-1], epilogue, operands, layer.node),
        )
        return self._call_kernel("gemm", kernel, operands)

    def lower_attention(
        self, attention: AttentionMatch, prologues: Sequence[Collection[Node]]
    ) -> Node:
        q, k, _ = map(get_float32_shape, attention.inputs)
        operands: list[Node] = []
        expressions = tuple(
            build_expression(root, prologue, operands)
            for root, prologue in zip(attention.inputs, prologues, strict=True)
        )
        spec = AttentionSpec(q[1], q[2], k[2], q[3], attention.scale, expressions, self.target)
        return self._call_kernel("attention", AttentionKernel(spec), operands)

    def lower_group_norm(self, norm: GroupNormMatch) -> Node:
        arguments = get_node_arguments(norm.node)
        _, channels, height, width = get_float32_shape(norm.node)
        spec = GroupNormSpec(height, width, channels, norm.group_count, norm.eps)
        operands = [arguments[name] for name in ("input", "weight", "bias")]
        affine = self._call_kernel("norm_affine", GroupNormKernel(spec, self.target), operands)
        gain, shift = (self.graph.call_function(operator.getitem, (affine, i)) for i in (0, 1))
        scaled = self.graph.call_function(aten.mul.Tensor, (arguments["input"], gain))
        gain.meta["val"] = shift.meta["val"] = torch.empty(1, channels, 1, 1)
        scaled.meta["val"] = norm.node.meta["val"]
        return self.graph.call_function(aten.add.Tensor, (scaled, shift))

    def _call_kernel(self, name: str, kernel: Any, operands: Sequence[Node]) -> Node:
        kernel.__name__ = name  # the Python code that FX generates calls it by this name
        return self.graph.call_function(kernel, tuple(operands))
