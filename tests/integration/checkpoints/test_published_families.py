"""End-to-end tests of the published families: serving, VAE decoding and Hub downloads."""

import tempfile
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch

import meanflow_serve
from conformance_cases import (
    CONFORMANCE_DIRECTORY,
    FULL_DEPTH_CASES,
    IMF_MEAN,
    IMF_STD,
    read_manifest,
    read_shallow_manifest,
    write_checkpoint,
)
from helpers import load_exported_engine
from meanflow_serve import MeanFlowError
from meanflow_serve.checkpoints.hub import fetch_checkpoint
from meanflow_serve.export.cache import get_cached_export
from meanflow_serve.export.exporter import export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.model.decoder import load_vae
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.fidelity import compute_min_psnr
from support.harness import decode_image, run_server


@pytest.fixture
def manifest_checkpoint(case):
    """The case at its manifest's size. Deleted after each test, since it can take gigabytes."""
    with tempfile.TemporaryDirectory() as directory:
        yield write_checkpoint(read_manifest(case), Path(directory))


@pytest.fixture
def checkpoint(case, request, get_published_checkpoint, small_vae):
    """A path and its overrides: one block per stack and a small VAE, unless --full-size is set."""
    if request.config.getoption("full_size"):
        return request.getfixturevalue("manifest_checkpoint"), {}
    overrides = {} if case in ("pmf-b16", "cifar-unet") else {"vae": str(small_vae)}
    return get_published_checkpoint(case), overrides


@pytest.mark.parametrize("case", FULL_DEPTH_CASES)
def test_serve_with_default_options_matches_reference(case, checkpoint, few_validation_samples):
    path, overrides = checkpoint
    generator = meanflow_serve.load(path, **overrides)
    get_cached_export(generator, ExportOptions())  # the server finds this in the cache
    body, class_id = ({}, 0) if case == "cifar-unet" else ({"class_id": "Golden Retriever"}, 207)
    with run_server(path, *(f"--{name}={value}" for name, value in overrides.items())) as server:
        responses = server.post_concurrently(
            [body | {"seed": seed} for seed in range(3)], client_count=3
        )
        info, log = httpx.get(f"{server.url}/info").json(), server.log_path.read_text()
    images = np.stack([decode_image(content) for _, content, _ in responses])
    psnr = compute_min_psnr(images, generator.images([class_id] * 3, range(3)))
    print(f"{log}served at {psnr:.1f} dB")
    assert psnr >= 40 and "Using the cached export" in log
    assert f"Detected {info['description']}" in log
    assert all(assumption in log for assumption in info["assumed"].values())


@pytest.mark.parametrize("case", ["imf-b2", "pmf-b16", "sit-b4", "cifar-unet"])
def test_export_builds_tensorrt_plan(case, checkpoint, tmp_path, few_validation_samples):
    pytest.importorskip("tensorrt_rtx")
    path, overrides = checkpoint
    model = export(
        meanflow_serve.load(path, **overrides), tmp_path, ExportOptions(engine="tensorrt")
    )
    assert model.manifest.info.precision == "fp16"
    assert (model.engine_directory / "1" / "model.plan").stat().st_size > 10**7


def test_serve_applies_and_reports_overrides(
    get_published_checkpoint, small_vae, few_validation_samples
):
    path, vae = get_published_checkpoint("imf-b2"), str(small_vae)
    overrides = {"guidance": 2.5, "guidance_interval": (0.1, 0.9), "steps": 2, "latent_scale": 0.5}
    get_cached_export(
        meanflow_serve.load(path, vae=vae, **overrides), ExportOptions(precision="fp32")
    )
    flags = ["--guidance", 2.5, "--guidance-interval", 0.1, 0.9, "--steps", 2, "--vae", vae]
    with run_server(path, *flags, "--latent-scale", 0.5, "--precision", "fp32") as server:
        info = httpx.get(f"{server.url}/info").json()
        image = decode_image(httpx.get(f"{server.url}/generate?class_id=5&seed=6").content)[None]
    assert info["guidance"] == {"omega": 2.5, "kappa": 0, "t_min": 0.1, "t_max": 0.9}
    assert (info["steps"], info["latents"]["vae"], info["latents"]["scale"]) == (2, vae, 0.5)

    reference = meanflow_serve.load(path, vae=vae, **overrides).images([5], [6])
    assert compute_min_psnr(image, reference) > 70
    for name in overrides:
        without_override = meanflow_serve.load(path, vae=vae, **overrides | {name: None}).images(
            [5], [6]
        )
        assert compute_min_psnr(image, without_override) < 65, name


