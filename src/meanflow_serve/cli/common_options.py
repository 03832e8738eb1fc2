"""Options shared by several commands, and their defaults."""

from collections.abc import Callable, Mapping
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from typer import Argument, Context, Option

from meanflow_serve.protocol.fidelity import CITABLE_MIN_PSNR, DEFAULT_MIN_PSNR
from meanflow_serve.protocol.inputs import MAX_SEED

T = TypeVar("T")
Command = Callable[..., None]

SOURCE_HELP = "A checkpoint, FILE.py:FUNCTION, hf://OWNER/REPOSITORY/FILE or a name such as imf-b2"
CLASSES_HELP = "Comma-separated class IDs, ranges or names, such as 3,10-19,tench"

ModelSource = Annotated[str | None, Argument(help=f"{SOURCE_HELP}. Default: the demo model.")]
Device = Annotated[str, Option(help="Compute device: auto, cpu or cuda[:N,...].")]
ModelName = Annotated[str, Option(help="Model name in Triton.")]
ApiKey = Annotated[
    str | None, Option(help="API key for HTTP and gRPC. Prefer setting MEANFLOW_API_KEY.")
]
FirstSeed = Annotated[int, Option(min=0, max=MAX_SEED, help="First of the consecutive seeds.")]
Classes = Annotated[str | None, Option(help=f"{CLASSES_HELP}. Default: all classes.")]
Order = Annotated[
    Literal["mixed", "imf"],
    Option(
        help="Sample order. mixed cycles through the classes. imf groups by class and uses "
        "seed i XOR 42, as in the evaluation of iMF and pMF."
    ),
]
ExtractorName = Literal["inception", "dinov2", "dinov2-small", "dinov2-base", "dinov2-large"]
Features = Annotated[
    ExtractorName | None,
    Option(help="Feature extractor. Default: that of the saved statistics, or else inception."),
]
# MEANFLOW_WEIGHTS belongs to the export option that selects a checkpoint's weights.
InceptionWeights = Annotated[
    Path | None,
    Option(
        help="Inception weights file. Default: downloaded on first use.",
        envvar="MEANFLOW_FID_WEIGHTS",
        allow_from_autoenv=False,
    ),
]
ImageSize = Annotated[
    int | None,
    Option(
        min=1,
        max=4096,
        help="Crop and resize all images to this width and height before feature extraction.",
    ),
]


def _declare_export_options(
    engine: Annotated[
        str, Option(help="Inference engine: auto, llvm, onnx, openvino, tensorrt or torch.")
    ] = "auto",
    precision: Annotated[
        str, Option(help="Precision: auto, no-int8 or fp32; int16, bf16 or int8 (CPU); fp16 (GPU).")
    ] = "auto",
    device: Device = "auto",
    max_batch: Annotated[
        int | None,
        Option(
            min=1, max=4096, help="Maximum batch size. Default: depends on the model and device."
        ),
    ] = None,
    min_psnr: Annotated[
        float, Option(help="Minimum PSNR of any image against float32, in dB.")
    ] = DEFAULT_MIN_PSNR,
    fingerprint: Annotated[
        str | None,
        Option(allow_from_autoenv=False, help="Accept only the export with this fingerprint."),
    ] = None,
) -> None:
    """Declares the options of every command that exports. Only its signature is used."""


def _declare_override_options(
    guidance: Annotated[float | None, Option(help="Guidance scale, for iMF and pMF.")] = None,
    guidance_interval: Annotated[
        tuple[float, float] | None,
        Option(metavar="T_MIN T_MAX", help="Interval of t in which guidance applies."),
    ] = None,
    steps: Annotated[int | None, Option(help="Network evaluations per image. Default: 1.")] = None,
    weights: Annotated[
        str | None, Option(help="Weights to load: ema, raw or a named set in the checkpoint.")
    ] = None,
    vae: Annotated[
        str | None,
        Option(
            help="Replacement VAE, full or tiny (such as madebyollin/taesd): a hub name or "
            "directory."
        ),
    ] = None,
    latent_scale: Annotated[
        float | None, Option(help="Latents are divided by this factor before decoding.")
    ] = None,
    noise_scale: Annotated[float | None, Option(help="Scale factor of the initial noise.")] = None,
    rounding: Annotated[
        str | None, Option(help="Rounding mode for 8-bit pixels: half_even, half_up or down.")
    ] = None,
    heads: Annotated[
        int | None, Option(help="Number of attention heads, if the checkpoint does not record it.")
    ] = None,
    split: Annotated[
        int | None, Option(help="Number of blocks conditioned on t, for Decoupled MeanFlow.")
    ] = None,
    coefficients: Annotated[
        str | None, Option(help="SoFlow's step parameterization: euler or trig.")
    ] = None,
) -> None:
    """Declares the options of every command that loads a model. Only its signature is used."""


def _extend_signature(command: Command, *groups: Command) -> Command:
    """Replaces `**options` in the signature that Typer reads with the parameters of `groups`."""
    *parameters, _ = signature(command).parameters.values()
    declared_names = {parameter.name for parameter in parameters}
    parameters += [
        parameter
        for group in groups
        for parameter in signature(group).parameters.values()
        if parameter.name not in declared_names
    ]
    command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return command


def add_export_options(command: Command) -> Command:
    return _extend_signature(command, _declare_export_options, _declare_override_options)


def add_override_options(command: Command) -> Command:
    return _extend_signature(command, _declare_override_options)


def collect_options(options_class: type[T], context: Context) -> T:
    """Builds a dataclass from the command's options that match its field names."""
    names = options_class.__annotations__.keys() & context.params.keys()
    return options_class(**{name: context.params[name] for name in names})


def filter_unset_options(context: Context, values: Mapping[str, object]) -> dict[str, object]:
    """Returns the entries of `values` for options that the user left unset or set to "auto"."""

    def is_unset(name: str) -> bool:
        source = context.get_parameter_source(name)
        return context.params[name] == "auto" or source is None or source.name == "DEFAULT"

    return {name: value for name, value in values.items() if is_unset(name)}


def get_citable_defaults(context: Context) -> dict[str, object]:
    """Returns the export defaults of `sample` and `evaluate`, whose results may be published.

    Options that the user set are omitted, and a specific --precision disables both defaults.
    """
    if context.params["precision"] not in ("auto", "no-int8"):
        return {}
    return filter_unset_options(context, {"precision": "no-int8", "min_psnr": CITABLE_MIN_PSNR})


def split_comma_separated(values: list[str]) -> list[str]:
    """Flattens the values of a repeated option, each of which may be a comma-separated list."""
    return [item.strip() for value in values for item in value.split(",")]
