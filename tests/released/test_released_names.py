"""Every option and Python name documented in release 0.2.0 (commit 3a0033e) still exists."""

import dataclasses
import inspect
import json
import os
import pkgutil
import runpy
from importlib.util import find_spec

import pytest
import torch
import typer

import meanflow_serve
from helpers import ROOT
from meanflow_serve.checkpoints.hub import SHORT_NAMES
from meanflow_serve.cli import app
from meanflow_serve.training.config import TrainingConfig
from meanflow_serve.training.presets import PRESETS
from released_files import FILES_0_2, assert_includes, read_expected_json

RELEASED_OPTIONS = read_expected_json("options.json")
COMMANDS = typer.main.get_command(app).commands
OVERRIDES = (
    "guidance",
    "guidance_interval",
    "steps",
    "weights",
    "vae",
    "latent_scale",
    "noise_scale",
)
# These variables once set two unrelated options. They keep their meaning in the other commands.
RENAMED_VARIABLES = {
    **{
        ("train", f"MEANFLOW_{name}"): f"MEANFLOW_TRAIN_{name}"
        for name in ("STEPS", "SIZE", "VAE", "LATENT_SCALE")
    },
    ("fid", "MEANFLOW_WEIGHTS"): "MEANFLOW_FID_WEIGHTS",
}
ERROR_NAMES = ("InvalidInput", "Unauthorized", "Unavailable", "ModelChanged")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("MEANFLOW_")]:
        monkeypatch.delenv(name)


def get_released_parameters(command, options):
    """Returns a command's released options if `options` is true, or else its positionals."""
    return [
        p for p in RELEASED_OPTIONS["commands"][command] if p["name"].startswith("--") == options
    ]


def parse_arguments(command, *argv):
    """Parses `argv`, and returns options keyed by flag and positional arguments keyed by index."""
    values = COMMANDS[command].make_context(command, list(map(str, argv))).params
    values = json.loads(json.dumps(values, default=str))
    declared = COMMANDS[command].params
    positionals = [p for p in declared if p.param_type_name == "argument"]
    by_flag = {flag: values[p.name] for p in declared if p not in positionals for flag in p.opts}
    return by_flag | {i: values[p.name] for i, p in enumerate(positionals)}


def get_required_arguments(command, exclude=None):
    """Returns the arguments that the release required for `command`, without `exclude`."""
    argv = ["text" for p in get_released_parameters(command, options=False) if p.get("required")]
    for option in get_released_parameters(command, options=True):
        if option.get("required") and option != exclude:
            argv += [option["name"], "text"]
    return argv


def to_argv(value):
    return list(map(str, value if isinstance(value, list) else [value]))


@pytest.mark.parametrize("command", RELEASED_OPTIONS["commands"])
def test_defaults_and_required_arguments_are_unchanged(command):
    values = parse_arguments(command, *get_required_arguments(command))
    released = {option["name"]: option for option in get_released_parameters(command, options=True)}
    for key, parameter in (
        released | dict(enumerate(get_released_parameters(command, False)))
    ).items():
        default = "text" if parameter.get("required") else parameter["default"]
        assert (None if values[key] == [] else values[key]) == default, key


@pytest.mark.parametrize(
    "command", [name for name in RELEASED_OPTIONS["commands"] if name != "train"]
)
def test_positional_argument_order_is_unchanged(command):
    arguments = get_released_parameters(command, options=False)
    flags = [
        f"{p['name']}=text"
        for p in get_released_parameters(command, options=True)
        if p.get("required")
    ]
    values = parse_arguments(command, *flags, *(argument["name"] for argument in arguments))
    expected = [[p["name"]] if p.get("repeats") else p["name"] for p in arguments]
    assert [values[i] for i in range(len(arguments))] == expected


@pytest.mark.parametrize("command", RELEASED_OPTIONS["commands"])
def test_options_accept_released_values(command):
    for option in get_released_parameters(command, options=True):
        name, required_arguments = option["name"], get_required_arguments(command, exclude=option)
        if "takes" not in option:
            assert parse_arguments(command, *required_arguments, name)[name] is True, name
        if "negative" in option:
            assert (
                parse_arguments(command, *required_arguments, option["negative"])[name] is False
            ), name
        for value in option.get("takes", ()):
            repeat_count = 2 if option.get("repeats") else 1
            parsed = parse_arguments(
                command, *required_arguments, *[name, *to_argv(value)] * repeat_count
            )[name]
            assert parsed == ([value] * repeat_count if option.get("repeats") else value), name


