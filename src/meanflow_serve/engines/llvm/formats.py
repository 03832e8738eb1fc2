"""The number formats of a GEMM: how each quantizes its inputs and weights, and multiplies them.

Inputs are quantized dynamically, with one scale per row. So there is no calibration and no
clipping, and an image does not depend on its batch.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from llvmlite import ir
from torch import Tensor

from meanflow_serve.engines.llvm.jit import (
    FLOAT,
    KernelBuilder,
    Pointer,
    Value,
    Variable,
    tree_reduce,
)

INT32 = ir.IntType(32)
MIN_SCALE = 1e-30  # keeps the scale of an all-zero row positive
# Adding this to a float leaves the nearest integer in its low bits.
ROUNDING_BIAS = 1.5 * 2**23
MAX_HADAMARD_SIZE = 256
HEADER_ROWS = 2  # packed weights start with each column's scale and initial accumulator value


@dataclass(frozen=True)
class NumberFormat:
    """The float32 format, and the base class of the integer formats."""

    values_per_word: int = 1  # a word is 32 bits

    def pack_weights(self, weights: Tensor) -> Tensor:
        """Maps [..., columns, K] to words [..., columns, HEADER_ROWS + K / values_per_word]."""
        quantized, scale, initial_value = self._quantize_weights(weights)
        return torch.cat(
            [part.view(torch.int32) for part in (scale, initial_value, quantized)], dim=-1
        )

    def _quantize_weights(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the quantized weights, and each column's scale and initial accumulator value."""
        zeros = torch.zeros_like(weights[..., :1])
        return weights, zeros + 1, zeros

    def initialize_accumulator(self, word: Value) -> Value:
        return word

    def multiply_add(self, accumulator: Value, inputs: Value, weights: Value) -> Value:
        return accumulator + inputs * weights

    def dequantize(self, accumulator: Value, row_scale: Value, column_scale: Value) -> Value:
        return accumulator


