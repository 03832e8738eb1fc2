"""The elementwise and rowwise operations that a kernel's prologue or epilogue evaluates."""

import hashlib
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from typing import Any

import numpy as np
from torch import Tensor

from meanflow_serve.engines.llvm.formats import INT32, ROUNDING_BIAS
from meanflow_serve.engines.llvm.jit import FLOAT, Index, KernelBuilder, Pointer, Value, tree_reduce

Row = Sequence[Any]  # the vectors of consecutive channels, or one scalar that is broadcast to all

PREFETCH_DISTANCE = 8  # in pixels or tokens, enough to hide the memory latency

# A polynomial for 2^x on [-1/2, 1/2], accurate to float32's precision, highest degree first.
_CHEBYSHEV_NODES = np.polynomial.chebyshev.chebpts1(6) / 2
EXP2_COEFFICIENTS = np.polyfit(_CHEBYSHEV_NODES, 2**_CHEBYSHEV_NODES, 5).tolist()


def exp2(x: Value) -> Value:
    x = x.maximum(-80).minimum(120)  # the lower bound avoids slow denormals in later products
    shifted = x + (ROUNDING_BIAS + 127)
    fraction = x - (shifted - (ROUNDING_BIAS + 127))
    integer_power = (shifted.bitcast(INT32) << 23).bitcast(FLOAT)
    return integer_power * reduce(lambda total, term: total * fraction + term, EXP2_COEFFICIENTS)


def _gelu(x: Value) -> Value:
    """Returns the tanh approximation of GELU, computed with one exponential."""
    gain = -2 * math.sqrt(2 / math.pi) / math.log(2)
    return x / (1 + exp2(x * (gain + gain * 0.044715 * (x * x))))


def _compute_mean(row: Row) -> Value:
    return tree_reduce(operator.add, row).reduce(operator.add) * (1 / (len(row) * row[0].lanes))


def _normalize_rms(row: Row, epsilon: Row) -> Row:
    gain = 1 / (_compute_mean([x * x for x in row]) + epsilon[0]).call_intrinsic("sqrt")
    return [x * gain for x in row]


def _subtract_mean(row: Row) -> Row:
    mean = _compute_mean(row)
    return [x - mean for x in row]


ELEMENTWISE_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "relu": lambda x: x.maximum(0),
    "silu": lambda x: x / (1 + exp2(x * (-1 / math.log(2)))),
    "gelu": _gelu,
}
# These operations read all the channels of a pixel or token.
ROWWISE_OPERATIONS: dict[str, Callable[..., Row]] = {
    "normalize_rms": _normalize_rms,
    "subtract_mean": _subtract_mean,
    "select_chunk": lambda row, i, n: row[len(row) // n[0] * i[0] :][: len(row) // n[0]],
    "cat": lambda *rows: [x for row in rows for x in row],
}


@dataclass(frozen=True, eq=False)
class Expression:
    """A node of an expression DAG.

    `operation` is a key of ELEMENTWISE_OPERATIONS or ROWWISE_OPERATIONS, "operand" with the
    operand's index as its argument, or "accumulator" for the GEMM's result.
    """

    operation: str
    arguments: tuple["Expression | float", ...] = ()

    # Subexpressions are shared, so an uncached traversal would take exponential time.
    @cached_property
    def _digest(self) -> bytes:
        digests = [x._digest if isinstance(x, Expression) else x for x in self.arguments]
        return hashlib.sha256(repr((self.operation, digests)).encode()).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Expression({self.operation}, {self._digest.hex()})"

    @cached_property
    def operand_indices(self) -> frozenset[Any]:
        if self.operation == "operand":
            return frozenset(self.arguments)
        inputs = (x.operand_indices for x in self.arguments if isinstance(x, Expression))
        return frozenset().union(*inputs)

    def evaluate(self, load_operand: Callable[[int], Row], accumulator: Row = ()) -> Row:
        @cache
        def evaluate_node(node: Any) -> Row:
            if node.operation == "accumulator":
                return accumulator
            if node.operation == "operand":
                return load_operand(*node.arguments)
            rows = [evaluate_node(x) if isinstance(x, Expression) else [x] for x in node.arguments]
            if node.operation in ROWWISE_OPERATIONS:
                return ROWWISE_OPERATIONS[node.operation](*rows)
            function, count = ELEMENTWISE_OPERATIONS[node.operation], max(map(len, rows))
            return [function(*(row[i % len(row)] for row in rows)) for i in range(count)]

        return evaluate_node(self)


ACCUMULATOR, FIRST_OPERAND = Expression("accumulator"), Expression("operand", (0,))


@dataclass(frozen=True)
class OperandLayout:
    """The strides of an operand, viewed as [height, width, channels]. 0 marks a broadcast axis."""

    y_stride: int
    x_stride: int
    channels: int

    @classmethod
    def from_tensor(cls, tensor: Tensor, channel_axis: int) -> "OperandLayout":
        """Returns the layout of `tensor`. `channel_axis` is negative."""
        view = tensor[(None,) * (4 - tensor.ndim)].movedim(channel_axis, -1)
        y, x = (view.stride(i) if view.shape[i] > 1 else 0 for i in (1, 2))
        return cls(y, x, view.shape[-1])


@dataclass(frozen=True)
class KernelOperands:
    """The tensors that a kernel's expressions read."""

    builder: KernelBuilder
    pointers: Sequence[Pointer]
    layouts: Sequence[OperandLayout]

    def get_address(self, i: int, y: Index, x: Index) -> Pointer:
        return self.pointers[i] + (y * self.layouts[i].y_stride + x * self.layouts[i].x_stride)

    def prefetch(self, expression: Expression, y: Index, x: Index, channel: Index) -> None:
        """Prefetches the operands of `expression`, PREFETCH_DISTANCE pixels ahead of (y, x)."""
        for i in sorted(expression.operand_indices):
            if self.layouts[i].x_stride:
                self.get_address(i, y, x + PREFETCH_DISTANCE).prefetch(channel)

    def make_loader(self, y: Index, x: Index, channel: Index | None = None) -> Callable[[int], Row]:
        """Returns a loader of operands at (y, x): one vector at `channel`, or else all channels."""

        def load_operand(i: int) -> Row:
            address, lanes = self.get_address(i, y, x), self.builder.lanes
            if self.layouts[i].channels == 1:
                return [address.load().broadcast(lanes)]
            offsets = range(0, self.layouts[i].channels, lanes) if channel is None else [channel]
            return [address.load(offset, lanes) for offset in offsets]

        return load_operand
