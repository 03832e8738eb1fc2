"""The llvm engine on whole models: fusion, quantization and serving."""

from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from diffusers import AutoencoderTiny
from torch import nn
from torch.nn import functional as F

from helpers import load_exported_engine
from meanflow_serve import MeanFlowError
from meanflow_serve.clients import Client
from meanflow_serve.engines.llvm.cpu_target import get_cpu_target
from meanflow_serve.engines.llvm.gemm_configs import (
    read_gemm_configs,
    select_fastest_tiling,
    write_gemm_configs,
)
from meanflow_serve.engines.llvm.gemm_layers import find_gemm_layers
from meanflow_serve.engines.llvm.graph_rewrites import rewrite_for_kernels
from meanflow_serve.engines.llvm.lowering import fuse_cpu_kernels
from meanflow_serve.engines.llvm.program import FusedProgram
from meanflow_serve.engines.llvm.tiling import GemmConfig
from meanflow_serve.export import exporter, parity, sample_generation
from meanflow_serve.export.builder import EngineBuilder
from meanflow_serve.export.exporter import export
from meanflow_serve.export.fingerprint import compute_content_digest
from meanflow_serve.export.options import Candidate, ExportOptions, list_candidates
from meanflow_serve.export.quantization import search
from meanflow_serve.export.rewrites.exact import fold_conditioning
from meanflow_serve.export.validation_run import PrecisionBreakdown
from meanflow_serve.model.fx_graph import canonicalize_graph, get_op_name
from meanflow_serve.model.networks.dit import Architecture, DiT
from meanflow_serve.model.networks.token_dit import TokenDiT, TokenDiTArchitecture
from meanflow_serve.model.networks.unet import UNet
from meanflow_serve.model.synthetic import make_random_generator
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.system.devices import Devices
from support.harness import decode_image, run_server

pytestmark = pytest.mark.avx2


def run_fused(module, *inputs):
    """Returns the fused program's output, and a count of its operations by name."""
    program = canonicalize_graph(torch.export.export(module.eval().requires_grad_(False), inputs))
    rewrite_for_kernels(program)
    configs = {
        layer.weight_name: select_fastest_tiling(layer.shape, "fp32").config
        for layer in find_gemm_layers(program)
    }
    program = fuse_cpu_kernels(program, configs, get_cpu_target())
    outputs = FusedProgram.from_module(program).create_function()(*inputs)
    output = outputs[0] if len(outputs) == 1 else outputs
    return output, Counter(map(get_op_name, program.graph.nodes))


@pytest.mark.parametrize(
    ("network", "vae_widths"),
    [
        (lambda: DiT(Architecture(288, 2, 4, 2, 4, 10), 3), (32, 64)),  # heads of 72, as in XL
        (lambda: TokenDiT(TokenDiTArchitecture(128, 2, 64, 96, 8, 3, 24, bottleneck=32), 3), ()),
        (UNet, ()),
    ],
    ids=["latent DiT", "pMF", "U-Net"],
)
def test_fused_program_matches_eager_for_each_family(network, vae_widths):
    generator = fold_conditioning(make_random_generator("test", network, vae_widths))
    inputs = torch.randn(1, *generator.noise_shape), torch.tensor([[generator.num_classes - 1]])
    (pixels, finite), op_counts = run_fused(generator, *inputs)
    assert finite.all() and compute_min_psnr(pixels.numpy(), generator(*inputs)[0].numpy()) > 70
    assert not {"layer_norm", "rms_norm", "scaled_dot_product_attention", "gelu"} & set(op_counts)
    assert (
        not op_counts["upsample_nearest2d"] and op_counts["linear"] <= 1 and op_counts["gemm"] > 8
    )


def test_tiny_decoder_is_fused():
    decoder, z = AutoencoderTiny().decoder, torch.randn(1, 4, 5, 5)
    image, op_counts = run_fused(decoder, z)
    torch.testing.assert_close(image, decoder(z), atol=1e-4, rtol=0)
    assert op_counts["conv2d"] == 1 and not op_counts["upsample_nearest2d"]


@pytest.mark.parametrize(
    ("kernel_size", "stride", "padding", "bias"),
    [(3, 2, 0, True), (3, 2, 1, False), (1, 2, 0, True), ((4, 2), (3, 2), (2, 1), True)],
)
def test_strided_convolution_is_fused(kernel_size, stride, padding, bias):
    conv, x = nn.Conv2d(32, 48, kernel_size, stride, padding, bias=bias), torch.randn(1, 32, 9, 14)
    actual, op_counts = run_fused(conv, x)
    torch.testing.assert_close(actual, conv(x), atol=1e-4, rtol=0)
    assert (op_counts["gemm"], op_counts["conv2d"]) == (1, 0)


