"""Loads a Generator from any supported checkpoint or from a user script (FILE.py:FUNCTION)."""

import logging
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from meanflow_serve.checkpoints.families import load_published_network
from meanflow_serve.checkpoints.files import open_checkpoint
from meanflow_serve.checkpoints.hub import DEMO_CHECKPOINT, add_known_overrides, fetch_checkpoint
from meanflow_serve.checkpoints.limits import CheckpointTooLargeError
from meanflow_serve.checkpoints.native import Checkpoint, is_native_checkpoint
from meanflow_serve.checkpoints.overrides import Overrides
from meanflow_serve.checkpoints.scripts import run_script
from meanflow_serve.checkpoints.tiny_vae import adapt_spec_to_tiny_vae, check_latent_space
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.model.decoder import VaeDecoder, is_tiny_vae, load_vae, resolve_vae_source
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.networks.base import Network
from meanflow_serve.model.networks.layers import SelfAttention
from meanflow_serve.protocol.spec import AmbiguousSetting, Guidance, Spec
from meanflow_serve.system.files import RUN_CHECKPOINT_FILE

log = logging.getLogger(__name__)


def load_generator(source: str | PathLike[str] | None, overrides: Overrides) -> Generator:
    """Loads the float32 generator of a checkpoint, or of the demo if `source` is None."""
    return load_generator_and_vae(source, overrides)[0]


def load_generator_and_vae(
    source: str | PathLike[str] | None, overrides: Overrides
) -> tuple[Generator, Any]:
    """Returns the generator and its VAE (or None), including the encoder that training needs."""
    if source is not None and (script_generator := run_script(source)):
        return _apply_script_overrides(script_generator, overrides)
    overrides = overrides if source is None else add_known_overrides(source, overrides)
    try:
        path = DEMO_CHECKPOINT if source is None else fetch_checkpoint(source)
        network, spec = _load_network(path, overrides)
    except CheckpointTooLargeError as error:
        raise MeanFlowError(f"{source} is too large for a checkpoint: {error}") from error
    _reject_ambiguities(source, spec, overrides)
    generator, vae = assemble_generator(network, spec, overrides)
    for message in describe_checkpoint(generator.spec):
        log.info("%s", message)
    return generator, vae


def describe_checkpoint(spec: Spec) -> list[str]:
    """Returns the log lines that state what was detected, and what was assumed."""
    detected = f"Detected {spec.description}. Weights: {spec.weights}."
    assumptions = (
        f"Not recorded in the checkpoint, so assuming that {assumption}."
        for assumption in spec.assumed.values()
    )
    return [detected + _describe_guidance(spec.guidance), *assumptions]


def _reject_ambiguities(source: object, spec: Spec, overrides: Overrides) -> None:
    """Raises if an AmbiguousSetting has no override.

    The parity check cannot detect a wrong guess, because the float32 reference would share it.
    """
    if ambiguities := [
        text
        for name, text in spec.assumed.items()
        if isinstance(text, AmbiguousSetting) and getattr(overrides, name) is None
    ]:
        raise MeanFlowError(f"{source} does not record {'; or '.join(ambiguities)}.")


def _apply_script_overrides(generator: Generator, overrides: Overrides) -> tuple[Generator, Any]:
    """Applies `overrides` on top of the settings of the generator that a user script returned."""
    spec, network = generator.spec, generator.network.cpu()
    overrides.get_family_options(spec.description)  # rejects family-specific options
    if overrides.weights:
        raise MeanFlowError("The script loads its own weights. Omit --weights.")
    is_tiny = generator.decoder is not None and generator.decoder.is_tiny
    if is_tiny and (overrides.vae or overrides.latent_scale):
        raise MeanFlowError("The script uses a tiny VAE. Set vae and latent_scale in the script.")
    generator, vae = assemble_generator(network, spec, overrides, is_scaled_for_tiny_vae=is_tiny)
    log.info("The script returned %s.", generator.spec.description)
    for assumption in generator.spec.assumed.values():
        log.info("Not specified by the script, so assuming that %s.", assumption)
    return generator, vae


def assemble_generator(
    network: Network, spec: Spec, overrides: Overrides, is_scaled_for_tiny_vae: bool = False
) -> tuple[Generator, Any]:
    """Applies `overrides`, loads the VAE, and returns the generator and the VAE (or None).

    `is_scaled_for_tiny_vae` means that `spec.latents` was already converted for a tiny VAE.
    """
    head_counts = {layer.heads for layer in network.modules() if isinstance(layer, SelfAttention)}
    if overrides.heads and head_counts != {overrides.heads}:
        raise MeanFlowError(f"{spec.description} has a fixed number of heads. Omit --heads.")
    training_latents, vae = spec.latents, None
    spec = overrides.apply_to_spec(spec, has_guidance_input=network.guidance is not None)
    if network.guidance is not None:
        network.guidance = spec.guidance
    if training_latents and spec.latents:
        latents = replace(spec.latents, vae=resolve_vae_source(spec.latents.vae))
        spec, vae = replace(spec, latents=latents), _load_compatible_vae(latents.vae, network)
        if is_tiny_vae(vae) and not is_scaled_for_tiny_vae:
            spec = adapt_spec_to_tiny_vae(
                network, spec, vae, resolve_vae_source(training_latents.vae)
            )
        elif not (is_tiny_vae(vae) or overrides.latent_scale):
            check_latent_space(latents.vae, resolve_vae_source(training_latents.vae))
    decoder = VaeDecoder(vae, spec.latents) if spec.latents else None
    return Generator(spec, network, decoder).eval(), vae


def _load_compatible_vae(source: str, network: Network) -> Any:
    vae = load_vae(source)
    if vae.config.latent_channels != network.shape[0]:
        raise MeanFlowError(
            f"The VAE {source!r} has {vae.config.latent_channels} latent channels, and the model "
            f"has {network.shape[0]}. Set --vae to a VAE for the model's latent space."
        )
    return vae


def _load_network(path: Path, overrides: Overrides) -> tuple[Network, Spec]:
    if (path / RUN_CHECKPOINT_FILE).is_file():
        path = path / RUN_CHECKPOINT_FILE
    if path.is_dir() and any(path.glob("*.engine/manifest.json")):
        raise MeanFlowError(
            f"{path} is a model repository, which contains engines but no checkpoint. Pass the "
            "checkpoint, or use `meanflow serve` or `meanflow sample` on the repository."
        )
    with open_checkpoint(path) as content:
        if not is_native_checkpoint(content):
            return load_published_network(content, path, overrides)
    checkpoint, weights = Checkpoint.parse(content, path), overrides.weights or "ema"
    spec = checkpoint.model_config.spec
    overrides.get_family_options(spec.description)  # rejects family-specific options
    return checkpoint.build_network(weights), replace(spec, weights=weights)


def _describe_guidance(guidance: Guidance | None) -> str:
    """Returns the guidance sentence for the log, or "" for a model without guidance."""
    if guidance is None or guidance.scale == 1:
        return ""
    return f" Guidance: {guidance.scale:.3g} on [{guidance.t_min:g}, {guidance.t_max:g}]."
