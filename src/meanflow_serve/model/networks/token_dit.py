"""The iMF and pMF network: a transformer whose conditioning is a prefix of tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meanflow_serve.model.networks import layers
from meanflow_serve.model.networks.base import Network, x_prediction_to_velocity
from meanflow_serve.model.networks.layers import NORM_EPSILON, SelfAttention, compute_frequencies
from meanflow_serve.protocol.spec import Guidance

# The number of prefix tokens for each conditioning input, in sequence order.
CONDITION_TOKEN_COUNTS = {"label": 8, "omega": 4, "t_min": 2, "t_max": 2, "time": 4}
PREFIX_LENGTH = sum(CONDITION_TOKEN_COUNTS.values())


@dataclass(frozen=True)
class TokenDiTArchitecture:
    width: int
    depth: int
    head_size: int
    mlp_width: int
    patch: int  # patch size
    channels: int
    image_size: int
    # The patch embedding's hidden width. Only pMF has one, and it also has learned position
    # embeddings, 2D rotary embedding and x-prediction.
    bottleneck: int | None = None


class TokenDiTBlock(nn.Module):
    def __init__(self, architecture: TokenDiTArchitecture) -> None:
        super().__init__()
        width = architecture.width
        self.norm1, self.norm2 = nn.RMSNorm(width, NORM_EPSILON), nn.RMSNorm(width, NORM_EPSILON)
        self.attention = SelfAttention(
            width, width // architecture.head_size, bias=False, qk_norm=True
        )
        self.w1, self.w3 = (nn.Linear(width, architecture.mlp_width, bias=False) for _ in range(2))
        self.w2 = nn.Linear(architecture.mlp_width, width, bias=False)
        self.attn_scale, self.mlp_scale = (nn.Parameter(torch.zeros(width)) for _ in range(2))

    def forward(self, x: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        x = x + self.attn_scale * self.attention(self.norm1(x), rotation)
        normed = self.norm2(x)
        return x + self.mlp_scale * self.w2(F.silu(self.w1(normed)) * self.w3(normed))


def _compute_rotary_angles(architecture: TokenDiTArchitecture) -> Tensor:
    """Returns the rotary embedding's angles, as [tokens, head_size / 2]."""
    grid_size = architecture.image_size // architecture.patch
    if architecture.bottleneck is None:
        positions = torch.arange(PREFIX_LENGTH + grid_size * grid_size, device="cpu")
        return torch.outer(positions, compute_frequencies(architecture.head_size // 2))
    axis_angles = torch.outer(
        torch.arange(grid_size, device="cpu"), compute_frequencies(architecture.head_size // 4)
    )
    patch_angles = torch.cat(
        [axis_angles.repeat_interleave(grid_size, dim=0), axis_angles.repeat(grid_size, 1)], dim=1
    )
    return F.pad(patch_angles, (0, 0, PREFIX_LENGTH, 0))


class TokenDiT(Network):
    guidance: Guidance
    cos: Tensor
    sin: Tensor

    def __init__(self, architecture: TokenDiTArchitecture, num_classes: int) -> None:
        super().__init__()
        self.shape = (architecture.channels, architecture.image_size, architecture.image_size)
        self.patch = architecture.patch
        self.num_classes, self.guidance = num_classes, Guidance()
        width, patch_dim = architecture.width, architecture.patch**2 * architecture.channels
        angles = _compute_rotary_angles(architecture).repeat(1, 2)
        self.register_buffer("cos", angles.cos().float(), persistent=False)
        self.register_buffer("sin", angles.sin().float(), persistent=False)

        self.tokens = nn.ParameterDict(
            {name: torch.zeros(n, width) for name, n in CONDITION_TOKEN_COUNTS.items()}
        )
        self.embeddings = nn.ModuleDict(
            {
                name: nn.Embedding(num_classes + 1, width)
                if name == "label"
                else layers.ScalarEmbedding(width)
                for name in CONDITION_TOKEN_COUNTS
            }
        )
        self.embed: nn.Module = nn.Linear(patch_dim, architecture.bottleneck or width)
        self.positions = None
        if architecture.bottleneck:
            self.embed = nn.Sequential(self.embed, nn.Linear(architecture.bottleneck, width))
            self.positions = nn.Parameter(torch.zeros(len(angles), width))
        self.blocks = nn.ModuleList(TokenDiTBlock(architecture) for _ in range(architecture.depth))
        self.norm = nn.RMSNorm(width, NORM_EPSILON)
        self.head = nn.Linear(width, patch_dim)

    def condition(self, r: Tensor, t: Tensor, class_id: Tensor) -> Tensor:
        ones, guidance = torch.ones_like(t), self.guidance
        inputs = {
            "label": class_id,
            "omega": (1 - 1 / guidance.omega) * ones,
            "t_min": guidance.t_min * ones,
            "t_max": guidance.t_max * ones,
            "time": t - r,
        }
        return torch.cat(
            [
                self.tokens[name] + self.embeddings[name](inputs[name])[:, None]
                for name in CONDITION_TOKEN_COUNTS
            ],
            1,
        )

    def velocity(self, z: Tensor, t: Tensor, conditioning: Tensor) -> Tensor:
        x = torch.cat([conditioning, self.embed(layers.patchify(z, self.patch))], dim=1)
        if self.positions is not None:
            x = x + self.positions
        for block in self.blocks:
            x = block(x, (self.cos, self.sin))
        out = layers.unpatchify(self.head(self.norm(x[:, PREFIX_LENGTH:])), self.patch, self.shape)
        return out if self.positions is None else x_prediction_to_velocity(out, z, t)
