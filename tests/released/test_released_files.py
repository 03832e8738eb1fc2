"""The data that release 0.2.0 stored still loads. test_released_serving.py has the server tests."""

import gzip
import io
import json
import re
import zipfile

import numpy as np
import pytest
from typer.testing import CliRunner

import meanflow_serve
from meanflow_serve.cli import app
from released_files import (
    CLASS_IDS,
    CLASS_NAMES,
    CURRENT_FINGERPRINT,
    EXPECTED_ARRAYS,
    FILES_0_2,
    FILES_0_6,
    PREVIOUS_FINGERPRINT,
    SEEDS,
    assert_includes,
    assert_same_images,
    copy_released_files,
    omit_keys,
    read_expected_json,
)

HOST_PATH_PATTERN = re.compile(
    rb"/(tmp|work|root|home|usr|opt|var|mnt|Users)/|site-packages|[A-Z]:\\+Users"
)


@pytest.fixture
def release_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(copy := copy_released_files(tmp_path))
    return copy


def run_command(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def find_host_paths(content):
    """Returns the absolute host paths in `content`, recursing into gzip and zip archives.

    Checkpoints and npz files are zip archives. Pickles and ONNX files store strings verbatim.
    """
    if content.startswith(b"\x1f\x8b"):
        return find_host_paths(gzip.decompress(content))
    # NumPy stores strings as UTF-32, so strip the padding bytes.
    matches = [match[0] for match in HOST_PATH_PATTERN.finditer(content.replace(b"\0\0\0", b""))]
    if zipfile.is_zipfile(io.BytesIO(content)):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for name in archive.namelist():
                matches += find_host_paths(archive.read(name))
    return matches


def test_stored_files_contain_no_host_paths():
    paths = [path for root in (FILES_0_2, FILES_0_6) for path in root.rglob("*") if path.is_file()]
    assert FILES_0_2 / "run" / "ckpt.pt" in paths
    assert {
        path: matches for path in paths if (matches := find_host_paths(path.read_bytes()))
    } == {}


def test_find_host_paths_searches_inside_archives():
    np.savez_compressed(archive := io.BytesIO(), record="from /home/someone/data")
    assert find_host_paths(gzip.compress(archive.getvalue())) == [b"/home/"]


@pytest.mark.parametrize(
    ("path", "overrides", "array_name"),
    [
        ("run", {}, "ema"),
        ("run/ckpt.pt", {}, "ema"),
        ("run/ema.pt", {}, "ema"),
        ("run/ckpt.pt", {"weights": "raw"}, "raw"),
        ("run/ckpt.pt", {"steps": 2}, "two_steps"),
    ],
)
def test_checkpoint_reproduces_released_images(path, overrides, array_name):
    generator = meanflow_serve.load(FILES_0_2 / path, **overrides)
    assert generator.class_names == CLASS_NAMES
    assert_same_images(generator.images(CLASS_IDS, SEEDS), EXPECTED_ARRAYS[array_name])


def test_demo_reproduces_released_images():
    assert_same_images(meanflow_serve.load().images(CLASS_IDS, SEEDS), EXPECTED_ARRAYS["demo"])


def test_rollback_swaps_current_and_previous_exports(release_directory):
    assert PREVIOUS_FINGERPRINT in run_command("rollback", "repository")
    assert CURRENT_FINGERPRINT in run_command("rollback", "repository")


def test_statistics_reproduce_released_distance_and_record(release_directory, monkeypatch):
    monkeypatch.chdir("statistics")
    record, distance = run_command("fid", "samples.npz", "data.npz").splitlines()
    expected = read_expected_json("distance.json")
    assert float(distance) == pytest.approx(expected["value"], abs=2e-6)
    assert json.loads(record)["value"] == pytest.approx(expected["value"], rel=1e-6)
    assert_includes(json.loads(record), omit_keys(expected, "value", "warnings", "version"))


@pytest.mark.parametrize("output_name", ["unfinished.npz", "unfinished"])
def test_fid_rejects_unfinished_sample_run(release_directory, output_name):
    with pytest.raises(meanflow_serve.MeanFlowError, match="is an unfinished sample run"):
        run_command("fid", f"samples/{output_name}", "statistics/data.npz")
