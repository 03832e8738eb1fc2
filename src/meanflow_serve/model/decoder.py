"""Loads a latent model's VAE with diffusers, and decodes latents to images."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meanflow_serve.errors import MeanFlowError, summarize_error
from meanflow_serve.protocol.spec import Latents
from meanflow_serve.system.hub_timeouts import cap_hub_timeouts
from meanflow_serve.system.read_only import HUB_CACHE_HINT, is_unwritable_path_error

KL_VAE_CLASS, TINY_VAE_CLASS = "AutoencoderKL", "AutoencoderTiny"  # supported diffusers classes
VAE_SOURCE_HINT = "Pass its hub name or directory with --vae."


def _should_log(record: logging.LogRecord) -> bool:
    """Filters out the warning about a config key that diffusers itself saves with a tiny VAE."""
    return not record.getMessage().startswith("The config attributes {'block_out_channels'")


@contextmanager
def _translate_load_errors(source: str, hint: str) -> Iterator[None]:
    """Re-raises a diffusers failure as a MeanFlowError that names `source` and ends with `hint`."""
    # diffusers passes this argument to the hub, so users cannot act on the warning.
    warnings.filterwarnings("ignore", "The `local_dir_use_symlinks` argument")
    logging.getLogger("diffusers.configuration_utils").addFilter(_should_log)
    cap_hub_timeouts()
    try:
        yield
    except (OSError, TypeError, ValueError, RuntimeError) as error:
        if is_unwritable_path_error(error) and not Path(source).is_dir():
            hint = HUB_CACHE_HINT
        is_missing = Path(source).is_absolute() and not Path(source).exists()
        cause = "it does not exist." if is_missing else summarize_error(error)
        raise MeanFlowError(f"Cannot load the VAE {source!r}: {cause}\n{hint}") from error


def read_vae_config(source: str, hint: str = VAE_SOURCE_HINT) -> dict[str, Any]:
    """Reads a VAE's config.json from a directory or the hub, without loading the weights."""
    from diffusers import AutoencoderKL

    with _translate_load_errors(source, hint):
        return dict(AutoencoderKL.load_config(source))


def is_tiny_vae_config(config: dict[str, Any]) -> bool:
    """Returns whether a config from `read_vae_config` describes an AutoencoderTiny."""
    return config.get("_class_name") == TINY_VAE_CLASS


def read_latent_convention(source: str) -> Latents:
    """Reads the latent scaling that diffusers uses for this VAE: z / scale * std + mean."""
    config = read_vae_config(source)
    default_scale = 1.0 if is_tiny_vae_config(config) else Latents.scale
    scale, shift = config.get("scaling_factor", default_scale), config.get("shift_factor") or 0.0
    mean, std = config.get("latents_mean"), config.get("latents_std")
    if mean is None and std is None:
        return Latents(source, scale, (shift,))
    lengths = {len(values) if isinstance(values, list) else 0 for values in (mean, std)}
    if shift or lengths != {config.get("latent_channels", 4)}:
        raise MeanFlowError(
            f"The VAE {source!r} is ambiguous: its config.json needs both latents_mean and "
            "latents_std, with a value for each channel and no shift_factor, or neither of them."
        )
    return Latents(source, scale, tuple(map(float, mean)), tuple(map(float, std)))  # type: ignore[arg-type]


def load_vae(source: str, hint: str = VAE_SOURCE_HINT) -> Any:
    """Loads a frozen AutoencoderKL or AutoencoderTiny from a directory or a hub name."""
    import diffusers

    if (class_name := read_vae_config(source, hint).get("_class_name", KL_VAE_CLASS)) not in (
        KL_VAE_CLASS,
        TINY_VAE_CLASS,
    ):
        raise MeanFlowError(
            f"The VAE {source!r} has the class {class_name!s:.60}. "
            f"--vae must be an {KL_VAE_CLASS} or an {TINY_VAE_CLASS}."
        )
    with _translate_load_errors(source, hint):
        vae, loading_info = getattr(diffusers, class_name).from_pretrained(
            source, low_cpu_mem_usage=False, output_loading_info=True
        )
    # diffusers only warns about a missing tensor, and leaves it random.
    if loading_info["missing_keys"]:
        raise MeanFlowError(
            f"The VAE {source!r} lacks the tensor {min(loading_info['missing_keys'])}."
        )
    return vae.eval().requires_grad_(False)


def resolve_vae_source(source: str) -> str:
    """Returns the absolute path if `source` is a directory. A hub name is returned unchanged."""
    return str(Path(source).resolve()) if Path(source).is_dir() else source


def is_tiny_vae(vae: Any) -> bool:
    return type(vae).__name__ == TINY_VAE_CLASS


def get_downsampling_factor(vae: Any) -> int:
    """Returns the ratio of the image size to the latent size."""
    if is_tiny_vae(vae):
        return int(vae.config.upsampling_scaling_factor ** (len(vae.config.num_decoder_blocks) - 1))
    return int(2 ** (len(vae.config.block_out_channels) - 1))


def get_latent_statistics(latents: Latents, channels: int) -> tuple[Tensor, Tensor]:
    """Returns the mean and standard deviation, in shapes that broadcast over [N,C,h,w]."""

    def to_broadcastable(values: tuple[float, ...]) -> Tensor:
        size = math.isqrt(len(values) // channels) or 1
        return torch.tensor(values).view(-1, size, size)

    return to_broadcastable(latents.mean), to_broadcastable(latents.std)


class VaeDecoder(nn.Module):
    """Decodes scaled latents [N,C,h,w] to images [N,C,H,W] in [-1, 1]."""

    gain: Tensor
    mean: Tensor

    def __init__(self, vae: Any, latents: Latents) -> None:
        super().__init__()
        mean, std = (
            x.to(vae.device) for x in get_latent_statistics(latents, vae.config.latent_channels)
        )
        self.register_buffer("gain", std / latents.scale)
        self.register_buffer("mean", mean)
        self.channels: int = vae.config.out_channels
        self.upsampling_factor = get_downsampling_factor(vae)
        self.is_tiny = is_tiny_vae(vae)
        self.post_quant_conv = getattr(vae, "post_quant_conv", None) or nn.Identity()
        self.decoder = vae.decoder.to(memory_format=torch.channels_last)  # about 1/3 faster

    def forward(self, z: Tensor) -> Tensor:
        images = self.decoder(self.post_quant_conv(z * self.gain + self.mean))
        if not self.is_tiny:
            return images
        # A tiny decoder's tanh maps infinity to a finite value, and some engines' ReLU does the
        # same with NaN. Propagate non-finite latents, so that their images are rejected.
        is_finite = z.sum(dim=(1, 2, 3), keepdim=True).abs() < 1e30
        return torch.where(is_finite, images, torch.inf)
