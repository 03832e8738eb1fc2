import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import numpy as np
import pytest

from meanflow_serve.clients import AsyncClient, Client
from meanflow_serve.errors import InvalidInput, ModelChanged, Unavailable
from meanflow_serve.protocol.fidelity import compute_min_psnr
from support.harness import find_free_ports


@pytest.fixture(scope="module")
def client(pixel_server):
    with Client(pixel_server.grpc_address) as client:
        yield client


def test_client_returns_single_image_and_multiple_batches(client, generator):
    assert compute_min_psnr(client.image("sea lion", 5)[None], generator.images([1], [5])) >= 40
    classes, seeds = np.arange(100) % 7, range(100)
    assert client.info().max_batch < 100
    assert compute_min_psnr(client.images(classes, seeds), generator.images(classes, seeds)) >= 40
    assert client.images([], []).shape == (0, 16, 16, 3)


def test_stream_is_lazy_and_ordered(client, generator):
    batches = list(islice(client.stream((i % 7, i) for i in count()), 20))
    seeds = [seed for batch in batches for seed in batch.seed]
    assert seeds == list(range(len(seeds)))
    images = np.concatenate([batch.images for batch in batches])
    assert compute_min_psnr(images, generator.images([seed % 7 for seed in seeds], seeds)) >= 40
    assert {batch.fingerprint for batch in batches} == {client.info().fingerprint}


def test_client_is_safe_across_threads_and_tasks(client, pixel_server, generator):
    async def generate_concurrently():
        async with AsyncClient(pixel_server.grpc_address) as client:
            return await asyncio.gather(*(client.image(2, seed) for seed in range(40)))

    with ThreadPoolExecutor(8) as executor:
        threaded_images = list(executor.map(client.image, [2] * 40, range(40)))
    for images in (threaded_images, asyncio.run(generate_concurrently())):
        assert compute_min_psnr(np.stack(images), generator.images([2] * 40, range(40))) >= 40


@pytest.mark.parametrize(
    ("classes", "seeds", "message"),
    [
        ([7], [0], "0 to 6"),
        ([1.5], [0], "0 to 6"),
        ([0], [2**64], "0 to 4294967295"),
        (["crane"], [0], "ambiguous"),
        ([0, 1], [0], "as many seeds"),
    ],
)
def test_invalid_rows_are_rejected(client, classes, seeds, message):
    with pytest.raises(InvalidInput, match=message):
        client.images(classes, seeds)


def test_wrong_fingerprint_model_or_address_raises(client, pixel_server):
    with pytest.raises(ModelChanged, match="not 0123"):
        next(client.stream([(0, 0)], fingerprint="0123"))
    with (
        Client(pixel_server.grpc_address, model="x") as wrong_model_client,
        pytest.raises(InvalidInput, match="one of"),
    ):
        wrong_model_client.info()
    with pytest.raises(InvalidInput, match="HOST:PORT"):
        Client("http://localhost:8000")
    with (
        Client(f"127.0.0.1:{find_free_ports(1)[0]}", patience=0.2) as unreachable_client,
        pytest.raises(Unavailable, match="No server was ready"),
    ):
        unreachable_client.image(0, 0)


def test_client_does_not_import_torch_and_exits_without_close(pixel_server):
    script = (
        "import sys, meanflow_serve.clients.sampler; from meanflow_serve.clients import Client\n"
        f"client = Client('{pixel_server.grpc_address}')\n"
        "print(client.image(0, 0).shape, 'torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (result.stdout, result.stderr) == (b"(16, 16, 3) False\n", b"")
