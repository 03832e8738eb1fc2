import logging
import sys
from dataclasses import replace
from types import SimpleNamespace

import onnx
import pytest
import torch

from helpers import ROOT, get_serve_error, read_files, run_meanflow
from meanflow_serve import MeanFlowError
from meanflow_serve.engines import Runtime, get_profile_batch_sizes, tensor_rt
from meanflow_serve.export.exporter import export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.export.trt_plan import _create_builder_config, get_or_build_plan
from meanflow_serve.repository import find_models, read_config
from meanflow_serve.server.triton.installation import TritonInstallation
from meanflow_serve.server.triton.placement import Placement
from meanflow_serve.server.triton.staging import StagingRepository
from meanflow_serve.system.devices import Devices


@pytest.fixture(scope="module")
def plan(tmp_path_factory, latent_checkpoint):
    pytest.importorskip("tensorrt_rtx")
    directory = tmp_path_factory.mktemp("tensorrt")
    script = [sys.executable, ROOT / "export" / "to_trt.py"]
    result = run_meanflow(latent_checkpoint, "--device", "cpu", command=script, cwd=directory)
    assert result.returncode == 0, result.stderr
    assert "The plan cannot run without a GPU" in result.stderr
    return find_models(directory / "model_repository")[0]


def test_to_trt_script_writes_plan_and_onnx_graph(plan, cache_directory):
    manifest, directory = plan.manifest, plan.engine_directory / "1"
    assert (directory / "model.plan").stat().st_size > (
        directory / "model.onnx.data"
    ).stat().st_size
    assert (manifest.info.engine, manifest.info.precision) == ("tensorrt", "fp16")
    assert manifest.runtime == tensor_rt.get_runtime("cpu") and manifest.info.psnr is None
    assert list((cache_directory / "timings").iterdir())
    config = read_config(plan.engine_directory)
    assert (config.backend, config.default_model_filename) == ("tensorrt", "model.plan")
    assert config.instance_group[0].kind == config.instance_group[0].KIND_GPU


def test_triton_config_uses_both_optimization_profiles(plan):
    assert get_profile_batch_sizes(plan.manifest.info.max_batch) == (8, 1)
    assert read_config(plan.engine_directory).instance_group[0].profile == ["0", "1"]


def test_native_backend_has_cuda_graph_for_every_batch_size(plan):
    config = read_config(plan.engine_directory)
    padded_sizes = {}
    for graph in config.optimization.cuda.graph_spec:
        assert dict(graph.graph_lower_bound.input) == dict(graph.input)
        sizes = range(graph.graph_lower_bound.batch_size, graph.batch_size + 1)
        padded_sizes |= dict.fromkeys(sizes, graph.batch_size)
    assert list(padded_sizes) == list(range(1, 257)) and config.max_batch_size == 256
    assert all(
        padded <= (size if size <= 32 else size * 9 / 8) for size, padded in padded_sizes.items()
    )


def test_gemms_are_fp16_and_norms_are_float32(plan):
    graph = onnx.shape_inference.infer_shapes(
        onnx.load(plan.engine_directory / "1" / "model.onnx")
    ).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}

    def get_output_types(*operators):
        return [types[node.output[0]] for node in graph.node if node.op_type in operators]

    float16, float32 = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    assert set(get_output_types("Conv")) == {float16}
    assert set(get_output_types("LayerNormalization", "InstanceNormalization")) == {float32}
    # The two float32 MatMuls are the VAE's attention.
    assert (
        get_output_types("MatMul").count(float32) == 2 < get_output_types("MatMul").count(float16)
    )


@pytest.fixture
def set_validity(monkeypatch):
    """Sets the validity that TensorRT for RTX reports for a plan. VALID needs a real GPU."""
    trt, validity_names = tensor_rt.import_library("cpu"), []

    def get_fake_validity(runtime, header, get_validity=trt.Runtime.get_engine_validity):
        assert (
            not get_validity(runtime, header)[1]
            & trt.EngineInvalidityDiagnostics.MALFORMED_ENGINE.value
        )
        return getattr(trt.EngineValidity, validity_names[-1]), 0

    monkeypatch.setattr(trt.Runtime, "get_engine_validity", get_fake_validity)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    return validity_names.append


