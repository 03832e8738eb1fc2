import asyncio

import pytest

from meanflow_serve.errors import OverloadedError, Unavailable
from meanflow_serve.server.admission import AdmissionController, create_backlog_memory

MAX_QUEUE = 10


class BlockedTriton:
    """Records the requests that it receives, and completes them once `release` is awaited."""

    def __init__(self):
        self.received_labels, self.release_event, self.tasks = [], asyncio.Event(), []

    async def submit(self, controller, label, *image_counts, bulk=False, name="meanflow"):
        async def send(index):
            self.received_labels.append(label)
            await self.release_event.wait()
            return index

        task = asyncio.create_task(controller.run_requests(name, image_counts, send, bulk))
        self.tasks.append(task)
        await asyncio.sleep(0.002)
        return task

    async def release(self):
        self.release_event.set()
        await asyncio.gather(*self.tasks, return_exceptions=True)
        await asyncio.sleep(0.002)


@pytest.fixture
def memory():
    with create_backlog_memory(gateway_process_count=1) as memory:
        yield memory


@pytest.fixture
def controllers(memory, model_info):
    """A proxy's and a gateway's controllers. Each sends 4 images at a time; the bulk limit is 2."""
    model_info.max_batch, model_info.images_per_second = 2, 1
    proxy, gateway = (AdmissionController(memory, index) for index in range(2))
    proxy.table.set_limits(model_info, MAX_QUEUE)
    return proxy, gateway


def test_processes_share_one_limit_in_images(controllers):
    async def run_scenario():
        (proxy, gateway), triton = controllers, BlockedTriton()
        for controller in (proxy, gateway) * 2:
            await triton.submit(controller, "admitted", 2)
        last = await triton.submit(gateway, "admitted", 1, 1)
        for controller in controllers:
            with pytest.raises(OverloadedError):
                await (await triton.submit(controller, "rejected", 1))
        assert proxy.table.get_backlog("meanflow") == MAX_QUEUE
        await triton.release()
        assert last.result() == [0, 1] and set(triton.received_labels) == {"admitted"}
        assert gateway.table.get_backlog("meanflow") == 0

    asyncio.run(run_scenario())


def test_bulk_request_is_rejected_behind_other_process_requests(controllers):
    async def run_scenario():
        (proxy, gateway), triton = controllers, BlockedTriton()
        await triton.submit(proxy, "first bulk", 1, bulk=True)
        await triton.submit(gateway, "first normal", 1)
        second_bulk = await triton.submit(proxy, "second bulk", 1, bulk=True)
        await triton.submit(gateway, "second normal", 1)
        assert isinstance(second_bulk.exception(), OverloadedError)
        assert triton.received_labels == ["first bulk", "first normal", "second normal"]
        await triton.release()

    asyncio.run(run_scenario())


def test_canceled_request_is_dropped_if_waiting_and_counted_if_sent(controllers):
    async def run_scenario():
        (proxy, _), triton = controllers, BlockedTriton()
        tasks = [await triton.submit(proxy, label, 2) for label in range(5)]
        for task in tasks[1:4]:
            task.cancel()
        await asyncio.sleep(0.002)
        assert (triton.received_labels, proxy.table.get_backlog("meanflow")) == ([0, 1], 6)
        await triton.release()
        assert (triton.received_labels, proxy.table.get_backlog("meanflow")) == ([0, 1, 4], 0)

    asyncio.run(run_scenario())


@pytest.mark.parametrize("iteration_count", range(5))
def test_cancellation_during_handover_leaks_no_slot(controllers, iteration_count):
    async def run_scenario():
        (proxy, _), triton = controllers, BlockedTriton()
        tasks = [await triton.submit(proxy, label, 2) for label in range(4)]
        triton.release_event.set()
        for _ in range(iteration_count):
            await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await triton.release()
        assert proxy.table.get_backlog("meanflow") == 0
        triton = BlockedTriton()
        for label in range(5):
            await triton.submit(proxy, label, 1)
        assert triton.received_labels == [0, 1, 2, 3]
        await triton.release()

    asyncio.run(run_scenario())


def test_restarted_process_clears_only_its_own_count(controllers, memory):
    async def run_scenario():
        (proxy, gateway), triton = controllers, BlockedTriton()
        await triton.submit(proxy, "proxy", 2)
        await triton.submit(gateway, "gateway", 1)
        assert AdmissionController(memory, 0).table.get_backlog("meanflow") == 1

    asyncio.run(run_scenario())


def test_closed_queue_rejects_new_requests_and_completes_pending_ones(controllers, model_info):
    async def run_scenario():
        (proxy, gateway), triton = controllers, BlockedTriton()
        gateway.table.set_limits(model_info.model_copy(update={"name": "other"}), MAX_QUEUE)
        pending = [await triton.submit(proxy, label, 2) for label in range(3)]
        gateway.table.close_queue("meanflow")
        rejected = await triton.submit(proxy, "rejected", 1)
        await triton.submit(proxy, "other model", 1, name="other")
        await triton.release()
        assert isinstance(rejected.exception(), Unavailable)
        assert [task.result() for task in pending] == [[0]] * 3
        assert triton.received_labels == [0, 1, "other model", 2]

    asyncio.run(run_scenario())


def test_invalid_image_count_cannot_fill_queue(controllers):
    counts = [controllers[0].count_images("meanflow", count) for count in (2, 3, 2**40, 0, -5)]
    assert counts == [2, 1, 1, 1, 1]
