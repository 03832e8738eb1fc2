"""The gateway's HTTP routes, on the demo model."""

import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import run_meanflow
from meanflow_serve.protocol.fidelity import compute_min_psnr
from support.harness import decode_image


@pytest.fixture(scope="module")
def http_client(demo_server):
    with httpx.Client(base_url=demo_server.url, timeout=30) as client:
        yield client


def compute_response_psnr(response, generator, class_id, seed):
    assert response.status_code == 200, response.text
    return compute_min_psnr(
        decode_image(response.content)[None], generator.images([class_id], [seed])
    )


def parse_error_message(response, status):
    assert response.status_code == status
    assert set(response.json()) == {"error"} and set(response.json()["error"]) == {
        "type",
        "message",
    }
    return response.json()["error"]["message"]


@pytest.mark.parametrize(("class_id", "seed"), [(3, 42), (0, 0), (9, 2**32 - 1)])
def test_post_and_get_match_reference_image(http_client, demo_generator, class_id, seed):
    fields = {"class_id": class_id, "seed": seed}
    post = http_client.post("/generate", json=fields)
    get = http_client.get("/generate", params=fields)
    assert (
        compute_response_psnr(post, demo_generator, class_id, seed) >= 40
        and get.content == post.content
    )
    assert (post.headers["content-type"], post.headers["x-seed"]) == ("image/png", str(seed))
    assert post.headers["x-model-fingerprint"] == http_client.get("/info").json()["fingerprint"]


def test_omitted_seed_is_random_and_returned_in_header(http_client, demo_generator):
    first, second = (http_client.get("/generate?class_id=1") for _ in range(2))
    assert first.headers["x-seed"] != second.headers["x-seed"]
    assert compute_response_psnr(first, demo_generator, 1, int(first.headers["x-seed"])) >= 40
    assert first.headers["cache-control"] == "no-store" and "etag" not in first.headers


def test_class_id_accepts_class_name(http_client, demo_generator):
    response = http_client.post("/generate", json={"class_id": "ankle BOOT", "seed": 1})
    assert (
        compute_response_psnr(response, demo_generator, 9, 1) >= 40
        and response.headers["x-class-id"] == "9"
    )
    assert (
        compute_response_psnr(
            http_client.get("/generate?class_id=T-shirt/top&seed=1"), demo_generator, 0, 1
        )
        >= 40
    )


@pytest.mark.parametrize(
    ("fields", "accept", "expected_format"),
    [
        ({"format": "jpeg"}, "*/*", "jpeg"),
        ({"format": "JPG"}, "*/*", "jpeg"),
        ({"format": "webp"}, "image/png", "webp"),
        ({}, "image/webp", "webp"),
        ({}, "image/avif,image/webp,*/*;q=0.8", "png"),
    ],
)
def test_format_field_and_accept_header_select_encoding(
    http_client, demo_generator, fields, accept, expected_format
):
    body = {"class_id": 2, "seed": 5, **fields}
    response = http_client.post("/generate", json=body, headers={"Accept": accept})
    assert response.headers["content-type"] == f"image/{expected_format}"
    assert {"jpeg": b"JFIF", "webp": b"WEBP", "png": b"PNG"}[expected_format] in response.content[
        :12
    ]
    assert compute_response_psnr(response, demo_generator, 2, 5) > 35


