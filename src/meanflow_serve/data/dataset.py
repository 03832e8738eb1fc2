"""Loads labeled images from a directory of image files or IDX files, or from an npz file."""

import hashlib
import logging
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from meanflow_serve.data.bit_depth import detect_bit_depth
from meanflow_serve.data.directories import OTHER_FILES, DirectoryNode, SkippedEntry
from meanflow_serve.data.image_arrays import (
    LabeledArray,
    find_idx_image_files,
    load_idx_dataset,
    load_npz_dataset,
)
from meanflow_serve.data.image_io import MAX_PIXELS, ImageHeader, decode_image
from meanflow_serve.data.layout import DatasetLayout, detect_layout, detect_version_1_layout
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.system import host

log = logging.getLogger(__name__)

# The loader version identifies the mapping from files to classes and pixels. A checkpoint records
# it, so that a resumed run gets the same data. Version 3 is version 2 without meanflow's outputs.
LOADER_VERSION_1, LOADER_VERSION_2, LOADER_VERSION = 1, 2, 3
READ_AHEAD_IMAGES = 64  # approximate number of images decoded at once, even for smaller batches
MAX_READ_AHEAD_PIXELS = 2**25  # limits their total size after resizing
MAX_LOGGED_CLASSES = 12


@dataclass(frozen=True)
class DatasetSummary:
    """The dataset metadata from which the trainer derives the default model."""

    class_names: tuple[str, ...]
    image_size: int
    is_grayscale: bool


