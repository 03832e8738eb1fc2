"""Process failures under load: restarts, graceful shutdown, and replica failover."""

import asyncio
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import tritonclient.grpc as triton

from helpers import (
    check_served_image,
    get_backlog,
    get_running_processes,
    is_server_ready,
    wait_until,
)
from meanflow_serve.repository import find_models
from meanflow_serve.server.gateway.routing import GatewayPool
from meanflow_serve.system import processes
from support.harness import infer_grpc, run_server
from support.load_hook import HOOK_FILE, LOAD_HOOK_COMMAND
from support.traffic import TrafficGenerator, generate_reference_images


@pytest.fixture
def traffic_factory(repository, generator):
    expected = {
        find_models(repository)[0].manifest.info.fingerprint: generate_reference_images(
            generator, 100
        )
    }
    return lambda server: TrafficGenerator(server.url, 7, expected)


def list_private_mappings(process_tree):
    paths = {m.path for process in process_tree for m in process.memory_maps()}
    return [Path(path) for path in paths if "/meanflow-" in path]


def test_dead_or_stopped_process_returns_503_and_is_restarted(repository, traffic_factory):
    async def inject_failure(server, process_name, action):
        traffic = traffic_factory(server)
        async with traffic.run_closed_loop(4):
            await traffic.wait_for_images(20)
            getattr(server.find_triton_process(process_name), action)()
            await asyncio.to_thread(wait_until, lambda: not is_server_ready(server), 10)
            await asyncio.to_thread(wait_until, lambda: is_server_ready(server))
            await traffic.wait_for_images(20)
        traffic.assert_statuses(200, 503)
        assert traffic.get_latency_ms(100, 503) < 20_000  # below the gateway's deadline

    with run_server(repository) as server:
        for process_name, action, cause in [
            ("tritonserver", "kill", "Triton stopped with status -9"),
            (".engine", "kill", ".engine died"),
            (".engine", "suspend", ".engine is stopped"),
            ("tritonserver", "suspend", "Triton is not responding"),
        ]:
            old_processes = server.find_triton_process("tritonserver")
            old_processes = [old_processes, *old_processes.children()]
            asyncio.run(inject_failure(server, process_name, action))
            assert cause in server.log_path.read_text() and not get_running_processes(old_processes)


def test_hung_engine_is_restarted_and_sigkill_leaks_no_resources(
    repository, generator, engine_control
):
    with engine_control.run_server(repository, "--workers", 2) as server:
        with engine_control.block_engine():
            response = httpx.get(f"{server.url}/generate?class_id=1", timeout=60)
        assert response.status_code == 503 and "deadline" not in response.text
        wait_until(lambda: "serving again" in server.log_path.read_text())
        assert "has hung" in server.log_path.read_text()
        wait_until(lambda: all(is_server_ready(server) for _ in range(8)))
        check_served_image(server, generator, 1, 1)

        process_tree = server.get_process_tree()
        private_paths = list_private_mappings(process_tree)
        server.find_triton_process(".engine").suspend()
        server.process.kill()
        wait_until(lambda: not get_running_processes(process_tree))
    assert [path for path in private_paths if path.parent == Path("/dev/shm")]
    assert not [path for path in private_paths if path.exists()]


def test_sigterm_completes_in_flight_requests(repository, engine_control):
    with (
        engine_control.run_server(repository) as server,
        triton.InferenceServerClient(server.grpc_address) as client,
        ThreadPoolExecutor(8) as executor,
    ):
        with engine_control.block_engine():
            http_future = executor.submit(
                httpx.get, f"{server.url}/generate?class_id=1", timeout=60
            )
            wait_until(engine_control.get_received_classes)
            grpc_futures = [
                executor.submit(infer_grpc, client, [2] * 8, range(8)) for _ in range(6)
            ]
            wait_until(lambda: get_backlog(server) == 1 + 48)
            server.process.terminate()
            wait_until(
                lambda: socket.socket().connect_ex(("127.0.0.1", httpx.URL(server.url).port))
            )
        assert http_future.result().status_code == 200
        assert all(len(response.result().as_numpy("image")) == 8 for response in grpc_futures)
        assert server.process.wait(60) == 0


def test_crash_loop_exits_with_root_cause(repository, tmp_path):
    repository_copy = shutil.copytree(repository, tmp_path / "repository")
    failure_marker = tmp_path / "broken"
    with (find_models(repository_copy)[0].engine_directory / "1" / HOOK_FILE).open("a") as file:
        print(
            f"import os\nassert not os.path.exists({str(failure_marker)!r}), 'injected failure'",
            file=file,
        )
    with run_server(repository_copy, command=LOAD_HOOK_COMMAND) as server:
        process_tree = server.get_process_tree()
        failure_marker.touch()
        server.find_triton_process("tritonserver").kill()
        assert server.process.wait(120) == 1
        final_error = server.log_path.read_text().rpartition("Error: Giving up")[2]
        assert (
            f"after {processes.MAX_CONSECUTIVE_FAILURES} consecutive failures" in final_error
            and "injected failure" in final_error
        )
        assert not get_running_processes(process_tree)


def test_gateway_balances_replicas_and_fails_over(repository, pixel_server, traffic_factory):
    async def suspend_replica(gateway, second_server):
        traffic, initial_count = traffic_factory(gateway), pixel_server.get_engine_counts()[0]
        async with traffic.run_closed_loop(8):
            await traffic.wait_for_images(400)
            assert (
                min(
                    pixel_server.get_engine_counts()[0] - initial_count,
                    second_server.get_engine_counts()[0],
                )
                > 80
            )
            # A suspended process sends no response, like a host that loses its network.
            second_server.find_triton_process("tritonserver").suspend()
            await asyncio.sleep(1)
            await traffic.wait_for_images(400)
        traffic.assert_statuses(200)

    with (
        run_server(repository, "--no-gateway") as second_server,
        run_server(
            "--triton", f"{second_server.grpc_address},{pixel_server.grpc_address}"
        ) as gateway,
    ):
        second_server.get_process_tree()[0].suspend()  # stops the supervisor from restarting Triton
        try:
            asyncio.run(suspend_replica(gateway, second_server))
            assert is_server_ready(gateway)
        finally:
            second_server.process.kill()


def test_pool_tracks_all_dns_addresses_of_hostname(pixel_server, monkeypatch):
    hosts, port = ["127.0.0.2"], pixel_server.grpc_address.rpartition(":")[2]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(0, (host, 0)) for host in hosts])

    async def change_dns_records():
        async with GatewayPool([f"triton:{port}"], None).watch_replicas() as pool:
            hosts.append("127.0.0.1")
            await pool.resolve_addresses()
            await pool.refresh(10)
            assert len(pool.replicas) == 2
            assert [replica.address for replica in pool.get_ready_replicas()] == [
                pixel_server.grpc_address
            ]
            hosts.remove("127.0.0.2")
            await pool.resolve_addresses()
            assert list(pool.replicas) == [pixel_server.grpc_address]

    asyncio.run(change_dns_records())
