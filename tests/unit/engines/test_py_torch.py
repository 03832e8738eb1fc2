import pytest
import torch

from meanflow_serve import MeanFlowError
from meanflow_serve.engines import EngineSetup, py_torch
from meanflow_serve.export.trace import write_program


def get_backend_settings():
    backends = torch.backends
    operators = (backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul)
    return [backends.cudnn.benchmark, *(operator.fp32_precision for operator in operators)]


@pytest.mark.slow
def test_failed_gpu_compile_restores_backend_settings(generator, tmp_path, monkeypatch):
    def fail_capture(launch, setup):
        assert get_backend_settings()[:2] == [True, "ieee"]
        raise RuntimeError("no C compiler")

    original_settings = get_backend_settings()
    monkeypatch.setattr(py_torch, "capture_cuda_graphs", fail_capture)
    with pytest.raises(RuntimeError, match="no C compiler"):
        py_torch.compile_engine(
            generator, EngineSetup("fp32", "cuda:0", generator.noise_shape, (1,))
        )
    assert get_backend_settings() == original_settings
    write_program(generator, tmp_path / "model.pt2")


def test_get_runtime_rejects_missing_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(MeanFlowError, match="Install gcc"):
        py_torch.get_runtime("cuda:0")
