"""User-defined networks: `wrap` and FILE.py:FUNCTION."""

import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

import meanflow_serve
from meanflow_serve import MeanFlowError, wrap
from meanflow_serve.export.fingerprint import compute_content_digest
from meanflow_serve.export.rewrites.exact import apply_exact_rewrites
from meanflow_serve.export.rewrites.fp16 import convert_to_fp16
from meanflow_serve.export.rewrites.layers import find_layers
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.fidelity import compute_min_psnr
from user_networks import make_edge_case_network

pytestmark = pytest.mark.slow

NOISE_SHAPE, CLASS_IDS_AND_SEEDS = (3, 8, 12), ([3, 0, 1], [5, 6, 7])


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.count = function, nn.Buffer(torch.zeros(()))
        self.labels = nn.Embedding(3, 1)

    def forward(self, z, r, t, class_id):
        return self.function(self, z, r, t, class_id)


@pytest.fixture(scope="module")
def wrapped_generator():
    return wrap(make_edge_case_network(), noise_shape=NOISE_SHAPE, class_names=["a", "b", "c", "d"])


@pytest.mark.parametrize("batch_size", [1, 2, 9])
def test_sample_matches_steps_of_original_network(wrapped_generator, batch_size):
    u = make_edge_case_network().eval()
    z = make_noise(range(batch_size), NOISE_SHAPE)
    class_id = torch.arange(batch_size) % 4
    x, ones = z, torch.ones(batch_size)
    for r, t in ((0.5, 1), (0, 0.5)):
        x = x - 0.5 * u(x.clone(), r * ones, t * ones, class_id)
    torch.testing.assert_close(wrapped_generator.sample(z, class_id, steps=2), x, atol=1e-4, rtol=0)


def test_decode_of_sample_matches_images(wrapped_generator, small_vae):
    latent_generator = wrap(
        make_edge_case_network(channels=4), (4, 4, 6), num_classes=4, vae=small_vae, noise_scale=2
    )
    assert (
        latent_generator.spec.latents.scale == 0.18215
        and "latent_scale" in latent_generator.spec.assumed
    )
    for generator in (wrapped_generator, latent_generator):
        x = generator.sample(
            make_noise(CLASS_IDS_AND_SEEDS[1], generator.noise_shape), CLASS_IDS_AND_SEEDS[0]
        )
        images = generator.decode(x)
        assert images.shape == (3, *generator.image_shape) and images.dtype == np.uint8
        assert compute_min_psnr(images, generator.images(*CLASS_IDS_AND_SEEDS)) > 70
    with pytest.raises(MeanFlowError, match=r"x must be \[N, 4, 4, 6\]"):
        latent_generator.decode(x[0])
    with pytest.raises(MeanFlowError, match="NaN"):
        latent_generator.decode(x * torch.nan)


def test_rewrites_find_subclassed_and_functional_layers(wrapped_generator):
    assert [
        len(find_layers(wrapped_generator, layer_type)) for layer_type in (nn.Conv2d, nn.GroupNorm)
    ] == [4, 1]
    rewritten = apply_exact_rewrites(wrapped_generator)
    expected = wrapped_generator.images(*CLASS_IDS_AND_SEEDS)
    assert compute_min_psnr(rewritten.images(*CLASS_IDS_AND_SEEDS), expected) > 70
    assert (
        40
        < compute_min_psnr(
            convert_to_fp16(rewritten, [0], [0]).images(*CLASS_IDS_AND_SEEDS), expected
        )
        < 70
    )


def test_wrap_copies_weights_as_float32():
    u = make_edge_case_network().bfloat16()
    generator = wrap(u, NOISE_SHAPE, num_classes=4)
    assert not u.training and u.stem.weight.dtype == torch.bfloat16
    generator = wrap(u.float(), NOISE_SHAPE, num_classes=4)
    before = generator.images(*CLASS_IDS_AND_SEEDS)
    for weight in u.parameters():
        nn.init.zeros_(weight)
    assert np.array_equal(generator.images(*CLASS_IDS_AND_SEEDS), before)


def test_wrap_accepts_unconditional_network_without_weights():
    class HalvingNetwork(nn.Module):
        def forward(self, z, r, t, class_id):
            return z / 2

    generator = wrap(HalvingNetwork(), (1, 2, 3))
    assert generator.num_classes == 1 and generator.images([0], [1]).shape == (1, 2, 3, 1)


@torch.library.custom_op("users::halve", mutates_args=())
def halve(z: torch.Tensor) -> torch.Tensor:
    return z / 2


halve.register_fake(torch.empty_like)

