"""Output of `meanflow generate`: an image grid or a directory of float32 generator samples."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ExifTags import Base
from tqdm import tqdm

from meanflow_serve.clients.sample_files import NON_DIRECTORY_SUFFIXES
from meanflow_serve.data.image_io import TIFF_SUFFIXES
from meanflow_serve.errors import MeanFlowError, translate_disk_full_errors
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.image_grid import make_grid
from meanflow_serve.protocol.encoding import encode_image
from meanflow_serve.system.files import GENERATE_SOFTWARE_TAG, atomic_write, write_file

MAX_GRID_PIXELS = 2**26  # image viewers reject much larger files
FULL_DISK_ADVICE = "Free disk space, or choose another --out."


def is_grid_path(output_path: Path) -> bool:
    """Returns whether `output_path` is a grid file rather than a directory. Raises if neither."""
    if output_path.is_dir():
        return False
    suffix = output_path.suffix.lower()
    if suffix in (".png", *TIFF_SUFFIXES):
        _check_replaceable(output_path)
        return True
    file_suffixes = {*NON_DIRECTORY_SUFFIXES, ".npz", ".svg", *Image.registered_extensions()}
    if output_path.exists() or suffix in file_suffixes:
        raise MeanFlowError(
            f"--out must be a .png or .tiff file or a directory, not {output_path.name}."
        )
    return False


def _check_replaceable(path: Path) -> None:
    """Raises if `path` exists and lacks the Software tag that `meanflow generate` writes."""
    with suppress(OSError, Image.DecompressionBombError), Image.open(path) as image:
        software_tags = image.info.get("Software"), image.getexif().get(Base.Software)
        if GENERATE_SOFTWARE_TAG in software_tags:
            return
    if path.exists():
        raise MeanFlowError(f"{path} was not written by `meanflow generate`. Choose another --out.")


def write_images(
    generator: Generator,
    model: str,
    classes: Sequence[int],
    seeds: Sequence[int],
    output_path: Path,
) -> None:
    """Writes a grid with one row per class and one column per seed, or one file per pair."""

    def build_metadata(classes: Sequence[int], seeds: Sequence[int]) -> dict[str, str]:
        spec = generator.spec
        return {
            "Software": GENERATE_SOFTWARE_TAG,
            "model": model,
            "description": spec.description,
            "steps": str(spec.steps),
            **({"guidance": f"{spec.guidance.scale:g}"} if spec.guidance else {}),
            "class": "; ".join(generator.class_names[i] for i in classes),
            "class_id": ",".join(map(str, classes)),
            "seed": ",".join(map(str, seeds)),
        }

    height, width, _ = generator.image_shape
    image_count, max_image_count = len(classes) * len(seeds), MAX_GRID_PIXELS // (height * width)
    with translate_disk_full_errors(output_path, FULL_DISK_ADVICE):
        if is_grid_path(output_path):
            if image_count > max_image_count:
                raise MeanFlowError(
                    f"A grid holds at most {max_image_count:,} images of this size, "
                    f"not {image_count:,}. Pass a directory as --out."
                )
            output_path.parent.mkdir(parents=True, exist_ok=True)
            images = np.stack([image for *_, image in _generate_images(generator, classes, seeds)])
            grid = make_grid(images, len(seeds))
            return _write_grid(output_path, grid, build_metadata(classes, seeds))
        output_path.mkdir(parents=True, exist_ok=True)
        for class_id, seed, image in _generate_images(generator, classes, seeds):
            _check_replaceable(path := output_path / f"class{class_id}_seed{seed}.png")
            write_file(path, encode_image(image, "png", build_metadata([class_id], [seed])))


def _write_grid(path: Path, pixels: NDArray[np.uint8], metadata: dict[str, str]) -> None:
    if path.suffix.lower() not in TIFF_SUFFIXES:
        return write_file(path, encode_image(pixels, "png", metadata))
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    with atomic_write(path) as file:
        image.save(file, "tiff", software=GENERATE_SOFTWARE_TAG)


def _generate_images(
    generator: Generator, classes: Sequence[int], seeds: Sequence[int]
) -> Iterator[tuple[int, int, NDArray[np.uint8]]]:
    """Yields (class ID, seed, image) for every combination, in row-major order."""
    pairs = ((class_id, seed) for class_id in classes for seed in seeds)
    with tqdm(total=len(classes) * len(seeds), unit="image", leave=False, delay=1) as progress_bar:
        while batch := list(islice(pairs, generator.chunk_size)):
            class_id, seed = zip(*batch, strict=True)
            yield from zip(class_id, seed, generator.images(class_id, seed), strict=True)
            progress_bar.update(len(batch))
