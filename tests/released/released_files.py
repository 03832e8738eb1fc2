"""The files that release 0.2.0 (commit 3a0033e) wrote, and its results. See README.md."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np

FILES_0_2 = Path(__file__).parent / "files"
FILES_0_6 = FILES_0_2.with_name("files-0.6.0")  # written by commit 554c917
EXPECTED_ARRAYS = dict(np.load(FILES_0_2 / "expected" / "arrays.npz"))
CLASS_IDS, SEEDS = EXPECTED_ARRAYS["class_id"].tolist(), EXPECTED_ARRAYS["seed"].tolist()
CLASS_NAMES = ("red", "Sea Green", "bleu foncé")
# The repository's current export has the EMA weights on OpenVINO. The previous one has the raw
# weights on ONNX Runtime.
CURRENT_FINGERPRINT, PREVIOUS_FINGERPRINT = "8765bb015bc699fa", "7d8cb2e37059df2f"


def read_expected_json(name):
    return json.loads((FILES_0_2 / "expected" / name).read_text("utf-8"))


def copy_released_files(directory):
    """Returns a writable copy of the files, restored to the state that the release left."""
    copy = shutil.copytree(FILES_0_2, directory / "files")
    (copy / "repository" / "meanflow" / "1").mkdir()  # Git stores no empty directory.
    for compressed_path in copy.glob("statistics/*.gz"):
        compressed_path.with_suffix("").write_bytes(gzip.decompress(compressed_path.read_bytes()))
    return copy


def assert_same_images(images, expected):
    """Asserts that pixels differ by at most 1, since rounding varies between CPUs."""
    assert (images.dtype, images.shape) == (expected.dtype, expected.shape)
    assert np.abs(images.astype(int) - expected).max() <= 1


def assert_includes(value, expected, label="the value"):
    """Asserts that `value` contains `expected`, recursively. A later release may add keys."""
    if isinstance(expected, dict):
        for key, expected_value in expected.items():
            assert key in value, f"{label} lacks {key!r}"
            assert_includes(value[key], expected_value, f"{label}[{key!r}]")
    else:
        assert value == expected, label


def omit_keys(mapping, *keys):
    return {key: value for key, value in mapping.items() if key not in keys}
