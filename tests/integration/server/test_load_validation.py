"""The validation and throughput measurement that run before a model is published."""

import shutil
from dataclasses import replace

import httpx
import numpy as np
import pytest

import meanflow_serve
from helpers import PIXEL_MODEL_CONFIG, check_served_image
from meanflow_serve.export import exporter
from meanflow_serve.export.exporter import export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.model.networks.dit import Architecture
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.repository import SEEDED_SAMPLES_FILE, find_models
from support.harness import decode_image, make_random_checkpoint, run_server


@pytest.fixture
def two_sample_repository(repository, tmp_path):
    """A repository with two seeded samples, as release 0.2.0 stored for a large model."""
    repository_directory = shutil.copytree(repository, tmp_path / "repository")
    with np.load(
        path := find_models(repository_directory)[0].engine_directory / SEEDED_SAMPLES_FILE
    ) as samples:
        subset = {name: values[[0, -1]] for name, values in samples.items()}
    np.savez(path, **subset)
    return repository_directory


@pytest.mark.parametrize(("batch_size", "engine_count"), [(4, 1), (8, 1), (2, 3)])
def test_smoke_check_rejects_engine_incorrect_at_one_batch_size(
    two_sample_repository, engine_control, batch_size, engine_count
):
    (engine_control.directory / f"corrupt-batch-{batch_size}-instance-{engine_count - 1}").touch()
    with (
        pytest.raises(RuntimeError, match=f"fails the smoke check at batch size {batch_size}"),
        engine_control.run_server(two_sample_repository, engine_count=engine_count),
    ):
        pass


@pytest.fixture
def other_host_export(generator, tmp_path, few_validation_samples, monkeypatch):
    monkeypatch.setenv("MEANFLOW_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(exporter, "describe_host", lambda devices: "another host type")
    options = ExportOptions(engine="onnx", device="cpu", max_batch=4)
    return export(generator, tmp_path / "repository", options)


@pytest.mark.parametrize("bit_mask", [16, 2], ids=["under 40 dB", "within the margin"])
def test_full_parity_rejects_engine_incorrect_on_high_sensitivity_input(
    other_host_export, engine_control, bit_mask
):
    """An error of 2 levels is 42.1 dB, so only the margin can bring it under 41."""
    manifest = other_host_export.manifest
    manifest.model_copy(update={"min_psnr": 41}).write(other_host_export.engine_directory)
    engine_control.corrupt_sensitive_input(other_host_export, bit_mask)
    with (
        pytest.raises(RuntimeError, match=r"fails the parity check on this host: .*, below 41"),
        engine_control.run_server(other_host_export.ensemble_directory.parent),
    ):
        pass


def test_full_parity_runs_once_per_host_type(other_host_export, pixel_server):
    def runs_full_check(**environment):
        with run_server(
            other_host_export.ensemble_directory.parent, environment=environment
        ) as server:
            return "passes the parity check" in server.log_path.read_text()

    assert runs_full_check() and not runs_full_check()
    assert runs_full_check(ONEDNN_MAX_CPU_ISA="SSE41")
    assert "parity check" not in pixel_server.log_path.read_text()  # its export ran on this host


def test_queue_limits_use_throughput_measured_at_load(
    two_sample_repository, engine_control, generator
):
    [model] = find_models(two_sample_repository)
    manifest = model.manifest
    manifest.info.images_per_second = 10_000
    manifest.write(model.engine_directory)
    with (
        engine_control.throttle_engine(8),
        engine_control.run_server(two_sample_repository) as server,
    ):
        info = httpx.get(f"{server.url}/info").json()
        check_served_image(server, generator, 1, 1)
    assert info["images_per_second"] <= 8 and info["max_queue"] <= 40


def test_multiple_engines_with_large_noise_return_correct_images(
    engine_control, tmp_path, few_validation_samples
):
    """With one engine, a thread pool samples the noise. Two engines have three stages each."""
    model_config = replace(
        PIXEL_MODEL_CONFIG, architecture=Architecture(32, 1, 2, 16, channels=3, side=160)
    )
    make_random_checkpoint(model_config).save(tmp_path / "ckpt.pt")
    generator = meanflow_serve.load(tmp_path / "ckpt.pt")
    repository_directory = tmp_path / "repository"
    export(generator, repository_directory, ExportOptions(engine="onnx", device="cpu", max_batch=4))
    bodies = [{"class_id": seed % 7, "seed": seed} for seed in range(40)]
    expected = generator.images([seed % 7 for seed in range(40)], range(40))
    for engine_count, environment, worker_count in ((1, {}, 1), (2, {"SEPARATE_STAGES": "1"}, 6)):
        with engine_control.run_server(
            repository_directory, engine_count=engine_count, environment=environment
        ) as server:
            images = np.stack(
                [decode_image(content) for _, content, _ in server.post_concurrently(bodies, 12)]
            )
            assert len(server.find_triton_process("tritonserver").children()) == worker_count
        assert compute_min_psnr(images, expected) > 60
