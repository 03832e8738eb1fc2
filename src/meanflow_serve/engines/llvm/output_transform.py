"""The GEMM kernel's last stage: the inverse Winograd transform, the bias and the epilogue."""

from contextlib import nullcontext

from meanflow_serve.engines.llvm.expressions import Expression
from meanflow_serve.engines.llvm.jit import Pointer, Value
from meanflow_serve.engines.llvm.launch import KernelContext
from meanflow_serve.engines.llvm.tiling import GemmTiling
from meanflow_serve.engines.llvm.winograd_codegen import apply_transform

# An output this large would evict the weights and inputs, so it gets non-temporal stores.
MIN_NONTEMPORAL_WORDS = 2**22


class OutputTransform:
    def __init__(self, context: KernelContext, tiling: GemmTiling, epilogue: Expression) -> None:
        self.context, self.tiling, self.epilogue = context, tiling, epilogue

    def emit_tile(
        self, tile: Value, channel: Value, accumulators: Pointer, point_words: int
    ) -> None:
        """Stores one chunk of a tile's channels. `point_words` is the stride between points."""
        builder, tiling, shape = self.context.builder, self.tiling, self.tiling.shape
        tile_size, chunk, lanes = tiling.config.tile, tiling.chunk_width, builder.lanes
        top = tile // tiling.tiles_per_row * tile_size
        left = tile % tiling.tiles_per_row * tile_size
        if not shape.is_3x3:
            for c in builder.range(chunk, lanes):
                self._store_output(top, left, channel + c, accumulators.load(c, lanes))
            return
        points, factors = tiling.transforms.point_count, tiling.transforms.outputs
        intermediate = self.context.private.allocate(tile_size * points * chunk)
        for column in builder.range(points):
            for c in builder.range(chunk, lanes):
                offsets = ((i * points + column) * point_words + c for i in range(points))
                values = [accumulators.load(offset, lanes) for offset in offsets]
                for i, value in enumerate(apply_transform(factors, values)):
                    intermediate.store((i * points + column) * chunk + c, value)
        for row in builder.range((shape.height - top).minimum(tile_size)):
            for c in builder.range(chunk, lanes):
                values = [
                    intermediate.load((row * points + j) * chunk + c, lanes) for j in range(points)
                ]
                for j, value in enumerate(apply_transform(factors, values)):
                    # Only some columns of the last tile in a row can lie outside the image.
                    in_bounds = j < (shape.width % tile_size or tile_size)
                    with nullcontext() if in_bounds else builder.if_then(left + j < shape.width):
                        self._store_output(top + row, left + j, channel + c, value)

    def _store_output(self, y: Value, x: Value, c: Value, accumulator: Value) -> None:
        context, shape, columns = self.context, self.tiling.shape, self.tiling.padded_channels
        biased = accumulator + context.weights.load(c, context.builder.lanes)
        (value,) = self.epilogue.evaluate(context.operands.make_loader(y, x, c), [biased])
        is_large = shape.height * shape.width * columns >= MIN_NONTEMPORAL_WORDS
        context.output.store((y * shape.width + x) * columns + c, value, nontemporal=is_large)
        context.operands.prefetch(self.epilogue, y, x, c)
