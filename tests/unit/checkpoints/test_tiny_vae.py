"""`--vae` with diffusers' AutoencoderTiny."""

import logging
import shutil
from dataclasses import replace

import pytest
import torch

import meanflow_serve
from conformance_cases import IMF_MEAN, IMF_STD
from helpers import PIXEL_MODEL_CONFIG
from meanflow_serve import MeanFlowError
from meanflow_serve.checkpoints import tiny_vae
from meanflow_serve.errors import NonFiniteImageError
from meanflow_serve.export.fingerprint import compute_content_digest
from meanflow_serve.model import decoder
from meanflow_serve.model.networks.dit import Architecture
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.spec import Latents
from meanflow_serve.training.run import train
from support.harness import make_random_checkpoint
from tiny_vaes import edit_vae_config, save_tiny_vae

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def taesd(tmp_path_factory):
    """A tiny VAE whose config lacks the keys that diffusers added after TAESD was published."""
    source = save_tiny_vae(directory := tmp_path_factory.mktemp("taesd"))
    edit_vae_config(directory, without=("shift_factor", "block_out_channels", "upsample_fn"))
    return source


@pytest.fixture
def compare_decoders():
    """Requesting this fixture enables the comparison with the full decoder."""


@pytest.fixture(autouse=True)
def stub_full_vae(request, monkeypatch):
    """Replaces the SD VAE download, and skips the comparison, which random weights would fail."""
    from diffusers import AutoencoderKL

    def load_vae(source, hint):
        if source not in tiny_vae.SD_VAES:
            return decoder.load_vae(source, hint)
        levels = {"down_block_types": ["DownEncoderBlock2D"] * 4, "block_out_channels": [32] * 4}
        return AutoencoderKL(up_block_types=["UpDecoderBlock2D"] * 4, **levels)

    monkeypatch.setattr(tiny_vae, "load_vae", load_vae)
    if "compare_decoders" not in request.fixturenames:
        monkeypatch.setattr(tiny_vae, "check_decoders_match", lambda *arguments: None)


def save_latent_checkpoint(latents, directory):
    architecture = Architecture(32, 1, 2, patch=2, channels=4, side=4)
    model_config = replace(PIXEL_MODEL_CONFIG, architecture=architecture, latents=latents)
    make_random_checkpoint(model_config).save(directory / "ckpt.pt")
    return directory / "ckpt.pt"


def assert_decoder_input(generator, source, expected_input):
    from diffusers import AutoencoderTiny

    vae, z = AutoencoderTiny.from_pretrained(source), make_noise([1, 2], (4, 4, 4))
    expected, misscaled = (vae.decode(k * expected_input(z)).sample for k in (1, 0.18125 / 0.18215))
    assert (
        expected - misscaled
    ).abs().max() > 1e-3  # the test must detect even this 0.5% scale error
    torch.testing.assert_close(generator.decoder(z), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("case", "overrides", "unscale"),
    [
        ("imf-b2", {}, lambda z: z * IMF_STD + IMF_MEAN),
        ("imf-b2", {"latent_scale": 0.5}, lambda z: z / 0.5),
        ("sit-b4", {}, lambda z: z / 0.18125),
        ("esc", {}, lambda z: z / 0.18125),
        ("noamelata", {}, lambda z: z / 0.18215),
        ("mf-b4-flax", {}, lambda z: z / 0.18215),
    ],
)
def test_tiny_vae_receives_scaled_latents_for_each_family(
    get_published_checkpoint, taesd, case, overrides, unscale
):
    generator = meanflow_serve.load(get_published_checkpoint(case), vae=taesd, **overrides)
    assert generator.image_shape == (256, 256, 3)
    assert_decoder_input(generator, taesd, lambda z: 0.18215 * unscale(z))


def test_tiny_vae_applies_scale_and_shift_of_both_vaes(small_vae, tmp_path):
    full_path = shutil.copytree(small_vae, tmp_path / "full")
    edit_vae_config(full_path, scaling_factor=0.4, shift_factor=0.1)
    tiny_path = save_tiny_vae(tmp_path / "tiny", levels=2, scaling_factor=2.0, shift_factor=0.3)
    generator = meanflow_serve.load(
        save_latent_checkpoint(Latents(str(full_path), 0.25), tmp_path), vae=tiny_path
    )
    assert_decoder_input(generator, tiny_path, lambda z: (z / 0.25 - 0.1) * 0.4 / 2 + 0.3)
    assert generator.spec.assumed == {}

    (full_path / "config.json").unlink()
    with pytest.raises(MeanFlowError, match="The model was trained with it"):
        meanflow_serve.load(tmp_path / "ckpt.pt", vae=tiny_path)


