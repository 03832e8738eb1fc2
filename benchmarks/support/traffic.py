"""An HTTP load generator for a loopback server, which checks every image against a reference."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import count

import aiohttp
import numpy as np
from numpy.typing import NDArray

from meanflow_serve.model.generator import Generator
from meanflow_serve.protocol.fidelity import DEFAULT_MIN_PSNR, compute_min_psnr
from support.harness import decode_image

WRONG_IMAGE = "wrong image"


def generate_reference_images(generator: Generator, seed_count: int) -> NDArray[np.uint8]:
    return generator.images(
        [seed % generator.num_classes for seed in range(seed_count)], range(seed_count)
    )


@dataclass
class TrafficGenerator:
    url: str
    num_classes: int
    expected_images: dict[str, NDArray[np.uint8]]  # by fingerprint: the images of seeds 0, 1, ...
    outcomes: Counter[int | str] = field(default_factory=Counter)  # by status, or `WRONG_IMAGE`
    latencies: dict[int, list[float]] = field(default_factory=dict)  # seconds, by status
    last_fingerprint: str = ""  # X-Model-Fingerprint of the last successful response
    last_failure_time: float = 0.0

    def __post_init__(self) -> None:
        self._request_counter = count()
        self._seed_count = min(map(len, self.expected_images.values()))

    @asynccontextmanager
    async def open_session(self) -> AsyncIterator[aiohttp.ClientSession]:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(self.url, connector=connector) as session:
            yield session

    async def send_request(self, session: aiohttp.ClientSession) -> int:
        seed, start = next(self._request_counter) % self._seed_count, time.perf_counter()
        body = {"class_id": seed % self.num_classes, "seed": seed}
        async with session.post("/generate", json=body) as response:
            content = await response.read()
        self.latencies.setdefault(response.status, []).append(time.perf_counter() - start)
        if response.status != 200:
            self.outcomes[response.status] += 1
            self.last_failure_time = time.perf_counter()
            return response.status
        self.last_fingerprint = response.headers["X-Model-Fingerprint"]
        psnr = compute_min_psnr(
            decode_image(content)[None], self.expected_images[self.last_fingerprint][seed, None]
        )
        self.outcomes[200 if psnr >= DEFAULT_MIN_PSNR else WRONG_IMAGE] += 1
        return 200

    @asynccontextmanager
    async def run_closed_loop(self, client_count: int) -> AsyncIterator[None]:
        """Runs `client_count` clients that send requests back to back until the context exits."""
        is_running = True

        async def run_client(session: aiohttp.ClientSession) -> None:
            while is_running:
                if await self.send_request(session) != 200:
                    await asyncio.sleep(0.05)

        async with self.open_session() as session, asyncio.TaskGroup() as tasks:
            for _ in range(client_count):
                tasks.create_task(run_client(session))
            yield
            is_running = False

    async def run_open_loop(self, requests_per_second: float, duration_seconds: float) -> None:
        """Sends requests at a fixed rate, regardless of how many are still in flight."""
        async with self.open_session() as session, asyncio.TaskGroup() as tasks:
            start = time.perf_counter()
            for i in range(int(requests_per_second * duration_seconds)):
                await asyncio.sleep(start + i / requests_per_second - time.perf_counter())
                tasks.create_task(self.send_request(session))

    async def wait_for_images(self, image_count: int, timeout: float = 60) -> None:
        target_count = self.outcomes[200] + image_count
        async with asyncio.timeout(timeout):
            while self.outcomes[200] < target_count:
                await asyncio.sleep(0.02)

    def get_latency_ms(self, percentile: int, status: int = 200) -> float:
        return float(np.percentile(self.latencies[status], percentile) * 1e3)

    def assert_statuses(self, *allowed_statuses: int) -> None:
        if not set(self.outcomes) <= set(allowed_statuses):
            raise AssertionError(
                f"Expected only statuses {allowed_statuses}, got {dict(self.outcomes)}"
            )
