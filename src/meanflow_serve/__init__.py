"""Train, export and serve one-step MeanFlow image generators."""

from __future__ import annotations

from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from meanflow_serve.errors import MeanFlowError, translate_import_errors

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from torch import nn

    from meanflow_serve.model.generator import Generator
    from meanflow_serve.protocol.spec import Rounding

__version__ = "0.8.0"
__all__ = ["MeanFlowError", "load", "wrap"]


def load(
    path: str | PathLike[str] | None = None, *, device: str = "cpu", **overrides: Any
) -> Generator:
    """Loads the float32 generator of a checkpoint, or of the bundled demo if `path` is None.

    `path` may also be `hf://OWNER/REPOSITORY/FILE`, a short name such as `imf-b2`, or
    `FILE.py:FUNCTION`. `device` is auto, cpu or cuda[:N]. `overrides` may be guidance,
    guidance_interval, steps, weights, vae, latent_scale, noise_scale, rounding, heads, split and
    coefficients.
    """
    # Imported here so that the gateway and the command line start without PyTorch.
    with translate_import_errors():
        from meanflow_serve.checkpoints.loading import load_generator
        from meanflow_serve.checkpoints.overrides import Overrides
        from meanflow_serve.system.devices import resolve_devices

    target_device = resolve_devices(device).primary_device
    return load_generator(path, Overrides(**overrides)).to(target_device)


def wrap(
    u: nn.Module,
    noise_shape: Sequence[int],
    class_names: Iterable[str] | None = None,
    *,
    num_classes: int | None = None,
    vae: str | PathLike[str] | None = None,
    latent_scale: float | None = None,
    noise_scale: float | None = None,
    steps: int | None = None,
    rounding: Rounding | None = None,
) -> Generator:
    """Builds a generator from the user-defined network `u`, by tracing it and copying its weights.

    `u(z, r, t, class_id)` takes z as [N, *noise_shape] and the other inputs as [N], and returns
    the average velocity. t = 1 is noise, and t = 0 is an image in [-1, 1] or a latent. Pass
    `class_names` or `num_classes`; with neither, the model is unconditional. The remaining
    arguments are the overrides of `load`.
    """
    with translate_import_errors():
        from meanflow_serve.checkpoints.overrides import Overrides
        from meanflow_serve.checkpoints.wrapped import wrap_module

    overrides = Overrides(
        vae=None if vae is None else fspath(vae),
        latent_scale=latent_scale,
        noise_scale=noise_scale,
        steps=steps,
        rounding=rounding,
    )
    return wrap_module(u, noise_shape, class_names, num_classes, overrides)
