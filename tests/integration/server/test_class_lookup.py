"""Class lookup, OpenAPI examples and --root-path, with several models and no default model."""

import asyncio
import threading
from contextlib import aclosing
from dataclasses import replace

import pytest

import meanflow_serve
from helpers import PIXEL_MODEL_CONFIG
from meanflow_serve.clients import Client
from meanflow_serve.clients.connection import Connection
from meanflow_serve.errors import Unavailable
from meanflow_serve.export import export, parity
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.server.gateway import generate
from support.harness import make_random_checkpoint, run_server


@pytest.fixture(scope="module")
def numeric_name_generator(tmp_path_factory):
    """A generator whose class names are digits that differ from their class IDs."""
    path = tmp_path_factory.mktemp("numbered") / "a.pt"
    make_random_checkpoint(replace(PIXEL_MODEL_CONFIG, class_names=("1", "2", "3"))).save(path)
    return meanflow_serve.load(path)


@pytest.fixture(scope="module")
def server(numeric_name_generator, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parity, "SAMPLE_FLOPS_BUDGET", 0)
        for name in ("a", "b"):
            export(
                numeric_name_generator,
                repository,
                name=name,
                engine="onnx",
                device="cpu",
                max_batch=2,
            )
    with run_server(repository, "--root-path", "/v1") as server:
        yield server


def test_string_class_resolves_as_name_before_index(http_client):
    responses = [
        http_client.post("/generate", json={"model": "a", "class_id": "1"}),
        http_client.post("/v1/images/generations", json={"model": "a", "prompt": "1"}),
        http_client.post("/generate", json={"model": "a", "class_id": 1}),
        http_client.get("/generate", params={"model": "a", "class_id": 1}),
    ]
    assert [response.headers["X-Class-Id"] for response in responses] == ["0", "0", "1", "1"]


@pytest.mark.parametrize("prefix", ["", "/v1"], ids=["stripped", "kept"])
def test_root_path_v1_works_with_prefix_stripped_or_kept(http_client, prefix):
    body = {"model": "a", "prompt": 0}
    assert http_client.post(f"{prefix}/v1/images/generations", json=body).status_code == 200
    assert [model["id"] for model in http_client.get(f"{prefix}/v1/models").json()["data"]] == [
        "a",
        "b",
    ]
    assert http_client.get(f"{prefix}/models").json()["models"] == ["a", "b"]


def test_connection_splits_request_larger_than_max_batch(server, numeric_name_generator):
    """A client's cached max_batch can be stale during a live update."""

    async def send_request():
        async with aclosing(Connection(server.grpc_address)) as connection:
            return await connection.generate("a", [0, 1, 2, 1, 0], range(5))

    expected = numeric_name_generator.images([0, 1, 2, 1, 0], range(5))
    assert compute_min_psnr(asyncio.run(send_request()).images, expected) > 60


def test_client_reports_http_port_used_as_grpc_address(server):
    address = server.url.removeprefix("http://")
    with (
        pytest.raises(Unavailable, match="Use the gRPC port"),
        Client(address, patience=1) as client,
    ):
        client.info()


def test_slow_class_lookup_does_not_block_event_loop(model_info, monkeypatch):
    fast_lookup_done = threading.Event()

    def fake_resolve_class_id(requested_class, names, field):
        return requested_class if requested_class == 0 else fast_lookup_done.wait(30)

    async def look_up_both():
        slow_lookup = asyncio.create_task(
            generate._look_up_class("unknown", many_class_info, "class_id")
        )
        await asyncio.sleep(0)
        await generate._look_up_class(0, many_class_info, "class_id")
        fast_lookup_done.set()
        return await slow_lookup

    many_class_info = model_info.model_copy(update={"num_classes": 100_000})
    monkeypatch.setattr(generate, "resolve_class_id", fake_resolve_class_id)
    assert asyncio.run(look_up_both())


def test_swagger_ui_examples_succeed(browser, server):
    """Must run last, because Playwright keeps an event loop running."""
    page = browser.new_page()
    page.goto(f"{server.url}/docs")
    for method, path in (
        ("post", "/generate"),
        ("get", "/generate"),
        ("get", "/info"),
        ("post", "/v1/images/generations"),
    ):
        operation = page.locator(f'.opblock-{method}:has([data-path="{path}"])')
        operation.locator(".opblock-summary-control").click()
        operation.get_by_role("button", name="Try it out").click()
        with page.expect_response(
            lambda response, path=path: path in response.url
        ) as response_info:
            operation.get_by_role("button", name="Execute").click()
        assert response_info.value.status == 200, (method, path)
    page.close()
