"""End-to-end evaluation of a training run, with a real extractor and server."""

import csv
import re
import shlex

import numpy as np
import pytest
from PIL import Image

from doc_examples import extract_code_blocks
from helpers import ROOT, run_meanflow
from support.fashion_mnist import FASHION_MNIST_DIRECTORY, load_split


@pytest.fixture
def run_command(tmp_path):
    if not FASHION_MNIST_DIRECTORY.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    images, labels = (x[:24].numpy() for x in load_split(FASHION_MNIST_DIRECTORY, "t10k"))
    for i, (pixels, label) in enumerate(zip(images, labels % 2, strict=True)):
        (directory := tmp_path / "photos" / ("cat", "dog")[label]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(pixels).save(directory / f"{i}.png")

    def run(*arguments):
        result = run_meanflow(*arguments, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return result

    return run


def read_table(directory):
    with (directory / "results.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_documented_evaluation_commands_succeed(run_command, tmp_path):
    """Runs the commands in docs/fid.md with reduced step and image counts."""
    (script,) = (
        x for x in extract_code_blocks(ROOT / "docs" / "fid.md", "sh") if "meanflow train" in x
    )
    script = re.sub(r"--(steps|snapshot-every) ([0-9]+)000\b", r"--\1 \2", script)
    for line in re.sub("--count [0-9]+", "--count 8", script).splitlines():
        run_command(*shlex.split(line, comments=True)[1:])
    rows = read_table(tmp_path / "results")
    assert [(row["training_step"], row["steps"]) for row in rows] == [
        (step, steps) for step in ("2", "4") for steps in ("1", "2")
    ]
    assert all(float(row["distance"]) > 0 and row["recall"] for row in rows)
    for name in ("figure.png", "results/plot.png"):
        assert np.std(Image.open(tmp_path / name)) > 0


def test_sweep_matches_sample_and_fid(run_command, tmp_path):
    plan_options, feature_options = ["--count", 24, "--first-seed", 5], ["--features", "dinov2"]
    run_command("sample", "--engine", "onnx", "--out", "demo.npz", *plan_options)
    expected = float(
        run_command("fid", "demo.npz", "photos", *feature_options).stdout.splitlines()[-1]
    )
    sweep_arguments = [
        "evaluate",
        "--reference",
        "photos",
        "--out",
        "out",
        *plan_options,
        *feature_options,
    ]
    for options, engine in (([], "eager fp32"), (["--engine", "onnx"], "onnx fp32")):
        log = run_command(*sweep_arguments, *options).stderr
        (row,) = read_table(tmp_path / "out")
        assert row["engine"] == engine and float(row["distance"]) == pytest.approx(expected, 5e-3)
    assert "Using the cached export" in log and "photos: 100%" not in log
    assert "predicting x" in run_command("cache").stdout
