"""The Muon optimizer, in float32 or bfloat16.

torch.optim.Muon always runs its matmuls in bfloat16, which is many times slower when emulated.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def orthogonalize_matrix(matrix: Tensor, param_group: dict[str, Any]) -> Tensor:
    """Maps the singular values to about 1, by Newton-Schulz iteration in the dtype of `matrix`."""
    a, b, c = param_group["ns_coefficients"]
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix  # makes x @ x.T the smaller of the two Gram matrices
    x = x / x.norm().clamp(min=param_group["eps"])
    for _ in range(param_group["ns_steps"]):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x


class Muon(torch.optim.Muon):
    """Muon with Nesterov momentum and no weight decay. Its state_dict matches torch.optim.Muon's.

    `use_bfloat16` is not in the state_dict, so a run can resume on a different type of device.
    """

    def __init__(self, matrices: Sequence[Tensor], use_bfloat16: bool) -> None:
        super().__init__(matrices, weight_decay=0, adjust_lr_fn="match_rms_adamw")
        self.use_bfloat16 = use_bfloat16

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        momentum, dtype = group["momentum"], torch.bfloat16 if self.use_bfloat16 else torch.float32
        for matrix in group["params"]:
            if not (state := self.state[matrix]):
                state["momentum_buffer"] = torch.zeros_like(matrix)
            buffer = state["momentum_buffer"].lerp_(matrix.grad, 1 - momentum)
            update = orthogonalize_matrix(matrix.grad.lerp(buffer, momentum).to(dtype), group)
            # The scale factor approximately matches the RMS of Adam's update.
            matrix.add_(update, alpha=-group["lr"] * (0.2 * max(matrix.shape) ** 0.5))
