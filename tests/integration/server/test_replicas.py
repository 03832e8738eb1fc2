"""A request is served only by the model that it names, and fails if that model is down."""

import json
import shutil

import httpx
import pytest
import tritonclient.grpc as triton

from helpers import check_served_image, wait_until
from meanflow_serve.clients import Client
from meanflow_serve.errors import Unavailable
from meanflow_serve.export.exporter import export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.export.publish import roll_back_export
from meanflow_serve.protocol.fidelity import compute_min_psnr
from support.harness import decode_image, find_free_ports, run_server


@pytest.fixture(scope="module")
def other_server(other_generator, tmp_path_factory):
    options = ExportOptions("other", engine="onnx", device="cpu", max_batch=2)
    export(other_generator, repository_directory := tmp_path_factory.mktemp("other"), options)
    with run_server(repository_directory, "--no-gateway") as server:
        yield server


def get_status_codes(gateway, *names):
    """Returns the (/generate, /info) status codes for each name. None omits the model name."""
    status_codes = []
    for name in names:
        fields = {"model": name} if name else {}
        response = httpx.post(f"{gateway.url}/generate", json={"class_id": 1, **fields})
        status_codes.append(
            (response.status_code, httpx.get(f"{gateway.url}/info", params=fields).status_code)
        )
    return status_codes


def assert_unavailable(client):
    with pytest.raises(Unavailable, match="meanflow"):
        client.image(1, 8)


def test_request_for_unavailable_model_is_not_routed_to_another(
    repository, other_server, generator
):
    ports = find_free_ports(2)
    addresses = f"127.0.0.1:{ports[1]}", other_server.grpc_address
    down_statuses = [(503, 503), (503, 503), (200, 200)]
    with (
        run_server("--triton", ",".join(addresses)) as gateway,
        Client(*addresses, patience=1) as default_client,
        Client(*addresses, model="meanflow", patience=1) as named_client,
    ):
        # Before its first start.
        assert get_status_codes(gateway, None, "meanflow", "other") == down_statuses
        assert_unavailable(default_client)
        assert_unavailable(named_client)

        with run_server(repository, "--no-gateway", ports=ports):
            wait_until(lambda: get_status_codes(gateway, None) == [(200, 200)])
            check_served_image(gateway, generator, 1, 1)
            wait_until(lambda: "meanflow" in default_client._client._pool.get_model_names())
        assert get_status_codes(gateway, None, "meanflow", "other", "typo") == [
            *down_statuses,
            (422, 422),
        ]
        wait_until(lambda: len(default_client._client._pool.get_ready_replicas()) == 1)
        assert_unavailable(default_client)


def test_copied_model_is_served_under_its_directory_name(
    two_export_repository, generator, other_generator, tmp_path
):
    repository_directory = shutil.copytree(two_export_repository, tmp_path / "repository")
    for name in ("meanflow-old", "meanflow.bak"):
        shutil.copytree(repository_directory / "meanflow", repository_directory / name)
    roll_back_export(repository_directory, "meanflow")
    with (
        run_server(repository_directory) as server,
        triton.InferenceServerClient(server.grpc_address) as client,
    ):
        check_served_image(server, generator, 1, 1)
        copy_image = httpx.get(
            f"{server.url}/generate?class_id=1&seed=8&model=meanflow-old"
        ).content
        # Each model lists the others, so that a client can detect an unpublished one.
        model_names = client.get_model_config("meanflow-old").config.parameters["meanflow_models"]
    assert compute_min_psnr(decode_image(copy_image)[None], other_generator.images([1], [8])) >= 40
    assert json.loads(model_names.string_value) == ["meanflow", "meanflow-old"]
