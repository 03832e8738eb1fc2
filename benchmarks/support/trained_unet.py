"""A one-step generator with trained weights: one DDIM step of Google's CIFAR-10 U-Net.

Its images are blurry, because it was trained for 1,000 steps. Unlike random weights, it shows the
sensitivity of a trained network to quantization.
"""

import torch
from diffusers import DDPMScheduler, UNet2DModel
from torch import Tensor, nn

import meanflow_serve
from meanflow_serve.model.generator import Generator
from meanflow_serve.system.hub_timeouts import cap_hub_timeouts

HUB_NAME, TIMESTEP = "google/ddpm-cifar10-32", 500


class OneStepUNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.unet = UNet2DModel.from_pretrained(HUB_NAME, low_cpu_mem_usage=False)
        self.alpha_bar = float(DDPMScheduler.from_pretrained(HUB_NAME).alphas_cumprod[TIMESTEP])

    def forward(self, z: Tensor, r: Tensor, t: Tensor, class_id: Tensor) -> Tensor:
        epsilon = self.unet(z, torch.full_like(t, TIMESTEP)).sample
        return z - (z - (1 - self.alpha_bar) ** 0.5 * epsilon) / self.alpha_bar**0.5


def load_generator() -> Generator:
    cap_hub_timeouts()
    return meanflow_serve.wrap(OneStepUNet(), noise_shape=(3, 32, 32))
