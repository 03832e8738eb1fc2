"""Engine and precision selection, with simulated timings."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from meanflow_serve.engines.timing import EngineTiming
from meanflow_serve.errors import MeanFlowError, ParityError
from meanflow_serve.export import exporter, options
from meanflow_serve.export.options import Candidate, ExportOptions
from meanflow_serve.export.selection import select_candidate
from meanflow_serve.export.validation_run import BuiltEngine, PrecisionBreakdown
from meanflow_serve.system.devices import Devices, GpuInfo
from tiny_generators import make_tiny_generator

BASELINE, CUSTOM = "torch fp16 on cuda:0", "torch fp16 with custom kernels on cuda:0"
TENSORRT, CPU = "tensorrt fp16 on cuda:0", "openvino fp32 on cpu"


@pytest.fixture(scope="module")
def conv_generator():
    return make_tiny_generator("SiT")


@pytest.fixture
def select_engine(conv_generator, monkeypatch):
    """Selects among candidates, given their times at batch sizes 1 and 32. All others fail."""
    monkeypatch.setattr(options, "find_gpus", lambda: [GpuInfo(0, "H100", 2**36, (9, 0))])
    monkeypatch.setattr(options, "get_cpu_precisions", lambda: {"fp32", "int16"})
    monkeypatch.setattr(options, "get_engine_runtime", lambda engine, device: None)

    def run(milliseconds, gpus=(0,), generator=conv_generator, **requested):
        def get_timings(candidate):
            run.measured.append(str(candidate))
            if str(candidate) not in milliseconds:
                raise ParityError("PSNR too low")
            times = dict(zip((1, 32), milliseconds[str(candidate)], strict=True))
            return [EngineTiming(candidate.engine, candidate.precision, "", False, times)]

        run.measured, requested = [], ExportOptions(**requested)
        groups = exporter.get_candidate_groups(generator, "", requested, Devices(gpus))
        selected, run.timings = select_candidate(groups, get_timings)
        return str(selected)

    return run


@pytest.mark.parametrize(
    ("custom", "expected"),
    [
        ((5, 100), BASELINE),
        ((3.8, 76), BASELINE),
        ((3, 60), CUSTOM),
        ((4, 50), CUSTOM),
        ((2.5, 80), CUSTOM),
        ((8, 50), BASELINE),
    ],
    ids=["slower", "within margin", "faster", "throughput", "latency", "double latency"],
)
def test_custom_kernels_are_selected_only_if_faster_by_margin(select_engine, custom, expected):
    assert select_engine({BASELINE: (4, 80), CUSTOM: custom}) == expected


def test_each_gpu_engine_is_timed_in_its_first_passing_precision(select_engine):
    onnx = "onnx fp32 on cuda:0"
    assert (
        select_engine({BASELINE: (4, 80), CUSTOM: (3, 60), TENSORRT: (2, 40), onnx: (9, 99)})
        == TENSORRT
    )
    assert select_engine.measured == [BASELINE, CUSTOM, TENSORRT, "onnx fp16 on cuda:0", onnx]
    assert [timing.milliseconds[1] for timing in select_engine.timings] == [2, 4, 3, 9]


def test_model_without_convolutions_has_no_custom_kernel_candidate(select_engine):
    assert (
        select_engine({BASELINE: (4, 80), CUSTOM: (1, 1)}, generator=make_tiny_generator("pMF"))
        == BASELINE
    )


def test_requested_engine_is_never_replaced(select_engine):
    times = {BASELINE: (4, 80), CUSTOM: (3, 60), TENSORRT: (9, 99), "onnx fp16 on cuda:0": (1, 1)}
    assert select_engine(times, engine="tensorrt") == TENSORRT
    assert select_engine(times, engine="torch") == CUSTOM
    with pytest.raises(MeanFlowError, match="Cannot use tensorrt fp32"):
        select_engine({BASELINE: (4, 80)}, engine="tensorrt")


def test_cpu_is_selected_only_if_no_gpu_engine_passes(select_engine):
    assert select_engine({BASELINE: (4, 80), CPU: (1, 1)}) == BASELINE
    assert select_engine({CPU: (1, 1)}) == CPU


@pytest.mark.parametrize(
    ("min_weights", "has_amx", "is_compared"),
    [(10**9, False, True), (0, True, True), (0, False, False)],
)
def test_cpu_engines_are_compared_for_a_small_model_or_with_amx(
    select_engine, monkeypatch, min_weights, has_amx, is_compared
):
    monkeypatch.setattr(options, "LARGE_MODEL_WEIGHT_COUNT", min_weights)
    monkeypatch.setattr(options, "has_amx", lambda: has_amx)
    llvm = "llvm int16 on cpu"
    assert select_engine({CPU: (4, 80), llvm: (2, 40)}, gpus=()) == llvm
    assert select_engine({CPU: (2, 40), llvm: (4, 80)}, gpus=()) == (CPU if is_compared else llvm)
    assert select_engine.measured == [CPU] * is_compared + [llvm]


@pytest.mark.parametrize(
    ("base", "milliseconds", "expected"),
    [
        ("int16", {"int8": 95}, ["int16", "int8"]),
        ("int16", {"int8": 86}, ["int16", "int8"]),
        ("int16", {"int8": 84}, ["int8", "int16"]),
        ("fp32", {"int16": 70, "int8": 65}, ["int16", "fp32", "int8"]),
        ("fp32", {"int16": 70, "int8": 55}, ["int8", "int16", "fp32"]),
    ],
)
def test_lower_precision_must_save_15_percent_of_measured_time(
    monkeypatch, base, milliseconds, expected
):
    built = BuiltEngine(Candidate("llvm", base, Devices()), None, None, 1, None, {1: [0.1]})

    def simulate_quantization(builder, base, precisions, precision, min_saving):
        # The cost model predicts a large saving, which must not affect the selection.
        breakdown = PrecisionBreakdown(**{precision: 0.5}, saving=0.5)
        return replace(base, breakdown=breakdown, run_seconds={1: [milliseconds[precision] / 1e3]})

    monkeypatch.setattr(exporter, "quantize_engine", simulate_quantization)
    builder = SimpleNamespace(
        options=ExportOptions(),
        workload=SimpleNamespace(flops=1e12),
        build=lambda candidate: built,
        require_parity=lambda built: built,
    )
    best, _ = exporter.build_best_precision(builder, built.candidate, "")
    assert [timing.precision for timing in best.timings] == expected