@pytest.mark.parametrize("command", RELEASED_OPTIONS["commands"])
def test_environment_variables_set_options(command, monkeypatch):
    for option in get_released_parameters(command, options=True):
        if "variable" in option:
            value = next(v for v in option.get("takes", [True, False]) if v != option["default"])
            with monkeypatch.context() as patch:
                variable = RENAMED_VARIABLES.get((command, option["variable"]), option["variable"])
                patch.setenv(variable, " ".join(to_argv(value)))
                parsed = parse_arguments(command, *get_required_arguments(command, exclude=option))[
                    option["name"]
                ]
            assert parsed == ([value] if option.get("repeats") else value), option["variable"]


def test_train_ignores_export_precision_variable(monkeypatch):
    monkeypatch.setenv("MEANFLOW_PRECISION", "int8")
    assert parse_arguments("train", *get_required_arguments("train"))["--precision"] is None


def test_training_defaults_and_presets_are_unchanged():
    """The fields of TrainingConfig are also the keys of a --config file."""
    assert_includes(dataclasses.asdict(TrainingConfig()), RELEASED_OPTIONS["recipe"])
    assert_includes(PRESETS, RELEASED_OPTIONS["presets"])


def test_short_names_resolve_to_released_files():
    assert_includes(SHORT_NAMES, RELEASED_OPTIONS["short_names"])


def test_to_trt_script_runs_from_documented_path(monkeypatch):
    calls = []
    monkeypatch.setattr("meanflow_serve.cli.main", calls.append)
    monkeypatch.setattr("sys.argv", ["to_trt.py", "ckpt.pt"])
    runpy.run_path(str(ROOT / "export" / "to_trt.py"), run_name="__main__")
    values = parse_arguments(*calls[0])
    assert (calls[0][0], values[0], values["--engine"]) == ("export", "ckpt.pt", "tensorrt")


@pytest.mark.parametrize(
    "module", ["__main__", "clients", "errors", "export", "server", "server.stages"]
)
def test_documented_modules_exist(module):
    assert find_spec(f"meanflow_serve.{module}")


@pytest.mark.parametrize("stage", ["noise", "check"])
def test_modules_imported_by_stored_exports_exist(stage):
    """These modules can be imported only inside Triton, so only the serving tests run them."""
    module = f"meanflow_serve.server.stages.{stage}"
    sources = {path.read_text() for path in FILES_0_2.glob(f"repository/*.{stage}/1/model.py")}
    assert sources == {f"from {module} import TritonPythonModel\n"}
    assert find_spec(module)


@pytest.mark.parametrize("name", ERROR_NAMES)
def test_error_names_and_base_class_are_unchanged(name):
    error = pkgutil.resolve_name(f"meanflow_serve.errors:{name}")
    assert issubclass(error, meanflow_serve.MeanFlowError)


def test_load_accepts_documented_keywords():
    overrides = dict.fromkeys(OVERRIDES)
    generator = meanflow_serve.load(path=FILES_0_2 / "run", device="cpu", **overrides)
    assert (generator.noise_shape, generator.image_shape) == ((3, 8, 8), (8, 8, 3))
    assert generator.images(class_id=[0], seed=[1]).shape == (1, 8, 8, 3)
    noise, classes = torch.zeros(1, 3, 8, 8), torch.tensor([0])
    assert generator.sample(noise=noise, class_id=classes, steps=None).shape == noise.shape
    assert generator.sample(noise, classes, 2).shape == noise.shape
    with pytest.raises(meanflow_serve.MeanFlowError):
        generator.images([3], [1])


@pytest.mark.parametrize("client", ["Client", "AsyncClient"])
@pytest.mark.parametrize(
    ("method", "positional", "defaults"),
    [
        ("__init__", ["addresses"], {"model": None, "api_key": None, "patience": 60}),
        ("image", ["class_id", "seed"], {}),
        ("images", ["class_id", "seed"], {"bulk": False}),
        ("stream", ["rows"], {"bulk": False, "fingerprint": None}),
        ("info", [], {}),
    ],
)
def test_client_signatures_are_unchanged(client, method, positional, defaults):
    function = pkgutil.resolve_name(f"meanflow_serve.clients:{client}.{method}")
    signature = inspect.signature(function)
    call = signature.bind("self", *positional)
    assert list(call.arguments) == ["self", *positional]
    call.apply_defaults()
    assert_includes(call.arguments, defaults)


def test_batch_fields_are_unchanged():
    batch = pkgutil.resolve_name("meanflow_serve.clients:Batch")
    fields = {field.name for field in dataclasses.fields(batch)}
    assert fields >= {"images", "class_id", "seed", "fingerprint"}
