"""Mixed-precision rewrite: GEMMs and convolutions run in fp16, and everything else in float32.

Norms and the residual stream stay in float32, as does any layer with values near the fp16 maximum.
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from meanflow_serve.export.rewrites.layers import (
    find_layers,
    register_forward_hooks,
    replace_layers,
)
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.networks.layers import Attend

# Leaves a margin for values larger than those seen during calibration.
MAX_SAFE_MAGNITUDE = torch.finfo(torch.float16).max / 8


class Fp16Layer(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = copy.deepcopy(layer).half()

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.layer(*(x.half() for x in inputs)).float()


def convert_to_fp16(
    generator: Generator, class_id: Sequence[int], seed: Sequence[int]
) -> Generator:
    """Returns a copy with fp16 in each layer whose calibration values stay safely in range."""
    layers = find_layers(generator, nn.Linear, nn.Conv2d, Attend)
    is_safe: dict[str, bool] = {}

    def check_range(
        name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor
    ) -> None:
        values = [*inputs, output, *layer.parameters()]
        if isinstance(layer, Attend):
            values.append(inputs[0] @ inputs[1].mT)
        is_safe[name] = is_safe.get(name, True) and all(
            x.abs().max() <= MAX_SAFE_MAGNITUDE for x in values
        )

    with register_forward_hooks(layers, check_range):
        generator.images(class_id, seed)
    return replace_layers(
        generator, {name: Fp16Layer(layers[name]) for name in is_safe if is_safe[name]}
    )
