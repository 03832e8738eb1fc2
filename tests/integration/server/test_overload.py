"""Queue limits, deadlines and priorities, on a server whose engine the tests can block."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing

import pytest
import tritonclient.grpc as triton
from prometheus_client.parser import text_string_to_metric_families

from helpers import EngineControl, check_served_image, get_backlog, wait_until
from meanflow_serve.clients import Client
from meanflow_serve.clients.connection import Connection
from meanflow_serve.errors import OverloadedError
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.system.tasks import cancel_tasks
from support.harness import decode_image

MAX_QUEUE = 64


@pytest.fixture(scope="module")
def engine_control(tmp_path_factory):
    return EngineControl(tmp_path_factory.mktemp("control"))


@pytest.fixture(scope="module")
def server(repository, engine_control):
    """A server throttled while it measures throughput, which limits bulk work to two images."""
    options = ["--max-queue", MAX_QUEUE, "--timeout", 3, "--log-format", "json"]
    with ExitStack() as stack:
        with engine_control.throttle_engine(16):
            server = stack.enter_context(engine_control.run_server(repository, *options))
        yield server


def sum_metric(http_client, name, **labels):
    families = text_string_to_metric_families(http_client.get("/metrics").text)
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == name and all(sample.labels[k].endswith(v) for k, v in labels.items())
    )


def read_log_records(server):
    lines = server.log_path.read_text().splitlines()
    return [json.loads(line) for line in lines if not line.startswith("Ready:")]


def test_full_queue_returns_429_immediately(server, http_client, engine_control, generator):
    with ThreadPoolExecutor(MAX_QUEUE + 5) as executor:
        with engine_control.block_engine():
            bodies = [{"class_id": 1, "seed": seed} for seed in range(MAX_QUEUE + 5)]
            futures = [executor.submit(http_client.post, "/generate", json=body) for body in bodies]
            wait_until(lambda: sum(future.done() for future in futures) == 5)
            rejected_responses = [future.result() for future in futures if future.done()]
        served_responses = {
            seed: future.result()
            for seed, future in enumerate(futures)
            if future.result() not in rejected_responses
        }
    for response in rejected_responses:
        assert (response.status_code, response.json()["error"]["type"]) == (429, "overloaded")
        assert int(response.headers["retry-after"]) >= 1
    for seed, response in served_responses.items():
        assert (
            compute_min_psnr(decode_image(response.content)[None], generator.images([1], [seed]))
            >= 40
        )
    assert sum_metric(http_client, "meanflow_refusals_total", type="overloaded") == 5
    check_served_image(server, generator, 2, 2)


def test_grpc_queue_is_bounded_and_bulk_requests_retry(server, engine_control, generator):
    async def overfill_queue():
        async with aclosing(Connection(server.grpc_address)) as connection:
            with engine_control.block_engine():
                calls = [
                    asyncio.create_task(connection.generate("meanflow", [0] * 8, range(8)))
                    for _ in range(MAX_QUEUE // 8 + 5)
                ]
                await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
                bulk_task = asyncio.create_task(
                    asyncio.to_thread(client.images, [3], [3], bulk=True)
                )
                await asyncio.sleep(1)
            return await bulk_task, await asyncio.gather(*calls, return_exceptions=True)

    with Client(server.grpc_address, patience=0) as client:
        images, outcomes = asyncio.run(overfill_queue())
    assert compute_min_psnr(images, generator.images([3], [3])) >= 40
    assert sum(isinstance(outcome, OverloadedError) for outcome in outcomes) in (4, 5)


def test_interactive_request_has_priority_over_bulk_requests(server, http_client, engine_control):
    def run_bulk_job():
        with Client(server.grpc_address) as client:
            return client.images([0] * 50, range(50), bulk=True)

    with ThreadPoolExecutor(5) as executor:
        with engine_control.block_engine():
            bulk_futures = [executor.submit(run_bulk_job) for _ in range(4)]
            wait_until(lambda: get_backlog(server) == 2)  # the limit for bulk requests
            interactive_future = executor.submit(http_client.get, "/generate?class_id=5")
            wait_until(lambda: get_backlog(server) == 3)
        assert interactive_future.result().status_code == 200
        assert [len(future.result()) for future in bulk_futures] == [50] * 4
    assert engine_control.get_received_classes().index(5) < 20


def test_queued_request_is_dropped_on_deadline_or_disconnect(server, http_client, engine_control):
    with ThreadPoolExecutor(16) as executor, engine_control.block_engine():
        in_flight_futures = [
            executor.submit(http_client.get, "/generate?class_id=0") for _ in range(16)
        ]
        # Two batches are in flight, so later requests wait in the gateway.
        wait_until(lambda: get_backlog(server) == 16)
        with socket.create_connection(("127.0.0.1", http_client.base_url.port)) as client_socket:
            client_socket.sendall(b"GET /generate?class_id=4 HTTP/1.1\r\nHost: x\r\n\r\n")
        wait_until(lambda: sum_metric(http_client, "meanflow_responses_total", status="499"))
        expired_response = http_client.get("/generate?class_id=5")
    for response in (expired_response, in_flight_futures[0].result()):
        assert response.status_code == 503 and "deadline of 3 s" in response.text
    assert http_client.get("/generate?class_id=6").status_code == 200
    assert set(engine_control.get_received_classes()) == {0, 6}


def test_grpc_shares_queue_with_http_and_drops_canceled_calls(server, http_client, engine_control):
    async def fill_queue_and_cancel():
        async with aclosing(Connection(server.grpc_address)) as connection:
            calls = []
            for class_id in (0, 0, *[4] * (MAX_QUEUE // 8 - 2)):
                call = connection.generate("meanflow", [class_id] * 8, range(8))
                calls.append(asyncio.create_task(call))
                await asyncio.to_thread(wait_until, lambda: get_backlog(server) == 8 * len(calls))
            assert http_client.get("/generate?class_id=5").status_code == 429
            await cancel_tasks(calls)

    with engine_control.block_engine():
        asyncio.run(fill_queue_and_cancel())
        wait_until(lambda: get_backlog(server) == 16)  # two batches have reached Triton
    assert http_client.get("/generate?class_id=6").status_code == 200
    assert set(engine_control.get_received_classes()) == {0, 6}


def test_dynamic_batchers_have_no_queue_policy(server):
    """With a queue policy or priority levels, Triton's batcher sleeps 0.5 s between batches."""
    with triton.InferenceServerClient(server.grpc_address) as client:
        for stage in client.get_model_config("meanflow").config.ensemble_scheduling.step:
            batcher = client.get_model_config(stage.model_name).config.dynamic_batching
            assert not batcher.priority_levels and not batcher.default_queue_policy.ByteSize()


