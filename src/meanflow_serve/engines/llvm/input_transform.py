"""The GEMM kernel's first stage: the prologue, the Winograd transform and quantization."""

from collections.abc import Callable, Iterator

from meanflow_serve.engines.llvm.expressions import Expression
from meanflow_serve.engines.llvm.formats import IntegerFormat
from meanflow_serve.engines.llvm.jit import Index, Pointer, Value
from meanflow_serve.engines.llvm.launch import KernelContext
from meanflow_serve.engines.llvm.memory import CACHE_LINE_WORDS
from meanflow_serve.engines.llvm.tiling import GemmTiling
from meanflow_serve.engines.llvm.winograd_codegen import apply_transform

RING_BUFFER_COLUMNS = 8  # transformed input columns are reused, since adjacent tiles overlap

GetRowAddress = Callable[[Index, Index], Pointer]  # a tile's GEMM row for the point (i, j)


class InputTransform:
    def __init__(self, context: KernelContext, tiling: GemmTiling, prologue: Expression) -> None:
        self.context, self.builder = context, context.builder
        self.tiling, self.prologue = tiling, prologue
        self.channel_count = tiling.shape.input_channels
        self.stride = self.channel_count + CACHE_LINE_WORDS
        self.points_per_axis = tiling.transforms.point_count if tiling.shape.is_3x3 else 1

    def emit_tile(self, tile: Value, is_first: Value, get_destination: GetRowAddress) -> None:
        """Stores a tile's GEMM rows. Unless `is_first`, this thread has just loaded `tile - 1`."""
        builder, format = self.builder, self.tiling.format
        load_tile = self._load_winograd_tile if self.tiling.shape.is_3x3 else self._load_pixel
        if not isinstance(format, IntegerFormat):
            for _ in load_tile(tile, is_first, get_destination):
                pass
            return
        float_rows = self.context.private.allocate(self.points_per_axis * self.stride)
        ranges = self.context.private.allocate(self.points_per_axis)
        for i in load_tile(tile, is_first, lambda i, j: float_rows + j * self.stride):
            # With two loops, one row's square root overlaps with the next row's reduction.
            for j in builder.range(self.points_per_axis):
                row = float_rows + j * self.stride
                ranges.store(j, format.compute_range(builder, row, self.channel_count))
            for j in builder.range(self.points_per_axis):
                row = float_rows + j * self.stride
                scale = format.quantize_row(
                    builder, row, self.channel_count, ranges.load(j), get_destination(i, j)
                )
                get_destination(i, j).store(self.tiling.depth_words, scale)

    def _load_pixel(
        self, tile: Value, is_first: Value, get_destination: GetRowAddress
    ) -> Iterator[Index]:
        tile, width = tile.minimum(self.tiling.tile_count - 1), self.tiling.shape.width
        y, x, operands = tile // width, tile % width, self.context.operands
        for i, value in enumerate(self.prologue.evaluate(operands.make_loader(y, x))):
            get_destination(0, 0).store(i * self.builder.lanes, value)
        for c in range(0, self.channel_count, CACHE_LINE_WORDS):
            operands.prefetch(self.prologue, y, x, c)
        yield 0

    def _load_winograd_tile(
        self, tile: Value, is_first: Value, get_destination: GetRowAddress
    ) -> Iterator[Index]:
        """Transforms each new column, and then each row. Yields each finished row's index."""
        builder, transforms = self.builder, self.tiling.transforms
        window, step = transforms.window_size, transforms.window_size - 2
        top = tile // self.tiling.tiles_per_row * step
        left = tile % self.tiling.tiles_per_row * step
        ring_words = RING_BUFFER_COLUMNS * self.points_per_axis * self.stride
        ring = self.context.private.allocate(ring_words)

        def get_ring_address(x: Value, i: Index) -> Pointer:
            return ring + (i * RING_BUFFER_COLUMNS + x % RING_BUFFER_COLUMNS) * self.stride

        cached_columns = builder.make_index(0).where(is_first, left.minimum(2))
        for x in builder.range(left + window, start=left + cached_columns):
            for c, values in self._load_column(top - 1, x - 1, window):
                for i, value in enumerate(apply_transform(transforms.inputs, values)):
                    get_ring_address(x, i).store(c, value)
        for row in builder.range(self.points_per_axis):
            for c in builder.range(self.channel_count, builder.lanes):
                values = [
                    get_ring_address(left + j, row).load(c, builder.lanes) for j in range(window)
                ]
                for j, value in enumerate(apply_transform(transforms.inputs, values)):
                    get_destination(row, j).store(c, value)
            yield row

    def _load_column(self, top: Value, x: Value, count: int) -> Iterator[tuple[Value, list[Value]]]:
        """Yields (channel, vectors) for `count` rows of column `x`, zero-padded at the borders."""
        builder, shape, operands = self.builder, self.tiling.shape, self.context.operands
        height, width = (size // (1 + shape.upsamples) for size in (shape.height, shape.width))
        rows = [top + i for i in range(count)]
        in_bounds = [(y > -1) & (y < height) & (x > -1) & (x < width) for y in rows]
        masks = [builder.make_scalar(1).where(condition, 0) for condition in in_bounds]
        rows = [y.maximum(0).minimum(height - 1) for y in rows]
        x = x.maximum(0).minimum(width - 1)
        for c in builder.range(self.channel_count, builder.lanes):
            for y in rows:
                operands.prefetch(self.prologue, y, x, c)
            values = [self.prologue.evaluate(operands.make_loader(y, x, c))[0] for y in rows]
            yield c, [value * mask for value, mask in zip(values, masks, strict=True)]
