"""Compares the custom GPU kernels with PyTorch's float32, on layers with unaligned sizes."""

import pytest
import torch
from torch import nn
from torch.export.passes import move_to_device_pass
from torch.nn import functional as F

from meanflow_serve import wrap
from meanflow_serve.engines.gpu.configs import (
    DIRECT_CONFIG,
    WINOGRAD_CONFIG,
    KernelConfig,
    read_configs,
)
from meanflow_serve.export import parity
from meanflow_serve.export.builder import EngineBuilder
from meanflow_serve.export.options import Candidate, ExportOptions
from meanflow_serve.export.rewrites.exact import fold_conditioning
from meanflow_serve.export.rewrites.fp16 import Fp16Layer, convert_to_fp16
from meanflow_serve.export.trace import write_program
from meanflow_serve.model.fx_graph import canonicalize_graph, get_op_name
from meanflow_serve.model.networks.dit import Architecture, DiT
from meanflow_serve.model.noise import make_noise
from meanflow_serve.model.synthetic import make_random_generator
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.system.devices import resolve_devices
from user_networks import make_edge_case_network, wrap_single_block_network

pytestmark = pytest.mark.gpu


class ConvolutionBlock(nn.Module):
    """Runs `function(self, x, y)`, and then a GroupNorm that consumes the fused statistics."""

    def __init__(self, function, in_channels, out_channels, kernel_size=3, **settings):
        super().__init__()
        self.function = function
        self.norm, self.after = nn.GroupNorm(32, in_channels), nn.GroupNorm(8, out_channels)
        for weight in self.parameters():
            nn.init.normal_(weight)
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, **{"padding": kernel_size // 2} | settings
        )

    def forward(self, x, y):
        result = self.function(self, x, y)
        return result, self.after(result)


def apply_norm_silu_conv(m, x, y):
    return m.conv(F.silu(m.norm(x)))


def apply_upsampling_conv(m, x, y):
    return m.conv(F.interpolate(x, scale_factor=2.0))


def apply_attention(m, x, y):
    q = m.conv(x).flatten(2).mT[:, None]
    return F.scaled_dot_product_attention(q, q.flip(2), q)[:, 0].mT.unflatten(2, x.shape[2:])


FUNCTIONS = {
    "plain": lambda m, x, y: m.conv(x),
    "block": apply_norm_silu_conv,
    "residual": lambda m, x, y: (y + apply_norm_silu_conv(m, x, y)) / 1.5,
    "shifted": lambda m, x, y: (apply_norm_silu_conv(m, x, y) + y[:, :, :1, :1]) * 0.7,
    "scaled, then added": lambda m, x, y: apply_norm_silu_conv(m, x, y) * 0.7 + y,
    "added twice": lambda m, x, y: apply_norm_silu_conv(m, x, y) + y + y,
    "added with alpha": lambda m, x, y: torch.add(apply_norm_silu_conv(m, x, y), y, alpha=2),
    "added to a row": lambda m, x, y: apply_norm_silu_conv(m, x, y) + y[:, :, :1],
    "added to itself": lambda m, x, y: (z := apply_norm_silu_conv(m, x, y)) + z,
    "used twice": lambda m, x, y: ((z := apply_norm_silu_conv(m, x, y)) + y) * z,
    "norm alone": lambda m, x, y: m.conv(m.norm(x)),
    "upsampled": apply_upsampling_conv,
    "norm, then upsampled": lambda m, x, y: apply_upsampling_conv(m, F.silu(m.norm(x)), y),
}


def check_fusion(
    function,
    in_channels,
    out_channels,
    config=DIRECT_CONFIG,
    input_scale=1.0,
    half=True,
    **settings,
):
    """Compares the fused layers with float32, and returns the remaining operations' names."""
    from meanflow_serve.engines.gpu.lowering import fuse_gpu_kernels

    torch.manual_seed(0)
    layers = ConvolutionBlock(function, in_channels, out_channels, **settings).eval()
    device = resolve_devices("cuda").primary_device
    x, y = (
        (torch.randn(3, channels, 5, 10) + 1) * input_scale
        for channels in (in_channels, out_channels)
    )
    with torch.no_grad():
        expected = layers(x, y)
        layers.conv = Fp16Layer(layers.conv) if half else layers.conv
        dynamic_shapes = ({0: torch.export.Dim.AUTO},) * 2
        program = torch.export.export(layers, (x[:2], y[:2]), dynamic_shapes=dynamic_shapes)
        fused = fuse_gpu_kernels(
            canonicalize_graph(move_to_device_pass(program, device)), lambda shape: (config, config)
        )
        results = fused(x.to(device), y.to(device))
    for result, reference in zip(results, expected, strict=True):
        assert result.dtype == reference.dtype
        assert (result.cpu() - reference).abs().max() < 0.02 * reference.abs().max()
        assert (result.cpu() - reference).norm() < 0.005 * reference.norm()
    return set(map(get_op_name, fused.graph.nodes))


