"""Behavior of the published families that the conformance vectors do not cover."""

import argparse
import os
import shutil
from functools import partial

import msgpack
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import meanflow_serve
from conformance_cases import IMF_MEAN, IMF_STD, build_lazy_checkpoint, read_shallow_manifest
from helpers import get_error_message, run_meanflow
from meanflow_serve import MeanFlowError
from meanflow_serve.checkpoints.families import load_published_network
from meanflow_serve.checkpoints.files import read_checkpoint_file
from meanflow_serve.checkpoints.hub import fetch_checkpoint
from meanflow_serve.checkpoints.orbax import read_orbax
from meanflow_serve.checkpoints.overrides import Overrides
from meanflow_serve.export.fingerprint import compute_content_digest
from meanflow_serve.model.decoder import load_vae
from meanflow_serve.model.generator import to_pixels
from meanflow_serve.model.networks.layers import SelfAttention
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.spec import Guidance
from small_sit import add_prefix

pytestmark = pytest.mark.slow


@pytest.fixture
def load_model(small_vae):
    return partial(meanflow_serve.load, vae=str(small_vae))


def test_to_pixels_applies_rounding_mode():
    x = ((torch.tensor([10.25, 10.75]) - 127.5) / 127.5).view(1, 1, 1, 2)
    actual = [
        to_pixels(x, rounding).flatten().tolist() for rounding in ("half_even", "half_up", "down")
    ]
    assert actual == [[10, 11], [10, 11], [10, 10]]


def resize_state_dict(state, depth, sizes):
    """Returns an iMF or pMF state dict on the meta device, with dimensions mapped by `sizes`."""
    shapes = {key: [sizes.get(n, n) for n in tensor.shape] for key, tensor in state.items()}
    for key in [key for key in shapes if ".u_heads.0." in key]:
        shapes |= {key.replace(".0.", f".{i}."): shapes[key] for i in range(8)}
        rename_block = partial(key.replace, "u_heads.0")
        shapes |= {rename_block(f"shared_blocks.{i}"): shapes[key] for i in range(depth - 8)}
    return {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}


# Maps the dimensions of size B to those of sizes L and H.
B_TO_L, B_TO_H = {768: 1024, 2048: 2730}, {768: 1280, 2048: 3416, 64: 80, 128: 256}


@pytest.mark.parametrize(
    ("name", "depth", "sizes", "steps", "heads", "noise_scale", "guidance"),
    [
        ("iMF-M/2", 24, {}, 1, 12, 1, (10.5, 0.4, 0.6)),
        ("iMF-L/2", 32, B_TO_L, 1, 16, 1, (10.5, 0.4, 0.6)),
        ("iMF-XL/2", 48, B_TO_L, 1, 16, 1, (8, 0.42, 0.62)),
        ("iMF-XL/2", 48, B_TO_L, 2, 16, 1, (4, 0.36, 0.64)),
        ("pMF-L/16", 32, B_TO_L, 1, 16, 1, (7, 0.2, 0.7)),
        ("pMF-H/16", 48, B_TO_H, 1, 16, 2, (7, 0.2, 0.6)),
        ("pMF-B/32", 16, {16: 32}, 1, 12, 2, (6.5, 0.1, 0.7)),
        ("pMF-L/32", 32, B_TO_L | {16: 32}, 1, 16, 4, (7.5, 0.2, 0.6)),
        ("pMF-H/32", 48, B_TO_H | {16: 32}, 1, 16, 4, (5.5, 0.1, 0.6)),
    ],
)
def test_published_sizes_load_with_recommended_settings(
    get_published_checkpoint, name, depth, sizes, steps, heads, noise_scale, guidance
):
    path = get_published_checkpoint("imf-b2" if "iMF" in name else "pmf-b16")
    state = resize_state_dict(read_checkpoint_file(path), depth, sizes)
    if "pMF" in name:
        output_size, width = 3 * sizes.get(16, 16) ** 2, sizes.get(768, 768)
        head = "net.u_final_layer.linear._flax_linear."
        state[head + "weight"] = torch.empty(output_size, width, device="meta")
        state[head + "bias"] = torch.empty(output_size, device="meta")
    network, spec = load_published_network(state, "file", Overrides(steps=steps))
    assert (spec.description, spec.noise_scale) == (name, noise_scale)
    assert spec.guidance == Guidance(guidance[0], 0, *guidance[1:])
    assert "guidance" not in spec.assumed
    assert [m.heads for m in network.modules() if isinstance(m, SelfAttention)] == [heads] * depth
    assert network.shape[1] == {"2": 32, "16": 256, "32": 512}[name.split("/")[1]]


def test_noise_scale_multiplies_noise(get_published_checkpoint):
    baseline, scaled = (
        meanflow_serve.load(get_published_checkpoint("pmf-b16"), noise_scale=s) for s in (1, 4)
    )
    noise, class_id = make_noise([0], baseline.noise_shape), torch.tensor([3])
    assert scaled.sample(noise, class_id).equal(baseline.sample(4 * noise, class_id))


