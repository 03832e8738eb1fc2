"""The options that change how a checkpoint is sampled, such as `--guidance` and `--steps`."""

import math
from dataclasses import dataclass, replace
from typing import get_args

from meanflow_serve.errors import MeanFlowError
from meanflow_serve.protocol.spec import Guidance, Latents, Rounding, Spec

MAX_STEPS = 32
FAMILY_OPTIONS = ("split", "coefficients")  # options that only one family's loader supports
OPTION_CHOICES = {"rounding": get_args(Rounding), "coefficients": ("euler", "trig")}


@dataclass(frozen=True)
class Overrides:
    """Sampling options. None selects the checkpoint's value, or its authors' recommendation."""

    guidance: float | None = None
    guidance_interval: tuple[float, float] | None = None
    steps: int | None = None
    weights: str | None = None
    vae: str | None = None
    latent_scale: float | None = None
    noise_scale: float | None = None
    rounding: Rounding | None = None
    heads: int | None = None  # attention head count
    split: int | None = None  # Decoupled MeanFlow: number of leading blocks conditioned on t
    coefficients: str | None = None  # SoFlow: parameterization of the sampling step

    def __post_init__(self) -> None:
        if self.steps is not None and self.steps not in range(1, MAX_STEPS + 1):
            raise MeanFlowError(f"--steps must be from 1 to {MAX_STEPS}, got {self.steps}.")
        for name in ("heads", "split"):
            value = getattr(self, name)
            if value is not None and not (type(value) is int and value > 0):
                raise MeanFlowError(f"--{name} must be a positive integer, got {value}.")
        for name, choices in OPTION_CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise MeanFlowError(f"--{name} must be one of {', '.join(choices)}, got {value!r}.")
        for name in ("guidance", "latent_scale", "noise_scale"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise MeanFlowError(
                    f"--{name.replace('_', '-')} must be positive and finite, got {value}."
                )

    def get_family_options(
        self, family_name: str, supported_options: tuple[str, ...] = ()
    ) -> dict[str, object]:
        """Returns the FAMILY_OPTIONS that are set. Raises if one is not in `supported_options`."""
        options = {key: value for key in FAMILY_OPTIONS if (value := getattr(self, key))}
        if unsupported := options.keys() - supported_options:
            raise MeanFlowError(f"--{min(unsupported)} does not apply to {family_name}. Omit it.")
        return options

    def apply_to_spec(self, spec: Spec, has_guidance_input: bool) -> Spec:
        """Returns `spec` with these overrides applied and the overridden assumptions removed."""
        return replace(
            spec,
            guidance=self._resolve_guidance(spec, has_guidance_input),
            latents=self._resolve_latents(spec),
            noise_scale=self.noise_scale or spec.noise_scale,
            rounding=self.rounding or spec.rounding,
            steps=self.steps or spec.steps,
            assumed={k: v for k, v in spec.assumed.items() if getattr(self, k, None) is None},
        )

    def _resolve_guidance(self, spec: Spec, has_guidance_input: bool) -> Guidance | None:
        if self.guidance is None and self.guidance_interval is None:
            return spec.guidance
        detail = "that its checkpoint does not record"
        if spec.guidance:
            default = (spec.guidance.scale, spec.guidance.t_min, spec.guidance.t_max)
            requested = (self.guidance or default[0], *(self.guidance_interval or default[1:]))
            if has_guidance_input and requested[0] < 1:
                raise MeanFlowError(
                    f"--guidance must be at least 1 (no guidance), got {requested[0]}."
                )
            if has_guidance_input:
                return Guidance(requested[0], 0.0, *requested[1:])
            if all(map(math.isclose, requested, default)):
                return spec.guidance
            detail = "of {:g} on [{:g}, {:g}]".format(*default)
        raise MeanFlowError(
            f"{spec.description} was trained with a fixed guidance {detail}, so guidance "
            "cannot be overridden. Omit --guidance and --guidance-interval."
        )

    def _resolve_latents(self, spec: Spec) -> Latents | None:
        if spec.latents is None:
            if self.vae or self.latent_scale:
                raise MeanFlowError(
                    f"{spec.description} is a pixel-space model. Omit --vae and --latent-scale."
                )
            return None
        vae = self.vae or spec.latents.vae
        if self.latent_scale:  # this also resets the checkpoint's latent mean and std
            return Latents(vae, self.latent_scale)
        return replace(spec.latents, vae=vae)
