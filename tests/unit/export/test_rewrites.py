import pytest
import torch
from torch import nn
from torch.nn import functional as F

import meanflow_serve
from meanflow_serve.export.rewrites import traced_conditioning
from meanflow_serve.export.rewrites.exact import (
    DecomposedGroupNorm,
    FoldedGenerator,
    FoldedUpsampling,
    apply_exact_rewrites,
)
from meanflow_serve.export.rewrites.fp16 import Fp16Layer, convert_to_fp16
from meanflow_serve.export.rewrites.layers import find_layers
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.fidelity import compute_min_psnr


def test_folded_conditioning_is_exact(generator):
    noise, classes = make_noise(range(7), generator.noise_shape), torch.arange(7)
    torch.testing.assert_close(
        FoldedGenerator(generator).sample(noise, classes), generator.sample(noise, classes)
    )


class ConditionedNetwork(nn.Module):
    """`time` and `scale` can be folded. `tokens` cannot, since its first axis is not the batch."""

    def __init__(self):
        super().__init__()
        self.labels, self.conv = nn.Embedding(70, 8), nn.Conv2d(3, 3, 3, padding=1)
        self.time, self.scale, self.tokens = nn.Linear(2, 8), nn.Linear(8, 3), nn.Linear(4, 3)

    def forward(self, z, r, t, class_id):
        c = self.time(torch.stack([r, t], 1)) + self.labels(class_id) + z.new_ones(len(z), 1)
        shift = self.tokens(c.view(-1, 2, 4).transpose(0, 1)).sum(0)
        return self.conv(z * self.scale(c.tanh())[..., None, None] + shift[..., None, None])


@pytest.mark.slow
def test_wrapped_conditioning_is_folded_exactly_unless_table_is_too_large(monkeypatch):
    generator = meanflow_serve.wrap(ConditionedNetwork(), noise_shape=(3, 4, 4), num_classes=70)
    folded = FoldedGenerator(generator)
    assert [len(find_layers(model, nn.Linear)) for model in (generator, folded)] == [3, 1]
    noise, classes = make_noise(range(5), generator.noise_shape), [69, 0, 64, 63, 7]
    torch.testing.assert_close(folded.sample(noise, classes), generator.sample(noise, classes))
    monkeypatch.setattr(traced_conditioning, "TABLE_SIZE_ALLOWANCE", 0)
    assert len(find_layers(FoldedGenerator(generator), nn.Linear)) == 3


@pytest.mark.parametrize("size", [(1, 1), (4, 4), (3, 5)])
def test_folded_upsampling_is_exact_including_borders(size):
    conv, x = nn.Conv2d(3, 5, 3, padding=1).double(), torch.randn(2, 3, *size).double()
    torch.testing.assert_close(FoldedUpsampling(conv)(x), conv(F.interpolate(x, scale_factor=2)))


@pytest.mark.parametrize("shape", [(2, 12, 5, 3), (1, 12, 7)])
def test_decomposed_group_norm_is_exact(shape):
    norm, x = nn.GroupNorm(4, 12, 1e-3).double(), 3 + torch.randn(shape).double()
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    torch.testing.assert_close(DecomposedGroupNorm(norm)(x), norm(x))
    assert DecomposedGroupNorm(norm)(torch.full_like(x, 1e8 / 3)).isfinite().all()


def test_exact_rewrites_preserve_images_and_original_generator(latent_checkpoint):
    generator = meanflow_serve.load(latent_checkpoint)
    model = apply_exact_rewrites(generator)
    assert find_layers(model, FoldedUpsampling) and not find_layers(model, nn.GroupNorm)
    assert not find_layers(generator, FoldedUpsampling, DecomposedGroupNorm)
    assert compute_min_psnr(model.images([0, 6], [1, 2]), generator.images([0, 6], [1, 2])) > 65


def test_fp16_conversion_skips_overflowing_layers(latent_checkpoint):
    generator = meanflow_serve.load(latent_checkpoint)
    generator.decoder.decoder.conv_in.weight.mul_(1e5)
    generator.network.blocks[1].attention.qkv.weight[:64].mul_(300)
    fp16_generator = convert_to_fp16(generator, [0, 1], [0, 1])
    assert not isinstance(fp16_generator.decoder.decoder.conv_in, Fp16Layer)
    assert not isinstance(fp16_generator.network.blocks[1].attention.attend, Fp16Layer)
    assert isinstance(fp16_generator.network.blocks[0].attention.attend, Fp16Layer)
    assert isinstance(fp16_generator.decoder.decoder.conv_out, Fp16Layer)
    assert fp16_generator.images([3], [7]).std() > 1
    assert {p.dtype for p in generator.parameters()} == {torch.float32}


def test_overflow_after_calibration_clears_finite_flag(latent_checkpoint):
    fp16_generator = convert_to_fp16(meanflow_serve.load(latent_checkpoint), [0], [0])
    noise = make_noise([1, 2], fp16_generator.noise_shape) * torch.tensor([1, 1e6]).view(2, 1, 1, 1)
    assert fp16_generator(noise, torch.tensor([[0], [0]]))[1].flatten().tolist() == [True, False]
