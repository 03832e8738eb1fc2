"""The HTTP routes."""

from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel
from starlette.types import ASGIApp, Receive, Scope, Send

from meanflow_serve import __version__
from meanflow_serve.errors import InvalidInput
from meanflow_serve.protocol.encoding import MEDIA_TYPES
from meanflow_serve.protocol.info import ModelInfo
from meanflow_serve.protocol.inputs import DEFAULT_MODEL_NAME
from meanflow_serve.server.gateway import openai
from meanflow_serve.server.gateway.errors import (
    EXCEPTION_HANDLERS,
    ErrorBody,
    OpenAiErrorBody,
    get_route_path,
    handle_exception,
)
from meanflow_serve.server.gateway.generate import (
    GenerateRequest,
    GenerationHandler,
    parse_body,
    parse_query,
)
from meanflow_serve.server.gateway.metrics import render_metrics
from meanflow_serve.server.gateway.middleware import GENERATION_PATHS
from meanflow_serve.server.gateway.routing import GatewayPool
from meanflow_serve.server.gateway.static import add_static_routes
from meanflow_serve.server.settings import ServerSettings

REFRESH_TIMEOUT_SECONDS = 0.25  # short, so that an unresponsive replica cannot delay a probe
ERROR_RESPONSE = {"model": ErrorBody}
IMAGE_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "The image.", "content": {name: {} for name in MEDIA_TYPES}},
    **dict.fromkeys((401, 422, 429, 500, 503), ERROR_RESPONSE),
}
OPENAI_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"model": OpenAiErrorBody} for status in (400, 401, 413, 429, 500, 503)
}


class Info(ModelInfo):  # the class name is a schema name in /openapi.json
    models: list[str]
    version: str


