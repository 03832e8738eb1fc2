import os
import subprocess
import sys

import pytest

import gpu
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.fidelity import compute_min_psnr
from support import isa_limits, ncnn_baseline, training_comparison
from support.compare import ComparisonConfig, run_comparison
from tiny_generators import make_tiny_generator

# Runs an ncnn model, and prints whether the kernel recorded AVX-512 use during inference.
DETECT_AVX512_SCRIPT = """
import sys, time, ncnn, numpy as np
net = ncnn.Net()
net.load_param(sys.argv[1] + "/model.param"), net.load_model(sys.argv[1] + "/model.bin")
time.sleep(0.5)
start = time.monotonic()
with net.create_extractor() as extractor:
    extractor.input("in0", ncnn.Mat(np.ones((4, 16, 16), np.float32)).clone())
    assert extractor.extract("out0")[0] == 0
time.sleep(0.01)
seconds_since_avx512 = int(open("/proc/self/arch_status").read().split()[1]) / 1e3
print(0 <= seconds_since_avx512 < time.monotonic() - start + 0.1)
"""


def make_isa_environment(name):
    return isa_limits.make_environment(isa_limits.ISA_LIMITS[name])


def run_python(script, *arguments, environment):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_fp32_comparison_runs_only_float32_baselines(latent_checkpoint):
    baselines = ("published", "openvino", "ncnn")
    result = run_comparison(
        ComparisonConfig(
            str(latent_checkpoint), baselines, round_count=2, batch_size=3, precision="fp32"
        )
    )
    openvino, ncnn, http, grpc = result.measurements
    assert openvino.label == "OpenVINO float32"
    assert ncnn.label.startswith("OpenVINO network float32, ncnn decoder float32")
    assert http.label.endswith("fp32") and grpc.label.endswith("fp32")
    assert all(
        measurement.min_psnr > 60 and measurement.throughput > 0
        for measurement in result.measurements
    )
    assert "bfloat16" not in "".join(result.notes)
    assert "Skipped published" in str(result)
    assert result.startup.peak_bytes > 1e8


@pytest.mark.avx2
def test_comparison_skips_baselines_whose_isa_cannot_be_limited(latent_checkpoint, monkeypatch):
    monkeypatch.setattr(isa_limits, "build_cpuid_mask_library", lambda isa_limit: None)
    baselines = ("ncnn", "onnx", "openvino")
    result = run_comparison(
        ComparisonConfig(
            str(latent_checkpoint), baselines, 1, isa_limit="avx2", include_server=False
        )
    )
    assert [measurement.label for measurement in result.measurements] == ["OpenVINO float32"]
    assert "limited to AVX2" in str(result)
    assert "Skipped ncnn" in str(result) and "Skipped onnx" in str(result)


def test_gpu_command_prints_table_when_a_job_fails(pixel_checkpoint, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "GPU_BASELINES", ("eager",))
    monkeypatch.setattr(gpu, "STANDALONE_ENGINES", ())
    monkeypatch.setattr(gpu, "ROUND_COUNT", 2)
    monkeypatch.setattr(
        training_comparison, "GPU_TRAINER_VARIANTS", training_comparison.GPU_TRAINER_VARIANTS[:2]
    )
    options = (
        "--device=cpu --batch=2 --training-model=T/4 --training-batch=2 --tests=nothing_matches"
    )
    monkeypatch.setattr(sys, "argv", ["gpu.py", f"--model={pixel_checkpoint}", *options.split()])
    with pytest.raises(SystemExit, match="True"):
        gpu.main()
    rows = [line.split(" | ")[1] for line in capsys.readouterr().out.splitlines()[-4:]]
    assert rows[0].startswith("FAILED")
    assert rows[1:] == ["PyTorch eager float32", "Baseline, eager", "meanflow-serve, eager"]


def test_ncnn_unet_matches_reference():
    generator = make_tiny_generator("CIFAR")
    stage = ncnn_baseline.get_configs(generator, float32_only=True)["ncnn float32"]()
    [images] = stage(make_noise([1, 2], generator.noise_shape).numpy(), None)
    assert compute_min_psnr(images, generator.images([0, 0], [1, 2])) > 60


@pytest.mark.avx512
@pytest.mark.cpuid_trap
def test_avx2_limit_disables_avx512_in_ncnn():
    directory = ncnn_baseline.get_converted_model(
        make_tiny_generator("SiT").decoder, (1, 4, 16, 16)
    )
    assert run_python(DETECT_AVX512_SCRIPT, directory, environment={}).stdout == "True\n"
    assert (
        run_python(DETECT_AVX512_SCRIPT, directory, environment=make_isa_environment("avx2")).stdout
        == "False\n"
    )


@pytest.mark.cpuid_trap
@pytest.mark.parametrize(
    ("name", "expected_precisions"),
    [("avx2", "fp32 int16"), pytest.param("vnni", "fp32 int16 int8", marks=pytest.mark.avx512)],
)
def test_isa_limit_masks_unsupported_precisions(name, expected_precisions):
    script = "from meanflow_serve.system.devices import *; print(*sorted(get_cpu_precisions()))"
    assert (
        run_python(script, environment=make_isa_environment(name)).stdout.strip()
        == expected_precisions
    )


@pytest.mark.cpuid_trap
def test_cpuid_mask_preserves_real_segfaults():
    assert (
        run_python(
            "import ctypes; ctypes.string_at(8)", environment=make_isa_environment("avx2")
        ).returncode
        == -11
    )
