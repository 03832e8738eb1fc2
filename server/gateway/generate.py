"""Handles a generation request: parsing, admission, inference, encoding and response headers."""

import asyncio
import secrets
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Annotated, TypeVar

import numpy as np
from fastapi import HTTPException, Request, Response
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SkipValidation, ValidationError
from starlette.requests import ClientDisconnect

from meanflow_serve.clients.connection import ImageResponse
from meanflow_serve.errors import InvalidInput, OverloadedError, Unavailable
from meanflow_serve.protocol.encoding import MEDIA_TYPES, ImageFormat, encode_image
from meanflow_serve.protocol.info import ModelInfo
from meanflow_serve.protocol.inputs import MAX_SEED, check_seeds, parse_integer, resolve_class_id
from meanflow_serve.server import limits
from meanflow_serve.server.gateway.errors import DeadlineExceededError
from meanflow_serve.server.gateway.metrics import MODEL_SCOPE_KEY, record_duration
from meanflow_serve.server.gateway.routing import GatewayPool, GatewayReplica
from meanflow_serve.server.settings import ServerSettings

MAX_BODY_BYTES = 16 * 1024
MAX_ATTEMPTS = 3  # a request is retried if a live update replaces the model while it runs
# Only a request that takes longer gets a task that watches its connection.
DISCONNECT_WATCH_DELAY_SECONDS = 0.005
# Up to this many pixel values, encoding is faster than dispatching to a thread.
MAX_INLINE_ENCODE_ELEMENTS = 3 * 64 * 64
# With more classes, indexing the names or computing suggestions would block the event loop. Those
# lookups use a dedicated executor, so that they do not delay encoding either.
MAX_INLINE_CLASSES = 2000
LOOKUP_EXECUTOR = ThreadPoolExecutor(4, "class-lookup")


def _normalize_format_name(value: object) -> object:
    return value.lower().replace("jpg", "jpeg") if isinstance(value, str) else value


FormatName = Annotated[ImageFormat | None, BeforeValidator(_normalize_format_name)]
RequestModel = TypeVar("RequestModel", bound=BaseModel)


class GenerateRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    # class_id and seed are validated later, against the model, so errors can state the valid range.
    class_id: SkipValidation[Annotated[int, Field(ge=0)] | str | None] = Field(
        None, description="Class index or name. Optional if the model has one class."
    )
    seed: SkipValidation[Annotated[int, Field(ge=0, le=MAX_SEED)] | None] = Field(
        None, description="Random if omitted. Returned in the X-Seed header."
    )
    format: FormatName = Field(None, description="Image format. Defaults to PNG.")
    model: str | None = Field(None, description="Model name, if several models are served.")


async def parse_body(request: Request, request_type: type[RequestModel]) -> RequestModel:
    """Parses the body as JSON regardless of Content-Type, which `curl -d` sets to a form type."""
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(
                413, f"The request body exceeds the limit of {MAX_BODY_BYTES} bytes"
            )
    try:
        return request_type.model_validate_json(body.decode("utf-8-sig", "replace") or "{}")
    except ValidationError as error:
        raise _convert_validation_error(error, request_type) from error


def parse_query(request: Request) -> GenerateRequest:
    fields: dict[str, int | str] = {}
    for name, value in request.query_params.multi_items():
        if name in fields:
            raise InvalidInput(f"{name!r:.60} is specified more than once")
        number = parse_integer(value) if name in ("class_id", "seed") else None
        fields[name] = value if number is None else number
    try:
        return GenerateRequest.model_validate(fields)
    except ValidationError as error:
        raise _convert_validation_error(error, GenerateRequest) from error


def _convert_validation_error(
    error: ValidationError, request_type: type[BaseModel]
) -> InvalidInput:
    first_error = error.errors()[0]
    if not first_error["loc"]:
        return InvalidInput(f"The body must be a JSON object. {first_error['msg']}")
    if first_error["type"] == "extra_forbidden":
        field_names = ", ".join(request_type.model_fields)
        return InvalidInput(
            f"Unknown field {first_error['loc'][0]!r:.60}. Valid fields are {field_names}"
        )
    return InvalidInput(f"{first_error['loc'][0]}: {first_error['msg']}")


async def _look_up_class(requested_class: int | str | None, info: ModelInfo, field: str) -> int:
    lookup = partial(resolve_class_id, requested_class, info.class_names, field)
    if isinstance(requested_class, str) and info.num_classes > MAX_INLINE_CLASSES:
        return await asyncio.get_running_loop().run_in_executor(LOOKUP_EXECUTOR, lookup)
    return lookup()


@dataclass(frozen=True)
class GenerationResult:
    info: ModelInfo
    headers: dict[str, str]
    encoded_images: list[bytes]  # empty if If-None-Match matched the ETag


