"""Dataset layout detection. Each test image has one gray level, which identifies it."""

import json
import logging
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from meanflow_serve import MeanFlowError
from meanflow_serve.data import labels
from meanflow_serve.data.dataset import LOADER_VERSION_1, load_dataset


def write_images(root, levels):
    for name, level in levels.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (level,) * 3).save(root / name)
    return root


def load_class_levels(source, *loader_version):
    """Returns (class name, gray levels of its images) for each class, in class order."""
    dataset = load_dataset(source, *loader_version)
    levels = np.array(
        [dataset.read_resized(i, (8, 8), 1)[0, 0, 0] for i in range(len(dataset.labels))]
    )
    return [
        (name, levels[dataset.labels == i].tolist()) for i, name in enumerate(dataset.class_names)
    ]


PET_CLASSES = [("cat", [1]), ("dog", [2])]


def make_pet_levels(directory):
    return {f"{directory}/cat/a.png": 1, f"{directory}/dog/a.png": 2}


@pytest.mark.parametrize(
    ("training_split", "other_splits"),
    [
        ("train", ["val/cat", "val/dog", "test/cat"]),
        ("train", []),
        ("Training", ["Testing/cat"]),
        ("training_set/training_set", ["test_set/test_set/cat", "single_prediction"]),
        ("seg_train/seg_train", ["seg_test/seg_test/cat", "seg_pred/seg_pred"]),
        ("TrainSet", ["ValSet/cat"]),
        ("train2017", ["val2017", "."]),
        ("archive/pets v2/train", ["archive/pets v2/valid/cat", "archive/pets v2/extra"]),
        ("pets", []),
        ("archive/pets/images", []),
    ],
)
def test_layout_descends_through_wrappers_to_the_training_split(
    tmp_path, caplog, training_split, other_splits
):
    caplog.set_level(logging.INFO, "meanflow_serve")
    write_images(
        tmp_path, make_pet_levels(training_split) | {f"{other}/x.png": 9 for other in other_splits}
    )
    assert load_class_levels(tmp_path) == PET_CLASSES
    assert f"Found 2 images in 2 classes in {tmp_path / training_split}: 0 = 'cat'" in caplog.text
    assert (f"{len(other_splits)} images outside the training split" in caplog.text) == bool(
        other_splits
    )


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ({"train/a.png": 1, "val/a.png": 2}, [("set", [1])]),
        ({"cats/a.png": 1}, [("cats", [1])]),
        ({"zip/cats/images/a.png": 1}, [("cats", [1])]),
        ({"cats/a.png": 1, "cats/more/a.png": 2}, [("cats", [1, 2])]),
        ({"cat/train/a.png": 1, "cat/test/a.png": 9, "dog/train/a.png": 2}, PET_CLASSES),
        ({"cat/2023/a.png": 1, "dog/2024/a.png": 2}, PET_CLASSES),
    ],
)
def test_single_class_and_nested_layouts(tmp_path, levels, expected):
    assert load_class_levels(write_images(tmp_path / "set", levels)) == expected


@pytest.mark.parametrize(
    "names",
    [
        ["bus", "train"],
        ["car", "test", "train"],
        ["freight_train", "steam_train"],
        ["bullet_train/images", "tench/images", "test_tube/images"],
        ["invalid", "valid"],
    ],
)
def test_class_may_be_named_like_a_split(tmp_path, names):
    write_images(tmp_path, {f"{name}/a.png": i for i, name in enumerate(names)})
    assert load_class_levels(tmp_path) == [
        (name.split("/")[0], [i]) for i, name in enumerate(names)
    ]


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        (
            make_pet_levels("val") | make_pet_levels("test"),
            "the splits test, val; expected exactly one",
        ),
        ({f"{n}/a.png": 1 for n in ("trainA", "trainB", "testA")}, "testA, trainA, trainB"),
        (
            make_pet_levels("train") | make_pet_levels("check"),
            "train could be a class or the training split",
        ),
        (make_pet_levels(".") | make_pet_levels("pets"), "pets duplicates the class directories"),
        (
            make_pet_levels("zip") | {"zip/cover.png": 1},
            r"cover\.png is outside the class directories",
        ),
    ],
)
def test_ambiguous_layout_is_rejected(tmp_path, levels, message):
    with pytest.raises(MeanFlowError, match=message):
        load_dataset(write_images(tmp_path, levels))


