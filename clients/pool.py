"""Health tracking, load balancing and failover across Triton replicas."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

from meanflow_serve.clients.connection import Connection, ImageResponse
from meanflow_serve.errors import MeanFlowError, OverloadedError, Unauthorized, Unavailable
from meanflow_serve.protocol.info import ModelInfo, resolve_model_name
from meanflow_serve.protocol.inputs import DEFAULT_MODEL_NAME
from meanflow_serve.system.deadlines import Stopwatch
from meanflow_serve.system.tasks import cancel_tasks, run_periodically

REFRESH_INTERVAL_SECONDS = 0.5  # how often each replica's model list is polled
READY_CHECK_INTERVAL_SECONDS = 0.1


class Replica:
    """One Triton server, polled by a background task. Create it in a running event loop."""

    def __init__(self, address: str, api_key: str | None, unix_socket: str | None = None) -> None:
        self.address = address
        self.connection = Connection(address, api_key, unix_socket)
        self.models: dict[str, ModelInfo] = {}  # the ready models; empty while it is down
        self.model_names: set[str] = set()  # all its models; retained while it is down
        self.error: MeanFlowError | None = None  # why it is down
        self.load: Counter[str] = Counter()  # this process's in-flight requests, by model
        self._refresh_task = asyncio.create_task(
            run_periodically(REFRESH_INTERVAL_SECONDS, self.refresh)
        )

    async def aclose(self) -> None:
        await cancel_tasks([self._refresh_task])
        await self.connection.aclose()

    async def refresh(self) -> None:
        """Updates `models`, `model_names` and `error` from the server."""
        try:
            models = await self.connection.list_models()
            if not any(models.values()):
                raise Unavailable(f"{self.address} has no MeanFlow model ready")
            # A server unloads models only during shutdown, so only a restart can remove a name.
            self.model_names = {*models, *(self.model_names if self.models else ())}
            self.models, self.error = {name: info for name, info in models.items() if info}, None
        except MeanFlowError as error:
            self.models, self.error = {}, error

    def get_model_info(self, name: str) -> ModelInfo:
        """Returns a model's metadata. Raises Unavailable if it is not ready on this replica."""
        if name not in self.models:
            raise Unavailable(str(self.error or f"{self.address} has no model {name} ready"))
        return self.models[name]

    def get_load(self, name: str) -> int:
        return self.load[name]

    async def generate(
        self, model: str, class_id: Sequence[int], seed: Sequence[int], bulk: bool = False
    ) -> ImageResponse:
        self.load[model] += 1
        try:
            return await self.connection.generate(model, class_id, seed, bulk)
        finally:
            self.load[model] -= 1


R = TypeVar("R", bound=Replica)
T = TypeVar("T")


class ReplicaPool(Generic[R]):
    """Balances requests across replicas, and fails over when one is down or overloaded."""

    def __init__(self, replicas: Iterable[R] = ()) -> None:
        self.replicas = {replica.address: replica for replica in replicas}

    async def aclose(self) -> None:
        while self.replicas:
            await self.replicas.popitem()[1].aclose()

    async def refresh(self, timeout: float | None = None) -> None:
        """Polls every replica, waiting at most `timeout` seconds for the responses."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await asyncio.gather(*(replica.refresh() for replica in self.replicas.values()))

    def get_ready_replicas(self) -> list[R]:
        return [replica for replica in self.replicas.values() if replica.models]

    def _require_ready_replicas(self) -> list[R]:
        if not (ready_replicas := self.get_ready_replicas()):
            raise Unavailable(self.describe_failure())
        return ready_replicas

    def get_model_names(self) -> set[str]:
        """Returns the model names of all replicas, including those that are down."""
        return {name for replica in self.replicas.values() for name in replica.model_names}

    def get_unreached_addresses(self) -> list[str]:
        """Returns the addresses that have never been ready, and whose models are thus unknown."""
        return [address for address, replica in self.replicas.items() if not replica.model_names]

    def resolve_model_name(self, name: str | None) -> str:
        """Returns the model that a request for `name` selects. Raises Unavailable if not ready.

        The result does not depend on which replicas are up. Otherwise an outage would route
        requests to a different model.
        """
        ready_replicas = self._require_ready_replicas()
        names = self.get_model_names()
        requested_name = DEFAULT_MODEL_NAME if name is None else name
        if requested_name not in names and (addresses := self.get_unreached_addresses()):
            raise Unavailable(
                f"{addresses[0]} has not responded yet, and may serve the model "
                f"{requested_name!r:.60}. Retry later, or request one of {', '.join(sorted(names))}"
            )
        resolved_name = resolve_model_name(name, names)
        if not any(resolved_name in replica.models for replica in ready_replicas):
            raise Unavailable(f"no server has the model {resolved_name} ready")
        return resolved_name

    def describe_failure(self) -> str:
        """Returns the error message of the first replica that is down."""
        errors = (replica.error for replica in self.replicas.values() if replica.error)
        return str(next(errors, "no server address has responded"))

    def raise_if_unauthorized(self) -> None:
        """Raises Unauthorized if a replica rejected the API key, which no retry can fix."""
        for replica in self.replicas.values():
            if isinstance(replica.error, Unauthorized):
                raise replica.error

    async def wait_for_ready_replicas(self, timeout: float) -> list[R]:
        """Returns the ready replicas as soon as there is one, within `timeout` seconds."""
        return await self.retry_while_unavailable(self._require_ready_replicas, timeout)

    async def retry_while_unavailable(self, function: Callable[[], T], timeout: float) -> T:
        """Calls `function` until it stops raising Unavailable, for at most `timeout` seconds."""
        stopwatch = Stopwatch()
        while True:
            self.raise_if_unauthorized()
            try:
                return function()
            except Unavailable as error:
                if stopwatch.get_elapsed_seconds() > timeout:
                    raise Unavailable(f"No server was ready for {timeout:g} s. {error}") from error
            await asyncio.sleep(READY_CHECK_INTERVAL_SECONDS)

    async def send_request(self, model: str, request: Callable[[R], Awaitable[T]]) -> T:
        """Runs `request` on the least loaded replica of `model`, failing over to the others.

        If all fail, OverloadedError takes precedence, since it tells the client when to retry.
        """
        failures: dict[R, Unavailable] = {}
        while candidates := [
            r for r in self.replicas.values() if model in r.models and r not in failures
        ]:
            replica = min(candidates, key=lambda r: r.get_load(model) / r.models[model].throughput)
            # Move the replica to the end, so that ties are broken round-robin.
            self.replicas[replica.address] = self.replicas.pop(replica.address)
            try:
                return await request(replica)
            except Unavailable as error:
                failures[replica] = error
        if not failures:
            raise Unavailable(f"no server has the model {model} ready")
        raise max(failures.values(), key=lambda error: isinstance(error, OverloadedError))
