"""Each environment variable has the same meaning in every command."""

import re
from collections import defaultdict

import pytest
import typer

from helpers import ROOT, get_error_message, run_meanflow
from meanflow_serve.cli import app

COMMANDS = typer.main.get_command(app).commands
MODEL_LOADING_COMMANDS = {"check", "serve", "export", "generate", "evaluate"}
# Options that share a variable normally share one declaration. These have per-command help texts.
COMMANDS_WITH_SEPARATE_HELP = {
    "MEANFLOW_NAME": {"check", "serve", "export", "rollback", "sample"},  # the model name
    "MEANFLOW_VERBOSE": {"check", "serve"},  # debug logging
    "MEANFLOW_OUT": {"generate", "sample", "evaluate", "train"},  # the output path
    "MEANFLOW_GUIDANCE": MODEL_LOADING_COMMANDS,  # a list in `evaluate`
    "MEANFLOW_STEPS": MODEL_LOADING_COMMANDS,  # a list in `evaluate`
    "MEANFLOW_CLASSES": {"generate", "sample", "evaluate"},  # the classes to generate
    "MEANFLOW_COUNT": {"sample", "evaluate"},  # the number of images to generate
}


def get_environment_variables(command, option):
    """Returns the environment variables that Click reads for `option`."""
    names = [option.envvar] if isinstance(option.envvar, str) else list(option.envvar or ())
    if getattr(option, "allow_from_autoenv", False):
        names.append(f"{command.context_settings['auto_envvar_prefix']}_{option.name.upper()}")
    return names


OPTIONS_BY_VARIABLE = defaultdict(dict)
for name, command in COMMANDS.items():
    for option in command.params:
        for variable in get_environment_variables(command, option):
            OPTIONS_BY_VARIABLE[variable][name] = option


@pytest.mark.parametrize(
    "variable", [name for name in OPTIONS_BY_VARIABLE if len(OPTIONS_BY_VARIABLE[name]) > 1]
)
def test_options_sharing_a_variable_are_equivalent(variable):
    options = OPTIONS_BY_VARIABLE[variable].values()
    # In `evaluate`, --weights selects checkpoint weights, so Inception's option has a prefix.
    assert len({option.opts[0].replace("inception-", "") for option in options}) == 1
    if len({option.help for option in options}) > 1:
        assert OPTIONS_BY_VARIABLE[variable].keys() <= COMMANDS_WITH_SEPARATE_HELP.get(
            variable, set()
        )


def test_variables_read_directly_by_source_are_known():
    """The API key, the cache directory and the Inception weights are also set by options."""
    directories = ("src/meanflow_serve", "clients", "export", "server")
    paths = (path for directory in directories for path in (ROOT / directory).rglob("*.py"))
    source = "".join(path.read_text() for path in paths)
    direct_variables = set(
        re.findall(r'(?:environ\.get\(|environ\[|getenv\()"(MEANFLOW_\w+)"', source)
    )
    assert direct_variables & OPTIONS_BY_VARIABLE.keys() == {
        "MEANFLOW_API_KEY",
        "MEANFLOW_CACHE",
        "MEANFLOW_FID_WEIGHTS",
    }


def test_export_variables_do_not_affect_train_or_fid(monkeypatch):
    monkeypatch.setenv("MEANFLOW_STEPS", "2")
    monkeypatch.setenv("MEANFLOW_WEIGHTS", "raw")

    def parse_options(name, *arguments):
        return COMMANDS[name].make_context(name, list(arguments)).params

    for name in ("export", "serve", "check"):
        assert (parse_options(name, "model")["steps"], parse_options(name, "model")["weights"]) == (
            2,
            "raw",
        )
    assert parse_options("train", "--data=a", "--out=b")["steps"] is None
    assert parse_options("fid", "a")["weights"] is None


def test_train_shares_only_out_and_device_variables():
    shared_variables = {
        name
        for name, options in OPTIONS_BY_VARIABLE.items()
        if "train" in options and len(options) > 1
    }
    assert shared_variables == {"MEANFLOW_OUT", "MEANFLOW_DEVICE"}


def test_invalid_value_error_names_its_variable(monkeypatch):
    monkeypatch.setenv("MEANFLOW_PORT", "tcp://10.0.0.1:8000")
    assert "MEANFLOW_PORT" in get_error_message(run_meanflow("serve"))
    assert "'--port'" in get_error_message(run_meanflow("serve", "--port", "0"))
