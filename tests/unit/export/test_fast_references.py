"""Validation samples that the llvm engine helps to generate, compared with PyTorch's."""

import numpy as np
import pytest
import torch

from meanflow_serve.export import fast_references
from meanflow_serve.export.builder import EngineBuilder
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.protocol.fidelity import compute_min_psnr

pytestmark = [pytest.mark.avx2, pytest.mark.slow]


@pytest.fixture
def builder(generator, tmp_path, few_validation_samples, monkeypatch):
    monkeypatch.setattr(fast_references, "MIN_IMAGE_FLOPS", 0)
    monkeypatch.setattr(fast_references, "MIN_NETWORK_FLOPS", 0)
    return EngineBuilder(generator, tmp_path, ExportOptions())


def generate_eager_images(generator, samples):
    return generator.decode(generator.sample(samples.noise, samples.class_id))


def test_engine_generates_only_unstored_references(builder, generator, tmp_path, monkeypatch):
    eager_seeds, generate_images = [], type(generator).images

    def record_seeds(self, class_id, seed):
        eager_seeds.extend(seed)
        return generate_images(self, class_id, seed)

    assert builder.workload.network_flops == builder.workload.flops
    monkeypatch.setattr(type(generator), "images", record_seeds)
    samples = builder.validation_samples
    samples.save_load_check_samples(tmp_path / "stored.npz")
    assert np.load(tmp_path / "stored.npz")["seed"].tolist() == eager_seeds
    assert (len(eager_seeds), len(samples.seed)) == (3, 8)
    for group in (samples, samples.sensitive_inputs, samples.class_samples):
        assert compute_min_psnr(group.image, generate_eager_images(generator, group)) > 70


@pytest.mark.parametrize("fault", ["wrong", "unsupported"])
def test_pytorch_generates_references_if_engine_fails(builder, generator, monkeypatch, fault):
    def compile_faulty_rows(trace, precision, compile_rows=fast_references._compile_rows):
        if fault == "unsupported":
            raise RuntimeError("unsupported operator")
        run_rows = compile_rows(trace, precision)
        return lambda noise, class_id: run_rows(torch.as_tensor(noise) * 1.05, class_id)

    monkeypatch.setattr(fast_references, "_compile_rows", compile_faulty_rows)
    assert fast_references.compile_approximate_network(generator, builder.folded_generator) is None
    samples = builder.validation_samples
    assert samples.load_check_count >= len(samples.seed)
    assert compute_min_psnr(samples.image, generate_eager_images(generator, samples)) > 80