@pytest.mark.parametrize(
    ("case", "requested", "prefix"),
    [
        ("cifar-unet", None, "net_ema1"),
        ("cifar-unet", "net_ema2", "net_ema2"),
        ("cifar-unet", "raw", "net"),
    ],
)
def test_weights_option_selects_weight_set(load_in_memory_checkpoint, case, requested, prefix):
    generator = load_in_memory_checkpoint(read_shallow_manifest(case), weights=requested)
    content = build_lazy_checkpoint(read_shallow_manifest(case))
    stored = content["model"][f"{prefix}.map_layer0.bias"]()
    assert generator.spec.weights == prefix and generator.network.map_layer0.bias.equal(stored)


@pytest.mark.parametrize(
    ("case", "overrides", "message"),
    [
        ("sit-b4", {"guidance": 1.5}, r"trained with a fixed guidance of 3 on \[0, 1\]"),
        ("sit-b4", {"guidance_interval": (0, 0.5)}, "trained with a fixed guidance"),
        ("mf-b4-flax", {"guidance": 2}, "trained with a fixed guidance"),
        ("cifar-unet", {"guidance": 2}, "trained with a fixed guidance"),
        ("imf-b2", {"guidance": 0.5}, "must be at least 1"),
        ("imf-b2", {"guidance": float("nan")}, "positive and finite"),
        ("imf-b2", {"guidance_interval": (0.9, 0.1)}, "t_min <= t_max"),
        ("imf-b2", {"steps": 0}, "from 1 to"),
        ("imf-b2", {"weights": "raw"}, "no 'raw' weights"),
        ("sit-b4", {"weights": "best"}, "one of: ema, model"),
        ("pmf-b16", {"latent_scale": 0.2}, "pixel-space model"),
    ],
)
def test_load_rejects_unsupported_overrides(load_in_memory_checkpoint, case, overrides, message):
    with pytest.raises(MeanFlowError, match=message):
        load_in_memory_checkpoint(read_shallow_manifest(case), **overrides)


def test_override_removes_assumption(get_published_checkpoint, load_model):
    path = get_published_checkpoint("sit-b4")
    assert "0.18125" in load_model(path).spec.assumed["latent_scale"]
    assert load_model(path, latent_scale=0.18215, guidance=3).spec.assumed == {}


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        save_file,
        lambda state, path: torch.save(add_prefix("module._orig_mod.", state), path),
        lambda state, path: torch.save({"ema": add_prefix("module.", state)}, path),
        lambda state, path: torch.save({"state_dict": state, "args": argparse.Namespace()}, path),
        partial(torch.save, _use_new_zipfile_serialization=False),
    ],
)
def test_state_dict_loads_from_each_format(get_published_checkpoint, load_model, tmp_path, save):
    save(dict(read_checkpoint_file(get_published_checkpoint("sit-b4"))["ema"]), tmp_path / "model")
    torch.testing.assert_close(
        load_model(tmp_path / "model", latent_scale=0.18125).state_dict(),
        load_model(get_published_checkpoint("sit-b4")).state_dict(),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_files_load_as_float32(
    get_published_checkpoint, load_model, tmp_path, dtype
):
    state = read_checkpoint_file(get_published_checkpoint("imf-b2"))
    save_file({key: tensor.to(dtype) for key, tensor in state.items()}, tmp_path / "half")
    expected = {
        k: v.to(dtype).float()
        for k, v in load_model(get_published_checkpoint("imf-b2")).network.named_parameters()
    }
    torch.testing.assert_close(
        dict(load_model(tmp_path / "half").network.named_parameters()), expected
    )


def test_pmf_ignores_training_only_tensors(get_published_checkpoint, tmp_path):
    extra = {
        "net.rope_freqs": torch.zeros(2, dtype=torch.complex64),
        "net.v_heads.0.x": torch.ones(1),
    }
    path = get_published_checkpoint("pmf-b16")
    torch.save(read_checkpoint_file(path) | extra, tmp_path / "more.pt")
    digests = {compute_content_digest(meanflow_serve.load(p)) for p in (tmp_path / "more.pt", path)}
    assert len(digests) == 1


@pytest.mark.parametrize("case", ["imf-b2", "pmf-b16", "sit-b4"])
def test_errors_name_missing_mismatched_or_unexpected_tensors(get_published_checkpoint, case):
    state = read_checkpoint_file(get_published_checkpoint(case))
    state = {
        key: t.to("meta") for key, t in state.get("ema", state).items() if ".v_final" not in key
    }
    for key in state:
        for change in ({}, {key: torch.empty(3, 1, 1, 1, 5)}):
            with pytest.raises(MeanFlowError, match=key):
                rest = {k: v for k, v in state.items() if k != key}
                load_published_network(rest | change, "file", Overrides())
    with pytest.raises(MeanFlowError, match=r"net\.spare is unexpected"):
        load_published_network(state | {"net.spare": torch.zeros(1)}, "file", Overrides())


def test_orbax_loads_from_run_directory_zip_and_each_layout(
    get_published_checkpoint, load_model, tmp_path
):
    source = get_published_checkpoint("mf-b4-flax")
    expected = compute_content_digest(load_model(source))
    run_directory = tmp_path / "run"
    latest = shutil.copytree(source, run_directory / source.name)
    (run_directory / "checkpoint_999").mkdir()
    (run_directory / "checkpoint_999" / "_METADATA").write_text("{}")
    assert compute_content_digest(load_model(run_directory)) == expected
    archive = shutil.make_archive(tmp_path / "mf", "zip", tmp_path, "run")
    assert compute_content_digest(load_model(archive)) == expected
    assert compute_content_digest(load_model(run_directory, weights="raw")) != expected

    (latest / "checkpoint").unlink()
    assert compute_content_digest(load_model(latest)) == expected

    def encode_inline_array(read):
        array = read().numpy()
        return msgpack.ExtType(1, msgpack.packb((array.shape, "float32", array.tobytes())))

    tree = {"ema_params": read_orbax(source, source)["ema_params"]}
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "checkpoint").write_bytes(msgpack.packb(tree, default=encode_inline_array))
    assert compute_content_digest(load_model(tmp_path / "old")) == expected

    shutil.rmtree(latest / "ocdbt.process_0")
    with pytest.raises(MeanFlowError, match=r"ema_params\.net.*missing or corrupt"):
        load_model(latest)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "HTML page"),
        (np.int64(999).tobytes() + b'{"weight":', "truncated"),
    ],
)
def test_load_diagnoses_failed_downloads(tmp_path, content, message):
    (tmp_path / "iMF-B-2.pth").write_bytes(content)
    with pytest.raises(MeanFlowError, match=message):
        meanflow_serve.load(tmp_path / "iMF-B-2.pth")


