"""Engine fallback: a runtime failure selects the next engine, and a bug fails the export."""

import os
import signal
from dataclasses import replace

import pytest
import torch

from meanflow_serve import MeanFlowError
from meanflow_serve.engines import open_engine
from meanflow_serve.errors import NonFiniteImageError, ParityError
from meanflow_serve.export import builder, exporter, options, validation_run
from meanflow_serve.export.cache import get_cached_export
from meanflow_serve.export.cache_records import CANDIDATE_RECORD_FILE
from meanflow_serve.export.exporter import export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.export.workload import Workload
from meanflow_serve.system.devices import get_cpu_precisions
from meanflow_serve.system.processes import UnexpectedChildError

AUTO_OPTIONS = ExportOptions(device="cpu", precision="fp32", max_batch=2)
# OpenVINO is the first choice for a small model.
FALLBACK_ENGINE = "llvm" if "int16" in get_cpu_precisions() else "onnx"


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch, few_validation_samples):
    monkeypatch.setenv("MEANFLOW_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def milliseconds(monkeypatch):
    """The simulated time per batch, by engine name."""
    times = {"openvino": 1.0, "llvm": 2.0, "onnx": 3.0}
    get_timing = validation_run.BuiltEngine.timing.fget

    def simulate_timing(built):
        return replace(get_timing(built), milliseconds={1: times[built.candidate.engine]})

    monkeypatch.setattr(validation_run.BuiltEngine, "timing", property(simulate_timing))
    return times


@pytest.fixture
def load_errors(monkeypatch, in_process_validation):
    """The exception that `open_engine` raises, by engine name."""
    errors = {}

    def open_or_raise(name, *args):
        if name in errors:
            raise errors[name]
        return open_engine(name, *args)

    monkeypatch.setattr(validation_run, "open_engine", open_or_raise)
    return errors


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory.\nTried 2 GiB"), TypeError("no builder")]
)
def test_runtime_error_falls_back_to_next_engine(generator, tmp_path, load_errors, caplog, error):
    load_errors["openvino"] = error
    assert export(generator, tmp_path, AUTO_OPTIONS).manifest.info.engine == FALLBACK_ENGINE
    [line] = [r.getMessage() for r in caplog.records if r.levelname == "WARNING"]
    assert line.startswith(f"Not using openvino fp32 on cpu: {type(error).__name__}: ")
    assert "\n" not in line


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGKILL])
def test_native_crash_falls_back_to_next_engine(generator, tmp_path, monkeypatch, caplog, number):
    (tmp_path / "openvino.py").write_text(f"import os; os.kill(os.getpid(), {int(number)})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert (
        export(generator, tmp_path / "models", AUTO_OPTIONS).manifest.info.engine == FALLBACK_ENGINE
    )
    assert f"the validation process ended with status -{int(number)}" in caplog.text


def test_partial_trace_is_not_reused(generator, tmp_path, monkeypatch):
    write = builder.write_onnx_graph

    def fail_once(model, path):
        monkeypatch.setattr(builder, "write_onnx_graph", write)
        path.write_bytes(b"half")
        raise RuntimeError("cannot trace")

    monkeypatch.setattr(builder, "write_onnx_graph", fail_once)
    # So that llvm is not tried.
    monkeypatch.setattr(options, "get_cpu_precisions", lambda: {"fp32"})
    assert export(generator, tmp_path, AUTO_OPTIONS).manifest.info.engine == "onnx"


def test_programming_error_in_child_fails_export(generator, tmp_path, monkeypatch, capfd):
    # The engine's `load_engine` iterates over the batch sizes, inside `open_engine`.
    monkeypatch.setattr(Workload, "get_compiled_batch_sizes", lambda *args: None)
    with pytest.raises(UnexpectedChildError, match="TypeError"):
        export(generator, tmp_path / "models", AUTO_OPTIONS)
    assert "in load_engine" in capfd.readouterr().err
    assert not (tmp_path / "models" / "meanflow").exists()


