"""`meanflow evaluate`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Argument, Context, Option

from meanflow_serve.cli import common_options
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.protocol.inputs import MAX_SEED

T = TypeVar("T")


@common_options.add_export_options
def evaluate(
    context: Context,
    reference: Annotated[
        Path, Option(help="Reference images or statistics, in any format of `meanflow fid`.")
    ],
    out: Annotated[Path, Option(help="Output directory for the table, plot and image grids.")],
    models: Annotated[
        list[str] | None,
        Argument(
            metavar="[MODEL]...",
            help=f"{common_options.SOURCE_HELP}. A training run's directory expands to all its "
            "snapshots. Default: the demo model.",
        ),
    ] = None,
    guidance: Annotated[
        str | None, Option(help="Comma-separated guidance scales to sweep, such as 6,8.")
    ] = None,
    steps: Annotated[
        str | None, Option(help="Comma-separated sampling step counts to sweep, such as 1,2.")
    ] = None,
    count: Annotated[
        int, Option(min=2, max=MAX_SEED + 1, help="Number of images to generate per table row.")
    ] = 50_000,
    first_seed: common_options.FirstSeed = 0,
    classes: common_options.Classes = None,
    order: common_options.Order = "mixed",
    features: common_options.Features = None,
    inception_weights: common_options.InceptionWeights = None,
    size: common_options.ImageSize = None,
    **export_options: object,
) -> None:
    """Compute FID and other metrics over a sweep of models and settings.

    Each combination of MODEL, --guidance and --steps is one table row. Rerunning the command
    resumes an interrupted sweep.
    """
    guidance_values = _parse_sweep_values("guidance", guidance, float)
    step_counts = _parse_sweep_values("steps", steps, int)

    from meanflow_serve.checkpoints.overrides import Overrides
    from meanflow_serve.clients.sample_plan import SamplePlan
    from meanflow_serve.evaluation import sweep, sweep_directory, sweep_report
    from meanflow_serve.evaluation.fid import FeatureOptions
    from meanflow_serve.export.options import ExportOptions

    # --guidance and --steps are lists here. The sweep sets these overrides for each row.
    context.params.update(common_options.get_citable_defaults(context), guidance=None, steps=None)
    options = common_options.collect_options(ExportOptions, context)
    config = sweep.SweepConfig(
        models=models or [None],
        guidance=guidance_values,
        steps=step_counts,
        overrides=common_options.collect_options(Overrides, context),
        plan=SamplePlan(count, first_seed, order),
        classes=classes,
        reference=reference,
        feature_options=FeatureOptions(features, inception_weights, size, options.device),
        export_options=options,
    )
    table_rows, errors = sweep.run_sweep(config, out)
    for row in table_rows:
        print(f"{row['metric']} {row['distance']:.6f}  {sweep_report.format_label(row)}")
    if table_rows:
        print(out / sweep_directory.TABLE_FILE)
    if errors:
        raise MeanFlowError(f"{len(errors)} of the rows failed. First error: {errors[0]}")


def _parse_sweep_values(
    name: str, text: str | None, parse_value: Callable[[str], T]
) -> list[T | None]:
    """Parses the list in option `name`. An unset option yields [None], the model's default."""
    if text is None:
        return [None]
    try:
        values: list[T | None] = [parse_value(item) for item in text.replace(",", " ").split()]
    except ValueError:
        values = []
    if not values:
        raise MeanFlowError(f"--{name} must be a list of numbers, such as 1,2, not {text!r:.60}.")
    return values
