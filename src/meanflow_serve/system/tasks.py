"""asyncio helpers that leave no task running when they return."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from meanflow_serve.system.deadlines import CHECK_INTERVAL_SECONDS, Stopwatch

T = TypeVar("T")


async def run_periodically(
    interval_seconds: float, callback: Callable[[], Awaitable[None]]
) -> None:
    """Awaits `callback()` after each `interval_seconds`, until it raises or is canceled."""
    while True:
        await asyncio.sleep(interval_seconds)
        await callback()


async def sleep_excluding_suspend(seconds: float) -> None:
    """Sleeps for `seconds`, excluding any time during which the process is suspended."""
    stopwatch = Stopwatch()
    while (remaining_seconds := seconds - stopwatch.get_elapsed_seconds()) > 0:
        await asyncio.sleep(min(remaining_seconds, CHECK_INTERVAL_SECONDS / 4))


async def cancel_tasks(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancels `tasks`, and waits for them to finish."""
    canceled_tasks = [task for task in tasks if task.cancel()]
    await asyncio.gather(*canceled_tasks, return_exceptions=True)


async def run_until_first_completed(*awaitables: Awaitable[None]) -> None:
    """Runs `awaitables` until one completes, and cancels the rest. Re-raises its exception."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_tasks(tasks)
    await asyncio.gather(*done)


async def run_to_completion(coroutine: Coroutine[Any, Any, T]) -> T:
    """Awaits `coroutine` to completion even if canceled, since a thread cannot be interrupted."""
    task = asyncio.create_task(coroutine)
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])
