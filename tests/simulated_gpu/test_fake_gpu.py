"""Runs the GPU engines, the GPU tests and engine selection on the fakes in fakes/."""

import json
import os
import re
import sys

import pytest

from helpers import ROOT, check_served_image, run_meanflow
from meanflow_serve.engines import KERNEL_CONFIGS_FILE, PLAN_FILE
from meanflow_serve.export import export
from meanflow_serve.repository import find_models
from support.harness import run_server

FAKE_GPU_ENVIRONMENT = {"PYTHONPATH": str(ROOT / "tests" / "simulated_gpu" / "fakes")}
SERVER_MODULES = "aiohttp fastapi grpc httpx hypothesis openvino pytriton tritonclient uvicorn"
ONNX_MODULES = "onnx onnxruntime onnxscript tensorrt_rtx"
OPTIONAL_MODULES = "diffusers PIL pydantic pynvml safetensors typer"


def run_gpu_tests(selection, **variables):
    """Runs `pytest -m gpu -k selection`, and returns the number of tests that passed."""
    base_environment = {
        name: value for name, value in os.environ.items() if not name.startswith("PYTEST")
    }
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--disable-plugin-autoload", "-q"]
    result = run_meanflow(
        "-k",
        selection,
        command=command,
        cwd=ROOT,
        env=base_environment | FAKE_GPU_ENVIRONMENT | variables,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return int(re.search(r"(\d+) passed", result.stdout)[1])


def test_gpu_tests_require_no_server_onnx_or_optional_package():
    """Both precisions of the torch engine, for iMF and pMF, and three reference generators."""
    assert (
        run_gpu_tests(
            "not kernels", BLOCKED_MODULES=f"{SERVER_MODULES} {ONNX_MODULES} {OPTIONAL_MODULES}"
        )
        == 4 + 3
    )


def test_custom_kernels_pass_in_triton_interpreter():
    assert run_gpu_tests("kernels") == 44


def test_inductor_compiles_model_with_decoder():
    assert run_gpu_tests("torch-fp16-SiT", REAL_COMPILER="1") == 1


def test_tensorrt_onnx_and_trainer_pass_gpu_tests():
    engines = "tensorrt-fp16-SiT or tensorrt-fp32-iMF or onnx-fp16-pMF"
    assert run_gpu_tests(f"{engines} or (training and not compiled)") == 3 + 2


def test_uncapturable_plan_runs_without_cuda_graphs():
    assert run_gpu_tests("tensorrt-fp16-pMF", NOT_CAPTURABLE="1") == 1


def test_check_runs_without_server_or_onnx_packages(pixel_checkpoint):
    environment = (
        os.environ | FAKE_GPU_ENVIRONMENT | {"BLOCKED_MODULES": f"{SERVER_MODULES} {ONNX_MODULES}"}
    )
    options = ["--device", "cuda", "--precision", "fp16", "--max-batch", 4, "--json"]
    result = run_meanflow("check", pixel_checkpoint, *options, env=environment)
    assert result.returncode == 0, result.stderr
    engines = {engine["engine"]: engine for engine in json.loads(result.stdout)["engines"]}
    assert [engine["status"] for engine in engines.values()] == ["skipped", "passed", "skipped"]
    assert [timing["batch"] for timing in engines["torch"]["timings"]] == [1, 4]


def simulate_timings(**milliseconds):
    return os.environ | FAKE_GPU_ENVIRONMENT | {"SIMULATED_MILLISECONDS": json.dumps(milliseconds)}


@pytest.mark.parametrize(("milliseconds", "is_selected"), [(1.2, False), (0.7, True)])
def test_export_selects_custom_kernels_only_if_faster(tmp_path, milliseconds, is_selected):
    model = f"{ROOT / 'tests' / 'user_networks.py'}:wrap_single_block_network"
    options = ["--repository", tmp_path, "--engine", "torch", "--max-batch", 2]
    result = run_meanflow("export", model, *options, env=simulate_timings(custom=milliseconds))
    assert result.returncode == 0, result.stderr
    [exported] = find_models(tmp_path)
    assert (exported.engine_directory / "1" / KERNEL_CONFIGS_FILE).exists() == is_selected
    timings = exported.manifest.timings
    assert [timing.custom_kernels for timing in timings] == [is_selected, not is_selected]
    assert all(f"Timed {timing}" in result.stderr for timing in timings)


def test_slower_plan_is_not_published(pixel_checkpoint, tmp_path):
    options = ["--repository", tmp_path, "--max-batch", 2]
    result = run_meanflow("export", pixel_checkpoint, *options, env=simulate_timings(onnx=0.5))
    assert result.returncode == 0, result.stderr
    [exported] = find_models(tmp_path)
    assert [timing.engine for timing in exported.manifest.timings] == ["onnx", "torch", "tensorrt"]
    assert not (exported.engine_directory / "1" / PLAN_FILE).exists()


def test_load_rejects_plan_that_fails_only_on_high_sensitivity_input(
    generator, engine_control, tmp_path, few_validation_samples
):
    """The plan is built without a GPU, so it first runs when Triton loads it."""
    export(generator, repository := tmp_path / "models", engine="tensorrt", max_batch=2)
    environment = FAKE_GPU_ENVIRONMENT | {"SIMULATED_GPU_PATH": FAKE_GPU_ENVIRONMENT["PYTHONPATH"]}
    engine_control.corrupt_sensitive_input(find_models(repository)[0])
    with (
        pytest.raises(RuntimeError, match="fails the parity check on this host"),
        engine_control.run_server(repository, environment=environment),
    ):
        pass
    engine_control.clear_corruption()
    with engine_control.run_server(repository, environment=environment) as server:
        check_served_image(server, generator, 1, 1)
        assert "passes the parity check" in server.log_path.read_text()


def test_auto_exports_plan_with_batch_sizes_up_to_max_batch(pixel_checkpoint, tmp_path):
    options = ["--repository", tmp_path, "--max-batch", 48]
    result = run_meanflow("export", pixel_checkpoint, *options, env=simulate_timings(tensorrt=0.5))
    assert result.returncode == 0, result.stderr
    manifest = find_models(tmp_path)[0].manifest
    assert (manifest.info.engine, manifest.info.device) == ("tensorrt", "cuda:0")
    assert manifest.batch_sizes == (1, 2, 4, 8, 16, 32, 48) and manifest.info.psnr > 40


@pytest.mark.parametrize("source", ["pixel_checkpoint", "repository"])
def test_auto_falls_back_to_cpu_when_triton_cannot_use_gpu(source, generator, request):
    """The real Triton finds no GPU, so it rejects engines that passed export validation."""
    options = ["--engine", "onnx", "--precision", "fp32", "--max-batch", 4]
    options = options if source == "pixel_checkpoint" else []
    with run_server(
        request.getfixturevalue(source), *options, environment=FAKE_GPU_ENVIRONMENT
    ) as server:
        check_served_image(server, generator, 1, 1)
        log = server.log_path.read_text()
    assert re.search(r"(Not using|instead of).* cuda:0: .*unsupported gpu id 0", log), log
    assert "onnx fp32 on cpu, batches" in log
