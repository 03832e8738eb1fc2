"""Hot-swapping and rolling back exports while the server runs."""

import asyncio
import json
import shutil

import httpx
import pytest

from helpers import check_served_image, get_error_message, is_server_ready, run_meanflow, wait_until
from meanflow_serve.export.exporter import export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.export.publish import roll_back_export
from meanflow_serve.repository import PREVIOUS_CONFIG_FILE, ExportedModel, find_models
from support.harness import run_server
from support.traffic import TrafficGenerator, generate_reference_images


@pytest.fixture
def repository_copy(two_export_repository, tmp_path):
    return shutil.copytree(two_export_repository, tmp_path / "repository")


def get_fingerprint(server):
    return httpx.get(f"{server.url}/info").json()["fingerprint"]


def test_hot_swap_under_load_fails_no_request(repository_copy, generator, other_generator):
    current_export = find_models(repository_copy)[0]
    previous_export = ExportedModel.from_directory(
        repository_copy / "meanflow", PREVIOUS_CONFIG_FILE
    )
    expected = {
        previous_export.manifest.info.fingerprint: generate_reference_images(generator, 100),
        current_export.manifest.info.fingerprint: generate_reference_images(other_generator, 100),
    }

    async def swap_models(server):
        traffic = TrafficGenerator(server.url, 7, expected)
        url = f"{server.url}/generate?class_id=0&seed=0"
        async with traffic.run_closed_loop(3):
            for _ in range(2):
                conditional_headers = {"If-None-Match": httpx.get(url).headers["etag"]}
                expected_fingerprint = roll_back_export(
                    repository_copy, "meanflow"
                ).manifest.info.fingerprint
                async with asyncio.timeout(60):
                    while traffic.last_fingerprint != expected_fingerprint:
                        await traffic.wait_for_images(1)
                assert httpx.get(url, headers=conditional_headers).status_code == 200
            # Waits for the old stages to unload while the clients keep sending requests.
            await asyncio.to_thread(wait_until, lambda: len(triton.children()) == 1)
        traffic.assert_statuses(200)

    with run_server(repository_copy) as server:
        triton = server.find_triton_process("tritonserver")
        asyncio.run(swap_models(server))
        check_served_image(server, other_generator, "cat", 6)

        new_export = export(
            generator, repository_copy, ExportOptions(engine="openvino", device="cpu", max_batch=4)
        )
        wait_until(lambda: get_fingerprint(server) == new_export.manifest.info.fingerprint)
        check_served_image(server, generator, "cat", 0)
    expected_directories = {
        new_export.ensemble_directory,
        *new_export.stage_directories,
        *current_export.stage_directories,
    }
    assert (
        set(filter(type(repository_copy).is_dir, repository_copy.iterdir())) == expected_directories
    )


def test_corrupt_update_keeps_old_model_serving(repository_copy, other_generator):
    weights = (
        ExportedModel.from_directory(
            repository_copy / "meanflow", PREVIOUS_CONFIG_FILE
        ).engine_directory
        / "1"
        / "model.onnx.data"
    )
    weights.write_bytes(bytes(weights.stat().st_size))
    with run_server(repository_copy) as server:
        initial_fingerprint = get_fingerprint(server)
        assert run_meanflow("rollback", repository_copy).returncode == 0
        wait_until(lambda: "fails the smoke check" in server.log_path.read_text())
        weights.unlink()
        wait_until(lambda: "Triton cannot load" in server.log_path.read_text())
        (repository_copy / "meanflow" / "config.pbtxt").write_text("truncated {")
        wait_until(lambda: "Not loading" in server.log_path.read_text())
        shutil.rmtree(repository_copy)
        assert is_server_ready(server) and get_fingerprint(server) == initial_fingerprint
        check_served_image(server, other_generator, 1, 1)
        assert "Restarting" not in server.log_path.read_text()


def test_rollback_requires_previous_export(repository, tmp_path):
    assert "no earlier export" in get_error_message(run_meanflow("rollback", repository))
    assert "no export named" in get_error_message(run_meanflow("rollback", tmp_path))


def test_manifest_without_throughput_is_served(repository, generator, tmp_path):
    """Release 0.1.0 wrote manifests without `images_per_second` and `max_queue`."""
    model = find_models(shutil.copytree(repository, tmp_path / "repository"))[0]
    manifest = json.loads((model.engine_directory / "manifest.json").read_text())
    del manifest["info"]["images_per_second"], manifest["info"]["max_queue"]
    (model.engine_directory / "manifest.json").write_text(json.dumps(manifest))
    with run_server(model.ensemble_directory.parent) as server:
        check_served_image(server, generator, 1, 1)
