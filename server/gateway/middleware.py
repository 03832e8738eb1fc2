"""Middleware for CORS, the root path, request IDs, authentication and access logging."""

import logging
import re
import secrets
import time
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from meanflow_serve.server.gateway.errors import build_error_response
from meanflow_serve.server.gateway.metrics import MODEL_SCOPE_KEY, RESPONSE_COUNTER
from meanflow_serve.server.gateway.static import STATIC_FILES
from meanflow_serve.server.settings import ServerSettings

log = logging.getLogger(__name__)

# These paths are polled every few seconds, so they are logged only with --verbose.
PROBE_PATHS = {"/health/live", "/health/ready", "/metrics"}
# These paths need no API key, because none of them generates an image.
UNAUTHENTICATED_PATHS = {*PROBE_PATHS, *STATIC_FILES, "", "/docs", "/openapi.json"}
GENERATION_PATHS = {"/generate", "/v1/images/generations"}
# Routes that may themselves begin with the --root-path prefix, as OpenAI's do with /v1.
UNSTRIPPED_PATHS = {*PROBE_PATHS, *STATIC_FILES, "/v1/images/generations", "/v1/models"} - {"/"}
# A cross-origin script can read only the response headers listed here.
CORS_EXPOSED_HEADERS = [
    "ETag",
    "Retry-After",
    "X-Class-Id",
    "X-Model-Fingerprint",
    "X-Request-Id",
    "X-Seed",
]
LOGGED_HEADERS = {b"x-class-id": "class_id", b"x-seed": "seed", b"x-model-fingerprint": "model"}
REQUEST_ID_PATTERN = re.compile(r"[A-Za-z0-9_.:-]{1,128}")


class AccessMiddleware:
    """Normalizes the path, checks the API key, and assigns each request an ID and a log line."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self.app, self._settings = app, settings

    def _is_authorized(self, path: str, headers: Headers) -> bool:
        if self._settings.api_key is None or path in UNAUTHENTICATED_PATHS:
            return True
        scheme, _, key = headers.get("authorization", "").partition(" ")
        return self._settings.is_key_valid(key.strip()) and scheme.lower() == "bearer"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, headers, path = time.perf_counter(), Headers(scope=scope), scope["path"]
        # A reverse proxy may or may not strip --root-path. Normalize so that scope["path"] always
        # includes the prefix and `path` never does.
        root_path = self._settings.root_path
        if f"{path}/".startswith(f"{root_path}/") and path not in UNSTRIPPED_PATHS:
            path = path.removeprefix(root_path)
        scope.update(root_path=root_path, path=root_path + path)
        client_request_id = headers.get("x-request-id", "")
        request_id = (
            client_request_id
            if REQUEST_ID_PATTERN.fullmatch(client_request_id)
            else secrets.token_hex(8)
        )
        log_fields = {"id": request_id, "method": scope["method"], "path": quote(path[:200])}

        async def send_with_request_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                log_fields["status"] = message["status"]
                for name, value in message["headers"]:
                    if name in LOGGED_HEADERS:
                        log_fields[LOGGED_HEADERS[name]] = value.decode()
                message["headers"].append((b"x-request-id", request_id.encode()))
            await send(message)

        app = self.app
        if not self._is_authorized(path, headers):
            reason = "is invalid" if "authorization" in headers else "is missing"
            message = f"The API key {reason}. Send it as 'Authorization: Bearer KEY'"
            app = build_error_response(401, message, {"WWW-Authenticate": "Bearer"}, scope)
        try:
            await app(scope, receive, send_with_request_id)
        finally:
            if path in GENERATION_PATHS:
                RESPONSE_COUNTER.labels(
                    scope.get(MODEL_SCOPE_KEY, ""), log_fields.get("status")
                ).inc()
            log_fields["ms"] = round(1e3 * (time.perf_counter() - start_time), 1)
            line = " ".join(f"{name}={value}" for name, value in log_fields.items())
            level = logging.DEBUG if path in PROBE_PATHS else logging.INFO
            log.log(level, "%s", line, extra={"fields": log_fields})


def add_middleware(app: ASGIApp, settings: ServerSettings) -> ASGIApp:
    """Wraps `app`. CORS is outermost, so preflights need no key and errors get CORS headers."""
    app = AccessMiddleware(app, settings)
    if not settings.cors_origin:
        return app
    return CORSMiddleware(
        app,
        settings.cors_origin,
        allow_methods=["GET", "HEAD", "POST"],
        allow_headers=["*"],
        expose_headers=CORS_EXPOSED_HEADERS,
    )
