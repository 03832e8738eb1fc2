"""GPU selection and cgroup limits. See simulated_gpu/ for tests with an unusable driver."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from meanflow_serve import MeanFlowError
from meanflow_serve.engines import Runtime
from meanflow_serve.export import options
from meanflow_serve.export.options import Candidate
from meanflow_serve.system import devices, host
from meanflow_serve.system.devices import Devices, resolve_devices

CUDA_13_ARCHS = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]


@pytest.fixture(autouse=True)
def uncached_find_gpus(monkeypatch):
    find_gpus = devices.find_gpus.__wrapped__
    for module in (devices, options):
        monkeypatch.setattr(module, "find_gpus", find_gpus)


@pytest.fixture
def fake_gpus(monkeypatch):
    """A list to which a test appends (name, major, minor) for each fake GPU."""
    gpus = []

    def get_properties(index):
        name, major, minor = gpus[index]
        return SimpleNamespace(name=name, major=major, minor=minor, total_memory=2**34)

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", gpus.__len__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", CUDA_13_ARCHS.copy)
    monkeypatch.setattr(torch.cuda, "get_device_properties", get_properties)
    return gpus


def test_gpu_with_unsupported_capability_is_reported_and_skipped(fake_gpus, caplog):
    fake_gpus += [("V100", 7, 0), ("T4", 7, 5), ("L4", 8, 9), ("H100", 9, 0), ("Next", 13, 0)]
    assert resolve_devices("auto") == resolve_devices("cuda") == Devices((1, 2, 3, 4))
    assert "GPU 0 (V100) cannot be used: it has compute capability 7.0" in caplog.text
    assert resolve_devices("cuda:3,1") == Devices((3, 1))
    with pytest.raises(MeanFlowError, match="V100"):
        resolve_devices("cuda:1,0")


def test_gpu_is_reported_unusable_with_cpu_only_pytorch(monkeypatch, caplog):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(devices, "find_driver", lambda: devices.DriverInfo("580.1", ("L4",)))
    assert resolve_devices("auto") == Devices()
    assert "GPU 0 (L4) cannot be used" in caplog.text and "built without CUDA" in caplog.text


def test_tensorrt_rejects_mixed_gpu_models(fake_gpus, monkeypatch):
    fake_gpus += [("L4", 8, 9), ("H100", 9, 0), ("L4", 8, 9)]
    monkeypatch.setattr(options, "get_engine_runtime", lambda *_: Runtime("tensorrt", "11", "L4"))
    assert Candidate("tensorrt", "fp16", Devices((0, 2))).get_runtime().gpu == "L4"
    with pytest.raises(MeanFlowError, match="specific to one GPU model"):
        Candidate("tensorrt", "fp16", Devices((0, 1))).get_runtime()


@pytest.mark.parametrize(
    ("cgroup", "files", "limit"),
    [
        ("0::/", {"memory.max": "1000"}, 1000),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "2000"}, 2000),
        ("5:cpu:/\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "3000"}, 3000),
        ("0::/", {"memory.max": "max"}, None),
        ("4:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
    ],
)
def test_memory_limit_respects_cgroup(cgroup, files, limit, tmp_path, monkeypatch):
    for name, text in (files | {"cgroup": cgroup}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    assert host.get_memory_limit() == (limit or psutil.virtual_memory().total)


@pytest.mark.parametrize(("quota", "cpu_count"), [("max", 64), ("250000", 3), ("20000", 1)])
def test_cpu_count_respects_cgroup_quota(tmp_path, monkeypatch, quota, cpu_count):
    (tmp_path / "cgroup").write_text("0::/\n")
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert host.get_cpu_count() == cpu_count


def test_avx2_isa_limit_disables_bf16_and_int8(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "avx2")
    assert not devices.get_cpu_precisions() & {"bf16", "int8"}
