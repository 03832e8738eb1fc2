"""The training configuration, and the initial state of a new, fine-tuned or resumed run."""

import re
from dataclasses import asdict, dataclass, fields, replace
from typing import Annotated, Any, Literal

from pydantic import Field
from torch import Tensor

from meanflow_serve.checkpoints.loading import load_generator_and_vae
from meanflow_serve.checkpoints.native import Checkpoint, ModelConfig
from meanflow_serve.checkpoints.overrides import Overrides
from meanflow_serve.data.dataset import DatasetSummary
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.model.decoder import (
    get_downsampling_factor,
    is_tiny_vae_config,
    load_vae,
    read_latent_convention,
    read_vae_config,
)
from meanflow_serve.model.networks.dit import Architecture, DiT
from meanflow_serve.protocol.inputs import MAX_SEED, find_duplicate_names
from meanflow_serve.protocol.spec import Guidance, Latents
from meanflow_serve.training.class_matching import match_classes

DEFAULT_LATENT_IMAGE_SIZE = 256
ADJUSTABLE_ON_RESUME = {
    "steps",
    "batch_size",
    "learning_rate",
    "cooldown",
    "accumulate",
    "precision",
    "compile",
    *("snapshot_every", "snapshots", "measure", "measure_count"),
    "weight_init",  # has no effect after the first step
}

PositiveInt = Annotated[int, Field(ge=1, strict=True)]
FiniteFloat = Annotated[float, Field(allow_inf_nan=False, strict=True)]


