import pytest

from meanflow_serve import MeanFlowError
from meanflow_serve.engines import Runtime
from meanflow_serve.server.triton import installation
from meanflow_serve.server.triton.installation import TritonInstallation


def test_missing_triton_error_suggests_docker(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(installation, "find_spec", lambda name: None)
    with pytest.raises(MeanFlowError, match="Docker"):
        TritonInstallation.find()


@pytest.mark.parametrize(
    ("runtime", "backend"),
    [
        (Runtime("onnxruntime", "1.32"), "onnxruntime"),
        (Runtime("tensorrt", "11.2.1.6"), "tensorrt"),
        (Runtime("tensorrt", "11.2.1.6.post1"), "tensorrt"),
        (Runtime("tensorrt", "11.2.1.7"), installation.PYTHON_ENGINE_BACKEND),
        (Runtime("tensorrt_rtx", "11.2.1.6"), installation.PYTHON_ENGINE_BACKEND),
    ],
)
def test_triton_on_path_selects_compatible_native_backend(tmp_path, monkeypatch, runtime, backend):
    for directory in ("bin", "backends/python", "backends/onnxruntime", "backends/tensorrt"):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "bin" / "tritonserver").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("TRT_VERSION", "11.2.1.6-1+cuda13.4")
    triton = TritonInstallation.find()
    triton.write_backends(tmp_path / "run")
    assert triton.select_backend(runtime) == backend and (tmp_path / "run" / backend).is_dir()
