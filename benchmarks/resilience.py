"""Tests the server under overload, process failures, misbehaving clients and model updates.

    python benchmarks/resilience.py [SCENARIO ...]

Runs real servers on loopback, and compares every image with float32 PyTorch. The clients share the
host with the servers.
"""

import asyncio
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

import meanflow_serve
from meanflow_serve.checkpoints.native import ModelConfig
from meanflow_serve.clients import AsyncClient
from meanflow_serve.export.exporter import export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.export.publish import roll_back_export
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.networks.dit import Architecture
from meanflow_serve.protocol.fidelity import DEFAULT_MIN_PSNR, compute_min_psnr
from meanflow_serve.repository import PREVIOUS_CONFIG_FILE, ExportedModel
from support.harness import MEANFLOW_COMMAND, ServerProcess, make_random_checkpoint, run_server
from support.load_hook import HOOK_FILE, LOAD_HOOK_COMMAND
from support.misbehaving_clients import (
    HTTP2_PREFACE,
    PARTIAL_REQUEST,
    limit_open_files,
    open_connection,
    open_idle_connections,
    read_until_eof,
)
from support.report import describe_host
from support.traffic import TrafficGenerator, generate_reference_images

CLIENT_COUNT = 32


class ResilienceBenchmark:
    """The scenarios, and the exported demo repository that they share."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.repository = directory, directory / "demo"
        self.expected_images = self.export_with_references(
            meanflow_serve.load(), self.repository, seed_count=5000
        )

    def export_with_references(
        self, generator: Generator, repository: Path, seed_count: int
    ) -> dict:
        """Exports `generator`, and returns its reference images keyed by fingerprint."""
        fingerprint = export(generator, repository, ExportOptions()).manifest.info.fingerprint
        return {fingerprint: generate_reference_images(generator, seed_count)}

    def make_random_generator(self, architecture: Architecture) -> Generator:
        path = self.directory / "random.pt"
        make_random_checkpoint(ModelConfig(architecture, tuple("0123456789"))).save(path)
        return meanflow_serve.load(path)

    def make_traffic(self, server: ServerProcess) -> TrafficGenerator:
        return TrafficGenerator(server.url, 10, self.expected_images)

    async def run_overload(self) -> None:
        """Sends 10x the server's capacity, with a model slow enough for this host to do so."""
        generator = self.make_random_generator(Architecture.from_name("S/4", 3, 64))
        expected_images = self.export_with_references(
            generator, self.directory / "slow", seed_count=50
        )
        with run_server(self.directory / "slow") as server:
            before, saturating, overload, after = (
                TrafficGenerator(server.url, 10, expected_images) for _ in range(4)
            )
            await before.run_open_loop(5, 3)
            async with saturating.run_closed_loop(8):
                await asyncio.sleep(5)
                capacity = saturating.outcomes[200] / 5
            start = time.perf_counter()
            await overload.run_open_loop(10 * capacity, 20)
            drain_seconds = time.perf_counter() - start - 20
            await after.run_open_loop(5, 3)
        overload.assert_statuses(200, 429)
        after.assert_statuses(200)
        print(
            f"Overload: {10 * capacity:.0f} requests/s for 20 s at a capacity of {capacity:.0f}: "
            f"{dict(overload.outcomes)}. p99 {overload.get_latency_ms(99):.0f} ms for an image, "
            f"{overload.get_latency_ms(99, 429):.0f} ms for a 429. "
            f"The queue drained in {drain_seconds:.1f} s. Median latency: "
            f"{before.get_latency_ms(50):.0f} ms before, {after.get_latency_ms(50):.0f} ms after."
        )

    async def run_soak_test(self) -> None:
        with run_server(self.repository) as server:
            traffic, rss_megabytes = self.make_traffic(server), []
            async with traffic.run_closed_loop(CLIENT_COUNT):
                for _ in range(10):
                    await traffic.wait_for_images(10_000)
                    rss_megabytes.append(round(server.get_rss_bytes() / 1e6))
        traffic.assert_statuses(200)
        print(f"Soak: {dict(traffic.outcomes)}. RSS in MB per 10,000 images: {rss_megabytes}")

    async def run_process_failures(self) -> None:
        with run_server(self.repository) as server:
            for process_pattern in ("tritonserver", ".engine"):
                for action in ("kill", "suspend"):
                    traffic = self.make_traffic(server)
                    async with traffic.run_closed_loop(CLIENT_COUNT):
                        await traffic.wait_for_images(2000)
                        getattr(server.find_triton_process(process_pattern), action)()
                        start = time.perf_counter()
                        await asyncio.sleep(1)
                        await traffic.wait_for_images(2000)
                    traffic.assert_statuses(200, 503)
                    print(
                        f"Process failure, {action} {process_pattern}: {dict(traffic.outcomes)}. "
                        f"Maximum 503 latency: {traffic.get_latency_ms(100, 503) / 1e3:.1f} s. "
                        f"Recovered after {traffic.last_failure_time - start:.1f} s."
                    )

    async def run_idle_connections(self) -> None:
        """Measures the latency of new HTTP and gRPC clients while 10,000 connections are idle."""
        [expected_images] = self.expected_images.values()
        for max_open_files in (1024, 16384):
            with run_server(self.repository, command=limit_open_files(max_open_files)) as server:
                existing_clients = self.make_traffic(server)
                new_clients = self.make_traffic(server)
                max_latency = 0.0
                await new_clients.run_open_loop(20, 1)
                initial_rss = peak_rss = server.get_rss_bytes()
                for address, initial_data in (
                    (server.url, b""),
                    (server.url, PARTIAL_REQUEST),
                    (server.grpc_address, b""),
                    (server.grpc_address, HTTP2_PREFACE),
                ):
                    with ExitStack() as stack:
                        async with existing_clients.run_closed_loop(4):
                            idle_connections = open_idle_connections(address, 10_000, initial_data)
                            await asyncio.to_thread(stack.enter_context, idle_connections)
                        start = time.perf_counter()
                        await new_clients.run_open_loop(1, 1)
                        async with AsyncClient(server.grpc_address, patience=15) as client:
                            image = await client.image(1, 1)
                        max_latency = max(max_latency, time.perf_counter() - start)
                        peak_rss = max(peak_rss, server.get_rss_bytes())
                    if compute_min_psnr(image[None], expected_images[1:2]) < DEFAULT_MIN_PSNR:
                        raise SystemExit("The gRPC response does not match the reference image.")
            existing_clients.assert_statuses(200)
            new_clients.assert_statuses(200)
            if max_latency > 15:
                raise SystemExit(f"New clients waited {max_latency:.0f} s; the limit is 15 s.")
            print(
                f"10,000 idle connections, open file limit {max_open_files}: "
                f"{dict(existing_clients.outcomes)}. Maximum combined latency of a new HTTP and "
                f"a new gRPC client: {max_latency:.2f} s. "
                f"RSS: {initial_rss / 1e6:.0f} MB initially, {peak_rss / 1e6:.0f} MB at peak."
            )

    async def run_incomplete_requests(self) -> None:
        """Sends oversized headers, and a partial request that is never completed."""
        oversized_headers = b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 20_000_000
        with run_server(self.repository) as server:
            for request, expected_status in (
                (oversized_headers, b"431"),
                (PARTIAL_REQUEST, b"408"),
            ):
                initial_rss, start = server.get_rss_bytes(), time.perf_counter()
                with open_connection(server.url) as connection:
                    with suppress(ConnectionError):
                        connection.sendall(request)
                    if (actual_status := read_until_eof(connection).split()[1]) != expected_status:
                        raise SystemExit(f"Expected status {expected_status}, got {actual_status}.")
                print(
                    f"Incomplete request, {len(request):,} bytes: status {expected_status.decode()}"
                    f", closed after {time.perf_counter() - start:.1f} s. RSS grew by "
                    f"{(server.get_rss_bytes() - initial_rss) / 1e6:.0f} MB."
                )

    async def run_stalled_load(self) -> None:
        """Deploys an update whose load stalls, then a valid one, with the default timeouts."""
        repository = self.directory / "stalled"
        expected_images = self.export_two_models(repository)
        previous_export = ExportedModel.from_directory(
            repository / "meanflow", PREVIOUS_CONFIG_FILE
        )
        script = previous_export.engine_directory / "1" / HOOK_FILE
        with run_server(repository, command=LOAD_HOOK_COMMAND) as server:
            traffic = TrafficGenerator(server.url, 10, expected_images)
            expected_fingerprint = previous_export.manifest.info.fingerprint
            async with traffic.run_closed_loop(CLIENT_COUNT), asyncio.timeout(300):
                script.write_text("import time\ntime.sleep(10**6)\n")
                roll_back_export(repository, "meanflow")
                start = time.perf_counter()
                while "has hung" not in server.log_path.read_text():
                    await asyncio.sleep(0.1)
                timeout_time = time.perf_counter()
                await asyncio.sleep(1)
                await traffic.wait_for_images(500)
                script.unlink()
                while traffic.last_fingerprint != expected_fingerprint:
                    await traffic.wait_for_images(1)
        traffic.assert_statuses(200, 503)
        print(
            f"A stalled load timed out after {timeout_time - start:.0f} s, and the previous model "
            f"was restored {traffic.last_failure_time - timeout_time:.1f} s later. "
            f"The next export loaded: {dict(traffic.outcomes)}"
        )

    async def run_tmpdir_removal(self) -> None:
        """Deletes the server's temporary directory under load."""
        (temporary_directory := self.directory / "tmp").mkdir()
        with run_server(
            self.repository, environment={"TMPDIR": str(temporary_directory)}
        ) as server:
            traffic = self.make_traffic(server)
            async with traffic.run_closed_loop(CLIENT_COUNT):
                await traffic.wait_for_images(1000)
                shutil.rmtree(temporary_directory)
                start = time.perf_counter()
                await asyncio.sleep(3)
                await traffic.wait_for_images(1000)
        traffic.assert_statuses(200, 503)
        print(
            f"TMPDIR removed: {dict(traffic.outcomes)}. "
            f"Recovered after {traffic.last_failure_time - start:.1f} s."
        )

    def export_two_models(self, repository: Path) -> dict:
        expected_images = self.export_with_references(
            meanflow_serve.load(), repository, seed_count=500
        )
        expected_images |= self.export_with_references(
            self.make_random_generator(Architecture.from_name("T/4", 1, 28)), repository, 500
        )
        return expected_images

    async def run_model_swaps(self) -> None:
        expected_images = self.export_two_models(repository := self.directory / "swapped")
        with run_server(repository) as server:
            traffic, swap_seconds = TrafficGenerator(server.url, 10, expected_images), []
            async with traffic.run_closed_loop(CLIENT_COUNT):
                for _ in range(10):
                    start = time.perf_counter()
                    expected_fingerprint = roll_back_export(
                        repository, "meanflow"
                    ).manifest.info.fingerprint
                    while traffic.last_fingerprint != expected_fingerprint:
                        await traffic.wait_for_images(1)
                    swap_seconds.append(time.perf_counter() - start)
                    await traffic.wait_for_images(500)
        traffic.assert_statuses(200)
        print(
            f"Ten swaps: {dict(traffic.outcomes)}, p99 {traffic.get_latency_ms(99):.0f} ms. "
            f"Maximum swap time: {max(swap_seconds):.1f} s."
        )

    async def run_replica_failover(self) -> None:
        with (
            run_server(self.repository, "--no-gateway") as first,
            run_server(self.repository, "--no-gateway") as second,
            run_server("--triton", first.grpc_address, "--triton", second.grpc_address) as gateway,
        ):
            traffic = self.make_traffic(gateway)
            async with traffic.run_closed_loop(CLIENT_COUNT):
                await traffic.wait_for_images(5000)
                image_counts = [int(server.get_engine_counts()[0]) for server in (first, second)]
                for process in first.get_process_tree():
                    process.kill()
                await traffic.wait_for_images(5000)
        traffic.assert_statuses(200)
        print(
            f"Two replicas generated {image_counts} images, then one was killed: "
            f"{dict(traffic.outcomes)}"
        )

    async def run_bulk_contention(self) -> None:
        with run_server(self.repository) as server:
            uncontended, contended = self.make_traffic(server), self.make_traffic(server)
            await uncontended.run_open_loop(20, 5)
            arguments = [
                "--server",
                server.grpc_address,
                "--count",
                "60000",
                "--out",
                self.directory / "bulk.npz",
            ]
            discard_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            with subprocess.Popen(
                [*MEANFLOW_COMMAND, "sample", *arguments], **discard_output
            ) as process:
                await asyncio.sleep(2)
                await contended.run_open_loop(20, 10)
        contended.assert_statuses(200)
        if process.returncode:
            raise SystemExit(f"meanflow sample exited with status {process.returncode}.")
        print(
            f"During bulk sampling: median {contended.get_latency_ms(50):.0f} ms, "
            f"p99 {contended.get_latency_ms(99):.0f} ms. "
            f"Uncontended median: {uncontended.get_latency_ms(50):.0f} ms."
        )

    async def run_schema_fuzzing(self) -> None:
        with run_server(self.repository) as server:
            url = f"{server.url}/openapi.json"
            command = [Path(sys.executable).with_name("schemathesis"), "run", url]
            options = ["--checks", "not_a_server_error", "--max-examples", "500", "--seed", "0"]
            report = subprocess.run(
                [*command, *options], cwd=self.directory, capture_output=True, text=True, check=True
            )
        print("schemathesis:", *(s.strip() for s in report.stdout.splitlines() if "generated" in s))


SCENARIOS = {
    "overload": ResilienceBenchmark.run_overload,
    "soak": ResilienceBenchmark.run_soak_test,
    "faults": ResilienceBenchmark.run_process_failures,
    "connections": ResilienceBenchmark.run_idle_connections,
    "requests": ResilienceBenchmark.run_incomplete_requests,
    "deadlines": ResilienceBenchmark.run_stalled_load,
    "cleaner": ResilienceBenchmark.run_tmpdir_removal,
    "swaps": ResilienceBenchmark.run_model_swaps,
    "replicas": ResilienceBenchmark.run_replica_failover,
    "bulk": ResilienceBenchmark.run_bulk_contention,
    "schema": ResilienceBenchmark.run_schema_fuzzing,
}


def main(
    scenarios: Annotated[list[str] | None, typer.Argument(help=", ".join(SCENARIOS))] = None,
) -> None:
    print(describe_host())
    with tempfile.TemporaryDirectory() as directory:
        benchmark = ResilienceBenchmark(Path(directory))
        for name in scenarios or SCENARIOS:
            asyncio.run(SCENARIOS[name](benchmark))


if __name__ == "__main__":
    typer.run(main)
