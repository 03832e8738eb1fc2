"""A small generator with random weights for each published network. Requires only PyTorch."""

import pytest

from meanflow_serve.model.networks.dit import Architecture, DiT
from meanflow_serve.model.networks.token_dit import TokenDiT, TokenDiTArchitecture
from meanflow_serve.model.networks.unet import UNet
from meanflow_serve.model.synthetic import make_random_generator

# The head size is 64, as in the published models, because it selects the attention kernel.
NETWORK_FACTORIES = {
    "iMF": lambda: TokenDiT(
        TokenDiTArchitecture(128, 2, 64, 256, patch=2, channels=4, image_size=16), 10
    ),
    "pMF": lambda: TokenDiT(
        TokenDiTArchitecture(128, 2, 64, 256, 8, channels=3, image_size=32, bottleneck=32), 10
    ),
    "SiT": lambda: DiT(Architecture(128, 2, 2, patch=2, channels=4, side=16), 10),
    "CIFAR": UNet,
}


def make_tiny_generator(family):
    """Builds a generator. Only SiT has a decoder, so the others do not require diffusers."""
    if family == "SiT":
        pytest.importorskip("diffusers")
    return make_random_generator(
        family, NETWORK_FACTORIES[family], (32, 64) if family == "SiT" else ()
    )