@pytest.mark.parametrize("name", ["{}", "{:03d}", "class_{}", "{}_thing"])
def test_numbered_classes_are_sorted_numerically(tmp_path, name):
    write_images(tmp_path, {f"{name.format(i)}/a.png": i for i in range(12)})
    expected = [(name.format(i), [i]) for i in range(12)]
    assert load_class_levels(tmp_path) == expected
    assert load_class_levels(tmp_path, LOADER_VERSION_1) == sorted(expected)


def test_mixed_class_names_are_sorted_lexically():
    assert labels.sort_class_names(["cat", "2", "10"]) == ["10", "2", "cat"]


@pytest.mark.parametrize("dtype", ["U", "S"])
def test_npz_string_labels_are_sorted_numerically(tmp_path, dtype):
    pixels = np.arange(12, dtype=np.uint8).repeat(64).reshape(12, 8, 8)
    np.savez(tmp_path / "a.npz", x=pixels, y=np.arange(12).astype(dtype), label_names=["a", "b"])
    expected = [(str(i), [i]) for i in range(12)]
    assert load_class_levels(tmp_path / "a.npz") == expected
    assert load_class_levels(tmp_path / "a.npz", LOADER_VERSION_1) == sorted(expected)


JSON_DATASET_LEVELS = {"00000/img0.png": 1, "00000/img1.png": 2, "00001/img2.png": 3}
LABEL_PAIRS = list(zip(JSON_DATASET_LEVELS, [1, 0, 1], strict=True))


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"labels": LABEL_PAIRS}),
        "\ufeff" + json.dumps({"labels": LABEL_PAIRS[::-1]}, indent=1).replace("\n", "\r\n"),
        json.dumps({"labels": dict(LABEL_PAIRS)}),
        json.dumps({"labels": [[name.replace("/", "\\"), label] for name, label in LABEL_PAIRS]}),
        json.dumps({"labels": [[f"./{name}", float(label)] for name, label in LABEL_PAIRS]}),
        json.dumps({"labels": [[name, str(label)] for name, label in LABEL_PAIRS]}),
        json.dumps({"labels": [[name, [1 - label, label]] for name, label in LABEL_PAIRS]}),
    ],
)
def test_dataset_json_defines_the_classes(tmp_path, caplog, text):
    (write_images(tmp_path / "zip", JSON_DATASET_LEVELS) / "dataset.json").write_text(text)
    assert load_class_levels(tmp_path) == [("0", [2]), ("1", [1, 3])]
    assert "Skipped" not in caplog.text


def test_dataset_json_with_null_labels_or_another_schema(tmp_path, caplog):
    (write_images(tmp_path / "faces", JSON_DATASET_LEVELS) / "dataset.json").write_text(
        '{"labels": null}'
    )
    assert load_class_levels(tmp_path / "faces") == [("faces", [1, 2, 3])]
    (write_images(tmp_path, make_pet_levels("pets")) / "pets/dataset.json").write_text(
        '{"labels": ["cat", "dog"]}'
    )
    assert load_class_levels(tmp_path / "pets") == PET_CLASSES and "1 other files" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"labels": LABEL_PAIRS[:2]}), r"has no label for .*img2\.png"),
        (json.dumps({"labels": []}), "has no label for"),
        (json.dumps({"labels": LABEL_PAIRS})[:-9], r"Cannot read .*dataset\.json"),
        (json.dumps({"labels": [1, 0, 1]}), r"not \[file, label\] pairs"),
        (
            json.dumps({"labels": [[name, [0.5, 2]] for name in JSON_DATASET_LEVELS]}),
            "one label per image",
        ),
        (
            json.dumps({"labels": [[name, None] for name in JSON_DATASET_LEVELS]}),
            "neither numbers nor strings",
        ),
        ("[" * 100_000, r"Cannot read .*dataset\.json"),
    ],
    ids=range(7),
)
def test_invalid_dataset_json_is_rejected(tmp_path, text, message):
    (write_images(tmp_path, JSON_DATASET_LEVELS) / "dataset.json").write_text(text)
    with pytest.raises(MeanFlowError, match=message):
        load_dataset(tmp_path)


