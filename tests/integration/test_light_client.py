"""The light client distribution, installed outside the checkout with only its dependencies."""

import os
import subprocess
import sys

import numpy as np
import pytest

from helpers import ROOT, get_error_message, run_meanflow
from meanflow_serve.protocol.fidelity import compute_min_psnr


@pytest.fixture(scope="module")
def bin_directory(tmp_path_factory):
    """The bin/ of a new virtual environment. LIGHT_CLIENT_PYTHON selects another interpreter."""
    directory = tmp_path_factory.mktemp("light")
    python = os.environ.get("LIGHT_CLIENT_PYTHON", sys.executable)
    subprocess.run([python, "-m", "venv", directory], check=True)
    install_command = [
        directory / "bin" / "pip",
        "install",
        "--quiet",
        "--no-compile",
        ROOT / "clients",
    ]
    subprocess.run(install_command, check=True)
    return directory / "bin"


def test_install_has_numpy_2_and_no_inference_runtime(bin_directory):
    installed = run_meanflow("freeze", command=[bin_directory / "pip"]).stdout.lower()
    assert "numpy==2" in installed
    assert not [name for name in ("torch", "pytriton", "onnx", "openvino") if name in installed]


def test_client_and_sample_command_return_reference_images(
    bin_directory, pixel_server, generator, tmp_path
):
    script = (
        "import numpy; from meanflow_serve.clients import Client\n"
        f"numpy.save('images', Client('{pixel_server.grpc_address}').images(['cat', 1], [0, 1]))"
    )
    subprocess.run([bin_directory / "python", "-c", script], cwd=tmp_path, check=True)
    for output_path in ("a.npz", "directory"):
        arguments = [
            "sample",
            "--server",
            pixel_server.grpc_address,
            "--count",
            2,
            "--out",
            output_path,
        ]
        subprocess.run([bin_directory / "meanflow", *map(str, arguments)], cwd=tmp_path, check=True)
    for images in (np.load(tmp_path / "images.npy"), np.load(tmp_path / "a.npz")["arr_0"]):
        assert compute_min_psnr(images, generator.images([0, 1], [0, 1])) >= 40
    assert len(list((tmp_path / "directory").glob("*.png"))) == 2


@pytest.mark.parametrize(
    "command_line",
    [
        "serve",
        "check",
        "export a",
        "rollback",
        "fid a b",
        "train --data a --out b",
        "sample --out a",
    ],
)
def test_other_commands_require_full_install(bin_directory, tmp_path, command_line):
    result = run_meanflow(*command_line.split(), command=[bin_directory / "meanflow"], cwd=tmp_path)
    assert "needs the full install" in get_error_message(result) and not list(tmp_path.iterdir())


def test_load_requires_full_install(bin_directory, tmp_path):
    script = "import meanflow_serve; meanflow_serve.load()"
    result = run_meanflow("-c", script, command=[bin_directory / "python"], cwd=tmp_path)
    assert "MeanFlowError: This needs the full install" in result.stderr
