"""`meanflow fid`."""

import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from meanflow_serve.cli import common_options
from meanflow_serve.errors import MeanFlowError, translate_disk_full_errors

log = logging.getLogger(__name__)

FULL_DISK_ADVICE = "Free disk space, or choose a path on another disk."


def fid(
    a: Annotated[
        Path,
        Argument(
            help="Generated set: a sample file, image directory, training dataset or statistics."
        ),
    ],
    b: Annotated[
        Path | None, Argument(help="Reference set, in the same formats. Optional with --save.")
    ] = None,
    features: common_options.Features = None,
    weights: common_options.InceptionWeights = None,
    size: common_options.ImageSize = None,
    save: Annotated[
        Path | None, Option(help="Save the last input's feature statistics to this .npz file.")
    ] = None,
    record: Annotated[Path | None, Option(help="Also write the JSON result to this file.")] = None,
    device: common_options.Device = "auto",
) -> None:
    """Compute the Fréchet distance between two image sets.

    Prints the result as JSON, then the distance on its own line.
    """
    from meanflow_serve.evaluation.fid import (
        SECONDARY_METRICS,
        FeatureOptions,
        compute_metrics,
        compute_statistics,
    )
    from meanflow_serve.system.files import write_file

    if b is None and (save is None or record):
        raise MeanFlowError("Pass two inputs to compare, or one input and --save.")
    if save and save.suffix.lower() != ".npz":
        raise MeanFlowError(f"--save must be an .npz file, not {save.name}.")
    if save and record and save.resolve() == record.resolve():
        raise MeanFlowError(f"--save and --record must be different files, but both are {save}.")
    for path in filter(None, (save, record)):
        _reject_existing_path(path)
        path.parent.mkdir(parents=True, exist_ok=True)

    paths = [a, b] if b else [a]
    statistics = compute_statistics(paths, FeatureOptions(features, weights, size, device))
    # Print the result before writing any file, so that a failed write does not lose it.
    if b:
        result = compute_metrics(paths, statistics, device)
        for warning in result["warnings"]:
            log.warning("%s", warning)
        for name in SECONDARY_METRICS:
            log.info("%s: %s", name, result["left_blank"].get(name) or f"{result[name]:.6g}")
        print(json.dumps(result), f"{result['value']:.6f}", sep="\n")
    if save:
        _reject_existing_path(save)  # it may have been created during feature extraction
        with translate_disk_full_errors(save, FULL_DISK_ADVICE):
            statistics[-1].save(save)
        log.info("Saved the statistics of %s in %s.", paths[-1], save)
    if record:
        _reject_existing_path(record)
        with translate_disk_full_errors(record, FULL_DISK_ADVICE):
            write_file(record, json.dumps(result, indent=2) + "\n")


def _reject_existing_path(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise MeanFlowError(f"{path} exists. Delete it, or choose another path.")
