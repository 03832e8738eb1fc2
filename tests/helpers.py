"""Constants and helper functions shared by the tests."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import psutil

from meanflow_serve.checkpoints.native import ModelConfig
from meanflow_serve.engines import open_engine
from meanflow_serve.model.networks.dit import Architecture
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.repository import VALIDATION_SAMPLES_FILE
from support.harness import MEANFLOW_COMMAND, decode_image, find_free_ports, run_server
from support.misbehaving_clients import limit_open_files

ROOT = Path(__file__).parents[1]
CLASS_NAMES = ("cat", "Sea Lion", 'a "quoted" \\ <name>', "crane", "Crane", "café", "7")
CLASS_COLORS = {"blue": (20, 40, 220), "red": (220, 30, 30)}
PIXEL_MODEL_CONFIG = ModelConfig(Architecture(32, 2, 2, patch=4, channels=3, side=16), CLASS_NAMES)


def run_meanflow(*arguments, command=MEANFLOW_COMMAND, **options):
    argv = list(map(str, [*command, *arguments]))
    return subprocess.run(argv, capture_output=True, text=True, timeout=600, **options)


def get_error_message(result):
    """Asserts that a command failed with at most two lines and no traceback, and returns them."""
    assert result.returncode not in (0, None)
    assert "Traceback" not in result.stderr
    message = result.stderr[result.stderr.index("Error: ") :].strip()
    assert len(message.splitlines()) <= 2
    return message


def load_exported_engine(model):
    """Returns a function that runs an export's engine on (class_id, seed)."""
    info = model.manifest.info
    setup = model.manifest.to_engine_setup(info.device)
    engine = open_engine(info.engine, model.engine_directory / "1", setup)
    return lambda class_id, seed: engine(
        make_noise(seed, info.noise_shape).numpy(), np.array(class_id)[:, None]
    )


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def get_serve_error(*arguments, **options):
    port, grpc_port = find_free_ports(2)
    return get_error_message(
        run_meanflow("serve", "--port", port, "--grpc-port", grpc_port, *arguments, **options)
    )


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def get_running_processes(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))


def check_served_image(server, generator, requested_class, class_id, **options):
    body = {"class_id": requested_class, "seed": 8}
    response = httpx.post(f"{server.url}/generate", json=body, timeout=60, **options)
    assert response.status_code == 200, response.text
    assert (
        compute_min_psnr(decode_image(response.content)[None], generator.images([class_id], [8]))
        >= 40
    )


def get_backlog(server):
    """Returns the images that are waiting or running, from the gateway's metrics."""
    metrics = httpx.get(f"{server.url}/metrics").text
    return float(re.search(r'^meanflow_queued_images{model="meanflow"} (.*)', metrics, re.M)[1])


def is_server_ready(server):
    return httpx.get(f"{server.url}/health/ready").status_code == 200


class EngineControl:
    """Controls fault_injection_engine.py through files in `directory`."""

    def __init__(self, directory):
        self.directory = directory

    def run_server(self, *arguments, engine_count=1, max_open_files=None, environment=None):
        command = [sys.executable, ROOT / "tests" / "fault_injection_engine.py"]
        command = limit_open_files(max_open_files, command) if max_open_files else command
        variables = {"ENGINE_CONTROL": str(self.directory), "ENGINES": str(engine_count)}
        return run_server(*arguments, command=command, environment=variables | (environment or {}))

    def corrupt_sensitive_input(self, model, bit_mask=16):
        """Flips bits in the image of one high-sensitivity input of an export, and in no other."""
        with np.load(model.engine_directory / VALIDATION_SAMPLES_FILE) as samples:
            np.savez(self.directory / "corrupt.npz", noise=samples["turns.noise"][0], mask=bit_mask)

    def clear_corruption(self):
        (self.directory / "corrupt.npz").unlink()

    @contextmanager
    def block_engine(self):
        (self.directory / "classes").write_text("")
        (self.directory / "hold").touch()
        try:
            yield
        finally:
            (self.directory / "hold").unlink()

    @contextmanager
    def throttle_engine(self, images_per_second):
        (self.directory / "slow").write_text(str(1 / images_per_second))
        try:
            yield
        finally:
            (self.directory / "slow").unlink()

    def get_received_classes(self):
        """Returns the class IDs that the engine has received since `block_engine` was entered."""
        return list(map(int, (self.directory / "classes").read_text().split()))
