"""A later start finds its export from the checkpoint's content, and never finds a stale one."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from meanflow_serve.checkpoints import loading
from meanflow_serve.checkpoints.identity import identify_checkpoint
from meanflow_serve.checkpoints.overrides import Overrides
from meanflow_serve.export import builder
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.server.triton.placement import place_checkpoint

OPTIONS = ExportOptions(engine="onnx", device="cpu", max_batch=1)


class CheckpointLoaded(Exception):
    pass


@pytest.fixture
def forbid_loading(monkeypatch, tmp_path, few_validation_samples):
    def raise_loaded(*arguments):
        raise CheckpointLoaded

    monkeypatch.setenv("MEANFLOW_CACHE", str(tmp_path / "cache"))
    return lambda: monkeypatch.setattr(loading, "load_generator", raise_loaded)


def test_later_start_loads_checkpoint_only_after_a_change(
    latent_checkpoint, tmp_path, forbid_loading
):
    path = shutil.copy(latent_checkpoint, tmp_path / "ckpt.pt")
    vae = shutil.copytree(torch.load(path)["card"]["latents"]["vae"], tmp_path / "vae")

    def place(steps=None, options=OPTIONS, rejection_reasons={}):  # noqa: B006
        overrides = Overrides(vae=str(vae), steps=steps)
        return place_checkpoint(str(path), options, overrides, rejection_reasons)

    [first] = place()
    forbid_loading()
    assert place() == [first]
    for arguments in (
        {"steps": 2},
        {"options": ExportOptions(engine="onnx", device="cpu", max_batch=2)},
        {"rejection_reasons": {first.model.ensemble_directory: "wrong images"}},
    ):
        with pytest.raises(CheckpointLoaded):
            place(**arguments)
    for file in (path, *vae.iterdir(), first.model.ensemble_directory / "config.pbtxt"):
        content = file.read_bytes()
        file.write_bytes(content[:-2] + b"{{")  # the size is unchanged
        with pytest.raises(CheckpointLoaded):
            place()
        file.write_bytes(content)
    assert place() == [first]


def test_later_start_logs_checkpoint_without_importing_pytorch(pixel_checkpoint, forbid_loading):
    place_checkpoint(str(pixel_checkpoint), OPTIONS, Overrides(), {})
    script = f"""
import logging, sys
from meanflow_serve.server.triton.placement import *
logging.basicConfig(level="INFO")
place_checkpoint({str(pixel_checkpoint)!r}, {OPTIONS!r}, Overrides(), {{}})
assert "torch" not in sys.modules or __import__("meanflow_serve").system.devices.find_driver()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0 and "Detected DiT" in result.stderr, result.stderr


def test_export_with_other_options_reuses_reference_images(
    pixel_checkpoint, forbid_loading, monkeypatch
):
    def place(**changes):
        return place_checkpoint(str(pixel_checkpoint), replace(OPTIONS, **changes), Overrides(), {})

    [first] = place()
    monkeypatch.setattr(builder, "generate_validation_samples", None)
    [second] = place(min_psnr=50)
    assert second.model != first.model
    assert second.model.manifest.psnr_lower_bound == first.model.manifest.psnr_lower_bound
    with pytest.raises(TypeError):  # a higher threshold needs references of a higher precision
        place(min_psnr=51)


def test_identity_covers_settings_file_and_excludes_multi_file_sources(tmp_path):
    (tmp_path / "ckpts").mkdir()
    for name in ("ckpts/1.pt", "model.py", "a-00001-of-00002.safetensors", "config.yaml"):
        (tmp_path / name).write_text("first")
    identity = identify_checkpoint(str(tmp_path / "ckpts/1.pt"))
    (tmp_path / "config.yaml").write_text("other")
    assert identify_checkpoint(str(tmp_path / "ckpts/1.pt")) != identity
    for name in ("model.py:load", "model.py", "a-00001-of-00002.safetensors", "ckpts"):
        assert identify_checkpoint(str(tmp_path / name)) is None
