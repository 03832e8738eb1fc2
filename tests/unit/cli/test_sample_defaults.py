"""The export options that `meanflow sample MODEL` passes to its temporary server."""

import pytest
import typer

from meanflow_serve.cli import app
from meanflow_serve.clients.sample_files import write_record
from meanflow_serve.clients.sample_plan import SamplePlan, SampleRecord
from meanflow_serve.system.files import SAMPLE_RECORD_FILE

COMMAND_GROUP = typer.main.get_command(app)


class ServerStartedError(Exception):
    """Aborts the command at server startup, and carries the server's arguments."""


@pytest.fixture
def get_export_options(monkeypatch, tmp_path):
    """Returns the engine, precision, min_psnr and fingerprint that the server is started with."""

    def start_fake_server(arguments):
        raise ServerStartedError(arguments)

    def run(*sample_arguments):
        with pytest.raises(ServerStartedError) as exception_info:
            app(
                ["sample", "--out", str(tmp_path / "s.npz"), *sample_arguments],
                standalone_mode=False,
            )
        values = (
            COMMAND_GROUP.commands["serve"]
            .make_context("serve", exception_info.value.args[0])
            .params
        )
        return tuple(values[name] for name in ("engine", "precision", "min_psnr", "fingerprint"))

    monkeypatch.setattr("meanflow_serve.server.temporary.run_temporary_server", start_fake_server)
    return run


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", ("auto", "no-int8", 50)),
        ("imf-b2", ("auto", "no-int8", 50)),
        ("imf-b2 --engine openvino", ("openvino", "no-int8", 50)),
        ("imf-b2 --precision auto", ("auto", "no-int8", 50)),
        ("imf-b2 --min-psnr 40", ("auto", "no-int8", 40)),
        ("imf-b2 --precision int8", ("auto", "int8", 40)),
    ],
)
def test_new_run_uses_citable_defaults_unless_overridden(get_export_options, arguments, expected):
    assert get_export_options(*arguments.split()) == (*expected, None)


def test_environment_variable_overrides_citable_defaults(get_export_options, monkeypatch):
    monkeypatch.setenv("MEANFLOW_PRECISION", "bf16")
    assert get_export_options("imf-b2") == ("auto", "bf16", 40, None)


def write_unfinished_run(directory, model_info):
    (work_directory := directory / "s.npz.partial").mkdir()
    write_record(
        work_directory / SAMPLE_RECORD_FILE, SampleRecord.from_plan(SamplePlan(50_000), model_info)
    )


def test_resumed_run_requests_original_export(get_export_options, model_info, tmp_path):
    model_info.engine, model_info.precision = "openvino", "int8"
    write_unfinished_run(tmp_path, model_info)
    assert get_export_options("imf-b2") == ("openvino", "int8", 40, "0123")
    assert get_export_options("imf-b2", "--min-psnr=30") == ("openvino", "int8", 30, "0123")


def test_resumed_int16_run_uses_original_min_psnr(get_export_options, model_info, tmp_path):
    model_info.engine, model_info.precision = "llvm", "int16"
    write_unfinished_run(tmp_path, model_info)
    assert get_export_options("imf-b2") == ("llvm", "int16", 50, "0123")
    assert get_export_options("imf-b2", "--precision=int16") == ("llvm", "int16", 40, "0123")
