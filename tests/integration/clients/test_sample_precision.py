"""`meanflow sample MODEL` uses the citable defaults, and resumes with its original export."""

import json
import os
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from helpers import PIXEL_MODEL_CONFIG, get_error_message, read_files, run_meanflow, wait_until
from meanflow_serve import MeanFlowError, load
from meanflow_serve.clients.sample_files import read_record
from meanflow_serve.export import exporter
from meanflow_serve.export.cache import get_cached_export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.model.networks.dit import Architecture
from meanflow_serve.protocol.fidelity import compute_min_psnr
from released.released_files import copy_released_files
from support.harness import MEANFLOW_COMMAND, make_random_checkpoint


@pytest.fixture(scope="module")
def wide_checkpoint(tmp_path_factory):
    """A checkpoint whose layers are wide enough for int8."""
    path = tmp_path_factory.mktemp("wide") / "ckpt.pt"
    model_config = replace(PIXEL_MODEL_CONFIG, architecture=Architecture(64, 1, 2, 4, 3, 8))
    make_random_checkpoint(model_config).save(path)
    return path


def test_default_samples_have_at_least_50_db_psnr(demo_generator, tmp_path):
    result = run_meanflow("sample", "--device=cpu", "--count=500", "--out", tmp_path / "s.npz")
    assert result.returncode == 0, result.stderr
    model, rows = json.loads(result.stdout)["model"], np.arange(500)
    assert model["precision"] != "int8" and model["psnr"] >= 50
    expected = demo_generator.images(rows % 10, rows)
    assert compute_min_psnr(np.load(tmp_path / "s.npz")["arr_0"], expected) >= 50


@pytest.mark.vnni
def test_no_int8_excludes_int8_that_auto_selects(
    wide_checkpoint, monkeypatch, few_validation_samples, tmp_path
):
    monkeypatch.setenv("MEANFLOW_CACHE", str(tmp_path))
    monkeypatch.setattr(exporter, "MIN_QUANTIZATION_FLOPS", 0)
    monkeypatch.setattr(exporter, "MIN_PRECISION_SAVING", -1e9)

    def get_export_info(**overrides):
        options = ExportOptions(device="cpu", max_batch=1, **overrides)
        return get_cached_export(load(wide_checkpoint), options)[0].manifest.info

    assert get_export_info(min_psnr=20).precision == "int8"
    no_int8_info = get_export_info(min_psnr=20, precision="no-int8")
    assert no_int8_info.precision != "int8"
    # A lookup by fingerprint finds the export under different options, without a rebuild.
    monkeypatch.setattr("meanflow_serve.export.cache.build_best_precision", None)
    assert get_export_info(fingerprint=no_int8_info.fingerprint) == no_int8_info


def test_export_rejects_fingerprint_mismatch(generator, tmp_path):
    with pytest.raises(MeanFlowError, match="has the fingerprint 0123"):
        exporter.export(generator, tmp_path, ExportOptions(device="cpu", fingerprint="0123"))
    assert not list(tmp_path.iterdir())


@pytest.mark.vnni
def test_int8_run_resumes_in_int8_or_preserves_rows(wide_checkpoint, tmp_path):
    output_path, work_directory = tmp_path / "s.npz", tmp_path / "s.npz.partial"
    arguments = ["sample", wide_checkpoint, "--device=cpu", "--max-batch=4", "--count=20000"]
    arguments += ["--out", output_path]
    initial_command = [*MEANFLOW_COMMAND, *arguments, "--precision=int8", "--min-psnr=20"]
    with subprocess.Popen(list(map(str, initial_command))) as process:
        try:
            wait_until(
                lambda: (
                    (work_directory / "done").exists()
                    and int((work_directory / "done").read_text())
                ),
                600,
            )
        finally:
            process.terminate()
    original_record, original_files = read_record(work_directory), read_files(work_directory)
    assert original_record.model["precision"] == "int8"

    # With an empty cache, no export that meets this --min-psnr has the same layers in int8.
    environment = os.environ | {"MEANFLOW_CACHE": str(tmp_path / "cache")}
    assert "rows are kept" in get_error_message(
        run_meanflow(*arguments, "--min-psnr=99", env=environment)
    )
    assert read_files(work_directory) == original_files

    result = run_meanflow(*arguments)
    assert result.returncode == 0 and "Resuming at row" in result.stderr, result.stderr
    assert read_record(output_path).model == original_record.model


def test_released_run_resumes_without_options_and_only_with_same_model(tmp_path):
    """The run started on OpenVINO in fp32, where a new run might select bf16."""
    directory = copy_released_files(tmp_path)
    output_path, work_directory = (
        directory / "samples" / f"unfinished.npz{suffix}" for suffix in ("", ".partial")
    )
    arguments = ["sample", directory / "run", "--count=64", "--first-seed=5", "--out", output_path]
    original_record, original_files = read_record(work_directory), read_files(work_directory)
    for option in ("--weights=raw", "--engine=onnx"):
        assert "rows are kept" in get_error_message(run_meanflow(*arguments, option))
        assert read_files(work_directory) == original_files

    result = run_meanflow(*arguments)
    assert result.returncode == 0 and "Resuming at row 20" in result.stderr, result.stderr
    assert read_record(output_path).describe_difference(original_record) is None
    with (
        np.load(output_path) as resumed_arrays,
        np.load(output_path.with_name("finished.npz")) as expected_arrays,
    ):
        assert compute_min_psnr(resumed_arrays["arr_0"], expected_arrays["arr_0"]) >= 50


def test_export_preserves_user_files_in_repository(generator, few_validation_samples, tmp_path):
    options = ExportOptions(engine="onnx", device="cpu", max_batch=1)
    for name in ("README.md", "meanflow.json", "meanflow.old.engine/notes", "meanflow/notes"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("user data")
    user_files = read_files(tmp_path)
    with pytest.raises(MeanFlowError, match="is not a MeanFlow export"):
        exporter.export(generator, tmp_path, options)
    for _ in range(3):  # the third export deletes the first
        exporter.export(generator, tmp_path, replace(options, name="other"))
    assert read_files(tmp_path).items() >= user_files.items()
