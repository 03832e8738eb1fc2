"""`meanflow generate`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from meanflow_serve.cli import common_options
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.protocol.inputs import check_seeds

MAX_SEED_COUNT = 100_000


@common_options.add_override_options
def generate(
    context: Context,
    model: common_options.ModelSource = None,
    classes: Annotated[
        str | None,
        Option(help=f"{common_options.CLASSES_HELP}. Default: the first few classes."),
    ] = None,
    seeds: Annotated[
        str | None,
        Option(help="Comma-separated seeds or ranges, such as 4-6,42. Default: the first few."),
    ] = None,
    out: Annotated[
        Path,
        Option(help="A .png or .tiff file for an image grid, or a directory for one PNG each."),
    ] = Path("grid.png"),
    device: common_options.Device = "auto",
    **overrides: object,
) -> None:
    """Generate images in float32, without an export or a server.

    The image grid has one row per class and one column per seed.
    """
    seed_values = None if seeds is None else _parse_seeds(seeds)

    from meanflow_serve.checkpoints.loading import load_generator
    from meanflow_serve.checkpoints.overrides import Overrides
    from meanflow_serve.clients.sample_plan import parse_classes
    from meanflow_serve.evaluation.image_output import is_grid_path, write_images
    from meanflow_serve.model.image_grid import get_preview_grid_size
    from meanflow_serve.system.devices import resolve_devices

    is_grid_path(out)  # rejects an invalid --out before a model is downloaded
    device = resolve_devices(device).primary_device
    generator = load_generator(model, common_options.collect_options(Overrides, context)).to(device)
    default_range = range(get_preview_grid_size(generator))
    names = generator.class_names
    class_ids = default_range[: len(names)] if classes is None else parse_classes(classes, names)
    write_images(generator, model or "demo", class_ids, seed_values or default_range, out)
    print(out)


def _parse_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for item in filter(None, map(str.strip, text.split(","))):
        if not (match := re.fullmatch(r"([0-9]{1,20})(?:\s*-\s*([0-9]{1,20}))?", item)):
            raise MeanFlowError(
                f"--seeds must contain numbers and ranges, such as 4-6,42, not {item!r:.60}."
            )
        first, last = int(match[1]), int(match[2] or match[1])
        check_seeds([first, last])
        if first > last:
            raise MeanFlowError(f"--seeds has the descending range {item}.")
        seeds += range(first, last + 1)[: MAX_SEED_COUNT + 1]
        if len(seeds) > MAX_SEED_COUNT:
            break
    if not 0 < len(seeds) <= MAX_SEED_COUNT:
        raise MeanFlowError(
            f"--seeds must select 1 to {MAX_SEED_COUNT} seeds. For more, use `meanflow sample`."
        )
    return seeds
