"""`meanflow sample`."""

import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from meanflow_serve.cli import common_options
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.protocol.inputs import MAX_SEED

if TYPE_CHECKING:
    from meanflow_serve.clients.sample_plan import SampleRecord


def sample(
    context: Context,
    out: Annotated[
        Path, Option(help="Output .npz file in ADM's format, or a directory for PNG files.")
    ],
    serving: Annotated[
        list[str] | None,
        Argument(
            metavar="[MODEL] [OPTIONS OF SERVE]",
            help="Arguments of `meanflow serve` for the temporary server that is started without "
            "--server. Default: the demo model.",
        ),
    ] = None,
    server: Annotated[
        list[str] | None,
        Option(metavar="HOST:PORT", help="gRPC address of a running server. May be repeated."),
    ] = None,
    count: Annotated[
        int, Option(min=1, max=MAX_SEED + 1, help="Number of images to generate.")
    ] = 50_000,
    first_seed: common_options.FirstSeed = 0,
    classes: common_options.Classes = None,
    order: common_options.Order = "mixed",
    name: Annotated[
        str | None, Option(help="Model name, if the server has several models.")
    ] = None,
    api_key: common_options.ApiKey = None,
    patience: Annotated[
        float, Option(min=0, help="Timeout in seconds while no server is available.")
    ] = 60,
) -> None:
    """Generate samples in bulk and write them to disk.

    Rerunning the command resumes an interrupted run. Unless --precision is set, a checkpoint is
    exported without int8 and with a PSNR of at least 50 dB against float32.
    """
    from meanflow_serve.clients import Client, sample_files, sample_plan, sampler

    if server and serving:
        raise MeanFlowError(
            f"Unexpected {serving[0]!r}: --server takes no MODEL and no `serve` options."
        )
    plan = sample_plan.SamplePlan(count, first_seed, order)
    # This also rejects an invalid --out before a model is exported.
    existing_record = sample_files.find_run_record(out)
    with ExitStack() as stack:
        if not server:
            from meanflow_serve.server.temporary import run_temporary_server

            arguments = list(serving or [])
            arguments += _build_default_export_arguments(context, arguments, existing_record)
            try:
                address, api_key = stack.enter_context(run_temporary_server(arguments))
            except SystemExit:  # the server has already printed its error
                if existing_record:
                    sys.exit(_format_resume_error(out, existing_record))
                raise
            server = [address]
        addresses = common_options.split_comma_separated(server)
        client = stack.enter_context(
            Client(*addresses, model=name, api_key=api_key, patience=patience)
        )
        info = client.info()
        if classes is not None:
            class_ids = _select_classes(classes, info.class_names, existing_record)
            plan = replace(plan, classes=class_ids)
        print(sampler.write_samples(client, info, plan, out).model_dump_json())


def _select_classes(
    text: str, class_names: tuple[str, ...], existing_record: "SampleRecord | None"
) -> tuple[int, ...]:
    """Parses --classes. A run started by release 0.6.0 keeps reading digits as class IDs."""
    from meanflow_serve.clients.sample_plan import parse_classes

    with suppress(MeanFlowError):
        legacy_class_ids = parse_classes(text, class_names, numbers_first=True)
        if existing_record and existing_record.samples.classes == legacy_class_ids:
            return legacy_class_ids
    return parse_classes(text, class_names)


def _build_default_export_arguments(
    context: Context, serve_arguments: list[str], existing_record: "SampleRecord | None"
) -> list[str]:
    """Returns `serve` arguments for the export options that the user did not set.

    A new run uses the citable defaults, and a resumed run uses its original export.
    """
    from meanflow_serve.server.triton.placement import find_repository

    command_group: Any = context.find_root().command
    serve_context = command_group.commands["serve"].make_context("serve", list(serve_arguments))
    if find_repository(serve_context.params["model"]):
        return []  # a repository's engine and precision were fixed at export
    defaults = citable_defaults = common_options.get_citable_defaults(serve_context)
    if existing_record:
        model = existing_record.model
        original_export = {name: model[name] for name in ("engine", "precision", "fingerprint")}
        defaults = common_options.filter_unset_options(serve_context, original_export)
        # `min_psnr` determines which layers use int16, so a rebuild needs the original value.
        if model["precision"] == "int16" and "min_psnr" in citable_defaults:
            defaults["min_psnr"] = citable_defaults["min_psnr"]
    return [f"--{name.replace('_', '-')}={value}" for name, value in defaults.items()]


def _format_resume_error(output_path: Path, existing_record: "SampleRecord") -> str:
    export = "{description} on {engine} {precision}".format_map(existing_record.model)
    return (
        f"{output_path} was started with {export}, and its rows are kept. Pass the original MODEL "
        "and options or a repository that contains that export, or choose another --out."
    )
