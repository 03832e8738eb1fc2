"""Compares each GPU engine, built by the exporter, with float32 PyTorch on the CPU."""

from importlib.util import find_spec

import pytest

from meanflow_serve.export import parity
from meanflow_serve.export.builder import EngineBuilder
from meanflow_serve.export.options import Candidate, ExportOptions
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.system.devices import Devices, resolve_devices
from tiny_generators import make_tiny_generator

pytestmark = pytest.mark.gpu

FAMILIES = ["iMF", "pMF", "SiT"]
MIN_PSNR = {"fp16": 40, "fp32": 60}


def skip_unless_installed(engine):
    pytest.importorskip("psutil")  # the validation run's stall detection imports it
    if engine != "torch":
        pytest.importorskip("onnxscript")
    if engine == "onnx":
        ort = pytest.importorskip("meanflow_serve.engines.onnx_runtime").ort
        if "CUDAExecutionProvider" not in ort.get_available_providers():
            pytest.skip("needs onnxruntime-gpu")
    if engine == "tensorrt" and not (find_spec("tensorrt") or find_spec("tensorrt_rtx")):
        pytest.skip("needs TensorRT")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("engine", ["torch", "tensorrt", "onnx"])
def test_engine_passes_parity_at_every_batch_size(engine, precision, family, tmp_path, monkeypatch):
    skip_unless_installed(engine)
    monkeypatch.setattr(parity, "MAX_SAMPLE_COUNT", 32)
    last_gpu = Devices(resolve_devices("cuda").gpus[-1:])  # a non-default GPU, if any
    builder = EngineBuilder(make_tiny_generator(family), tmp_path, ExportOptions(max_batch=6))
    assert (
        builder.build(Candidate(engine, precision, last_gpu)).parity.min_psnr > MIN_PSNR[precision]
    )


@pytest.mark.parametrize("family", [*FAMILIES, "CIFAR"])
def test_generator_on_gpu_matches_cpu(family):
    generator, inputs = make_tiny_generator(family), ([0, 0, 0], [1, 2, 3])
    expected = generator.images(*inputs)
    assert (
        compute_min_psnr(
            generator.to(resolve_devices("cuda").primary_device).images(*inputs), expected
        )
        > 60
    )
