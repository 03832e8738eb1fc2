"""Dispatches the requests of one stream to a replica pool, with retries and backoff."""

import asyncio
import math
import random
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import numpy as np
from numpy.typing import NDArray

from meanflow_serve.clients.pool import Replica, ReplicaPool
from meanflow_serve.errors import MeanFlowError, ModelChanged, OverloadedError, Unavailable
from meanflow_serve.protocol.info import ModelInfo
from meanflow_serve.protocol.tensors import round_down_batch_size
from meanflow_serve.system.deadlines import Stopwatch
from meanflow_serve.system.tasks import cancel_tasks

# This many requests exactly fill a server's bulk backlog, so none is rejected.
REQUESTS_PER_BACKLOG = 3
MAX_RESPONSE_BYTES = 8 * 2**20
MAX_IN_FLIGHT_PER_ENGINE = 6
INITIAL_BACKOFF_SECONDS = 0.05
MAX_BACKOFF_SECONDS = 2.0
IDLE_CHECK_INTERVAL_SECONDS = 0.25


@dataclass(order=True)
class PendingRequest:
    """A queued request. Ordering by `sequence_number` puts retries at the front of the queue."""

    sequence_number: int
    class_id: list[int] = field(compare=False)
    seed: list[int] = field(compare=False)
    outcome: asyncio.Future[NDArray[np.uint8] | Exception] = field(compare=False)


def check_fingerprint(expected: str, actual: str, address: str) -> None:
    if actual != expected:
        raise ModelChanged(
            f"{address} serves the model with fingerprint {actual}, not {expected}. "
            "Images from different models are never mixed."
        )


class RequestDispatcher:
    """A priority queue of requests, and worker tasks that each keep one request in flight."""

    def __init__(
        self, pool: ReplicaPool[Replica], info: ModelInfo, bulk: bool, idle_timeout: float
    ) -> None:
        self.pool, self.info, self.bulk, self.idle_timeout = pool, info, bulk, idle_timeout
        self._queue: asyncio.PriorityQueue[PendingRequest] = asyncio.PriorityQueue()
        self._sequence_numbers = count()
        self._last_error: MeanFlowError | None = None
        backlog_limit = info.max_bulk_backlog // REQUESTS_PER_BACKLOG
        response_limit = MAX_RESPONSE_BYTES // math.prod(info.image_shape)
        self.batch_size = round_down_batch_size(min(info.max_batch, backlog_limit, response_limit))
        workers_per_replica = min(
            MAX_IN_FLIGHT_PER_ENGINE * info.engine_count,
            math.ceil(info.max_bulk_backlog / self.batch_size),
        )
        self.workers = [
            asyncio.create_task(self._run_worker(replica))
            for replica in pool.replicas.values()
            for _ in range(workers_per_replica)
        ]

    async def aclose(self) -> None:
        await cancel_tasks(self.workers)

    def submit(self, class_id: list[int], seed: list[int]) -> PendingRequest:
        request = PendingRequest(next(self._sequence_numbers), class_id, seed, asyncio.Future())
        self._queue.put_nowait(request)
        return request

    async def wait_for_images(self, request: PendingRequest) -> NDArray[np.uint8]:
        """Waits for a request's images.

        Time counts toward `idle_timeout` only while no request is in flight. Bulk requests wait
        indefinitely on a full queue.
        """
        idle_seconds, stopwatch = 0.0, Stopwatch()
        while not request.outcome.done():
            start = stopwatch.get_elapsed_seconds()
            await asyncio.wait([request.outcome], timeout=IDLE_CHECK_INTERVAL_SECONDS)
            self.pool.raise_if_unauthorized()
            replicas = self.pool.get_ready_replicas()
            is_throttled = replicas and self.bulk and isinstance(self._last_error, OverloadedError)
            if request.outcome.done() or is_throttled or any(r.load.total() for r in replicas):
                continue
            idle_seconds += stopwatch.get_elapsed_seconds() - start
            if idle_seconds > self.idle_timeout:
                cause = (replicas and self._last_error) or self.pool.describe_failure()
                raise Unavailable(f"No image was received for {self.idle_timeout:g} s. {cause}")
        if isinstance(outcome := request.outcome.result(), Exception):
            raise outcome
        return outcome

    async def _run_worker(self, replica: Replica) -> None:
        """Sends queued requests to the pool, one at a time.

        Pauses while `replica` is down, so that the other replicas' backlogs are not exceeded.
        """
        backoff_seconds = INITIAL_BACKOFF_SECONDS
        while True:
            while self.info.name not in replica.models:
                await asyncio.sleep(INITIAL_BACKOFF_SECONDS)
            request = await self._queue.get()
            try:
                send = partial(self._send_request, request)
                request.outcome.set_result(await self.pool.send_request(self.info.name, send))
                backoff_seconds, self._last_error = INITIAL_BACKOFF_SECONDS, None
            except Unavailable as error:
                self._last_error = error
                self._queue.put_nowait(request)
                await asyncio.sleep(backoff_seconds * random.uniform(0.5, 1))
                backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)
            except Exception as error:  # raised in stream order, after the preceding batches
                request.outcome.set_result(error)

    async def _send_request(self, request: PendingRequest, replica: Replica) -> NDArray[np.uint8]:
        name, image_batches = self.info.name, []
        replica_info = replica.get_model_info(name)
        check_fingerprint(self.info.fingerprint, replica_info.fingerprint, replica.address)
        # A replica that joined later may have a smaller `max_batch` than the others.
        for start in range(0, len(request.seed), replica_info.max_batch):
            rows = slice(start, start + replica_info.max_batch)
            response = await replica.generate(
                name, request.class_id[rows], request.seed[rows], self.bulk
            )
            check_fingerprint(self.info.fingerprint, response.fingerprint, replica.address)
            image_batches.append(response.images)
        return np.concatenate(image_batches)
