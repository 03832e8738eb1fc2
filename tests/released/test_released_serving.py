"""The data that release 0.2.0 stored still resumes and serves, through the same interfaces."""

import asyncio
import json
import re

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton

import meanflow_serve
from deterministic_checkpoints import (
    compute_fp32_fingerprint,
    make_deterministic_tensor,
    write_family_checkpoint,
)
from helpers import run_meanflow, wait_until
from meanflow_serve.clients import AsyncClient, Client
from released_files import (
    CLASS_IDS,
    CLASS_NAMES,
    CURRENT_FINGERPRINT,
    EXPECTED_ARRAYS,
    FILES_0_2,
    PREVIOUS_FINGERPRINT,
    SEEDS,
    assert_includes,
    assert_same_images,
    copy_released_files,
    omit_keys,
    read_expected_json,
)
from support.harness import decode_image, infer_grpc, run_server

# The options that the stored sample runs were started with, keyed by the suffix of --out.
SAMPLE_OPTIONS = {
    ".npz": ("--count", 64, "--first-seed", 5),
    "": ("--count", 16, "--order", "imf", "--classes", "2,red"),
}
METRICS = (
    'meanflow_generate_seconds_count{stage="triton"}',
    'meanflow_generate_seconds_count{stage="encode"}',
    "meanflow_batches_total{",
    "meanflow_engine_busy_seconds_total",
    "meanflow_responses_total{status=",
    "meanflow_refusals_total{type=",
    "meanflow_replica_up",
    "nv_inference_queue_duration_us",
    "nv_inference_compute_infer_duration_us",
    "nv_inference_count",
    "nv_inference_exec_count",
    "nv_inference_request_success",
    "nv_inference_request_failure",
)


@pytest.fixture
def release_directory(tmp_path):
    return copy_released_files(tmp_path)


@pytest.fixture(scope="module")
def served_repository(tmp_path_factory):
    return copy_released_files(tmp_path_factory.mktemp("served")) / "repository"


@pytest.fixture(scope="module")
def server(served_repository):
    with run_server(served_repository, "--device", "cpu") as server:
        yield server


@pytest.fixture(scope="module")
def vae(tmp_path_factory):
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[8, 16],
        norm_num_groups=4,
    )
    model.load_state_dict(
        {k: make_deterministic_tensor(k, v.shape) for k, v in model.state_dict().items()}
    )
    model.save_pretrained(directory := tmp_path_factory.mktemp("vae"))
    return str(directory)


