"""`meanflow export` and `meanflow rollback`, which modify a model repository."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from meanflow_serve.cli import common_options
from meanflow_serve.protocol.inputs import DEFAULT_MODEL_NAME

DEFAULT_REPOSITORY = Path("model_repository")


@common_options.add_export_options
def export(
    context: Context,
    ckpt: Annotated[str, Argument(help=f"{common_options.SOURCE_HELP}.")],
    repository: Annotated[Path, Option(help="Output model repository.")] = DEFAULT_REPOSITORY,
    name: common_options.ModelName = DEFAULT_MODEL_NAME,
    onnx: Annotated[
        Path | None,
        Option(
            metavar="FILE.onnx",
            allow_from_autoenv=False,
            help="Write a single portable ONNX file instead of a repository.",
        ),
    ] = None,
    **export_options: object,
) -> None:
    """Export a checkpoint to a Triton model repository."""
    from meanflow_serve.checkpoints.loading import load_generator
    from meanflow_serve.checkpoints.overrides import Overrides
    from meanflow_serve.export import exporter
    from meanflow_serve.export.options import ExportOptions

    options = common_options.collect_options(ExportOptions, context)
    generator = load_generator(ckpt, common_options.collect_options(Overrides, context))
    if onnx:
        from meanflow_serve.export.portable_onnx import export_onnx

        info = export_onnx(generator, onnx, options)
        return print(f"Wrote {info.description} to {onnx}. Its fingerprint is {info.fingerprint}.")
    model = exporter.export(generator, repository, options)
    print(f"{model.manifest.info}\nServe it with: meanflow serve {repository}")


def rollback(
    repository: Annotated[Path, Argument(help="Model repository to modify.")] = DEFAULT_REPOSITORY,
    name: common_options.ModelName = DEFAULT_MODEL_NAME,
) -> None:
    """Restore a model's previous export. A server running on the repository reloads it."""
    from meanflow_serve.export.publish import roll_back_export

    info = roll_back_export(repository, name).manifest.info
    print(f"{info}\nIts fingerprint is {info.fingerprint}. Roll back again to undo this.")
