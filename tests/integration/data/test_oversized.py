"""Oversized images, arrays and statistics are rejected under memory and CPU time limits."""

import gzip
import io
import json
import os
import re
import struct
import zipfile

import numpy as np
import pytest
from PIL import Image

from helpers import get_error_message
from resource_limits import run_meanflow_with_limits, run_python_with_limits

MB = 10**6


def write_npz(path, with_data=False, **shapes):
    """Writes (dtype, shape) arrays: zero-filled if `with_data`, otherwise only their headers."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for key, (dtype, shape) in shapes.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                header = {"descr": dtype, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
                remaining_bytes = with_data and int(np.prod(shape)) * np.dtype(dtype).itemsize
                while remaining_bytes:
                    remaining_bytes -= file.write(bytes(min(remaining_bytes, 2**24)))
    return path


def write_png(directory, size, name="big.png"):
    Image.new("1", size).save(directory / name)
    return directory


def write_oversized_idx(directory):
    header = struct.pack(">4I", 0x803, 2**32 - 1, 28, 28)
    (directory / "big-images-idx3-ubyte.gz").write_bytes(gzip.compress(header))
    (directory / "big-labels-idx1-ubyte").touch()
    return directory


def write_oversized_dataset_json(directory):
    write_png(directory, (8, 8), "a.png").joinpath("dataset.json").touch()
    os.truncate(directory / "dataset.json", 10**10)
    return directory


def write_oversized_npy_header(directory):
    with zipfile.ZipFile(directory / "big.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", b"\x93NUMPY\2\0" + struct.pack("<I", 2**32 - 1) + bytes(MB))
    return directory / "big.npz"


def write_distinct_labels(directory):
    np.savez(directory / "big.npz", np.zeros((200_000, 1, 1), np.uint8), np.arange(200_000))
    return directory / "big.npz"


def write_statistics_record(directory, **fields):
    text = json.dumps({"format_version": 1, **fields})
    np.savez(directory / "big.npz", mu=np.zeros(2), sigma=np.eye(2), meanflow_record=text)
    return directory / "big.npz"


def make_npz_writer(with_data=False, **shapes):
    return lambda directory: write_npz(directory / "big.npz", with_data, **shapes)


CASES = {
    "png": (lambda directory: write_png(directory, (13_000, 13_000)), "big.png: .*128 megapixels"),
    "larger png": (
        lambda directory: write_png(directory, (20_000, 20_000)),
        "big.png: .*128 megapixels",
    ),
    "thin png": (
        lambda directory: write_png(directory, (1, 10**6)),
        "big.png: .*65535 pixels per dimension",
    ),
    "header-only images": (
        make_npz_writer(x=("|u1", (10**10, 8, 8, 3))),
        "big.npz .* declares shape",
    ),
    "negative count": (make_npz_writer(x=("|u1", (-1, 8, 8, 3))), "big.npz .* declares shape"),
    "image count": (make_npz_writer(True, x=("|u1", (10**8, 1, 1))), "big.npz .*20000000 images"),
    "large image": (
        make_npz_writer(True, x=("|u1", (1, 13_000, 13_000))),
        "big.npz .*128 megapixels",
    ),
    "labels": (
        make_npz_writer(True, x=("|u1", (2, 4, 4)), y=("<U70000000", (2,))),
        "big.npz .*512 MiB",
    ),
    "classes": (
        write_distinct_labels,
        "big.npz has 200000 classes, which exceeds the limit of 100000",
    ),
    "header": (write_oversized_npy_header, "big.npz is not a valid npz"),
    "idx": (write_oversized_idx, "big-images.* 8 GiB"),
    "dataset.json": (write_oversized_dataset_json, "dataset.json exceeds the limit of 200 MB"),
    "header-only statistics": (
        make_npz_writer(mu=("<f8", (10**6,)), sigma=("<f8", (10**6, 10**6))),
        "big.npz .* declares shape",
    ),
    "feature count": (
        make_npz_writer(True, mu=("|u1", (10**4,)), sigma=("|u1", (10**4, 10**4))),
        "big.npz has 10000 features, over the limit of 4096",
    ),
    "recorded size": (
        lambda directory: write_statistics_record(directory, size=[10**5] * 2),
        "big.npz .*128 megapixels",
    ),
    "record": (
        lambda directory: write_statistics_record(directory, note="x" * 2 * MB),
        "big.npz .*4 MiB",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_fid_rejects_oversized_input(tmp_path, case):
    write_input, message = CASES[case]
    source = write_input(tmp_path)
    result = run_meanflow_with_limits(
        "fid", source, source, max_memory_bytes=400 * MB, max_cpu_seconds=10
    )
    assert re.search(message, get_error_message(result))


@pytest.mark.parametrize("case", ["png", "header-only images"])
def test_train_rejects_oversized_input(tmp_path, case):
    write_input, message = CASES[case]
    options = ["--data", write_input(tmp_path), "--out", tmp_path / "run"]
    result = run_meanflow_with_limits(
        "train", *options, max_memory_bytes=1500 * MB, max_cpu_seconds=30
    )
    assert re.search(message, get_error_message(result))


def test_images_at_size_limit_are_decoded_sequentially(tmp_path):
    """Each image takes 508 MB in Pillow, and its converted copy takes another 508 MB."""
    content = io.BytesIO()
    Image.new("RGBA", (11_300, 11_250), (9, 8, 7, 255)).save(content, "png", compress_level=1)
    for name in ("a.png", "b.png"):
        (tmp_path / name).write_bytes(content.getvalue())
    script = (
        "import sys, pathlib; from meanflow_serve.data.dataset import load_dataset\n"
        "dataset = load_dataset(pathlib.Path(sys.argv[1]))\n"
        "print(next(dataset.iter_batches(range(2), 64, (8, 8), 3))[:, :, 0, 0].tolist())"
    )
    result = run_python_with_limits(script, tmp_path, max_memory_bytes=1400 * MB)
    assert (result.stdout, result.stderr) == ("[[9, 8, 7], [9, 8, 7]]\n", "")
