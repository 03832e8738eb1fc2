"""Family-specific settings of DMF, SoFlow, FD-Loss, AlphaFlow and iMF for diffusers."""

import math
from argparse import Namespace

import pytest
import torch

import meanflow_serve
from conformance_cases import (
    build_lazy_checkpoint,
    read_manifest,
    read_shallow_manifest,
    write_checkpoint,
)
from meanflow_serve import MeanFlowError
from meanflow_serve.checkpoints.families import load_published_network
from meanflow_serve.checkpoints.hub import add_known_overrides
from meanflow_serve.checkpoints.overrides import Overrides
from meanflow_serve.protocol.spec import Guidance
from small_sit import make_sit_weights


@pytest.fixture
def load_network(tmp_path):
    def load_network(content, **overrides):
        return load_published_network(content, tmp_path / "ckpts" / "1.pt", Overrides(**overrides))

    return load_network


def make_dmf_weights(depth, log_variance=True):
    state = {key: x for key, x in make_sit_weights().items() if not key.startswith("r_embedder")}
    first_block_keys = [key for key in state if key.startswith("blocks.0.")]
    state |= {
        key.replace("0", str(i), 1): state[key] for key in first_block_keys for i in range(depth)
    }
    return state | ({"logvar_linear.weight": torch.ones(1, 256)} if log_variance else {})


@pytest.mark.parametrize(("depth", "split"), [(12, 8), (24, 16), (28, 20)])
def test_dmf_split_defaults_from_depth(load_network, depth, split):
    network, spec = load_network(make_dmf_weights(depth))
    assert network.split == split and "--split" in spec.assumed["split"]


def test_dmf_requires_split_for_possible_flow_model(load_network):
    weights = make_dmf_weights(12, log_variance=False)
    flow_run = {"ema": weights, "args": Namespace(dmf_depth=8, loss_type="sit", split=1)}
    for content in (weights, flow_run):
        with pytest.raises(MeanFlowError, match=r"cannot sample in one step.\n.*--split"):
            load_network(content)
    dmf_run = {"ema": weights, "args": Namespace(dmf_depth=5, loss_type="dmf")}
    assert (load_network(dmf_run)[0].split, load_network(dmf_run, split=7)[0].split) == (5, 7)
    assert (
        load_network(weights, split=7)[1].description
        != load_network(weights, split=8)[1].description
    )
    with pytest.raises(MeanFlowError, match="cannot be split after 13"):
        load_network(weights, split=13)
    assert add_known_overrides("DMF-XL/2-256", Overrides()).split == 20


def test_family_options_are_rejected_by_other_families(load_network, pixel_checkpoint):
    with pytest.raises(MeanFlowError, match="--split does not apply to SiT"):
        load_network(make_sit_weights(), split=1)
    with pytest.raises(MeanFlowError, match="--coefficients does not apply"):
        meanflow_serve.load(pixel_checkpoint, coefficients="trig")
    with pytest.raises(MeanFlowError, match="--rounding must be one of"):
        meanflow_serve.load(pixel_checkpoint, rounding="up")


def test_soflow_reads_coefficients_from_config_or_option(load_network, tmp_path):
    state = {f"network.{k.replace('r_emb', 's_emb')}": x for k, x in make_sit_weights().items()}
    euler, spec = load_network({"ema_model": state})
    assert "coefficients" in spec.assumed
    (tmp_path / "config.yaml").write_text("coefficient_type: Triangular # a comment\n")
    trig, spec = load_network({"ema_model": state})
    assert "coefficients" not in spec.assumed and "trig" in spec.description
    assert type(load_network({"ema_model": state}, coefficients="euler")[0]) is type(euler)

    z, r, t = torch.randn(1, *euler.shape), torch.tensor([0.25]), torch.tensor([0.75])
    inputs, angle = (z, r, t, torch.tensor([1])), math.pi / 4
    expected = math.cos(angle) * z - math.sin(angle) * euler(*inputs)
    torch.testing.assert_close(z - 0.5 * trig(*inputs), expected)


def test_fd_loss_defaults_to_raw_weights(load_network):
    content = build_lazy_checkpoint(read_shallow_manifest("fd-pmf"))
    _, spec = load_network(content)
    assert spec.weights == "model" and "weights" not in spec.assumed
    assert load_network(content, weights=(name := "model_ema.shadows.edm_500"))[1].weights == name
    assert load_network(content["model"])[1].guidance == Guidance(8.5, 0, 0.1, 0.7)


def test_alphaflow_loads_without_null_class_and_with_per_channel_statistics(load_network):
    content = build_lazy_checkpoint(read_shallow_manifest("alphaflow"))
    assert load_network(content)[1].guidance == Guidance(1, 0.5)
    embedding_key = "model.y_embedder.embedding_table.weight"
    content["ema"] |= {
        embedding_key: content["ema"][embedding_key]()[:1000],
        "autoencoder_mean": torch.arange(4.0).view(1, 4, 1, 1),
        "autoencoder_var": torch.full((1, 4, 1, 1), 9.0),
    }
    network, spec = load_network(content)
    assert network.num_classes == 1000
    assert (spec.latents.scale, spec.latents.mean, spec.latents.std) == (1, (0, 1, 2, 3), (3,) * 4)
    content["cfg"]["model"]["precond"] = "edm"
    with pytest.raises(MeanFlowError, match="precond is edm"):
        load_network(content)


@pytest.mark.slow
def test_imf_diffusers_ignores_vae_directory_and_accepts_both_key_styles(
    load_network, tmp_path, small_vae
):
    directory = write_checkpoint(read_shallow_manifest("imf-diffusers"), tmp_path)
    (directory / "vae").symlink_to(small_vae)
    assert meanflow_serve.load(directory, vae=str(small_vae)).spec.description == "iMF-768x2/2"
    state = build_lazy_checkpoint(read_manifest("imf-b2"))
    _, spec = load_network({key.removeprefix("net."): x for key, x in state.items()})
    assert spec.description == "iMF-B/2"