@dataclass(frozen=True)
class IntegerFormat(NumberFormat):
    max_level: float = 0  # the integer that a row's quantization range maps to
    zero_point: int = 0  # of the quantized input
    vnni_instruction: str = ""  # adds each word's dot product to the accumulator
    # These write each word's dot product to $1. $3 is the input, $4 the weights, and $5 is ones.
    avx2_instructions: str = ""

    def initialize_accumulator(self, word: Value) -> Value:
        return word.bitcast(INT32)

    def dequantize(self, accumulator: Value, row_scale: Value, column_scale: Value) -> Value:
        return accumulator.convert("sitofp", FLOAT) * row_scale * column_scale

    def compute_range(self, builder: KernelBuilder, row: Pointer, width: int) -> Value:
        """Returns the quantization range of `row[:width]`.

        It is the L2 norm for int16, or the absmax after an in-place Hadamard rotation for int8.
        """
        raise NotImplementedError

    def quantize_row(
        self,
        builder: KernelBuilder,
        row: Pointer,
        width: int,
        row_range: Value,
        destination: Pointer,
    ) -> Value:
        """Quantizes `row[:width]` to `destination`, and returns its scale."""
        gain, integer_type = self.max_level / row_range, ir.IntType(32 // self.values_per_word)
        offset = ROUNDING_BIAS + self.zero_point
        for c in builder.unrolled_range(width, 2 * builder.lanes):
            low, high = (row.load(c + i, builder.lanes) * gain + offset for i in (0, builder.lanes))
            integers = low.shuffle(range(2 * builder.lanes), high).bitcast(INT32)
            destination.store(c // self.values_per_word, integers.convert("trunc", integer_type))
        return row_range * (1 / self.max_level)

    def multiply_add(self, accumulator: Value, inputs: Value, weights: Value) -> Value:
        """Emits inline assembly, since LLVM reorders intrinsics until the accumulators spill."""
        builder, vector_type = accumulator.builder, accumulator.llvm.type
        is_avx512 = accumulator.lanes == 16
        if builder.target.has_vnni:
            assembly = f"{'' if is_avx512 else '{vex} '}{self.vnni_instruction} $4, $3, $0"
        else:
            assembly = f"{self.avx2_instructions}; vpaddd $1, $0, $0"
        ones = vector_type(0x10001)
        operands = [accumulator.llvm, inputs.bitcast(INT32).llvm, weights.bitcast(INT32).llvm, ones]
        signature = ir.FunctionType(
            ir.LiteralStructType([vector_type, vector_type]), [vector_type] * 4
        )
        constraints = "=v,=&v,0,v,v,m" if is_avx512 else "=x,=&x,0,x,x,m"
        results = builder.ir_builder.asm(
            signature, assembly, constraints, operands, side_effect=False
        )
        return builder.emit("extract_value", results, 0)


@dataclass(frozen=True)
class Int16Format(IntegerFormat):
    """Scales rows and columns by their L2 norms, so that no dot product exceeds 2^31.

    The bound is Cauchy-Schwarz. A typical value keeps about 12 bits, where bfloat16 has 8, and the
    throughput is twice float32's.
    """

    values_per_word: int = 2
    max_level: float = 32760
    vnni_instruction: str = "vpdpwssd"
    avx2_instructions: str = "vpmaddwd $4, $3, $1"

    def _quantize_weights(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        slack = math.sqrt(weights.shape[-1]) / 2  # the maximum that rounding adds to an L2 norm
        max_norm = (2**31 - 1) / (self.max_level + 1 + slack) - 1 - slack
        l2_scale = torch.linalg.vector_norm(weights, dim=-1, keepdim=True) / max_norm
        scale = l2_scale.maximum(weights.abs().amax(-1, keepdim=True) / self.max_level) + MIN_SCALE
        return (weights / scale).round_().to(torch.int16), scale, torch.zeros_like(scale)

    def compute_range(self, builder: KernelBuilder, row: Pointer, width: int) -> Value:
        squares = [Variable(builder.make_vector(MIN_SCALE)) for _ in range(2)]
        for c in builder.unrolled_range(width, 2 * builder.lanes):
            for i, accumulator in enumerate(squares):
                x = row.load(c + i * builder.lanes, builder.lanes)
                accumulator.value += x * x
        return (squares[0].value + squares[1].value).reduce(operator.add).call_intrinsic("sqrt")


@dataclass(frozen=True)
class Int8Format(IntegerFormat):
    """Rotates inputs and weights by a Hadamard matrix, which preserves their dot products.

    The rotation spreads an outlier over many channels, so it does not dominate the row's scale
    (QuaRot, Ashkboos et al., 2024).
    """

    values_per_word: int = 4
    max_level: float = 127
    zero_point: int = 128
    vnni_instruction: str = "vpdpbusd"
    avx2_instructions: str = "vpmaddubsw $4, $3, $1; vpmaddwd $5, $1, $1"

    def _compute_weight_range(self, weights: Tensor) -> Tensor:
        """Returns each column's quantization range, which maps to `max_level`."""
        return weights.abs().amax(-1, keepdim=True)

    def _quantize_weights(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        block_size, rotation = math.gcd(weights.shape[-1], MAX_HADAMARD_SIZE), torch.ones(1, 1)
        while len(rotation) < block_size:
            rotation = torch.kron(rotation, torch.tensor([[1.0, 1], [1, -1]]))
        weights = (weights.unflatten(-1, (-1, block_size)) @ (rotation / block_size)).flatten(-2)
        scale = self._compute_weight_range(weights) / self.max_level + MIN_SCALE
        quantized = weights.div_(scale).round_()
        initial_value = -self.zero_point * quantized.sum(-1, keepdim=True).to(torch.int32)
        return quantized.to(torch.int8), scale, initial_value

    def compute_range(self, builder: KernelBuilder, row: Pointer, width: int) -> Value:
        block_size = math.gcd(width, MAX_HADAMARD_SIZE)
        absmax, nan_flag = (Variable(builder.make_vector(x)) for x in (MIN_SCALE, 0.0))
        for c in builder.range(width, block_size):
            offsets = range(0, block_size, builder.lanes)
            rotated = _apply_hadamard(builder, [row.load(c + i, builder.lanes) for i in offsets])
            for i, x in zip(offsets, rotated, strict=True):
                row.store(c + i, x)
            magnitudes = [x.call_intrinsic("fabs") for x in rotated]
            absmax.value = absmax.value.maximum(tree_reduce(Value.maximum, magnitudes))
            nan_flag.value += 0 * rotated[0]  # propagates a NaN, which `maximum` can drop
        return (absmax.value + nan_flag.value).reduce(Value.maximum)


@dataclass(frozen=True)
class Int7Format(Int8Format):
    """int8 without VNNI, where `vpmaddubsw` adds two adjacent products with 16-bit saturation.

    It cannot saturate if the sum of the two weights fits in 8 bits too. A weight then keeps about
    7.5 bits, since adjacent weights are seldom both large and of the same sign.
    """

    def _compute_weight_range(self, weights: Tensor) -> Tensor:
        sums = weights[..., ::2] + weights[..., 1::2]
        return super()._compute_weight_range(weights).maximum(super()._compute_weight_range(sums))


def _apply_hadamard(builder: KernelBuilder, vectors: Sequence[Value]) -> list[Value]:
    if half := len(vectors) // 2:
        halves = (_apply_hadamard(builder, part) for part in (vectors[:half], vectors[half:]))
        pairs = list(zip(*halves, strict=True))
        return [a + b for a, b in pairs] + [a - b for a, b in pairs]
    x, lanes = vectors[0], range(builder.lanes)
    for bit in (1 << i for i in range(builder.lanes.bit_length() - 1)):
        signs = builder.make_vector([-1.0 if i & bit else 1.0 for i in lanes])
        x = x * signs + x.shuffle([i ^ bit for i in lanes])
    return [x]


FORMATS = {
    "fp32": NumberFormat(),
    "int16": Int16Format(),
    "int8": Int8Format(),
    "int7": Int7Format(),
}
