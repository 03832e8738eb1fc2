"""Image decoding: ICC profiles, bit depth, EXIF orientation and malformed metadata."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from meanflow_serve import MeanFlowError
from meanflow_serve.data import image_io
from meanflow_serve.data.dataset import load_dataset

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def make_display_p3_profile():
    """Returns the sRGB profile with Display P3 primaries; both have the same transfer curve."""
    primaries = {b"rXYZ": (0.51512, 0.24120, -0.00105), b"gXYZ": (0.29198, 0.69225, 0.04189)}
    primaries[b"bXYZ"] = (0.15710, 0.06657, 0.78407)
    profile = bytearray(SRGB_PROFILE)
    for tag, xyz in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(v * 65536) for v in xyz))
    return bytes(profile)


def load_colors(directory):
    dataset = load_dataset(directory)
    return [
        dataset.read_resized(i, (4, 4), 3)[:, 0, 0].tolist() for i in range(len(dataset.labels))
    ]


def load_gray_levels(directory):
    return [color[0] for color in load_colors(directory)]


@pytest.mark.parametrize(
    ("mode", "name"),
    [("RGB", "a.png"), ("RGBA", "a.png"), ("P", "a.png"), ("RGB", "a.jpg"), ("RGB", "a.tif")],
)
def test_display_p3_is_converted_to_srgb(tmp_path, mode, name):
    image = Image.new("RGB", (8, 8), (90, 180, 80))
    image = image.quantize() if mode == "P" else image.convert(mode)
    image.save(
        tmp_path / name,
        icc_profile=make_display_p3_profile(),
        **{"quality": 100} if "jpg" in name else {},
    )
    assert load_colors(tmp_path)[0] == pytest.approx([41, 183, 63], abs=3 if "jpg" in name else 1)


def test_icc_conversion_preserves_alpha_and_ignores_unusable_profiles(tmp_path):
    Image.new("RGBA", (8, 8), (90, 180, 80, 0)).save(
        tmp_path / "a.png", icc_profile=make_display_p3_profile()
    )
    Image.new("RGB", (8, 8), (90, 180, 80)).save(tmp_path / "b.png", icc_profile=SRGB_PROFILE)
    Image.new("RGB", (8, 8), (90, 180, 80)).save(tmp_path / "c.png", icc_profile=b"corrupt")
    Image.new("L", (8, 8), 90).save(tmp_path / "d.png", icc_profile=make_display_p3_profile())
    assert load_colors(tmp_path) == [[255] * 3, [90, 180, 80], [90, 180, 80], [90] * 3]


def test_strip_conversion_matches_full_image_conversion(tmp_path, monkeypatch):
    values = np.random.default_rng(0).integers(256, size=(11, 7, 4), dtype=np.uint8)
    Image.fromarray(values).save(tmp_path / "a.png", icc_profile=make_display_p3_profile())
    expected = image_io.decode_image(tmp_path / "a.png")
    monkeypatch.setattr(image_io, "MAX_STRIP_PIXELS", 21)
    assert image_io.decode_image(tmp_path / "a.png").tobytes() == expected.tobytes()


def save_levels(directory, levels, dtype, suffix):
    for i, level in enumerate(levels):
        Image.fromarray(np.full((8, 8), level, dtype)).save(directory / f"{i:02d}{suffix}")


@pytest.mark.parametrize(
    ("levels", "dtype", "suffix"),
    [
        ([48, 2048, 4095], np.uint16, ".png"),
        ([12, 512, 1023], np.uint16, ".png"),
        ([192, 8192, 16383], ">u2", ".tif"),
        ([768, 32768, 65535], np.uint16, ".png"),
        ([48, 2048, 4095], np.uint16, ".pgm"),
        ([3, 128, 255], np.int32, ".tif"),
        ([3, 128, 255], np.uint16, ".png"),
    ],
)
def test_high_bit_depth_images_are_scaled_by_the_dataset_bit_depth(tmp_path, levels, dtype, suffix):
    save_levels(tmp_path, levels, dtype, suffix)
    assert load_gray_levels(tmp_path) == [3, 128, 255]


def test_dark_images_stay_dark_and_are_counted_in_a_warning(tmp_path, caplog):
    save_levels(tmp_path, [4095, 4352, 65535] * 3, np.uint16, ".png")
    assert load_gray_levels(tmp_path) == [15, 17, 255] * 3
    assert "3 of the 9" in caplog.text and "00.png" in caplog.text


def test_bit_depth_is_detected_per_file_format(tmp_path):
    save_levels(tmp_path, [4095], np.uint16, ".png")
    save_levels(tmp_path, [200], np.int32, ".tif")
    save_levels(tmp_path, [10], np.uint8, ".bmp")
    assert load_gray_levels(tmp_path) == [10, 255, 200]


@pytest.mark.parametrize(
    ("levels", "dtype", "message"),
    [
        ([-1000], np.int32, r"00\.tif: its values range from -1000"),
        ([2**20], np.int32, r"00\.tif: .* outside \[0, 65535\]"),
        ([0.5], np.float32, r"00\.tif: its values are floats"),
        ([4000] * 19 + [65535], np.uint16, r"19\.tif has 16-bit values.*00\.tif, are black"),
        ([3000, 4095, 60000] * 3, np.uint16, r"3 images.*01\.tif, have 12 bits.*02\.tif has 16"),
        ([4000, 255] * 3, np.uint16, r"01\.tif, have 8 bits.*00\.tif has 12"),
    ],
)
def test_undefined_or_mixed_value_ranges_are_rejected(tmp_path, levels, dtype, message):
    save_levels(tmp_path, levels, dtype, ".tif")
    with pytest.raises(MeanFlowError, match=message):
        load_dataset(tmp_path)


def encode_16_bit_color_png(level):
    """Encodes the PNG chunks directly, because Pillow cannot write 16-bit color."""
    file = io.BytesIO(b"\x89PNG\r\n\x1a\n")
    file.seek(8)
    PngImagePlugin.putchunk(file, b"IHDR", struct.pack(">2I5B", 4, 4, 16, 2, 0, 0, 0))
    PngImagePlugin.putchunk(file, b"IDAT", zlib.compress((b"\0" + level.to_bytes(2) * 12) * 4))
    PngImagePlugin.putchunk(file, b"IEND")
    return file.getvalue()


def test_16_bit_color_is_rejected_unless_it_uses_the_full_range(tmp_path):
    (tmp_path / "a.png").write_bytes(encode_16_bit_color_png(4095))
    with pytest.raises(MeanFlowError, match=r"a\.png, use at most 14 bits"):
        load_dataset(tmp_path)
    (tmp_path / "b.png").write_bytes(encode_16_bit_color_png(65535))
    assert load_gray_levels(tmp_path) == [15, 255]


def encode_exif(*entries):
    """Packs (tag, type, count, 4-byte value) entries, including ones that Pillow cannot write."""
    packed = b"".join(struct.pack(">2HI4s", *entry) for entry in entries)
    return b"Exif\0\0MM\0*" + struct.pack(">IH", 8, len(entries)) + packed + bytes(4)


ROTATE_90_TAG = (0x0112, 3, 1, b"\0\6\0\0")
BLACK_WHITE_PIXELS = np.repeat(np.uint8([[0] * 16 + [255] * 16]), 16, axis=0)  # black on the left


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
@pytest.mark.parametrize(
    "malformed_tag",
    [(0x011A, 2, 3, b"72\0\0"), (0x011A, 5, 1, b"\0\0\xff\xff"), (0x8769, 4, 1, b"\xff" * 4)],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_exif_orientation_is_applied_despite_malformed_tags(tmp_path, name, malformed_tag):
    Image.fromarray(BLACK_WHITE_PIXELS).save(
        tmp_path / name, exif=encode_exif(ROTATE_90_TAG, malformed_tag, (0x0128, 3, 1, b"\0\2"))
    )
    dataset = load_dataset(tmp_path)
    assert dataset.uniform_size == (16, 32)
    assert dataset.read_resized(0, dataset.uniform_size, 1)[0] == pytest.approx(
        BLACK_WHITE_PIXELS.T, abs=8
    )


def test_tiff_orientation_is_applied_once(tmp_path):
    Image.fromarray(BLACK_WHITE_PIXELS).save(
        tmp_path / "a.tif", tiffinfo={0x0112: 6}, compression="tiff_lzw"
    )
    dataset = load_dataset(tmp_path)
    assert (
        dataset.uniform_size == (16, 32)
        and (dataset.read_resized(0, dataset.uniform_size, 1)[0] == BLACK_WHITE_PIXELS.T).all()
    )


def make_png_text_options(key, value, **options):
    info = PngImagePlugin.PngInfo()
    info.add_itxt(key, value, **options)
    return {"pnginfo": info}


@pytest.mark.parametrize(
    "options",
    [
        {"exif": b"Exif\0\0not a TIFF header"},
        {"exif": b"Exif\0\0MM\0*"},
        {"exif": encode_exif((0x0112, 2, 4, b"top\0"))},
        make_png_text_options("Raw profile type exif", "\nexif\n9\nnot hex"),
        make_png_text_options("XML:com.adobe.xmp", "x" * 2**21, zip=True),
    ],
)
def test_valid_png_loads_despite_malformed_or_large_metadata(tmp_path, options):
    Image.fromarray(BLACK_WHITE_PIXELS).save(tmp_path / "a.png", **options)
    assert (load_dataset(tmp_path).read_resized(0, (32, 16), 1)[0] == BLACK_WHITE_PIXELS).all()
