"""Selects the image array and the label array among IDX files or the members of an npz file."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from meanflow_serve.data.arrays import StoredArray, open_idx, open_npz
from meanflow_serve.data.directories import SkippedEntry
from meanflow_serve.data.image_io import SIZE_LIMIT_MESSAGE, composite_on_white, exceeds_size_limit
from meanflow_serve.data.labels import encode_labels
from meanflow_serve.errors import MeanFlowError

CHANNEL_COUNTS = (1, 3, 4)
MAX_IMAGES = 20_000_000  # ImageNet-21k has 14 million


class ImageArray:
    """An array of images with shape [N,H,W], [N,H,W,C] or [N,C,H,W]."""

    def __init__(self, pixels: StoredArray) -> None:
        prefix = f"{pixels.path} has an array of shape {list(pixels.shape)}"
        if len(pixels.shape) not in (3, 4) or 0 in pixels.shape:
            raise MeanFlowError(f"{prefix}; expected a non-empty 3-D or 4-D array of images.")
        self.pixels, self.image_count = pixels, pixels.shape[0]
        self._row_shape = (*pixels.shape[1:], 1)[:3]
        self._hwc_axes = (0, 1, 2) if self._row_shape[2] in CHANNEL_COUNTS else (1, 2, 0)
        self.height, self.width, self.channels = (self._row_shape[i] for i in self._hwc_axes)
        if self.channels not in CHANNEL_COUNTS:
            raise MeanFlowError(f"{prefix}; expected images with 1, 3 or 4 channels.")
        if self.image_count > MAX_IMAGES:
            raise MeanFlowError(
                f"{prefix}, which exceeds the limit of {MAX_IMAGES} images. Use a subset."
            )
        if exceeds_size_limit(self.width, self.height):
            raise MeanFlowError(
                f"{prefix}, and as an image {SIZE_LIMIT_MESSAGE}. Downscale the images."
            )

    def read_image(self, index: int) -> Image.Image:
        pixels = self.pixels.read_row(index).reshape(self._row_shape).transpose(self._hwc_axes)
        return composite_on_white(Image.fromarray(pixels[..., 0] if self.channels == 1 else pixels))

    def check_labels(self, labels: StoredArray, labels_name: str) -> None:
        if labels.shape[:1] != (self.image_count,):
            raise MeanFlowError(
                f"{self.pixels.path} has images of shape {list(self.pixels.shape)}, and "
                f"{labels_name} has shape {list(labels.shape)}. Expected one label per image."
            )


@dataclass(frozen=True)
class LabeledArray:
    images: ImageArray
    labels: NDArray[np.int64]
    class_names: tuple[str, ...]
    files: list[Path]  # the one or two files that contain the images and the labels
    skipped: list[SkippedEntry]


def find_idx_image_files(files: list[Path]) -> list[Path]:
    return [path for path in files if re.search("(?i)idx3.ubyte", path.name) and path.is_file()]


def load_idx_dataset(files: list[Path]) -> LabeledArray:
    """Loads the training split among `files`. NAME and NAME.gz count as the same file."""
    candidates = find_idx_image_files(files)
    training_files = [path for path in candidates if "train" in path.name.lower()] or candidates
    if len({str(path).lower().removesuffix(".gz") for path in training_files}) > 1:
        raise MeanFlowError(
            f"Both {training_files[0]} and {training_files[-1]} could be the training images. "
            "Keep one dataset in the directory."
        )
    image_file = training_files[0]
    prefix = re.split("images|idx3", image_file.name.lower())[0]
    label_pattern = re.compile(re.escape(prefix) + "(labels.)?idx1", re.IGNORECASE)
    label_files = [path for path in files if label_pattern.match(path.name) and path.is_file()]
    if not label_files:
        raise MeanFlowError(f"{image_file} has no labels: {prefix}labels-idx1-ubyte is missing.")
    label_file = min(label_files, key=lambda path: path.parent != image_file.parent)
    images, label_array = ImageArray(open_idx(image_file)), open_idx(label_file)
    images.check_labels(label_array, label_file.name)
    if len(label_array.shape) > 1:
        raise MeanFlowError(f"{label_file} is not a 1-D array. Expected one label per image.")
    labels = label_array.read_all().astype(np.int64)
    class_names = tuple(map(str, range(labels.max() + 1)))
    skipped = [("files of other splits", path) for path in candidates if path not in training_files]
    return LabeledArray(images, labels, class_names, [image_file, label_file], skipped)


def load_npz_dataset(path: Path, sort_numerically: bool) -> LabeledArray:
    """Loads the training split of an npz file.

    With `sort_numerically`, string labels such as "2" and "10" are ordered by their number.
    """
    arrays = open_npz(path)
    candidates = [key for key in arrays if len(arrays[key].shape) in (3, 4)]
    image_key = _select_key(path, "images", candidates)
    if image_key is None:
        raise MeanFlowError(f"{path} has no array of images with shape [N,H,W] or [N,H,W,C].")
    if arrays[image_key].dtype != np.uint8:
        raise MeanFlowError(
            f"{image_key} in {path} is {arrays[image_key].dtype}, which has no defined pixel "
            "range. Save the images as uint8 in [0, 255]."
        )
    images = ImageArray(arrays[image_key])
    skipped = [("arrays of other splits", Path(key)) for key in candidates if key != image_key]
    label_keys = [key for key in arrays if len(arrays[key].shape) in (1, 2)]
    name_matches = [key for key in label_keys if re.search("(?i)label|target|arr_1|^y|_y$", key)]
    length_matches = [key for key in label_keys if arrays[key].shape[0] == images.image_count]
    best_matches = [key for key in name_matches if key in length_matches or "train" in key.lower()]
    label_key = _select_key(path, "labels", best_matches or name_matches or length_matches)
    if label_key is None:
        return LabeledArray(
            images, np.zeros(images.image_count, np.int64), (path.stem,), [path], skipped
        )
    images.check_labels(arrays[label_key], label_key)
    labels, class_names = encode_labels(
        arrays[label_key].read_all(), f"{label_key} in {path}", sort_numerically
    )
    return LabeledArray(images, labels, class_names, [path], skipped)


def _select_key(path: Path, role: str, keys: list[str]) -> str | None:
    """Returns the only candidate in `keys`, preferring the training split. Raises if ambiguous."""
    keys = [key for key in keys if "train" in key.lower()] or keys
    if len(keys) > 1:
        raise MeanFlowError(
            f"Both {keys[0]} and {keys[1]} in {path} could be the {role}. Keep only one."
        )
    return keys[0] if keys else None
