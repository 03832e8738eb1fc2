"""Times `meanflow generate`, and `meanflow evaluate` against equivalent `sample` and `fid` runs.

    python benchmarks/research.py [MODEL] [--count N]

With --measures, times precision, recall and KID on two sets of 50,000 random features instead.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from meanflow_serve.evaluation.fid import STANDARD_SAMPLE_COUNT, compute_metrics
from meanflow_serve.evaluation.frechet import FeatureStatistics
from support.harness import MEANFLOW_COMMAND
from support.models import MODELS, get_model_path
from support.photo_checkpoint import make_crops
from support.report import describe_host


def benchmark_metrics() -> None:
    rng, statistics = np.random.default_rng(0), []
    for _ in range(2):
        features = rng.random((STANDARD_SAMPLE_COUNT, 2048), np.float32)
        moments = FeatureStatistics.from_batches(np.array_split(features, 50))
        statistics.append(
            FeatureStatistics(moments.mu, moments.sigma, {}, features, features[:1008])
        )
    start = time.perf_counter()
    compute_metrics([Path("a"), Path("b")], statistics, "auto")
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"All metrics: {time.perf_counter() - start:.0f} s and {peak_bytes / 1e9:.1f} GB.")


def main(
    model: Annotated[str | None, typer.Argument()] = None, count: int = 200, measures: bool = False
) -> None:
    print(describe_host())
    if measures:
        return benchmark_metrics()
    model_arguments = [] if model is None else [get_model_path(model) if model in MODELS else model]
    with tempfile.TemporaryDirectory() as directory:

        def time_command(*arguments: object, command: tuple[str, ...] = MEANFLOW_COMMAND) -> float:
            start = time.perf_counter()
            empty_cache = {"MEANFLOW_CACHE": f"{directory}/cache-{arguments[0]}"}
            command_line = list(map(str, [*command, *arguments]))
            subprocess.run(
                command_line,
                cwd=directory,
                env=os.environ | empty_cache,
                check=True,
                capture_output=True,
            )
            return time.perf_counter() - start

        images = (make_crops("held-out", 256, count).permute(0, 2, 3, 1) + 1) * 127.5
        np.savez(Path(directory, "real.npz"), images.round().byte().numpy())
        import_seconds = time_command("-c", "import torch", command=(sys.executable,))
        generate_seconds = time_command("generate", *model_arguments)
        print(f"generate: {generate_seconds:.1f} s; import torch: {import_seconds:.1f} s.")

        options = ["--count", count, "--steps"]
        reference_options = ["--reference", "real.npz", "--features", "dinov2", "--out", "out"]
        sweep_seconds = time_command(
            "evaluate", *model_arguments, *reference_options, *options, "1,2"
        )
        separate_seconds = time_command("sample", *model_arguments, "--out", "1.npz", *options, 1)
        separate_seconds += time_command(
            "fid", "1.npz", "real.npz", "--features", "dinov2", "--save", "saved.npz"
        )
        separate_seconds += time_command("sample", *model_arguments, "--out", "2.npz", *options, 2)
        separate_seconds += time_command("fid", "2.npz", "saved.npz")
        print(
            f"Two step counts, {count} samples each: {sweep_seconds:.0f} s with evaluate, "
            f"{separate_seconds:.0f} s with sample and fid."
        )


if __name__ == "__main__":
    typer.run(main)