@pytest.mark.parametrize(
    ("module", "function_name"), [(builder, "write_onnx_graph"), (exporter, "quantize_engine")]
)
def test_programming_error_fails_export_and_is_not_cached(
    generator, tmp_path, monkeypatch, in_process_validation, module, function_name
):
    monkeypatch.setattr(options, "get_cpu_precisions", lambda: {"fp32", "int8"})
    monkeypatch.setattr(exporter, "MIN_QUANTIZATION_FLOPS", 0)
    monkeypatch.setattr(module, function_name, None)
    with pytest.raises(TypeError, match="not callable"):
        get_cached_export(generator, ExportOptions(device="cpu", max_batch=1))
    assert not list((tmp_path / "cache").rglob(CANDIDATE_RECORD_FILE))


def test_requested_engine_has_no_fallback(generator, tmp_path, load_errors):
    load_errors["openvino"] = MemoryError()
    with pytest.raises(MeanFlowError, match=r"^Cannot use openvino fp32 on cpu: MemoryError$"):
        export(
            generator, tmp_path, ExportOptions(engine="openvino", precision="fp32", device="cpu")
        )


def test_nan_weights_fail_export_without_fallback(generator, tmp_path, caplog):
    generator.network.head.bias[0] = torch.nan
    with pytest.raises(NonFiniteImageError):
        export(generator, tmp_path, AUTO_OPTIONS)
    assert "Not using" not in caplog.text


def test_cache_retries_engine_after_transient_failure(generator, load_errors):
    load_errors["openvino"] = torch.OutOfMemoryError("busy")
    fallback, _ = get_cached_export(generator, AUTO_OPTIONS)
    assert fallback.manifest.info.engine == FALLBACK_ENGINE
    assert get_cached_export(generator, AUTO_OPTIONS)[0] == fallback
    load_errors.clear()
    assert get_cached_export(generator, AUTO_OPTIONS)[0].manifest.info.engine == "openvino"


def test_parity_failure_is_cached_and_logged_at_every_start(generator, load_errors, caplog):
    load_errors["openvino"] = ParityError("PSNR too low")
    fallback, _ = get_cached_export(generator, AUTO_OPTIONS)
    load_errors.clear()
    assert get_cached_export(generator, AUTO_OPTIONS)[0] == fallback
    assert caplog.text.count("Not using openvino fp32 on cpu: PSNR too low") == 2


@pytest.mark.avx2
def test_restart_reuses_cached_selection(generator, load_errors, milliseconds):
    milliseconds["llvm"] = 0.5
    model, _ = get_cached_export(generator, AUTO_OPTIONS)
    recorded = [(timing.engine, timing.milliseconds) for timing in model.manifest.timings]
    assert recorded == [("llvm", {1: 0.5}), ("openvino", {1: 1.0})]
    milliseconds["llvm"] = 2.0
    load_errors.update(dict.fromkeys(milliseconds, AssertionError("built again")))
    assert get_cached_export(generator, AUTO_OPTIONS)[0] == model
    # If Triton rejects the selected export, the slower candidate is rebuilt.
    load_errors.clear()
    fallback, _ = get_cached_export(
        generator, AUTO_OPTIONS, rejected_exports={model.ensemble_directory: "wrong images"}
    )
    assert fallback.manifest.info.engine == "openvino"


@pytest.mark.avx2
@pytest.mark.parametrize(("failure_count", "expected"), [(1, "llvm"), (2, "openvino")])
def test_failing_later_candidate_is_attempted_twice(
    generator, load_errors, milliseconds, failure_count, expected
):
    milliseconds["llvm"], load_errors["llvm"] = 0.5, MemoryError()
    for _ in range(failure_count):
        assert get_cached_export(generator, AUTO_OPTIONS)[0].manifest.info.engine == "openvino"
    load_errors.clear()
    assert get_cached_export(generator, AUTO_OPTIONS)[0].manifest.info.engine == expected


def test_int8_is_retried_after_transient_failure(generator, monkeypatch, in_process_validation):
    errors = [MemoryError(), ParityError("PSNR too low"), AssertionError("tried a third time")]

    def raise_next_error(*_, **__):
        raise errors.pop(0)

    monkeypatch.setattr(options, "get_cpu_precisions", lambda: {"fp32", "int8"})
    monkeypatch.setattr(exporter, "MIN_QUANTIZATION_FLOPS", 0)
    monkeypatch.setattr(exporter, "quantize_engine", raise_next_error)
    for _ in range(3):
        get_cached_export(generator, ExportOptions(device="cpu", max_batch=1))
    assert len(errors) == 1
