"""`meanflow serve`: startup, shutdown, worker processes, and error messages."""

import os
import shutil
import signal
import socket
import sys
from pathlib import Path

import httpx
import pytest

import meanflow_serve
from helpers import (
    CLASS_NAMES,
    ROOT,
    check_served_image,
    get_error_message,
    get_running_processes,
    get_serve_error,
    run_meanflow,
    wait_until,
)
from meanflow_serve.repository import find_models, read_config
from meanflow_serve.server.triton.installation import TritonInstallation
from meanflow_serve.server.triton.placement import Placement
from meanflow_serve.server.triton.staging import StagingRepository
from meanflow_serve.system.devices import Devices
from support.harness import find_free_ports, run_server


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_stop_signal_leaks_no_processes_or_files(repository, generator, tmp_path, stop_signal):
    repository_copy = shutil.copytree(repository, tmp_path / "moved here")
    with run_server(repository_copy) as server:
        check_served_image(server, generator, CLASS_NAMES[2], 2)
        process_tree = server.get_process_tree()
        mapped_paths = [m.path for process in process_tree for m in process.memory_maps()]
        assert "libtorch" not in " ".join(m.path for m in process_tree[0].memory_maps())
        listen_addresses = [
            c.laddr.ip for p in process_tree for c in p.net_connections() if c.status == "LISTEN"
        ]
        assert len(listen_addresses) == 2 and all(
            ip.endswith("127.0.0.1") for ip in listen_addresses
        )
        server.process.send_signal(stop_signal)
        assert server.process.wait(30) == 0
        assert not get_running_processes(process_tree)
        assert "Traceback" not in server.log_path.read_text()
    private_paths = [Path(path) for path in mapped_paths if "/meanflow-" in path]
    assert private_paths and not [path for path in private_paths if path.exists()]


@pytest.mark.parametrize("log_message", ["Building", "Starting Triton"])
def test_sigterm_during_startup_leaks_no_processes(pixel_checkpoint, log_message):
    with run_server(pixel_checkpoint, "--max-batch", 3, wait_for=log_message) as server:
        wait_until(lambda: len(server.get_process_tree()) > 3)
        process_tree = server.get_process_tree()
        server.process.terminate()
        server.process.wait(30)
        assert not get_running_processes(process_tree)
        assert "Traceback" not in server.log_path.read_text()


def test_gateway_workers_share_port_and_metrics_and_restart(repository, generator):
    def find_workers():
        return server.find_child_processes("A gateway worker")

    with run_server(repository, "--workers", 2) as server:
        for _ in range(12):
            check_served_image(server, generator, 1, 1)
        assert (
            'count{model="meanflow",stage="encode"} 12.0' in httpx.get(f"{server.url}/metrics").text
        )
        wait_until(lambda: len(find_workers()) == 2)
        (killed_worker := find_workers()[0]).kill()
        wait_until(lambda: len(find_workers()) == 2 and killed_worker not in find_workers())
        check_served_image(server, generator, 1, 1)
        process_tree = server.get_process_tree()
    assert server.process.returncode == 0 and not get_running_processes(process_tree)


def test_latent_checkpoint_export_is_cached(latent_checkpoint):
    generator = meanflow_serve.load(latent_checkpoint)
    for line in ("Exporting to", "Using the cached export"):
        with run_server(latent_checkpoint) as server:
            assert line in server.log_path.read_text()
            check_served_image(server, generator, 4, 4)


def test_standalone_gateway_detects_model_change(
    repository, generator, two_export_repository, other_generator
):
    ports = find_free_ports(2)
    with (
        run_server(repository, "--no-gateway", ports=ports) as first_server,
        run_server("--triton", first_server.grpc_address) as gateway,
    ):
        url = f"{gateway.url}/generate?class_id=3&seed=1"
        check_served_image(gateway, generator, "cat", 0)
        etag = httpx.get(url).headers["etag"]
        first_server.process.terminate()
        first_server.process.wait(30)
        assert httpx.get(f"{gateway.url}/health/ready").status_code == 503
        assert httpx.get(f"{gateway.url}/health/live").status_code == 200
        assert httpx.get(url).json()["error"]["type"] == "unavailable"

        with run_server(two_export_repository, "--no-gateway", ports=ports):
            wait_until(lambda: httpx.get(f"{gateway.url}/health/ready").status_code == 200)
            check_served_image(gateway, other_generator, "cat", 6)
            assert httpx.get(url, headers={"If-None-Match": etag}).status_code == 200


