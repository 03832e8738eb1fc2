"""Measures gRPC and HTTP throughput for 256x256 photographs, with a zero-latency stub engine.

    python benchmarks/front.py [--seconds 10] [--workers 1 --workers 2]

The model has the noise shape and batch size of a latent ImageNet model on a GPU. The clients share
the host with the server, so each line also reports each component's CPU time per image, which
determines that component's throughput on a dedicated core. It also times a request to a network
that does no work, and compares one Triton stage with three.
"""

import asyncio
import math
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Annotated

import aiohttp
import numpy as np
import psutil
import torch
import typer
from diffusers import AutoencoderKL

import meanflow_serve
from meanflow_serve.checkpoints.native import ModelConfig
from meanflow_serve.clients import AsyncClient
from meanflow_serve.clients.connection import Connection
from meanflow_serve.export import parity
from meanflow_serve.export.exporter import export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.model.networks.dit import Architecture
from meanflow_serve.protocol.spec import Latents
from support import stub_engine
from support.harness import (
    ServerProcess,
    decode_image,
    make_random_checkpoint,
    measure_seconds,
    run_server,
)
from support.report import describe_host

STUB_ENGINE_COMMAND = (sys.executable, stub_engine.__file__)
API_KEY = "benchmark"
MAX_BATCH, CLIENT_COUNT, TARGET_HTTP_THROUGHPUT = 32, 64, 400
GPU_SECONDS_PER_IMAGE = 0.002  # the stub's delay when the stage counts are compared
PHOTOGRAPHS = stub_engine.load_photographs()

# Takes a class ID, requests images, and returns the image count.
FetchImages = Callable[[int], Awaitable[int]]


def write_repository(directory: Path) -> None:
    """Exports a minimal model that generates 256x256 images from 32x32 latents."""
    AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[4] * 4,
        norm_num_groups=2,
    ).save_pretrained(directory / "vae")
    class_names = tuple(map(str, range(len(PHOTOGRAPHS))))
    model_config = ModelConfig(
        Architecture(32, 1, 2, 4, 4, 32), class_names, latents=Latents(str(directory / "vae"))
    )
    make_random_checkpoint(model_config).save(directory / "ckpt.pt")
    parity.SAMPLE_FLOPS_BUDGET = 0
    options = ExportOptions(engine="onnx", device="cpu", max_batch=MAX_BATCH)
    export(meanflow_serve.load(directory / "ckpt.pt"), directory / "repository", options)


class NoWorkNetwork(torch.nn.Module):
    def forward(self, z, r, t, class_id):
        return z / 2


def export_no_work_network(repository: Path, image_size: int, **options: object) -> Path:
    generator = meanflow_serve.wrap(
        NoWorkNetwork(), noise_shape=(3, image_size, image_size), num_classes=len(PHOTOGRAPHS)
    )
    export(generator, repository, ExportOptions(device="cpu", **options))
    return repository


def report_no_work_latency(repository: Path, round_count: int = 10) -> None:
    """Prints the latency of single requests, interleaved with the HTTP server's own."""

    def send_request(*arguments: str) -> None:
        connection.request(*arguments)
        with connection.getresponse() as response:
            assert response.read() and response.status == 200

    requests = {"POST /generate": ['{"class_id": 0}'], "GET /health/live": []}
    latencies: dict[str, list[float]] = {name: [] for name in requests}
    with (
        run_server(repository) as server,
        closing(HTTPConnection(server.url.removeprefix("http://"))) as connection,
    ):
        for name, body in [*requests.items()] * round_count:
            send = partial(send_request, *name.split(), *body)
            latencies[name] += [measure_seconds(send) for _ in range(200)]
    for name, seconds in latencies.items():
        fastest, median = np.percentile(seconds, [5, 50]) * 1e3
        print(f"No work, {name}: median {median:.2f} ms, 5th percentile {fastest:.2f} ms.")


@asynccontextmanager
async def open_grpc_fetcher(server: ServerProcess, batch_size: int) -> AsyncIterator[FetchImages]:
    async def fetch_images(class_id: int) -> int:
        images = (
            await connection.generate("meanflow", [class_id] * batch_size, range(batch_size))
        ).images
        assert np.array_equal(images[-1], PHOTOGRAPHS[class_id])
        return len(images)

    async with aclosing(Connection(server.grpc_address, API_KEY)) as connection:
        yield fetch_images


@asynccontextmanager
async def open_bulk_stream_fetcher(server: ServerProcess) -> AsyncIterator[FetchImages]:
    """Yields a fetcher that reads a bulk stream, as `meanflow sample` does."""

    async def fetch_images(_: int) -> int:
        batch = await anext(batches)
        assert np.array_equal(batch.images[-1], PHOTOGRAPHS[batch.class_id[-1]])
        return len(batch.images)

    class_seed_pairs = ((seed % len(PHOTOGRAPHS), seed) for seed in range(2**32))
    async with (
        AsyncClient(server.grpc_address, api_key=API_KEY) as client,
        aclosing(client.stream(class_seed_pairs, bulk=True)) as batches,
    ):
        yield fetch_images


