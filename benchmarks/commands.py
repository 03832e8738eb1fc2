"""Times what a user waits for besides a request: commands, a live update and a recovery.

    python benchmarks/commands.py [MODEL] [--count 8]

MODEL is a benchmark model's name or a checkpoint, and defaults to the demo. Its export is made
first if it is not cached, and is not timed.
"""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Annotated

import httpx
import typer

from meanflow_serve.checkpoints.hub import DEMO_CHECKPOINT
from meanflow_serve.checkpoints.overrides import Overrides
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.server.triton.placement import place_checkpoint
from support.harness import MEANFLOW_COMMAND, ServerProcess, measure_seconds, run_server
from support.models import MODELS, get_model_path
from support.report import describe_host


def time_command(directory: Path, label: str, *arguments: object) -> None:
    command = [*MEANFLOW_COMMAND, *map(str, arguments)]
    start = time.perf_counter()
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"{label} failed:\n{result.stderr}")
    print(f"{label}: {time.perf_counter() - start:.1f} s", flush=True)


def wait_for_image(server: ServerProcess, model_name: str) -> None:
    body = {"model": model_name, "class_id": 0}
    while httpx.post(f"{server.url}/generate", json=body, timeout=600).status_code != 200:
        if server.process.poll() is not None:
            raise SystemExit(server.log_path.read_text())
        time.sleep(0.1)


def time_server_events(repository: Path) -> None:
    """Times each event until the first image after it."""
    start = time.perf_counter()
    with run_server(repository) as server:
        wait_for_image(server, "meanflow")
        print(f"Starting from a repository: {time.perf_counter() - start:.1f} s", flush=True)
        server.find_triton_process("tritonserver").kill()
        seconds = measure_seconds(lambda: wait_for_image(server, "meanflow"))
        print(f"Recovery after Triton is killed: {seconds:.1f} s", flush=True)
        shutil.copytree(repository / "meanflow", repository / "second")
        seconds = measure_seconds(lambda: wait_for_image(server, "second"))
        print(f"A live update: {seconds:.1f} s", flush=True)


def main(model: Annotated[str | None, typer.Argument()] = None, count: int = 8) -> None:
    path = get_model_path(model) if model in MODELS else Path(model or DEMO_CHECKPOINT).absolute()
    [placement] = place_checkpoint(str(path), ExportOptions(), Overrides(), {})
    print(f"{describe_host()}\n{placement.model.manifest.info}")
    with tempfile.TemporaryDirectory() as name:
        directory, repository = Path(name), Path(name, "repository")
        shutil.copytree(placement.model.ensemble_directory.parent, repository)
        time_command(directory, "generate, 1 image", "generate", path, "--classes=0", "--seeds=0")
        counted = f"--count={count}"
        time_command(
            directory, f"sample, {count} images", "sample", repository, counted, "--out=samples.npz"
        )
        time_command(
            directory,
            f"evaluate, {count} images",
            *(
                "evaluate",
                path,
                counted,
                "--reference=samples.npz",
                "--features=dinov2",
                "--out=sweep",
            ),
        )
        time_server_events(repository)


if __name__ == "__main__":
    typer.run(main)
