import asyncio
import socket
from contextlib import aclosing, suppress

import pytest

from meanflow_serve.clients.connection import Connection
from meanflow_serve.errors import OverloadedError, Unavailable
from meanflow_serve.server.gateway.routing import GatewayPool, GatewayReplica


def test_remote_replica_queue_has_gateway_limit_and_splits_by_max_batch(model_info):
    model_info.max_batch, sent_seeds = 2, []

    async def run_scenario():
        release_event = asyncio.Event()

        async def generate(model, class_id, seed):
            sent_seeds.append(list(seed))
            await release_event.wait()

        async with aclosing(GatewayReplica("127.0.0.1:1", None, max_queue=3)) as replica:
            replica.connection.generate, replica.models = generate, {model_info.name: model_info}
            task = asyncio.create_task(replica.generate_images(model_info, 0, range(3)))
            await asyncio.sleep(0.01)
            with pytest.raises(OverloadedError):
                await replica.generate_images(model_info, 0, [9])
            release_event.set()
            await task
            assert (sent_seeds, replica.get_load(model_info.name)) == ([[0, 1], [2]], 0)

    asyncio.run(run_scenario())


def test_default_model_is_stable_while_replica_starts_stops_or_leaves_dns(model_info, monkeypatch):
    hosts, models_by_address = ["127.0.0.1", "127.0.0.2"], {}

    async def list_models(connection):
        return models_by_address.get(connection.address, {})

    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(0, (host, 0)) for host in hosts])
    monkeypatch.setattr(Connection, "list_models", list_models)

    async def run_scenario():
        async def resolve_default(first_replica_models):
            models_by_address["127.0.0.1:1"] = first_replica_models
            await pool.refresh()
            await pool.resolve_addresses()
            with suppress(Unavailable):
                return pool.resolve_model_name(None)

        models_by_address["127.0.0.2:1"] = {"other": model_info}
        async with GatewayPool(["triton:1"], None).watch_replicas() as pool:
            assert await resolve_default({"other": model_info, "meanflow": None}) is None
            assert (
                await resolve_default({"other": model_info, "meanflow": model_info}) == "meanflow"
            )
            assert await resolve_default({"other": model_info}) is None
            assert await resolve_default({}) is None
            # The replica restarted without the default model.
            assert await resolve_default({"other": model_info}) == "other"
            assert await resolve_default({"meanflow": model_info}) == "meanflow"
            hosts.remove("127.0.0.1")
            assert await resolve_default({}) is None and len(pool.replicas) == 1

    asyncio.run(run_scenario())
