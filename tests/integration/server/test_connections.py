"""Connection limits and timeouts of the HTTP and gRPC ports, under misbehaving clients."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
import httpx
import psutil
import pytest
import tritonclient.grpc as triton

from helpers import check_served_image, wait_until
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.server.connections import CLIENT_TIMEOUT_SECONDS
from meanflow_serve.server.gateway.http_protocol import MAX_HEADER_BYTES, MAX_HEADER_LINES
from meanflow_serve.server.grpc_proxy.handlers import INFER_METHOD
from support.harness import infer_grpc, run_server
from support.misbehaving_clients import (
    COMPLETE_REQUEST,
    HTTP2_PREFACE,
    PARTIAL_REQUEST,
    limit_open_files,
    open_connection,
    open_idle_connections,
    read_until_eof,
)

MIB = 2**20
CLOSING_REQUEST = COMPLETE_REQUEST.replace(b"Host: x", b"Host: x\r\nConnection: close")
# Without this, the clients of one process would share a connection.
DEDICATED_CONNECTION_OPTIONS = [("grpc.use_local_subchannel_pool", 1)]


@pytest.fixture(scope="module")
def server(repository):
    with run_server(repository, command=limit_open_files(1024)) as server:
        yield server
        log = server.log_path.read_text()
        assert "Traceback" not in log and "Restarting" not in log and "another" not in log


def check_both_ports(server, generator):
    start_time = time.monotonic()
    check_served_image(server, generator, 1, 1)
    with triton.InferenceServerClient(
        server.grpc_address, channel_args=DEDICATED_CONNECTION_OPTIONS
    ) as client:
        image = infer_grpc(client, [1], [8]).as_numpy("image")
    assert time.monotonic() - start_time < 15
    assert compute_min_psnr(image, generator.images([1], [8])) >= 40


def parse_error_response(response):
    head, _, body = response.partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)["error"]["type"]


@pytest.mark.parametrize(
    ("address_attribute", "count", "initial_data"),
    [
        ("url", 10_000, b""),
        ("url", 2000, PARTIAL_REQUEST),
        ("url", 2000, COMPLETE_REQUEST),
        ("grpc_address", 10_000, b""),
        ("grpc_address", 2000, HTTP2_PREFACE[:10]),
        ("grpc_address", 2000, HTTP2_PREFACE),
    ],
    ids=["http", "http partial", "http complete", "grpc", "grpc partial", "grpc preface"],
)
def test_idle_connections_do_not_block_clients(
    server, generator, address_attribute, count, initial_data
):
    initial_rss = server.get_rss_bytes()
    with open_idle_connections(getattr(server, address_attribute), count, initial_data):
        check_both_ports(server, generator)
        assert server.get_rss_bytes() - initial_rss < 50 * MIB


@pytest.mark.parametrize(("max_open_files", "worker_count"), [(1024, 2), (16384, 1)])
def test_idle_connections_do_not_block_clients_with_workers_or_high_fd_limit(
    repository, generator, max_open_files, worker_count
):
    with run_server(
        repository, "--workers", worker_count, command=limit_open_files(max_open_files)
    ) as server:
        check_both_ports(server, generator)
        wait_until(lambda: all(httpx.get(server.url).is_success for _ in range(20)))
        initial_rss = server.get_rss_bytes()
        with (
            open_idle_connections(server.url, 10_000),
            open_idle_connections(server.grpc_address, 3000),
        ):
            check_both_ports(server, generator)
            assert server.get_rss_bytes() - initial_rss < 100 * MIB


def test_connection_with_pending_request_is_not_evicted(repository, engine_control):
    with (
        engine_control.throttle_engine(4),
        engine_control.run_server(repository, max_open_files=400) as server,
        triton.InferenceServerClient(server.grpc_address) as client,
        ThreadPoolExecutor(2) as executor,
    ):
        with engine_control.block_engine():
            grpc_future = executor.submit(infer_grpc, client, [2], [2])
            wait_until(engine_control.get_received_classes)
            http_future = executor.submit(
                httpx.get, f"{server.url}/generate?class_id=1", timeout=60
            )
            with (
                open_idle_connections(server.url, 600, COMPLETE_REQUEST),
                open_idle_connections(server.grpc_address, 600),
            ):
                time.sleep(2)
        assert (
            http_future.result().status_code == 200
            and len(grpc_future.result().as_numpy("image")) == 1
        )


@pytest.mark.parametrize(
    ("prefix", "chunk"),
    [
        (b"GET / HTTP/1.1\r\nHost: x\r\n", b"a: b\r\n"),
        (b"GET / HTTP/1.1\r\nHost: x\r\nCookie: ", b"a"),
        (b"GET /?", b"a"),
        (
            b"POST /generate HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n",
            b"a: b\r\n",
        ),
    ],
    ids=["lines", "one line", "url", "trailers"],
)
def test_unbounded_headers_return_431(server, prefix, chunk):
    initial_rss = server.get_rss_bytes()
    with open_connection(server.url) as client_socket:
        with suppress(ConnectionError):
            client_socket.sendall(prefix + chunk * (50 * MIB // len(chunk)))
        assert parse_error_response(read_until_eof(client_socket)) == (431, "headers_too_large")
    assert server.get_rss_bytes() - initial_rss < 10 * MIB


def test_malformed_http_returns_json_error(server):
    with open_connection(server.url) as client_socket:
        client_socket.sendall(b"a dress, please\r\n\r\n")
        assert parse_error_response(read_until_eof(client_socket)) == (400, "invalid_input")


def test_header_byte_and_line_limits_are_enforced(server):
    def get_status(headers):
        return httpx.get(f"{server.url}/health/live", headers=headers).status_code

    assert [get_status({"Cookie": "a" * (MAX_HEADER_BYTES + n)}) for n in (-500, 2000)] == [
        200,
        431,
    ]
    assert [get_status([("a", "b")] * (MAX_HEADER_LINES + n)) for n in (-10, 1)] == [200, 431]


def test_idle_and_partial_requests_time_out(server):
    partial_body_request = b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: 50\r\n\r\n{"
    with ExitStack() as stack:
        client_sockets = []
        for address, initial_data in [
            (server.url, PARTIAL_REQUEST),
            (server.url, partial_body_request),
            (server.url, b""),
            (server.grpc_address, b""),
            (server.grpc_address, HTTP2_PREFACE[:10]),
        ]:
            client_sockets.append(stack.enter_context(open_connection(address)))
            client_sockets[-1].sendall(initial_data)
        channel = stack.enter_context(
            grpc.insecure_channel(server.grpc_address, DEDICATED_CONNECTION_OPTIONS)
        )
        stack.callback((teardown_event := threading.Event()).set)
        empty_call = channel.stream_unary(INFER_METHOD).future(iter(teardown_event.wait, True))
        start_time = time.monotonic()
        for _ in range(4):  # sending bytes slowly does not extend the timeout
            time.sleep(2)
            client_sockets[0].sendall(b"n")
        responses = list(map(read_until_eof, client_sockets))
        assert empty_call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        assert time.monotonic() - start_time < CLIENT_TIMEOUT_SECONDS + 4
    assert [parse_error_response(response) for response in responses[:2]] == [
        (408, "request_timeout")
    ] * 2


def test_pipelining_is_supported_and_non_reading_client_is_disconnected(server):
    with open_connection(server.url) as client_socket:
        client_socket.sendall(COMPLETE_REQUEST * 9 + CLOSING_REQUEST)
        assert read_until_eof(client_socket).count(b"200 OK") == 10
    initial_rss = server.get_rss_bytes()
    with open_connection(server.url) as client_socket, pytest.raises(ConnectionError):
        client_socket.sendall(COMPLETE_REQUEST * 1_000_000)
    assert server.get_rss_bytes() - initial_rss < 10 * MIB

    with open_connection(server.url) as client_socket:
        client_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client_socket.sendall(b"GET /openapi.json HTTP/1.1\r\nHost: x\r\n\r\n" * 50)
        gateway, client_address = psutil.Process(server.process.pid), client_socket.getsockname()
        wait_until(lambda: client_address in [c.raddr for c in gateway.net_connections()])
        wait_until(lambda: client_address not in [c.raddr for c in gateway.net_connections()], 30)


def test_proxy_rejects_oversized_metadata(server):
    with (
        triton.InferenceServerClient(server.grpc_address) as client,
        pytest.raises(triton.InferenceServerException, match="RESOURCE_EXHAUSTED"),
    ):
        client.is_server_live(headers={"a": "b" * 20_000})
