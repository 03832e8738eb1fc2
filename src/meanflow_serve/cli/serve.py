"""`meanflow serve`."""

import logging
import os
from typing import Annotated

from typer import Argument, Context, Option

from meanflow_serve.cli import common_options
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.protocol.inputs import DEFAULT_MODEL_NAME
from meanflow_serve.system.logs import LogFormat, LoggingConfig


@common_options.add_export_options
def serve(
    context: Context,
    model: Annotated[
        str | None,
        Argument(
            help=f"{common_options.SOURCE_HELP}; or a model repository. Default: the demo model."
        ),
    ] = None,
    host: Annotated[str, Option(help="Bind address of the HTTP and gRPC ports.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, help="HTTP port.")] = 8000,
    grpc_port: Annotated[int, Option(min=1, max=65535, help="gRPC port.")] = 8001,
    gateway: Annotated[
        bool, Option(help="Run the HTTP gateway. With --no-gateway, only gRPC is served.")
    ] = True,
    workers: Annotated[int, Option(min=1, max=256, help="Number of gateway processes.")] = 1,
    triton: Annotated[
        list[str] | None,
        Option(
            metavar="HOST:PORT",
            help="Start only the gateway, for the Triton server at this address. May be repeated.",
        ),
    ] = None,
    api_key: common_options.ApiKey = None,
    cors_origin: Annotated[
        list[str] | None,
        Option(metavar="URL", help="Allowed CORS origin. May be repeated."),
    ] = None,
    root_path: Annotated[
        str, Option(metavar="/PREFIX", help="URL prefix of the gateway behind a reverse proxy.")
    ] = "",
    max_queue: Annotated[
        int | None,
        Option(
            min=1, max=2**20, help="Queue capacity in images. Default: about 5 seconds of work."
        ),
    ] = None,
    timeout: Annotated[
        float | None, Option(min=0.001, max=86400, help="Gateway request timeout in seconds.")
    ] = None,
    log_format: Annotated[LogFormat, Option(help="Log output format.")] = "text",
    name: common_options.ModelName = DEFAULT_MODEL_NAME,
    verbose: Annotated[
        bool, Option("--verbose", help="Log debug messages and Triton's full output.")
    ] = False,
    **export_options: object,
) -> None:
    """Start Triton and the HTTP gateway."""
    from meanflow_serve.checkpoints.overrides import Overrides
    from meanflow_serve.export.options import ExportOptions
    from meanflow_serve.server import launch
    from meanflow_serve.server.settings import ServerSettings, normalize_origin, normalize_root_path

    LoggingConfig(logging.DEBUG if verbose else logging.INFO, log_format).apply()
    # Typer treats an empty variable as unset, so an unexpanded secret would disable authentication.
    if api_key is None and os.environ.get("MEANFLOW_API_KEY") == "":
        raise MeanFlowError("MEANFLOW_API_KEY is empty. Set it to a key, or unset it.")
    origins = filter(None, common_options.split_comma_separated(cors_origin or []))
    context.params.update(
        cors_origin=tuple(map(normalize_origin, origins)), root_path=normalize_root_path(root_path)
    )
    settings = common_options.collect_options(ServerSettings, context)
    options = common_options.collect_options(ExportOptions, context)
    overrides = common_options.collect_options(Overrides, context)
    if triton and (model or not gateway or (options, overrides) != (ExportOptions(), Overrides())):
        raise MeanFlowError(
            "--triton starts only the gateway, so it takes no MODEL, export option or --no-gateway."
        )
    if triton:
        launch.serve_gateway(common_options.split_comma_separated(triton), settings)
    else:
        launch.serve(model, options, overrides, settings)
