"""PSNR of an engine's images against the float32 reference, and the parity check's batches."""

import math
from collections.abc import Collection, Iterator
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

DEFAULT_MIN_PSNR = 40.0
CITABLE_MIN_PSNR = 50.0  # the default --min-psnr of `meanflow sample`, for publishable metrics
# Identical images have infinite PSNR, which JSON cannot represent.
MAX_PSNR = 100.0


def compute_rms_errors(
    images: NDArray[np.uint8], reference: NDArray[np.uint8]
) -> NDArray[np.float64]:
    """Returns each image's root-mean-square error, on the 0 to 255 scale."""
    # One image at a time, since a whole batch in float32 takes eight times its memory.
    pairs = zip(images, reference, strict=True)
    return np.sqrt([np.square(a.astype(np.float32) - b).mean(dtype=np.float64) for a, b in pairs])


def rms_error_to_psnr(rms_error: float) -> float:
    return min(MAX_PSNR, 20 * math.log10(255 / rms_error)) if rms_error else MAX_PSNR


def compute_min_psnr(images: NDArray[np.uint8], reference: NDArray[np.uint8]) -> float:
    return rms_error_to_psnr(compute_rms_errors(images, reference).max())


def iter_validation_batches(
    sample_count: int, batch_sizes: Collection[int], max_batch: int
) -> Iterator[NDArray[np.intp]]:
    """Yields the parity check's batches as indices into `sample_count` samples, largest first.

    It covers each compiled size in `batch_sizes`, `max_batch`, and size 3, which combines two
    compiled programs. The sizes repeat until every sample has been yielded.
    """
    sizes_to_test = {min(size, max_batch) for size in (1, 2, 3, *batch_sizes, max_batch)}
    offset = 0
    for size in cycle(sorted(sizes_to_test, reverse=True)):
        # Shift by one on each wraparound, to detect an engine that mixes up rows which are
        # `sample_count` apart.
        rows = np.arange(size)
        yield (offset + rows + rows // sample_count) % sample_count
        offset += size
        if size == 1 and offset >= sample_count:
            return
