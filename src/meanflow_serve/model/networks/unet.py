"""The unconditional U-Net of the CIFAR-10 model, which has fixed dimensions."""

import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meanflow_serve.model.networks.base import Network
from meanflow_serve.model.networks.layers import NORM_EPSILON, SelfAttention

STEM_CHANNELS, BLOCK_CHANNELS, EMBEDDING_DIM = 128, 256, 512
RESOLUTIONS = (32, 16, 8)
ATTENTION_RESOLUTION = 16


def make_resampling_filter() -> Tensor:
    kernel_1d = torch.tensor([1.0, 3, 3, 1], device="cpu") / 8
    return torch.outer(kernel_1d, kernel_1d)[None, None]


def _make_group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(32, channels, NORM_EPSILON)


class UNetBlock(nn.Module):
    filter: Tensor

    def __init__(
        self,
        in_channels: int,
        has_attention: bool = False,
        resample: Literal["up", "down"] | None = None,
    ) -> None:
        super().__init__()
        self.resample = resample
        self.norm0 = _make_group_norm(in_channels)
        self.conv0 = nn.Conv2d(in_channels, BLOCK_CHANNELS, 3, padding=1)
        self.affine = nn.Linear(EMBEDDING_DIM, BLOCK_CHANNELS)
        self.norm1 = _make_group_norm(BLOCK_CHANNELS)
        self.conv1 = nn.Conv2d(BLOCK_CHANNELS, BLOCK_CHANNELS, 3, padding=1)
        self.skip = (
            nn.Conv2d(in_channels, BLOCK_CHANNELS, 1)
            if resample or in_channels != BLOCK_CHANNELS
            else nn.Identity()
        )
        self.norm2 = _make_group_norm(BLOCK_CHANNELS) if has_attention else nn.Identity()
        self.attention = SelfAttention(BLOCK_CHANNELS, heads=1) if has_attention else None
        if resample:
            kernel = make_resampling_filter().repeat(in_channels, 1, 1, 1) * (
                4 if resample == "up" else 1
            )
            self.register_buffer("filter", kernel, persistent=False)

    def _apply_resampling(self, x: Tensor) -> Tensor:
        if self.resample is None:
            return x
        convolve = F.conv_transpose2d if self.resample == "up" else F.conv2d
        return convolve(x, self.filter, stride=2, padding=1, groups=len(self.filter))

    def forward(self, x: Tensor, shift: Tensor) -> Tensor:
        y = self.conv0(self._apply_resampling(F.silu(self.norm0(x)))) + shift[..., None, None]
        x = (self.conv1(F.silu(self.norm1(y))) + self.skip(self._apply_resampling(x))) * math.sqrt(
            0.5
        )
        if self.attention is None:
            return x
        attention_output = self.attention(self.norm2(x).flatten(2).mT)
        return (x + attention_output.mT.unflatten(2, x.shape[2:])) * math.sqrt(0.5)


class UNet(Network):
    frequencies: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.shape, self.num_classes = (3, RESOLUTIONS[0], RESOLUTIONS[0]), 1
        frequencies = torch.logspace(0, -4, EMBEDDING_DIM // 4, device="cpu")
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.map_layer0 = nn.Linear(EMBEDDING_DIM, EMBEDDING_DIM)
        self.map_layer1 = nn.Linear(EMBEDDING_DIM, EMBEDDING_DIM)
        self.stem = nn.Conv2d(3, STEM_CHANNELS, 3, padding=1)

        encoder: dict[str, UNetBlock] = {}
        for size in RESOLUTIONS:
            if size != RESOLUTIONS[0]:
                encoder[f"{size}x{size}_down"] = UNetBlock(BLOCK_CHANNELS, resample="down")
            for i in range(4):
                encoder[f"{size}x{size}_block{i}"] = UNetBlock(
                    BLOCK_CHANNELS if encoder else STEM_CHANNELS,
                    has_attention=size == ATTENTION_RESOLUTION,
                )

        skip_channels = [STEM_CHANNELS] + [BLOCK_CHANNELS] * len(encoder)
        decoder = {
            "8x8_in0": UNetBlock(BLOCK_CHANNELS, has_attention=True),
            "8x8_in1": UNetBlock(BLOCK_CHANNELS),
        }
        for size in reversed(RESOLUTIONS):
            if size != RESOLUTIONS[-1]:
                decoder[f"{size}x{size}_up"] = UNetBlock(BLOCK_CHANNELS, resample="up")
            for i in range(5):
                decoder[f"{size}x{size}_block{i}"] = UNetBlock(
                    BLOCK_CHANNELS + skip_channels.pop(),
                    has_attention=(size, i) == (ATTENTION_RESOLUTION, 4),
                )

        self.enc, self.dec = nn.ModuleDict(encoder), nn.ModuleDict(decoder)
        self.norm = _make_group_norm(BLOCK_CHANNELS)
        self.head = nn.Conv2d(BLOCK_CHANNELS, 3, 3, padding=1)

    def condition(self, r: Tensor, t: Tensor, class_id: Tensor) -> Tensor:
        angles = [time[:, None] * self.frequencies for time in (t, t - r)]
        sinusoids = torch.cat([sinusoid for a in angles for sinusoid in (a.sin(), a.cos())], dim=1)
        time = F.silu(self.map_layer1(F.silu(self.map_layer0(sinusoids))))
        blocks = (*self.enc.values(), *self.dec.values())
        return torch.stack([block.get_submodule("affine")(time) for block in blocks], dim=1)

    def velocity(self, z: Tensor, t: Tensor, conditioning: Tensor) -> Tensor:
        shifts = iter(conditioning.unbind(1))
        skips = [self.stem(z)]
        for block in self.enc.values():
            skips.append(block(skips[-1], next(shifts)))
        x = skips[-1]
        for name, block in self.dec.items():
            x = block(torch.cat([x, skips.pop()], dim=1) if "block" in name else x, next(shifts))
        return self.head(F.silu(self.norm(x)))
