"""Replica selection and failover in ReplicaPool."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

import pytest

from meanflow_serve.clients.pool import Replica, ReplicaPool
from meanflow_serve.errors import InvalidInput, OverloadedError, Unauthorized, Unavailable


@dataclass(eq=False)
class FakeReplica:
    """The replica attributes that ReplicaPool reads."""

    address: str
    models: dict
    load: Counter = field(default_factory=Counter)
    error: Exception | None = None
    get_load = Replica.get_load


@pytest.fixture
def pool(model_info):
    return ReplicaPool(FakeReplica(address, {"m": model_info.model_copy()}) for address in "abc")


def send_request(pool, **errors):
    """Sends one request, and returns the addresses that it was attempted on."""
    attempted_addresses = []

    async def request(replica):
        attempted_addresses.append(replica.address)
        if replica.address in errors:
            raise errors[replica.address]

    asyncio.run(pool.send_request("m", request))
    return "".join(attempted_addresses)


def test_round_robin_skips_down_replicas(pool):
    pool.replicas["b"].models = {}
    assert [send_request(pool) for _ in range(4)] == ["a", "c", "a", "c"]


def test_request_goes_to_replica_with_lowest_expected_wait(pool):
    for address, load, rate in (("a", 2, 10), ("b", 5, 100), ("c", 1, 1)):
        pool.replicas[address].load["m"] = load
        pool.replicas[address].models["m"].images_per_second = rate
    assert send_request(pool) == "b"


def test_failover_tries_each_replica_once_and_prefers_overloaded_error(pool):
    assert send_request(pool, a=Unavailable(), b=OverloadedError("full")) == "abc"
    with pytest.raises(OverloadedError):
        send_request(pool, a=Unavailable(), b=OverloadedError("full"), c=Unavailable())
    with pytest.raises(Unavailable, match="no server has the model"):
        send_request(ReplicaPool())


def test_invalid_request_is_not_retried(pool):
    with pytest.raises(InvalidInput):
        send_request(pool, a=InvalidInput())


def test_wait_times_out_and_fails_fast_on_rejected_api_key():
    pool = ReplicaPool([FakeReplica("a", {}, error=Unavailable("connection refused"))])
    with pytest.raises(Unavailable, match=r"No server was ready for 0 s\. connection refused"):
        asyncio.run(pool.wait_for_ready_replicas(0))
    pool.replicas["a"].error = Unauthorized()
    with pytest.raises(Unauthorized):
        asyncio.run(pool.wait_for_ready_replicas(600))
