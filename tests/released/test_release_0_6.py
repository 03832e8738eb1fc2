"""The data that release 0.6.0 (commit 554c917) stored still loads, serves and resumes."""

import csv
import json
import shutil

import numpy as np
import pytest

import meanflow_serve
from deterministic_checkpoints import compute_fp32_fingerprint
from helpers import load_exported_engine, run_meanflow
from meanflow_serve.cli import app
from meanflow_serve.clients import Client
from meanflow_serve.engines.llvm import gemm_configs
from meanflow_serve.engines.llvm.cpu_target import CpuTarget
from meanflow_serve.evaluation import rendering
from meanflow_serve.evaluation.fid import FeaturePipeline
from meanflow_serve.export import export
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.repository import PREVIOUS_CONFIG_FILE, ExportedModel, find_models
from released_files import FILES_0_2, FILES_0_6, assert_same_images
from support.harness import run_server

EXPECTED_ARRAYS = dict(np.load(FILES_0_6 / "expected" / "arrays.npz"))
CLASS_IDS, SEEDS = EXPECTED_ARRAYS["class_id"].tolist(), EXPECTED_ARRAYS["seed"].tolist()
INT8_FINGERPRINT = "79efe111df1f04d5"


@pytest.fixture
def release_directory(tmp_path, monkeypatch):
    copy = shutil.copytree(FILES_0_6, tmp_path / "files")
    for repository in ("int8", "wrapped"):
        (copy / repository / "meanflow" / "1").mkdir()  # Git stores no empty directory.
    shutil.copy(FILES_0_2 / "data.npz", copy)
    monkeypatch.chdir(copy)
    return copy


def run_command(command):
    app(command.split(), standalone_mode=False)


def read_table(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.avx2
def test_int8_export_serves_with_int8_layers(release_directory):
    with run_server(release_directory / "int8") as server, Client(server.grpc_address) as client:
        info, images = client.info(), client.images(CLASS_IDS, SEEDS)
        assert "Export it again for the full parity check" in server.log_path.read_text()
    assert (info.fingerprint, info.precision) == (INT8_FINGERPRINT, "int8")
    # Without its int8 layers, this export is above 63 dB.
    assert 50 < compute_min_psnr(images, EXPECTED_ARRAYS["wide"]) < 60


@pytest.mark.avx2
def test_unfinished_int8_sample_run_resumes(release_directory):
    result = run_meanflow("sample", "int8", "--count=400", "--out=samples/unfinished.npz")
    assert result.returncode == 0 and "Resuming at row 20" in result.stderr, result.stderr
    assert json.loads(result.stdout)["model"]["fingerprint"] == INT8_FINGERPRINT
    with np.load("samples/unfinished.npz") as resumed, np.load("samples/finished.npz") as expected:
        assert compute_min_psnr(resumed["arr_0"], expected["arr_0"]) > 50
        assert resumed["arr_1"].tolist() == expected["arr_1"].tolist()


@pytest.mark.avx2
def test_reexport_reproduces_int8_fingerprint(release_directory, monkeypatch):
    """The choice of int8 layers depends on the CPU, so this patches in the release's CPU."""
    monkeypatch.setattr(
        gemm_configs, "get_cpu_target", lambda: CpuTarget("x86-64-v3", "", 8, False)
    )
    options = {"engine": "llvm", "precision": "int8", "fingerprint": INT8_FINGERPRINT}
    info = export(meanflow_serve.load("wide.pt"), "again", device="cpu", **options)
    assert info.fingerprint == INT8_FINGERPRINT
    stored, new = (
        find_models(release_directory / name)[0].engine_directory / "1"
        for name in ("int8", "again")
    )
    assert gemm_configs.read_gemm_configs(new) == gemm_configs.read_gemm_configs(stored)


def test_wrapped_network_keeps_images_and_fingerprint(release_directory):
    generator = meanflow_serve.load("my_model.py:generator")
    assert_same_images(generator.images(CLASS_IDS, SEEDS), EXPECTED_ARRAYS["wrapped"])
    assert compute_fp32_fingerprint(generator) == "970ba18aacb9a6e6"


@pytest.mark.avx2
def test_current_and_previous_wrapped_exports_run(release_directory):
    with run_server(release_directory / "wrapped") as server, Client(server.grpc_address) as client:
        assert client.info().fingerprint == "4666a62f457342ff"
        assert_same_images(client.images(CLASS_IDS, SEEDS), EXPECTED_ARRAYS["wrapped"])
    previous = ExportedModel.from_directory(
        release_directory / "wrapped" / "meanflow", PREVIOUS_CONFIG_FILE
    )
    assert_same_images(
        load_exported_engine(previous)(CLASS_IDS, SEEDS)[0], EXPECTED_ARRAYS["wrapped"]
    )


def test_training_resumes_and_preserves_snapshots(release_directory, small_extractor):
    snapshots = release_directory / "run" / "snapshots"
    original_snapshots = {path: path.read_bytes() for path in snapshots.glob("0*.pt")}
    run_command("train --data data.npz --out run --steps 80 --device cpu")
    index = json.loads((snapshots / "index.json").read_text())
    assert index["steps"] == [20, 40, 60, 80] and index["measure"] == "dinov2-small on 24 images"
    assert index["best_distance"] <= 4020.0963
    assert {path: path.read_bytes() for path in original_snapshots} == original_snapshots
    assert (
        compute_fp32_fingerprint(meanflow_serve.load(snapshots / "0000060.pt"))
        == "d6762c1b1bcb960b"
    )


def test_unfinished_sweep_resumes_at_next_image(release_directory, small_extractor, monkeypatch):
    batch_sizes, extract = [], FeaturePipeline.extract_features

    def count_images(pipeline, images, size):
        batch_sizes.append(len(images))
        return extract(pipeline, images, size)

    monkeypatch.setattr(FeaturePipeline, "extract_features", count_images)
    monkeypatch.setattr(rendering, "is_export_faster", lambda generator, count: False)
    options = "--reference reference.npz --count 64 --device cpu --max-batch 8"
    run_command(f"evaluate run {options} --out sweep")
    assert sum(batch_sizes) == (64 - 24) + 64
    table, expected = (
        read_table(release_directory / name / "results.csv") for name in ("sweep", "expected")
    )
    assert [row["fingerprint"] for row in table[:2]] == ["f8794b3052f2690f", "05d0639bcff2c175"]
    for row, expected_row in zip(table, expected, strict=True):
        assert row["grid"] == expected_row["grid"]
        assert float(row["distance"]) == pytest.approx(float(expected_row["distance"]), rel=1e-3)
