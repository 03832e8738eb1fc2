"""PNG, JPEG and WebP encoding."""

import io
import struct
from collections.abc import Mapping
from typing import Any, Literal, get_args

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray
from PIL import Image

ImageFormat = Literal["png", "jpeg", "webp"]

ENCODER_OPTIONS: dict[ImageFormat, dict[str, Any]] = {
    "jpeg": {"quality": 95, "subsampling": 0},
    "webp": {"quality": 95, "method": 2},
}
MEDIA_TYPES: dict[str, ImageFormat] = {f"image/{name}": name for name in get_args(ImageFormat)}
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # keyed by channel count
PNG_UP_FILTER = 2  # a row is stored as its difference from the row above

Image.init()  # load Pillow's plugins at import, and not during the first request


def encode_image(
    pixels: NDArray[np.uint8],
    format: ImageFormat,
    metadata: Mapping[str, str] = {},
    quality: int | None = None,
) -> bytes:
    """Encodes an [H,W,C] image. `metadata` applies to PNG, and `quality` to JPEG and WebP."""
    if format == "png":
        return _encode_png(pixels, metadata)
    buffer = io.BytesIO()
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.save(
        buffer,
        format,
        **ENCODER_OPTIONS[format] | ({} if quality is None else {"quality": quality}),
    )
    return buffer.getvalue()


def _encode_png(pixels: NDArray[np.uint8], metadata: Mapping[str, str]) -> bytes:
    """Encodes a PNG without Pillow, whose encoder is slower than generating the image on a GPU.

    A fixed Up filter and ISA-L's deflate give photographs the same size in a fifth of the time.
    """
    height, width, channels = pixels.shape
    rows = pixels.reshape(height, -1)
    filtered = np.empty((height, 1 + width * channels), np.uint8)
    filtered[:, 0], filtered[0, 1:] = PNG_UP_FILTER, rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    header = struct.pack(">IIBB3x", width, height, 8, PNG_COLOR_TYPES[channels])
    # The five NUL bytes terminate the key, and declare uncompressed text with no language tag.
    text_chunks = (
        f"iTXt{key}\0\0\0\0\0{value}".encode(errors="replace") for key, value in metadata.items()
    )
    chunks = b"IHDR" + header, *text_chunks, b"IDAT" + isal_zlib.compress(filtered.data, 2), b"IEND"
    return PNG_SIGNATURE + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", isal_zlib.crc32(chunk))
        for chunk in chunks
    )
