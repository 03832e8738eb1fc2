"""File ownership in the output directory, and the state that a resumed run preserves."""

import hashlib
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import meanflow_serve
from helpers import read_files
from meanflow_serve import MeanFlowError
from meanflow_serve.data.dataset import LOADER_VERSION_1
from meanflow_serve.training.image_cache import BatchLoader
from meanflow_serve.training.run import train
from training_runs import run_training

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["ema.pt", "log.jsonl", "previews/0000001.png"])
def test_new_run_does_not_overwrite_user_files(dataset_directory, tmp_path, name):
    (path := tmp_path / "run" / name).parent.mkdir(parents=True)
    path.write_text('{"step": 1, "loss": 2}\n')
    with pytest.raises(MeanFlowError, match=f"would overwrite {path}"):
        run_training(dataset_directory, tmp_path / "run", steps=1)
    assert path.read_text() == '{"step": 1, "loss": 2}\n'


def test_resumed_run_does_not_overwrite_another_model(
    dataset_directory, tmp_path, pixel_checkpoint
):
    run_training(dataset_directory, tmp_path / "run", steps=1)
    shutil.copy(pixel_checkpoint, tmp_path / "run" / "ema.pt")
    with pytest.raises(MeanFlowError, match=r"would overwrite .*ema\.pt"):
        run_training(dataset_directory, tmp_path / "run", steps=2)


def test_run_killed_before_first_save_restarts(dataset_directory, tmp_path):
    output_directory = tmp_path / "run"
    run_training(dataset_directory, output_directory, steps=2)
    for path in (
        output_directory / "ckpt.pt",
        output_directory / "ema.pt",
        *output_directory.glob("previews/*"),
    ):
        path.unlink()
    (output_directory / "log.jsonl").write_bytes(
        (output_directory / "log.jsonl").read_bytes() + b'{"step": 3, "err'
    )
    run_training(dataset_directory, output_directory, steps=1)
    assert json.loads((output_directory / "log.jsonl").read_text())["step"] == 1


@pytest.mark.parametrize("latent", [False, True])
def test_different_dataset_is_rejected_before_caching(
    dataset_directory, tmp_path, small_vae, latent
):
    output_directory = tmp_path / "run"
    run_training(
        dataset_directory,
        output_directory,
        steps=1,
        **{"vae": str(small_vae), "size": 16} if latent else {},
    )
    modified_dataset = shutil.copytree(dataset_directory, tmp_path / "other")
    Image.new("RGB", (8, 8)).save(modified_dataset / "red" / "0.png")
    original_files = read_files(output_directory)
    for cache in (None, tmp_path / "new"):
        with pytest.raises(MeanFlowError, match="different dataset"):
            train(modified_dataset, output_directory, {"steps": 2}, "cpu", cache)
    assert read_files(output_directory) == original_files and not (tmp_path / "new").exists()


def test_resumed_run_keeps_its_loader_version(tmp_path, monkeypatch):
    data_path, lexical_order = tmp_path / "data", sorted(map(str, range(12)))
    for level in range(12):
        (data_path / str(level)).mkdir(parents=True)
        Image.fromarray(np.full((8, 8), level * 256, np.uint16)).save(
            data_path / str(level) / "a.png"
        )
    Image.new("L", (8, 8)).save(data_path / "0" / "b.tga")
    with monkeypatch.context() as patch:
        patch.setattr("meanflow_serve.training.run.LOADER_VERSION", LOADER_VERSION_1)
        legacy_checkpoint = run_training(
            data_path, tmp_path / "legacy", steps=1, class_names=tuple("abcdefghijkl")
        )
    del legacy_checkpoint.training["data_rules"]
    legacy_checkpoint.save(tmp_path / "legacy" / "ckpt.pt")
    # Release 0.2.0 stores the SHA-256 of the labels followed by the pixels.
    pixels = b"".join(bytes([int(name)] * 64) for name in lexical_order)
    assert (
        legacy_checkpoint.training["data"]
        == hashlib.sha256(np.arange(12).tobytes() + pixels).hexdigest()
    )

    levels, load_batch = {}, BatchLoader.load_batch

    def record_levels(self, *arguments):
        rows = self.rows[range(len(self.labels)), 0]
        levels.update(zip(self.labels.tolist(), rows[:, 0, 0, 0].tolist(), strict=True))
        return load_batch(self, *arguments)

    monkeypatch.setattr(BatchLoader, "load_batch", record_levels)
    for steps in (2, 3):
        run_training(data_path, tmp_path / "legacy", steps=steps)
        assert list(levels.values()) == list(map(int, lexical_order))
    for steps in (1, 2):
        checkpoint = run_training(data_path, tmp_path / "new", steps=steps)
        assert list(levels.values()) == [level * 16 for level in range(12)]
    assert checkpoint.model_config.class_names == tuple(map(str, range(12)))


def test_checkpoint_is_saved_after_output_directory_is_deleted(
    dataset_directory, tmp_path, monkeypatch
):
    expected = run_training(dataset_directory, tmp_path / "reference", steps=2)
    load_batch = BatchLoader.load_batch

    def delete_directory_and_load(self, *arguments):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        return load_batch(self, *arguments)

    monkeypatch.setattr(BatchLoader, "load_batch", delete_directory_and_load)
    checkpoint = run_training(dataset_directory, tmp_path / "run", steps=2)
    assert checkpoint.ema["head.weight"].equal(expected.ema["head.weight"])


def test_paths_may_contain_spaces_accents_and_brackets(dataset_directory, tmp_path):
    root = tmp_path / "josé's [new] files"
    shutil.copytree(dataset_directory, root / "mes données")
    (root / "mes données" / "red").rename(root / "mes données" / "rouge foncé")
    for steps in (1, 2):
        settings = {"steps": steps, "batch_size": 2}
        train(root / "mes données", root / "essai n°1", settings, "cpu", root / "mémoire [a]")
    assert meanflow_serve.load(root / "essai n°1").class_names == ("blue", "rouge foncé")


def test_non_utf8_class_name_is_rejected(dataset_directory, tmp_path):
    (dataset_directory / "red").rename(dataset_directory / os.fsdecode("café".encode("latin-1")))
    with pytest.raises(MeanFlowError, match="is not UTF-8"):
        run_training(dataset_directory, tmp_path / "run", steps=1)
    checkpoint = run_training(dataset_directory, tmp_path / "run", steps=1, class_names=("a", "b"))
    assert checkpoint.training["step"] == 1
