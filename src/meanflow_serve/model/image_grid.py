"""Image grids for previews."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from meanflow_serve.model.generator import Generator


def make_grid(images: NDArray[np.uint8], column_count: int) -> NDArray[np.uint8]:
    """Tiles images [N,H,W,C] into one image, with `column_count` images per row."""
    _, height, width, channels = images.shape
    rows = images.reshape(-1, column_count, height, width, channels).swapaxes(1, 2)
    return rows.reshape(-1, column_count * width, channels)


def get_preview_grid_size(generator: Generator) -> int:
    """Returns the row and column count of a preview. Large images are slow, so they get fewer."""
    return min(10, max(2, 512 // generator.image_shape[0]))


def make_preview_grid(
    generator: Generator,
    class_ids: Sequence[int] | None = None,
    generate_images: Callable[[Sequence[int], Sequence[int]], NDArray[np.uint8]] | None = None,
) -> NDArray[np.uint8]:
    """Generates a square grid with one class per column."""
    grid_size = get_preview_grid_size(generator)
    seeds, class_ids = range(grid_size * grid_size), class_ids or range(generator.num_classes)
    cell_class_ids = [class_ids[i % grid_size % len(class_ids)] for i in seeds]
    return make_grid((generate_images or generator.images)(cell_class_ids, seeds), grid_size)