def test_serve_rejects_corrupt_or_missing_weights(repository, tmp_path):
    repository_copy = shutil.copytree(repository, tmp_path / "copy")
    weights = find_models(repository_copy)[0].engine_directory / "1" / "model.onnx.data"
    weights.write_bytes(bytes(weights.stat().st_size))
    assert "fails the smoke check" in get_serve_error(repository_copy)
    weights.unlink()
    assert "model.onnx" in get_serve_error(repository_copy)


def test_serve_rejects_newer_repository_format(repository, tmp_path):
    model = find_models(shutil.copytree(repository, tmp_path / "copy"))[0]
    model.manifest.model_copy(update={"format_version": 2}).write(model.engine_directory)
    assert "Upgrade" in get_serve_error(tmp_path / "copy")


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_port_in_use_error_names_port_and_flag(flag):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        message = get_serve_error(flag, port)
    assert f"Port {port} is already in use" in message and flag in message


def test_usage_errors_print_short_message_without_traceback(repository, tmp_path):
    assert "no exported model" in get_serve_error(tmp_path)
    (tmp_path / "notes.pt").write_text("notes")
    assert "notes.pt is not a checkpoint" in get_serve_error(tmp_path / "notes.pt")
    assert "already exported" in get_serve_error(repository, "--max-batch", 2)
    assert "Unknown engine 'tvm'" in get_serve_error(env=os.environ | {"MEANFLOW_ENGINE": "tvm"})
    assert "does not exist" in get_error_message(run_meanflow("export", tmp_path / "gone.pt"))
    assert "--data" in get_error_message(run_meanflow("train"))


@pytest.mark.parametrize(("noise_size", "instance_counts"), [(32, [1]), (256, [3, 1, 3])])
def test_staging_configures_instances_per_gpu_and_disables_tf32(
    repository, tmp_path, noise_size, instance_counts
):
    """On a GPU, only large noise has a stage of its own."""
    model = find_models(shutil.copytree(repository, tmp_path / "copy"))[0]
    manifest = model.manifest
    manifest.info.noise_shape = 3, noise_size, noise_size
    manifest.write(model.engine_directory)
    staged = StagingRepository(tmp_path, TritonInstallation.find()).add_model(
        Placement(model, Devices((0, 2, 3)))
    )
    stages = map(read_config, staged.private_copy.stage_directories)
    assert [stage.instance_group[0].count for stage in stages] == instance_counts
    engine = read_config(staged.private_copy.engine_directory)
    assert engine.instance_group[0].gpus == [0, 2, 3]
    for config in (engine, read_config(model.engine_directory)):
        [cuda] = config.optimization.execution_accelerators.gpu_execution_accelerator
        assert (cuda.name, dict(cuda.parameters)) == ("cuda", {"use_tf32": "0"})


def test_torch_engine_compiles_inside_triton(pixel_checkpoint, generator, tmp_path):
    """torch.compile fails if TMPDIR contains a space, unless the server links it."""
    (temp_directory := tmp_path / "josé's files").mkdir()
    environment = {"TMPDIR": str(temp_directory), "TORCHINDUCTOR_CACHE_DIR": ""}
    options = ["--engine=torch", "--device=cpu", "--max-batch=1"]
    with run_server(pixel_checkpoint, *options, environment=environment) as server:
        check_served_image(server, generator, 1, 1)

    # With PyTorch's own cache gone, as in a new container, its compiled graph comes from ours.
    environment |= {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "empty"), "TORCH_LOGS": "+aot"}
    with run_server(pixel_checkpoint, *options, "--verbose", environment=environment) as server:
        check_served_image(server, generator, 1, 1)
        assert "AOTAutograd cache hit" in server.log_path.read_text()


DEPLOY_DIRECTORY = ROOT / "deploy"


def test_healthcheck_exit_status_reflects_server_availability(pixel_server):
    def run_healthcheck(port):
        environment = os.environ | {"MEANFLOW_PORT": str(port)}
        return run_meanflow(
            DEPLOY_DIRECTORY / "healthcheck.py", command=[sys.executable], env=environment
        )

    assert run_healthcheck(pixel_server.url.rpartition(":")[2]).returncode == 0
    assert run_healthcheck(find_free_ports(1)[0]).returncode == 1
