import numpy as np
import pytest
import torch
from PIL import Image

import meanflow_serve
from meanflow_serve import MeanFlowError
from meanflow_serve.checkpoints.native import Checkpoint
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.protocol.spec import Latents
from meanflow_serve.training.distributed import DistributedContext
from meanflow_serve.training.image_cache import BatchLoader, ImageCache
from meanflow_serve.training.run import train
from training_runs import FP32_ADAM_SETTINGS, get_first_moments, run_training

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("optimizer", ["muon", "adam"])
def test_resumed_run_matches_uninterrupted_run(dataset_directory, tmp_path, optimizer):
    uninterrupted = run_training(
        dataset_directory,
        tmp_path / "uninterrupted",
        steps=6,
        cooldown=3,
        optimizer=optimizer,
        kappa=0.6,
    )
    run_training(dataset_directory, tmp_path / "resumed", steps=3, optimizer=optimizer, kappa=0.6)
    resumed = run_training(dataset_directory, tmp_path / "resumed", steps=6, cooldown=3)
    torch.testing.assert_close(resumed.ema, uninterrupted.ema, rtol=0, atol=0)
    assert resumed.model_config == uninterrupted.model_config


def test_learning_rate_decays_during_cooldown(dataset_directory, tmp_path):
    checkpoint = run_training(
        dataset_directory, tmp_path, steps=2, cooldown=100, learning_rate=0.01
    )
    rates = [state["param_groups"][0]["lr"] for state in checkpoint.training["optimizers"]]
    assert rates == pytest.approx([0.01 / 100] * 2)


def test_resume_rejects_different_model_or_dataset(dataset_directory, tmp_path):
    output_directory = tmp_path / "run"
    run_training(dataset_directory, output_directory, steps=1)
    original_bytes = (output_directory / "ckpt.pt").read_bytes()
    with pytest.raises(MeanFlowError, match="--model T/4, not T/2"):
        run_training(dataset_directory, output_directory, steps=2, model="T/2")
    Image.new("RGB", (8, 8)).save(dataset_directory / "red" / "0.png")
    with pytest.raises(MeanFlowError, match="different dataset"):
        run_training(dataset_directory, output_directory, steps=2)
    assert (output_directory / "ckpt.pt").read_bytes() == original_bytes


def test_non_finite_loss_does_not_update_weights(dataset_directory, tmp_path, monkeypatch, caplog):
    load_batch, non_finite_steps = BatchLoader.load_batch, {1}

    def inject_infinity(self, step, *rest):
        x, labels = load_batch(self, step, *rest)
        return x * torch.inf if step in non_finite_steps else x, labels

    monkeypatch.setattr(BatchLoader, "load_batch", inject_infinity)
    checkpoint = run_training(dataset_directory, tmp_path / "run", steps=3)
    assert "Step 2 was skipped" in caplog.text
    assert all(
        w.isfinite().all()
        for w in (*checkpoint.ema.values(), *checkpoint.training["weights"].values())
    )

    non_finite_steps.update(range(100))
    with pytest.raises(MeanFlowError, match="diverged"):
        run_training(dataset_directory, tmp_path / "run", steps=50)
    assert Checkpoint.read(tmp_path / "run" / "ckpt.pt").training["step"] == 3


def test_latent_training_records_its_vae(dataset_directory, tmp_path, small_vae):
    run_training(
        dataset_directory, tmp_path / "run", steps=2, vae=str(small_vae), size=16, latent_scale=0.5
    )
    generator = meanflow_serve.load(tmp_path / "run" / "ckpt.pt")
    assert (generator.spec.latents.scale, generator.noise_shape) == (0.5, (4, 8, 8))
    assert generator.images([1], [0]).shape == (1, 16, 16, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "Q/2"}, "Unknown model"),
        ({"model": "T/3"}, "do not tile"),
        ({"kappa": 1.0}, "kappa < 1"),
        ({"class_names": ("one",)}, "2 classes"),
    ],
)
def test_invalid_settings_are_rejected(dataset_directory, tmp_path, settings, message):
    with pytest.raises(MeanFlowError, match=message):
        run_training(dataset_directory, tmp_path / "run", **settings)


def test_first_release_checkpoint_resumes_with_mf_objective(dataset_directory, tmp_path):
    uninterrupted = run_training(
        dataset_directory, tmp_path / "uninterrupted", steps=4, objective="mf"
    )
    legacy_checkpoint = run_training(
        dataset_directory, tmp_path / "legacy", steps=2, objective="mf"
    )
    for key in (
        "init",
        "flip",
        "clip",
        "objective",
        "accumulate",
        "precision",
        "compile",
        "max_size",
    ):
        del legacy_checkpoint.training["recipe"][key]
    legacy_checkpoint.save(tmp_path / "legacy" / "ckpt.pt")
    torch.testing.assert_close(
        run_training(dataset_directory, tmp_path / "legacy", steps=4).ema,
        uninterrupted.ema,
        rtol=0,
        atol=0,
    )


def test_rank_reads_only_its_slice_of_the_global_batch():
    class RecordingArray(np.ndarray):
        def __getitem__(self, index):
            row_counts.append(len(index[0]))
            return np.asarray(self)[index]

    row_counts, values = [], np.random.default_rng(0).random((20, 2, 8, 4, 4), np.float32)
    loader = BatchLoader(values.view(RecordingArray), np.arange(20), Latents())
    batch_slices = [slice(None), DistributedContext("cpu", rank=1, world_size=4).batch_slice]
    global_batch, local_batch = (
        loader.load_batch(2, 10, 0, torch.Generator(), rows) for rows in batch_slices
    )
    assert row_counts == [10, 3]
    assert local_batch[0].equal(global_batch[0][1::4]) and local_batch[1].equal(
        global_batch[1][1::4]
    )


