import pytest

from meanflow_serve import MeanFlowError
from meanflow_serve.export import options, workload
from meanflow_serve.export.options import Candidate, ExportOptions, list_candidates
from meanflow_serve.export.workload import Workload
from meanflow_serve.system.devices import Devices, GpuInfo


@pytest.mark.parametrize(
    ("engine", "flops", "max_batch", "expected"),
    [
        ("tensorrt", 6e11, None, (1, 2, 4, 8, 16, 32)),
        ("tensorrt", 6e11, 100, (1, 2, 4, 8, 16, 32, 64, 100)),
        ("torch", 6e11, 100, (1, 2, 4, 8, 16, 32)),
        ("torch", 1e9, None, (1, 2, 4, 8, 16, 32, 64, 128, 256)),
    ],
)
def test_gpu_compiled_batch_sizes(engine, flops, max_batch, expected, monkeypatch):
    monkeypatch.setattr(workload, "find_gpus", lambda: [GpuInfo(0, "H100", 80 * 2**30)])
    model_workload = Workload(flops, 10**6, 2**14)
    candidate = Candidate(engine, "fp16", Devices((0,)))
    assert (
        model_workload.get_compiled_batch_sizes(
            candidate, max_batch or model_workload.get_default_max_batch(candidate)
        )
        == expected
    )
    assert max_batch or model_workload.get_default_max_batch(candidate) == expected[-1]


def test_gpu_default_batch_is_limited_by_noise_bytes():
    pmf_512 = Workload(6 * 10**10, 10**6, noise_bytes=4 * 3 * 512 * 512)
    assert pmf_512.get_default_max_batch(Candidate("tensorrt", "fp16", Devices())) == 32


def test_candidate_order_depends_on_devices(monkeypatch):
    def list_names(devices, **kwargs):
        return [str(candidate) for candidate in list_candidates(ExportOptions(**kwargs), devices)]

    monkeypatch.setattr(options, "get_cpu_precisions", lambda: {"fp32"})
    on_cpu = ["openvino fp32 on cpu", "onnx fp32 on cpu"]
    on_gpu = [
        f"{e} {p} on cuda:0,1" for e in ("torch", "tensorrt", "onnx") for p in ("fp16", "fp32")
    ]
    assert list_names(Devices()) == on_cpu
    assert list_names(Devices((0, 1))) == on_gpu + on_cpu
    assert list_names(Devices((0, 1)), device="cuda") == on_gpu
    with pytest.raises(MeanFlowError, match="Available: openvino fp32"):
        list_names(Devices(), precision="bf16")


@pytest.mark.parametrize("name", ["", "../up", "a.b", "a b"])
def test_options_reject_invalid_model_name(name):
    with pytest.raises(MeanFlowError, match="Invalid model name"):
        ExportOptions(name=name)


def test_large_model_prefers_llvm_without_amx(monkeypatch):
    def list_names(weight_count, **kwargs):
        candidates = list_candidates(ExportOptions(**kwargs), Devices(), weight_count)
        return [f"{candidate.engine} {candidate.precision}" for candidate in candidates]

    monkeypatch.setattr(options, "get_cpu_precisions", lambda: {"fp32", "int16", "bf16"})
    monkeypatch.setattr(options, "has_amx", lambda: False)
    llvm, openvino = ["llvm int16", "llvm fp32"], ["openvino bf16", "openvino fp32"]
    assert list_names(10**8) == [*llvm, *openvino, "onnx fp32"]
    assert list_names(10**6) == [*openvino, *llvm, "onnx fp32"]
    monkeypatch.setattr(options, "has_amx", lambda: True)
    assert list_names(10**8) == list_names(10**6)
    assert list_names(10**8, precision="fp32")[0] == "llvm fp32"


def test_slow_fp16_gpu_uses_fp16_only_if_requested(monkeypatch):
    def get_precisions(**kwargs):
        candidates = list_candidates(ExportOptions(device="cuda", **kwargs), Devices((0,)))
        return {candidate.precision for candidate in candidates}

    monkeypatch.setattr(options, "find_gpus", lambda: [GpuInfo(0, "GTX 1080", 2**33, (6, 1))])
    assert get_precisions() == {"fp32"} and get_precisions(precision="fp16") == {"fp16"}
