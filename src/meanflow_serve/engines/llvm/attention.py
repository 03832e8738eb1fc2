"""The float32 attention kernel, with fused prologues such as QK normalization and RoPE.

Scores are stored transposed, with one query per lane. So the softmax needs no cross-lane
reduction, and the key count needs no alignment.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from meanflow_serve.engines.llvm import memory
from meanflow_serve.engines.llvm.cpu_target import CpuTarget
from meanflow_serve.engines.llvm.expressions import Expression, Row, exp2
from meanflow_serve.engines.llvm.formats import NumberFormat
from meanflow_serve.engines.llvm.jit import Pointer, Value, Variable
from meanflow_serve.engines.llvm.launch import KernelContext, KernelLauncher, ceil_div, round_up
from meanflow_serve.engines.llvm.microkernel import MICROKERNEL_ROWS, emit_microkernel

HEAD_DIM_MULTIPLE = 8  # the head dimension must be a multiple of this
KEYS_PER_TASK = 8 * MICROKERNEL_ROWS
FLOAT32 = NumberFormat()


@dataclass(frozen=True)
class AttentionSpec:
    head_count: int
    query_count: int
    key_count: int
    head_dim: int
    scale: float
    prologues: tuple[Expression, ...]  # for the queries, keys and values
    target: CpuTarget

    @property
    def lanes(self) -> int:
        return math.gcd(self.head_dim, self.target.lanes)

    def emit(self, context: KernelContext) -> None:
        _AttentionEmitter(self, context).emit()


class _AttentionEmitter:
    def __init__(self, spec: AttentionSpec, context: KernelContext) -> None:
        self.spec, self.context, self.builder = spec, context, context.builder
        vectors_per_panel = spec.target.max_panel_width // spec.target.lanes
        self.panel_width = vectors_per_panel * spec.lanes  # value columns per microkernel call
        # A query block is as wide as a panel, or narrower if that needs less padding.
        widths = (self.panel_width, max(2, vectors_per_panel - 1) * spec.lanes)
        self.block_size = min(widths, key=lambda width: round_up(spec.query_count, width))
        self.padded_keys = round_up(spec.key_count, MICROKERNEL_ROWS)
        self.key_words = spec.head_dim + memory.CACHE_LINE_WORDS
        self.keys = context.shared.allocate(spec.head_count * self.padded_keys * self.key_words)
        self.values = context.shared.allocate(spec.head_count * self.padded_keys * spec.head_dim)

    def emit(self) -> None:
        builder, spec = self.builder, self.spec
        tasks_per_head = ceil_div(self.padded_keys, KEYS_PER_TASK)
        for task in builder.parallel_range(spec.head_count * tasks_per_head):
            start = task % tasks_per_head * KEYS_PER_TASK
            for key in builder.range((start + KEYS_PER_TASK).minimum(self.padded_keys), 1, start):
                self._pack_key_value(task // tasks_per_head, key)
        builder.emit_barrier()
        block_count = ceil_div(spec.query_count, self.block_size)
        for task in builder.parallel_range(spec.head_count * block_count):
            head, first_query = task // block_count, task % block_count * self.block_size
            scores, maxima = self._compute_scores(head, first_query)
            self._multiply_values(head, first_query, scores, self._compute_softmax(scores, maxima))

    def _load_row(self, qkv_index: int, head: Value, token: Value, token_count: int) -> Row:
        """Loads a query, key or value through its prologue. Padding repeats the last token."""
        load_operand = self.context.operands.make_loader(head, token.minimum(token_count - 1))
        return self.spec.prologues[qkv_index].evaluate(load_operand)

    def _get_value_panel(self, head: Value, column: int) -> tuple[Pointer, int]:
        """Returns the address and the width of the value panel that starts at `column`."""
        address = self.values + (head * self.spec.head_dim + column) * self.padded_keys
        return address, min(self.panel_width, self.spec.head_dim - column)

    def _pack_key_value(self, head: Value, token: Value) -> None:
        key, value = (self._load_row(i, head, token, self.spec.key_count) for i in (1, 2))
        for i, column in enumerate(range(0, self.spec.head_dim, self.spec.lanes)):
            self.keys.store((head * self.padded_keys + token) * self.key_words + column, key[i])
            panel, width = self._get_value_panel(head, column - column % self.panel_width)
            panel.store(token * width + column % self.panel_width, value[i])

    def _compute_scores(self, head: Value, first_query: Value) -> tuple[Pointer, list[Value]]:
        """Returns a query block's base-2 logits as [keys, block], and each query's maximum."""
        builder, spec, block, lanes = self.builder, self.spec, self.block_size, self.spec.lanes
        queries = self.context.private.allocate(block * spec.head_dim)
        transposed = self.context.private.allocate(spec.head_dim * block)
        for row in builder.range(block):
            for i, x in enumerate(self._load_row(0, head, first_query + row, spec.query_count)):
                queries.store(row * spec.head_dim + i * lanes, x * (spec.scale / math.log(2)))
        for row in builder.range(block, lanes):
            for c in builder.range(spec.head_dim, lanes):
                vectors = [queries.load((row + i) * spec.head_dim + c, lanes) for i in range(lanes)]
                for i, x in enumerate(_transpose_block(vectors)):
                    transposed.store((c + i) * block + row, x)

        scores = self.context.private.allocate(self.padded_keys * block)
        zeros = self._make_zeros(block)
        maxima = [Variable(builder.make_vector(-math.inf)) for _ in zeros]
        for key in builder.range(self.padded_keys, MICROKERNEL_ROWS):
            rows = [
                self.keys + (head * self.padded_keys + key + i) * self.key_words
                for i in range(MICROKERNEL_ROWS)
            ]
            logits = emit_microkernel(builder, FLOAT32, rows, transposed, zeros, spec.head_dim)
            for i, row_logits in enumerate(logits):
                for j, logit in enumerate(row_logits):
                    scores.store((key + i) * block + j * lanes, logit)
                    maxima[j].value = maxima[j].value.maximum(logit)
        return scores, [maximum.value for maximum in maxima]

    def _compute_softmax(self, scores: Pointer, maxima: list[Value]) -> Pointer:
        """Exponentiates `scores` in place, and returns the reciprocal of each query's sum."""
        lanes, inverse_sums = self.spec.lanes, self.context.private.allocate(self.block_size)
        totals = [Variable(zero) for zero in self._make_zeros(self.block_size)]
        for key in self.builder.range(self.spec.key_count):
            for j, total in enumerate(totals):
                offset = key * self.block_size + j * lanes
                weight = exp2(scores.load(offset, lanes) - maxima[j])
                scores.store(offset, weight)
                total.value += weight
        for j, total in enumerate(totals):
            inverse_sums.store(j * lanes, 1 / total.value)
        return inverse_sums

    def _multiply_values(
        self, head: Value, first_query: Value, weights: Pointer, inverse_sums: Pointer
    ) -> None:
        builder, spec, block = self.builder, self.spec, self.block_size
        query_count = (spec.query_count - first_query).minimum(block)
        # 4 rows per call need less padding if the block is not a multiple of MICROKERNEL_ROWS.
        rows_per_call = MICROKERNEL_ROWS if block % MICROKERNEL_ROWS == 0 else 4
        for column in range(0, spec.head_dim, self.panel_width):
            panel, width = self._get_value_panel(head, column)
            for row in builder.range(query_count, rows_per_call):
                rows = [weights + row + i for i in range(rows_per_call)]
                outputs = emit_microkernel(
                    builder, FLOAT32, rows, panel, self._make_zeros(width), spec.key_count, block
                )
                for i, output in enumerate(outputs):
                    with builder.if_then(row + i < query_count):
                        query = first_query + row + i
                        self._store_output(head, query, column, output, inverse_sums.load(row + i))

    def _store_output(self, head: Value, query: Value, column: int, row: Row, gain: Value) -> None:
        spec = self.spec
        address = self.context.output + (query * spec.head_count + head) * spec.head_dim + column
        for j, value in enumerate(row):
            address.store(j * spec.lanes, value * gain)

    def _make_zeros(self, width: int) -> list[Value]:
        return [self.builder.make_vector(0.0)] * (width // self.spec.lanes)


def _transpose_block(rows: list[Value]) -> list[Value]:
    """Transposes n vectors of n lanes, with log2(n) rounds of interleaving shuffles."""
    count, half = len(rows), len(rows) // 2
    masks = [[start + i // 2 + i % 2 * count for i in range(count)] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [rows[i].shuffle(mask, rows[half + i]) for i in range(half) for mask in masks]
    return rows


class AttentionKernel:
    def __init__(self, spec: AttentionSpec) -> None:
        shape = 1, spec.query_count, spec.head_count, spec.head_dim
        output = torch.empty(shape, device="meta").transpose(1, 2)
        self.output_layout = output.numel(), tuple(output.shape), output.stride()
        self.launch = KernelLauncher(spec, -1, spec.target)

    def __call__(self, *operands: Tensor) -> Tensor:
        output = memory.allocate_tensor(*self.output_layout)
        self.launch(output, 0, operands)
        return output
