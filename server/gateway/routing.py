"""The gateway's replica pool: DNS discovery, and a request queue for each replica."""

import asyncio
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from meanflow_serve.clients.connection import METADATA_TIMEOUT_SECONDS, ImageResponse, split_address
from meanflow_serve.clients.pool import Replica, ReplicaPool
from meanflow_serve.errors import InvalidInput, Unavailable
from meanflow_serve.protocol.info import ModelInfo, resolve_model_name
from meanflow_serve.server import limits
from meanflow_serve.server.admission import (
    FIRST_GATEWAY_PROCESS_INDEX,
    AdmissionController,
    BacklogMemory,
)
from meanflow_serve.server.settings import bracket_ipv6_host
from meanflow_serve.system.tasks import cancel_tasks, run_periodically

DNS_REFRESH_INTERVAL_SECONDS = 2


class GatewayReplica(Replica):
    """A replica behind this process's queue.

    A local replica's `admission` has the limits that its supervisor set. A remote replica gets a
    queue of its own, of `max_queue` images or else the replica's capacity.
    """

    def __init__(
        self,
        address: str,
        api_key: str | None,
        unix_socket: str | None = None,
        admission: AdmissionController | None = None,
        max_queue: int | None = None,
    ) -> None:
        super().__init__(address, api_key, unix_socket)
        self._is_remote, self._max_queue = admission is None, max_queue
        self._admission = admission or AdmissionController(BacklogMemory())

    def get_queue_length(self, info: ModelInfo) -> int:
        return self._max_queue or info.max_queue or limits.compute_queue_length(info)

    def get_load(self, name: str) -> int:
        return self._admission.table.get_backlog(name)

    async def generate_images(
        self, info: ModelInfo, class_id: int, seeds: Sequence[int]
    ) -> list[ImageResponse]:
        """Queues requests of at most `max_batch` images, and returns their responses."""
        batches = [seeds[i : i + info.max_batch] for i in range(0, len(seeds), info.max_batch)]
        if self._is_remote:
            self._admission.table.set_limits(info, self.get_queue_length(info))

        async def send_request(index: int) -> ImageResponse:
            self.get_model_info(info.name)  # raises if the replica went down during the wait
            class_ids = [class_id] * len(batches[index])
            return await self.connection.generate(info.name, class_ids, batches[index])

        return await self._admission.run_requests(info.name, list(map(len, batches)), send_request)


@dataclass(frozen=True)
class LocalTriton:
    """How a gateway process reaches the Triton of its own server."""

    socket_address: str
    backlog_memory: BacklogMemory
    failed_updates_directory: Path  # has a marker file for each model whose update failed


class GatewayPool(ReplicaPool[GatewayReplica]):
    """Re-resolves each HOST:PORT in `endpoints`, so that replicas can be added and removed.

    If `local` is set, the only endpoint is this server's own Triton, and this process has the
    column `process_index` of its backlog table.
    """

    def __init__(
        self,
        endpoints: Sequence[str],
        api_key: str | None,
        max_queue: int | None = None,
        local: LocalTriton | None = None,
        process_index: int = FIRST_GATEWAY_PROCESS_INDEX,
    ) -> None:
        super().__init__()
        self.local, self._api_key, self._max_queue = local, api_key, max_queue
        if local:
            admission = AdmissionController(local.backlog_memory, process_index)
            replica = GatewayReplica(endpoints[0], None, local.socket_address, admission)
            self.replicas[replica.address] = replica
        self._addresses = {
            split_address(endpoint): {endpoint} if local else set() for endpoint in endpoints
        }
        self._reached_endpoints: set[tuple[str, int]] = set()  # have had a ready replica
        self._removed_replica_models: set[str] = set()  # model names of replicas that left DNS

    @asynccontextmanager
    async def watch_replicas(self) -> AsyncIterator[Self]:
        """Connects, and refreshes the replicas in the background until the context exits."""
        async with aclosing(self):
            await self.resolve_addresses()
            await self.refresh(METADATA_TIMEOUT_SECONDS)
            dns_task = asyncio.create_task(
                run_periodically(DNS_REFRESH_INTERVAL_SECONDS, self.resolve_addresses)
            )
            try:
                yield self
            finally:
                await cancel_tasks([dns_task])

    async def resolve_addresses(self) -> None:
        """Adds a replica for each new address. Removes those that left DNS, once down and idle."""
        self._record_reached_endpoints()  # must precede the removal of addresses
        for host, port in () if self.local else self._addresses:
            try:
                address_infos = await asyncio.to_thread(
                    socket.getaddrinfo, host, port, type=socket.SOCK_STREAM
                )
            except (OSError, UnicodeError):  # keep the last resolved addresses
                continue
            self._addresses[host, port] = {
                f"{bracket_ipv6_host(str(sockaddr[0]))}:{port}" for *_, sockaddr in address_infos
            }
        resolved_addresses = set[str]().union(*self._addresses.values())
        for address in sorted(resolved_addresses - set(self.replicas)):
            self.replicas[address] = GatewayReplica(
                address, self._api_key, max_queue=self._max_queue
            )
        for address in set(self.replicas) - resolved_addresses:
            replica = self.replicas[address]
            if not (replica.models or any(map(replica.get_load, replica.model_names))):
                self._removed_replica_models |= replica.model_names
                await self.replicas.pop(address).aclose()

    def get_model_names(self) -> set[str]:
        return super().get_model_names() | self._removed_replica_models

    def get_model_label(self, requested_name: str | None) -> str:
        """Returns the metric label for a request: its model's name, even if down, or else ""."""
        with suppress(InvalidInput):
            return resolve_model_name(requested_name, self.get_model_names())
        return ""

    def get_unreached_addresses(self) -> list[str]:
        """Returns the endpoints that have never had a ready replica.

        One ready address suffices, because an endpoint may resolve to addresses that are unused.
        """
        self._record_reached_endpoints()
        return [
            f"{bracket_ipv6_host(host)}:{port}"
            for host, port in self._addresses
            if (host, port) not in self._reached_endpoints
        ]

    def _record_reached_endpoints(self) -> None:
        reached_addresses = {
            address for address, replica in self.replicas.items() if replica.model_names
        }
        self._reached_endpoints |= {
            endpoint
            for endpoint, addresses in self._addresses.items()
            if addresses & reached_addresses
        }

    def get_served_models(self) -> dict[str, ModelInfo]:
        """Returns every model that a ready replica serves. Raises Unavailable if none is ready."""
        if not (ready_replicas := self.get_ready_replicas()):
            raise Unavailable(self.describe_failure())
        return {
            name: info
            for replica in reversed(ready_replicas)
            for name, info in replica.models.items()
        }