def test_gradient_accumulation_matches_single_batch(dataset_directory, tmp_path):
    single_batch, accumulated = (
        run_training(
            dataset_directory, tmp_path / str(n), **FP32_ADAM_SETTINGS, accumulate=n, clip=0
        )
        for n in (1, 3)
    )
    torch.testing.assert_close(get_first_moments(accumulated), get_first_moments(single_batch))


def test_latents_are_reencoded_only_when_inputs_change(
    dataset_directory, tmp_path, small_vae, monkeypatch
):
    batch_sizes, encode_latents, max_batch_count = [], ImageCache._encode_latents, 4

    def record_batch(self, pixels):
        if len(batch_sizes) == max_batch_count:
            raise KeyboardInterrupt
        batch_sizes.append(len(pixels))
        return encode_latents(self, pixels)

    def count_encoded_images(name, size=16, cache=tmp_path / "cache"):
        batch_sizes.clear()
        settings = {
            "steps": 1,
            "batch_size": 6,
            "model": "T/4",
            "vae": str(small_vae),
            "size": size,
        }
        train(dataset_directory, tmp_path / name, settings, "cpu", cache)
        return sum(batch_sizes)

    monkeypatch.setattr(ImageCache, "_encode_latents", record_batch)
    with pytest.raises(KeyboardInterrupt):
        count_encoded_images("a")
    max_batch_count = None
    assert (count_encoded_images("a"), count_encoded_images("b")) == (2, 0)
    (dataset_directory / "red" / "1.png").touch()
    Image.new("RGB", (8, 8), "green").save(dataset_directory / "red" / "0.png")
    assert (
        count_encoded_images("c"),
        count_encoded_images("fresh", cache=None),
        count_encoded_images("d", size=8),
    ) == (1, 6, 6)
    reused, fresh = (Checkpoint.read(tmp_path / name / "ckpt.pt").ema for name in ("c", "fresh"))
    torch.testing.assert_close(reused, fresh, rtol=0, atol=0)


def test_truncated_image_is_reported_before_encoding_starts(
    dataset_directory, tmp_path, small_vae, monkeypatch
):
    Image.effect_noise((64, 64), 50).save(path := dataset_directory / "red" / "z.jpg")
    path.write_bytes(path.read_bytes()[:-500])
    monkeypatch.delattr(ImageCache, "_encode_latents")
    with pytest.raises(MeanFlowError, match=r"z\.jpg"):
        run_training(dataset_directory, tmp_path / "run", vae=str(small_vae), size=16)


def test_fine_tuning_keeps_embeddings_of_matched_classes(
    dataset_directory, tmp_path, pixel_checkpoint, generator
):
    settings = {"init": str(pixel_checkpoint), "steps": 1, "learning_rate": 1e-9}
    train(dataset_directory, tmp_path / "run", settings | {"class_names": ("new", "cat")}, "cpu")
    fine_tuned = meanflow_serve.load(tmp_path / "run")
    assert fine_tuned.class_names == ("new", "cat")
    assert compute_min_psnr(fine_tuned.images([1], [3]), generator.images([0], [3])) > 60
    with pytest.raises(MeanFlowError, match="has --size 16, not 8"):
        train(dataset_directory, tmp_path / "other", settings | {"size": 8}, "cpu")


@pytest.mark.parametrize("case", ["sit-b4", "mf-b4-flax"])
def test_fine_tuning_starts_from_published_weights(
    dataset_directory, tmp_path, get_published_checkpoint, small_vae, case, monkeypatch
):
    monkeypatch.setattr(
        "meanflow_serve.training.run.make_preview_grid", lambda _: np.zeros((1, 1, 1), np.uint8)
    )
    settings = {
        "init": str(get_published_checkpoint(case)),
        "vae": str(small_vae),
        "learning_rate": 1e-9,
    }
    for steps in (1, 2):
        train(
            dataset_directory,
            tmp_path,
            settings | {"steps": steps, "batch_size": 2, "optimizer": "adam"},
            "cpu",
        )
    fine_tuned = meanflow_serve.load(tmp_path)
    pretrained = meanflow_serve.load(get_published_checkpoint(case), vae=small_vae)
    assert fine_tuned.spec.latents == pretrained.spec.latents and fine_tuned.class_names == (
        "blue",
        "red",
    )
    z, r, t = torch.randn(1, *pretrained.noise_shape), torch.zeros(1), torch.ones(1)
    torch.testing.assert_close(
        fine_tuned.network(z, r, t, torch.tensor([1])),
        pretrained.network(z, r, t, torch.tensor([pretrained.num_classes])),
        rtol=1e-3,
        atol=1e-3,
    )


@pytest.mark.parametrize("labels", [["cat", " cat ", "CAT"], ["caf\u00e9", "cafe\u0301", "dog"]])
def test_labels_that_differ_only_in_case_or_form_are_rejected(tmp_path, labels):
    np.savez(
        data_path := tmp_path / "data.npz", images=np.zeros((3, 8, 8), np.uint8), labels=labels
    )
    with pytest.raises(MeanFlowError, match="differ only in case") as error_info:
        run_training(data_path, tmp_path / "run", steps=1)
    assert all(ascii(label) in str(error_info.value) for label in labels[:2])
