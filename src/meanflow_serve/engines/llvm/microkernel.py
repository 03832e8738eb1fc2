"""The GEMM microkernel: a few rows times a panel of columns, accumulated in registers."""

from collections.abc import Callable, Sequence

from meanflow_serve.engines.llvm.formats import NumberFormat
from meanflow_serve.engines.llvm.jit import Index, KernelBuilder, Pointer, Value, Variable

MICROKERNEL_ROWS = 6
UNROLL_FACTOR = 4  # words of a row per loop iteration


def emit_microkernel(
    builder: KernelBuilder,
    format: NumberFormat,
    rows: Sequence[Pointer],
    panel: Pointer,
    initial_values: Sequence[Value],
    depth: int,
    word_stride: int = 1,
    prefetch_callback: Callable[[Index], None] = lambda i: None,
) -> list[list[Value]]:
    """Multiplies `rows` of `depth` words by a `panel` of [depth, len(initial_values)] vectors.

    Returns each row's accumulators, which start at `initial_values`. A row's words are
    `word_stride` apart. `prefetch_callback(word_index)` is emitted once per loop iteration.
    """
    lanes, vector_count = builder.lanes, len(initial_values)
    accumulators = [[Variable(value) for value in initial_values] for _ in rows]
    unroll_factor = UNROLL_FACTOR if depth % UNROLL_FACTOR == 0 else 1
    for first_word in builder.range(depth, unroll_factor):
        prefetch_callback(first_word)
        for i in (first_word + offset for offset in range(unroll_factor)):
            columns = [
                panel.load((i * vector_count + j) * lanes, lanes) for j in range(vector_count)
            ]
            for row, row_accumulators in zip(rows, accumulators, strict=True):
                word = row.load(i * word_stride).broadcast(lanes)
                for accumulator, column in zip(row_accumulators, columns, strict=True):
                    accumulator.value = format.multiply_add(accumulator.value, word, column)
    return [[accumulator.value for accumulator in row] for row in accumulators]