def run_successfully(*arguments, **options):
    result = run_meanflow(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def read_log(path):
    lines = path.read_text().splitlines()
    return [omit_keys(json.loads(line), "images_per_second") for line in lines]


def read_every_fifth_weight(path):
    content = torch.load(path)
    state_dicts = {"ema": content["ema"], "raw": content["training"]["weights"]}
    return {
        name: torch.cat([weights[key].flatten() for key in sorted(weights)])[::5].numpy()
        for name, weights in state_dicts.items()
    }


def test_training_resumes_to_released_weights(release_directory):
    run_successfully(
        "train",
        "--data=data.npz",
        "--out=run",
        "--steps=104",
        "--device=cpu",
        cwd=release_directory,
    )
    before, after = (
        read_every_fifth_weight(root / "run" / "ckpt.pt") for root in (FILES_0_2, release_directory)
    )
    for name in ("ema", "raw"):
        expected = EXPECTED_ARRAYS[f"resumed_{name}"]
        # Muon uses bfloat16, whose rounding varies between CPUs, so the tolerance is relative to
        # the norm of the four steps' update.
        update_norm = np.linalg.norm(expected - before[name])
        assert np.linalg.norm(after[name] - expected) < 0.05 * update_norm, name
    logs = (
        read_log(release_directory / "run" / "log.jsonl"),
        read_log(FILES_0_2 / "expected" / "log.jsonl"),
    )
    for line, expected in zip(*logs, strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=0.01)


def test_repository_serves_over_http(http_client):
    for class_id, seed, expected in zip(CLASS_IDS, SEEDS, EXPECTED_ARRAYS["ema"], strict=True):
        fields = {"class_id": CLASS_NAMES[class_id], "seed": seed, "model": "meanflow"}
        for response in (
            http_client.post("/generate", json=fields),
            http_client.get("/generate", params=fields),
        ):
            assert_same_images(decode_image(response.content), expected)
            assert response.headers["X-Seed"] == str(seed)
            assert response.headers["X-Class-Id"] == str(class_id)
            assert response.headers["X-Model-Fingerprint"] == CURRENT_FINGERPRINT
            assert response.headers["X-Request-Id"]
        conditional_headers = {"If-None-Match": response.headers["ETag"]}
        assert (
            http_client.get("/generate", params=fields, headers=conditional_headers).status_code
            == 304
        )


@pytest.mark.parametrize("name", ["png", "jpeg", "webp"])
def test_image_format_names_are_unchanged(http_client, name):
    response = http_client.post("/generate", json={"class_id": 0, "format": name})
    assert response.headers["Content-Type"] == f"image/{name}"


def test_info_contains_released_fields(http_client):
    info, expected = (
        http_client.get("/info", params={"model": "meanflow"}).json(),
        read_expected_json("info.json"),
    )
    assert info.keys() >= expected.keys()
    assert_includes(info, omit_keys(expected, "max_queue", "images_per_second", "version"))
    assert_includes(http_client.get("/models").json(), {"models": ["meanflow"]})


@pytest.mark.parametrize("route", ["/", "/docs", "/openapi.json", "/health/live", "/health/ready"])
def test_auxiliary_routes_return_200(http_client, route):
    assert http_client.get(route).status_code == 200


def test_error_response_schema_is_unchanged(http_client):
    responses = {
        (422, "invalid_input"): http_client.post("/generate", json={"class_id": 3}),
        (404, "not_found"): http_client.get("/nothing"),
        (405, "method_not_allowed"): http_client.put("/generate"),
        (413, "too_large"): http_client.post("/generate", content=b" " * (16 * 1024 + 1)),
    }
    for expected, response in responses.items():
        assert (response.status_code, response.json()["error"]["type"]) == expected
        assert response.json()["error"]["message"]


def test_metric_names_are_unchanged(http_client):
    for class_id in (0, 3):  # One success and one rejection populate every metric.
        http_client.post("/generate", json={"class_id": class_id})
    # Strip the model label, as a Prometheus query without it matches every model.
    text = re.sub(r'(?<={)model="[^"]*",', "", http_client.get("/metrics").text)
    assert [name for name in METRICS if f"\n{name}" not in text] == []


def test_repository_serves_tritonclient(server):
    with triton.InferenceServerClient(server.grpc_address) as client:
        result = infer_grpc(client, CLASS_IDS[:2], SEEDS[:2])
        parameters = client.get_model_config("meanflow").config.parameters
    assert_same_images(result.as_numpy("image"), EXPECTED_ARRAYS["ema"][:2])
    assert result.as_numpy("fingerprint").tolist() == [[CURRENT_FINGERPRINT.encode()]] * 2
    assert (
        json.loads(parameters["meanflow_info"].string_value)["fingerprint"] == CURRENT_FINGERPRINT
    )


def test_repository_serves_sync_client(server):
    with Client(server.grpc_address, model="meanflow", api_key=None, patience=60) as client:
        assert_same_images(client.images(class_id=CLASS_IDS, seed=SEEDS), EXPECTED_ARRAYS["ema"])
        assert_same_images(client.image(class_id="red", seed=SEEDS[0]), EXPECTED_ARRAYS["ema"][0])
        pairs = zip(CLASS_IDS, SEEDS, strict=True)
        batches = list(client.stream(pairs, bulk=True, fingerprint=CURRENT_FINGERPRINT))
        info = client.info()
    assert_same_images(np.concatenate([batch.images for batch in batches]), EXPECTED_ARRAYS["ema"])
    assert [value for batch in batches for value in batch.class_id] == CLASS_IDS
    assert [value for batch in batches for value in batch.seed] == SEEDS
    assert {batch.fingerprint for batch in batches} == {CURRENT_FINGERPRINT}
    expected_fields = omit_keys(read_expected_json("info.json"), "models", "version")
    assert [name for name in expected_fields if not hasattr(info, name)] == []


def test_repository_serves_async_client(server):
    async def fetch_images():
        async with AsyncClient(server.grpc_address) as client:
            streamed = client.stream(zip(CLASS_IDS, SEEDS, strict=True))
            batches = [batch.images async for batch in streamed]
            return await client.images(CLASS_IDS, SEEDS), np.concatenate(batches)

    for result in asyncio.run(fetch_images()):
        assert_same_images(result, EXPECTED_ARRAYS["ema"])


def assert_finished(output_path):
    """Asserts that a sample run's output equals the release's uninterrupted output."""
    expected = FILES_0_2 / "samples" / f"finished{output_path.suffix}"
    if output_path.suffix:
        with np.load(output_path) as arrays, np.load(expected) as expected_content:
            assert_same_images(arrays["arr_0"], expected_content["arr_0"])
            assert arrays["arr_1"].tolist() == expected_content["arr_1"].tolist()
        record, expected_content = (
            read_json(path.with_suffix(".npz.json")) for path in (output_path, expected)
        )
    else:
        names = sorted(path.name for path in expected.glob("*.png"))
        assert sorted(path.name for path in output_path.glob("*.png")) == names
        for name in names:
            assert_same_images(
                *(decode_image((path / name).read_bytes()) for path in (output_path, expected))
            )
        record, expected_content = (
            read_json(path / "record.json") for path in (output_path, expected)
        )
    # A new export measures its own PSNR, which depends on the CPU.
    assert_includes(
        record, expected_content | {"model": omit_keys(expected_content["model"], "psnr")}
    )
    assert not (output_path / ".partial").exists()
    assert not output_path.with_name(f"{output_path.name}.partial").exists()


@pytest.mark.parametrize(("suffix", "missing_count"), [(".npz", 64 - 20), ("", 16 - 4)])
def test_unfinished_sample_run_resumes_on_server(server, release_directory, suffix, missing_count):
    output_path = release_directory / "samples" / f"unfinished{suffix}"
    before = server.get_engine_counts()[0]
    run_successfully(
        "sample", "--server", server.grpc_address, "--out", output_path, *SAMPLE_OPTIONS[suffix]
    )
    assert_finished(output_path)
    assert server.get_engine_counts()[0] - before == missing_count


@pytest.mark.parametrize(
    ("suffix", "model"),
    [(".npz", ["run/ckpt.pt", "--engine=openvino", "--precision=fp32"]), ("", ["repository"])],
    ids=["checkpoint", "repository"],
)
def test_unfinished_sample_run_resumes_from_local_model(release_directory, suffix, model):
    """The checkpoint is exported again, and must reproduce the released fingerprint."""
    output_path = release_directory / "samples" / f"unfinished{suffix}"
    run_successfully(
        "sample",
        *model,
        "--device=cpu",
        "--out",
        output_path,
        *SAMPLE_OPTIONS[suffix],
        cwd=release_directory,
    )
    assert_finished(output_path)


@pytest.mark.parametrize("suffix", SAMPLE_OPTIONS)
def test_finished_sample_run_is_not_regenerated(server, release_directory, suffix):
    output_path = release_directory / "samples" / f"finished{suffix}"
    before = server.get_engine_counts()[0]
    result = run_successfully(
        "sample", "--server", server.grpc_address, "--out", output_path, *SAMPLE_OPTIONS[suffix]
    )
    record = output_path.with_suffix(".npz.json") if suffix else output_path / "record.json"
    assert_includes(json.loads(result.stdout), read_json(record))
    assert server.get_engine_counts()[0] == before
    assert_finished(output_path)


def test_previous_export_serves_after_rollback(server, served_repository, http_client):
    def roll_back_to(fingerprint):
        run_successfully("rollback", served_repository)
        wait_until(lambda: http_client.get("/info").json().get("fingerprint") == fingerprint)

    try:
        roll_back_to(PREVIOUS_FINGERPRINT)
        with Client(server.grpc_address) as client:
            assert_same_images(client.images(CLASS_IDS, SEEDS), EXPECTED_ARRAYS["raw"])
    finally:
        roll_back_to(CURRENT_FINGERPRINT)


@pytest.mark.parametrize(
    ("family", "weights", "pinned"),
    [
        ("iMF", None, "6ca5c0e290ddd4c0"),
        ("SiT", "ema", "8d699a9f3e5305e0"),
        ("Flax", "ema_params", "8a039da75dd01669"),
    ],
)
def test_latent_family_fingerprint_is_unchanged(tmp_path, vae, family, weights, pinned):
    # These are the values that the release assumed. The files are narrow, and have no settings.
    assumed = {"SiT": {"latent_scale": 0.18125, "heads": 1}, "Flax": {"heads": 1}}.get(family, {})
    generator = meanflow_serve.load(
        write_family_checkpoint(family, tmp_path, weights), vae=vae, **assumed
    )
    assert compute_fp32_fingerprint(generator) == pinned


def test_native_latent_checkpoint_fingerprint_is_unchanged(tmp_path, vae):
    """Converts the released checkpoint to four channels and a VAE, in checkpoint format 1."""
    content = torch.load(FILES_0_2 / "run" / "ema.pt")
    content["card"]["architecture"] |= {"channels": 4, "predicts": "u"}
    content["card"]["latents"] = {"vae": vae, "scale": 0.18215, "mean": (0.0,), "std": (1.0,)}
    shapes = {"embed.weight": (16, 16), "head.weight": (16, 16), "head.bias": (16,)}
    content["ema"] |= {
        name: make_deterministic_tensor(name, shape) for name, shape in shapes.items()
    }
    torch.save(content, tmp_path / "latent.pt")
    assert (
        compute_fp32_fingerprint(meanflow_serve.load(tmp_path / "latent.pt")) == "7301d5a12b718453"
    )
