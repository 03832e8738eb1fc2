from dataclasses import replace

import numpy as np
import pytest
import torch

from meanflow_serve.errors import NonFiniteImageError
from meanflow_serve.export import sensitivity_search
from meanflow_serve.export.fast_references import ApproximateNetwork
from meanflow_serve.export.sample_generation import generate_validation_samples
from meanflow_serve.export.workload import Workload
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.networks.base import Network
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.fidelity import compute_rms_errors, rms_error_to_psnr
from meanflow_serve.protocol.spec import Spec
from tiny_generators import make_tiny_generator

LARGE_MODEL_FLOPS = 10**12  # per image, which gives the minimum number of validation samples
SENSITIVE_CLASS = 2


class TwoImageNetwork(Network):
    """Outputs an image or its negative. For SENSITIVE_CLASS, the sign is a steep function of z."""

    shape, num_classes = (3, 32, 32), 4

    def __init__(self):
        super().__init__()
        image, axis = make_noise([7, 8], self.shape)
        self.image = torch.nn.Parameter(image.tanh() / 2, requires_grad=False)
        self.axis = axis / axis.norm()

    def condition(self, r, t, class_id):
        return class_id == SENSITIVE_CLASS

    def velocity(self, z, t, conditioning):
        sign = torch.where(conditioning, (100 * (z * self.axis).sum((1, 2, 3))).tanh(), 1)
        return z - sign.view(-1, 1, 1, 1) * self.image


@pytest.fixture
def sensitive_generator():
    return Generator(Spec("two images", tuple("abcd")), TwoImageNetwork())


def make_engine(generator, noise_error=0.0, pixel_error=0):
    """Adds Gaussian error to the noise, and uniform error of up to `pixel_error` to the pixels."""
    rng = np.random.default_rng(0)

    def run_engine(noise, class_id):
        noise = noise + noise_error * rng.standard_normal(noise.shape, np.float32)
        pixels, finite = (x.numpy() for x in generator(torch.tensor(noise), torch.tensor(class_id)))
        pixels = pixels + rng.integers(-pixel_error, pixel_error + 1, pixels.shape)
        return pixels.clip(0, 255).astype(np.uint8), finite

    return run_engine


def compute_unseen_min_psnr(generator, engine, count=1000):
    classes = np.full(count, SENSITIVE_CLASS)
    noise = make_noise(range(count), generator.noise_shape)
    pixels, _ = engine(noise.numpy(), classes[:, None])
    return rms_error_to_psnr(
        compute_rms_errors(pixels, generator.images(classes, range(count))).max()
    )


@pytest.mark.parametrize(("noise_error", "pixel_error"), [(2e-3, 0), (8e-4, 3)])
def test_lower_bound_covers_rare_seed_missed_by_seeded_samples(
    sensitive_generator, noise_error, pixel_error
):
    samples = generate_validation_samples(sensitive_generator, Workload(LARGE_MODEL_FLOPS, 1, 1))
    engine = make_engine(sensitive_generator, noise_error, pixel_error)
    empty_inputs = type(samples.sensitive_inputs)(
        *(values[:0] for values in vars(samples.sensitive_inputs).values())
    )
    seeded_lower_bound = (
        replace(samples, sensitive_inputs=empty_inputs, class_samples=None)
        .evaluate_parity(engine, (1,), 8)
        .psnr_lower_bound
    )
    assert (
        samples.evaluate_parity(engine, (1,), 8).psnr_lower_bound
        < compute_unseen_min_psnr(sensitive_generator, engine)
        < 40
        < seeded_lower_bound
    )


@pytest.mark.parametrize(("is_sensitive", "margin"), [(False, 1.5), (True, 8)])
def test_pixel_error_has_wide_margin_only_for_sensitive_network(
    sensitive_generator, is_sensitive, margin
):
    generator = sensitive_generator if is_sensitive else make_tiny_generator("pMF")
    samples = replace(
        generate_validation_samples(generator, Workload(LARGE_MODEL_FLOPS, 1, 1)),
        class_samples=None,
    )
    result = samples.evaluate_parity(make_engine(generator, pixel_error=2), (1,), 8)
    assert result.min_psnr - result.psnr_lower_bound == pytest.approx(margin, abs=0.5)


@pytest.mark.parametrize("error", [1e-4, 1e-2, 1.0])
def test_approximate_network_finds_equally_steep_intervals_with_exact_outputs(
    sensitive_generator, error
):
    rng = torch.Generator().manual_seed(0)

    def sample_with_error(noise, class_id):
        output = sensitive_generator.sample(noise, class_id)
        return output + error * torch.randn(output.shape, generator=rng) / output[0].numel() ** 0.5

    classes = torch.arange(sensitivity_search.INTERVAL_COUNT) % 4
    *_, expected = sensitivity_search.find_steepest_intervals(sensitive_generator, classes)
    class_id, noise, outputs, sensitivity = sensitivity_search.find_steepest_intervals(
        sensitive_generator, classes, ApproximateNetwork(sample_with_error, error)
    )
    assert sensitivity.min() > 0.9 * expected.min()
    torch.testing.assert_close(outputs[1], sensitive_generator.sample(noise[1], class_id))


def test_search_finds_sensitive_class_with_unit_variance_noise(sensitive_generator):
    inputs = generate_validation_samples(
        sensitive_generator, Workload(LARGE_MODEL_FLOPS, 1, 1)
    ).sensitive_inputs
    assert set(inputs.class_id) == {SENSITIVE_CLASS}
    assert inputs.noise.std(axis=(1, 2, 3)) == pytest.approx(1, abs=0.05)


def test_search_is_deterministic_with_fixed_pass_count(sensitive_generator, monkeypatch):
    batch_sizes, velocity = [], TwoImageNetwork.velocity
    monkeypatch.setattr(
        TwoImageNetwork,
        "velocity",
        lambda *x: batch_sizes.append(len(x[1])) or velocity(*x),
    )
    first, second = (
        sensitivity_search.find_sensitive_inputs(
            sensitive_generator, [SENSITIVE_CLASS] * sensitivity_search.INTERVAL_COUNT
        )
        for _ in range(2)
    )
    np.testing.assert_equal(vars(first), vars(second))
    assert sum(batch_sizes) == 2 * sensitivity_search.FORWARD_PASS_COUNT


@pytest.mark.parametrize("family", ["SiT", "pMF"])
def test_sensitive_input_images_match_generator(family):
    generator = make_tiny_generator(family)
    inputs = sensitivity_search.find_sensitive_inputs(
        generator, [3] * sensitivity_search.INTERVAL_COUNT
    )
    pixels, _ = make_engine(generator)(inputs.noise, inputs.class_id[:, None])
    assert rms_error_to_psnr(compute_rms_errors(pixels, inputs.image).max()) > 60


def test_search_rejects_non_finite_output(sensitive_generator):
    sensitive_generator.network.axis *= torch.nan
    with pytest.raises(NonFiniteImageError, match="NaN or infinity"):
        sensitivity_search.find_sensitive_inputs(
            sensitive_generator, [0] * (sensitivity_search.INTERVAL_COUNT - 1) + [SENSITIVE_CLASS]
        )
