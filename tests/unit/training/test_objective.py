from dataclasses import replace

import pytest
import torch

from helpers import PIXEL_MODEL_CONFIG
from meanflow_serve.protocol.spec import Guidance
from meanflow_serve.training.objective import (
    NoiseAndTimesteps,
    compute_adaptive_loss,
    compute_squared_error,
    compute_total_derivative,
)
from support.baseline_trainer import compute_baseline_loss
from support.harness import make_random_checkpoint


def expand_dims(values):
    return values.view(-1, 1, 1, 1)


def make_rng():
    return torch.Generator().manual_seed(0)


def make_network(predicts="u"):
    model_config = replace(
        PIXEL_MODEL_CONFIG, architecture=replace(PIXEL_MODEL_CONFIG.architecture, predicts=predicts)
    )
    return make_random_checkpoint(model_config).build_network().double().requires_grad_()


def make_batch(batch_size=16):
    x = torch.randn(batch_size, 3, 16, 16, generator=torch.Generator().manual_seed(1)).double()
    return x, torch.arange(batch_size) % 7, NoiseAndTimesteps.sample_like(x, make_rng())


def compute_finite_difference(u, z, r, t, y, v, h=1e-6):
    return (u(z + h * v, r, t + h, y) - u(z - h * v, r, t - h, y)) / (2 * h)


@pytest.mark.parametrize("predicts", ["u", "x"])
def test_jvp_matches_finite_differences(predicts):
    u, (z, y, noise) = make_network(predicts), make_batch()
    arguments = (u, z, noise.r, noise.t, y, noise.e)
    torch.testing.assert_close(
        compute_total_derivative(*arguments),
        compute_finite_difference(*arguments),
        rtol=1e-5,
        atol=1e-6,
    )


MEAN, STD = 0.7, 0.4


def compute_marginal_std(t):
    return ((1 - t) ** 2 * STD**2 + t**2).sqrt()


def compute_gaussian_u(z, r, t, class_id):
    """Returns the exact average velocity for x ~ N(MEAN, STD^2).

    The flow keeps (z - (1 - t) MEAN) / compute_marginal_std(t) constant.
    """
    r, t = expand_dims(r), expand_dims(t)
    z_r = (1 - r) * MEAN + (z - (1 - t) * MEAN) * compute_marginal_std(r) / compute_marginal_std(t)
    return (z - z_r) / (t - r)


def compute_gaussian_v(z, t):
    t = expand_dims(t)
    return -MEAN + (t - (1 - t) * STD**2) / compute_marginal_std(t) ** 2 * (z - (1 - t) * MEAN)


def test_meanflow_identity_holds_for_a_gaussian():
    z, y, noise = make_batch(64)
    k = noise.jvp_row_count
    z, r, t = z[:k], noise.r[:k], noise.t[:k]
    v = compute_gaussian_v(z, t)
    identity_rhs = v - expand_dims(t - r) * compute_total_derivative(
        compute_gaussian_u, z, r, t, y, v
    )
    torch.testing.assert_close(compute_gaussian_u(z, r, t, y), identity_rhs)


def test_gaussian_average_velocity_is_a_stationary_point_of_the_loss():
    x = MEAN + STD * torch.randn(400_000, 1, 1, 1, generator=torch.Generator().manual_seed(1))
    noise = NoiseAndTimesteps.sample_like(x.double(), make_rng())
    noise = replace(noise, r=noise.t * 0.2, jvp_row_count=len(x))
    y = torch.zeros(len(x), dtype=torch.long)

    def compute_gradient(gain):
        gain = torch.tensor(gain, dtype=torch.float64, requires_grad=True)
        error = compute_squared_error(
            lambda *a: gain * compute_gaussian_u(*a), x.double(), y, 1, noise, Guidance()
        )
        return torch.autograd.grad(error.mean(), gain)[0]

    assert abs(compute_gradient(1.0)) < 0.01
    assert compute_gradient(0.8) < -0.1 and compute_gradient(1.2) > 0.1


@pytest.mark.parametrize("guidance", [Guidance(), Guidance(1, 0.5), Guidance(0.2, 0.92, 0.3, 0.6)])
def test_error_and_gradient_match_reference_implementation(guidance):
    u, (x, class_ids, noise) = make_network(), make_batch(32)
    r, t, null_class_ids = noise.r, noise.t, torch.full_like(class_ids, 7)
    assert not noise.keeps_class.all()
    z, v = (1 - expand_dims(t)) * x + expand_dims(t) * noise.e, noise.e - x
    y = torch.where(noise.keeps_class, class_ids, null_class_ids)
    w, k = guidance.omega, guidance.kappa
    v_guided = w * v + k * u(z, t, t, class_ids) + (1 - w - k) * u(z, t, t, null_class_ids)
    is_guided = noise.keeps_class & (guidance.t_min <= t) & (t <= guidance.t_max)
    v = torch.where(expand_dims(is_guided), v_guided, v)
    target = (v - expand_dims(t - r) * compute_finite_difference(u, z, r, t, y, v)).detach()
    expected = (u(z, r, t, y) - target).square().sum((1, 2, 3))

    actual = compute_squared_error(u, x, class_ids, 7, noise, guidance)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(compute_adaptive_loss(actual, 1), list(u.parameters())),
        torch.autograd.grad((expected / (expected.detach() + 0.01)).mean(), list(u.parameters())),
    )


@pytest.mark.parametrize("improved", [False, True])
@pytest.mark.parametrize("guidance", [Guidance(), Guidance(3), Guidance(0.2, 0.92, 0, 0.6)])
def test_gradients_match_the_benchmark_baseline(guidance, improved):
    u, (x, class_ids, noise) = make_network(), make_batch()
    actual = compute_adaptive_loss(
        compute_squared_error(u, x, class_ids, 7, noise, guidance, improved), 1
    )
    expected, other_objective = (
        compute_baseline_loss(u, x, class_ids, noise, guidance, i) for i in (improved, not improved)
    )
    actual, expected, other_objective = (
        torch.autograd.grad(v, list(u.parameters())) for v in (actual, expected, other_objective)
    )
    torch.testing.assert_close(actual, expected)
    assert not torch.allclose(actual[-1], other_objective[-1], rtol=1e-3)


def test_timesteps_and_class_dropout_match_the_paper_distribution():
    noise = NoiseAndTimesteps.sample_like(torch.zeros(40_000, 1, 1, 1), make_rng())
    assert (noise.r <= noise.t).all()
    assert (noise.r == noise.t).float().mean() == pytest.approx(0.75, abs=0.001)
    assert noise.keeps_class.float().mean() == pytest.approx(0.9, abs=0.01)
    logits = torch.cat([noise.r[: noise.jvp_row_count], noise.t[: noise.jvp_row_count]]).logit()
    assert (logits.mean(), logits.std()) == pytest.approx((-0.4, 1), abs=0.03)
