"""The paper's network: a diffusion transformer conditioned on t, t - r and the class by adaLN."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meanflow_serve.errors import MeanFlowError
from meanflow_serve.model.networks import layers
from meanflow_serve.model.networks.base import Network, x_prediction_to_velocity

# The width, depth and number of heads of each size. All but T are from the paper.
DIT_SIZES = {
    "T": (128, 6, 4),
    "S": (384, 12, 6),
    "B": (768, 12, 12),
    "M": (1024, 16, 16),
    "L": (1024, 24, 16),
    "XL": (1152, 28, 16),
}


@dataclass(frozen=True)
class Architecture:
    """The dimensions of a DiT whose input is `channels` x `side` x `side` pixels or latents.

    Checkpoints store these field names.
    """

    width: int
    depth: int
    heads: int
    patch: int  # patch size
    channels: int
    side: int  # input height and width
    # With "x" the last layer predicts the image, and u = (z - x) / t.
    predicts: Literal["u", "x"] = "u"

    def __post_init__(self) -> None:
        if self.patch < 1 or self.side % self.patch:
            raise MeanFlowError(
                f"Patches of size {self.patch} do not tile an input of size {self.side}. "
                "Choose a patch size that divides the input size."
            )

    @property
    def token_count(self) -> int:
        return (self.side // self.patch) ** 2

    def __str__(self) -> str:
        shape = (self.width, self.depth, self.heads)
        names = (name for name, dimensions in DIT_SIZES.items() if dimensions == shape)
        return f"{next(names, 'x'.join(map(str, shape)))}/{self.patch}"

    @classmethod
    def from_name(
        cls, name: str, channels: int, image_size: int, predicts: Literal["u", "x"] = "u"
    ) -> "Architecture":
        """Parses a name such as "B/2", which is a size and a patch size."""
        size, _, patch = name.upper().partition("/")
        if size not in DIT_SIZES or not patch.isdecimal():
            raise MeanFlowError(
                f"Unknown model {name!r}. Expected a size ({', '.join(DIT_SIZES)}) "
                "and a patch size, as in B/2."
            )
        return cls(*DIT_SIZES[size], int(patch), channels, image_size, predicts)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=layers.NORM_EPSILON) * scale + shift


class DiTBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention = layers.SelfAttention(width, heads)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(approximate="tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, modulation: tuple[Tensor, ...]) -> Tensor:
        shift_msa, scale_msa, gate_msa, shift_mlp, scale_mlp, gate_mlp = modulation
        x = x + gate_msa * self.attention(modulate(x, shift_msa, scale_msa))
        return x + gate_mlp * self.mlp(modulate(x, shift_mlp, scale_mlp))


class DiT(Network):
    positions: Tensor
    is_scale: Tensor

    def __init__(self, architecture: Architecture, num_classes: int) -> None:
        super().__init__()
        config = self.architecture = architecture
        self.shape = (config.channels, config.side, config.side)
        self.num_classes = num_classes
        patch_dim = config.patch * config.patch * config.channels

        self.t_embedding = layers.ScalarEmbedding(config.width)
        self.h_embedding = layers.ScalarEmbedding(config.width)
        self.class_embedding = nn.Embedding(num_classes + 1, config.width)
        # A shift, a scale and a gate for each branch of each block; a shift and scale for the head.
        modulation_count = 6 * config.depth + 2
        self.modulation = nn.Linear(config.width, modulation_count * config.width)
        is_scale = torch.arange(modulation_count, device="cpu")[:, None] % 3 == 1
        self.register_buffer("is_scale", is_scale, persistent=False)

        self.embed = nn.Linear(patch_dim, config.width)
        positions = layers.make_position_embedding(config.side // config.patch, config.width)
        self.register_buffer("positions", positions, persistent=False)
        self.blocks = nn.ModuleList(
            DiTBlock(config.width, config.heads) for _ in range(config.depth)
        )
        self.head = nn.Linear(config.width, patch_dim)

        # adaLN-Zero: every block starts as the identity, and the output as zero.
        for parameter in (*self.modulation.parameters(), *self.head.parameters()):
            nn.init.zeros_(parameter)

    def init_paper_weights(self) -> None:
        """Uses Xavier for blocks and patches, N(0, 0.02^2) for embeddings, and zero for biases."""
        for layer in (self.embed, *self.blocks.modules()):
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
        for embedding in (self.t_embedding, self.h_embedding, self.class_embedding):
            for parameter in embedding.parameters():
                nn.init.normal_(parameter, std=0.02)
        for name, parameter in self.named_parameters():
            if name.endswith(".bias"):
                nn.init.zeros_(parameter)

    def load_weights(self, weights: dict[str, Tensor], assign: bool = False) -> None:
        """Loads a state dict, including `positions` if it derives from a SiT checkpoint."""
        if "positions" in weights:
            self.register_buffer("positions", self.positions)
        self.load_state_dict(weights, assign=assign)

    def condition(self, r: Tensor, t: Tensor, class_id: Tensor) -> Tensor:
        c = self.t_embedding(t) + self.h_embedding(t - r) + self.class_embedding(class_id)
        return self.compute_modulations(c)

    def compute_modulations(self, c: Tensor) -> Tensor:
        """Projects the summed embeddings `c` to one row per adaLN shift, scale and gate."""
        modulations = self.modulation(F.silu(c)).unflatten(1, (-1, self.architecture.width))
        # The 1 of (1 + scale) is added here, so that an export constant-folds it.
        return modulations.to(c.dtype) + self.is_scale

    def velocity(self, z: Tensor, t: Tensor, conditioning: Tensor) -> Tensor:
        patch_size = self.architecture.patch
        modulations = conditioning.split(1, dim=1)
        x = self.embed(layers.patchify(z, patch_size)) + self.positions
        for i, block in enumerate(self.blocks):
            x = block(x, modulations[6 * i : 6 * i + 6])
        out = layers.unpatchify(self.head(modulate(x, *modulations[-2:])), patch_size, self.shape)
        return x_prediction_to_velocity(out, z, t) if self.architecture.predicts == "x" else out
