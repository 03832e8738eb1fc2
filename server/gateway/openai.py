"""OpenAI's images API, implemented on the same handler as `/generate`."""

import base64
import json
import math
import time
from typing import Annotated, Literal

from fastapi import Request, Response
from pydantic import BaseModel, ConfigDict, Field, StrictInt

from meanflow_serve.errors import InvalidInput
from meanflow_serve.protocol.encoding import ImageFormat
from meanflow_serve.protocol.info import ModelInfo
from meanflow_serve.protocol.inputs import MAX_SEED
from meanflow_serve.server.gateway.generate import (
    FormatName,
    GenerateRequest,
    GenerationHandler,
    parse_body,
)
from meanflow_serve.server.gateway.routing import GatewayPool
from meanflow_serve.server.settings import ServerSettings

MAX_IMAGES_PER_REQUEST = 10  # the same limit as OpenAI's


class ImagesRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    prompt: str | StrictInt | None = Field(None, description="Class name or index.")
    model: str | None = None
    n: Annotated[StrictInt, Field(ge=1, le=MAX_IMAGES_PER_REQUEST)] | None = None
    seed: Annotated[StrictInt, Field(ge=0, le=MAX_SEED)] | None = Field(
        None, description="Image i uses the seed `seed + i`. Random if omitted."
    )
    response_format: Literal["b64_json", "url"] | None = None
    output_format: FormatName = None
    output_compression: Annotated[StrictInt, Field(ge=0, le=100)] | None = Field(
        None, description="JPEG or WebP quality."
    )
    # These three are fixed at export time, so they are only validated.
    size: str | None = None
    guidance_scale: float | None = None
    num_inference_steps: StrictInt | None = None
    # Clients send these by default. They are accepted and ignored.
    quality: str | None = None
    style: str | None = None
    moderation: str | None = None
    user: str | None = None
    background: Literal["auto", "opaque"] | None = None
    stream: Literal[False] | None = None

    def check_model_settings(self, info: ModelInfo) -> None:
        """Raises InvalidInput if size, steps or guidance scale differs from the export's."""
        size, scale = _format_size(info), info.guidance and info.guidance.scale
        if self.size is not None and self.size.lower() not in ("auto", size):
            raise InvalidInput(f"size must be {size} for {info.name}, not {self.size!r:.60}")
        if (steps := self.num_inference_steps) not in (None, info.steps):
            raise InvalidInput(
                f"num_inference_steps must be {info.steps} for {info.name}, not {steps}"
            )
        requested = self.guidance_scale
        if requested is not None and not (scale and math.isclose(requested, scale, rel_tol=5e-3)):
            expected = f"{scale:.3g}" if scale else "omitted"
            raise InvalidInput(
                f"guidance_scale must be {expected} for {info.name}, not {requested:g}"
            )


# The names of the four classes below are schema names in /openapi.json.
class Image(BaseModel):
    b64_json: str | None = None
    url: str | None = Field(None, description="A data: URL. No image is stored.")
    seed: int


class ImagesReply(BaseModel):
    created: int
    data: list[Image]
    output_format: ImageFormat
    size: str


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0  # an export has no timestamp
    owned_by: str = "meanflow-serve"


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]
    models: list[str] | None = Field(
        None, description="Same as /models. Set only with --root-path /v1."
    )


def _format_size(info: ModelInfo) -> str:
    return "{1}x{0}".format(*info.image_shape)


async def handle_images_request(
    pool: GatewayPool, settings: ServerSettings, request: Request
) -> Response:
    body = await parse_body(request, ImagesRequest)
    prompt = body.prompt.strip() or None if isinstance(body.prompt, str) else body.prompt
    fields = GenerateRequest(
        class_id=prompt,
        seed=body.seed,
        format=body.output_format or "png",
        model=body.model,
    )
    handler = GenerationHandler(pool, settings, fields, request, body.n or 1)
    result = await handler.generate_images(
        body.check_model_settings, body.output_compression, class_field="prompt"
    )
    image_key, url_prefix = "b64_json", ""
    if body.response_format == "url":
        image_key, url_prefix = "url", f"data:image/{handler.format};base64,"
    # Build the JSON by hand: base64 needs no escaping, and an encoder's scan would be slower.
    data = b",".join(
        f'{{"seed":{seed},"{image_key}":"{url_prefix}'.encode()
        + base64.b64encode(encoded_image)
        + b'"}'
        for seed, encoded_image in zip(handler.seeds, result.encoded_images, strict=True)
    )
    metadata = {"created": int(time.time()), "output_format": handler.format}
    json_prefix = (
        json.dumps(metadata | {"size": _format_size(result.info)}).removesuffix("}").encode()
    )
    return Response(
        b'%b,"data":[%b]}' % (json_prefix, data), 200, result.headers, "application/json"
    )