def test_short_name_errors_report_url_or_valid_names(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    message = get_error_message(run_meanflow("export", "iMF-B/2", env=offline))
    assert "hf://Lyy0725/iMF/iMF-B-2.pth: Hugging Face is unreachable" in message
    with pytest.raises(MeanFlowError, match=r"short names are imf-b2.*pmf-h32"):
        fetch_checkpoint("imf-b3")


def test_guidance_override_is_applied_to_network(get_published_checkpoint, load_model):
    default, overridden = (
        load_model(get_published_checkpoint("imf-b2"), guidance=omega) for omega in (None, 2)
    )
    assert overridden.network.guidance == overridden.spec.guidance == Guidance(2, 0, 0.4, 0.65)
    assert default.network.guidance.omega == 8


def test_imf_latent_scaling_matches_reference(get_published_checkpoint, load_model, small_vae):
    z = make_noise([1], (4, 8, 8))
    expected = load_vae(str(small_vae)).decode(z * IMF_STD + IMF_MEAN).sample
    torch.testing.assert_close(
        load_model(get_published_checkpoint("imf-b2")).decoder(z), expected, rtol=0, atol=1e-4
    )


@pytest.fixture
def sit_state(get_published_checkpoint):
    state = read_checkpoint_file(get_published_checkpoint("sit-b4"))["ema"]
    return {key: tensor.to("meta") for key, tensor in state.items()}


@pytest.mark.parametrize(
    ("names", "requested", "message"),
    [
        (["first", "second"], None, "Cannot determine which weights"),
        (["model"], "ema", "no 'ema' weights"),
    ],
)
def test_load_rejects_ambiguous_weight_sets(sit_state, names, requested, message):
    with pytest.raises(MeanFlowError, match=message):
        load_published_network(
            dict.fromkeys(names, sit_state), "file", Overrides(weights=requested)
        )


def test_nested_weight_sets_are_selectable(sit_state):
    for requested, name in ((None, "ema"), ("unnamed", "unnamed")):
        _, spec = load_published_network(
            sit_state | {"ema": sit_state}, "file", Overrides(weights=requested)
        )
        assert spec.weights == name


def test_load_rejects_incompatible_vae(latent_checkpoint, small_vae, tmp_path):
    vae = load_vae(str(small_vae))
    type(vae).from_config(vae.config, latent_channels=8).save_pretrained(tmp_path / "wide")
    with pytest.raises(MeanFlowError, match="has 8 latent channels, and the model has 4"):
        meanflow_serve.load(latent_checkpoint, vae=str(tmp_path / "wide"))

    [path] = shutil.copytree(small_vae, tmp_path / "partial").glob("*.safetensors")
    tensors = {k: v.clone() for k, v in load_file(path).items() if k != "decoder.conv_out.bias"}
    save_file(tensors, path)
    with pytest.raises(MeanFlowError, match=r"lacks the tensor decoder\.conv_out\.bias"):
        meanflow_serve.load(latent_checkpoint, vae=str(path.parent))