@dataclass(frozen=True)
class TrainingConfig:
    """The settings of a run. Most fields that are None get defaults derived from the dataset.

    The field names are also command-line options, TOML keys and keys of a checkpoint's "recipe".
    """

    steps: PositiveInt = 10_000
    init: str | None = None  # the checkpoint to fine-tune
    weight_init: Literal["torch", "paper"] = "torch"
    model: str | None = None
    size: Annotated[PositiveInt, Field(le=2048)] | None = None
    max_size: PositiveInt = 64  # caps the default `size`; larger images need a latent model
    vae: str | None = None
    latent_scale: Annotated[FiniteFloat, Field(ge=1e-3)] = Latents.scale
    class_names: tuple[str, ...] | None = None
    flip: bool = False
    batch_size: Annotated[PositiveInt, Field(gt=1)] = 64  # global, summed over all ranks
    optimizer: Literal["muon", "adam"] = "muon"
    learning_rate: Annotated[FiniteFloat, Field(gt=0)] | None = None
    cooldown: Annotated[int, Field(ge=0)] = 0  # final steps, with the rate decaying to zero
    clip: Annotated[FiniteFloat, Field(ge=0)] = 1.0  # maximum gradient norm; 0 disables clipping
    objective: Literal["mf", "imf"] = "imf"
    omega: FiniteFloat = 1.0
    kappa: FiniteFloat = 0.5
    t_min: FiniteFloat = 0.0
    t_max: FiniteFloat = 1.0
    time_mean: FiniteFloat = -0.4
    time_std: Annotated[FiniteFloat, Field(ge=0.1)] = 1.0
    p: Annotated[FiniteFloat, Field(ge=0)] = 1.0  # exponent of the adaptive loss weight
    seed: Annotated[int, Field(ge=0, le=MAX_SEED)] = 0
    accumulate: PositiveInt | None = None  # gradient accumulation steps
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    compile: bool = False
    snapshot_every: PositiveInt | None = None
    snapshots: Annotated[int, Field(ge=0, strict=True)] = 10  # number of snapshots retained
    # The feature extractor and the sample count for each snapshot's Fréchet distance.
    measure: (
        Literal["inception", "dinov2", "dinov2-small", "dinov2-base", "dinov2-large"] | None
    ) = None
    measure_count: Annotated[PositiveInt, Field(ge=2, le=50_000)] = 1000

    @classmethod
    def from_saved(cls, saved_fields: dict[str, Any], settings: dict[str, Any]) -> "TrainingConfig":
        """Applies `settings` to a saved config. Rejects changes outside ADJUSTABLE_ON_RESUME."""
        # Checkpoints without an `objective` field were trained with "mf".
        config = cls(**{"objective": "mf", **saved_fields})
        for name in (field.name for field in fields(cls) if field.name not in ADJUSTABLE_ON_RESUME):
            if name in settings and settings[name] != getattr(config, name):
                raise MeanFlowError(
                    f"The run in --out has --{name.replace('_', '-')} {getattr(config, name)}, not "
                    f"{settings[name]}. Omit the option to resume the run, or choose another --out."
                )
        return replace(config, **settings)

    @property
    def guidance(self) -> Guidance:
        return Guidance(self.omega, self.kappa, self.t_min, self.t_max)

    def resolve_class_names(self, dataset: DatasetSummary) -> tuple[str, ...]:
        names = self.class_names or dataset.class_names
        if len(names) != len(dataset.class_names):
            raise MeanFlowError(
                f"The dataset has {len(dataset.class_names)} classes, but --class-names has "
                f"{len(names)} names. Check --data and --class-names."
            )
        # Python decodes non-UTF-8 file names to lone surrogates, which a response cannot encode.
        if invalid_names := [name for name in names if re.search("[\ud800-\udfff]", name)]:
            raise MeanFlowError(
                f"The class name {invalid_names[0]!a} is not UTF-8. "
                "Rename the class, or set --class-names."
            )
        if not self.class_names and (duplicates := find_duplicate_names(names)):
            raise MeanFlowError(
                f"The classes {', '.join(map(ascii, duplicates)):.200} differ only in case, "
                "spacing or Unicode form. Use one spelling for them, or set --class-names."
            )
        return names

    def fill_defaults(self, dataset: DatasetSummary, vae: Any) -> "TrainingConfig":
        """Returns a copy with unset `size`, `model` and `class_names` derived from `dataset`."""
        if vae:
            size = self.size or DEFAULT_LATENT_IMAGE_SIZE
            model = self.model or "B/2"
        else:
            size = self.size or max(4, min(dataset.image_size, self.max_size) // 4 * 4)
            # Targets about 8 x 8 tokens for small images, and up to 16 x 16 for larger ones.
            min_patch_size = max(size / 16, min(size / 8, 4))
            patch_size = next(
                p for p in range(1, size + 1) if size % p == 0 and p >= min_patch_size
            )
            model = self.model or f"{'T' if size <= 32 else 'S'}/{patch_size}"
        return replace(self, size=size, model=model, class_names=self.resolve_class_names(dataset))

    def create_model_config(
        self, dataset: DatasetSummary, vae: Any, latents: Latents | None
    ) -> ModelConfig:
        assert self.model and self.size and self.class_names
        if self.vae is None:
            # Uses x-prediction, because a narrow network cannot propagate a patch's noise to u.
            architecture = Architecture.from_name(
                self.model, 1 if dataset.is_grayscale else 3, self.size, "x"
            )
            return ModelConfig(architecture, self.class_names, self.guidance)
        latent_size, remainder = divmod(self.size, factor := get_downsampling_factor(vae))
        if remainder:
            raise MeanFlowError(f"With this VAE, --size must be a multiple of {factor}.")
        architecture = Architecture.from_name(self.model, vae.config.latent_channels, latent_size)
        return ModelConfig(architecture, self.class_names, self.guidance, latents)


@dataclass(frozen=True)
class InitialState:
    """The resolved configs and the initial weights of a run."""

    config: TrainingConfig
    model_config: ModelConfig
    weights: dict[str, Tensor] | None = None  # None for random initialization
    vae: Any = None  # set if the VAE is already loaded


def resolve_initial_state(
    checkpoint: Checkpoint | None, settings: dict[str, Any], dataset: DatasetSummary
) -> InitialState:
    """Returns the state for resuming `checkpoint`, fine-tuning --init, or training from scratch."""
    if checkpoint and (state := checkpoint.training):
        config = TrainingConfig.from_saved(state["recipe"], settings)
        return InitialState(config, checkpoint.model_config, state["weights"])
    _reject_tiny_vae(settings.get("vae"))
    if settings.get("init"):
        return _load_fine_tuning_state(settings, dataset)
    config = TrainingConfig(**settings)
    vae, latents = None, None
    if config.vae:
        vae, latents = load_vae(config.vae), Latents(config.vae, config.latent_scale)
        latents = latents if "latent_scale" in settings else read_latent_convention(config.vae)
        config = replace(config, latent_scale=latents.scale)
    config = config.fill_defaults(dataset, vae)
    return InitialState(config, config.create_model_config(dataset, vae, latents), vae=vae)


def _reject_tiny_vae(source: str | None) -> None:
    """Raises if `source` is a tiny VAE, whose encoder only approximates the full VAE's latents."""
    if source and is_tiny_vae_config(read_vae_config(source)):
        raise MeanFlowError(
            "A tiny VAE is for decoding only. Train with the full VAE that it approximates, such "
            "as the one that --latent selects, and pass the tiny VAE to `meanflow serve --vae`."
        )


def _load_fine_tuning_state(settings: dict[str, Any], dataset: DatasetSummary) -> InitialState:
    overrides = Overrides(vae=settings.get("vae"), latent_scale=settings.get("latent_scale"))
    generator, vae = load_generator_and_vae(settings["init"], overrides)
    network, spec = generator.network, generator.spec
    _reject_tiny_vae(spec.latents.vae if spec.latents else None)
    if type(network) is not DiT:
        raise MeanFlowError(
            f"The trainer does not support the architecture of {spec.description}. "
            "--init requires the paper's DiT, as in a native or SiT checkpoint."
        )
    fixed_settings: dict[str, Any] = {
        "model": str(network.architecture),
        "size": generator.image_shape[0],
    }
    for name, value in fixed_settings.items():
        if settings.get(name, value) != value:
            raise MeanFlowError(f"The --init model has --{name} {value}, not {settings[name]}.")
    if generator.image_shape[2] == 1 and not dataset.is_grayscale:
        raise MeanFlowError("The --init model is grayscale, but the dataset has color images.")
    guidance_settings = asdict(spec.guidance) if spec.guidance else {}
    if spec.latents:
        fixed_settings |= {"vae": spec.latents.vae, "latent_scale": spec.latents.scale}
    config = TrainingConfig(**guidance_settings | settings | fixed_settings)
    class_names = config.resolve_class_names(dataset)

    weights = network.state_dict()
    matches = match_classes(class_names, spec.class_names)
    if class_names != spec.class_names:
        # A matched class keeps its embedding. A new class copies the last row, the null class.
        rows = [-1 if match is None else match for match in matches]
        weights["class_embedding.weight"] = network.class_embedding.weight[[*rows, -1]]
    model_config = ModelConfig(network.architecture, class_names, config.guidance, spec.latents)
    return InitialState(replace(config, class_names=class_names), model_config, weights, vae)
