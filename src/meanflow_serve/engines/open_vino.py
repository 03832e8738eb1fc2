"""The OpenVINO engine, for CPUs. OpenVINO itself lowers the float32 graph to bfloat16."""

import logging
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanflow_serve.engines import (
    Engine,
    EngineOutputs,
    EngineSetup,
    Runtime,
    combine_fixed_batch_engines,
)
from meanflow_serve.protocol.tensors import ENGINE_INPUTS, ENGINE_OUTPUTS, get_engine_input_shapes

# OpenVINO's converter sends a usage event at import. It is unused, so its import is blocked.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

import openvino as ov  # noqa: E402

log = logging.getLogger(__name__)

# The Python API cannot create the attribute that keeps a node in float32, but can read it from IR.
FLOAT32_ATTRIBUTE_MODEL = b"""<net version="11"><layers>
<layer id="0" name="x" type="Parameter" version="opset1"><data shape="" element_type="f32"/>
<rt_info><attribute name="DisablePrecisionConversion" version="0" value="dynamic:bf16,f16"/>
</rt_info><output><port id="0" precision="FP32"/></output></layer>
<layer id="1" name="y" type="Result" version="opset1"><input><port id="0"/></input></layer>
</layers><edges><edge from-layer="0" from-port="0" to-layer="1" to-port="0"/></edges></net>"""


def get_runtime(device: str) -> Runtime:
    return Runtime("openvino", ov.__version__)


def load_engine(path: Path, setup: EngineSetup) -> Engine:
    """Compiles each batch size separately: static shapes enable fusions and fewer reorders."""
    core = ov.Core()
    has_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    if setup.precision == "bf16" and not has_bfloat16:
        log.warning("This CPU does not support bfloat16, so %s runs in float32.", path)
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "bf16" if has_bfloat16 and setup.precision == "bf16" else "f32",
        # A pinned thread cannot move off a core that the gateway or another server is using.
        "ENABLE_CPU_PINNING": False,
    }
    model, engines = core.read_model(path), {}
    if setup.float32_residuals:
        _keep_residuals_in_float32(core, model)
    for batch_size in setup.batch_sizes:
        shapes = get_engine_input_shapes(batch_size, setup.noise_shape)
        model.reshape({name: list(shape) for name, shape in shapes.items()})
        engines[batch_size] = _wrap_infer_request(
            core.compile_model(model, "CPU", settings).create_infer_request()
        )
    return combine_fixed_batch_engines(engines)


def _keep_residuals_in_float32(core: Any, model: Any) -> None:
    """Marks the residual stream as float32. In bfloat16 it loses 4.5 dB over 32 blocks."""
    template = core.read_model(FLOAT32_ATTRIBUTE_MODEL)
    attributes = dict(template.get_parameters()[0].get_rt_info().items())
    for node in filter(_is_residual, model.get_ops()):
        for key, attribute in attributes.items():
            node.set_rt_info(attribute, key)


def _is_residual(node: Any) -> bool:
    """Returns whether `node` adds two [N, tokens, width] tensors. A bias or shift has one token."""
    if node.get_type_name() != "Add":
        return False
    a, b = (list(port.get_partial_shape())[1:] for port in node.inputs())
    return len(a) == 2 and a == b and a[0] != 1


def _wrap_infer_request(request: Any) -> Engine:
    # Writing directly into the request's buffers is faster than passing arguments to `infer`.
    inputs = [request.get_tensor(name).data for name in ENGINE_INPUTS]
    pixels, finite = map(request.get_tensor, ENGINE_OUTPUTS)

    def run_batch(noise: NDArray[np.float32], class_id: NDArray[np.int64]) -> EngineOutputs:
        inputs[0][...], inputs[1][...] = noise, class_id
        request.infer(share_outputs=True)
        return pixels.data, finite.data

    return run_batch
