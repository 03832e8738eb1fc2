"""The prologue and epilogue kernels of a GPU convolution, in the Triton language.

That language ships with PyTorch, and is unrelated to NVIDIA's Triton Inference Server. Images are
contiguous [N,H,W,C]. Each kernel reads its input once and computes in float32. Grid axis 0 indexes
channel blocks and then blocks of pixels or tiles, and grid axis 1 indexes images.
"""

import triton
import triton.language as tl


@triton.jit
def _get_block_indices(
    CHANNELS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tl.tuple:
    """Returns this program's image index, block index, pixel or tile indices, and channels."""
    channel_block_count: tl.constexpr = CHANNELS // BLOCK_COLUMNS
    block = tl.program_id(0) // channel_block_count
    channel = (
        tl.program_id(0) % channel_block_count * BLOCK_COLUMNS
        + tl.arange(0, BLOCK_COLUMNS)[None, :]
    )
    return (
        tl.program_id(1).to(tl.int64),
        block,
        block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None],
        channel,
    )


@triton.jit
def _load_affine(
    affine: tl.tensor, image: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tuple:
    gain = affine + image * 2 * CHANNELS + channel
    return tl.load(gain), tl.load(gain + CHANNELS)


@triton.jit
def _apply_affine_silu(x: tl.tensor, gain: tl.tensor, shift: tl.tensor) -> tl.tensor:
    x = x * gain + shift
    return x * tl.sigmoid(x)


@triton.jit
def _store_statistics(
    statistics: tl.tensor,
    block: tl.tensor,
    channel: tl.tensor,
    sums: tl.tensor,
    square_sums: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    """Stores one block's partial sums. Atomic additions would be nondeterministic."""
    pointers = statistics + block * 2 * CHANNELS + channel
    tl.store(pointers, tl.sum(sums, 0, keep_dims=True))
    tl.store(pointers + CHANNELS, tl.sum(square_sums, 0, keep_dims=True))


@triton.jit
def _multiply_by_constant_matrix(MATRIX: tl.constexpr, values: tl.tuple) -> tl.tuple:
    """Multiplies `values` by a flat row-major MATRIX. Coefficients of 0 and 1 cost nothing."""
    result: tl.tuple = ()
    for i in tl.static_range(len(MATRIX) // len(values)):
        total = None
        for j in tl.static_range(len(values)):
            if MATRIX[i * len(values) + j] != 0:
                term = values[j] * MATRIX[i * len(values) + j]
                total = term if total is None else total + term
        result += (total,)
    return result


@triton.jit
def _transform_rows(
    values: tl.tuple,
    FIRST_FACTOR: tl.constexpr,
    SECOND_FACTOR: tl.constexpr,
    ROW_COUNT: tl.constexpr,
) -> tl.tuple:
    """Multiplies each row of the grid `values` by both factors, and transposes the grid."""
    row_length: tl.constexpr = len(values) // ROW_COUNT
    rows: tl.tuple = ()
    for i in tl.static_range(ROW_COUNT):
        row: tl.tuple = ()
        for j in tl.static_range(row_length):
            row += (values[i * row_length + j],)
        rows += (
            _multiply_by_constant_matrix(
                SECOND_FACTOR, _multiply_by_constant_matrix(FIRST_FACTOR, row)
            ),
        )
    result: tl.tuple = ()
    for j in tl.static_range(len(rows[0])):
        for i in tl.static_range(ROW_COUNT):
            result += (rows[i][j],)
    return result


@triton.jit
def _transform_2d(
    values: tl.tuple,
    FIRST_FACTOR: tl.constexpr,
    SECOND_FACTOR: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> tl.tuple:
    row_transformed = _transform_rows(values, FIRST_FACTOR, SECOND_FACTOR, TILE_SIZE)
    return _transform_rows(
        row_transformed, FIRST_FACTOR, SECOND_FACTOR, len(row_transformed) // TILE_SIZE
    )


@triton.jit
def apply_prologue(
    x: tl.tensor,
    affine: tl.tensor,
    out: tl.tensor,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Stores SiLU(GroupNorm(x)), the input of a direct convolution."""
    image, _, pixel, channel = _get_block_indices(CHANNELS, BLOCK_ROWS, BLOCK_COLUMNS)
    offsets, mask = (image * PIXELS + pixel) * CHANNELS + channel, pixel < PIXELS
    gain, shift = _load_affine(affine, image, channel, CHANNELS)
    tl.store(
        out + offsets,
        _apply_affine_silu(tl.load(x + offsets, mask).to(tl.float32), gain, shift),
        mask,
    )


@triton.jit
def apply_epilogue(
    x: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
    scale: tl.tensor,
    ADDEND_PIXELS: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Stores (x + bias + addend) * scale and its statistics. None arguments are skipped."""
    image, block, pixel, channel = _get_block_indices(CHANNELS, BLOCK_ROWS, BLOCK_COLUMNS)
    offsets, mask = (image * PIXELS + pixel) * CHANNELS + channel, pixel < PIXELS
    y = tl.load(x + offsets, mask).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + channel)
    if addend is not None:
        addend_offsets = (image * ADDEND_PIXELS + pixel % ADDEND_PIXELS) * CHANNELS + channel
        y += tl.load(addend + addend_offsets, mask)
    y = tl.where(mask, y * scale, 0.0)
    if out is not None:
        tl.store(out + offsets, y, mask)
    _store_statistics(
        statistics, image * tl.cdiv(PIXELS, BLOCK_ROWS) + block, channel, y, y * y, CHANNELS
    )


@triton.jit
def transform_input(
    x: tl.tensor,
    affine: tl.tensor,
    tiles: tl.tensor,
    FIRST_FACTOR: tl.constexpr,
    SECOND_FACTOR: tl.constexpr,
    WINDOW: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Stores the Winograd transform of each window of x, as [points, N * tiles, C]."""
    image, _, tile, channel = _get_block_indices(CHANNELS, BLOCK_ROWS, BLOCK_COLUMNS)
    step: tl.constexpr = WINDOW - 2
    tiles_per_row: tl.constexpr = (WIDTH + step - 1) // step
    tile_count: tl.constexpr = (HEIGHT + step - 1) // step * tiles_per_row
    top, left = tile // tiles_per_row * step - 1, tile % tiles_per_row * step - 1
    tile_origin = (
        x + image * HEIGHT * WIDTH * CHANNELS + ((top * WIDTH + left) * CHANNELS + channel)
    )
    if affine is not None:
        gain, shift = _load_affine(affine, image, channel, CHANNELS)
    window: tl.tuple = ()
    for i in tl.static_range(WINDOW):
        for j in tl.static_range(WINDOW):
            mask = (top + i >= 0) & (top + i < HEIGHT) & (left + j >= 0) & (left + j < WIDTH)
            value = tl.load(tile_origin + (i * WIDTH + j) * CHANNELS, mask, 0.0).to(tl.float32)
            if affine is not None:
                value = tl.where(mask, _apply_affine_silu(value, gain, shift), 0.0)
            window += (value,)
    points = _transform_2d(window, FIRST_FACTOR, SECOND_FACTOR, WINDOW)
    pointers = tiles + (image * tile_count + tile) * CHANNELS + channel
    for p in tl.static_range(len(points)):
        tl.store(pointers, points[p], tile < tile_count)
        pointers += tl.num_programs(1).to(tl.int64) * tile_count * CHANNELS


@triton.jit
def transform_output(
    tiles: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
    scale: tl.tensor,
    ADDEND_PIXELS: tl.constexpr,
    FIRST_FACTOR: tl.constexpr,
    SECOND_FACTOR: tl.constexpr,
    POINTS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Applies the inverse Winograd transform, and then the operations of `apply_epilogue`."""
    image, block, tile, channel = _get_block_indices(CHANNELS, BLOCK_ROWS, BLOCK_COLUMNS)
    tiles_per_row: tl.constexpr = (WIDTH + TILE_SIZE - 1) // TILE_SIZE
    tile_count: tl.constexpr = (HEIGHT + TILE_SIZE - 1) // TILE_SIZE * tiles_per_row
    top, left = tile // tiles_per_row * TILE_SIZE, tile % tiles_per_row * TILE_SIZE
    pointers = tiles + (image * tile_count + tile) * CHANNELS + channel
    points: tl.tuple = ()
    for _ in tl.static_range(POINTS * POINTS):
        points += (tl.load(pointers, tile < tile_count).to(tl.float32),)
        pointers += tl.num_programs(1).to(tl.int64) * tile_count * CHANNELS
    pixels = _transform_2d(points, FIRST_FACTOR, SECOND_FACTOR, POINTS)
    channel_bias = tl.load(bias + channel)
    # All loads come before the first store, so that their latencies overlap.
    results: tl.tuple = ()
    for k in tl.static_range(TILE_SIZE * TILE_SIZE):
        row, column = top + k // TILE_SIZE, left + k % TILE_SIZE
        mask = (row < HEIGHT) & (column < WIDTH)
        y = pixels[k] + channel_bias
        if addend is not None:
            pixel = row * WIDTH + column if ADDEND_PIXELS > 1 else row * 0
            y += tl.load(
                addend + image * ADDEND_PIXELS * CHANNELS + (pixel * CHANNELS + channel), mask
            )
        results += (tl.where(mask, y * scale, 0.0),)
    tile_origin = (
        out + image * HEIGHT * WIDTH * CHANNELS + ((top * WIDTH + left) * CHANNELS + channel)
    )
    sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    square_sums = sums
    for k in tl.static_range(TILE_SIZE * TILE_SIZE):
        mask = (top + k // TILE_SIZE < HEIGHT) & (left + k % TILE_SIZE < WIDTH)
        tl.store(
            tile_origin + (k // TILE_SIZE * WIDTH + k % TILE_SIZE) * CHANNELS, results[k], mask
        )
        sums += results[k]
        square_sums += results[k] * results[k]
    _store_statistics(
        statistics,
        image * tl.cdiv(tile_count, BLOCK_ROWS) + block,
        channel,
        sums,
        square_sums,
        CHANNELS,
    )


@triton.jit
def reduce_statistics(
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    affine: tl.tensor,
    eps: tl.tensor,
    BLOCK_COUNT: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Reduces the statistics of one group of GROUP_SIZE channels to their gains and shifts."""
    image, index_in_group = tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK_COLUMNS)[None, :]
    channel = tl.program_id(0) * GROUP_SIZE + index_in_group
    sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    square_sums = sums
    for start in range(0, BLOCK_COUNT, BLOCK_ROWS):
        block = start + tl.arange(0, BLOCK_ROWS)[:, None]
        pointers = statistics + (image * BLOCK_COUNT + block) * 2 * CHANNELS + channel
        mask = (block < BLOCK_COUNT) & (index_in_group < GROUP_SIZE)
        sums += tl.load(pointers, mask, 0.0)
        square_sums += tl.load(pointers + CHANNELS, mask, 0.0)
    mean = tl.sum(sums) / (PIXELS * GROUP_SIZE)
    variance = tl.maximum(tl.sum(square_sums) / (PIXELS * GROUP_SIZE) - mean * mean, 0.0)
    gain = tl.load(weight + channel, index_in_group < GROUP_SIZE) * tl.rsqrt(variance + eps)
    shift = tl.load(bias + channel, index_in_group < GROUP_SIZE) - gain * mean
    tl.store(affine + image * 2 * CHANNELS + channel, gain, index_in_group < GROUP_SIZE)
    tl.store(affine + (image * 2 + 1) * CHANNELS + channel, shift, index_in_group < GROUP_SIZE)