@asynccontextmanager
async def open_http_fetcher(server: ServerProcess, image_format: str) -> AsyncIterator[FetchImages]:
    """Yields a fetcher that posts to /generate.

    Decodes only the first response per class, because decoding costs as much CPU time as encoding.
    """
    first_responses: dict[int, bytes] = {}

    async def fetch_images(class_id: int) -> int:
        async with session.post(
            "/generate", json={"class_id": class_id, "format": image_format}
        ) as response:
            content = await response.read()
        if class_id not in first_responses:
            assert np.abs(decode_image(content).astype(int) - PHOTOGRAPHS[class_id]).mean() < 3
        assert content == first_responses.setdefault(class_id, content)
        return 1

    headers = {"Authorization": f"Bearer {API_KEY}"}
    async with aiohttp.ClientSession(server.url, headers=headers, raise_for_status=True) as session:
        yield fetch_images


def get_cpu_seconds(server: ServerProcess) -> dict[str, float]:
    triton = server.find_triton_process("tritonserver")
    components = {
        "gRPC proxy": server.find_child_processes("The gRPC proxy"),
        "gateway": [server.get_process_tree()[0], *server.find_child_processes("A gateway worker")],
        "Triton": [triton, *triton.children()],
        "clients": [psutil.Process()],
    }
    return {
        name: sum(sum(p.cpu_times()[:2]) for p in processes)
        for name, processes in components.items()
    }


async def measure_throughput(
    server: ServerProcess,
    fetcher: AbstractAsyncContextManager[FetchImages],
    client_count: int,
    seconds: float,
) -> tuple[float, dict[str, float]]:
    """Returns the images per second, and each component's CPU time per image in milliseconds."""

    async def run_client(client_index: int, deadline: float) -> int:
        image_count = 0
        while time.perf_counter() < deadline:
            image_count += await fetch_images(client_index % len(PHOTOGRAPHS))
        return image_count

    async with fetcher as fetch_images:
        for duration in (2, seconds):  # the first round warms up
            cpu_before, start = get_cpu_seconds(server), time.perf_counter()
            image_count = sum(
                await asyncio.gather(
                    *(run_client(i, start + duration) for i in range(client_count))
                )
            )
            throughput = image_count / (time.perf_counter() - start)
            cpu_after = get_cpu_seconds(server)
    return throughput, {
        name: 1e3 * (cpu_after[name] - cpu_before[name]) / image_count for name in cpu_after
    }


def main(
    seconds: float = 10,
    workers: Annotated[
        list[int] | None,
        typer.Option(help="Gateway worker count; repeatable. Default: 1, 2 and 4."),
    ] = None,
) -> None:
    def report_throughput(
        label: str, fetcher: AbstractAsyncContextManager[FetchImages], client_count: int
    ) -> float:
        throughput, cpu_ms = asyncio.run(measure_throughput(server, fetcher, client_count, seconds))
        breakdown = ", ".join(f"{name} {ms:.2f}" for name, ms in cpu_ms.items())
        print(f"{label}: {throughput:.0f} images/s. CPU ms per image: {breakdown}.", flush=True)
        return cpu_ms["gateway"]

    print(describe_host())
    with tempfile.TemporaryDirectory() as directory:
        write_repository(Path(directory))
        report_no_work_latency(export_no_work_network(Path(directory, "no-work"), 8))
        arguments = Path(directory, "repository"), "--api-key", API_KEY
        with run_server(*arguments, "--no-gateway", command=STUB_ENGINE_COMMAND) as server:
            report_throughput(
                "gRPC, 1 image per request", open_grpc_fetcher(server, 1), CLIENT_COUNT
            )
            report_throughput(
                f"gRPC, {MAX_BATCH} images per request", open_grpc_fetcher(server, MAX_BATCH), 3
            )
            report_throughput("gRPC, bulk stream", open_bulk_stream_fetcher(server), 1)
        for worker_count in workers or (1, 2, 4):
            with run_server(
                *arguments, "--workers", worker_count, command=STUB_ENGINE_COMMAND
            ) as server:
                print(server.compare_route_latencies(1000, API_KEY))
                for image_format in ("png", "jpeg"):
                    gateway_cpu_ms = report_throughput(
                        f"HTTP, {image_format}, --workers {worker_count}",
                        open_http_fetcher(server, image_format),
                        CLIENT_COUNT,
                    )
                    core_count = math.ceil(TARGET_HTTP_THROUGHPUT * gateway_cpu_ms / 1e3)
                    print(
                        f"  {TARGET_HTTP_THROUGHPUT} images/s requires {core_count} cores, "
                        "with one gateway worker per core."
                    )
        pixel_repository = export_no_work_network(
            Path(directory, "pixels"), stub_engine.IMAGE_SIZE, engine="onnx", max_batch=MAX_BATCH
        )
        for noise, repository in (("latent", arguments[0]), ("pixel", pixel_repository)):
            for stages, variables in (("1 stage", {}), ("3 stages", {"SEPARATE_STAGES": "1"})):
                environment = {"SECONDS_PER_IMAGE": str(GPU_SECONDS_PER_IMAGE), **variables}
                with run_server(
                    repository, *arguments[1:], command=STUB_ENGINE_COMMAND, environment=environment
                ) as server:
                    label = f"gRPC with a sleeping engine, {noise} noise, {stages}"
                    report_throughput(label, open_grpc_fetcher(server, MAX_BATCH), 3)


if __name__ == "__main__":
    typer.run(main)
