import gzip
import struct

import numpy as np
import pytest
from PIL import Image

from meanflow_serve import MeanFlowError
from meanflow_serve.data.dataset import load_dataset


def encode_idx(array):
    return struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


PIXELS = np.arange(3 * 8 * 8, dtype=np.uint8).reshape(3, 8, 8)
LABELS = np.array([2, 0, 1], np.uint8)


@pytest.mark.parametrize(
    "name",
    [
        "train-{}-idx{}-ubyte.gz",
        "train-{}-idx{}-ubyte",
        "train-{}.idx{}-ubyte",
        "TRAIN-{}-IDX{}-UBYTE.GZ",
    ],
)
def test_idx_loader_selects_the_training_split(tmp_path, name):
    compress = gzip.compress if name.lower().endswith("gz") else bytes
    (tmp_path / name.format("images", 3)).write_bytes(compress(encode_idx(PIXELS)))
    (tmp_path / name.format("labels", 1)).write_bytes(compress(encode_idx(LABELS)))
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(encode_idx(PIXELS[:1]))
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(encode_idx(LABELS[:1]))
    dataset = load_dataset(tmp_path)
    assert dataset.labels.tolist() == [2, 0, 1] and dataset.class_names == ("0", "1", "2")
    assert (dataset.read_resized(1, (8, 8), 1) == PIXELS[1]).all()


@pytest.mark.parametrize(
    ("pixels", "labels", "message"),
    [
        (encode_idx(PIXELS)[:-5], encode_idx(LABELS), "not a valid uint8 IDX file"),
        (encode_idx(PIXELS), encode_idx(LABELS[:2]), "one label per image"),
        (encode_idx(PIXELS), None, "labels-idx1-ubyte is missing"),
    ],
)
def test_invalid_idx_files_are_rejected(tmp_path, pixels, labels, message):
    (tmp_path / "train-images-idx3-ubyte").write_bytes(pixels)
    if labels:
        (tmp_path / "train-labels-idx1-ubyte").write_bytes(labels)
    with pytest.raises(MeanFlowError, match=message):
        load_dataset(tmp_path)


def test_classes_are_the_sorted_non_hidden_directories(tmp_path):
    for name in ["zebra/a.PNG", "café au lait/deep/b.jpg", ".cache/c.png", "__MACOSX/d.png"]:
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("RGB", (20, 12), "red").save(tmp_path / name)
    for name in [".DS_Store", "zebra/._a.PNG", "zebra/Thumbs.db", "notes.txt"]:
        (tmp_path / name).write_bytes(b"metadata")
    dataset = load_dataset(tmp_path)
    assert dataset.class_names == ("café au lait", "zebra")
    assert (dataset.labels.tolist(), dataset.image_size, dataset.is_grayscale) == (
        [0, 1],
        12,
        False,
    )


@pytest.mark.parametrize(
    ("image", "name", "expected_color"),
    [
        (Image.new("RGB", (8, 8), "red").quantize(), "palette.gif", [255, 0, 0]),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "transparent.png", [255, 255, 255]),
        (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "cyan.tiff", [0, 255, 255]),
        (Image.new("I;16", (8, 8), 0x4000), "16-bit.png", [64, 64, 64]),
    ],
)
def test_image_modes_convert_to_rgb(tmp_path, image, name, expected_color):
    image.save(tmp_path / name)
    assert load_dataset(tmp_path).read_resized(0, (4, 4), 3)[:, 0, 0].tolist() == expected_color


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.fromarray(PIXELS[0]).save(tmp_path / "a.png", exif=exif)
    assert (load_dataset(tmp_path).read_resized(0, (8, 8), 1) == PIXELS[0, ::-1, ::-1]).all()


def test_directories_without_usable_images_are_rejected(tmp_path):
    with pytest.raises(MeanFlowError, match="contains no images"):
        load_dataset(tmp_path)
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat" / "corrupt.jpg").write_bytes(b"corrupt")
    with pytest.raises(MeanFlowError, match=r"Cannot read the image .*corrupt\.jpg"):
        load_dataset(tmp_path)
    Image.new("L", (8, 8)).save(tmp_path / "unlabeled.png")
    with pytest.raises(MeanFlowError, match=r"unlabeled\.png .* has no class"):
        load_dataset(tmp_path)


RGB_PIXELS = np.stack([PIXELS, PIXELS + 1, PIXELS + 2], axis=3)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "arrays",
    [
        {"arr_0": RGB_PIXELS, "arr_1": LABELS},
        {"Images": RGB_PIXELS.transpose(0, 3, 1, 2), "Labels": LABELS[:, None].astype(">f4")},
        {
            "x_test": RGB_PIXELS[:1],
            "y_test": LABELS[:1],
            "x_train": RGB_PIXELS,
            "y_train": np.eye(3)[LABELS],
        },
        {
            "data": np.pad(RGB_PIXELS, [(0, 0)] * 3 + [(0, 1)], constant_values=255),
            "kinds": list("cab"),
        },
    ],
)
def test_npz_loader_accepts_common_keys_and_layouts(tmp_path, save, arrays):
    save(tmp_path / "data.npz", **arrays)
    dataset = load_dataset((tmp_path / "data.npz").rename(tmp_path / "DATA.NPZ"))
    assert dataset.labels.tolist() == [2, 0, 1] and len(dataset.class_names) == 3
    assert (
        next(dataset.iter_batches([2, 0], 2, (8, 8), 3)) == RGB_PIXELS[[2, 0]].transpose(0, 3, 1, 2)
    ).all()


def test_npz_labels_may_be_missing_or_non_consecutive(tmp_path):
    np.savez(tmp_path / "a.npz", PIXELS)
    assert load_dataset(tmp_path / "a.npz").class_names == ("a",)
    np.savez(tmp_path / "a.npz", PIXELS, [10, 2, 10])
    dataset = load_dataset(tmp_path / "a.npz")
    assert (dataset.class_names, dataset.labels.tolist()) == (("2", "10"), [1, 0, 1])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": RGB_PIXELS / 255}, "float64, which has no defined pixel range"),
        ({"a": RGB_PIXELS, "b": RGB_PIXELS}, "Both a and b"),
        ({"x": RGB_PIXELS, "labels": LABELS[:2]}, "one label per image"),
        ({"x": RGB_PIXELS, "y": LABELS / 3}, "non-integer labels"),
        ({"x": RGB_PIXELS, "y": LABELS.astype(object)}, "Python objects"),
        ({"x": PIXELS.reshape(3, -1)}, "no array of images"),
    ],
)
def test_invalid_or_ambiguous_npz_is_rejected(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(MeanFlowError, match=message):
        load_dataset(tmp_path / "a.npz")


def test_skipped_files_are_logged_and_previews_are_excluded(tmp_path, caplog):
    for name in ("cat/a.png", "runs/first/previews/1.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("L", (8, 8)).save(tmp_path / name)
    for name in ("cat/IMG_1.HEIC", "runs/first/ckpt.pt"):
        (tmp_path / name).touch()
    assert load_dataset(tmp_path).class_names == ("cat",) and "IMG_1.HEIC" in caplog.text
