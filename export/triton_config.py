"""The Triton configuration of an ensemble and its three stages."""

from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelConfig

from meanflow_serve.engines import ENGINES
from meanflow_serve.protocol import tensors
from meanflow_serve.protocol.info import ModelInfo
from meanflow_serve.repository import (
    Manifest,
    add_tensor,
    configure_native_backend,
    set_instance_group,
    set_model_info,
)
from meanflow_serve.system.devices import Devices

# Each stage's inputs and outputs. The ensemble connects them by name.
STAGE_TENSORS = {
    "noise": (tensors.PUBLIC_INPUTS, (tensors.NOISE, tensors.CHECKED_CLASS_ID)),
    "engine": (tensors.ENGINE_INPUTS, tensors.ENGINE_OUTPUTS),
    "check": (tensors.ENGINE_OUTPUTS, tensors.PUBLIC_OUTPUTS),
}


def _create_base_config(
    name: str, info: ModelInfo, inputs: tuple[str, ...], outputs: tuple[str, ...]
) -> Any:
    config = ModelConfig(name=name, max_batch_size=info.max_batch)
    for tensor_configs, names in ((config.input, inputs), (config.output, outputs)):
        for tensor in names:
            add_tensor(tensor_configs, tensor, info)
    return config


def create_stage_config(stage: str, name: str, manifest: Manifest) -> Any:
    info = manifest.info
    config = _create_base_config(name, info, *STAGE_TENSORS[stage])
    # With no queue delay, a batch holds the requests that arrived during the previous batch.
    config.dynamic_batching.SetInParent()
    if stage != "engine":
        config.backend = "python"
        set_model_info(config, info)
        set_instance_group(config, Devices())
        return config

    config.backend = ENGINES[info.engine].backend
    config.default_model_filename = ENGINES[info.engine].model_file
    # The GPU indices are left unset, since the serving host selects them.
    config.instance_group.add(count=1, kind="KIND_CPU" if info.device == "cpu" else "KIND_GPU")
    configure_native_backend(config, manifest)
    # The largest batch warms up first, so that buffers are allocated once.
    for batch_size in sorted({info.max_batch, *manifest.batch_sizes}, reverse=True):
        warmup = config.model_warmup.add(name=f"batch_{batch_size}", batch_size=batch_size)
        for tensor in config.input:
            # Triton's random data is random bytes, which would give invalid classes and NaN.
            zero_input = {"data_type": tensor.data_type, "dims": tensor.dims, "zero_data": True}
            warmup.inputs[tensor.name].MergeFrom(type(warmup).Input(**zero_input))
    return config


def create_ensemble_config(stage_models: dict[str, str], info: ModelInfo) -> Any:
    config = _create_base_config(info.name, info, tensors.PUBLIC_INPUTS, tensors.PUBLIC_OUTPUTS)
    config.platform = "ensemble"
    set_model_info(config, info)
    for stage, name in stage_models.items():
        inputs, outputs = ({tensor: tensor for tensor in names} for names in STAGE_TENSORS[stage])
        if stage == "engine":
            inputs[tensors.CLASS_ID] = tensors.CHECKED_CLASS_ID
        config.ensemble_scheduling.step.add(
            model_name=name, model_version=-1, input_map=inputs, output_map=outputs
        )
    return config
