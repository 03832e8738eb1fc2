"""The admission policy: bounds a replica's backlog in images, before requests reach Triton.

A request is rejected if the backlog is at its limit, which is lower for bulk requests. Otherwise it
waits in its own process, where it can still be dropped, until fewer than MAX_IN_FLIGHT_BATCHES
batches of that process are in Triton. Triton cannot do either: with a queue limit or priorities its
batcher sleeps for up to 500 ms after a batch, and it runs a queued request even if it is canceled.
"""

import asyncio
import mmap
import os
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import xxhash

from meanflow_serve.errors import OverloadedError, Unavailable
from meanflow_serve.protocol.info import QUEUE_FULL_MESSAGE, ModelInfo

T = TypeVar("T")

MAX_IN_FLIGHT_BATCHES = 2  # per engine: the running batch and the next one
MAX_MODEL_COUNT = 4096
# The columns of a model's row. They are followed by each process's pending image count.
NAME_HASH, QUEUE_LIMIT, BULK_LIMIT, IN_FLIGHT_LIMIT, MAX_BATCH, IS_CLOSED, FIRST_COUNT = range(7)
PROXY_PROCESS_INDEX, FIRST_GATEWAY_PROCESS_INDEX = 0, 1


@dataclass(frozen=True)
class BacklogMemory:
    """The memory of a `BacklogTable`. A child process can open it if it inherits `descriptor`."""

    descriptor: int = -1  # with -1, each table has memory of its own
    process_count: int = 1

    @property
    def byte_count(self) -> int:
        return 8 * MAX_MODEL_COUNT * (FIRST_COUNT + self.process_count)


@contextmanager
def create_backlog_memory(gateway_process_count: int) -> Iterator[BacklogMemory]:
    """Yields anonymous shared memory, which no temporary file cleaner can remove."""
    process_count = FIRST_GATEWAY_PROCESS_INDEX + gateway_process_count
    memory = BacklogMemory(os.memfd_create("meanflow-backlog"), process_count)
    try:
        os.ftruncate(memory.descriptor, memory.byte_count)
        yield memory
    finally:
        os.close(memory.descriptor)


class BacklogTable:
    """Each model's limits and pending image counts, shared by the processes of a replica.

    Every value has one writer, so there is no lock that a killed or suspended process could hold.
    """

    def __init__(self, memory: BacklogMemory) -> None:
        buffer = mmap.mmap(memory.descriptor, memory.byte_count)
        self.values = np.frombuffer(buffer, np.int64).reshape(MAX_MODEL_COUNT, -1)
        self._rows: dict[str, Any] = {}

    def find_row(self, name: str, create: bool = False) -> Any:
        """Returns a model's row, or None if it has no limits and `create` is not set."""
        if name not in self._rows:
            name_hash = xxhash.xxh3_64_intdigest(name.encode(errors="replace")) // 2 + 1
            hashes = self.values[:, NAME_HASH]
            index = np.flatnonzero((hashes == name_hash) | (hashes == 0))[0]
            if not (create or hashes[index] == name_hash):
                return None
            hashes[index], self._rows[name] = name_hash, self.values[index].data
        return self._rows[name]

    def set_limits(self, info: ModelInfo, max_queue: int) -> None:
        row = self.find_row(info.name, create=True)
        row[QUEUE_LIMIT], row[BULK_LIMIT] = max_queue, min(max_queue, info.max_bulk_backlog)
        row[IN_FLIGHT_LIMIT] = MAX_IN_FLIGHT_BATCHES * info.max_batch * info.engine_count
        row[MAX_BATCH] = info.max_batch

    def close_queue(self, name: str) -> None:
        """Rejects all further requests for a model. Those that are pending still run."""
        self.find_row(name, create=True)[IS_CLOSED] = 1

    def get_backlog(self, name: str) -> int:
        """Returns the number of images that are waiting or running, in all processes."""
        return sum(row[FIRST_COUNT:]) if (row := self.find_row(name)) else 0


class AdmissionController:
    """One process's queue for a replica. `process_index` selects its column of the table."""

    def __init__(self, memory: BacklogMemory, process_index: int = 0) -> None:
        self.table, self._column = BacklogTable(memory), FIRST_COUNT + process_index
        self.table.values[:, self._column] = 0  # an earlier process may have died with requests
        self._in_flight_counts: Counter[str] = Counter()
        # By model: each waiting request's image count, and the future that lets it proceed.
        self._waiters = defaultdict[str, deque[tuple[int, asyncio.Future[None]]]](deque)

    def count_images(self, name: str, claimed_count: int) -> int:
        """Returns `claimed_count` if it is valid, and else 1, so that it cannot fill the queue."""
        row = self.table.find_row(name)
        return claimed_count if row and 1 <= claimed_count <= row[MAX_BATCH] else 1

    async def run_requests(
        self,
        name: str,
        image_counts: Sequence[int],
        send: Callable[[int], Awaitable[T]],
        bulk: bool = False,
    ) -> list[T]:
        """Admits requests of `image_counts` images together, and awaits `send(index)` for each.

        Raises OverloadedError if the queue is full. Cancellation drops the requests not yet sent.
        """
        if not (row := self.table.find_row(name)):  # Triton reports the unknown model
            return [await send(index) for index in range(len(image_counts))]
        if row[IS_CLOSED]:
            raise Unavailable("the server is shutting down")
        if sum(row[FIRST_COUNT:]) >= row[BULK_LIMIT if bulk else QUEUE_LIMIT]:
            raise OverloadedError(QUEUE_FULL_MESSAGE)

        async def send_and_release(index: int) -> T:
            try:
                return await send(index)
            finally:
                row[self._column] -= image_counts[index]
                self._release_slots(name, image_counts[index])

        results, unsent_count = [], sum(image_counts)
        row[self._column] += unsent_count
        try:
            for index, image_count in enumerate(image_counts):
                await self._acquire_slots(name, image_count)
                unsent_count -= image_count
                # A sent request keeps its slots after cancellation, since Triton still runs it.
                results.append(await asyncio.shield(send_and_release(index)))
        finally:
            row[self._column] -= unsent_count
        return results

    def _has_free_slot(self, name: str) -> bool:
        return self._in_flight_counts[name] < self.table.find_row(name)[IN_FLIGHT_LIMIT]

    async def _acquire_slots(self, name: str, image_count: int) -> None:
        if self._has_free_slot(name) and not self._waiters[name]:
            self._in_flight_counts[name] += image_count
            return
        self._waiters[name].append(waiter := (image_count, asyncio.Future[None]()))
        try:
            await waiter[1]
        except asyncio.CancelledError:
            if not waiter[1].cancelled():  # the slots were granted just before the cancellation
                self._release_slots(name, image_count)
            elif waiter in self._waiters[name]:
                self._waiters[name].remove(waiter)
            raise

    def _release_slots(self, name: str, image_count: int) -> None:
        self._in_flight_counts[name] -= image_count
        while self._waiters[name] and self._has_free_slot(name):
            image_count, future = self._waiters[name].popleft()
            if not future.cancelled():
                self._in_flight_counts[name] += image_count
                future.set_result(None)