class GenerationHandler:
    """Generates one request's images on a replica, subject to the queue limit and deadline."""

    def __init__(
        self,
        pool: GatewayPool,
        settings: ServerSettings,
        fields: GenerateRequest,
        request: Request,
        image_count: int = 1,
    ) -> None:
        self.pool, self.settings, self.fields, self.request = pool, settings, fields, request
        request.scope[MODEL_SCOPE_KEY] = pool.get_model_label(fields.model)
        self.seed = (
            secrets.randbelow(MAX_SEED + 2 - image_count) if fields.seed is None else fields.seed
        )
        check_seeds([self.seed])
        self.seeds = range(self.seed, self.seed + image_count)
        if self.seeds[-1] > MAX_SEED:
            raise InvalidInput(
                f"seed must be at most {MAX_SEED + 1 - image_count} for {image_count} images"
            )
        self.format = fields.format or MEDIA_TYPES.get(request.headers.get("accept", ""), "png")
        self.is_cacheable = request.method != "POST" and fields.seed is not None
        self.start_time = asyncio.get_running_loop().time()

    async def build_response(self) -> Response:
        """Returns the `/generate` response: the image, or 304 if the client's ETag matches."""
        if not (result := await self.generate_images()).encoded_images:
            return Response(status_code=304, headers=result.headers)
        return Response(
            result.encoded_images[0], headers=result.headers, media_type=f"image/{self.format}"
        )

    async def generate_images(
        self,
        validate_model: Callable[[ModelInfo], None] = lambda info: None,
        quality: int | None = None,
        class_field: str = "class_id",
    ) -> GenerationResult:
        """Returns the encoded images and their response headers.

        `validate_model` may raise to reject the selected model. `class_field` is the request field
        that error messages name when the class is invalid.
        """
        model_name = self.pool.resolve_model_name(self.fields.model)
        if_none_match = self.request.headers.get("if-none-match", "") if self.is_cacheable else ""

        async def generate_on_replica(replica: GatewayReplica) -> GenerationResult:
            # A live update may renumber the classes. Triton's response reveals that through its
            # fingerprint. A 304 runs no inference, so refresh the model info before matching ETags.
            for attempt in range(MAX_ATTEMPTS):
                if attempt or if_none_match:
                    await replica.refresh()
                validate_model(info := replica.get_model_info(model_name))
                class_id = await _look_up_class(self.fields.class_id, info, class_field)
                headers = self._build_headers(info, class_id)
                if if_none_match == "*" or (
                    if_none_match and headers["ETag"].removeprefix("W/") in if_none_match
                ):
                    return GenerationResult(info, headers, [])
                responses = await self._run_inference(replica, info, class_id)
                if all(response.fingerprint == info.fingerprint for response in responses):
                    images = [image for response in responses for image in response.images]
                    start_time = time.perf_counter()
                    encoded_images = await self._encode_images(images, quality)
                    record_duration(model_name, "encode", start_time)
                    return GenerationResult(info, headers, encoded_images)
            raise Unavailable("the model is being replaced")

        return await self.pool.send_request(model_name, generate_on_replica)

    async def _encode_images(
        self, images: list[NDArray[np.uint8]], quality: int | None
    ) -> list[bytes]:
        def encode_all() -> list[bytes]:
            return [encode_image(image, self.format, quality=quality) for image in images]

        is_inline = (
            self.format != "webp" and len(images) * images[0].size <= MAX_INLINE_ENCODE_ELEMENTS
        )
        return encode_all() if is_inline else await asyncio.to_thread(encode_all)

    def _build_headers(self, info: ModelInfo, class_id: int) -> dict[str, str]:
        headers = {
            "X-Seed": str(self.seed),
            "X-Class-Id": str(class_id),
            "X-Model-Fingerprint": info.fingerprint,
            "Cache-Control": "no-store",
        }
        if self.is_cacheable:
            # The ETag is weak because rounding differs between batches. A live update changes the
            # image at the same URL, so caches must revalidate on every use.
            headers["ETag"] = f'W/"{info.fingerprint}-{class_id}-{self.seed}-{self.format}"'
            headers |= {"Cache-Control": "no-cache", "Vary": "Accept"}
        return headers

    async def _run_inference(
        self, replica: GatewayReplica, info: ModelInfo, class_id: int
    ) -> list[ImageResponse]:
        """Queues the request on `replica`. Drops it at the deadline or if the client leaves."""
        queue_length, start_time = replica.get_queue_length(info), time.perf_counter()
        timeout_seconds = self.settings.timeout or limits.compute_request_timeout(
            info, queue_length
        )
        watchers: list[asyncio.Task[None]] = []
        try:
            async with asyncio.timeout_at(self.start_time + timeout_seconds) as deadline:
                timer = asyncio.get_running_loop().call_later(
                    DISCONNECT_WATCH_DELAY_SECONDS,
                    lambda: watchers.append(
                        asyncio.create_task(self._cancel_on_disconnect(deadline))
                    ),
                )
                try:
                    return await replica.generate_images(info, class_id, self.seeds)
                finally:
                    timer.cancel()
                    is_disconnected = not all(watcher.cancel() for watcher in watchers)
                    if not isinstance(sys.exception(), OverloadedError):  # it was not queued
                        record_duration(info.name, "triton", start_time)
        except OverloadedError as error:
            retry_after = limits.compute_retry_after(info, queue_length)
            raise OverloadedError(
                f"The queue for {info.name} is full. Retry in {retry_after} s", retry_after
            ) from error
        except TimeoutError as error:
            if is_disconnected:
                raise ClientDisconnect from error
            raise DeadlineExceededError(
                f"the request exceeded its deadline of {timeout_seconds:g} s"
            ) from error

    async def _cancel_on_disconnect(self, deadline: asyncio.Timeout) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        if not deadline.expired():
            deadline.reschedule(0)