def create_app(pool: GatewayPool, settings: ServerSettings) -> ASGIApp:
    app = FastAPI(
        title="meanflow-serve",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        servers=[{"url": settings.root_path or "."}],
        root_path_in_servers=False,
        exception_handlers=EXCEPTION_HANDLERS,
    )
    # The routes parse their requests manually, so their OpenAPI schemas are declared explicitly.
    # Each route's `name` determines its operationId, on which generated clients depend.
    security: dict[str, Any] = {"security": [{"key": []}]} if settings.api_key else {}

    def describe_request_body(request_type: type[BaseModel]) -> dict[str, Any]:
        content = {"application/json": {"schema": request_type.model_json_schema()}}
        return {"requestBody": {"content": content}, **security}

    query_parameters = [
        {"name": name, "in": "query", "schema": field_schema}
        for name, field_schema in GenerateRequest.model_json_schema()["properties"].items()
    ]

    @app.post(
        "/generate",
        response_class=Response,
        responses={**IMAGE_RESPONSES, 413: ERROR_RESPONSE},
        openapi_extra=describe_request_body(GenerateRequest),
    )
    async def generate(request: Request) -> Response:
        """Generates one image of a class."""
        if request.scope["query_string"]:
            raise InvalidInput("POST requires a JSON body. Use GET for query parameters")
        fields = await parse_body(request, GenerateRequest)
        return await GenerationHandler(pool, settings, fields, request).build_response()

    @app.head("/generate", include_in_schema=False)
    @app.get(
        "/generate",
        response_class=Response,
        responses={**IMAGE_RESPONSES, 304: {"description": "The client's cached copy is valid."}},
        openapi_extra={"parameters": query_parameters, **security},
    )
    async def generate_by_url(request: Request) -> Response:
        """Generates one image from query parameters. With a seed, it has a weak ETag."""
        return await GenerationHandler(
            pool, settings, parse_query(request), request
        ).build_response()

    @app.post(
        "/v1/images/generations",
        name="openai_images",
        response_model=openai.ImagesReply,
        responses=OPENAI_ERROR_RESPONSES,
        openapi_extra=describe_request_body(openai.ImagesRequest),
    )
    async def generate_openai_images(request: Request) -> Response:
        """Generates images of a class, in the format of OpenAI's API."""
        return await openai.handle_images_request(pool, settings, request)

    @app.get(
        "/v1/models",
        name="openai_models",
        response_model_exclude_none=True,
        responses=OPENAI_ERROR_RESPONSES,
        openapi_extra=security,
    )
    async def list_openai_models() -> openai.Models:
        """Lists the served models, in the format of OpenAI's API."""
        names = sorted(pool.get_served_models())
        # With --root-path /v1, this path also means /models if the proxy keeps the prefix.
        native_names = names if settings.root_path == "/v1" else None
        return openai.Models(data=[openai.Model(id=name) for name in names], models=native_names)

    @app.get(
        "/info",
        name="info",
        responses=dict.fromkeys((401, 422, 503), ERROR_RESPONSE),
        openapi_extra=security,
    )
    async def get_info(model: str | None = None) -> Info:
        """Returns a model's metadata and the names of all served models."""
        await pool.refresh(REFRESH_TIMEOUT_SECONDS)
        served_models = pool.get_served_models()
        info = served_models[pool.resolve_model_name(model)]
        return Info(**dict(info), models=sorted(served_models), version=__version__)

    @app.get(
        "/models",
        name="models",
        responses={401: ERROR_RESPONSE, 503: ERROR_RESPONSE},
        openapi_extra=security,
    )
    async def list_models() -> dict[str, list[str]]:
        """Lists the names of the served models."""
        return {"models": sorted(pool.get_served_models())}

    @app.get("/health/live", name="live")
    async def check_liveness() -> dict[str, str]:
        return {"status": "live"}

    @app.get("/health/ready", name="ready", responses={503: ERROR_RESPONSE})
    async def check_readiness() -> dict[str, str]:
        await pool.refresh(REFRESH_TIMEOUT_SECONDS)
        pool.get_served_models()  # raises if no replica is ready
        return {"status": "ready"}

    @app.get("/metrics", name="metrics", response_class=Response)
    async def get_metrics() -> Response:
        """Returns the gateway's and Triton's metrics in the Prometheus text format."""
        return Response(await render_metrics(pool), media_type=CONTENT_TYPE_LATEST)

    add_static_routes(app)
    document = app.openapi()
    if settings.api_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    app.openapi = lambda: _add_examples(document, pool.get_model_names())  # type: ignore[method-assign]
    return _call_generation_routes_directly(app)


def _call_generation_routes_directly(app: FastAPI) -> ASGIApp:
    """Skips FastAPI's router and dependency injection for the routes that generate images.

    They take only the request, and those layers are an eighth of the gateway's time for one.
    """
    routes: list[Any] = app.routes
    endpoints = {
        (method, route.path): route.endpoint
        for route in routes
        if route.path in GENERATION_PATHS
        for method in route.methods
    }

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        if not (endpoint := endpoints.get((scope["method"], get_route_path(scope)))):
            return await app(scope, receive, send)
        request = Request(scope, receive)
        try:
            response = await endpoint(request)
        except Exception as error:
            response = await handle_exception(request, error)
        await response(scope, receive, send)

    return dispatch


def _add_examples(document: dict[str, Any], model_names: set[str]) -> dict[str, Any]:
    """Adds request examples that are valid for the served models. Every model has class 0."""
    has_default = len(model_names) < 2 or DEFAULT_MODEL_NAME in model_names
    model_field = {} if has_default else {"model": min(model_names)}
    paths, query = document["paths"], {"class_id": 0, "seed": 42, **model_field}
    bodies = {
        "/generate": query,
        "/v1/images/generations": {"prompt": 0, "seed": 42, **model_field},
    }
    for path, example in bodies.items():
        paths[path]["post"]["requestBody"]["content"]["application/json"]["example"] = example
    for path in ("/generate", "/info"):
        for parameter in paths[path]["get"]["parameters"]:
            parameter.pop("example", None)
            if parameter["name"] in query:
                parameter["example"] = query[parameter["name"]]
    return document
