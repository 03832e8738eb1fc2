"""The gateway behind nginx, with --root-path, an API key and cross-origin requests."""

import shutil
import subprocess

import httpx
import pytest
from playwright.sync_api import expect

from helpers import ROOT, get_serve_error, wait_until
from support.harness import find_free_ports, run_server

API_KEY = "open-sesame"
NGINX_CONFIG_TEMPLATE = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    {paths}
    server {{ listen 127.0.0.1:{proxy_port}; {location_block} }}
    server {{
        listen 127.0.0.1:{site_port}; default_type text/html; return 200 "<title>Shop</title>";
    }}
}}
"""
NGINX_TEMP_PATH_NAMES = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
FETCH_SCRIPT = """async ([url, key]) => {
    const headers = { Authorization: `Bearer ${key}`, "Content-Type": "application/json" };
    const body = '{"class_id": 1, "seed": 9}';
    const response = await fetch(url, { method: "POST", headers, body });
    if (!response.ok) return [response.status, (await response.json()).error.type];
    const image = document.body.appendChild(new Image());
    image.src = URL.createObjectURL(await response.blob());
    await image.decode();
    return [image.naturalWidth, response.headers.get("X-Seed")];
}"""


@pytest.fixture(scope="module")
def urls(repository, tmp_path_factory):
    """The gateway's URL through nginx, its direct URL, and the origin of a separate site."""
    if not (nginx := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
        pytest.skip("needs nginx")
    directory = tmp_path_factory.mktemp("nginx")
    proxy_port, site_port, *ports = find_free_ports(4)
    location_block = (ROOT / "deploy" / "nginx.conf").read_text().replace(":8000", f":{ports[0]}")
    paths = " ".join(f"{name}_temp_path {directory};" for name in NGINX_TEMP_PATH_NAMES)
    config = NGINX_CONFIG_TEMPLATE.format(
        paths=paths, proxy_port=proxy_port, site_port=site_port, location_block=location_block
    )
    (directory / "nginx.conf").write_text(config)
    origin = f"http://127.0.0.1:{site_port}"
    options = ["--api-key", API_KEY, "--root-path", "meanflow/", "--cors-origin", f"{origin}/"]
    with subprocess.Popen([nginx, "-p", directory, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_until((directory / "nginx.pid").exists)
            with run_server(repository, *options, ports=ports) as server:
                yield f"http://127.0.0.1:{proxy_port}/meanflow", server.url, origin
        finally:
            process.terminate()


def test_cors_allows_listed_origin_to_read_images_and_errors(urls, browser):
    proxied_url, direct_url, origin = urls
    page = browser.new_page()
    page.goto(origin)
    assert page.evaluate(FETCH_SCRIPT, [f"{proxied_url}/generate", API_KEY]) == [16, "9"]
    assert page.evaluate(FETCH_SCRIPT, [f"{proxied_url}/generate", "wrong"]) == [
        401,
        "unauthorized",
    ]
    page.goto(f"{direct_url}/health/live")  # an origin not listed in --cors-origin
    with pytest.raises(Exception, match="Failed to fetch"):
        page.evaluate(FETCH_SCRIPT, [f"{proxied_url}/generate", API_KEY])
    response = httpx.get(f"{proxied_url}/health/live", headers={"Origin": origin})
    assert "Retry-After" in response.headers["access-control-expose-headers"]


def test_page_and_swagger_ui_request_only_urls_under_root_path(urls, browser):
    page, requested_urls = browser.new_page(), []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(f"{urls[0]}/?class=2&count=2")
    page.get_by_label("API key").fill(API_KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#grid img")).to_have_count(2, timeout=30_000)
    page.get_by_role("link", name="API").click()
    page.get_by_text("/health/live").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"live"', timeout=30_000)
    assert all(url.startswith((f"{urls[0]}/", "blob:", "data:")) for url in requested_urls), (
        requested_urls
    )


@pytest.mark.parametrize("prefix", ["", "/meanflow"])
def test_routes_work_with_root_path_kept_or_stripped(urls, prefix):
    with httpx.Client(base_url=urls[1] + prefix) as http_client:
        assert [http_client.get(path).status_code for path in ("/", "/docs", "/info")] == [
            200,
            200,
            401,
        ]
        http_client.headers["Authorization"] = f"Bearer {API_KEY}"
        get, head = (http_client.request(m, "/generate?class_id=0&seed=1") for m in ("GET", "HEAD"))
        assert head.headers["etag"] == get.headers["etag"] and not head.content
        assert http_client.put("/generate").headers["allow"] == "GET, HEAD, POST"
        assert http_client.post("/v1/images/generations", json={}).status_code == 400


def test_cors_is_disabled_by_default(demo_server):
    response = httpx.get(f"{demo_server.url}/info", headers={"Origin": "http://example.com"})
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("option", ["--cors-origin=example.com", "--root-path=/a b"])
def test_serve_rejects_invalid_cors_origin_or_root_path(option):
    assert option.partition("=")[0] in get_serve_error(option)
