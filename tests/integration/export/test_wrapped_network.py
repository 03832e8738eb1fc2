"""Exports of a user-defined network to each engine, and standalone ONNX files."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

import meanflow_serve
from doc_examples import extract_code_blocks
from helpers import ROOT, load_exported_engine, run_meanflow
from meanflow_serve import MeanFlowError
from meanflow_serve.checkpoints.hub import DEMO_CHECKPOINT
from meanflow_serve.export import export, portable_onnx
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.repository import find_models
from user_networks import make_edge_case_network

CLASSES_AND_SEEDS = [0, 3, 2], [7, 8, 9]


@pytest.fixture(scope="module")
def wrapped_generator(small_vae):
    return meanflow_serve.wrap(
        make_edge_case_network(channels=4), (4, 8, 12), num_classes=4, vae=small_vae, steps=2
    )


@pytest.mark.parametrize(
    ("engine", "precision"),
    [
        ("onnx", "fp32"),
        ("openvino", "fp32"),
        pytest.param("openvino", "int8", marks=pytest.mark.vnni),
        pytest.param("llvm", "int8", marks=pytest.mark.avx2),
    ],
)
def test_engine_matches_user_defined_network(
    wrapped_generator, engine, precision, tmp_path, few_validation_samples
):
    options = {"engine": engine, "precision": precision, "max_batch": 4, "min_psnr": 30}
    info = export(wrapped_generator, str(tmp_path), device="cpu", **options)
    assert (info.engine, info.precision, info.image_shape) == (engine, precision, (16, 24, 3))
    pixels = load_exported_engine(find_models(tmp_path)[0])(*CLASSES_AND_SEEDS)[0]
    assert compute_min_psnr(pixels, wrapped_generator.images(*CLASSES_AND_SEEDS)) > (
        60 if precision == "fp32" else 30
    )
    file_bytes = b"".join(path.read_bytes() for path in tmp_path.rglob("model.*"))
    assert b"user_networks" not in file_bytes


def test_user_defined_network_builds_tensorrt_plan(
    wrapped_generator, tmp_path, few_validation_samples
):
    pytest.importorskip("tensorrt_rtx")
    assert export(wrapped_generator, tmp_path, engine="tensorrt", max_batch=4).precision == "fp16"


def test_documented_onnx_example_matches_generator(demo_generator, tmp_path):
    result = run_meanflow("export", DEMO_CHECKPOINT, "--onnx", "model.onnx", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    (example,) = (
        x for x in extract_code_blocks(ROOT / "docs" / "models.md", "python") if "onnxruntime" in x
    )
    assert len(example.splitlines()) <= 10
    preamble = "import os; os.environ['ORT_DISABLE_TELEMETRY'] = '1'"
    script = f"{preamble}\n{example}\nnp.save('image', image)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (
        compute_min_psnr(np.load(tmp_path / "image.npy")[None], demo_generator.images([3], [42]))
        > 60
    )


def test_onnx_file_has_standard_operators_and_metadata(
    wrapped_generator, tmp_path, few_validation_samples
):
    export(wrapped_generator, onnx=(path := tmp_path / "new" / "model.onnx"))
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    assert {node.domain for node in model.graph.node} == {""} and not model.functions
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    repository_info = export(
        wrapped_generator, tmp_path, engine="onnx", precision="fp32", max_batch=1
    )
    assert metadata["fingerprint"] == repository_info.fingerprint
    assert json.loads(metadata["class_names"]) == list("0123")
    noise = eval(metadata["noise"], {"torch": torch, "seed": 5})
    assert np.array_equal(
        wrapped_generator.decode(wrapped_generator.sample(noise[None], [1])),
        wrapped_generator.images([1], [5]),
    )


def test_large_weights_use_external_data_file(
    generator, tmp_path, few_validation_samples, monkeypatch
):
    monkeypatch.setattr(portable_onnx, "MAX_SINGLE_FILE_BYTES", 0)
    for _ in range(2):  # the second export replaces the first
        info = export(generator, onnx=tmp_path / "a.onnx")
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"a.onnx", f"a.onnx.{info.fingerprint}.data"}
    onnx.checker.check_model(tmp_path / "a.onnx")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.onnx", {"fingerprint": "0"}, "fingerprint 0"),
        ("a.onnx", {"precision": "int8"}, "Omit --engine"),
        ("a.onnx", {}, "was not written by `meanflow export`"),
        ("ckpt.pt", {}, "ends in .onnx"),
    ],
)
def test_rejected_onnx_export_keeps_existing_file(generator, tmp_path, name, options, message):
    (path := tmp_path / name).write_text("old")
    with pytest.raises(MeanFlowError, match=message):
        export(generator, onnx=path, **options)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