INVALID_FORWARDS = {
    "shape of z.*returned a tuple": lambda m, z, r, t, y: (z, z),
    r"shape of z.*returned .*\[7, 6, 8, 12\]": lambda m, z, r, t, y: torch.cat([z, z], 1),
    "NaN or infinity": lambda m, z, r, t, y: z / 0,
    "failed on z.*IndexError.*\n.*m.labels": lambda m, z, r, t, y: z + m.labels(y + 1).sum(),
    "cannot be traced.*\n.*if t.max": lambda m, z, r, t, y: z if t.max() > 0 else -z,
    "cannot be traced.*size of the batch": lambda m, z, r, t, y: torch.stack(list(z)),
    "draws random numbers": lambda m, z, r, t, y: z * (torch.rand_like(z) > 1e-12),
    "not deterministic. Look for Python's": lambda m, z, r, t, y: z * (1 + random.getrandbits(20)),
    "not deterministic, since it mutates count": lambda m, z, r, t, y: z + 0 * m.count.add_(1),
    "mixes the rows of a batch": lambda m, z, r, t, y: z - z.mean(0),
    "mixes the rows": lambda m, z, r, t, y: z * t[0],
    "mixes the rows of": lambda m, z, r, t, y: z * t.max().item(),
    "mixes the": lambda m, z, r, t, y: z / z.shape[0],
    "custom operator users::halve": lambda m, z, r, t, y: halve(z),
}


@pytest.mark.parametrize("message", INVALID_FORWARDS)
def test_invalid_network_error_quotes_user_source_line(message):
    with pytest.raises(MeanFlowError, match=message) as raised:
        wrap(FunctionModule(INVALID_FORWARDS[message]), NOISE_SHAPE, num_classes=3)
    assert str(raised.value).splitlines()[1].startswith(f"{__file__}, line ")


def test_cross_row_error_quotes_offending_line():
    class CrossRowNetwork(nn.Module):
        def forward(self, z, r, t, class_id):
            z = z.tanh()
            z = z / z.std()
            return z.sin()

    with pytest.raises(MeanFlowError, match=r"line [0-9]+: z = z / z.std\(\)$"):
        wrap(CrossRowNetwork(), NOISE_SHAPE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"u": nn.Identity()}, r"called as u\(z, r, t, class_id\)"),
        ({"u": nn.Identity}, "an instance of nn.Module"),
        ({"noise_shape": (8, 12)}, "channels, height, width"),
        ({"noise_shape": 8}, "channels, height, width"),
        ({"noise_shape": (4, 8, 12)}, "needs a vae"),
        ({"latent_scale": 0.2}, "needs a vae"),
        ({"class_names": "cat"}, "list of strings"),
        ({"class_names": {"cat", "dog"}}, "list of strings"),
        ({"class_names": ["cat"], "num_classes": 2}, "there are 1 class_names"),
        ({"num_classes": 0}, "must be an integer"),
    ],
)
def test_wrap_rejects_invalid_arguments(arguments, message):
    with pytest.raises(MeanFlowError, match=message):
        wrap(**{"u": make_edge_case_network(), "noise_shape": NOISE_SHAPE} | arguments)


SCRIPT = """
import argparse, torch, meanflow_serve
from user_activation import activation
argparse.ArgumentParser().parse_args()

class Net(torch.nn.Module):
    def forward(self, z, r, t, class_id):
        return activation(z)

def make():
    print("loading")
    return meanflow_serve.wrap(Net(), noise_shape=(3, 4, 4))

def broken():
    return 1 / 0

def bare():
    return Net()

if __name__ == "__main__":
    raise SystemExit("training")
"""


@pytest.fixture
def write_script(tmp_path, monkeypatch):
    def write(directory="a", body="z.tanh()"):
        monkeypatch.setattr(sys, "path", sys.path[:])
        sys.modules.pop("user_activation", None)
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "user_activation.py").write_text(f"activation = lambda z: {body}")
        (tmp_path / directory / "model.py").write_text(SCRIPT)
        return tmp_path / directory / "model.py"

    return write


def test_digest_depends_on_computation_but_not_source_location(write_script):
    bodies = {"a": "z.tanh()", "moved": "(\n z.tanh())", "b": "z.sin()", "c": "z * 2", "d": "z * 3"}
    first, moved, *edited = (
        compute_content_digest(meanflow_serve.load(f"{write_script(*item)}:make"))
        for item in bodies.items()
    )
    assert first == moved and len({first, *edited}) == 4


def test_overrides_apply_to_script_function(write_script, capsys):
    generator = meanflow_serve.load(f"{(path := write_script())}:make", steps=2, rounding="down")
    assert (generator.spec.steps, generator.spec.rounding) == (2, "down")
    assert not capsys.readouterr().out
    for override in ({"weights": "ema"}, {"guidance": 2}, {"heads": 2}, {"split": 1}):
        with pytest.raises(MeanFlowError, match=f"--{min(override)}"):
            meanflow_serve.load(f"{path}:make", **override)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("", "model.py:FUNCTION"),
        (":other", "no function named other"),
        (":broken", "ZeroDivisionError.*\n.*model.py, line 15: return 1 / 0"),
        (":bare", "not a Net"),
        ("/gone.py:make", "gone.py does not exist"),
    ],
)
def test_load_reports_invalid_script_function(write_script, suffix, message):
    with pytest.raises(MeanFlowError, match=message):
        meanflow_serve.load(f"{write_script()}{suffix}")


def test_load_never_executes_code_from_hub_or_directory(write_script, monkeypatch):
    path = write_script(body="None; raise SystemExit('it ran')")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: path)
    for source in ("hf://owner/name/model.py:make", "hf://owner/name/model.py", path.parent):
        with pytest.raises(MeanFlowError, match=r"not a checkpoint|contains no"):
            meanflow_serve.load(source)
