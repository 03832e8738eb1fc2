"""Maps exceptions to JSON error responses, in OpenAI's format for routes under /v1."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from fastapi import Request, Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from meanflow_serve.errors import (
    InvalidInput,
    MeanFlowError,
    OverloadedError,
    Unauthorized,
    Unavailable,
)
from meanflow_serve.server.gateway.metrics import ERROR_COUNTER, MODEL_SCOPE_KEY

log = logging.getLogger(__name__)

ERROR_TYPES = {
    401: "unauthorized",
    404: "not_found",
    405: "method_not_allowed",
    408: "request_timeout",
    413: "too_large",
    422: "invalid_input",
    429: "overloaded",
    431: "headers_too_large",
    499: "caller_left",  # the client disconnected; appears only in the log and the metrics
    500: "internal",
    503: "unavailable",
}
OPENAI_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class DeadlineExceededError(MeanFlowError):
    """The request deadline expired. Unlike `Unavailable`, this is not retried on a replica."""


# The names of the four classes below are schema names in /openapi.json.
class Error(BaseModel):
    type: str
    message: str


class ErrorBody(BaseModel):
    error: Error


class OpenAiError(Error):
    param: str | None = None
    code: str


class OpenAiErrorBody(BaseModel):
    error: OpenAiError


def get_route_path(scope: Scope) -> str:
    """Returns the request path without the --root-path prefix that `AccessMiddleware` adds."""
    return scope["path"].removeprefix(scope["root_path"])


def build_error_response(
    status: int, message: str, headers: Mapping[str, str] | None = None, scope: Scope | None = None
) -> Response:
    """Counts an error and returns its response. `scope` is None if the request was not parsed."""
    error_type = ERROR_TYPES.get(status, "invalid_input")
    ERROR_COUNTER.labels(scope.get(MODEL_SCOPE_KEY, "") if scope else "", error_type).inc()
    body: BaseModel = ErrorBody(error=Error(type=error_type, message=message))
    if scope and get_route_path(scope).startswith("/v1/"):
        status = 400 if status == 422 else status
        openai_type = (
            "server_error"
            if status >= 500
            else OPENAI_ERROR_TYPES.get(status, "invalid_request_error")
        )
        body = OpenAiErrorBody(
            error=OpenAiError(type=openai_type, message=message, code=error_type)
        )
    return Response(body.model_dump_json(), status, headers, "application/json")


def _list_allowed_methods(request: Request) -> str:
    """Returns the Allow header. Starlette lists only the methods of the first matching route."""
    matching_routes = (
        route for route in request.app.routes if route.path == get_route_path(request.scope)
    )
    return ", ".join(sorted({method for route in matching_routes for method in route.methods}))


async def handle_exception(request: Request, error: Exception) -> Response:
    build_response = partial(build_error_response, scope=request.scope)
    match error:
        case HTTPException(status_code=405):
            return build_response(405, error.detail, {"Allow": _list_allowed_methods(request)})
        case HTTPException():
            return build_response(error.status_code, error.detail, error.headers)
        case InvalidInput():
            return build_response(422, str(error))
        case ClientDisconnect():
            return build_response(499, "The client closed the connection")
        case OverloadedError():
            return build_response(429, str(error), {"Retry-After": str(error.retry_after)})
        case Unavailable() | Unauthorized() | DeadlineExceededError():
            return build_response(503, f"Triton is not ready: {error}", {"Retry-After": "1"})
        case MeanFlowError():
            log.error("%s", error)
            return build_response(500, str(error))
    log.error("Unexpected error.", exc_info=error)
    return build_response(500, "Internal server error. See the server log for details")


EXCEPTION_HANDLERS: dict[Any, Any] = dict.fromkeys(
    (HTTPException, ClientDisconnect, MeanFlowError, Exception), handle_exception
)