@pytest.fixture(params=[DIRECT_CONFIG, WINOGRAD_CONFIG], ids=["direct", "winograd"])
def config(request):
    return request.param


@pytest.mark.parametrize("name", FUNCTIONS)
def test_convolution_fuses_prologue_and_epilogue(name, config):
    remaining_ops = check_fusion(FUNCTIONS[name], 32, 64, config)
    assert not remaining_ops & {"conv2d", "group_norm", "silu", "upsample_nearest2d"}


def test_every_autotuned_block_size_is_correct(config):
    for block in config.block_options[1:]:
        check_fusion(FUNCTIONS["residual"], 64, 256, KernelConfig(config.winograd, block, block))


def test_groups_and_channels_need_not_be_powers_of_two(config):
    assert "conv2d" not in check_fusion(FUNCTIONS["residual"], 96, 160, config, bias=False)


@pytest.mark.parametrize("name", ["plain", "upsampled"])
def test_largest_allowed_activations_do_not_overflow(name, config):
    check_fusion(FUNCTIONS[name], 32, 32, config, input_scale=1600)


@pytest.mark.parametrize(
    "settings",
    [{"stride": 2}, {"padding": 0}, {"groups": 2}, {"kernel_size": 5}, {"half": False}],
    ids=str,
)
def test_unsupported_convolutions_stay_in_pytorch(settings):
    assert "conv2d" in check_fusion(apply_norm_silu_conv, 32, 32, **settings)


def test_attention_with_large_head_dim_becomes_gemms():
    assert not check_fusion(apply_attention, 32, 288, kernel_size=1) & {
        "conv2d",
        "scaled_dot_product_attention",
    }


def make_latent_generator():
    pytest.importorskip("diffusers")
    return make_random_generator(
        "SiT", lambda: DiT(Architecture(64, 1, 2, 2, 4, side=4), 10), (32, 32)
    )


def make_wrapped_generator():
    pytest.importorskip("pydantic")
    return wrap(make_edge_case_network(), (3, 4, 6), num_classes=4)


@pytest.mark.parametrize("make_generator", [make_latent_generator, make_wrapped_generator])
def test_fused_generator_matches_float32(make_generator, tmp_path):
    from meanflow_serve.engines.gpu.lowering import fuse_gpu_kernels

    generator, device = make_generator(), resolve_devices("cuda").primary_device
    write_program(convert_to_fp16(fold_conditioning(generator), [0], [0]), tmp_path / "model.pt2")
    program = canonicalize_graph(
        move_to_device_pass(torch.export.load(tmp_path / "model.pt2"), device)
    )
    fused = fuse_gpu_kernels(program, lambda shape: (WINOGRAD_CONFIG, DIRECT_CONFIG))
    noise, class_id = make_noise([1], generator.noise_shape), torch.tensor([[2]])
    pixels = fused(noise.to(device), class_id.to(device))[0].cpu().numpy()
    assert compute_min_psnr(pixels, generator.images([2], [1])) > 45
    assert any(node.op == "call_module" for node in fused.graph.nodes)


def test_kernels_run_under_torch_compile_with_dynamic_batch(monkeypatch):
    from meanflow_serve.engines.gpu import lowering

    def fuse_and_compile(*arguments, fuse=lowering.fuse_gpu_kernels):
        fused = fuse(*arguments)
        fused.compile(fullgraph=True, dynamic=True)
        return fused

    monkeypatch.setattr(lowering, "fuse_gpu_kernels", fuse_and_compile)
    check_fusion(FUNCTIONS["norm, then upsampled"], 32, 32, WINOGRAD_CONFIG)


def test_export_autotunes_kernels_and_passes_parity_check(tmp_path, monkeypatch):
    pytest.importorskip("pydantic")
    monkeypatch.setattr(parity, "MAX_SAMPLE_COUNT", 8)
    builder = EngineBuilder(wrap_single_block_network(), tmp_path, ExportOptions(max_batch=2))
    built = builder.build(Candidate("torch", "fp16", resolve_devices("cuda"), custom_kernels=True))
    assert built.parity.min_psnr > 50 and len(read_configs(built.directory)[1]) == 1