def test_tiny_vae_applies_full_vae_latent_statistics(small_vae, tmp_path):
    mean, std = [1.0, -2.0, 0.5, 0.0], [2.0, 3.0, 0.5, 1.0]
    full_path = shutil.copytree(small_vae, tmp_path / "full")
    edit_vae_config(full_path, scaling_factor=0.5, latents_mean=mean, latents_std=std)
    path = save_latent_checkpoint(decoder.read_latent_convention(str(full_path)), tmp_path)
    tiny_path = save_tiny_vae(tmp_path / "tiny", levels=2)
    assert_decoder_input(meanflow_serve.load(path, vae=tiny_path), tiny_path, lambda z: z)


def test_tiny_vae_requires_training_vae(taesd, tmp_path):
    with pytest.raises(MeanFlowError, match=r"gone': it does not exist.\nThe model was trained"):
        meanflow_serve.load(
            save_latent_checkpoint(Latents(str(tmp_path / "gone"), 0.3), tmp_path), vae=taesd
        )


def test_tiny_vae_must_match_training_vae(compare_decoders, small_vae, tmp_path):
    path = save_latent_checkpoint(Latents(str(small_vae)), tmp_path)
    distilled = save_tiny_vae(tmp_path / "tiny", levels=2, teacher=small_vae)
    assert meanflow_serve.load(path, vae=distilled).decoder.is_tiny
    modified = decoder.load_vae(distilled)  # the next line permutes its latent channels
    modified.decoder.layers[0].weight.copy_(modified.decoder.layers[0].weight.roll(1, dims=1))
    modified.save_pretrained(tmp_path / "other")
    with pytest.raises(MeanFlowError, match="different latent space"):
        meanflow_serve.load(path, vae=str(tmp_path / "other"))


def test_fingerprint_depends_on_vae_weights_and_scale_but_not_path(taesd, tmp_path):
    path = save_latent_checkpoint(Latents(), tmp_path)
    moved = shutil.copytree(taesd, tmp_path / "moved")
    digest = compute_content_digest(meanflow_serve.load(path, vae=taesd))
    assert compute_content_digest(meanflow_serve.load(path, vae=moved)) == digest
    edit_vae_config(moved, scaling_factor=2.0)
    assert compute_content_digest(meanflow_serve.load(path, vae=moved)) != digest
    modified = meanflow_serve.load(path, vae=taesd)
    modified.decoder.decoder.layers[0].bias += 1
    assert compute_content_digest(modified) != digest


def test_tiny_vae_loads_without_config_warning(tmp_path, caplog, monkeypatch):
    source = save_tiny_vae(tmp_path)
    monkeypatch.setattr(logging.getLogger("diffusers"), "propagate", True)
    assert decoder.is_tiny_vae(decoder.load_vae(source))
    assert "config attributes" not in caplog.text


def test_infinite_latents_raise_instead_of_clamping(taesd, tmp_path):
    generator = meanflow_serve.load(save_latent_checkpoint(Latents(), tmp_path), vae=taesd)
    generator.network.head.bias[0] = torch.inf
    with pytest.raises(NonFiniteImageError):
        generator.images([0], [0])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"latent_channels": 16}, "has 16 latent channels, and the model has 4"),
        ({"levels": 3}, "upsamples 4x, but the model's VAE upsamples 8x"),
        ({"upsampling_scaling_factor": 3}, "upsamples 27x"),
    ],
)
def test_load_rejects_tiny_vae_with_mismatched_shape(tmp_path, config, message):
    tiny_path = save_tiny_vae(tmp_path / "tiny", **config)
    with pytest.raises(MeanFlowError, match=message):
        meanflow_serve.load(save_latent_checkpoint(Latents(), tmp_path), vae=tiny_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"_class_name": "AutoencoderDC"}', "has the class AutoencoderDC. --vae must be an Auto"),
        ('{"_class_name": "AutoencoderTiny"}', "Cannot load the VAE"),  # it has no weights
        ("[1]", "Cannot load the VAE"),
    ],
)
def test_load_vae_rejects_invalid_directory(tmp_path, config, message):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(MeanFlowError, match=message):
        decoder.load_vae(str(tmp_path))


@pytest.mark.parametrize("fine_tuning", [False, True])
def test_training_rejects_tiny_vae_before_caching(dataset_directory, taesd, tmp_path, fine_tuning):
    options = {"init": str(save_latent_checkpoint(Latents(), tmp_path))} if fine_tuning else {}
    with pytest.raises(MeanFlowError, match="A tiny VAE is for decoding"):
        train(dataset_directory, tmp_path / "run", {"vae": taesd, **options}, "cpu")
    assert not (tmp_path / "run" / "cache").exists()
