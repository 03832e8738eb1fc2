"""Authorizes, admits and forwards gRPC calls. A unary call's response is never parsed."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelStreamInferResponse

from meanflow_serve.errors import Unavailable
from meanflow_serve.protocol.info import (
    API_KEY_HEADER,
    BULK_PARAMETER,
    QUEUE_FULL_MESSAGE,
    RESTARTING_MESSAGE,
    RESTRICTED_MESSAGE,
    is_public_model,
)
from meanflow_serve.server.admission import AdmissionController
from meanflow_serve.server.connections import CLIENT_TIMEOUT_SECONDS
from meanflow_serve.server.grpc_proxy.tcp_proxy import TcpProxy
from meanflow_serve.server.settings import ServerSettings
from meanflow_serve.system.tasks import cancel_tasks, run_until_first_completed

SERVICE_PREFIX = "/inference.GRPCInferenceService/"
INFER_METHOD, STREAM_METHOD = f"{SERVICE_PREFIX}ModelInfer", f"{SERVICE_PREFIX}ModelStreamInfer"
# The allowlist is INFER_METHOD, STREAM_METHOD and the two sets below. Other methods are rejected.
UNAUTHENTICATED_METHODS = {
    "/grpc.health.v1.Health/Check",
    *(SERVICE_PREFIX + name for name in ("ServerLive", "ServerReady", "ModelReady")),
}
READ_ONLY_METHODS = {
    SERVICE_PREFIX + name
    for name in (
        "ServerMetadata",
        "ModelMetadata",
        "ModelConfig",
        "ModelStatistics",
        "RepositoryIndex",
    )
}
MAX_CONCURRENT_CALLS, MAX_CONCURRENT_STREAMS = 4096, 1024
# Backpressure: a stream is not read while this many of its requests await a response.
MAX_PENDING_STREAM_REQUESTS = 64
# With this header, Triton ends a stream at its first error, instead of sending an error response.
STREAM_ERROR_HEADER = "triton_grpc_error"

Status = grpc.StatusCode


class ProxyRpcHandler(grpc.GenericRpcHandler):  # type: ignore[misc]
    """Selects a handler from a call's method and metadata, before its message is read."""

    def __init__(
        self,
        triton_channel: Any,
        triton_socket: str,
        settings: ServerSettings,
        tcp_proxy: TcpProxy,
        admission: AdmissionController,
    ) -> None:
        self._triton_socket, self._settings, self._tcp_proxy = triton_socket, settings, tcp_proxy
        self._active_counts: Counter[str] = Counter()
        self._admission, self._call_infer = admission, triton_channel.unary_unary(INFER_METHOD)
        calls = {
            method: triton_channel.unary_unary(method)
            for method in (*UNAUTHENTICATED_METHODS, *READ_ONLY_METHODS)
        } | {INFER_METHOD: self._infer}
        # Unary calls are registered as client-streaming, so that reading the request can time out.
        self._handlers = {
            method: grpc.stream_unary_rpc_method_handler(
                self._limit_concurrency(
                    partial(self._forward_unary, call), "calls", MAX_CONCURRENT_CALLS
                )
            )
            for method, call in calls.items()
        }
        self._handlers[STREAM_METHOD] = grpc.stream_stream_rpc_method_handler(
            self._limit_concurrency(self._forward_stream, "streams", MAX_CONCURRENT_STREAMS)
        )

    def service(self, call: Any) -> Any:
        if call.method not in self._handlers:
            return _make_rejection_handler(
                Status.PERMISSION_DENIED, "this method is not allowed on this server"
            )
        api_key = dict(call.invocation_metadata).get(API_KEY_HEADER, "")
        if call.method not in UNAUTHENTICATED_METHODS and not self._settings.is_key_valid(api_key):
            return _make_rejection_handler(
                Status.UNAVAILABLE, f"send the API key in the header '{API_KEY_HEADER}'"
            )
        return self._handlers[call.method]

    def _limit_concurrency(
        self, forward: Callable[[Any], Awaitable[bytes | None]], call_type: str, max_count: int
    ) -> Any:
        """Wraps `forward` to allow `max_count` concurrent calls and propagate Triton's errors."""

        async def handle_call(_: object, context: Any) -> bytes | None:
            if self._active_counts[call_type] >= max_count:
                await context.abort(
                    Status.UNAVAILABLE, f"{QUEUE_FULL_MESSAGE}: {max_count} {call_type} are open"
                )
            self._active_counts[call_type] += 1
            try:
                return await forward(context)
            except (grpc.aio.AioRpcError, Unavailable, DecodeError) as error:
                status, message = self._describe_error(error)
            finally:
                self._active_counts[call_type] -= 1
            return await context.abort(status, message)

        return handle_call

    def _describe_error(self, error: Any) -> tuple[Any, str]:
        """Returns the status and the message that a client gets for `error`."""
        if isinstance(error, DecodeError):
            return Status.INVALID_ARGUMENT, "Cannot parse the ModelInferRequest"
        if isinstance(error, Unavailable):
            return Status.UNAVAILABLE, str(error)
        message = error.details() or ""
        # A connection error names the private socket.
        return error.code(), RESTARTING_MESSAGE if self._triton_socket in message else message

    async def _infer(self, message: bytes) -> bytes:
        """Admits a serialized ModelInferRequest, and returns Triton's serialized response."""
        request = ModelInferRequest.FromString(message)
        if not is_public_model(name := request.model_name):
            # Triton rejects this name like any unknown model.
            name = f"{name[:200]} (internal stages cannot be called)"
            message = ModelInferRequest(model_name=name, id=request.id).SerializeToString()
        claimed_count = next((size for x in request.inputs[:1] for size in x.shape), 1)
        is_bulk = any(value for _, value in request.parameters[BULK_PARAMETER].ListFields())
        [response] = await self._admission.run_requests(
            name,
            [self._admission.count_images(name, claimed_count)],
            lambda _: self._call_infer(message),
            is_bulk,
        )
        return response

    async def _forward_unary(self, call_triton: Any, context: Any) -> bytes:
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                request = await context.read()
        except TimeoutError:
            message = f"The complete request was not received within {CLIENT_TIMEOUT_SECONDS} s"
            await context.abort(Status.DEADLINE_EXCEEDED, message)
        if request is grpc.aio.EOF:
            await context.abort(Status.INVALID_ARGUMENT, "The call contains no request message")
        peer = context.peer()
        self._tcp_proxy.adjust_pending_count(peer, 1)
        try:
            return await call_triton(request)
        finally:
            self._tcp_proxy.adjust_pending_count(peer, -1)

    async def _forward_stream(self, context: Any) -> None:
        """Serves a stream with one unary call per request. As in Triton, responses are in order."""
        peer = context.peer()
        ends_on_error = dict(context.invocation_metadata()).get(STREAM_ERROR_HEADER) == "true"
        window = asyncio.Semaphore(MAX_PENDING_STREAM_REQUESTS)
        ordered_tasks: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue()
        pending_tasks: set[asyncio.Task[bytes]] = set()

        async def read_requests() -> None:
            while await window.acquire() and (request := await context.read()) is not grpc.aio.EOF:
                task = asyncio.create_task(self._infer_in_stream(request, ends_on_error))
                pending_tasks.add(task)
                ordered_tasks.put_nowait(task)
                self._tcp_proxy.adjust_pending_count(peer, 1)
            ordered_tasks.put_nowait(None)
            await asyncio.Future()  # `write_responses` ends the stream

        async def write_responses() -> None:
            while task := await ordered_tasks.get():
                await context.write(await task)
                pending_tasks.remove(task)
                self._tcp_proxy.adjust_pending_count(peer, -1)
                window.release()

        try:
            await run_until_first_completed(read_requests(), write_responses())
        finally:
            self._tcp_proxy.adjust_pending_count(peer, -len(pending_tasks))
            await cancel_tasks(pending_tasks)

    async def _infer_in_stream(self, message: bytes, ends_on_error: bool) -> bytes:
        """Returns a serialized ModelStreamInferResponse, with the images or the request's error."""
        response = ModelStreamInferResponse()
        try:
            response.infer_response.ParseFromString(await self._infer(message))
        except (grpc.aio.AioRpcError, Unavailable) as error:
            if ends_on_error:
                raise
            _, response.error_message = self._describe_error(error)
            response.infer_response.id = ModelInferRequest.FromString(message).id
        response.infer_response.parameters["triton_final_response"].bool_param = True
        return response.SerializeToString()


def _make_rejection_handler(status: Any, reason: str) -> Any:
    async def reject_call(_: object, context: Any) -> None:
        await context.abort(status, f"{RESTRICTED_MESSAGE}: {reason}")

    return grpc.stream_stream_rpc_method_handler(reject_call)