def test_group_norm_of_tokens_is_fused():
    norm, x = nn.GroupNorm(4, 32), 2 + torch.randn(1, 21, 32).mT
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    actual, op_counts = run_fused(norm, x)
    torch.testing.assert_close(actual, norm(x), atol=1e-4, rtol=0)
    assert (op_counts["norm_affine"], op_counts["group_norm"]) == (1, 0)


class UnsupportedPatterns(nn.Module):
    """Each line resembles a pattern that the kernels support, and must not be matched as it."""

    def __init__(self):
        super().__init__()
        self.plain = nn.Conv2d(32, 32, 3, padding=1)
        self.others = nn.ModuleList(
            nn.Conv2d(32, 32, 3, **options)
            for options in (
                {"padding": 2, "dilation": 2},
                {"padding": 1, "groups": 2},
                {"padding": 1, "padding_mode": "reflect"},
                {"padding": "same"},
            )
        )
        self.linear, self.narrow = nn.Linear(32, 32), nn.Linear(32, 5)

    def forward(self, x):
        before = self.plain(scaled := x * 2)
        scaled.add_(1)
        x = torch.add(before, scaled, alpha=0.5) + self.plain(F.gelu(x))
        x = sum(conv(x) for conv in self.others)
        x = self.plain(F.interpolate(x, scale_factor=2, mode="bilinear") * x[:, :1, :1, :1])
        x = self.plain(x * torch.linspace(0, 1, 12)) / torch.arange(1, 13)
        tokens = self.linear(x.flatten(2).mT.view(1, -1, 32) * x[0, 0].view(-1, 1).sigmoid())
        tokens = self.linear(F.layer_norm(tokens, tokens.shape[1:]))
        heads = self.linear(F.layer_norm(tokens, [32], torch.arange(32.0))).unsqueeze(1)
        heads = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return self.narrow(heads[0]) + torch.arange(5.0)


def test_unsupported_patterns_stay_in_pytorch():
    module, x = UnsupportedPatterns(), torch.randn(1, 32, 6, 6)
    actual, op_counts = run_fused(module, x)
    torch.testing.assert_close(actual, module(x), atol=2e-3, rtol=0)
    assert op_counts["gemm"] == 8


def test_sensitive_layers_stay_in_float32_if_int16_fails_parity(
    demo_generator, tmp_path, monkeypatch, in_process_validation
):
    monkeypatch.setattr(parity, "MAX_SAMPLE_COUNT", 64)
    monkeypatch.setattr(exporter, "MIN_QUANTIZATION_FLOPS", 0)
    monkeypatch.setattr(exporter, "MIN_PRECISION_SAVING", -1e9)
    options = ExportOptions(engine="llvm", precision="no-int8", device="cpu", max_batch=8)
    builder = EngineBuilder(demo_generator, tmp_path, options)
    all_int16 = builder.build(Candidate("llvm", "int16", Devices()))
    options = replace(options, min_psnr=all_int16.parity.psnr_lower_bound + 0.5)
    model = export(demo_generator, tmp_path / "first", options)
    info, configs = model.manifest.info, read_gemm_configs(model.engine_directory / "1")
    assert (info.precision, model.manifest.float_precision) == ("int16", "fp32")
    assert {config.format for config in configs.values()} == {"int16"}
    seeds = np.arange(300)
    images = load_exported_engine(model)(seeds % 10, seeds)[0]
    assert compute_min_psnr(images, demo_generator.images(seeds % 10, seeds)) >= options.min_psnr

    # The mixed-precision export has a distinct fingerprint, from which it can be reproduced.
    compute_uniform_fingerprint = partial(
        exporter.compute_fingerprint,
        compute_content_digest(demo_generator),
        breakdown=PrecisionBreakdown(),
    )
    assert info.fingerprint not in map(
        compute_uniform_fingerprint, list_candidates(options, Devices())
    )
    pinned_options = replace(options, precision="int16", fingerprint=info.fingerprint)
    reproduced = export(demo_generator, tmp_path / "second", pinned_options)
    assert read_gemm_configs(reproduced.engine_directory / "1") == configs


