"""API key authentication, and the gRPC methods that are blocked even with a valid key."""

import os
import queue
from contextlib import suppress
from pathlib import Path

import grpc as grpcio
import httpx
import numpy as np
import pytest
import tritonclient.grpc as triton

from helpers import check_served_image, get_error_message, get_serve_error, run_meanflow, wait_until
from meanflow_serve.clients import Client
from meanflow_serve.errors import Unauthorized
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.server.grpc_proxy.handlers import (
    INFER_METHOD,
    MAX_PENDING_STREAM_REQUESTS,
    STREAM_METHOD,
)
from support.harness import infer_grpc, make_grpc_inputs, run_server
from support.report import get_peak_rss_bytes

API_KEY = "a:key=with,marks/+=="
HTTP_AUTH = {"Authorization": f"Bearer {API_KEY}"}
GRPC_AUTH = {"triton-grpc-protocol-api-key": API_KEY}


@pytest.fixture(scope="module")
def server(repository):
    with run_server(repository, "--verbose", environment={"MEANFLOW_API_KEY": API_KEY}) as server:
        yield server


@pytest.fixture
def grpc_client(server):
    with triton.InferenceServerClient(server.grpc_address) as client:
        yield client


@pytest.mark.parametrize(
    "header", ["", "Bearer", "Bearer wrong", f"Basic {API_KEY}", f"Bearer {API_KEY}x"]
)
def test_gateway_rejects_missing_or_invalid_api_key(server, header):
    headers = {"Authorization": header} if header else {}
    for method, path in (("POST", "generate"), ("GET", "generate?class_id=1"), ("GET", "info")):
        response = httpx.request(method, f"{server.url}/{path}", headers=headers)
        assert (response.status_code, response.json()["error"]["type"]) == (401, "unauthorized")
        assert response.headers["www-authenticate"] == "Bearer"


def test_gateway_accepts_api_key_and_exempts_probes(server, generator):
    check_served_image(server, generator, 1, 1, headers=HTTP_AUTH)
    for path in ("health/live", "health/ready", "metrics", ""):
        assert httpx.get(f"{server.url}/{path}").status_code == 200
    assert "bearer" in httpx.get(f"{server.url}/openapi.json").text
    assert API_KEY not in server.log_path.read_text()


def test_grpc_inference_requires_api_key_for_every_model(grpc_client):
    names = [
        model.name for model in grpc_client.get_model_repository_index(headers=GRPC_AUTH).models
    ]
    assert len(names) == 3
    for name in names:
        with pytest.raises(triton.InferenceServerException, match="restricted"):
            infer_grpc(grpc_client, [0], [0], name)


def test_grpc_stream_requires_api_key(grpc_client):
    outcomes = []
    grpc_client.start_stream(lambda result, error: outcomes.append((result, error)))
    with suppress(triton.InferenceServerException):  # the rejection may already have arrived
        grpc_client.async_stream_infer("meanflow", make_grpc_inputs([0], [0]))
    grpc_client.stop_stream()
    assert outcomes and all(result is None for result, _ in outcomes)


@pytest.mark.parametrize(
    "options",
    [["--api-key", API_KEY, "--no-gateway"], [f"--api-key={API_KEY}", "--workers", 2]],
    ids=["no gateway", "workers"],
)
def test_api_key_is_redacted_and_triton_has_no_tcp_port(repository, generator, options):
    with run_server(repository, "--verbose", *options) as server:
        if "--workers" in options:
            check_served_image(server, generator, 1, 1, headers=HTTP_AUTH)
        with triton.InferenceServerClient(server.grpc_address) as client:
            assert len(infer_grpc(client, [0], [0], headers=GRPC_AUTH).as_numpy("image")) == 1
            with pytest.raises(triton.InferenceServerException, match="restricted"):
                infer_grpc(client, [0], [0], headers=dict.fromkeys(GRPC_AUTH, f"{API_KEY}x"))
        assert API_KEY not in str([process.cmdline() for process in server.get_process_tree()])
        assert API_KEY not in server.log_path.read_text()
        triton_process = server.find_triton_process("tritonserver")
        [socket_path] = {
            connection.laddr
            for connection in triton_process.net_connections("unix")
            if connection.laddr
        }
        assert not triton_process.net_connections("inet")
        assert Path(socket_path).parent.stat().st_mode & 0o777 == 0o700


def test_proxy_forwards_health_and_read_only_methods(grpc_client):
    assert (
        grpc_client.is_server_live()
        and grpc_client.is_server_ready()
        and grpc_client.is_model_ready("meanflow")
    )
    assert grpc_client.get_server_metadata(headers=GRPC_AUTH).name == "triton"
    assert grpc_client.get_model_metadata("meanflow", headers=GRPC_AUTH).platform == "ensemble"
    assert grpc_client.get_model_config("meanflow", headers=GRPC_AUTH).config.max_batch_size == 8
    assert len(grpc_client.get_inference_statistics(headers=GRPC_AUTH).model_stats) == 3
    for call in (grpc_client.get_model_repository_index, grpc_client.get_inference_statistics):
        with pytest.raises(triton.InferenceServerException, match="restricted"):
            call()


