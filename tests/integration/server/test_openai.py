"""The OpenAI-compatible routes through the official client, and per-model metrics."""

import base64
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest

from helpers import ROOT, EngineControl, wait_until
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.protocol.inputs import MAX_SEED
from support.harness import decode_image

API_KEY = "open-sesame"


@pytest.fixture(scope="module")
def engine_control(tmp_path_factory):
    return EngineControl(tmp_path_factory.mktemp("control"))


@pytest.fixture(scope="module")
def server(repository, engine_control):
    directory = shutil.copytree(repository, engine_control.directory / "repository")
    with engine_control.run_server(directory, "--api-key", API_KEY, "--max-queue", 2) as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=API_KEY, max_retries=0) as client:
        yield client


def fetch_metrics(server):
    return httpx.get(f"{server.url}/metrics").text


@pytest.mark.parametrize("n", [4, 10])
def test_n_images_are_batched_with_consecutive_seeds(client, server, generator, n):
    response = client.images.generate(prompt=" SEA lion", n=n, size="16x16", quality="hd", user="u")
    seeds = [image.seed for image in response.data]
    assert seeds == list(range(seeds[0], seeds[0] + n)) and response.size == "16x16"
    images = np.stack([decode_image(base64.b64decode(image.b64_json)) for image in response.data])
    assert compute_min_psnr(images, generator.images([1] * n, seeds)) >= 40
    assert re.search(r'meanflow_batches_total{.*size="4"}', fetch_metrics(server))


def test_url_response_is_data_url_in_requested_format(client):
    arguments = {"prompt": "0", "response_format": "url", "output_format": "jpeg"}
    extra_body = {"seed": MAX_SEED, "guidance_scale": 1, "num_inference_steps": 1}
    low_quality_url, high_quality_url = (
        client.images.generate(**arguments, output_compression=quality, extra_body=extra_body)
        .data[0]
        .url
        for quality in (5, 100)
    )
    url_prefix, content = low_quality_url.split(",")
    assert url_prefix == "data:image/jpeg;base64" and len(low_quality_url) < len(high_quality_url)
    assert decode_image(base64.b64decode(content)).shape == (16, 16, 3)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": "sea loin"}, "prompt 'sea loin' is unknown.*Sea Lion"),
        ({"prompt": "99"}, "prompt must be an integer from 0 to 6"),
        ({"prompt": ""}, "prompt is missing"),
        ({"size": "1024x1024"}, "size must be 16x16"),
        ({"output_format": "gif"}, "'png', 'jpeg' or 'webp'"),
        ({"guidance_scale": 7.5}, "guidance_scale must be 1 "),
        ({"num_inference_steps": 20}, "num_inference_steps must be 1 "),
        ({"model": "dall-e-3"}, "one of meanflow"),
        ({"n": 11}, "equal to 10"),
        ({"n": 2, "seed": MAX_SEED}, "seed must be at most"),
        ({"stream": True}, "stream"),
        ({"negative_prompt": "blur"}, "Unknown field"),
    ],
)
def test_invalid_request_error_states_valid_values(client, fields, message):
    with pytest.raises(openai.BadRequestError) as exc_info:
        client.images.generate(prompt="cat", extra_body=fields)
    assert exc_info.value.type == "invalid_request_error"
    assert re.search(message, exc_info.value.body["message"])


def test_openai_routes_require_api_key(client):
    assert [model.id for model in client.models.list()] == ["meanflow"]
    unauthorized_client = client.with_options(api_key="wrong")
    for call in (
        unauthorized_client.models.list,
        lambda: unauthorized_client.images.generate(prompt="cat"),
    ):
        with pytest.raises(openai.AuthenticationError, match="key is invalid"):
            call()


def test_openai_client_retries_after_429(client, server, engine_control):
    overloaded_series = 'meanflow_refusals_total{model="meanflow",type="overloaded"}'
    with ThreadPoolExecutor(2) as executor:
        with engine_control.block_engine():
            first = executor.submit(client.images.generate, prompt="cat", n=2)
            wait_until(engine_control.get_received_classes)
            second = executor.submit(client.with_options(max_retries=5).images.generate, prompt="0")
            wait_until(lambda: overloaded_series in fetch_metrics(server))
        assert [len(item.result().data) for item in (first, second)] == [2, 1]
    assert "path=/v1/images/generations status=429" in server.log_path.read_text()


def test_alert_rule_metrics_exist_and_report_failed_update(server, engine_control):
    headers = {"Authorization": f"Bearer {API_KEY}"}
    httpx.post(f"{server.url}/generate", json={"model": "invented"}, headers=headers)
    rules, text = (ROOT / "deploy" / "prometheus" / "rules.yaml").read_text(), fetch_metrics(server)
    assert all(f"\n{name}{{" in text for name in re.findall(r"meanflow_\w+", rules))
    assert "invented" not in text

    config_path = engine_control.directory / "repository" / "meanflow" / "config.pbtxt"
    valid_config = config_path.read_text()
    failed_series = 'meanflow_update_failed{model="meanflow"} '
    for content, value in (("damaged", "1"), (valid_config, "0")):
        config_path.write_text(content)
        wait_until(lambda value=value: failed_series + value in fetch_metrics(server))
