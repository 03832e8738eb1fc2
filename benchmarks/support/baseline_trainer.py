"""The paper's training step without optimizations: the benchmark baseline and test reference."""

import copy

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from meanflow_serve.model.networks.dit import DiT
from meanflow_serve.protocol.spec import Guidance
from meanflow_serve.training.objective import NoiseAndTimesteps


def compute_baseline_loss(
    u: DiT,
    x: Tensor,
    class_id: Tensor,
    noise_and_timesteps: NoiseAndTimesteps,
    guidance: Guidance,
    improved: bool = False,
) -> Tensor:
    r, t, e = noise_and_timesteps.r, noise_and_timesteps.t, noise_and_timesteps.e
    omega, kappa = guidance.omega, guidance.kappa
    broadcast_shape = (-1, 1, 1, 1)
    z, v = ((1 - t.view(broadcast_shape)) * x + t.view(broadcast_shape) * e, e - x)
    null_class = torch.full_like(class_id, u.num_classes)
    y = torch.where(noise_and_timesteps.keeps_class, class_id, null_class)
    with sdpa_kernel(SDPBackend.MATH):
        with torch.no_grad():
            conditional_v = u(z, t, t, y) if kappa or improved else 0
            if (omega, kappa) != (1, 0):
                guided_v = (
                    omega * v + kappa * conditional_v + (1 - omega - kappa) * u(z, t, t, null_class)
                )
                is_guided = (
                    noise_and_timesteps.keeps_class & (guidance.t_min <= t) & (t <= guidance.t_max)
                )
                v = torch.where(is_guided.view(broadcast_shape), guided_v, v)
        tangents = (conditional_v.to(z) if improved else v, torch.zeros_like(r), torch.ones_like(t))
        prediction, dudt = torch.func.jvp(lambda z, r, t: u(z, r, t, y), (z, r, t), tangents)
    target = (v - (t - r).view(broadcast_shape) * dudt).detach()
    error = (prediction - target).square().sum((1, 2, 3))
    return (error / (error.detach() + 0.01)).mean()


class BaselineTrainer:
    def __init__(self, network: DiT, guidance: Guidance, use_bfloat16: bool) -> None:
        self.network, self.guidance, self.use_bfloat16 = network, guidance, use_bfloat16
        self.ema = copy.deepcopy(network).requires_grad_(False)
        self.optimizer = torch.optim.Adam(network.parameters(), 1e-4, betas=(0.9, 0.95))

    def train_step(
        self, step: int, x: Tensor, class_id: Tensor, noise_and_timesteps: NoiseAndTimesteps
    ) -> float:
        device = next(self.network.parameters()).device
        batch = (
            x.to(device),
            class_id.to(device),
            noise_and_timesteps.select_rows(slice(None), device),
        )
        self.optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, self.use_bfloat16):
            loss = compute_baseline_loss(self.network, *batch, self.guidance)
        loss.backward()
        self.optimizer.step()
        with torch.no_grad():
            for ema_weight, weight in zip(
                self.ema.parameters(), self.network.parameters(), strict=True
            ):
                ema_weight.lerp_(weight, 1e-4)
        return loss.item()