def test_plan_built_without_gpu_is_reused_if_compatible(plan, set_validity, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "RTX 4090")
    directory, manifest = plan.engine_directory / "1", plan.manifest
    set_validity("VALID")
    result = get_or_build_plan(directory, manifest.runtime, manifest.to_engine_setup("cuda:0"))
    assert result == (directory / "model.plan", manifest.runtime)
    set_validity("INVALID")
    assert not tensor_rt.is_plan_compatible(directory / "model.plan", manifest.runtime, "cuda:0")


@pytest.mark.parametrize("changes", [{"version": "0.1"}, {"name": "tensorrt", "gpu": "NVIDIA T4"}])
def test_incompatible_plan_is_rebuilt_once_in_cache(plan, tmp_path, monkeypatch, caplog, changes):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("MEANFLOW_CACHE", str(tmp_path))
    original_files, manifest = read_files(plan.ensemble_directory.parent), plan.manifest
    for _ in range(2):
        other_runtime = replace(manifest.runtime, **changes)
        path, runtime = get_or_build_plan(
            plan.engine_directory / "1", other_runtime, manifest.to_engine_setup("cpu")
        )
    assert caplog.text.count("Building a plan") == 1 and runtime == manifest.runtime
    assert path.is_relative_to(tmp_path) and path.stat().st_size > 10_000
    assert read_files(plan.ensemble_directory.parent) == original_files


def test_staging_copies_rebuilt_plan(plan, tmp_path):
    (rebuilt_plan := tmp_path / "model.plan").write_bytes(b"rebuilt")
    runtime = Runtime("tensorrt", "11.0.0.1", "H100")
    staging = StagingRepository(tmp_path, TritonInstallation.find())
    copy = staging.add_model(Placement(plan, Devices((0,)), (rebuilt_plan, runtime))).private_copy
    assert (copy.engine_directory / "1" / "model.plan").read_bytes() == b"rebuilt"
    assert copy.manifest.to_engine_setup("cuda:0").library_name == "tensorrt"
    # The Python backend takes no profiles.
    assert not read_config(copy.engine_directory).instance_group[0].profile


def test_native_backend_uses_both_profiles_of_rebuilt_plan(plan, tmp_path, monkeypatch):
    (rebuilt_plan := tmp_path / "model.plan").write_bytes(b"rebuilt")
    monkeypatch.setattr(TritonInstallation, "select_backend", lambda self, runtime: "tensorrt")
    placement = Placement(
        plan, Devices((0,)), (rebuilt_plan, Runtime("tensorrt", "11.0.0.1", "H100"))
    )
    copy = StagingRepository(tmp_path, TritonInstallation.find()).add_model(placement).private_copy
    assert read_config(copy.engine_directory).instance_group[0].profile == ["0", "1"]


def test_rtx_builder_config_allows_cuda_graph_capture(plan):
    trt = tensor_rt.import_library("cpu")
    builder = trt.Builder(tensor_rt.get_logger(trt))
    config = _create_builder_config(trt, builder, plan.manifest.to_engine_setup("cpu"))
    assert config.get_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)


def test_serve_rejects_plan_on_cpu(plan):
    assert "needs an NVIDIA GPU" in get_serve_error(
        plan.ensemble_directory.parent, "--device", "cpu"
    )


def test_unsupported_tensorrt_version_is_rejected(monkeypatch):
    library = SimpleNamespace(__name__="tensorrt", __version__="8.6.1", ICudaEngine=object)
    monkeypatch.setattr(tensor_rt, "import_library", lambda *args: library)
    with pytest.raises(MeanFlowError, match=r"tensorrt 8\.6\.1 is too old"):
        tensor_rt.get_runtime("cuda:0")


def test_missing_tensorrt_error_names_install_commands(generator, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_rt, "find_spec", lambda name: None)
    with pytest.raises(MeanFlowError, match=r'pip install "\.\[gpu\]".*pip install "\.\[rtx\]"'):
        export(generator, tmp_path, ExportOptions(engine="tensorrt"))
    assert not list(tmp_path.iterdir())