def test_request_has_id_and_one_access_log_line(server, http_client):
    valid_id_response = http_client.get(
        "/generate?class_id=2&seed=9", headers={"X-Request-Id": "order-17"}
    )
    invalid_id_response = http_client.get("/no%0Awhere", headers={"X-Request-Id": "not <an> id"})
    assert (
        valid_id_response.headers["x-request-id"] == "order-17"
        and invalid_id_response.headers["x-request-id"].isalnum()
    )
    wait_until(
        lambda: (
            read_log_records(server)[-1].get("id") == invalid_id_response.headers["x-request-id"]
        )
    )
    [line] = [line for line in read_log_records(server) if line.get("id") == "order-17"]
    assert (line["status"], line["class_id"], line["seed"]) == (200, "2", "9")
    assert "\n" not in read_log_records(server)[-1]["message"]


def test_metrics_include_triton_statistics(server, http_client):
    http_client.get("/generate?class_id=1")
    image_count, batch_count = server.get_engine_counts()
    assert sum_metric(http_client, "nv_inference_count", model=".engine") == image_count
    assert sum_metric(http_client, "meanflow_batches_total") == batch_count
    for name in ("nv_inference_queue_duration_us", "meanflow_engine_busy_seconds_total"):
        assert sum_metric(http_client, name, model=".engine") > 0
    assert sum_metric(http_client, "meanflow_replica_up") == 1
