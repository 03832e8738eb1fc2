"""The sampling and decoding settings of a model, independent of its checkpoint format."""

from dataclasses import dataclass, field, replace
from typing import Literal

from meanflow_serve.errors import MeanFlowError

SD_VAE = "stabilityai/sd-vae-ft-mse"
MAX_REPORTED_STATISTICS = 128  # longest latent mean or std that /info reports
Rounding = Literal["half_even", "half_up", "down"]


@dataclass(frozen=True)
class Guidance:
    """Guidance that is trained into a model, or is an input of iMF and pMF. Defaults to none."""

    omega: float = 1.0
    kappa: float = 0.0
    t_min: float = 0.0
    t_max: float = 1.0

    def __post_init__(self) -> None:
        if not (self.omega > 0 and 0 <= self.kappa < 1 and 0 <= self.t_min <= self.t_max <= 1):
            raise MeanFlowError(
                f"{self} is out of range: it needs omega > 0, 0 <= kappa < 1 "
                "and 0 <= t_min <= t_max <= 1."
            )

    @property
    def scale(self) -> float:
        """The equivalent classifier-free guidance scale."""
        return self.omega / (1 - self.kappa)


@dataclass(frozen=True)
class Latents:
    """Latent decoding settings: `vae`, a hub name or directory, decodes z / scale * std + mean."""

    vae: str = SD_VAE
    scale: float = 0.18215
    # A scalar, one value per channel, or one value per element of a square latent.
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @property
    def summary(self) -> "Latents":
        """A copy for /info, without `mean` and `std` if either exceeds MAX_REPORTED_STATISTICS."""
        is_long = max(len(self.mean), len(self.std)) > MAX_REPORTED_STATISTICS
        return replace(self, mean=(), std=()) if is_long else self


class AmbiguousSetting(str):
    """A `Spec.assumed` entry whose alternatives change the images, so an override is required."""


@dataclass(frozen=True)
class Spec:
    """Everything except the weights that determines a model's images.

    Fingerprints hash its `repr`. Renaming this class, Guidance or a field of either would prevent
    unfinished sample runs from resuming.
    """

    description: str  # family and size, as in "iMF-B/2"
    class_names: tuple[str, ...]
    guidance: Guidance | None = None  # None if the checkpoint does not record it
    latents: Latents | None = None
    noise_scale: float = 1.0
    rounding: Rounding = "half_even"
    steps: int = 1
    weights: str = "ema"
    # Assumed settings that the checkpoint omits, keyed by the name of their override, if any.
    assumed: dict[str, str] = field(default_factory=dict)
