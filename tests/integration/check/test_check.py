import json
import re

import pytest

from helpers import get_error_message, run_meanflow
from meanflow_serve import MeanFlowError
from meanflow_serve.cli import app
from meanflow_serve.engines import open_engine
from meanflow_serve.export import validation_run


def test_check_reports_host_info_and_engine_timings():
    result = run_meanflow("check", "--engine", "onnx", "--max-batch", 16)
    assert result.returncode == 0, result.stderr
    for label in ("Versions:", "CPU:", "GPU:", "Driver:", "Shared memory:", "tritonserver"):
        assert label in result.stdout
    assert not re.search(r"Not installed:.*onnxruntime(,|$)", result.stdout, re.MULTILINE)
    *_, cpu_row = result.stdout.splitlines()
    assert cpu_row.split()[:4] == ["onnx", "fp32", "cpu", "passed"]
    assert "batch 1:" in cpu_row and "batch 16:" in cpu_row


@pytest.fixture
def run_check(pixel_checkpoint, monkeypatch, in_process_validation, few_validation_samples, capsys):
    """Runs `meanflow check` on the CPU engines, applying `corrupt` to OpenVINO's outputs."""

    def run(corrupt, precision="fp32"):
        def open_faulty_engine(name, *rest):
            if name == "torch":
                raise RuntimeError("too slow to compile in a test")
            engine = open_engine(name, *rest)
            return (lambda *inputs: corrupt(*engine(*inputs))) if name == "openvino" else engine

        monkeypatch.setattr(validation_run, "open_engine", open_faulty_engine)
        arguments = ["check", str(pixel_checkpoint), "--device=cpu", f"--precision={precision}"]
        try:
            app([*arguments, "--max-batch=8", "--json"], standalone_mode=False)
            message = None
        except MeanFlowError as error:
            message = str(error)
        report = json.loads(capsys.readouterr().out)
        assert report["ok"] == (message is None)
        return {row["engine"]: row["status"] for row in report["engines"]}, message

    monkeypatch.setattr(validation_run, "TIMING_DURATION_SECONDS", 0)
    monkeypatch.setattr("meanflow_serve.system.logs.LoggingConfig.apply", lambda self: None)
    return run


def test_check_continues_after_engine_failure(run_check):
    statuses = {"torch": "failed", "llvm": "passed", "openvino": "passed", "onnx": "passed"}
    assert run_check(lambda *outputs: outputs) == (statuses, None)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda pixels, finite: (pixels[::-1] if len(pixels) == 4 else pixels, finite),
        lambda pixels, finite: (pixels, ~finite),
        lambda pixels, finite: (pixels ^ 4, finite),
    ],
    ids=["wrong at one batch size", "non-finite", "imprecise in float32"],
)
def test_check_fails_on_wrong_images(run_check, corrupt):
    statuses, message = run_check(corrupt)
    assert (statuses["openvino"], statuses["onnx"]) == ("wrong", "passed")
    assert message == "Incorrect images from openvino fp32 on cpu."


@pytest.mark.parametrize(("mask", "status"), [(4, "imprecise"), (64, "wrong")])
def test_check_distinguishes_imprecise_from_wrong(run_check, monkeypatch, mask, status):
    monkeypatch.setattr("meanflow_serve.check.engines.get_cpu_precisions", lambda: {"bf16"})
    assert run_check(lambda pixels, finite: (pixels ^ mask, finite), "bf16")[0] == {
        "openvino": status
    }


def test_check_rejects_invalid_options(pixel_checkpoint):
    result = run_meanflow("check", pixel_checkpoint, "--random-weights")
    assert "takes no MODEL" in get_error_message(result)
    result = run_meanflow("check", "--engine=tensorrt", "--device=cpu")
    assert "Unsupported combination" in get_error_message(result)