@pytest.mark.parametrize(
    ("case", "vae", "unscale", "to_pixels"),
    [
        ("imf-b2", "mse", lambda z: z * IMF_STD + IMF_MEAN, lambda x: ((x + 1) / 2 * 255).round()),
        ("sit-b4", "ema", lambda z: z / 0.18125, lambda x: (x + 1) / 2 * 255),
        ("mf-b4-flax", "mse", lambda z: z / 0.18215, lambda x: 127.5 * x + 128),
        ("pmf-b16", None, None, lambda x: ((x + 1) / 2 * 255).round()),
        ("cifar-unet", None, None, lambda x: (x / 2 + 0.5) * 255),
    ],
)
def test_decoding_matches_reference_for_full_depth_cases(
    get_published_checkpoint, case, vae, unscale, to_pixels
):
    generator = meanflow_serve.load(get_published_checkpoint(case))
    x = generator.sample(make_noise([1], generator.noise_shape), torch.tensor([0]))
    if vae:
        x = load_vae(f"stabilityai/sd-vae-ft-{vae}").decode(unscale(x)).sample
    expected = to_pixels(x).clamp(0, 255).floor().permute(0, 2, 3, 1).numpy()
    # Only values within float32 error of a rounding boundary may differ.
    assert (generator.images([0], [1]) != expected).mean() < 0.002


def round_pixels(x):
    return ((x + 1) / 2 * 255).round()


@pytest.mark.parametrize(
    ("case", "vae", "unscale", "to_pixels"),
    [
        ("fd-pmf", None, None, round_pixels),
        ("fd-imf", "mse", lambda z: z * IMF_STD + IMF_MEAN, round_pixels),
        ("imf-diffusers", "mse", lambda z: z * IMF_STD + IMF_MEAN, round_pixels),
        ("esc", "ema", lambda z: z / 0.18125, lambda x: (x + 1) * 127.5),
        ("noamelata", "ema", lambda z: z / 0.18215, lambda x: 127.5 * x + 128),
        ("alphaflow", "ema", None, lambda x: (x + 1) * 127.5),
        ("dmf", "ema", lambda z: z / 0.18215, lambda x: (x + 1) * 127.5),
        ("soflow", "mse", lambda z: z / 0.18215, lambda x: 127.5 * x + 128),
    ],
)
def test_decoding_matches_reference_for_reduced_depth_cases(
    case, manifest_checkpoint, vae, unscale, to_pixels
):
    overrides = {"coefficients": "euler"} if case == "soflow" else {}  # the case has no config.yaml
    generator = meanflow_serve.load(manifest_checkpoint, **overrides)
    vectors = np.load(CONFORMANCE_DIRECTORY / case / "expected.npz")
    class_id, seed = vectors["class_id"][:1], vectors["seed"][:1]
    x = generator.sample(make_noise(seed, generator.noise_shape), class_id)
    if vae:
        z = unscale(x) if unscale else torch.tensor(vectors["latent"][:1]).float()
        x = load_vae(f"stabilityai/sd-vae-ft-{vae}").decode(z).sample
    expected = to_pixels(x).clamp(0, 255).floor().permute(0, 2, 3, 1).numpy()
    assert (generator.images(class_id, seed) != expected).mean() < 0.002


def test_export_applies_per_element_statistics_and_omits_them_from_info(
    tmp_path, small_vae, few_validation_samples
):
    path = write_checkpoint(read_shallow_manifest("alphaflow"), tmp_path)
    generator = meanflow_serve.load(path, vae=str(small_vae))
    model = export(generator, tmp_path / "models", ExportOptions(precision="fp32"))
    assert model.manifest.info.latents.mean == ()
    images = load_exported_engine(model)([1], [2])[0]
    assert compute_min_psnr(images, generator.images([1], [2])) > 60


def test_fetch_checkpoint_downloads_from_hub():
    name = "hf://stabilityai/sd-vae-ft-mse/"
    assert "AutoencoderKL" in fetch_checkpoint(name + "config.json").read_text()
    with pytest.raises(MeanFlowError, match="not a checkpoint of a known model"):
        meanflow_serve.load(name + "diffusion_pytorch_model.safetensors")
    with pytest.raises(MeanFlowError, match="Cannot download"):
        fetch_checkpoint(name + "missing.pth")
