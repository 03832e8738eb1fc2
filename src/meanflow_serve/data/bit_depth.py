"""Detects the effective bit depth of a set of high-bit-depth images.

Cameras and scanners store 10, 12 or 14 bits in 16-bit files, which would decode as nearly black.
One bit depth is chosen for the entire set, to preserve the relative brightness of its images.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from meanflow_serve.data.image_io import open_image
from meanflow_serve.errors import MeanFlowError

log = logging.getLogger(__name__)

BIT_DEPTHS = (8, 10, 12, 14, 16)
HOT_PIXEL_FRACTION = 0.001  # the fraction of an image's values that may be sensor defects
BLACK_LEVEL = 16  # an image whose peak is below this 8-bit level counts as black
MAX_BLACK_FRACTION = 0.9  # a set is rejected if at least this fraction of its images is black
MIN_CLIPPED_COUNT = 3  # images that must saturate at a lower bit depth to rule out coincidence


def detect_bit_depth(files: Sequence[Path], image_format: str) -> int:
    """Returns the smallest bit depth that represents every value in `files`.

    `image_format` is the `ImageHeader.high_bit_depth_format` that all of `files` share.
    """
    progress = tqdm(files, "Detecting bit depth", leave=False, disable=None)
    maxima, robust_maxima = np.array([_read_peak_values(path) for path in progress]).T
    bit_depth = next(bits for bits in BIT_DEPTHS if maxima.max() < 2**bits)
    if image_format.startswith("color") and bit_depth < 16:
        raise MeanFlowError(
            f"The 16-bit {image_format} images, such as {files[0]}, use at most 14 bits, so they "
            "would decode too dark. Rescale them to the full range, or save them as 8-bit."
        )
    is_black = robust_maxima < BLACK_LEVEL << (bit_depth - 8)
    if bit_depth > 8 and is_black.mean() >= MAX_BLACK_FRACTION:
        raise MeanFlowError(
            f"{files[maxima.argmax()]} has {bit_depth}-bit values, and at that bit depth nearly "
            f"all images, such as {files[is_black.argmax()]}, are black. "
            "Save all images with the same bit depth."
        )
    _reject_mixed_bit_depths(files, maxima, bit_depth)
    if bit_depth > 8 and is_black.any():
        log.warning(
            "At a bit depth of %d, %d of the %d %s images are nearly black, such as %s. "
            "If their bit depth is lower than the others', save all with the same bit depth.",
            *(bit_depth, is_black.sum(), len(files), image_format, files[is_black.argmax()]),
        )
    if bit_depth < 16:
        log.info(
            "The maximum value in %d %s images is %d, so they are decoded as %d-bit.",
            *(len(files), image_format, maxima.max(), bit_depth),
        )
    return bit_depth


def _reject_mixed_bit_depths(
    files: Sequence[Path], maxima: NDArray[np.int64], bit_depth: int
) -> None:
    """Raises if some images have a lower bit depth than `bit_depth`, rather than being darker.

    Such images saturate at 2**lower_depth - 1, so that maximum is more frequent than all the
    maxima in [2**lower_depth, 2**(lower_depth + 1)) combined.
    """
    for lower_depth in BIT_DEPTHS[: BIT_DEPTHS.index(bit_depth)]:
        is_clipped, is_one_bit_higher = maxima == 2**lower_depth - 1, maxima >> lower_depth == 1
        if is_clipped.sum() >= max(MIN_CLIPPED_COUNT, is_one_bit_higher.sum() + 1):
            raise MeanFlowError(
                f"{is_clipped.sum()} images, such as {files[int(is_clipped.argmax())]}, have "
                f"{lower_depth} bits, but {files[int(maxima.argmax())]} has {bit_depth}, so they "
                "would decode too dark. Save all images with the same bit depth."
            )


def _read_peak_values(path: Path) -> tuple[int, int]:
    """Returns an image's maximum value, and an estimate of the maximum without hot pixels."""
    with open_image(path) as image:
        if image.mode.startswith("I"):
            values, shift = np.asarray(image), 0
        else:  # Pillow decodes only the high byte of 16-bit color
            values, shift = np.asarray(image)[..., :3], 8
        minimum, maximum = int(values.min()), int(values.max()) << shift
        if minimum < 0 or maximum >= 2**16:
            raise ValueError(
                f"its values range from {minimum} to {maximum}, outside [0, 65535]. "
                "Save it as unsigned 8-bit or 16-bit"
            )
        stride = 1 + min(image.size) // 1024
        quantile = np.quantile(values[::stride, ::stride], 1 - HOT_PIXEL_FRACTION)
        return maximum, int(quantile) << shift
