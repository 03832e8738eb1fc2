"""Measures the throughput and peak memory of `meanflow sample`, against a standalone engine."""

import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import typer

import meanflow_serve
from meanflow_serve.checkpoints.native import ModelConfig
from meanflow_serve.engines import open_engine
from meanflow_serve.export.exporter import export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.model.networks.dit import Architecture
from meanflow_serve.model.noise import make_noise
from meanflow_serve.repository import ExportedModel
from support.harness import MEANFLOW_COMMAND, ServerProcess, make_random_checkpoint, run_server
from support.report import describe_host, get_peak_rss_bytes


def measure_sample_command(
    server: ServerProcess, count: int, output_path: Path
) -> tuple[float, str]:
    """Runs `meanflow sample`, and returns its end-to-end images per second and a summary line."""
    command = [
        *MEANFLOW_COMMAND,
        "sample",
        "--server",
        server.grpc_address,
        "--count",
        str(count),
        "--out",
        output_path,
    ]
    start, peak_bytes = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError):
                peak_bytes = max(peak_bytes, get_peak_rss_bytes([process.pid]))
            time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"meanflow sample exited with status {process.returncode}.")
    throughput = count / (time.perf_counter() - start)
    if output_path.is_file():
        output_path.unlink()
    return (
        throughput,
        f"{count} images to {output_path.name}: {throughput:.0f} images/s, "
        f"client peak RSS {peak_bytes / 1e6:.0f} MB.",
    )


def measure_engine_throughput(model: ExportedModel, count: int) -> float:
    """Returns the standalone engine's images per second, on pregenerated noise."""
    info = model.manifest.info
    engine = open_engine(
        info.engine, model.engine_directory / "1", model.manifest.to_engine_setup(info.device)
    )
    seeds = np.arange(info.max_batch)
    inputs = make_noise(seeds, info.noise_shape).numpy(), seeds[:, None] % info.num_classes
    engine(*inputs)
    batch_count, start = count // len(seeds), time.perf_counter()
    for _ in range(batch_count):
        engine(*inputs)
    return batch_count * len(seeds) / (time.perf_counter() - start)


def main(count: int = 50_000, large_count: int = 2000, rounds: int = 3) -> None:
    print(describe_host())
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        demo_model = export(meanflow_serve.load(), directory / "demo", ExportOptions())
        print(demo_model.manifest.info)
        with run_server(directory / "demo") as server:
            # Time the engine before and after each round, to cancel drift in the host's speed.
            throughput_after = measure_engine_throughput(demo_model, count // 4)
            for _ in range(rounds):
                throughput, summary = measure_sample_command(
                    server, count, directory / "samples.npz"
                )
                throughput_before = throughput_after
                throughput_after = measure_engine_throughput(demo_model, count // 4)
                engine_throughput = (throughput_before + throughput_after) / 2
                print(
                    f"{summary} Throughput is {throughput / engine_throughput:.0%} of the "
                    f"standalone engine's {engine_throughput:.0f} images/s."
                )
            print(measure_sample_command(server, count, directory / "images")[1])
            print(measure_sample_command(server, 10 * count, directory / "samples.npz")[1])

        # A one-block model, whose throughput exceeds that of any real model at 256x256.
        model_config = ModelConfig(Architecture(256, 1, 2, 16, 3, 256), ("photo",))
        make_random_checkpoint(model_config).save(directory / "large.pt")
        large_model = export(
            meanflow_serve.load(directory / "large.pt"), directory / "large", ExportOptions()
        )
        print(large_model.manifest.info)
        with run_server(directory / "large") as server:
            for image_count in (large_count, 10 * large_count):
                print(measure_sample_command(server, image_count, directory / "samples.npz")[1])


if __name__ == "__main__":
    typer.run(main)