@dataclass(frozen=True)
class ImageDataset:
    """A labeled dataset whose images are decoded on demand."""

    labels: NDArray[np.int64]
    class_names: tuple[str, ...]
    image_size: int  # the median of min(width, height)
    is_grayscale: bool
    read_image: Callable[[int], Image.Image]
    uniform_size: tuple[int, int] | None  # (width, height), or None if the sizes differ
    files: Sequence[Path]  # one file per image, or the array files that contain all images
    loader_version: int
    thread_count: int = 1  # the maximum number of images decoded concurrently

    @property
    def summary(self) -> DatasetSummary:
        return DatasetSummary(self.class_names, self.image_size, self.is_grayscale)

    def read_resized(self, index: int, size: tuple[int, int], channels: int) -> NDArray[np.uint8]:
        """Returns image `index` as [C,H,W], center-cropped and resized to `size`."""
        return _crop_and_resize(self.read_image(index), size, channels)

    def iter_batches(
        self, indices: Iterable[int], batch_size: int, size: tuple[int, int], channels: int
    ) -> Iterator[NDArray[np.uint8]]:
        """Yields [N,C,H,W] batches of at most `batch_size` images, and fewer if `size` is large."""
        max_image_count = max(1, MAX_READ_AHEAD_PIXELS // math.prod(size))
        batch_size = min(batch_size, max_image_count)
        chunk_size = batch_size * max(1, min(READ_AHEAD_IMAGES, max_image_count) // batch_size)
        remaining_indices = iter(indices)
        with ThreadPoolExecutor(self.thread_count) as executor:
            map_function: Any = executor.map if self.thread_count > 1 else map
            while chunk := list(islice(remaining_indices, chunk_size)):
                pixels = np.stack(
                    list(map_function(lambda i: self.read_resized(i, size, channels), chunk))
                )
                yield from np.split(pixels, range(batch_size, len(pixels), batch_size))

    def hash_file_metadata(self) -> str:
        """Hashes the labels and each file's stat, to detect changes without reading the files."""
        version = min(self.loader_version, LOADER_VERSION_2)  # versions 2 and 3 decode identically
        digest = hashlib.sha256(bytes([version]) + self.labels.tobytes())
        for path in self.files:
            stat = path.stat()
            metadata = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            digest.update(ascii((path.absolute(), metadata)).encode())
        return digest.hexdigest()


def _crop_and_resize(image: Image.Image, size: tuple[int, int], channels: int) -> NDArray[np.uint8]:
    mode = "L" if channels == 1 else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    image = image if image.size == size else ImageOps.fit(image, size)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def resize_pixels(pixels: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    """Converts [H,W,C] `pixels` to RGB [3,H,W] at `size`, exactly as `read_resized` would."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return _crop_and_resize(image, size, 3)


def load_dataset(source: Path, loader_version: int = LOADER_VERSION) -> ImageDataset:
    """Indexes the images in `source`, and logs the classes and the skipped entries."""
    if source.is_file() and source.suffix.lower() == ".npz":
        array = load_npz_dataset(source, sort_numerically=loader_version != LOADER_VERSION_1)
        return _create_array_dataset(array, loader_version)
    if not source.is_dir():
        hint = " If it is an archive, extract it." * source.is_file()
        raise MeanFlowError(f"{source} is neither a directory of images nor an .npz file.{hint}")
    root = DirectoryNode(source, skip_outputs=loader_version > LOADER_VERSION_2)
    if not (root.listing.image_files or root.image_subdirectories or _has_idx_files(root)):
        root = DirectoryNode(source)  # if it has only meanflow outputs, they are the dataset
    if find_idx_image_files(files := _get_other_files(root.listing.skipped)):
        return _create_array_dataset(load_idx_dataset(files), loader_version)
    if loader_version == LOADER_VERSION_1 and (layout := detect_version_1_layout(source)).files:
        return _create_file_dataset(layout, [], loader_version)
    skipped = [entry for listing in root.walk() for entry in listing.skipped]
    if root.listing.image_files or root.image_subdirectories:
        layout = detect_layout(root)
        skipped = [(category, path) for category, path in skipped if path != layout.label_file]
        return _create_file_dataset(layout, layout.skipped + skipped, loader_version)
    if find_idx_image_files(files := _get_other_files(skipped)):
        return _create_array_dataset(load_idx_dataset(files), loader_version)
    details = f" Skipped {_format_skipped(skipped)}." if skipped else ""
    raise MeanFlowError(f"{source} contains no images, class directories or IDX files.{details}")


def _has_idx_files(root: DirectoryNode) -> bool:
    return any(find_idx_image_files(_get_other_files(listing.skipped)) for listing in root.walk())


def _get_other_files(skipped: list[SkippedEntry]) -> list[Path]:
    return [path for category, path in skipped if category == OTHER_FILES]


def _create_file_dataset(
    layout: DatasetLayout, skipped: list[SkippedEntry], loader_version: int
) -> ImageDataset:
    _log_dataset(layout.directory, len(layout.files), layout.class_names, skipped)
    files, headers = layout.files, list(map(ImageHeader.read, layout.files))
    files_by_format: dict[str | None, list[Path]] = defaultdict(list)
    for path, header in zip(files, headers, strict=True):
        files_by_format[header.high_bit_depth_format].append(path)
    # Version 1 has no bit depth detection and ignores ICC profiles.
    is_version_1 = loader_version == LOADER_VERSION_1
    bit_depths = {
        name: detect_bit_depth(paths, name) if name and not is_version_1 else 16
        for name, paths in files_by_format.items()
    }

    def read_image(index: int) -> Image.Image:
        return decode_image(
            files[index],
            bit_depths[headers[index].high_bit_depth_format],
            use_icc_profile=not is_version_1,
        )

    sizes = [header.size for header in headers]
    return ImageDataset(
        layout.labels,
        layout.class_names,
        image_size=statistics.median_low(map(min, sizes)),
        is_grayscale=all(header.is_grayscale for header in headers),
        read_image=read_image,
        uniform_size=sizes[0] if len(set(sizes)) == 1 else None,
        files=files,
        loader_version=loader_version,
        # Bounds memory use: all threads together decode at most MAX_PIXELS at a time.
        thread_count=min(16, host.get_cpu_count(), MAX_PIXELS // max(map(math.prod, sizes))),
    )


def _create_array_dataset(array: LabeledArray, loader_version: int) -> ImageDataset:
    images = array.images
    _log_dataset(array.files[0], images.image_count, array.class_names, array.skipped)
    return ImageDataset(
        array.labels,
        array.class_names,
        image_size=min(images.width, images.height),
        is_grayscale=images.channels == 1,
        read_image=images.read_image,
        uniform_size=(images.width, images.height),
        files=array.files,
        loader_version=loader_version,
    )


def _log_dataset(
    source: Path, image_count: int, class_names: tuple[str, ...], skipped: list[SkippedEntry]
) -> None:
    class_list = ", ".join(
        f"{i} = {name!r:.40}" for i, name in enumerate(class_names[:MAX_LOGGED_CLASSES])
    )
    class_list += " and more" * (len(class_names) > MAX_LOGGED_CLASSES)
    class_count = f"{len(class_names)} classes" if len(class_names) > 1 else "1 class"
    log.info("Found %d images in %s in %s: %s.", image_count, class_count, source, class_list)
    if skipped:
        log.warning("Skipped %s.", _format_skipped(skipped))


def _format_skipped(skipped: list[SkippedEntry]) -> str:
    """Formats the entry count and the first path of each category."""
    first_paths = dict(reversed(skipped))
    counts = Counter(category for category, _ in skipped)
    return "; ".join(
        f"{count} {category} ({first_paths[category]}{', ...' * (count > 1)})"
        for category, count in counts.items()
    )
