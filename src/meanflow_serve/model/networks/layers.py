"""Layers shared by the networks: attention, embeddings and patchification."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

NORM_EPSILON = 1e-6


def compute_frequencies(count: int) -> Tensor:
    # The device is explicit because networks are built on the meta device, which has no data.
    return 10000.0 ** -(torch.arange(count, dtype=torch.float64, device="cpu") / count)


def make_position_embedding(grid_size: int, width: int) -> Tensor:
    """Returns the 2D sine-cosine embedding [grid_size**2, width], column first and then row."""
    angles = torch.outer(torch.arange(grid_size, device="cpu"), compute_frequencies(width // 4))
    sinusoids = torch.cat([angles.sin(), angles.cos()], dim=1).float()
    return torch.cat(
        [sinusoids.repeat(grid_size, 1), sinusoids.repeat_interleave(grid_size, dim=0)], dim=1
    )


def patchify(image: Tensor, patch_size: int) -> Tensor:
    """Splits [N,C,H,W] into row-major patch tokens, each ordered by row, column and channel."""
    grid = image.unflatten(3, (-1, patch_size)).unflatten(2, (-1, patch_size))
    return grid.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


def unpatchify(tokens: Tensor, patch_size: int, shape: tuple[int, int, int]) -> Tensor:
    channels, height, width = shape
    grid = tokens.reshape(
        -1, height // patch_size, width // patch_size, patch_size, patch_size, channels
    )
    return grid.permute(0, 5, 1, 3, 2, 4).reshape(-1, *shape)


class ScalarEmbedding(nn.Module):
    frequencies: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", compute_frequencies(128).float(), persistent=False)
        self.mlp = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, scalar: Tensor) -> Tensor:
        angles = scalar[:, None] * self.frequencies
        return self.mlp(torch.cat([angles.cos(), angles.sin()], dim=1))


class Attend(nn.Module):
    """Scaled dot-product attention on [N, heads, tokens, d].

    It is a module so that its precision can be set separately. The fingerprint of a wrapped
    network hashes its `repr`, so the class name cannot change.
    """

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v)


def _apply_rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies a rotary embedding that pairs channel i of a head with channel i + d/2."""
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int, bias: bool = True, qk_norm: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias)
        self.q_norm, self.k_norm = (
            nn.RMSNorm(width // heads, NORM_EPSILON) if qk_norm else nn.Identity() for _ in range(2)
        )
        self.attend = Attend()
        self.proj = nn.Linear(width, width, bias)

    def forward(self, x: Tensor, rotation: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Applies attention to `x`. `rotation` is the rotary (cos, sin), each [tokens, d]."""
        q, k, v = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for part in self.qkv(x).chunk(3, dim=2)
        )
        q, k = self.q_norm(q), self.k_norm(k)
        if rotation is not None:
            q, k = _apply_rotary_embedding(q, *rotation), _apply_rotary_embedding(k, *rotation)
        return self.proj(self.attend(q, k, v).transpose(1, 2).flatten(2))

    def deinterleave_rotary_pairs(self) -> None:
        """Permutes the rotary pairs (2i, 2i + 1) to (i, i + d/2), which are faster to slice."""
        qk = self.qkv.weight[: 2 * self.qkv.in_features].unflatten(0, (2 * self.heads, -1))
        order = torch.arange(qk.shape[1]).view(-1, 2).T.flatten()
        qk.copy_(qk[:, order])
        for weight in (*self.q_norm.parameters(), *self.k_norm.parameters()):
            weight.data = weight[order]
