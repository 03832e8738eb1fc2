"""Implements `meanflow_serve.wrap`, which builds a Generator from a user-defined nn.Module."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral

from torch import nn

from meanflow_serve.checkpoints.limits import LIMITS
from meanflow_serve.checkpoints.loading import assemble_generator
from meanflow_serve.checkpoints.overrides import Overrides
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.model.decoder import is_tiny_vae_config, read_latent_convention, read_vae_config
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.wrapping import trace_network
from meanflow_serve.protocol.spec import Latents, Spec


def wrap_module(
    u: nn.Module,
    noise_shape: Sequence[int],
    class_names: Iterable[str] | None,
    num_classes: int | None,
    overrides: Overrides,
) -> Generator:
    shape = _validate_noise_shape(noise_shape)
    names = _validate_class_names(class_names, num_classes)
    spec = Spec(f"wrapped {type(u).__name__}", names, weights="own")
    if overrides.vae:
        spec = _add_latents(spec, overrides.vae, overrides.latent_scale)
    elif shape[0] not in (1, 3) or overrides.latent_scale:
        raise MeanFlowError(
            "A latent-space network needs a vae, such as 'stabilityai/sd-vae-ft-mse'. "
            "A pixel-space network must have 1 or 3 channels and no latent_scale."
        )
    network = trace_network(u, shape, len(names))
    return assemble_generator(network, spec, overrides)[0].to(network.anchor.device)


def _validate_noise_shape(noise_shape: Sequence[int]) -> tuple[int, int, int]:
    max_size = LIMITS["pixels per side"]
    sizes = list(noise_shape) if isinstance(noise_shape, Iterable) else []
    if len(sizes) != 3 or not all(isinstance(n, Integral) and 0 < n <= max_size for n in sizes):
        raise MeanFlowError(
            f"noise_shape must be (channels, height, width), each from 1 to {max_size}, "
            f"got {noise_shape!r:.60}."
        )
    channels, height, width = map(int, sizes)
    return channels, height, width


def _validate_class_names(
    class_names: Iterable[str] | None, num_classes: int | None
) -> tuple[str, ...]:
    max_count = LIMITS["classes"]
    if num_classes is not None and not (
        isinstance(num_classes, Integral) and 0 < num_classes <= max_count
    ):
        raise MeanFlowError(
            f"num_classes must be an integer from 1 to {max_count}, got {num_classes!r:.60}."
        )
    if class_names is None:
        return tuple(map(str, range(num_classes))) if num_classes else ("any",)
    # A set is unordered, and a dict's key order may differ from the class IDs in its values.
    is_ordered = isinstance(class_names, Iterable) and not isinstance(class_names, str | set | dict)
    names = tuple(class_names) if is_ordered else ()
    if not names or not all(isinstance(name, str) and name.isprintable() for name in names):
        raise MeanFlowError("class_names must be a list of strings, ordered by class ID.")
    if num_classes not in (None, len(names)):
        raise MeanFlowError(
            f"num_classes is {num_classes}, and there are {len(names)} class_names."
        )
    return tuple(map(str, names))


def _add_latents(spec: Spec, vae: str, latent_scale: float | None) -> Spec:
    """Returns `spec` with a diffusers pipeline's latent scaling (the SD default if tiny)."""
    use_default = latent_scale or is_tiny_vae_config(read_vae_config(vae))
    latents = Latents(vae) if use_default else read_latent_convention(vae)
    assumed = {"latent_scale": f"its latent scale is {latents.scale}, the default for its VAE"}
    return replace(spec, latents=latents, assumed=assumed)
