"""Synchronous and asynchronous gRPC clients for one or more servers."""

import asyncio
import logging
import math
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Generator, Iterable
from contextlib import ExitStack, aclosing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Self

import numpy as np
from anyio.from_thread import start_blocking_portal
from numpy.typing import NDArray

from meanflow_serve.clients.connection import split_address, validate_api_key
from meanflow_serve.clients.dispatch import PendingRequest, RequestDispatcher, check_fingerprint
from meanflow_serve.clients.pool import Replica, ReplicaPool
from meanflow_serve.errors import ModelChanged, Unavailable
from meanflow_serve.protocol.info import ModelInfo, resolve_model_name
from meanflow_serve.protocol.inputs import check_seeds, resolve_class_id, zip_classes_and_seeds

log = logging.getLogger(__name__)

DEFAULT_IDLE_TIMEOUT_SECONDS = 60.0
# Streams preserve order, so these limit the responses buffered behind a slow request.
MAX_WINDOW_BYTES, MAX_WINDOW_REQUESTS = 48 * 2**20, 64

ClassAndSeed = tuple[int | str, int]  # the class is an ID or a name


@dataclass(frozen=True)
class Batch:
    """Consecutive images of a stream, with their inputs and the model's fingerprint."""

    images: NDArray[np.uint8]  # [N,H,W,C]
    class_id: list[int]
    seed: list[int]
    fingerprint: str