def test_int8_search_is_skipped_if_predicted_saving_is_too_small(
    demo_generator, tmp_path, monkeypatch, few_validation_samples, caplog
):
    monkeypatch.setattr(exporter, "MIN_QUANTIZATION_FLOPS", 0)
    monkeypatch.setattr(exporter, "MIN_PRECISION_SAVING", 0.9)
    monkeypatch.setattr(search, "estimate_added_errors", None)
    model = export(
        demo_generator, tmp_path, ExportOptions(engine="llvm", device="cpu", max_batch=1)
    )
    assert model.manifest.info.precision == "int16"
    assert "Not using int8: on this CPU it can save at most" in caplog.text


def test_fingerprint_from_parity_check_without_class_samples_is_reproduced(
    demo_generator, tmp_path, monkeypatch, few_validation_samples, in_process_validation
):
    """Release 0.6.0 had no class samples, and a sample run of its export must resume."""
    options = ExportOptions(engine="llvm", precision="int16", device="cpu", max_batch=1)
    with monkeypatch.context() as patch:
        patch.setattr(sample_generation, "ClassSamples", lambda *arrays: None)
        expected = export(demo_generator, tmp_path / "first", options).manifest.info.fingerprint
    monkeypatch.setattr(parity, "CLASS_MARGIN", 1000)
    with pytest.raises(MeanFlowError, match="below 40"):
        export(demo_generator, tmp_path / "second", options)
    reproduced = export(demo_generator, tmp_path / "second", replace(options, fingerprint=expected))
    assert reproduced.manifest.info.fingerprint == expected


def test_exports_with_equal_int8_fractions_have_different_fingerprints():
    candidate = Candidate("llvm", "int16", Devices())
    breakdowns = (
        PrecisionBreakdown(0.5, layers=("a int8 tile 1",)),
        PrecisionBreakdown(0.5, layers=("b int8 tile 1",)),
    )
    assert (
        len({exporter.compute_fingerprint("", candidate, breakdown) for breakdown in breakdowns})
        == 2
    )


def test_info_reports_fallback_precision_without_vnni(
    demo_generator, tmp_path, few_validation_samples
):
    options = ExportOptions(engine="llvm", precision="int16", device="cpu", max_batch=1)
    model = export(demo_generator, tmp_path, options)
    # Edit the export to look like one from a CPU with VNNI.
    manifest = model.manifest
    manifest.info.precision = "int8"
    manifest.write(model.engine_directory)
    write_gemm_configs(
        model.engine_directory / "1", {"network.blocks.0.mlp.0.weight": GemmConfig("int8", 1)}
    )
    isa_limits = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    with (
        run_server(tmp_path, environment=isa_limits) as server,
        Client(server.grpc_address) as client,
    ):
        info, [batch] = client.info(), client.stream([(0, 0)])
    assert info.precision == "int16"
    assert batch.fingerprint == info.fingerprint != manifest.info.fingerprint


def test_openmp_spin_count_is_limited_in_validation_and_serving(
    generator, tmp_path, few_validation_samples, monkeypatch, capfd
):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    monkeypatch.setenv("OMP_DISPLAY_ENV", "verbose")
    export(generator, tmp_path, ExportOptions(engine="llvm", precision="fp32", max_batch=1))
    assert "GOMP_SPINCOUNT = '1000'" in capfd.readouterr().err
    with run_server(tmp_path, "--verbose") as server:
        assert "GOMP_SPINCOUNT = '1000'" in server.log_path.read_text()


@pytest.fixture(scope="module")
def int8_export(tmp_path_factory, demo_generator):
    options = ExportOptions(engine="llvm", precision="int8", device="cpu", max_batch=8, min_psnr=25)
    return export(demo_generator, tmp_path_factory.mktemp("llvm"), options)


@pytest.mark.vnni
def test_int8_meets_min_psnr_and_is_batch_invariant(int8_export, demo_generator):
    assert int8_export.manifest.int8_share > 0 and read_gemm_configs(
        int8_export.engine_directory / "1"
    )
    engine, seeds = load_exported_engine(int8_export), np.arange(3000)
    images = engine(seeds % 10, seeds)[0]
    assert 25 <= compute_min_psnr(images, demo_generator.images(seeds % 10, seeds)) < 60
    assert np.array_equal(engine([7], [7])[0], images[7:8])


@pytest.mark.vnni
def test_int8_export_serves_on_cpu_without_vnni(int8_export, demo_generator):
    with run_server(
        int8_export.ensemble_directory.parent, environment={"ATEN_CPU_CAPABILITY": "avx2"}
    ) as server:
        responses = server.post_concurrently(
            [{"class_id": 3, "seed": seed} for seed in range(50)], 4
        )
    images = np.stack([decode_image(content) for _, content, _ in responses])
    assert compute_min_psnr(images, demo_generator.images([3] * 50, range(50))) >= 40
