"""Measures the serving overhead with a small model. The default checkpoint is the demo.

Reports the latency added to a single request, gRPC batch throughput against the standalone engine,
and concurrent HTTP throughput against a baseline FastAPI app. Clients and servers share the host.
"""

import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from io import BytesIO
from pathlib import Path
from typing import Annotated

import numpy as np
import tritonclient.grpc as triton
import typer
from PIL import Image

import meanflow_serve
from meanflow_serve.engines import open_engine
from meanflow_serve.export.exporter import export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.encoding import encode_image
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.repository import ExportedModel
from support.harness import (
    ServerProcess,
    decode_image,
    find_free_ports,
    infer_grpc,
    measure_seconds,
    run_server,
    run_server_command,
)
from support.report import describe_host

ROUND_COUNT = 5


def make_request_bodies(generator: Generator, seeds: range) -> list[dict[str, int]]:
    return [{"class_id": seed % generator.num_classes, "seed": seed} for seed in seeds]


def benchmark_png_encoding() -> None:
    photograph = Image.open(distribution("scikit-image").locate_file("skimage/data/astronaut.png"))
    image = photograph.convert("RGB").resize((256, 256))
    pixels = np.asarray(image)
    encoders = (lambda: encode_image(pixels, "png"), lambda: image.save(BytesIO(), "png"))
    server_ms, pillow_ms = (
        np.median([[measure_seconds(function) for function in encoders] for _ in range(50)], axis=0)
        * 1e3
    )
    print(f"PNG encoding at 256x256: {server_ms:.1f} ms; Pillow's defaults: {pillow_ms:.1f} ms.")


def compare_with_engine(
    server: ServerProcess, generator: Generator, model: ExportedModel, count: int
) -> None:
    info = model.manifest.info
    engine = open_engine(
        info.engine,
        model.engine_directory / "1",
        model.manifest.to_engine_setup(str(generator.device)),
    )

    def generate_directly(seed: int) -> None:
        noise = make_noise([seed], info.noise_shape).numpy()
        encode_image(engine(noise, np.zeros((1, 1), np.int64))[0][0], "png")

    print(server.compare_route_latencies(count))
    direct_seconds, served_seconds = [], []
    for seeds in (range(i * count // 20, (i + 1) * count // 20) for i in range(ROUND_COUNT)):
        direct_seconds += [
            measure_seconds(lambda seed=seed: generate_directly(seed)) for seed in seeds
        ]
        served_seconds += [
            response[2]
            for response in server.post_concurrently(
                make_request_bodies(generator, seeds), client_count=1
            )
        ]
    direct_ms = statistics.median(direct_seconds) * 1e3
    served_ms = statistics.median(served_seconds) * 1e3
    print(f"Single request: {served_ms:.2f} ms, with {served_ms - direct_ms:.2f} ms of overhead.")

    batches = np.arange(max(4, count // info.max_batch) * info.max_batch).reshape(
        -1, info.max_batch
    )
    inputs = [
        (make_noise(batch_seeds, info.noise_shape).numpy(), batch_seeds[:, None] % info.num_classes)
        for batch_seeds in batches
    ]
    with (
        triton.InferenceServerClient(server.grpc_address) as client,
        ThreadPoolExecutor(4) as threads,
    ):
        workloads = (
            lambda: [engine(*batch) for batch in inputs],
            lambda: list(
                threads.map(
                    lambda batch_seeds: infer_grpc(
                        client, batch_seeds % info.num_classes, batch_seeds
                    ),
                    batches,
                )
            ),
        )
        durations = [
            [measure_seconds(function) for function in workloads] for _ in range(ROUND_COUNT)
        ]
    engine_throughput, throughput = batches.size / np.median(durations, axis=0)
    print(
        f"gRPC in batches of {info.max_batch}: {throughput:.0f} images/s, "
        f"{throughput / engine_throughput:.0%} of the standalone engine's {engine_throughput:.0f}."
    )


def compare_with_baseline_app(
    server: ServerProcess, generator: Generator, client_count: int, count: int
) -> None:
    [port] = find_free_ports(1)
    uvicorn_arguments = [
        "support.baseline_app:app",
        "--app-dir",
        Path(__file__).parent,
        "--port",
        port,
        "--no-access-log",
    ]
    responses: dict[str, list[tuple[int, bytes, float]]] = {"server": [], "baseline": []}
    throughputs: dict[str, list[float]] = {"server": [], "baseline": []}
    initial_counts = server.get_engine_counts()
    with run_server_command(
        [sys.executable, "-m", "uvicorn", *uvicorn_arguments], "Uvicorn running", port
    ) as baseline:
        for seeds in (range(i * count, (i + 1) * count) for i in range(ROUND_COUNT)):
            for name, target, target_seeds in (
                ("server", server, seeds),
                ("baseline", baseline, seeds[::4]),
            ):
                start = time.perf_counter()
                responses[name] += target.post_concurrently(
                    make_request_bodies(generator, target_seeds), client_count
                )
                throughputs[name].append(len(target_seeds) / (time.perf_counter() - start))
    image_count, execution_count = server.get_engine_counts() - initial_counts
    for name, target_responses in responses.items():
        if {status for status, _, _ in target_responses} != {200}:
            raise SystemExit(f"Some requests to the {name} failed.")
        median, p99 = np.percentile([response[2] for response in target_responses], [50, 99]) * 1e3
        throughput = statistics.median(throughputs[name])
        print(
            f"{client_count} clients, {name}: {throughput:.0f} images/s, "
            f"median {median:.1f} ms, p99 {p99:.1f} ms."
        )
    all_seeds = np.arange(ROUND_COUNT * count)
    served_images = np.stack([decode_image(content) for _, content, _ in responses["server"]])
    psnr = compute_min_psnr(
        served_images, generator.images(all_seeds % generator.num_classes, all_seeds)
    )
    speedup = statistics.median(throughputs["server"]) / statistics.median(throughputs["baseline"])
    print(
        f"Speedup {speedup:.1f}x at a mean batch size of {image_count / execution_count:.1f}; "
        f"the minimum PSNR of {len(all_seeds)} images is {psnr:.1f} dB."
    )


def main(
    checkpoint: Annotated[Path | None, typer.Argument()] = None,
    callers: Annotated[int, typer.Option(help="Concurrent HTTP clients.")] = 32,
    count: Annotated[int, typer.Option(help="Images per round.")] = 2000,
    workers: int = 1,
) -> None:
    if checkpoint:
        os.environ["MODEL"] = str(checkpoint.resolve())
    generator = meanflow_serve.load(checkpoint, device="auto")
    with tempfile.TemporaryDirectory() as directory:
        model = export(generator, Path(directory), ExportOptions())
        print(f"{describe_host()}\n{model.manifest.info}")
        with run_server(directory, "--workers", workers) as server:
            compare_with_engine(server, generator, model, count)
            compare_with_baseline_app(server, generator, callers, count)
    benchmark_png_encoding()


if __name__ == "__main__":
    typer.run(main)
