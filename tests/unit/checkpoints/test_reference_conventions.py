"""Settings that define the float32 reference are read from their source, or rejected."""

import shutil
from argparse import Namespace

import pytest
import torch
from torch import nn

import meanflow_serve
from conformance_cases import read_shallow_manifest, write_checkpoint
from meanflow_serve import MeanFlowError, wrap
from meanflow_serve.checkpoints.hub import fetch_checkpoint
from meanflow_serve.model.decoder import load_vae
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.spec import Latents
from small_sit import make_sit_weights
from tiny_vaes import edit_vae_config
from training_runs import run_training

LATENT_STATISTICS = {"latents_mean": [1.0, -2.0, 0.5, 0.0], "latents_std": [2.0, 3.0, 0.5, 1.0]}


def make_network(parameters):
    first_parameter = parameters.split(",")[0]
    forward = eval(f"lambda self, {parameters}: {first_parameter} / 2")
    return type("Net", (nn.Module,), {"forward": forward})()


@pytest.fixture
def make_vae(small_vae, tmp_path):
    def make(**config):
        edit_vae_config(directory := shutil.copytree(small_vae, tmp_path / "vae"), **config)
        return str(directory)

    return make


@pytest.mark.parametrize(
    ("parameters", "adapter"),
    [
        ("x, t, r, y", "z, t, r, class_id"),
        ("x, t, h, y=None", "z, t, t - r, class_id"),
        ("x_t, timestep, timestep_r, class_labels", "z, t, r, class_id"),
        ("x, t, s, cond", "z, t, r, class_id"),
        ("z, r, deltaT, y", "z, r, t - r, class_id"),
        ("x, labels, r, t", "z, class_id, r, t"),
    ],
)
def test_wrap_rejects_misordered_parameters_and_suggests_adapter(parameters, adapter):
    for u in (make_network(parameters), nn.DataParallel(make_network(parameters))):
        with pytest.raises(MeanFlowError, match=rf"return self.net\({adapter}\)"):
            wrap(u, (1, 2, 2))


@pytest.mark.slow
@pytest.mark.parametrize("parameters", ["x, r, t, y", "x_t, s, t, c", "a, t_start, t_end, b"])
def test_wrap_accepts_matching_or_unknown_parameter_names(parameters):
    assert wrap(make_network(parameters), (1, 2, 2)).num_classes == 1


def test_wrap_applies_vae_latent_statistics(make_vae):
    vae = make_vae(scaling_factor=0.5, **LATENT_STATISTICS)
    generator, z = wrap(make_network("z, r, t, y"), (4, 4, 4), vae=vae), make_noise([0], (4, 4, 4))
    mean, std = (torch.tensor(values).view(4, 1, 1) for values in LATENT_STATISTICS.values())
    expected = load_vae(vae).decode(z * std / 0.5 + mean).sample
    torch.testing.assert_close(generator.decoder(z), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "config", [{"latents_mean": [0.0] * 4}, {"shift_factor": 1, **LATENT_STATISTICS}]
)
def test_wrap_rejects_ambiguous_vae_config(make_vae, config):
    with pytest.raises(MeanFlowError, match="is ambiguous"):
        wrap(make_network("z, r, t, y"), (4, 4, 4), vae=make_vae(**config))


@pytest.mark.slow
def test_training_reads_vae_scaling_only_for_new_runs(make_vae, dataset_directory, tmp_path):
    vae, options = make_vae(scaling_factor=1.5, shift_factor=0.06), {"size": 8, "steps": 1}
    expected = Latents(vae, 1.5, (0.06,))
    checkpoint = run_training(dataset_directory, tmp_path / "a", vae=vae, **options)
    assert checkpoint.model_config.latents == expected
    checkpoint = run_training(
        dataset_directory, tmp_path / "b", vae=vae, latent_scale=0.3, **options
    )
    assert checkpoint.model_config.latents.scale == 0.3
    edit_vae_config(tmp_path / "vae", scaling_factor=9)
    assert run_training(dataset_directory, tmp_path / "a", steps=2).model_config.latents == expected


def test_load_rejects_full_vae_with_different_scaling(make_vae, latent_checkpoint):
    with pytest.raises(MeanFlowError, match="different latent space"):
        meanflow_serve.load(latent_checkpoint, vae=make_vae(scaling_factor=0.13025))


@pytest.mark.parametrize(
    ("width", "settings", "option"),
    [
        (384, {}, {"latent_scale": 0.18215}),
        (384, {"learning_rate": 0.1}, {"latent_scale": 0.18125}),
        (128, {"model": "SiT-custom"}, {"heads": 4}),
    ],
)
def test_sit_requires_override_for_ambiguous_setting(tmp_path, small_vae, width, settings, option):
    path = tmp_path / "a.pt"
    torch.save({"ema": make_sit_weights(width=width), "args": Namespace(**settings)}, path)
    with pytest.raises(MeanFlowError, match=f"pass --{min(option).replace('_', '-')}"):
        meanflow_serve.load(path, vae=str(small_vae))
    assert min(option) not in meanflow_serve.load(path, vae=str(small_vae), **option).spec.assumed


def test_soflow_requires_config_and_downloads_it_from_hub(tmp_path, small_vae, monkeypatch):
    (directory := tmp_path / "XL" / "ckpts").mkdir(parents=True)
    path = write_checkpoint(read_shallow_manifest("soflow"), directory)
    with pytest.raises(MeanFlowError, match="--coefficients"):
        meanflow_serve.load(path, vae=str(small_vae))

    def download(repository, file, revision):
        if file == "XL/config.yaml":
            (tmp_path / file).write_text("coefficient_type: Triangular")
        return tmp_path / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    generator = meanflow_serve.load(
        fetch_checkpoint(f"hf://a/b/XL/ckpts/{path.name}"), vae=str(small_vae)
    )
    assert "trig" in generator.spec.description
