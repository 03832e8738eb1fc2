"""Compares each kernel of the llvm engine with PyTorch, for the host CPU and for AVX2 only."""

import pytest
import torch
from torch.nn import functional as F

from meanflow_serve.engines.llvm import attention, gemm_configs, group_norm, memory
from meanflow_serve.engines.llvm.cpu_target import get_cpu_target
from meanflow_serve.engines.llvm.expressions import ACCUMULATOR, Expression
from meanflow_serve.engines.llvm.formats import FORMATS, HEADER_ROWS
from meanflow_serve.engines.llvm.gemm import GemmKernel
from meanflow_serve.engines.llvm.tiling import GemmConfig, GemmShape, GemmTiling

pytestmark = pytest.mark.avx2

X, Y, Z = (Expression("operand", (i,)) for i in range(3))


@pytest.fixture(params=[None, "AVX2"], ids=["native", "avx2"])
def target(request):
    torch.manual_seed(0)
    return get_cpu_target(request.param)


def compute_snr(actual, expected):
    return float(10 * torch.log10(expected.square().mean() / (actual - expected).square().mean()))


def make_kernel(target, format, tile, shape, weight, bias=None, prologue=X, epilogue=ACCUMULATOR):
    format = "int7" if format == "int8" and not target.has_vnni else format
    tiling = GemmTiling(shape, GemmConfig(format, tile), target)
    channel_axis = -3 if weight.ndim == 4 else -1
    return GemmKernel(tiling, tiling.pack_weights(weight, bias), channel_axis, prologue, epilogue)


def run_linear(target, format, x, weight):
    return make_kernel(target, format, 1, GemmShape(1, x.shape[1], *weight.shape[::-1]), weight)(x)


@pytest.mark.parametrize(
    ("format", "tile", "upsamples", "min_snr"),
    [
        ("fp32", 1, False, 120),
        ("fp32", 2, True, 120),
        ("fp32", 4, True, 110),
        ("fp32", 6, False, 105),
        ("int16", 4, False, 66),
        ("int16", 6, True, 54),
        ("int8", 2, False, 33),
    ],
)
def test_convolution_with_partial_tiles(target, format, tile, upsamples, min_snr):
    kernel_size = 3 if tile > 1 else 1
    x = torch.randn(1, 64, 7, 11)
    weight = torch.randn(48, 64, kernel_size, kernel_size)
    bias = torch.randn(48)
    expected = F.conv2d(F.interpolate(F.silu(x), None, 1 + upsamples), weight, bias, padding="same")
    residual = torch.randn_like(expected)
    shape = GemmShape(*expected.shape[2:], 64, 48, kernel_size == 3, upsamples)
    expressions = Expression("silu", (X,)), Expression("add", (ACCUMULATOR, Y))
    actual = make_kernel(target, format, tile, shape, weight, bias, *expressions)(x, residual)
    assert compute_snr(actual - residual, expected) > min_snr


def test_output_is_independent_of_thread_count(target):
    """One thread uses private blocks, and five use shared blocks."""
    x, weight = torch.randn(1, 32, 61, 70), torch.randn(3, 32, 3, 3)
    original_thread_count, results = torch.get_num_threads(), []
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            results.append(
                make_kernel(target, "int16", 4, GemmShape(61, 70, 32, 3, True), weight)(x)
            )
    finally:
        torch.set_num_threads(original_thread_count)
    assert torch.equal(*results)
    assert compute_snr(results[0], F.conv2d(x, weight, padding=1)) > 66


@pytest.mark.slow
@pytest.mark.parametrize("format", ["int16", "int8"])
def test_integer_formats_neither_overflow_nor_clip(target, format):
    """A row that is parallel to a column has the maximum possible dot product."""
    x = torch.cat([torch.ones(1, 4096), torch.eye(4096)[:1], torch.randn(14, 4096).sign()])
    x = torch.cat([x, -1e6 * x, 1e-6 * x])
    actual, expected = run_linear(target, format, x[None], x[:16])[0], x @ x[:16].T
    assert min(map(compute_snr, actual, expected)) > 35


def test_int7_weights_do_not_saturate_without_vnni():
    """Inputs reach 255, and `vpmaddubsw` adds two products in 16 bits."""
    words = FORMATS["int7"].pack_weights(torch.randn(2000, 256))[:, HEADER_ROWS:]
    pairs = words.contiguous().view(torch.int8).int().unflatten(1, (-1, 2))
    assert 255 * max(pairs.clamp(min=0).sum(2).max(), -pairs.clamp(max=0).sum(2).min()) < 2**15
    assert pairs.float().std() > 28  # plain 7-bit weights would have 21


@pytest.mark.parametrize("format", ["fp32", "int16", "int8"])
def test_nan_and_infinity_propagate_only_within_their_rows(target, format):
    x = torch.randn(1, 4, 512)
    x[0, 0, 300], x[0, 1, 5], x[0, 2] = torch.nan, torch.inf, 0
    actual = run_linear(target, format, x, torch.randn(16, 512))[0]
    assert actual.isfinite().any(1).tolist() == [False, False, True, True]
    assert actual[2].abs().max() < 1e-10


def test_hadamard_rotation_spreads_outlier_channel(target):
    x, weight = torch.randn(1, 50, 256), torch.randn(64, 256)
    x[..., 7], weight[:, 7] = 40, 0  # without the rotation, this would leave 21 dB
    assert compute_snr(run_linear(target, "int8", x, weight), x @ weight.T) > 27


@pytest.mark.parametrize(("queries", "keys", "head_dim"), [(53, 53, 64), (64, 19, 72)])
def test_attention_matches_pytorch(target, queries, keys, head_dim):
    q, k, v = (3 * torch.randn(1, n, 3, head_dim).transpose(1, 2) for n in (queries, keys, keys))
    spec = attention.AttentionSpec(3, queries, keys, head_dim, 0.2, (X, Y, Z), target)
    run_kernel = attention.AttentionKernel(spec)
    assert (
        compute_snr(run_kernel(q, k, v), F.scaled_dot_product_attention(q, k, v, scale=0.2)) > 100
    )
    k[0, 1, 2, 3] = torch.nan
    assert run_kernel(q, k, v).isnan().all(3).all(2).tolist() == [[False, True, False]]


def test_group_norm_is_stable_with_large_mean(target):
    x, weight, bias = 500 + torch.randn(1, 48, 12, 10), torch.randn(48), torch.randn(48)
    spec = group_norm.GroupNormSpec(12, 10, 48, 4, 1e-6)
    gain, shift = group_norm.GroupNormKernel(spec, target)(x, weight, bias)
    expected = F.group_norm(x.double(), 4, weight.double(), bias.double(), 1e-6)
    assert compute_snr(x * gain + shift, expected) > 80


def test_buffer_is_reused_only_after_last_view_is_freed():
    def allocate_tensor():
        return memory.allocate_tensor(memory.MIN_POOLED_WORDS, (3, 1234), (1234, 1))

    view = allocate_tensor()[0]
    address = view.data_ptr()
    assert allocate_tensor().data_ptr() != address
    del view
    assert allocate_tensor().data_ptr() == address


def test_cost_model_selects_small_tiles_for_small_images():
    def select_tile_size(image_size):
        shape = GemmShape(image_size, image_size, 256, 256, True)
        return gemm_configs.select_fastest_tiling(shape, "int16").config.tile

    assert select_tile_size(4) < select_tile_size(256) == 6
