"""`meanflow check`."""

import json
import logging
from dataclasses import asdict
from typing import Annotated

from typer import Context, Option

from meanflow_serve.cli import common_options
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.system.logs import LoggingConfig


@common_options.add_export_options
def check(
    context: Context,
    model: common_options.ModelSource = None,
    random_weights: Annotated[
        bool,
        Option("--random-weights", help="Use iMF-B/2 with random weights, without a download."),
    ] = False,
    as_json: Annotated[
        bool, Option("--json", allow_from_autoenv=False, help="Print the report as a JSON object.")
    ] = False,
    verbose: Annotated[
        bool, Option("--verbose", help="Log debug messages and tracebacks.")
    ] = False,
    **export_options: object,
) -> None:
    """Build, parity-check and benchmark each engine this host supports.

    Reports the host's hardware first. Exits with status 1 if an engine produces incorrect images,
    or if no engine passes.
    """
    from meanflow_serve.check.engines import check_engines
    from meanflow_serve.check.host_info import HostInfo
    from meanflow_serve.checkpoints.overrides import Overrides
    from meanflow_serve.export.options import ExportOptions

    LoggingConfig(logging.DEBUG if verbose else logging.ERROR).apply()
    options = common_options.collect_options(ExportOptions, context)
    overrides = common_options.collect_options(Overrides, context)
    if random_weights and (model or overrides != Overrides()):
        raise MeanFlowError("--random-weights takes no MODEL and no model overrides.")

    def print_text(text: object) -> None:
        if not as_json:
            print(text, flush=True)

    print_text(host_info := HostInfo.detect())
    if random_weights:
        from meanflow_serve.model.synthetic import make_random_imf_b2

        generator = make_random_imf_b2()
    else:
        from meanflow_serve.checkpoints.loading import load_generator

        generator = load_generator(model, overrides)
    description, (height, width, _) = generator.spec.description, generator.image_shape
    print_text(
        f"\nChecking {description}, {width}x{height}. An engine can take minutes to build.\n"
    )
    results = []
    for result in check_engines(generator, options):
        print_text(result)
        results.append(result)

    incorrect_engines = [
        f"{result.engine} {result.precision} on {result.device}"
        for result in results
        if result.status == "wrong"
    ]
    is_ok = not incorrect_engines and any(result.status == "passed" for result in results)
    if as_json:
        report = {
            "machine": asdict(host_info),
            "model": description,
            "ok": is_ok,
            "engines": list(map(asdict, results)),
        }
        print(json.dumps(report, indent=2))
    if incorrect_engines:
        raise MeanFlowError(f"Incorrect images from {', '.join(incorrect_engines)}.")
    if not is_ok:
        raise MeanFlowError("No engine passed.")
