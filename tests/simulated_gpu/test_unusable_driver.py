"""A fake NVML library lists one GPU that CUDA cannot use, as with an outdated driver."""

import json
import os
import subprocess

import pytest

from helpers import check_served_image, get_error_message, get_serve_error, run_meanflow
from support.harness import run_server

# PyTorch calls only the first three functions. The rest return the GPU name and driver version.
NVML_COUNT_SOURCE = """
int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
"""
NVML_NAME_SOURCE = """
#include <string.h>
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **gpu) { *gpu = gpu; return 0; }
int nvmlDeviceGetName(void *gpu, char *name, unsigned size) { strcpy(name, "Tesla T4"); return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "535.54"); return 0; }
"""


def build_fake_driver_environment(source, directory):
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", directory / "libnvidia-ml.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(directory)}


@pytest.fixture
def old_driver_environment(tmp_path):
    return build_fake_driver_environment(NVML_COUNT_SOURCE + NVML_NAME_SOURCE, tmp_path)


def test_serve_logs_driver_problem_and_falls_back_to_cpu(demo_generator, tmp_path):
    with run_server(
        environment=build_fake_driver_environment(NVML_COUNT_SOURCE, tmp_path)
    ) as server:
        check_served_image(server, demo_generator, "dress", 3)
        log = server.log_path.read_text()
    [line] = [line for line in log.splitlines() if "cannot be used" in line]
    assert line.startswith("GPU 0") and "driver 580 or later" in line and "Using cpu" in line
    assert "Traceback" not in log


@pytest.mark.parametrize("device", ["cuda", "cuda:0"])
def test_explicit_gpu_does_not_fall_back_to_cpu(old_driver_environment, device):
    message = get_serve_error("--device", device, env=old_driver_environment)
    assert "GPU 0 (Tesla T4) cannot be used" in message and "this host has 535.54" in message


def test_check_ignores_gpu_hidden_by_cuda_visible_devices(old_driver_environment):
    environment = old_driver_environment | {"CUDA_VISIBLE_DEVICES": ""}
    assert "sees 0 NVIDIA GPUs" in get_error_message(
        run_meanflow("check", "--device", "cuda", env=environment)
    )


def test_check_reports_gpu_name_and_driver_version(old_driver_environment, pixel_checkpoint):
    result = run_meanflow(
        "check", pixel_checkpoint, "--engine", "onnx", "--json", env=old_driver_environment
    )
    report = json.loads(result.stdout)
    [gpu] = report["machine"]["gpus"]
    assert list(gpu) == ["index", "name", "memory", "capability", "problem"]
    assert (gpu["name"], report["machine"]["driver"]) == ("Tesla T4", "535.54")
    assert "580" in gpu["problem"] and result.returncode == 0
    assert [engine["status"] for engine in report["engines"]] == ["skipped", "skipped", "passed"]
