"""Helpers for benchmarks and tests: random-weight checkpoints and server subprocesses."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from io import BytesIO
from pathlib import Path

import aiohttp
import numpy as np
import psutil
import torch
import tritonclient.grpc as triton
from numpy.typing import NDArray
from PIL import Image

from meanflow_serve.checkpoints.native import Checkpoint, ModelConfig
from meanflow_serve.model.networks.dit import Architecture, DiT
from meanflow_serve.protocol.spec import Latents

MEANFLOW_COMMAND = (sys.executable, "-m", "meanflow_serve")
STARTUP_TIMEOUT_SECONDS = 900


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def make_random_checkpoint(model_config: ModelConfig, seed: int = 0) -> Checkpoint:
    """Returns a checkpoint in which every weight is random.

    A newly initialized DiT outputs zeros, so any engine would pass a parity check against it.
    """
    with torch.device("meta"):
        meta_state_dict = DiT(model_config.architecture, len(model_config.class_names)).state_dict()
    rng = torch.Generator().manual_seed(seed)
    weights = {}
    for name, parameter in meta_state_dict.items():
        scale = (
            1.0
            if "class" in name
            else 0.02
            if parameter.ndim == 1
            else 0.5 / parameter.shape[1] ** 0.5
        )
        weights[name] = torch.randn(parameter.shape, generator=rng) * scale
    return Checkpoint(model_config, weights)


def write_latent_checkpoint(model: str, directory: Path) -> Path:
    """Writes a native ImageNet-sized checkpoint with random weights and the pretrained VAE."""
    architecture, class_names = Architecture.from_name(model, 4, 32), tuple(map(str, range(1000)))
    make_random_checkpoint(ModelConfig(architecture, class_names, latents=Latents())).save(
        directory / "latent.pt"
    )
    return directory / "latent.pt"


def find_free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


def decode_image(content: bytes) -> NDArray[np.uint8]:
    return np.atleast_3d(Image.open(BytesIO(content)))


def infer_grpc(
    client: triton.InferenceServerClient,
    class_id: Sequence[int],
    seed: Sequence[int],
    model: str = "meanflow",
    headers: dict[str, str] | None = None,
) -> triton.InferResult:
    """Sends an inference request with only `tritonclient`, without this project's client."""
    return client.infer(model, make_grpc_inputs(class_id, seed), headers=headers)


def make_grpc_inputs(class_id: Sequence[int], seed: Sequence[int]) -> list[triton.InferInput]:
    return [
        triton.InferInput(name, [len(values), 1], "INT64").set_data_from_numpy(
            np.array(values, np.int64).reshape(-1, 1)
        )
        for name, values in (("class_id", class_id), ("seed", seed))
    ]


@dataclass(frozen=True)
class ServerProcess:
    process: subprocess.Popen[bytes]
    url: str
    grpc_address: str
    log_path: Path

    def get_process_tree(self) -> list[psutil.Process]:
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def find_triton_process(self, pattern: str) -> psutil.Process:
        """Returns the Triton process or worker whose command line contains `pattern`.

        Pass "tritonserver" for Triton itself, or a stage suffix such as ".engine" for a worker.
        """
        triton = next(p for p in self.get_process_tree() if p.name() == "tritonserver")
        return next(p for p in (triton, *triton.children()) if pattern in " ".join(p.cmdline()))

    def find_child_processes(self, title: str) -> list[psutil.Process]:
        """Returns the server's direct children that have `title` as a command-line argument."""
        matches = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                matches += [child] * (title in child.cmdline())
        return matches

    def get_rss_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self.get_process_tree())

    def measure_startup_peak_rss(self) -> int:
        """Waits until the server is ready, and returns the process tree's peak RSS in bytes."""
        peak_bytes = 0
        while "Ready:" not in self.log_path.read_text():
            if self.process.poll() is not None:
                raise RuntimeError(f"The server failed to start:\n{self.log_path.read_text()}")
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, self.get_rss_bytes())
            time.sleep(0.1)
        return peak_bytes

    def get_engine_counts(self) -> NDArray[np.int64]:
        """Returns Triton's cumulative inference and execution counts for the engine stages."""
        with triton.InferenceServerClient(self.grpc_address) as client:
            models = client.get_inference_statistics().model_stats
        engines = [model for model in models if model.name.endswith(".engine")]
        return np.sum([(model.inference_count, model.execution_count) for model in engines], axis=0)

    def compare_route_latencies(self, count: int, api_key: str = "") -> str:
        """Returns a summary of the unloaded median latencies of /generate and the OpenAI route."""

        def post_json(path: str, body: dict[str, object]) -> None:
            connection.request("POST", path, json.dumps(body), headers)
            with connection.getresponse() as response:
                assert response.read() and response.status == 200

        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        routes = ("/generate", {"class_id": 0}), ("/v1/images/generations", {"prompt": "0"})
        with closing(HTTPConnection(self.url.removeprefix("http://"))) as connection:
            latencies = [
                [measure_seconds(partial(post_json, *route)) for route in routes]
                for _ in range(count)
            ]
        generate_ms, openai_ms = np.median(latencies, axis=0) * 1e3
        return f"Median latency: /generate {generate_ms:.2f} ms, OpenAI route {openai_ms:.2f} ms."

    def post_concurrently(
        self, bodies: Sequence[object], client_count: int
    ) -> list[tuple[int, bytes, float]]:
        """Posts `bodies` to /generate, and returns (status, content, latency seconds) for each."""
        responses: dict[int, tuple[int, bytes, float]] = {}
        pending_requests = enumerate(bodies)

        async def run_client(session: aiohttp.ClientSession) -> None:
            for i, body in pending_requests:
                start = time.perf_counter()
                async with session.post("/generate", json=body) as response:
                    responses[i] = (
                        response.status,
                        await response.read(),
                        time.perf_counter() - start,
                    )

        async def run_clients() -> None:
            async with aiohttp.ClientSession(self.url) as session:
                await asyncio.gather(*(run_client(session) for _ in range(client_count)))

        asyncio.run(run_clients())
        return [responses[i] for i in range(len(bodies))]


def run_server(
    *arguments: object,
    ports: Sequence[int] = (),
    wait_for: str = "Ready:",
    environment: dict[str, str] | None = None,
    command: Sequence[object] = MEANFLOW_COMMAND,
) -> AbstractContextManager[ServerProcess]:
    """Runs `meanflow serve` on loopback ports, and yields when its log contains `wait_for`."""
    port, grpc_port = ports or find_free_ports(2)
    serve_command = [*command, "serve", *arguments, "--port", port, "--grpc-port", grpc_port]
    return run_server_command(serve_command, wait_for, port, grpc_port, environment)


@contextmanager
def run_server_command(
    command: Sequence[object],
    wait_for: str,
    port: int,
    grpc_port: int = 0,
    environment: dict[str, str] | None = None,
) -> Iterator[ServerProcess]:
    with tempfile.NamedTemporaryFile("ab") as log_file:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=log_file,
            stderr=log_file,
            cwd=tempfile.gettempdir(),
            env=os.environ | (environment or {}),
        )
        server = ServerProcess(
            process, f"http://127.0.0.1:{port}", f"127.0.0.1:{grpc_port}", Path(log_file.name)
        )
        try:
            deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
            while wait_for not in server.log_path.read_text():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(
                        f"The server failed to start:\n{server.log_path.read_text()}"
                    )
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()
            process.wait(60)
