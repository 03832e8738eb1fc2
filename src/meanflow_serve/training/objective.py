"""The MeanFlow objective (Geng et al., 2025, "Mean Flows for One-step Generative Modeling").

With z = (1 - t) x + t e and v = e - x, the average velocity over [r, t] satisfies

    u(z, r, t) + (t - r) du/dt = v,    du/dt = v du/dz + du/dt|z

and the left-hand side is regressed on v, with no gradient through du/dt. The improved objective
("Improved Mean Flows", 2025) takes du/dt along the predicted velocity u(z, t, t) instead of v.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from meanflow_serve.protocol.spec import Guidance

VelocityFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # u(z, r, t, class_id)

FLOW_RATIO = 0.75  # the fraction of a batch that has r = t
CLASS_DROPOUT = 0.1


@dataclass(frozen=True)
class NoiseAndTimesteps:
    """The random inputs of a step. The first `jvp_row_count` rows have r < t, the others r = t."""

    e: Tensor  # Gaussian noise with the shape of x
    r: Tensor
    t: Tensor
    keeps_class: Tensor  # False where the class label is dropped
    jvp_row_count: int

    @classmethod
    def sample_like(
        cls, x: Tensor, rng: torch.Generator, mean: float = -0.4, std: float = 1.0
    ) -> "NoiseAndTimesteps":
        """Samples for a batch shaped like `x`. r and t are logit-normal with `mean` and `std`."""
        n = len(x)
        r, t = (torch.randn(2, n, generator=rng) * std + mean).sigmoid().sort(dim=0).values.to(x)
        jvp_row_count = max(1, round(n * (1 - FLOW_RATIO)))
        r[jvp_row_count:] = t[jvp_row_count:]
        keeps_class = torch.rand(n, generator=rng) >= CLASS_DROPOUT
        e = torch.randn(x.shape, generator=rng).to(x)
        return cls(e, r, t, keeps_class.to(x.device), jvp_row_count)

    def select_rows(self, rows: slice, device: torch.device) -> "NoiseAndTimesteps":
        tensors = (self.e, self.r, self.t, self.keeps_class)
        e, r, t, keeps_class = (tensor[rows].to(device).clone() for tensor in tensors)
        return NoiseAndTimesteps(e, r, t, keeps_class, len(range(self.jvp_row_count)[rows]))


def _expand_dims(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def compute_total_derivative(
    u: VelocityFunction, z: Tensor, r: Tensor, t: Tensor, class_id: Tensor, v: Tensor
) -> Tensor:
    """Computes du/dt along the flow, which is the Jacobian-vector product with (v, 0, 1)."""
    # Forward-mode AD fails on views under torch.compile, and fused attention does not support it.
    z, t, v = z.clone(), t.clone(), v.to(z, copy=True)
    with sdpa_kernel(SDPBackend.MATH):
        return torch.func.jvp(lambda z, t: u(z, r, t, class_id), (z, t), (v, torch.ones_like(t)))[1]


def compute_squared_error(
    u: VelocityFunction,
    x: Tensor,
    class_id: Tensor,
    null_class: int,
    noise: NoiseAndTimesteps,
    guidance: Guidance,
    improved: bool = False,
) -> Tensor:
    """Returns the sum of squared errors between u and its target for each row, with shape [N]."""
    r, t, k = noise.r, noise.t, noise.jvp_row_count
    omega, kappa = guidance.omega, guidance.kappa
    z = (1 - _expand_dims(t)) * x + _expand_dims(t) * noise.e
    v = noise.e - x
    y = torch.where(noise.keeps_class, class_id, null_class)
    prediction = u(z, r, t, y)

    with torch.no_grad():
        # u_t is the velocity u(z, t, t | class). Rows with r = t reuse the prediction.
        u_t = prediction.detach()
        if k and (kappa or improved):
            u_t = torch.cat([u(z[:k], t[:k], t[:k], y[:k]), u_t[k:]])
        if (omega, kappa) != (1, 0):
            u_unconditional = u(z, t, t, torch.full_like(y, null_class))
            v_guided = omega * v + kappa * u_t + (1 - omega - kappa) * u_unconditional
            is_guided = noise.keeps_class & (t >= guidance.t_min) & (t <= guidance.t_max)
            v = torch.where(_expand_dims(is_guided), v_guided, v)
        target = v.clone()
        if k:  # rows with r = t need no JVP, because du/dt is multiplied by t - r
            tangent = u_t if improved else v
            dudt = compute_total_derivative(u, z[:k], r[:k], t[:k], y[:k], tangent[:k])
            target[:k] -= _expand_dims(t - r)[:k] * dudt

    return (prediction - target).square().flatten(1).sum(dim=1)


def compute_adaptive_loss(error: Tensor, p: float) -> Tensor:
    return (error / (error.detach() + 0.01) ** p).mean()
