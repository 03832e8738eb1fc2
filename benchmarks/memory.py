"""Measures the peak memory of `meanflow serve` while it exports and serves a large checkpoint.

    python benchmarks/memory.py [CKPT]

The default checkpoint is a latent XL/2 with random weights (2.7 GB) and the pretrained VAE.
"""

import os
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

import meanflow_serve
from meanflow_serve.protocol.fidelity import compute_min_psnr
from support.harness import decode_image, run_server, write_latent_checkpoint
from support.report import describe_host


def main(checkpoint: Annotated[Path | None, typer.Argument()] = None) -> None:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["MEANFLOW_CACHE"] = directory
        checkpoint = (
            checkpoint.resolve() if checkpoint else write_latent_checkpoint("XL/2", Path(directory))
        )
        start = time.perf_counter()
        with run_server(checkpoint, wait_for="") as server:
            peak_bytes = server.measure_startup_peak_rss()
            startup_seconds = time.perf_counter() - start
            [(_, content, seconds)] = server.post_concurrently(
                [{"class_id": 0, "seed": 1}], client_count=1
            )
            serving_bytes = server.get_rss_bytes()
            print(server.log_path.read_text())
        psnr = compute_min_psnr(
            decode_image(content)[None], meanflow_serve.load(checkpoint).images([0], [1])
        )
    print(
        f"{describe_host()}: ready in {startup_seconds:.0f} s; "
        f"peak RSS {max(peak_bytes, serving_bytes) / 1e9:.1f} GB, "
        f"{serving_bytes / 1e9:.1f} GB while serving; latency {seconds:.2f} s; PSNR {psnr:.1f} dB"
    )


if __name__ == "__main__":
    typer.run(main)
