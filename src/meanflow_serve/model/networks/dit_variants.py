"""Published DiT variants that differ in how they are conditioned on r and t."""

import math

import torch
from torch import Tensor

from meanflow_serve.model.networks.dit import Architecture, DiT
from meanflow_serve.model.networks.layers import SelfAttention


class DecoupledDiT(DiT):
    """Decoupled MeanFlow: the first `split` blocks are conditioned on t, and the rest on r."""

    def __init__(
        self, architecture: Architecture, num_classes: int, split: int, qk_norm: bool
    ) -> None:
        super().__init__(architecture, num_classes)
        del self.h_embedding
        self.split = split
        for block in self.blocks:
            block.attention = SelfAttention(architecture.width, architecture.heads, qk_norm=qk_norm)

    def condition(self, r: Tensor, t: Tensor, class_id: Tensor) -> Tensor:
        label_embedding, split_index = self.class_embedding(class_id), 6 * self.split
        t_modulations, r_modulations = (
            self.compute_modulations(self.t_embedding(time) + label_embedding) for time in (t, r)
        )
        return torch.cat([t_modulations[:, :split_index], r_modulations[:, split_index:]], dim=1)


class TrigDiT(DiT):
    """SoFlow's trigonometric step, from z to cos(a) z - sin(a) F, where a = (t - r) pi / 2."""

    def condition(self, r: Tensor, t: Tensor, class_id: Tensor) -> Tensor:
        """Appends a row of t - r, because `velocity` does not receive r."""
        modulations = super().condition(r, t, class_id)
        return torch.cat([modulations, (t - r)[:, None, None].expand_as(modulations[:, :1])], dim=1)

    def velocity(self, z: Tensor, t: Tensor, conditioning: Tensor) -> Tensor:
        h = conditioning[:, -1:, :1, None]
        output = super().velocity(z, t, conditioning[:, :-1])
        angle = h * math.pi / 2
        return ((1 - angle.cos()) * z + angle.sin() * output) / h
