import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from helpers import ROOT
from meanflow_serve.checkpoints.hub import DEMO_CHECKPOINT
from support.fashion_mnist import FASHION_MNIST_DIRECTORY, ClassifierEvaluator


def test_wheel_contains_every_module_and_data_file(tmp_path):
    ignore_artifacts = shutil.ignore_patterns(
        ".*", "__pycache__", "*.egg-info", "build", "runs", "model_*"
    )
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignore_artifacts)
    shutil.copytree(source / "src", tmp_path / "expected")
    build_command = [sys.executable, "-m", "build", "--outdir", tmp_path, source]
    subprocess.run(build_command, check=True, capture_output=True)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    files = filter(Path.is_file, (tmp_path / "expected").rglob("*"))
    files = (path for path in files if path.name != "pyproject.toml")  # the light client's
    expected = {str(path.relative_to(tmp_path / "expected")) for path in files}
    assert {name for name in names if ".dist-info/" not in name} == expected
    assert "meanflow_serve/server/stages/noise.py" in expected


def test_demo_meets_size_accuracy_and_frechet_distance_limits(demo_generator):
    assert DEMO_CHECKPOINT.stat().st_size <= 8e6
    if not FASHION_MNIST_DIRECTORY.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    class_ids = torch.arange(2000) % 10
    images = torch.from_numpy(demo_generator.images(class_ids, range(2000)))
    evaluator = ClassifierEvaluator(FASHION_MNIST_DIRECTORY, epochs=2)
    assert evaluator.compute_accuracy(images, class_ids) >= 0.9
    assert evaluator.compute_frechet_distance(images) < 10 * evaluator.compute_real_data_distance(
        2000
    )
