"""gRPC calls to one Triton server, with its errors translated to MeanFlowError subclasses."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub
from tritonclient.utils import deserialize_bytes_tensor

from meanflow_serve.errors import (
    InvalidInput,
    MeanFlowError,
    OverloadedError,
    Unauthorized,
    Unavailable,
)
from meanflow_serve.protocol.info import (
    API_KEY_HEADER,
    BULK_PARAMETER,
    INFO_PARAMETER,
    MODEL_NAMES_PARAMETER,
    QUEUE_FULL_MESSAGE,
    RESTARTING_MESSAGE,
    RESTRICTED_MESSAGE,
    ModelInfo,
    is_public_model,
)
from meanflow_serve.protocol.tensors import CLASS_ID, DTYPES, PUBLIC_OUTPUTS, SEED, TRITON_TYPES

METADATA_TIMEOUT_SECONDS = 3.0
# gRPC statuses after which a retry or another server may succeed.
RETRYABLE_STATUSES = {"UNAVAILABLE", "NOT_FOUND", "DEADLINE_EXCEEDED", "CANCELLED"}
BATCH_LIMIT_PATTERN = re.compile(r"batch-size must be <= ([1-9][0-9]*)")
HTTP1_SERVER_PATTERN = re.compile(r"http1\.x server|Expected SETTINGS frame")
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", 2**31 - 1),
    # gRPC's default backoff waits up to two minutes to reconnect to a restarted server.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Inference calls may queue, so they have no deadline. Keepalive detects an unresponsive Triton.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.ping_timeout_ms", 3000),
    ("grpc.http2.max_pings_without_data", 0),
    # An http_proxy configured for downloads must not apply to Triton.
    ("grpc.enable_http_proxy", 0),
]

_parse_model_info = lru_cache(maxsize=64)(ModelInfo.model_validate_json)


@dataclass(frozen=True)
class ImageResponse:
    images: NDArray[np.uint8]  # [N,H,W,C]
    fingerprint: str


def _decode_tensor(name: str, content: bytes) -> NDArray[Any]:
    is_text = DTYPES[name] == "object"
    return deserialize_bytes_tensor(content) if is_text else np.frombuffer(content, DTYPES[name])


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:([\w.-]+)|\[([\w:.%]+)\]):([0-9]{1,5})", address)
    if match is None or not 0 < int(match[3]) < 2**16:
        raise InvalidInput(
            f"Invalid gRPC address {address!r}: expected HOST:PORT, such as localhost:8001."
        )
    return match[1] or match[2], int(match[3])


def validate_api_key(api_key: str | None) -> None:
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise InvalidInput("An API key is one or more ASCII characters, with no spaces.")


class Connection:
    """A gRPC channel to the Triton server at `address`.

    With `unix_socket`, calls go through that socket, and `address` only labels error messages.
    """

    def __init__(
        self, address: str, api_key: str | None = None, unix_socket: str | None = None
    ) -> None:
        split_address(address)
        validate_api_key(api_key)
        self.address, self.unix_socket = address, unix_socket
        self._headers = ((API_KEY_HEADER, api_key),) if api_key else None
        # The generated stub is used directly, since tritonclient's wrapper adds 0.1 ms to a call.
        self._channel = grpc.aio.insecure_channel(unix_socket or address, CHANNEL_OPTIONS)
        self._triton = GRPCInferenceServiceStub(self._channel)

    async def aclose(self) -> None:
        await self._channel.close()

    async def get_repository_index(self) -> dict[str, Any]:
        """Returns the index entry, with `state` and `reason`, of each model and stage by name."""
        index = await self._call(self._triton.RepositoryIndex, messages.RepositoryIndexRequest())
        return {model.name: model for model in index.models}

    async def get_statistics(self) -> dict[str, Any]:
        """Returns Triton's inference statistics by model name."""
        response = await self._call(self._triton.ModelStatistics, messages.ModelStatisticsRequest())
        return {model.name: model for model in response.model_stats}

    async def get_model_config(self, name: str) -> Any:
        request = messages.ModelConfigRequest(name=name)
        return (await self._call(self._triton.ModelConfig, request)).config

    async def list_models(self) -> dict[str, ModelInfo | None]:
        """Returns the metadata of each public model by name, or None for one that is not ready."""
        models: dict[str, ModelInfo | None] = {}
        for name, entry in sorted((await self.get_repository_index()).items()):
            if entry.state == "READY" and is_public_model(name):
                parameters = (await self.get_model_config(name)).parameters
                if INFO_PARAMETER in parameters:
                    models[name] = _parse_model_info(parameters[INFO_PARAMETER].string_value)
                if MODEL_NAMES_PARAMETER in parameters:
                    names = json.loads(parameters[MODEL_NAMES_PARAMETER].string_value)
                    models = dict.fromkeys(names) | models
        return models

    async def generate(
        self, model: str, class_id: Sequence[int], seed: Sequence[int], bulk: bool = False
    ) -> ImageResponse:
        """Requests images, splitting the request if it exceeds the model's `max_batch`."""
        inputs = {
            name: np.array(values, DTYPES[name])[:, None]
            for name, values in ((CLASS_ID, class_id), (SEED, seed))
        }
        try:
            images, fingerprints = await self.infer(model, inputs, PUBLIC_OUTPUTS, bulk)
        except InvalidInput as error:
            if not (match := BATCH_LIMIT_PATTERN.search(str(error))) or int(match[1]) >= len(seed):
                raise
            # A live update lowered `max_batch` after the client last read it.
            max_batch = int(match[1])
            first = await self.generate(model, class_id[:max_batch], seed[:max_batch], bulk)
            rest = await self.generate(model, class_id[max_batch:], seed[max_batch:], bulk)
            if first.fingerprint != rest.fingerprint:
                raise Unavailable(f"{self.address}: the model is being replaced") from error
            return ImageResponse(np.concatenate([first.images, rest.images]), first.fingerprint)
        return ImageResponse(images, fingerprints[0, 0].decode())

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, NDArray[Any]],
        output_names: Sequence[str],
        bulk: bool = False,
    ) -> list[NDArray[Any]]:
        """Sends named arrays to a model or stage, and returns the arrays `output_names`."""
        request = messages.ModelInferRequest(model_name=model)
        for name, array in inputs.items():
            request.inputs.add(name=name, datatype=TRITON_TYPES[name], shape=array.shape)
            request.raw_input_contents.append(array.tobytes())
        for name in output_names:
            request.outputs.add(name=name)
        if bulk:
            request.parameters[BULK_PARAMETER].bool_param = True
        response = await self._call(self._triton.ModelInfer, request, timeout=None)
        outputs = {
            output.name: _decode_tensor(output.name, content).reshape(output.shape)
            for output, content in zip(response.outputs, response.raw_output_contents, strict=True)
        }
        return [outputs[name] for name in output_names]

    async def _call(
        self, method: Any, request: Any, timeout: float | None = METADATA_TIMEOUT_SECONDS
    ) -> Any:
        try:
            return await method(request, timeout=timeout, metadata=self._headers)
        except grpc.RpcError as error:
            raise self._translate_error(error.code().name, error.details() or "") from error

    def _translate_error(self, status: str, message: str) -> MeanFlowError:
        """Maps a Triton error to an exception, using `message` where causes share a `status`."""
        if RESTRICTED_MESSAGE in message:
            reason = "rejected the API key" if self._headers else "requires an API key"
            return Unauthorized(
                f"{self.address} {reason}. Pass the server's key in --api-key or MEANFLOW_API_KEY."
            )
        if QUEUE_FULL_MESSAGE in message:
            return OverloadedError(f"the queue at {self.address} is full")
        if self.unix_socket and self.unix_socket in message:
            message = RESTARTING_MESSAGE
        if HTTP1_SERVER_PATTERN.search(message):
            message = "the port serves HTTP/1, not gRPC. Use the gRPC port (8001 by default)"
        if status in RETRYABLE_STATUSES or "Stub process" in message:
            return Unavailable(f"{self.address}: {message}")
        return (InvalidInput if status == "INVALID_ARGUMENT" else MeanFlowError)(message)
