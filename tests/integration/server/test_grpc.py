"""The gRPC API through an unmodified tritonclient, and repositories with several models."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import replace
from unittest.mock import patch

import httpx
import numpy as np
import pytest
import torch
import tritonclient.grpc as triton

import meanflow_serve
from helpers import PIXEL_MODEL_CONFIG
from meanflow_serve.checkpoints.native import ModelConfig
from meanflow_serve.clients.connection import Connection
from meanflow_serve.export import parity
from meanflow_serve.export.exporter import export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.model.networks.dit import Architecture
from meanflow_serve.protocol.fidelity import compute_min_psnr
from support.harness import (
    decode_image,
    infer_grpc,
    make_grpc_inputs,
    make_random_checkpoint,
    run_server,
)


@pytest.fixture(scope="module")
def client(demo_server):
    with triton.InferenceServerClient(demo_server.grpc_address) as client:
        yield client


def get_images_or_error(client, *request):
    try:
        return infer_grpc(client, *request).as_numpy("image")
    except triton.InferenceServerException as error:
        return f"{error.status()}: {error.message()}"


@pytest.mark.parametrize("count", [1, 2, 3, 32])
def test_tritonclient_images_match_reference(client, demo_generator, demo_server, count):
    classes, seeds = [i % 10 for i in range(count)], range(77, 77 + count)
    response = infer_grpc(client, classes, seeds)
    assert compute_min_psnr(response.as_numpy("image"), demo_generator.images(classes, seeds)) >= 40
    fingerprint = httpx.get(f"{demo_server.url}/info").json()["fingerprint"]
    assert response.as_numpy("fingerprint").tolist() == [[fingerprint.encode()]] * count


def test_invalid_request_does_not_fail_its_batch(client, demo_generator):
    invalid_requests = [([10], [0]), ([-1], [0]), ([1, 2**40], [0, 0]), ([0], [2**32]), ([0], [-1])]
    requests = [
        invalid_requests[i % 5] if i % 8 == 0 else ([i % 10] * (1 + i % 3), range(i, i + 1 + i % 3))
        for i in range(320)
    ]
    with ThreadPoolExecutor(32) as executor:
        outcomes = list(
            executor.map(lambda request: get_images_or_error(client, *request), requests)
        )
    for request, result in zip(requests, outcomes, strict=True):
        if request in invalid_requests:
            assert "INVALID_ARGUMENT" in result
            assert (
                "0 to 9" if invalid_requests.index(request) < 3 else "0 to 4294967295"
            ) in result
        else:
            assert compute_min_psnr(result, demo_generator.images(*request)) >= 40


@pytest.mark.parametrize("request_", [([0] * 5000, [0] * 5000), ([0, 1], [0]), ([], [])])
def test_invalid_shape_returns_invalid_argument(client, request_):
    assert "INVALID_ARGUMENT" in get_images_or_error(client, *request_)
    assert get_images_or_error(client, [0], [0]).shape == (1, 28, 28, 1)


def test_invalid_datatype_returns_invalid_argument(client):
    inputs = [
        triton.InferInput(name, [1, 1], "FP32").set_data_from_numpy(np.ones((1, 1), np.float32))
        for name in ("class_id", "seed")
    ]
    with pytest.raises(triton.InferenceServerException, match=r"INVALID_ARGUMENT.*INT64"):
        client.infer("meanflow", inputs)


@pytest.mark.parametrize("ends_on_error", [False, True])
def test_stream_responds_in_order_and_reports_errors_as_triton_does(demo_server, ends_on_error):
    outcomes = []
    with triton.InferenceServerClient(demo_server.grpc_address) as client:
        client.start_stream(
            lambda result, error: outcomes.append(error or result.get_response()),
            headers={"triton_grpc_error": "true"} if ends_on_error else None,
        )
        with suppress(triton.InferenceServerException):  # the stream may have ended
            for index, classes in enumerate(([1] * 64, [2], [10], [3])):
                inputs = make_grpc_inputs(classes, classes)
                client.async_stream_infer("meanflow", inputs, request_id=str(index))
        client.stop_stream()
    error = outcomes.pop(2)
    assert "0 to 9" in error.message() and ("INVALID_ARGUMENT" in str(error)) == ends_on_error
    assert [response.id for response in outcomes] == ["0", "1"] + ["3"] * (not ends_on_error)
    assert all(response.parameters["triton_final_response"].bool_param for response in outcomes)


def test_clients_cannot_load_models_or_use_shared_memory(client):
    with pytest.raises(triton.InferenceServerException, match="not allowed"):
        client.load_model("meanflow")
    with pytest.raises(triton.InferenceServerException, match="restricted"):
        client.get_system_shared_memory_status()


BROKEN_CLASS = 2  # one of 3,000 classes, so that no validation sample of the export uses it


@pytest.fixture(scope="module")
def multi_model_server(tmp_path_factory):
    """Serves a model with one non-finite class embedding, and a large unconditional model."""
    directory = tmp_path_factory.mktemp("several")
    broken = make_random_checkpoint(
        replace(PIXEL_MODEL_CONFIG, class_names=tuple(map(str, range(3000))))
    )
    broken.ema["class_embedding.weight"][BROKEN_CLASS] = torch.inf
    large = make_random_checkpoint(ModelConfig(Architecture(256, 1, 2, 16, 3, 256), ("photo",)))
    generators = {}
    for name, checkpoint in (("broken", broken), ("large", large)):
        checkpoint.save(directory / f"{name}.pt")
        generators[name] = meanflow_serve.load(directory / f"{name}.pt")
        with patch.object(parity, "SAMPLE_FLOPS_BUDGET", 0):
            export(generators[name], directory / "repository", ExportOptions(name, max_batch=32))
    with run_server(directory / "repository") as server:
        yield server, generators


def test_non_finite_output_fails_only_its_request(multi_model_server):
    server, generators = multi_model_server
    bodies = [{"model": "broken", "class_id": i % 8, "seed": i} for i in range(64)]
    for body, (status, content, _) in zip(
        bodies, server.post_concurrently(bodies, 16), strict=True
    ):
        if body["class_id"] == BROKEN_CLASS:
            assert status == 500 and b"non-finite" in content
        else:
            expected = generators["broken"].images([body["class_id"]], [body["seed"]])
            assert compute_min_psnr(decode_image(content)[None], expected) >= 40
    with triton.InferenceServerClient(server.grpc_address) as client:
        assert "for row 1" in get_images_or_error(client, [0, BROKEN_CLASS], [0, 0], "broken")


def test_response_may_exceed_4_mib(multi_model_server):
    server, generators = multi_model_server

    async def fetch_images():
        async with aclosing(Connection(server.grpc_address)) as client:
            return (await client.generate("large", [0] * 32, range(32))).images

    images = asyncio.run(fetch_images())
    assert images.nbytes > 4 * 2**20
    assert compute_min_psnr(images, generators["large"].images([0] * 32, range(32))) >= 40


def test_model_is_selected_by_name_and_unconditional_model_needs_no_class(multi_model_server):
    server, generators = multi_model_server
    response = httpx.post(f"{server.url}/generate", json={"model": "large", "seed": 1})
    assert (
        compute_min_psnr(decode_image(response.content)[None], generators["large"].images([0], [1]))
        >= 40
    )
    assert "one of broken, large" in httpx.post(f"{server.url}/generate", json={}).text
    assert httpx.get(f"{server.url}/info?model=large").json()["models"] == ["broken", "large"]
