"""Compares the effects of precision and of seeds on the demo's Fréchet distance to Fashion-MNIST.

Uses two feature extractors: a small classifier on all `count` samples, and the slower DINOv2 on the
first `dinov2_count`.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import typer
from numpy.typing import NDArray

import meanflow_serve
from meanflow_serve.clients import Client
from meanflow_serve.evaluation.extractors import load_extractor
from meanflow_serve.evaluation.frechet import FeatureStatistics, compute_frechet_distance
from meanflow_serve.export.exporter import export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.system.devices import get_cpu_precisions, resolve_devices
from support.fashion_mnist import FASHION_MNIST_DIRECTORY, ClassifierEvaluator
from support.harness import run_server
from support.report import describe_host

SEED_SET_COUNT = 3
RELAXED_MIN_PSNR = 30  # admits precisions that the default parity check rejects


def main(
    count: int = 50_000, dinov2_count: int = 1000, data: Path = FASHION_MNIST_DIRECTORY
) -> None:
    evaluator, demo = ClassifierEvaluator(data), meanflow_serve.load()
    extract_features = load_extractor("dinov2-small", None, resolve_devices("auto").primary_device)

    def compute_dinov2_statistics(images: NDArray[np.uint8]) -> FeatureStatistics:
        rgb = images[:dinov2_count].reshape(-1, 1, 28, 28).repeat(3, axis=1)
        return FeatureStatistics.from_batches(
            map(extract_features, np.array_split(rgb, dinov2_count // 8))
        )

    real_statistics = compute_dinov2_statistics(evaluator.test_split[0].numpy())
    print(f"{describe_host()}\n")
    print("| Precision | First seed | Min validation PSNR, dB | Classifier | DINOv2-small |")
    runs = [
        ("fp32", SEED_SET_COUNT),
        ("auto", 1),
        *((p, 1) for p in sorted(get_cpu_precisions() - {"fp32"})),
    ]
    for precision, seed_set_count in runs:
        min_psnr = ExportOptions.min_psnr if precision == "auto" else RELAXED_MIN_PSNR
        with tempfile.TemporaryDirectory() as directory:
            model = export(
                demo, Path(directory), ExportOptions(precision=precision, min_psnr=min_psnr)
            )
            info = model.manifest.info
            if precision == "auto":
                print(f"The default precision is {info.precision}.")
                continue
            with run_server(directory) as server, Client(server.grpc_address) as client:
                for first_seed in range(0, seed_set_count * count, count):
                    images = client.images(
                        np.arange(count) % 10, range(first_seed, first_seed + count)
                    )
                    distances = (
                        evaluator.compute_frechet_distance(torch.from_numpy(images)),
                        compute_frechet_distance(
                            compute_dinov2_statistics(images), real_statistics
                        ),
                    )
                    cells = " | ".join(f"{distance:.3f}" for distance in distances)
                    print(f"| {precision} | {first_seed} | {info.psnr} | {cells} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
