"""Runs the gateway on uvicorn, in this process or in workers that share one listening socket."""

import asyncio
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import uvicorn

from meanflow_serve.errors import MeanFlowError
from meanflow_serve.server.admission import FIRST_GATEWAY_PROCESS_INDEX
from meanflow_serve.server.connections import ConnectionManager
from meanflow_serve.server.gateway.http_protocol import MAX_CONNECTIONS, LimitedHttpProtocol
from meanflow_serve.server.gateway.middleware import add_middleware
from meanflow_serve.server.gateway.routes import create_app
from meanflow_serve.server.gateway.routing import GatewayPool
from meanflow_serve.server.settings import DRAIN_TIMEOUT_SECONDS, ServerSettings
from meanflow_serve.server.signals import run_until_signal
from meanflow_serve.system.host import retain_freed_memory
from meanflow_serve.system.processes import run_in_child, run_with_restarts
from meanflow_serve.system.tasks import run_until_first_completed

# Takes the index of its process in the backlog table. It must be picklable, for the workers.
PoolFactory = Callable[[int], GatewayPool]


class _UvicornServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `run_until_signal` installs the signal handlers


async def run_gateway(
    create_pool: PoolFactory,
    settings: ServerSettings,
    listener: socket.socket,
    worker_index: int = 0,
) -> None:
    """Serves HTTP in this process. On cancellation, drains in-flight requests first."""
    retain_freed_memory()  # each image is copied through several large buffers
    async with create_pool(FIRST_GATEWAY_PROCESS_INDEX + worker_index).watch_replicas() as pool:
        config = uvicorn.Config(
            add_middleware(create_app(pool, settings), settings),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=DRAIN_TIMEOUT_SECONDS,
        )
        server, connection_manager = _UvicornServer(config), ConnectionManager(MAX_CONNECTIONS)
        uvicorn_arguments = {"config": config, "server_state": server.server_state, "app_state": {}}
        # uvicorn gets no socket, because `connection_manager` accepts the connections.
        server_task = asyncio.create_task(server.serve(sockets=[]))
        try:
            await connection_manager.accept_connections(
                listener, partial(LimitedHttpProtocol, connection_manager, **uvicorn_arguments)
            )
        finally:
            server.should_exit = True
            await server_task


async def run_workers(
    create_pool: PoolFactory,
    settings: ServerSettings,
    listener: socket.socket,
    create_metrics_directory: Callable[[], Path],
    inherited_descriptors: Sequence[int],
) -> None:
    """Serves HTTP in `settings.workers` processes, which share one metrics directory."""

    async def run_worker(index: int) -> None:
        await run_in_child(
            partial(_run_worker_process, create_pool, settings, listener.fileno(), index),
            "A gateway worker",
            stop_timeout_seconds=DRAIN_TIMEOUT_SECONDS + 2,
            env=os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(create_metrics_directory())},
            pass_fds=[listener.fileno(), *inherited_descriptors],
        )
        raise MeanFlowError("A gateway worker was stopped.")

    await run_until_first_completed(
        *(
            run_with_restarts(partial(run_worker, index), "Starting another process.")
            for index in range(settings.workers)
        )
    )


def _run_worker_process(
    create_pool: PoolFactory, settings: ServerSettings, listener_fd: int, index: int
) -> None:
    run_until_signal(run_gateway(create_pool, settings, socket.socket(fileno=listener_fd), index))
