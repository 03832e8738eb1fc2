"""Serves the web page and Swagger UI. Both use only relative URLs and no external resources."""

from importlib.resources import files

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html

from meanflow_serve.server.gateway.errors import get_route_path

PAGE_PACKAGE, SWAGGER_PACKAGE = "meanflow_serve.server.gateway.page", "fastapi_offline"
# URL path -> (package, resource name)
STATIC_FILES = {
    "/": (PAGE_PACKAGE, "index.html"),
    **{
        f"/{name}": (PAGE_PACKAGE, name)
        for name in ("page.css", "page.js", "search.js", "server.js")
    },
    "/docs/swagger.js": (SWAGGER_PACKAGE, "static/swagger-ui-bundle.js"),
    "/docs/swagger.css": (SWAGGER_PACKAGE, "static/swagger-ui.css"),
}
MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src blob: data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def _serve_static_file(request: Request) -> Response:
    package, name = STATIC_FILES[get_route_path(request.scope)]
    content = files(package).joinpath(name).read_bytes()
    return Response(
        content, headers=RESPONSE_HEADERS, media_type=MEDIA_TYPES[name.rpartition(".")[2]]
    )


async def _serve_swagger_ui(request: Request) -> Response:
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="meanflow-serve",
        swagger_js_url="docs/swagger.js",
        swagger_css_url="docs/swagger.css",
        swagger_favicon_url="data:,",
        swagger_ui_parameters={"validatorUrl": None},
    )


def add_static_routes(app: FastAPI) -> None:
    app.add_route("/docs", _serve_swagger_ui, include_in_schema=False)
    for path in STATIC_FILES:
        app.add_route(path, _serve_static_file, include_in_schema=False)
