"""Supports decoding with a VAE other than the training VAE, such as TAESD.

A tiny VAE is distilled from a full VAE, and takes latents in the scale of a diffusers pipeline.
For Stable Diffusion's VAE, that is 0.18215 times the full decoder's input.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from meanflow_serve.errors import MeanFlowError
from meanflow_serve.model.decoder import (
    TINY_VAE_CLASS,
    VaeDecoder,
    get_downsampling_factor,
    load_vae,
    read_latent_convention,
)
from meanflow_serve.model.generator import Generator, use_ieee_float32
from meanflow_serve.model.networks.base import Network
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.spec import SD_VAE, Latents, Spec

# These share one encoder. Their scaling is the default of Latents, so no download is needed.
SD_VAES = (SD_VAE, "stabilityai/sd-vae-ft-ema")
COMPARISON_SEEDS, MAX_COMPARISON_LATENT_SIZE = (0, 1), 32
# Limit on the MSE between two decoders' images, divided by the variance of the full decoder's.
# Unrelated images score about 1 or more.
MAX_RELATIVE_ERROR = 0.5


def _get_latent_convention(source: str) -> Latents:
    """Returns a VAE's latent scale, mean and std, with `vae` normalized for comparison."""
    return Latents() if source in SD_VAES else replace(read_latent_convention(source), vae=SD_VAE)


def check_latent_space(source: str, training_vae: str) -> None:
    """Raises if the config of the full VAE `source` scales latents unlike `training_vae`."""
    if source == training_vae or not (training_vae in SD_VAES or Path(training_vae).is_dir()):
        return
    if _get_latent_convention(source) != _get_latent_convention(training_vae):
        raise MeanFlowError(
            f"The VAE {source!r} scales its latents differently from {training_vae}, so it has "
            "a different latent space. Set --vae to a matching VAE, or also pass --latent-scale."
        )


def adapt_spec_to_tiny_vae(network: Network, spec: Spec, tiny_vae: Any, training_vae: str) -> Spec:
    """Validates `tiny_vae`, and returns `spec` with its latent scaling and description updated."""
    latents = spec.latents
    assert latents is not None
    full_vae, convention = None, Latents()  # a wrapped network may name only the tiny VAE
    if training_vae != latents.vae:
        full_vae = load_vae(
            training_vae, "The model was trained with it, so a tiny VAE must match it."
        )
        convention = _get_latent_convention(training_vae)
    expected_factor = get_downsampling_factor(full_vae) if full_vae else 8
    if (factor := get_downsampling_factor(tiny_vae)) != expected_factor:
        raise MeanFlowError(
            f"The VAE {latents.vae!r} upsamples {factor}x, but the model's VAE upsamples "
            f"{expected_factor}x. Set --vae to a tiny VAE distilled from {training_vae}."
        )
    tiny_latents = _convert_latents(latents, convention, _get_latent_convention(latents.vae))
    if full_vae is not None:
        reference = Generator(spec, network, VaeDecoder(full_vae, latents))
        check_decoders_match(reference, VaeDecoder(tiny_vae, tiny_latents), training_vae)
    return replace(
        spec, description=f"{spec.description} with {TINY_VAE_CLASS}", latents=tiny_latents
    )


def _convert_latents(latents: Latents, source: Latents, target: Latents) -> Latents:
    """Converts `latents` from the `source` VAE's scaling to the `target` VAE's.

    A diffusers pipeline passes each decoder x / scale * std + mean, for the same x.
    """
    scale_ratio = source.scale / target.scale
    std_ratio = np.divide(target.std, source.std)

    def broadcast(values: Any, like: tuple[float, ...]) -> Any:
        return np.repeat(values, max(1, len(like) // len(values))) if len(values) > 1 else values

    shift = broadcast(target.mean - scale_ratio * std_ratio * source.mean, latents.mean)
    mean = scale_ratio * broadcast(std_ratio, latents.mean) * latents.mean + shift
    std = broadcast(std_ratio, latents.std) * latents.std
    return Latents(
        latents.vae, latents.scale / scale_ratio, tuple(mean.tolist()), tuple(std.tolist())
    )


def check_decoders_match(reference: Generator, tiny_decoder: VaeDecoder, training_vae: str) -> None:
    """Raises unless `tiny_decoder` approximates the full decoder on the model's samples."""
    noise = make_noise(COMPARISON_SEEDS, reference.noise_shape)
    z = reference.sample(noise, [0, reference.num_classes - 1]).cpu()
    z = z[..., :MAX_COMPARISON_LATENT_SIZE, :MAX_COMPARISON_LATENT_SIZE]
    assert reference.decoder is not None
    with use_ieee_float32():  # pooling removes the high frequencies, where a tiny decoder differs
        expected, actual = (
            F.avg_pool2d(decoder(z).clamp(-1, 1), tiny_decoder.upsampling_factor)
            for decoder in (reference.decoder, tiny_decoder)
        )
    variance = torch.var(expected).clamp(min=1e-3)
    if (actual - expected).square().mean() > MAX_RELATIVE_ERROR * variance:
        raise MeanFlowError(
            f"The tiny VAE's images do not match those of {training_vae}, so it has a different "
            f"latent space. Set --vae to a tiny VAE distilled from {training_vae}."
        )