def test_proxy_blocks_internal_stages_without_closing_stream(grpc_client, generator):
    def get_stage_counts():
        models = grpc_client.get_inference_statistics(headers=GRPC_AUTH).model_stats
        return {model.name: model.inference_count for model in models if "." in model.name}

    before, responses = get_stage_counts(), queue.Queue()
    [engine_stage] = [name for name in before if name.endswith(".engine")]
    inputs = make_grpc_inputs([1], [1])
    for name in before:
        with pytest.raises(triton.InferenceServerException, match="internal stages"):
            grpc_client.infer(name, inputs, headers=GRPC_AUTH)
    grpc_client.start_stream(
        lambda result, error: responses.put(result or error), headers=GRPC_AUTH
    )
    grpc_client.async_stream_infer(engine_stage, inputs)
    assert "internal stages" in str(responses.get(timeout=60)) and get_stage_counts() == before

    seeds = range(3 * MAX_PENDING_STREAM_REQUESTS)
    for seed in seeds:
        grpc_client.async_stream_infer(
            "meanflow", make_grpc_inputs([1], [seed]), request_id=str(seed)
        )
    grpc_client.stop_stream()
    images = {
        int(response.get_response().id): response.as_numpy("image")[0]
        for response in responses.queue
    }
    expected = generator.images([1] * len(seeds), seeds)
    assert compute_min_psnr(np.stack([images[seed] for seed in seeds]), expected) >= 40


@pytest.mark.parametrize("method", [INFER_METHOD, STREAM_METHOD])
def test_proxy_rejects_oversized_or_malformed_message(server, method):
    def get_status_name(message, headers):
        with grpcio.insecure_channel(server.grpc_address) as channel:
            call = channel.stream_stream(method)(iter([message]), metadata=list(headers.items()))
            with pytest.raises(grpcio.RpcError):
                list(call)
            return call.code().name

    pids = [process.pid for process in server.get_process_tree()]
    before = get_peak_rss_bytes(pids)
    assert get_status_name(bytes(400_000_000), {}) in ("RESOURCE_EXHAUSTED", "UNAVAILABLE")
    assert get_status_name(bytes(400_000_000), GRPC_AUTH) == "RESOURCE_EXHAUSTED"
    assert get_peak_rss_bytes(pids) - before < 20e6
    assert get_status_name(b"\xff" * 9, GRPC_AUTH) == "INVALID_ARGUMENT"
    assert "Traceback" not in server.log_path.read_text()


def test_proxy_restarts_after_crash(server):
    [proxy_process] = server.find_child_processes("The gRPC proxy")
    proxy_process.kill()
    wait_until(lambda: "Starting another" in server.log_path.read_text())
    with Client(server.grpc_address, api_key=API_KEY) as client:
        assert client.image(0, 0).shape == (16, 16, 3)


def test_proxy_blocks_admin_methods_with_valid_api_key(grpc_client):
    for call, message in [
        (lambda: grpc_client.load_model("meanflow", headers=GRPC_AUTH), "not allowed"),
        (lambda: grpc_client.unload_model("meanflow", headers=GRPC_AUTH), "not allowed"),
        (lambda: grpc_client.get_system_shared_memory_status(headers=GRPC_AUTH), "restricted"),
        (lambda: grpc_client.get_trace_settings(headers=GRPC_AUTH), "restricted"),
        (lambda: grpc_client.get_log_settings(headers=GRPC_AUTH), "restricted"),
    ]:
        with pytest.raises(triton.InferenceServerException, match=message):
            call()


def test_clients_send_api_key_and_do_not_retry_when_unauthorized(server, generator, tmp_path):
    with (
        Client(server.grpc_address, api_key="wrong", patience=600) as client,
        pytest.raises(Unauthorized),
    ):
        client.image(0, 0)
    sample_arguments = [
        "sample",
        "--server",
        server.grpc_address,
        "--count",
        3,
        "--out",
        tmp_path / "a.npz",
    ]
    assert "requires an API key" in get_error_message(
        run_meanflow(*sample_arguments, "--patience", 6000)
    )
    assert run_meanflow(*sample_arguments, "--api-key", API_KEY).returncode == 0
    assert "rejected the API key" in get_serve_error(
        "--triton", server.grpc_address, "--api-key", "x"
    )
    with run_server("--triton", server.grpc_address, "--api-key", API_KEY) as gateway:
        check_served_image(gateway, generator, 1, 1, headers=HTTP_AUTH)
        assert httpx.get(f"{gateway.url}/generate?class_id=1").status_code == 401


def test_serve_rejects_empty_api_key():
    assert "is empty" in get_serve_error(env=os.environ | {"MEANFLOW_API_KEY": ""})
    assert "API key is one or more" in get_serve_error("--api-key", "")
