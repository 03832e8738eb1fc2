import shutil

import pytest
import torch

import meanflow_serve
from helpers import PIXEL_MODEL_CONFIG
from meanflow_serve import MeanFlowError
from meanflow_serve.checkpoints.native import Checkpoint


def test_load_restores_spec_from_file_or_directory(pixel_checkpoint):
    assert meanflow_serve.load(str(pixel_checkpoint)).spec == PIXEL_MODEL_CONFIG.spec
    assert meanflow_serve.load(pixel_checkpoint.parent).spec == PIXEL_MODEL_CONFIG.spec


@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.999])
def test_load_reports_truncated_file(pixel_checkpoint, tmp_path, fraction):
    content = pixel_checkpoint.read_bytes()
    (tmp_path / "cut.pt").write_bytes(content[: int(len(content) * fraction)])
    with pytest.raises(MeanFlowError, match=r"cut\.pt is truncated"):
        meanflow_serve.load(tmp_path / "cut.pt")


@pytest.mark.parametrize("content", [b"", b"some notes", b"\x89PNG\r\n\x1a\n" + bytes(99)])
def test_load_rejects_non_checkpoint_file(tmp_path, content):
    (tmp_path / "x.pt").write_bytes(content)
    with pytest.raises(MeanFlowError, match=r"x\.pt is not a checkpoint"):
        meanflow_serve.load(tmp_path / "x.pt")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content.update(version=2), "format 2.*Upgrade"),
        (lambda content: content.pop("format"), "not a checkpoint"),
        (lambda content: content["card"].pop("class_names"), "corrupt.*class_names"),
        (lambda content: content["ema"].pop("head.bias"), "Missing.*head.bias"),
        (lambda content: content["ema"].update(extra=torch.zeros(1)), "Unexpected.*extra"),
        (lambda content: content["ema"].update({"head.bias": torch.zeros(1)}), "head.bias"),
    ],
)
def test_load_rejects_invalid_content(pixel_checkpoint, tmp_path, corrupt, message):
    content = torch.load(pixel_checkpoint)
    corrupt(content)
    torch.save(content, tmp_path / "x.pt")
    with pytest.raises(MeanFlowError, match=message):
        meanflow_serve.load(tmp_path / "x.pt")


def test_load_does_not_execute_pickled_code(tmp_path):
    class TouchOnUnpickle:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"ema": TouchOnUnpickle()}, tmp_path / "x.pt")
    with pytest.raises(MeanFlowError, match="could run code"):
        meanflow_serve.load(tmp_path / "x.pt")
    assert not (tmp_path / "ran").exists()


def test_failed_save_preserves_existing_file(pixel_checkpoint, tmp_path, monkeypatch):
    path = tmp_path / "ckpt.pt"
    shutil.copy(pixel_checkpoint, path)

    def write_and_fail(content, file):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", write_and_fail)
    with pytest.raises(OSError, match="No space"):
        Checkpoint.read(path).save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == pixel_checkpoint.read_bytes()


def test_vae_override_loads_relocated_vae(latent_checkpoint, small_vae, tmp_path):
    moved = shutil.copytree(small_vae, tmp_path / "moved")
    images = meanflow_serve.load(latent_checkpoint, vae=str(moved)).images([1], [1])
    assert (images == meanflow_serve.load(latent_checkpoint).images([1], [1])).all()
    with pytest.raises(MeanFlowError, match="--vae"):
        meanflow_serve.load(latent_checkpoint, vae=str(tmp_path / "missing"))