def test_symlinks_are_followed_once_and_cycles_are_skipped(tmp_path, caplog):
    write_images(
        tmp_path, {"set/cat/a.png": 1, "far/cats/b.png": 3, "far/dogs/a.png": 2, "far/c.png": 4}
    )
    links = {"set/cat/more": "far/cats", "set/cat/same": "far/cats", "set/dog": "far/dogs"}
    links |= {"set/cat/up": "set", "far/dogs/back": "set", "set/cat/top": "."}
    links |= {"set/cat/z.png": "far/c.png", "set/bird": "unmounted", "set/cat/self": "set/cat/self"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert load_class_levels(tmp_path / "set") == [("cat", [1, 3, 4]), ("dog", [2])]
    assert "2 broken symlinks" in caplog.text and "3 cyclic symlinks" in caplog.text


def test_symlink_fan_out_does_not_cause_exponential_traversal(tmp_path):
    write_images(tmp_path, {"40/a.png": 1, "set/dog/a.png": 2})
    for level in range(40):
        (tmp_path / str(level)).mkdir()
        for name in "ab" if level > 10 else ():
            (tmp_path / str(level) / name).symlink_to(tmp_path / str(level + 1))
    (tmp_path / "set" / "cat").symlink_to(tmp_path / "11")
    assert load_class_levels(tmp_path / "set") == PET_CLASSES


@pytest.mark.parametrize(
    "suffix", [".jpe", ".jp2", ".tga", ".pnm", ".pcx", ".qoi", ".apng", ".DIB"]
)
def test_less_common_pillow_formats_are_loaded(tmp_path, suffix):
    assert (
        load_class_levels(write_images(tmp_path, {f"cat/a{suffix}": 1, "dog/a.png": 2}))
        == PET_CLASSES
    )


def test_os_metadata_is_excluded_and_skipped_entries_are_counted(tmp_path, caplog):
    metadata_files = ["__MACOSX/pets/a.png", "@eaDir/a.png", "pets/cat/@eaDir/a.png/THUMB.jpg"]
    metadata_files += [
        "pets/$RECYCLE.BIN/a.png",
        "pets/.ipynb_checkpoints/a.png",
        "pets/PaxHeader/a.png",
    ]
    write_images(tmp_path, make_pet_levels("pets") | dict.fromkeys(metadata_files, 9))
    for name in ("README", "pets/cat/b.heic", "pets/cat/a.png:Zone.Identifier", "pets/folder.ico"):
        (tmp_path / name).touch()
    (tmp_path / "pets" / "bird").mkdir()
    os.mkfifo(tmp_path / "pets" / "dog" / "pipe.png")
    assert load_class_levels(tmp_path) == PET_CLASSES
    for count in ("6 hidden or system", "4 other", "1 images to convert", "1 directories without"):
        assert count in caplog.text


def test_idx_files_are_found_in_wrapper_directories(tmp_path):
    idx_directory = tmp_path / "MNIST" / "raw"
    idx_directory.mkdir(parents=True)
    header = bytes([0, 0, 8, 3, 0, 0, 0, 1, 0, 0, 0, 8, 0, 0, 0, 8])
    (idx_directory / "train-images-idx3-ubyte").write_bytes(header + bytes([5] * 64))
    (idx_directory / "train-labels-idx1-ubyte").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 1, 0]))
    assert load_class_levels(tmp_path) == [("0", [5])]
    shutil.copytree(idx_directory, tmp_path / "FashionMNIST" / "raw")
    with pytest.raises(MeanFlowError, match="Keep one dataset"):
        load_dataset(tmp_path)
