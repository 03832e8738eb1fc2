"""ONNX Runtime: the portable engine."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from meanflow_serve.engines import Engine, EngineOutputs, EngineSetup, Runtime
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.protocol.tensors import ENGINE_INPUTS, ENGINE_OUTPUTS

# ONNX Runtime reads this at import. Without it, usage events are sent to Microsoft.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort

GPU_PROVIDER = "CUDAExecutionProvider"


def get_runtime(device: str) -> Runtime:
    if device != "cpu" and GPU_PROVIDER not in ort.get_available_providers():
        raise MeanFlowError("onnxruntime has no CUDA provider. Replace it with onnxruntime-gpu.")
    return Runtime("onnxruntime", ort.__version__)


def load_engine(path: Path, setup: EngineSetup) -> Engine:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    # Spinning idle threads would take CPU time from the gateway and the other stages.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    provider, provider_options = "CPUExecutionProvider", {}
    if setup.device != "cpu":
        ort.preload_dlls()
        provider = GPU_PROVIDER
        provider_options = {"device_id": setup.device.removeprefix("cuda:"), "use_tf32": "0"}
    session = ort.InferenceSession(path, options, [provider], [provider_options])
    # By default, a session falls back to the CPU with only a warning, at load or after a failure.
    session.disable_fallback()
    if provider not in session.get_providers():
        raise MeanFlowError(
            f"ONNX Runtime cannot use {setup.device}: it lacks the CUDA libraries or the driver it "
            "was built for. Install them, or use --device cpu."
        )

    def run_batch(noise: NDArray[np.float32], class_id: NDArray[np.int64]) -> EngineOutputs:
        inputs = dict(zip(ENGINE_INPUTS, (noise, class_id), strict=True))
        pixels, finite = session.run(ENGINE_OUTPUTS, inputs)
        return pixels, finite

    return run_batch
