"""Any network that `wrap` accepts exports, and each CPU engine matches float32."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from meanflow_serve import MeanFlowError, wrap
from meanflow_serve.engines import EngineSetup, open_engine
from meanflow_serve.export.builder import EngineBuilder
from meanflow_serve.export.options import Candidate, ExportOptions
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.system.devices import Devices, get_cpu_precisions

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*weight_norm.*deprecated", "ignore:The tensor attr"
)

WIDTH, SHAPE = 32, (3, 4, 6)
ENGINES = ["openvino", "onnx", *["llvm"] * ("int16" in get_cpu_precisions())]


class FunctionBlock(nn.Module):
    """Calls `function(layer, h)` on features [N, WIDTH, H, W]."""

    def __init__(self, layer, function=lambda layer, h: layer(h)):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, h):
        return self.function(self.layer, h)


def apply_by_token(layer, h):
    return layer(h.flatten(2).mT).mT.reshape(h.shape)


def apply_attention(layer, h):
    return h + apply_by_token(lambda x: layer(x, x, x, need_weights=False)[0], h)


def apply_with_autocast(layer, h):
    with torch.autocast("cpu", torch.bfloat16):
        return layer(h)


def route_by_mask(layer, h):
    """Applies `layer` to a data-dependent number of rows."""
    routed, mask = h.clone(), h.mean((1, 2, 3)) > 0
    routed[mask] = layer(h[mask])
    return routed


def apply_complex_rotation(layer, h):
    """RoPE, as LLaMA writes it. `view_as_complex` needs a stride of 1 in the last axis."""
    pairs = torch.view_as_complex(h.mT.unflatten(3, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.polar(torch.ones(2), torch.arange(2.0))).flatten(3).mT


def repeat_activation(count, layer, h):
    for _ in range(count):
        h = h + 0.02 * F.silu(h)
    return layer(h)


def make_convolution(size=3, **options):
    return nn.Conv2d(WIDTH, WIDTH, size, padding="same", **options)


BLOCKS = {
    "3x3": make_convolution,
    "1x1": lambda: make_convolution(1, bias=False),
    "depthwise": lambda: make_convolution(5, groups=WIDTH),
    "dilated": lambda: make_convolution(dilation=2),
    "reflect": lambda: make_convolution(padding_mode="reflect"),
    "residual": lambda: FunctionBlock(
        nn.Conv2d(WIDTH, WIDTH, 3, 1, 1), lambda m, h: h + m(F.silu(h))
    ),
    "down and up": lambda: nn.Sequential(
        nn.Conv2d(WIDTH, WIDTH, 3, 2, 1),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(WIDTH, WIDTH, 3, 1, 1),
    ),
    "transposed": lambda: nn.Sequential(nn.AvgPool2d(2), nn.ConvTranspose2d(WIDTH, WIDTH, 4, 2, 1)),
    "pixel shuffle": lambda: nn.Sequential(
        nn.MaxPool2d(2), nn.Conv2d(WIDTH, 4 * WIDTH, 1), nn.PixelShuffle(2)
    ),
    "Conv1d": lambda: FunctionBlock(
        nn.Conv1d(WIDTH, WIDTH, 3, padding=1), lambda m, h: m(h.flatten(2)).view_as(h)
    ),
    "Conv3d": lambda: FunctionBlock(
        nn.Conv3d(1, 1, 3, padding=1), lambda m, h: m(h[:, None])[:, 0]
    ),
    "GroupNorm": lambda: nn.GroupNorm(8, WIDTH),
    "GroupNorm of [N, C]": lambda: FunctionBlock(
        nn.GroupNorm(4, WIDTH), lambda m, h: h * m(h.mean((2, 3)))[..., None, None].sigmoid()
    ),
    "BatchNorm": lambda: nn.BatchNorm2d(WIDTH),
    "InstanceNorm": lambda: nn.InstanceNorm2d(WIDTH, affine=True),
    "MLP": lambda: FunctionBlock(
        nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH)),
        apply_by_token,
    ),
    "RMSNorm": lambda: FunctionBlock(nn.RMSNorm(WIDTH), apply_by_token),
    "attention": lambda: FunctionBlock(
        nn.MultiheadAttention(WIDTH, 2, batch_first=True), apply_attention
    ),
    "activations": lambda: nn.Sequential(nn.LeakyReLU(), nn.Mish(), nn.PReLU(), nn.Dropout()),
    "autocast": lambda: FunctionBlock(make_convolution(), apply_with_autocast),
    "cast": lambda: FunctionBlock(
        make_convolution().bfloat16(), lambda m, h: m(h.type(torch.bfloat16))
    ),
    "complex": lambda: FunctionBlock(None, apply_complex_rotation),
    "mask": lambda: FunctionBlock(nn.Linear(SHAPE[2], SHAPE[2]), route_by_mask),
    "weight_norm": lambda: nn.utils.weight_norm(make_convolution()),
}


class ComposedNetwork(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.embedding, self.stem = nn.Embedding(3, WIDTH), nn.Conv2d(3, WIDTH, 3, padding=1)
        self.blocks, self.head = nn.Sequential(*blocks), nn.Conv2d(WIDTH, 3, 1)

    def forward(self, z, r, t, class_id):
        h = self.stem(z) + (self.embedding(class_id) * (t - r)[:, None])[..., None, None]
        for block in self.blocks:  # the skip keeps every block's effect visible in the image
            h = h + block(h) / 2
        return z - (self.head(h) / 2).tanh()


def trace_and_open_engine(builder, engine, directory):
    directory.mkdir(exist_ok=True)
    if not any(directory.iterdir()):
        builder.write_trace(Candidate(engine, "fp32", Devices()), directory, ([0], [0]))
    return open_engine(engine, directory, EngineSetup("fp32", "cpu", SHAPE, (1, 2)))


@pytest.mark.parametrize("seed", range(4))
def test_each_cpu_engine_matches_float32(seed, tmp_path):
    """Each pair of seeds uses every block once, in a random order."""
    names = random.Random(seed // 2).sample(list(BLOCKS), len(BLOCKS))[seed % 2 :: 2]
    torch.manual_seed(seed)
    u = ComposedNetwork([BLOCKS[name]() for name in names])
    generator = wrap(u.bfloat16() if seed > 1 else u, SHAPE, num_classes=3)
    builder = EngineBuilder(generator, tmp_path, ExportOptions())
    expected = generator.images([0, 1, 2], range(3))
    for engine in ENGINES:
        run_engine = trace_and_open_engine(
            builder, engine, tmp_path / ("llvm" if engine == "llvm" else "graph")
        )
        pixels, _ = run_engine(
            make_noise(range(3), SHAPE).numpy(), torch.arange(3)[:, None].numpy()
        )
        assert compute_min_psnr(pixels, expected) > 55, (engine, names)


def test_wrap_rejects_torch_cond_and_names_the_cause():
    block = FunctionBlock(None, lambda m, h: torch.cond(h.sum() > 0, torch.sin, torch.cos, [h]))
    with pytest.raises(MeanFlowError, match=r"uses PyTorch's cond.*torch\.where"):
        wrap(ComposedNetwork([block]), SHAPE, num_classes=3)


@pytest.mark.avx2
def test_fusion_handles_long_chain_of_shared_nodes(tmp_path):
    """Would not terminate if fusion took exponential time in the 240 repeats."""
    block = FunctionBlock(
        nn.Conv2d(WIDTH, WIDTH, 3, 1, 1), lambda m, h: repeat_activation(240, m, h / 99)
    )
    generator = wrap(ComposedNetwork([block]), SHAPE, num_classes=3)
    run_engine = trace_and_open_engine(
        EngineBuilder(generator, tmp_path, ExportOptions()), "llvm", tmp_path
    )
    pixels, _ = run_engine(make_noise([0], SHAPE).numpy(), torch.zeros(1, 1).long().numpy())
    assert compute_min_psnr(pixels, generator.images([0], [0])) > 55
