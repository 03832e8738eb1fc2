"""`meanflow train`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Context, Option

from meanflow_serve.cli import common_options
from meanflow_serve.protocol.spec import SD_VAE


def _declare_train_option(name: str, help: str) -> Any:
    """Declares an option set by MEANFLOW_TRAIN_<name>, since other commands use MEANFLOW_<name>."""
    return Option(help=help, envvar=f"MEANFLOW_TRAIN_{name}", allow_from_autoenv=False)


def train(
    context: Context,
    data: Annotated[
        Path,
        Option(
            help="Dataset: one subdirectory per class, a flat image directory, IDX files "
            "or an .npz file."
        ),
    ],
    out: Annotated[Path, Option(help="Output directory. An existing run in it is resumed.")],
    preset: Annotated[
        str | None, Option(help="Preset: quick, or imagenet-b4, -b2, -m2, -l2 or -xl2.")
    ] = None,
    config: Annotated[Path | None, Option(help="TOML file that sets the options below.")] = None,
    init: Annotated[
        str | None, Option(help="Checkpoint to fine-tune, in the native, SiT or Flax format.")
    ] = None,
    weight_init: Annotated[
        Literal["torch", "paper"] | None,
        Option(help="Weight initialization: PyTorch's defaults or the MeanFlow paper's."),
    ] = None,
    steps: Annotated[
        int | None, _declare_train_option("STEPS", "Training step at which to stop.")
    ] = None,
    model: Annotated[
        str | None, Option(help="Network size (T, S, B, M, L or XL) and patch size, such as B/2.")
    ] = None,
    size: Annotated[
        int | None,
        _declare_train_option("SIZE", "Width and height of the training images, in pixels."),
    ] = None,
    max_size: Annotated[
        int | None, Option(help="Upper limit on the default --size, in pixels.")
    ] = None,
    latent: Annotated[
        bool | None, Option("--latent", help=f"Train in the latent space of {SD_VAE}.")
    ] = None,
    vae: Annotated[
        str | None,
        _declare_train_option(
            "VAE", "Train in this AutoencoderKL's latent space: a hub name or directory."
        ),
    ] = None,
    latent_scale: Annotated[
        float | None,
        _declare_train_option(
            "LATENT_SCALE", "Latent scaling factor. Default: from the VAE's configuration."
        ),
    ] = None,
    class_names: Annotated[
        str | None, Option(help="Comma-separated class names, in class ID order.")
    ] = None,
    flip: Annotated[
        bool | None, Option(help="Flip images horizontally with probability 0.5.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(help="Global batch size, summed over all ranks.")
    ] = None,
    optimizer: Annotated[Literal["muon", "adam"] | None, Option(help="Optimizer.")] = None,
    learning_rate: Annotated[
        float | None,
        Option(help="Learning rate. Default: depends on the optimizer and network width."),
    ] = None,
    cooldown: Annotated[
        int | None, Option(help="Number of final steps over which the learning rate decays to 0.")
    ] = None,
    clip: Annotated[
        float | None, Option(help="Maximum gradient norm. 0 disables clipping.")
    ] = None,
    objective: Annotated[
        Literal["mf", "imf"] | None,
        Option(help="Training objective: MeanFlow (mf) or Improved MeanFlow (imf)."),
    ] = None,
    omega: Annotated[
        float | None, Option(help="Guidance weight of the ground-truth velocity.")
    ] = None,
    kappa: Annotated[
        float | None, Option(help="Guidance weight of the model's predicted velocity.")
    ] = None,
    t_min: Annotated[
        float | None, Option(help="Lower bound of the guidance interval in t.")
    ] = None,
    t_max: Annotated[
        float | None, Option(help="Upper bound of the guidance interval in t.")
    ] = None,
    time_mean: Annotated[
        float | None, Option(help="Mean of the logit-normal distribution of r and t.")
    ] = None,
    time_std: Annotated[
        float | None, Option(help="Standard deviation of the logit-normal distribution of r and t.")
    ] = None,
    p: Annotated[float | None, Option(help="Exponent of the adaptive loss weight.")] = None,
    seed: Annotated[
        int | None, Option(help="Seed for the initial weights, data order and noise.")
    ] = None,
    accumulate: Annotated[
        int | None,
        Option(help="Gradient accumulation passes per step. Default: chosen to fit in memory."),
    ] = None,
    precision: Annotated[
        Literal["auto", "bf16", "fp32"] | None,
        _declare_train_option(
            "PRECISION", "Compute precision. auto uses bf16 if the hardware supports it."
        ),
    ] = None,
    compile: Annotated[bool | None, Option(help="Use torch.compile.")] = None,
    snapshot_every: Annotated[
        int | None, Option(help="Steps between EMA snapshots. Default: a tenth of --steps.")
    ] = None,
    snapshots: Annotated[
        int | None, Option(help="Number of snapshots to keep. 0 disables them. Default: 10.")
    ] = None,
    measure: Annotated[
        common_options.ExtractorName | None,
        Option(help="Compute each snapshot's Fréchet distance with this feature extractor."),
    ] = None,
    measure_count: Annotated[
        int | None, Option(help="Number of images for each --measure evaluation.")
    ] = None,
    device: common_options.Device = "auto",
    cache: Annotated[
        Path | None, Option(help="Cache directory for decoded images. Default: OUT/cache.")
    ] = None,
) -> None:
    """Train a model and write OUT/ckpt.pt.

    An omitted option defaults to a value derived from the dataset, or to its value in the resumed
    run. docs/training.md lists the defaults.
    """
    from meanflow_serve.training import presets, run

    run.train(data, out, presets.resolve_settings(context.params, config), device, cache)