class AsyncClient:
    """Asynchronous gRPC client.

    `patience` is the idle timeout in seconds: how long a call waits while the servers are
    unavailable or overloaded.
    """

    def __init__(
        self,
        *addresses: str,
        model: str | None = None,
        api_key: str | None = None,
        patience: float = DEFAULT_IDLE_TIMEOUT_SECONDS,
    ) -> None:
        self.addresses = tuple(dict.fromkeys(addresses or ["localhost:8001"]))
        for address in self.addresses:
            split_address(address)
        validate_api_key(api_key)
        self.model, self.patience, self._api_key = model, patience, api_key
        self._pool = ReplicaPool[Replica]()
        self._connect_lock = asyncio.Lock()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _connect(self) -> None:
        """Creates the replica pool on the first call."""
        async with self._connect_lock:
            if not self._pool.replicas:
                self._pool = ReplicaPool(
                    Replica(address, self._api_key) for address in self.addresses
                )
                await self._pool.refresh()
                for replica in self._pool.replicas.values():
                    if isinstance(replica.error, Unavailable):
                        log.warning("Waiting for %s.", replica.address)

    async def info(self) -> ModelInfo:
        """Returns the model's metadata once a server has it ready.

        Raises:
            ModelChanged: The servers report different fingerprints for the model.
        """
        await self._connect()
        resolve_name = partial(self._pool.resolve_model_name, self.model)
        name = await self._pool.retry_while_unavailable(resolve_name, self.patience)
        ready_replicas = sorted(
            self._pool.get_ready_replicas(),
            key=lambda replica: self.addresses.index(replica.address),
        )
        for replica in ready_replicas:
            resolve_model_name(name, replica.model_names)  # raises if the server lacks the model
        first, *others = (replica for replica in ready_replicas if name in replica.models)
        info = first.models[name]
        for replica in others:
            check_fingerprint(info.fingerprint, replica.models[name].fingerprint, replica.address)
        return info

    async def image(self, class_id: int | str, seed: int) -> NDArray[np.uint8]:
        """Returns one image as uint8 [H,W,C]."""
        return (await self.images([class_id], [seed]))[0]

    async def images(
        self, class_id: Iterable[int | str], seed: Iterable[int], *, bulk: bool = False
    ) -> NDArray[np.uint8]:
        """Returns one image per (class, seed) pair as uint8 [N,H,W,C], all from one model."""
        rows = zip_classes_and_seeds(list(class_id), list(seed))
        try:
            return await self._collect_images(rows, bulk)
        except ModelChanged:  # a live update replaced the model: restart with the new one
            await self._pool.refresh()
            return await self._collect_images(rows, bulk)

    async def _collect_images(self, rows: list[ClassAndSeed], bulk: bool) -> NDArray[np.uint8]:
        info = await self.info()
        images, start = np.empty((len(rows), *info.image_shape), np.uint8), 0
        async for batch in self.stream(rows, bulk=bulk, fingerprint=info.fingerprint):
            images[start : start + len(batch.seed)] = batch.images
            start += len(batch.seed)
        return images

    async def stream(
        self, rows: Iterable[ClassAndSeed], *, bulk: bool = False, fingerprint: str | None = None
    ) -> AsyncGenerator[Batch, None]:
        """Yields the images of (class, seed) pairs in input order, with bounded memory.

        All batches match `fingerprint`, which defaults to the model's at the start of the stream.
        `bulk` marks the requests as low priority.
        """
        info = await self.info()
        if fingerprint:
            check_fingerprint(fingerprint, info.fingerprint, ", ".join(self.addresses))
        remaining_rows, pending = iter(rows), deque[PendingRequest]()
        async with aclosing(RequestDispatcher(self._pool, info, bulk, self.patience)) as dispatcher:
            batch_size = dispatcher.batch_size
            response_bytes = batch_size * math.prod(info.image_shape)
            max_buffered_count = min(MAX_WINDOW_REQUESTS, MAX_WINDOW_BYTES // response_bytes)
            window = max(max_buffered_count, len(dispatcher.workers) + 1)
            while True:
                while len(pending) < window and (chunk := list(islice(remaining_rows, batch_size))):
                    pending.append(dispatcher.submit(*_validate_rows(chunk, info)))
                if not pending:
                    return
                request = pending.popleft()
                images = await dispatcher.wait_for_images(request)
                yield Batch(images, request.class_id, request.seed, info.fingerprint)


def _validate_rows(rows: list[ClassAndSeed], info: ModelInfo) -> tuple[list[int], list[int]]:
    """Returns the resolved class IDs and the validated seeds of `rows`."""
    seeds = [seed for _, seed in rows]
    check_seeds(seeds)
    return [resolve_class_id(class_id, info.class_names) for class_id, _ in rows], seeds


class Client:
    """Blocking, thread-safe wrapper of AsyncClient. It runs an event loop in its own thread."""

    def __init__(
        self,
        *addresses: str,
        model: str | None = None,
        api_key: str | None = None,
        patience: float = DEFAULT_IDLE_TIMEOUT_SECONDS,
    ) -> None:
        self._client = AsyncClient(*addresses, model=model, api_key=api_key, patience=patience)
        stack = ExitStack()
        self._portal = stack.enter_context(start_blocking_portal())
        # Stopping the portal cancels the calls that Ctrl-C left pending.
        stack.callback(self._portal.call, self._portal.stop, True)
        stack.callback(self._portal.call, self._client.aclose)
        self._close = weakref.finalize(self, stack.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    def info(self) -> ModelInfo:
        return self._portal.call(self._client.info)

    def image(self, class_id: int | str, seed: int) -> NDArray[np.uint8]:
        return self._portal.call(self._client.image, class_id, seed)

    def images(
        self, class_id: Iterable[int | str], seed: Iterable[int], *, bulk: bool = False
    ) -> NDArray[np.uint8]:
        return self._portal.call(partial(self._client.images, class_id, seed, bulk=bulk))

    def stream(
        self, rows: Iterable[ClassAndSeed], *, bulk: bool = False, fingerprint: str | None = None
    ) -> Generator[Batch, None, None]:
        batches = self._client.stream(rows, bulk=bulk, fingerprint=fingerprint)

        async def get_next_batch() -> Batch | None:
            return await anext(batches, None)

        # If iteration stops early, the event loop closes `batches` on garbage collection.
        while batch := self._portal.call(get_next_batch):
            yield batch
