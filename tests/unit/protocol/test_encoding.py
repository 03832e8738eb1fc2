from io import BytesIO

import numpy as np
import pytest
import skimage.data
from PIL import Image

from meanflow_serve.protocol.encoding import encode_image


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("size", [(1, 1), (1, 7), (7, 1), (28, 28), (300, 517)])
def test_png_round_trip_is_lossless(size, channels):
    planes = np.random.default_rng(0).integers(256, size=(channels, *size), dtype=np.uint8)
    pixels = planes.transpose(1, 2, 0)  # an engine's pixels need not be contiguous
    encoded = encode_image(pixels, "png")
    Image.open(BytesIO(encoded)).verify()  # verifies each chunk's CRC
    assert np.array_equal(np.atleast_3d(Image.open(BytesIO(encoded))), pixels)


def test_png_size_is_close_to_pillow():
    photograph, buffer = skimage.data.chelsea(), BytesIO()
    Image.fromarray(photograph).save(buffer, "png")
    assert len(encode_image(photograph, "png")) < 1.15 * buffer.tell()
