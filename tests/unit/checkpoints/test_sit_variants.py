"""Checkpoints with SiT's tensor names from other training settings or code bases."""

from argparse import Namespace

import numpy as np
import pytest
import torch

import meanflow_serve
from conformance_cases import read_manifest
from meanflow_serve import MeanFlowError
from meanflow_serve.protocol.spec import Guidance, Latents
from small_sit import assert_matches_reference, make_sit_weights, read_network


@pytest.fixture
def load_network(tmp_path):
    def save_and_read(state, args=None, **overrides):
        torch.save({"ema": state, "args": Namespace(**args or {})}, tmp_path / "ckpt.pt")
        return read_network(tmp_path / "ckpt.pt", **overrides)

    return save_and_read


def get_training_args(case):
    return read_manifest(case)["layout"]["args"]["$namespace"]


@pytest.mark.parametrize(
    ("row_count", "configured_count", "class_count", "is_assumed"),
    [
        (10, 10, 10, False),
        (10, np.int64(10), 10, False),
        (11, 10, 10, False),
        (1000, None, 1000, False),
        (1001, None, 1000, False),
        (1, None, 1, False),
        (11, None, 10, True),
        (11, 1000, 10, True),
    ],
)
def test_class_count_is_inferred_from_embedding_and_settings(
    load_network, row_count, configured_count, class_count, is_assumed
):
    state = make_sit_weights(class_row_count=row_count)
    network, spec = load_network(state, {"num_classes": configured_count})
    assert network.num_classes == len(spec.class_names) == class_count
    assert ("classes" in spec.assumed) == is_assumed
    assert_matches_reference(network, state, class_id=class_count - 1)


def test_head_count_assumption_is_reported_and_overridable(load_network, tmp_path, small_vae):
    state = make_sit_weights(width=384)
    network, spec = load_network(state, {"model": "SiT-S/2"})
    assert "6 heads" in spec.assumed["heads"] and "--heads" in spec.assumed["heads"]
    assert_matches_reference(network, state, heads=6)
    generator = meanflow_serve.load(
        tmp_path / "ckpt.pt", heads=12, latent_scale=0.18125, vae=str(small_vae)
    )
    assert "heads" not in generator.spec.assumed and "x12/" in generator.spec.description
    assert_matches_reference(generator.network, state, heads=12)
    assert_matches_reference(load_network(state, {"num_heads": 12})[0], state, heads=12)
    assert_matches_reference(load_network(state, {"num_heads": 12}, heads=3)[0], state, heads=3)


def test_load_rejects_invalid_head_count(load_network, pixel_checkpoint):
    with pytest.raises(MeanFlowError, match="5 heads do not divide"):
        load_network(make_sit_weights(), heads=5)
    with pytest.raises(MeanFlowError, match="positive integer"):
        meanflow_serve.load(pixel_checkpoint, heads=0)
    with pytest.raises(MeanFlowError, match="Omit --heads"):
        meanflow_serve.load(pixel_checkpoint, heads=4)
    assert meanflow_serve.load(pixel_checkpoint, heads=2).network.architecture.heads == 2


def test_fine_tuned_output_layer_drops_variance_channels(load_network):
    state = make_sit_weights(out_channels=8)
    assert_matches_reference(load_network(state, {"finetune": "SiT-XL-2-256.pt"})[0], state)


@pytest.mark.parametrize("vae", ["ema", "mse"])
def test_noamelata_sets_latent_scale_rounding_and_guidance(load_network, vae):
    _, spec = load_network(make_sit_weights(), get_training_args("noamelata") | {"vae": vae})
    assert spec.latents == Latents(f"stabilityai/sd-vae-ft-{vae}", 0.18215)
    assert (spec.rounding, spec.guidance) == ("half_up", Guidance(3.0))


@pytest.mark.parametrize("method", ["esc", "meanflow"])
def test_esc_linear_path_uses_sit_port_conventions(load_network, method):
    state = make_sit_weights() | {"logvar_linear.weight": torch.ones(1, 64)}
    _, spec = load_network(state, get_training_args("esc") | {"model_name": method})
    assert (spec.latents.scale, spec.rounding) == (0.18125, "down")
    assert spec.guidance == Guidance(1.0, 0.5)


@pytest.mark.parametrize(
    ("method", "path_type"),
    [("esc", "cosine"), ("meanflow", "cosine"), ("scm", "cosine"), ("imm", "linear")],
)
def test_esc_rejects_unsupported_method_or_path(load_network, method, path_type):
    with pytest.raises(MeanFlowError, match=f"as {method} on the {path_type} path"):
        load_network(
            make_sit_weights(),
            get_training_args("esc") | {"model_name": method, "path_type": path_type},
        )


def test_sit_port_ignores_path_type(load_network):
    args = get_training_args("sit-b4") | {"path_type": "cosine", "model_name": "my run"}
    assert_matches_reference(load_network(make_sit_weights(), args)[0], make_sit_weights())


def test_load_reports_different_architecture(load_network):
    """Uses the tensor names of haidog-yaqub/MeanFlow."""
    state = make_sit_weights() | {"blocks.0.attn.q_norm.weight": torch.ones(64)}
    state["y_embedder.embedding.weight"] = state.pop("y_embedder.embedding_table.weight")
    with pytest.raises(
        MeanFlowError, match=r"different architecture.*\n.*custom network.*docs/models.md"
    ):
        load_network(state)
