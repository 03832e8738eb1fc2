"""Generators with the published models' shapes and random weights, which need no download.

They are used to validate and benchmark engines. Their images are noise.
"""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from meanflow_serve.model.decoder import VaeDecoder
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.networks.base import Network
from meanflow_serve.model.networks.token_dit import TokenDiT, TokenDiTArchitecture
from meanflow_serve.protocol.spec import Latents, Spec

SD_VAE_WIDTHS = (128, 256, 512, 512)  # channels per level of Stable Diffusion's VAE


def make_random_imf_b2() -> Generator:
    architecture = TokenDiTArchitecture(768, 12, 64, 2048, patch=2, channels=4, image_size=32)
    return make_random_generator("iMF-B/2", lambda: TokenDiT(architecture, 1000), SD_VAE_WIDTHS)


def make_random_generator(
    name: str, make_network: Callable[[], Network], vae_widths: Sequence[int] = ()
) -> Generator:
    """Builds a generator from a fixed seed. `vae_widths` adds a decoder with those channels."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = make_network()
        # Randomize zero-initialized weights, which would mask the blocks in a parity check.
        for weight in network.parameters():
            if not weight.any():
                std = 0.5 if weight.ndim == 1 else weight.shape[-1] ** -0.5 / 2
                nn.init.normal_(weight, std=std)
        decoder = _make_random_decoder(vae_widths) if vae_widths else None
    spec = Spec(
        description=f"{name} on random weights",
        class_names=tuple(map(str, range(network.num_classes))),
        guidance=network.guidance,
        latents=Latents() if decoder else None,
    )
    return Generator(spec, network, decoder).eval().requires_grad_(False)


def _make_random_decoder(widths: Sequence[int]) -> VaeDecoder:
    from diffusers import AutoencoderKL

    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        block_out_channels=tuple(widths),
        layers_per_block=2,
    )
    return VaeDecoder(vae, Latents())