def test_get_returns_304_for_matching_weak_etag(http_client, demo_server):
    etag = http_client.get("/generate?class_id=3&seed=42").headers["etag"]
    conditional_headers = {"If-None-Match": f'"other", {etag}'}
    initial_counts = demo_server.get_engine_counts()
    response = http_client.get("/generate?class_id=dress&seed=42", headers=conditional_headers)
    assert etag.startswith('W/"') and (response.status_code, response.headers["etag"]) == (
        304,
        etag,
    )
    assert (demo_server.get_engine_counts() == initial_counts).all()
    for query in ("class_id=4&seed=42", "class_id=3&seed=4", "class_id=3&seed=42&format=jpeg"):
        assert http_client.get(f"/generate?{query}", headers=conditional_headers).status_code == 200


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('{"class_id": 10}', "0 to 9"),
        ('{"class_id": -1}', "0 to 9"),
        ('{"class_id": 1.5}', "0 to 9"),
        ('{"class_id": true}', "0 to 9"),
        ('{"class_id": [1]}', "0 to 9"),
        ('{"class_id": "sneakr"}', "0 to 9, or a class name from /info. Nearest: 'Sneaker' (7)"),
        ("{}", "0 to 9"),
        ('{"class_id": 1, "seed": -1}', "0 to 4294967295"),
        ('{"class_id": 1, "seed": 4294967296}', "0 to 4294967295"),
        ('{"class_id": 1, "seed": 1e400}', "0 to 4294967295"),
        ('{"class_id": 1, "seed": "42"}', "0 to 4294967295"),
        ('{"class_id": 1, "sede": 42}', "Unknown field 'sede'"),
        ('{"class_id": 1, "format": "gif"}', "'png', 'jpeg' or 'webp'"),
        ('{"class_id": 1, "model": "other"}', "one of meanflow"),
        ("[1]", "JSON object"),
        ("class_id=3", "JSON object"),
        (b"\xff\xfe", "JSON object"),
    ],
)
def test_invalid_body_returns_422_with_reason(http_client, body, message):
    assert message in parse_error_message(http_client.post("/generate", content=body), 422)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("class_id=-1", "0 to 9"),
        ("class_id=1&seed=x", "0 to 4294967295"),
        ("class_id=1&seed=" + "9" * 5000, "0 to 4294967295"),
        ("class_id=1&class_id=2", "more than once"),
        ("class=1", "Unknown field 'class'"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_query_returns_422_with_reason(http_client, query, message):
    assert message in parse_error_message(http_client.get(f"/generate?{query}"), 422)


def test_errors_share_one_json_schema(http_client):
    assert parse_error_message(http_client.get("/nowhere"), 404)
    assert parse_error_message(http_client.put("/generate"), 405)
    assert "limit" in parse_error_message(http_client.post("/generate", content=b" " * 20_000), 413)
    assert "JSON body" in parse_error_message(
        http_client.post("/generate?seed=1", json={"class_id": 1}), 422
    )


JSON_VALUES = st.none() | st.booleans() | st.integers() | st.text() | st.lists(st.integers())


@given(st.dictionaries(st.sampled_from(["class_id", "seed", "format", "model", ""]), JSON_VALUES))
def test_arbitrary_body_never_causes_server_error(http_client, body):
    assert http_client.post("/generate", json=body).status_code in (200, 422)


def test_schemathesis_finds_no_server_error(demo_server, tmp_path):
    arguments = ["run", f"{demo_server.url}/openapi.json", "--checks", "not_a_server_error"]
    command = [Path(sys.executable).with_name("schemathesis")]
    result = run_meanflow(
        *arguments, "--max-examples", 20, "--seed", 0, command=command, cwd=tmp_path
    )
    assert result.returncode == 0, result.stdout


def test_concurrent_requests_are_batched_and_match_reference(demo_server, demo_generator):
    seeds = range(1000, 1640)
    bodies = [{"class_id": -1 if seed % 8 == 0 else seed % 10, "seed": seed} for seed in seeds]
    initial_counts = demo_server.get_engine_counts()
    responses = dict(
        zip(seeds, demo_server.post_concurrently(bodies, client_count=32), strict=True)
    )
    image_count, batch_count = demo_server.get_engine_counts() - initial_counts

    valid_seeds = [seed for seed in seeds if seed % 8]
    assert [response[0] for response in responses.values()] == [
        200 if s % 8 else 422 for s in seeds
    ]
    served_images = np.stack([decode_image(responses[seed][1]) for seed in valid_seeds])
    assert (
        compute_min_psnr(
            served_images, demo_generator.images([seed % 10 for seed in valid_seeds], valid_seeds)
        )
        >= 40
    )
    assert image_count == len(valid_seeds) and image_count / batch_count > 2


def test_info_health_metrics_and_docs_routes_respond(http_client, demo_generator):
    info = http_client.get("/info").json()
    assert info["class_names"] == list(demo_generator.class_names) and info["num_classes"] == 10
    assert info["psnr"] >= 40 and info["max_batch"] >= 32
    assert {"engine", "precision", "device", "guidance"} <= set(info)
    for path in ("/health/live", "/health/ready", "/docs", "/"):
        assert http_client.get(path, follow_redirects=True).status_code == 200
    assert (
        'meanflow_generate_seconds_count{model="meanflow",stage="encode"}'
        in http_client.get("/metrics").text
    )
    body = http_client.get("/openapi.json").json()["paths"]["/generate"]["post"]["requestBody"]
    assert "class_id" in body["content"]["application/json"]["schema"]["properties"]
