"""Fixtures for all tests outside gpu/. conftest.py loads this module as a plugin."""

import functools
import shutil
from contextlib import nullcontext
from dataclasses import replace

import hypothesis
import pytest
import torch
from PIL import Image

import meanflow_serve
from conformance_cases import build_lazy_checkpoint, read_shallow_manifest, write_checkpoint
from helpers import CLASS_COLORS, CLASS_NAMES, PIXEL_MODEL_CONFIG, EngineControl
from meanflow_serve.checkpoints import loading
from meanflow_serve.evaluation import extractors, fid
from meanflow_serve.export import parity, validation_run
from meanflow_serve.export.exporter import export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.model.networks.dit import Architecture
from meanflow_serve.protocol.info import ModelInfo
from meanflow_serve.protocol.spec import Latents
from support.harness import make_random_checkpoint, run_server

hypothesis.settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def pixel_checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("pixel") / "ckpt.pt"
    make_random_checkpoint(PIXEL_MODEL_CONFIG).save(path)
    return path


@pytest.fixture
def generator(pixel_checkpoint):
    return meanflow_serve.load(pixel_checkpoint)


@pytest.fixture(scope="session")
def small_vae(tmp_path_factory):
    """A narrow VAE with Stable Diffusion's architecture and 2x upsampling."""
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("vae")
    AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[16, 16],
        norm_num_groups=4,
    ).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def latent_checkpoint(tmp_path_factory, small_vae):
    path = tmp_path_factory.mktemp("latent") / "ckpt.pt"
    architecture = Architecture(32, 2, 2, patch=2, channels=4, side=8)
    model_config = replace(
        PIXEL_MODEL_CONFIG, architecture=architecture, latents=Latents(str(small_vae), 0.3)
    )
    make_random_checkpoint(model_config).save(path)
    return path


@pytest.fixture(scope="session")
def repository(tmp_path_factory, pixel_checkpoint):
    """The pixel model exported for ONNX Runtime. Tests must copy it before modifying it."""
    directory = tmp_path_factory.mktemp("repository")
    options = ExportOptions(engine="onnx", device="cpu", max_batch=8)
    export(meanflow_serve.load(pixel_checkpoint), directory, options)
    return directory


@pytest.fixture(scope="session")
def demo_server():
    with run_server() as server:
        yield server


@pytest.fixture(scope="session")
def demo_generator():
    return meanflow_serve.load()


@pytest.fixture(scope="session")
def get_published_checkpoint(tmp_path_factory):
    """A function that returns the path of a reduced-depth checkpoint for a conformance case."""
    return functools.cache(
        lambda case: write_checkpoint(read_shallow_manifest(case), tmp_path_factory.mktemp(case))
    )


@pytest.fixture
def load_in_memory_checkpoint(monkeypatch, tmp_path):
    """A function that loads a manifest without a file, creating only the selected weights."""

    def load(manifest, **overrides):
        monkeypatch.setattr(
            loading, "open_checkpoint", lambda path: nullcontext(build_lazy_checkpoint(manifest))
        )
        return meanflow_serve.load(tmp_path, **overrides)

    return load


@pytest.fixture
def model_info():
    """The ModelInfo that an export of the pixel model would have."""
    engine_fields = {
        "engine": "onnx",
        "precision": "fp32",
        "device": "cpu",
        "max_batch": 8,
        "psnr": 99,
    }
    shape_fields = {
        "image_shape": (16, 16, 3),
        "noise_shape": (3, 16, 16),
        "num_classes": len(CLASS_NAMES),
    }
    return ModelInfo(
        name="meanflow",
        fingerprint="0123",
        **engine_fields,
        **shape_fields,
        **vars(PIXEL_MODEL_CONFIG.spec),
    )


@pytest.fixture
def few_validation_samples(monkeypatch):
    """Limits in-process exports to the minimum validation sample count, which saves minutes."""
    monkeypatch.setattr(parity, "SAMPLE_FLOPS_BUDGET", 0)


@pytest.fixture(scope="session")
def other_generator(tmp_path_factory):
    """The pixel model with different weights and reversed class names."""
    path = tmp_path_factory.mktemp("other") / "ckpt.pt"
    model_config = replace(PIXEL_MODEL_CONFIG, class_names=CLASS_NAMES[::-1])
    make_random_checkpoint(model_config, seed=1).save(path)
    return meanflow_serve.load(path)


@pytest.fixture(scope="session")
def two_export_repository(tmp_path_factory, repository, other_generator):
    """`other_generator` as current export and the pixel model as previous. Copy it to modify it."""
    directory = shutil.copytree(repository, tmp_path_factory.mktemp("two") / "repository")
    export(other_generator, directory, ExportOptions(engine="onnx", device="cpu", max_batch=8))
    return directory


@pytest.fixture(scope="session")
def pixel_server(repository):
    with run_server(repository) as server:
        yield server


@pytest.fixture
def in_process_validation(monkeypatch):
    """Runs engine validation in this process, so that a test can patch the engines."""
    monkeypatch.setattr(validation_run, "call_in_child", lambda function, description: function())


@pytest.fixture
def engine_control(tmp_path):
    return EngineControl(tmp_path)


@pytest.fixture
def dataset_directory(tmp_path):
    """Two class directories, each with three solid-color images."""
    for name, color in CLASS_COLORS.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        for i in range(3):
            Image.new("RGB", (8, 8), tuple(c + i for c in color)).save(
                tmp_path / "data" / name / f"{i}.png"
            )
    return tmp_path / "data"


@pytest.fixture
def small_extractor(monkeypatch):
    """Replaces every feature extractor with 2x2 average pooling, and returns the feature count."""

    def pool_quadrants(pixels):
        return torch.nn.functional.adaptive_avg_pool2d(torch.tensor(pixels).float(), 2).flatten(1)

    monkeypatch.setattr(
        extractors, "load_extractor", lambda *_: extractors.FeatureExtractor(pool_quadrants)
    )
    monkeypatch.setattr(fid, "FEATURE_DIMENSIONS", dict.fromkeys(fid.FEATURE_DIMENSIONS, 12))
    return 12


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    offline_flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=offline_flags)
