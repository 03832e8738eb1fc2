from dataclasses import asdict, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from meanflow_serve.errors import ParityError
from meanflow_serve.export import parity
from meanflow_serve.export.builder import EngineBuilder
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.export.parity import ValidationSamples
from meanflow_serve.export.sample_generation import generate_validation_samples
from meanflow_serve.export.workload import Workload
from meanflow_serve.repository import SEEDED_SAMPLES_FILE


class TestEvaluateParity:
    @pytest.fixture
    def samples(self, generator):
        return generate_validation_samples(generator, Workload(10**11, 1, 1))

    @staticmethod
    def make_engine(generator, modify_pixels=lambda pixels: pixels):
        def run_engine(noise, class_id):
            pixels, finite = generator(torch.tensor(noise), torch.tensor(class_id))
            return modify_pixels(pixels.numpy()), finite.numpy()

        return run_engine

    def test_float32_generator_passes(self, generator, samples):
        assert samples.evaluate_parity(self.make_engine(generator), (1,), 8).psnr_lower_bound > 60

    @pytest.mark.parametrize("batch_size", [1, 2, 3, 4, 8, 16, 32, 256])
    def test_detects_wrong_row_at_single_batch_size(self, generator, samples, batch_size):
        def modify_pixels(pixels):
            pixels[-1] //= 2 if len(pixels) == batch_size else 1
            return pixels

        assert (
            samples.evaluate_parity(
                self.make_engine(generator, modify_pixels), (1, 2, 4, 8, 16, 32), 256
            ).min_psnr
            < 20
        )

    def test_detects_repeated_rows_in_batch(self, generator):
        def modify_pixels(pixels):
            return pixels[np.arange(len(pixels)) % 8]

        eight_samples = generate_validation_samples(generator, Workload(10**12, 1, 1))
        assert (
            eight_samples.evaluate_parity(
                self.make_engine(generator, modify_pixels), (1,), 32
            ).min_psnr
            < 30
        )

    def test_lower_bound_is_below_min_psnr(self, generator, samples):
        result = samples.evaluate_parity(
            self.make_engine(generator, lambda pixels: pixels ^ 2), (1,), 8
        )
        assert result.psnr_lower_bound == pytest.approx(result.min_psnr - 3, abs=0.1)

    def test_margin_grows_with_error_variance(self, generator, samples):
        def modify_pixels(pixels):
            pixels[0] ^= 2
            return pixels

        result = samples.evaluate_parity(self.make_engine(generator, modify_pixels), (1,), 8)
        assert result.psnr_lower_bound < result.min_psnr - 6

    @pytest.mark.parametrize("has_class_samples", [True, False])
    def test_save_and_load_preserve_result(self, generator, samples, tmp_path, has_class_samples):
        samples = samples if has_class_samples else replace(samples, class_samples=None)
        samples.save(path := tmp_path / "samples.npz")
        loaded = ValidationSamples.load(path, generator.noise_shape)
        engine = self.make_engine(generator, np.flip)
        np.testing.assert_equal(asdict(loaded), asdict(samples))
        assert loaded.evaluate_parity(engine, (1,), 8) == samples.evaluate_parity(engine, (1,), 8)

    def test_calibration_and_validation_seeds_are_disjoint(self, samples):
        assert not set(samples.get_calibration_inputs()[1]) & set(samples.seed)


def test_large_model_saves_all_samples_for_load_check(generator, tmp_path):
    samples = generate_validation_samples(generator, Workload(10**12, 1, 1))
    samples.save_load_check_samples(tmp_path / SEEDED_SAMPLES_FILE)
    assert len(set(np.load(tmp_path / SEEDED_SAMPLES_FILE)["seed"])) == parity.MIN_SAMPLE_COUNT


def test_non_finite_row_fails_parity_check(generator):
    def run_engine(noise, class_id):
        pixels, finite = TestEvaluateParity.make_engine(generator)(noise, class_id)
        finite[-1] = len(finite) != 3
        return pixels, finite

    with pytest.raises(ParityError, match="NaN"):
        generate_validation_samples(generator, Workload(10**12, 1, 1)).evaluate_parity(
            run_engine, (1,), 8
        )


def test_samples_cover_all_classes(generator):
    assert set(generate_validation_samples(generator, Workload(10**12, 1, 1)).class_id) == set(
        range(7)
    )


@pytest.mark.parametrize(
    ("errors", "expected"),
    [([1] * 8, 1.1885), ([1] * 1000 + [2], 4), ([1, 1, 2, 2], 1.5 + 6 / 3**0.5)],
    ids=["minimum margin", "long tail", "few samples"],
)
def test_max_error_is_largest_of_three_estimates(errors, expected):
    assert parity._estimate_max_error(errors) == pytest.approx(expected, rel=1e-4)


def test_require_parity_uses_lower_bound(generator, tmp_path):
    builder = EngineBuilder(generator, tmp_path, ExportOptions())
    assert builder.require_parity(
        SimpleNamespace(parity=parity.ParityResult(50, 40), run_seconds={})
    )
    with pytest.raises(ParityError, match="--min-psnr 39 would"):
        builder.require_parity(SimpleNamespace(parity=parity.ParityResult(50, 39.9)))


def test_sample_count_is_limited_by_stored_size(generator, monkeypatch):
    monkeypatch.setattr(parity, "MAX_SAMPLE_VALUES", 20 * 16 * 16 * 3)
    assert len(generate_validation_samples(generator, Workload(1, 1, 1)).seed) == 20
