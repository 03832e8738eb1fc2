"""The GEMM kernel of a linear layer or a convolution, with its fused prologue and epilogue.

It has three stages, which run on a block of tiles that fits in the cache:

1. Input transform: load the tiles, and apply the prologue, Winograd's transform and quantization.
2. GEMM: for each point of the transform, multiply the tiles by that point's weights.
3. Output transform: apply the inverse transform, the bias and the epilogue, and store the result.

In a linear layer or a 1x1 convolution, a tile is one token or pixel and has no transform.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from meanflow_serve.engines.llvm import memory
from meanflow_serve.engines.llvm.expressions import ACCUMULATOR, FIRST_OPERAND, Expression
from meanflow_serve.engines.llvm.formats import HEADER_ROWS
from meanflow_serve.engines.llvm.input_transform import InputTransform
from meanflow_serve.engines.llvm.jit import Index, Pointer, Value
from meanflow_serve.engines.llvm.launch import KernelContext, KernelLauncher, ceil_div, round_up
from meanflow_serve.engines.llvm.memory import CACHE_LINE_WORDS
from meanflow_serve.engines.llvm.microkernel import (
    MICROKERNEL_ROWS,
    UNROLL_FACTOR,
    emit_microkernel,
)
from meanflow_serve.engines.llvm.output_transform import OutputTransform
from meanflow_serve.engines.llvm.tiling import GemmTiling

# Tiles per block. Each block streams all the weights, while its own rows should stay in the cache.
MAX_PRIVATE_BLOCK, MAX_SHARED_3X3_BLOCK, MAX_SHARED_1X1_BLOCK = 48, 72, 144
MIN_PRIVATE_BLOCKS_PER_THREAD = 4  # fewer would leave the threads' loads unbalanced


@dataclass(frozen=True)
class GemmSpec:
    tiling: GemmTiling
    prologue: Expression
    epilogue: Expression
    thread_count: int
    lanes: None = None

    def emit(self, context: KernelContext) -> None:
        _GemmEmitter(self, context).emit()


class _GemmEmitter:
    def __init__(self, spec: GemmSpec, context: KernelContext) -> None:
        self.context, self.builder = context, context.builder
        self.tiling = tiling = spec.tiling
        self.input_transform = InputTransform(context, tiling, spec.prologue)
        self.output_transform = OutputTransform(context, tiling, spec.epilogue)
        self.row_count = rows = round_up(tiling.tile_count, MICROKERNEL_ROWS)
        # With private blocks, one thread runs all three stages of a block. Otherwise the threads
        # share stage 1, and after a barrier divide stages 2 and 3 by block and channel chunk.
        private_block_count = MIN_PRIVATE_BLOCKS_PER_THREAD * spec.thread_count
        self.has_private_blocks = rows >= private_block_count * MAX_PRIVATE_BLOCK
        max_shared_block = MAX_SHARED_3X3_BLOCK if tiling.shape.is_3x3 else MAX_SHARED_1X1_BLOCK
        max_block = MAX_PRIVATE_BLOCK if self.has_private_blocks else max_shared_block
        self.block_rows = round_up(ceil_div(rows, ceil_div(rows, max_block)), MICROKERNEL_ROWS)
        # A packed row is followed by its scale. The extra cache lines avoid set conflicts between
        # rows and between points.
        self.row_words = round_up(tiling.depth_words, CACHE_LINE_WORDS) + CACHE_LINE_WORDS
        packed_rows = self.block_rows if self.has_private_blocks else rows
        self.point_words = packed_rows * self.row_words + CACHE_LINE_WORDS
        workspace = context.private if self.has_private_blocks else context.shared
        self.packed_input = workspace.allocate(tiling.point_count * self.point_words)
        self.panel_words = (HEADER_ROWS + tiling.depth_words) * tiling.panel_width
        self.result_words = self.block_rows * tiling.chunk_width + CACHE_LINE_WORDS  # per point
        self.results = context.private.allocate(tiling.point_count * self.result_words)

    def emit(self) -> None:
        builder, block_count = self.builder, ceil_div(self.row_count, self.block_rows)
        chunk_count = self.tiling.padded_channels // self.tiling.chunk_width
        if self.has_private_blocks:
            for block in builder.parallel_range(block_count):
                first_row = block * self.block_rows
                self._pack_input(first_row, self._count_block_rows(first_row), self.packed_input)
                for chunk in builder.range(chunk_count):
                    self._compute_chunk(first_row, self.packed_input, chunk)
            return
        for task in builder.parallel_range(self.row_count // MICROKERNEL_ROWS):
            row = task * MICROKERNEL_ROWS
            self._pack_input(row, MICROKERNEL_ROWS, self.packed_input + row * self.row_words)
        builder.emit_barrier()
        for task in builder.parallel_range(block_count * chunk_count):
            row = task % block_count * self.block_rows
            self._compute_chunk(row, self.packed_input + row * self.row_words, task // block_count)

    def _count_block_rows(self, first_row: Value) -> Value:
        return (self.row_count - first_row).minimum(self.block_rows)

    def _pack_input(self, first_row: Value, row_count: Index, packed_input: Pointer) -> None:
        """Emits stage 1 for `row_count` tiles from `first_row` on."""
        for row in self.builder.range(row_count):
            get_destination = partial(self._get_point_address, packed_input + row * self.row_words)
            self.input_transform.emit_tile(first_row + row, row < 1, get_destination)

    def _get_point_address(self, row: Pointer, i: Index, j: Index) -> Pointer:
        return row + (i * self.input_transform.points_per_axis + j) * self.point_words

    def _compute_chunk(self, first_row: Value, packed_input: Pointer, chunk: Value) -> None:
        """Emits stages 2 and 3 for one channel chunk of the block that starts at `first_row`."""
        builder, tiling, width = self.builder, self.tiling, self.tiling.chunk_width
        panel_count = width // tiling.panel_width
        for n in builder.range(tiling.point_count * panel_count):
            point, panel_index = n // panel_count, chunk * tiling.point_count * panel_count + n
            panel = self.context.weights + tiling.padded_channels + panel_index * self.panel_words
            output = self.results + point * self.result_words + n % panel_count * tiling.panel_width
            for row in builder.range(self._count_block_rows(first_row), MICROKERNEL_ROWS):
                self._multiply_panel(packed_input + point * self.point_words, row, panel, output)
        for row in builder.range((tiling.tile_count - first_row).minimum(self.block_rows)):
            self.output_transform.emit_tile(
                first_row + row, chunk * width, self.results + row * width, self.result_words
            )

    def _multiply_panel(
        self, packed_input: Pointer, first_row: Value, panel: Pointer, output: Pointer
    ) -> None:
        """Multiplies MICROKERNEL_ROWS rows from `first_row` on by `panel`, and dequantizes them."""
        builder, format, lanes = self.builder, self.tiling.format, self.builder.lanes
        width, depth = self.tiling.panel_width, self.tiling.depth_words
        # Each of the block's microkernel calls prefetches an equal part of the next panel.
        call_count = self.block_rows // MICROKERNEL_ROWS
        line_count = ceil_div(UNROLL_FACTOR * width, CACHE_LINE_WORDS * call_count)
        stride = line_count * CACHE_LINE_WORDS // UNROLL_FACTOR  # prefetched words per input word
        prefetch_base = panel + self.panel_words + first_row // MICROKERNEL_ROWS * stride * depth

        def prefetch(word: Index) -> None:
            for line in range(line_count):
                prefetch_base.prefetch(word * stride + line * CACHE_LINE_WORDS)

        rows = [packed_input + (first_row + i) * self.row_words for i in range(MICROKERNEL_ROWS)]
        columns, weights = range(0, width, lanes), panel + HEADER_ROWS * width
        initial = [format.initialize_accumulator(panel.load(width + j, lanes)) for j in columns]
        accumulators = emit_microkernel(
            builder, format, rows, weights, initial, depth, prefetch_callback=prefetch
        )
        for i, row in enumerate(rows):
            for j, accumulator in zip(columns, accumulators[i], strict=True):
                value = format.dequantize(accumulator, row.load(depth), panel.load(j, lanes))
                output.store((first_row + i) * self.tiling.chunk_width + j, value)


class GemmKernel:
    """A layer with packed weights, called with the operands of its prologue and epilogue."""

    def __init__(
        self,
        tiling: GemmTiling,
        packed_weights: Tensor,
        channel_axis: int,
        prologue: Expression,
        epilogue: Expression,
    ) -> None:
        self.tiling, self.packed_weights = tiling, packed_weights
        spec = GemmSpec(tiling, prologue, epilogue, torch.get_num_threads())
        self.launch = KernelLauncher(spec, channel_axis, tiling.target)
        shape, columns = tiling.shape, tiling.padded_channels
        padded = torch.empty(1, shape.height, shape.width, columns, device="meta")
        output = padded[..., : shape.output_channels]
        output = output.permute(0, 3, 1, 2) if channel_axis == -3 else output[0]
        self.output_layout = padded.numel(), tuple(output.shape), output.stride()

    def __call__(self, *operands: Tensor) -> Tensor:
        output = memory.allocate_tensor(*self.output_layout)
        self.launch(output, self.packed_weights.data_ptr(), operands)
        return output


def run_single_layer(module: nn.Linear | nn.Conv2d, tiling: GemmTiling, x: Tensor) -> Tensor:
    """Runs `module` with the GEMM kernel on the batch `x`, which is its input after upsampling."""
    packed_weights = tiling.pack_weights(module.weight, module.bias)
    channel_axis = -3 if x.ndim == 4 else -1
    kernel = GemmKernel(tiling, packed_weights, channel_axis, FIRST_OPERAND, ACCUMULATOR)
    x = x[..., ::2, ::2] if tiling.shape.upsamples else x
    return torch.cat([kernel(sample) for sample in x.split(1)])
