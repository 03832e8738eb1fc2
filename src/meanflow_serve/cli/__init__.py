"""The `meanflow` command. Subcommands import their dependencies lazily, so --help is fast.

Typer derives command and option names from the function and parameter names in this package.
"""

import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

from meanflow_serve import __version__
from meanflow_serve.cli.cache import cache
from meanflow_serve.cli.check import check
from meanflow_serve.cli.evaluate import evaluate
from meanflow_serve.cli.export import export, rollback
from meanflow_serve.cli.fid import fid
from meanflow_serve.cli.generate import generate
from meanflow_serve.cli.sample import sample
from meanflow_serve.cli.serve import serve
from meanflow_serve.cli.train import train
from meanflow_serve.errors import MeanFlowError, translate_import_errors
from meanflow_serve.system.command_line import redact_option
from meanflow_serve.system.logs import LoggingConfig
from meanflow_serve.system.signals import get_stop_signals

app = typer.Typer(
    help="Train, export and serve one-step MeanFlow image generators.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (check, generate, serve, export, rollback, sample, fid, evaluate, train, cache):
    # `sample` forwards unknown options to its temporary server.
    settings = {"auto_envvar_prefix": "MEANFLOW", "ignore_unknown_options": command is sample}
    app.command(context_settings=settings)(command)


@app.callback(invoke_without_command=True)
def _print_version(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        print(f"meanflow {__version__}")
        raise typer.Exit


def _set_environment_variable_hint(error: typer.TyperException) -> None:
    """Makes an error name the environment variable, if that was the invalid value's source."""
    if not (isinstance(error, typer.BadParameter) and error.ctx and error.param):
        return
    name = str(error.param.name)
    if (source := error.ctx.get_parameter_source(name)) and source.name == "ENVIRONMENT":
        error.param_hint = str(error.param.envvar or f"MEANFLOW_{name.upper()}")


def main(arguments: list[str] | None = None) -> NoReturn:
    redact_option("--api-key")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # gRPC's fork handlers would run for every subprocess, and no subprocess needs them.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    LoggingConfig().apply()
    # Raise KeyboardInterrupt for every stop signal, so that each command has one cleanup path.
    for signal_number in set(get_stop_signals()) - {signal.SIGINT}:
        signal.signal(signal_number, signal.default_int_handler)
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with translate_import_errors():
            sys.exit(app(arguments or ["--help"], prog_name="meanflow", standalone_mode=False))
    except typer.TyperException as error:
        _set_environment_variable_hint(error)
        print(f"Error: {error.format_message()}\nSee --help.", file=sys.stderr)
        sys.exit(2)
    except (MeanFlowError, OSError) as error:
        sys.exit(f"Error: {error}")
