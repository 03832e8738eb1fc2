"""Export, serving and sample records for a model with a tiny VAE."""

import httpx
import numpy as np
import pytest

import meanflow_serve
from helpers import check_served_image
from meanflow_serve.clients.sample_plan import SamplePlan, SampleRecord
from meanflow_serve.engines import open_engine
from meanflow_serve.export.exporter import export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.info import ModelInfo
from support.harness import run_server
from tiny_vaes import save_tiny_vae


@pytest.fixture
def tiny_vae(tmp_path, monkeypatch):
    """A random tiny VAE. It matches no full VAE, so the decoder comparison is disabled."""
    monkeypatch.setattr("meanflow_serve.checkpoints.tiny_vae.check_decoders_match", lambda *_: None)
    return save_tiny_vae(tmp_path / "vae", levels=2)


def test_tiny_vae_is_served_and_recorded(
    latent_checkpoint, tiny_vae, tmp_path, few_validation_samples
):
    generator = meanflow_serve.load(latent_checkpoint, vae=tiny_vae)
    export(generator, tmp_path / "repository", ExportOptions(device="cpu", max_batch=1))
    with run_server(tmp_path / "repository") as server:
        check_served_image(server, generator, "cat", 0)
        info = ModelInfo(**httpx.get(f"{server.url}/info").json())
    record = SampleRecord.from_plan(SamplePlan(1), info).model
    assert record["description"].endswith(" with AutoencoderTiny")
    assert record["latents"]["vae"] == tiny_vae
    assert record["latents"]["scale"] == pytest.approx(0.3 / 0.18215)


@pytest.mark.parametrize("engine", ["openvino", "onnx"])
def test_engine_flags_non_finite_latents(
    latent_checkpoint, tiny_vae, tmp_path, few_validation_samples, engine
):
    generator = meanflow_serve.load(latent_checkpoint, vae=tiny_vae)
    options = ExportOptions(engine=engine, precision="fp32", device="cpu", max_batch=1)
    model = export(generator, tmp_path / "repository", options)
    run_engine = open_engine(
        engine, model.engine_directory / "1", model.manifest.to_engine_setup("cpu")
    )
    noise = make_noise([0], generator.noise_shape).numpy()
    for value, is_finite in ((0, True), (np.nan, False)):
        assert run_engine(noise + np.float32(value), np.array([[0]]))[1].item() == is_finite
