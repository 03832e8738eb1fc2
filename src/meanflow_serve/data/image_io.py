"""Decodes an image file to 8-bit sRGB, with EXIF orientation applied and a white background."""

import io
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, JpegImagePlugin, PngImagePlugin

from meanflow_serve.errors import MeanFlowError, summarize_error

MAX_PIXELS, MAX_DIMENSION = 128_000_000, 65_535
SIZE_LIMIT_MESSAGE = (
    f"it exceeds the limit of {MAX_PIXELS // 10**6} megapixels "
    f"or {MAX_DIMENSION} pixels per dimension"
)
MAX_STRIP_PIXELS = 2**22  # larger images are converted in strips, to avoid full-size copies

# Excludes Pillow's formats for documents, icons and scientific data.
IMAGE_FORMATS = {
    *("AVIF", "BMP", "DDS", "DIB", "GIF", "JPEG", "JPEG2000", "MPO", "PCX", "PNG"),
    *("PPM", "PSD", "QOI", "SGI", "SUN", "TGA", "TIFF", "WEBP", "XBM", "XPM"),
}
IMAGE_SUFFIXES = {
    suffix for suffix, name in Image.registered_extensions().items() if name in IMAGE_FORMATS
}
TIFF_SUFFIXES = (".tif", ".tiff")

# Maps an EXIF orientation to the transpose that makes the image upright.
ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
CORRUPT_IMAGE_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    TypeError,
    LookupError,
    struct.error,
)

# Photo editors write megabytes of XMP, and by default Pillow rejects PNG text chunks over 1 MiB.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
# Pillow fails to open a valid JPEG whose EXIF resolution is corrupt. The resolution is unused.
JpegImagePlugin.JpegImageFile._read_dpi_from_exif = lambda self: None  # type: ignore[method-assign]
# MAX_PIXELS supersedes the first warning. The second reports corrupt tags, which are ignored.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")


def exceeds_size_limit(width: int, height: int) -> bool:
    return width * height > MAX_PIXELS or max(width, height) > MAX_DIMENSION


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Opens an image without decoding it. Errors in the block become MeanFlowError with `path`."""
    try:
        with Image.open(path) as image:
            if exceeds_size_limit(*image.size):
                raise Image.DecompressionBombError
            if image.mode == "F":
                raise ValueError(
                    "its values are floats, which have no defined pixel range. "
                    "Save it as 8-bit or 16-bit"
                )
            yield image
    except Image.DecompressionBombError as error:
        raise MeanFlowError(
            f"Cannot read the image {path}: {SIZE_LIMIT_MESSAGE}. Downscale it."
        ) from error
    except MemoryError as error:
        raise MeanFlowError(f"Out of memory while decoding {path}. Downscale it.") from error
    except (*CORRUPT_IMAGE_ERRORS, RuntimeError) as error:
        raise MeanFlowError(f"Cannot read the image {path}: {summarize_error(error)}") from error


@dataclass(frozen=True, slots=True)
class ImageHeader:
    """The metadata of an image file that is available without decoding it."""

    size: tuple[int, int]  # (width, height) after the EXIF orientation is applied
    is_grayscale: bool
    high_bit_depth_format: str | None  # such as "grayscale PNG"; None for 8 bits per channel

    @classmethod
    def read(cls, path: Path) -> "ImageHeader":
        with open_image(path) as image:
            # Pillow applies a TIFF's orientation itself, so its size is already upright.
            swaps_axes = (
                image.format != "TIFF" and _read_orientation(image) in AXIS_SWAPPING_ORIENTATIONS
            )
            size = (image.height, image.width) if swaps_axes else image.size
            is_grayscale = Image.getmodebase(image.mode) == "L"
            return cls(size, is_grayscale, _get_high_bit_depth_format(image))


def _get_high_bit_depth_format(image: Image.Image) -> str | None:
    if image.mode.startswith("I"):
        return f"grayscale {image.format}"
    # Pillow has no mode for 16-bit color, so only the decoder arguments reveal it.
    is_16_bit = image.tile and re.search(r";16[BLN]|', 65535", str(image.tile[0].args))  # type: ignore[attr-defined]
    return f"color {image.format}" if is_16_bit else None


def _read_orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation, or 1 if it is missing or corrupt, as image viewers assume."""
    with suppress(*CORRUPT_IMAGE_ERRORS):
        # Calls the base class, because the PNG override of `getexif` decodes the entire image.
        return int(Image.Image.getexif(image)[ExifTags.Base.Orientation])
    return 1


def decode_image(path: Path, bit_depth: int = 16, use_icc_profile: bool = True) -> Image.Image:
    """Decodes an image to mode L or RGB. High-bit-depth grayscale is scaled from `bit_depth`."""
    with open_image(path) as image:
        image.load()
        transpose = ORIENTATION_TRANSPOSES.get(_read_orientation(image))
        profile = image.info.get("icc_profile") if use_icc_profile else None
        output, strip_height = None, max(1, MAX_STRIP_PIXELS // image.width)
        for top in range(0, image.height, strip_height):
            strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
            if strip.mode.startswith("I"):  # Pillow's conversion would clip instead of scaling
                strip = Image.fromarray((np.asarray(strip) >> (bit_depth - 8)).astype(np.uint8))
            strip = _convert_to_srgb(strip, profile) if isinstance(profile, bytes) else strip
            strip = composite_on_white(strip)
            output = output or Image.new(strip.mode, image.size)
            output.paste(strip, (0, top))
        image.close()  # frees the source pixels before the transpose allocates another copy
        assert output
        return output if transpose is None else output.transpose(transpose)


def composite_on_white(image: Image.Image) -> Image.Image:
    """Returns `image` in mode L or RGB, alpha-composited over a white background."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _convert_to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Converts `image` from the ICC `profile` to sRGB, preserving its alpha channel."""
    mode = "L" if Image.getmodebase(image.mode) == "L" else image.mode
    mode = mode if mode in ("L", "CMYK", "LAB") else "RGB"
    if (transform := _build_srgb_transform(profile, mode)) is None:
        return image
    if not image.has_transparency_data:
        return transform.apply(image.convert(mode))
    image = image.convert("RGBA")
    srgb_image = transform.apply(image.convert(mode))
    srgb_image.putalpha(image.getchannel("A"))
    return srgb_image


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform to sRGB, or None if `profile` is sRGB, corrupt or not for `mode`."""
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None
    # Many sRGB profiles differ only by rounding. Detects them on a color grid to skip conversion.
    colors = np.stack(np.meshgrid(*[np.arange(0, 256, 17, np.uint8)] * 3), axis=-1)
    grid = Image.fromarray(colors.reshape(1, -1, 3)).convert(mode)
    difference = np.asarray(transform.apply(grid), int) - np.asarray(grid.convert("RGB"))
    return transform if np.abs(difference).max() > 1 else None
