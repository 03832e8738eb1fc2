"""`meanflow serve`: assigns models to devices, starts Triton, then serves gRPC and HTTP."""

import asyncio
import ipaddress
import logging
import os
import socket
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from pathlib import Path

from meanflow_serve.checkpoints.overrides import Overrides
from meanflow_serve.clients.connection import Connection
from meanflow_serve.errors import MeanFlowError, Unavailable, summarize_error
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.server.admission import BacklogMemory, BacklogTable, create_backlog_memory
from meanflow_serve.server.gateway.routing import GatewayPool, LocalTriton
from meanflow_serve.server.gateway.workers import PoolFactory, run_gateway, run_workers
from meanflow_serve.server.grpc_proxy.process import run_grpc_proxy
from meanflow_serve.server.settings import ServerSettings, format_local_address, open_listener
from meanflow_serve.server.signals import run_until_signal
from meanflow_serve.server.triton import placement
from meanflow_serve.server.triton.cleanup import (
    create_private_directory,
    reserve_private_directories,
)
from meanflow_serve.server.triton.directories import TritonDirectories, create_triton_directories
from meanflow_serve.server.triton.installation import TritonInstallation
from meanflow_serve.server.triton.smoke_check import EngineRejectedError
from meanflow_serve.server.triton.supervisor import TritonSupervisor, supervise_triton
from meanflow_serve.system import cache_entries
from meanflow_serve.system.host import SHARED_MEMORY_DIRECTORY
from meanflow_serve.system.processes import run_in_child
from meanflow_serve.system.tasks import cancel_tasks, run_until_first_completed

log = logging.getLogger(__name__)

REMOTE_TRITON_TIMEOUT_SECONDS = 30  # a standalone gateway's wait for its first ready replica
GRPC_PROXY_TIMEOUT_SECONDS = 120
GRPC_PROXY_POLL_INTERVAL_SECONDS = 0.02


def serve(
    source: str | None, options: ExportOptions, overrides: Overrides, settings: ServerSettings
) -> None:
    """Serves the checkpoint or model repository `source` until a stop signal arrives."""
    run_until_signal(ServerLauncher(source, options, overrides, settings).run())


class ServerLauncher:
    """Starts Triton, the gRPC proxy and the gateway in order, and stops them in reverse."""

    def __init__(
        self,
        source: str | None,
        options: ExportOptions,
        overrides: Overrides,
        settings: ServerSettings,
    ) -> None:
        """Validates the installation, ports and options, so that errors precede the slow export."""
        self._settings, self._device = settings, options.device
        self._installation = TritonInstallation.find()
        self._check_ports()
        if options.device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Triton allocates memory on every visible GPU
        self._repository = placement.find_repository(source)
        defaults = ExportOptions(device=options.device), Overrides()
        if self._repository and (options, overrides) != defaults:
            raise MeanFlowError(
                f"{source} is already exported, so --device is the only export option that "
                "applies. Pass the others to `meanflow export`."
            )
        self._compute_placements = (
            partial(placement.place_repository, self._repository, options.device)
            if self._repository
            else partial(placement.place_checkpoint, source, options, overrides)
        )
        self._rejections: dict[placement.Placement, EngineRejectedError] = {}
        self._exit_stack = AsyncExitStack()

    async def run(self) -> None:
        """Serves until canceled, or until a component fails and cannot be restarted."""
        async with self._exit_stack as stack:
            directories = stack.enter_context(create_triton_directories())
            backlog_memory = stack.enter_context(create_backlog_memory(self._settings.workers))
            # The proxy starts first and stops last: it forwards responses while Triton drains.
            proxy = asyncio.create_task(
                run_grpc_proxy(directories.socket_address, self._settings, backlog_memory)
            )
            stack.push_async_callback(cancel_tasks, [proxy])
            supervisor = await self._start_triton(directories, BacklogTable(backlog_memory))
            await run_until_first_completed(
                self._supervise_triton(supervisor),
                self._serve_clients(directories, backlog_memory),
                asyncio.shield(proxy),
            )

    def _check_ports(self) -> None:
        settings = self._settings
        if settings.gateway:
            if settings.port == settings.grpc_port:
                raise MeanFlowError(
                    f"--port and --grpc-port are both {settings.port}. They must differ."
                )
            open_listener(settings.host, settings.port, "--port").close()
        _check_port(settings, settings.grpc_port, "--grpc-port")

    def _get_rejection_reasons(self) -> placement.RejectionReasons:
        return {
            rejected.model.ensemble_directory: summarize_error(error)
            for rejected, error in self._rejections.items()
        }

    async def _place_models(self) -> list[placement.Placement]:
        """Computes the placements in a child process, so that an export's memory is released.

        Their cache entries stay locked until shutdown, because a Triton restart copies them again.
        """
        compute_placements = partial(self._compute_placements, self._get_rejection_reasons())
        receiver, sender = socket.socketpair()
        with receiver, sender:
            placements = await run_in_child(
                partial(cache_entries.call_and_send_locks, compute_placements, sender.fileno()),
                "The export",
                pass_fds=[sender.fileno()],
            )
            for placed in placements:
                for path in (placed.model.ensemble_directory, *(placed.plan or ())[:1]):
                    self._exit_stack.enter_context(cache_entries.lock_entry(path))
        return placements

    async def _start_triton(
        self, directories: TritonDirectories, backlog: BacklogTable
    ) -> TritonSupervisor:
        """Starts Triton. If it rejects an engine, retries with the next choice of `auto`."""
        while True:
            placements = await self._place_models()
            for repeated in self._rejections.keys() & placements:  # no alternative remains
                raise self._rejections[repeated]
            log.info("Starting Triton.")
            try:
                return await self._exit_stack.enter_async_context(
                    supervise_triton(
                        self._installation, directories, placements, self._settings, backlog
                    )
                )
            except EngineRejectedError as error:
                self._rejections[error.placement] = error

    async def _supervise_triton(self, supervisor: TritonSupervisor) -> None:
        """Logs the served models, then restarts Triton on failure and applies live updates."""
        for staged_model in supervisor.live_models.values():
            log.info("%s", staged_model.info)
        place_model = partial(
            placement.place_model,
            device=self._device,
            rejection_reasons=self._get_rejection_reasons(),
        )
        await supervisor.run(self._repository, place_model)

    async def _serve_clients(
        self, directories: TritonDirectories, backlog_memory: BacklogMemory
    ) -> None:
        """Waits for the gRPC proxy, prints the "Ready:" line, and runs the gateway if enabled."""
        grpc_address = format_local_address(self._settings.host, self._settings.grpc_port)
        await _wait_for_grpc_proxy(grpc_address, self._settings.api_key)
        if self._settings.gateway:
            local = LocalTriton(
                directories.socket_address, backlog_memory, directories.failed_updates_directory
            )
            create_pool = partial(GatewayPool, [grpc_address], None, None, local)
            await _serve_http(
                create_pool, [grpc_address], self._settings, [backlog_memory.descriptor]
            )
        else:
            print(f"Ready: gRPC on {grpc_address}", flush=True)
            await asyncio.Future()


def serve_gateway(triton_addresses: list[str], settings: ServerSettings) -> None:
    """Runs a standalone gateway for the Triton servers at `triton_addresses`."""
    _check_port(settings, settings.port, "--port")
    run_until_signal(_run_standalone_gateway(triton_addresses, settings))


async def _run_standalone_gateway(triton_addresses: list[str], settings: ServerSettings) -> None:
    create_pool = partial(GatewayPool, triton_addresses, settings.api_key, settings.max_queue, None)
    async with create_pool().watch_replicas() as pool:
        log.info("Waiting for Triton at %s.", ", ".join(triton_addresses))
        try:
            replicas = await pool.wait_for_ready_replicas(REMOTE_TRITON_TIMEOUT_SECONDS)
        except Unavailable as error:
            raise MeanFlowError(
                f"No Triton is ready at {', '.join(triton_addresses)}. "
                "Set --triton to the HOST:PORT of its gRPC port."
            ) from error
        for info in replicas[0].models.values():
            log.info("%s", info)
    await _serve_http(create_pool, triton_addresses, settings)


def _check_port(settings: ServerSettings, port: int, flag: str) -> None:
    """Raises if `port` cannot be bound. Warns if it is exposed without an API key."""
    with open_listener(settings.host, port, flag) as listener:
        if not (settings.api_key or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
            log.warning("Listening on %s without authentication. See --api-key.", settings.host)


async def _wait_for_grpc_proxy(grpc_address: str, api_key: str | None) -> None:
    """Polls until a call through the gRPC proxy reaches Triton."""
    async with aclosing(Connection(grpc_address, api_key)) as connection:
        for _ in range(int(GRPC_PROXY_TIMEOUT_SECONDS / GRPC_PROXY_POLL_INTERVAL_SECONDS)):
            with suppress(Unavailable):
                await connection.get_repository_index()
                return
            await asyncio.sleep(GRPC_PROXY_POLL_INTERVAL_SECONDS)
    raise MeanFlowError(
        f"The gRPC port at {grpc_address} does not respond. Check --host and the firewall."
    )


async def _serve_http(
    create_pool: PoolFactory,
    triton_addresses: list[str],
    settings: ServerSettings,
    inherited_descriptors: Sequence[int] = (),
) -> None:
    with open_listener(settings.host, settings.port, "--port") as listener:
        url = f"http://{format_local_address(settings.host, settings.port)}"
        print(f"Ready: {url} (gRPC on {', '.join(triton_addresses)})", flush=True)
        if settings.workers == 1:
            return await run_gateway(create_pool, settings, listener)
        # Workers memory-map their metrics files. Shared memory is unaffected by a full disk.
        parent_directory = (
            SHARED_MEMORY_DIRECTORY
            if SHARED_MEMORY_DIRECTORY.is_dir()
            else Path(tempfile.gettempdir())
        )
        with reserve_private_directories(parent_directory) as [metrics_directory]:
            await run_workers(
                create_pool,
                settings,
                listener,
                partial(create_private_directory, metrics_directory),
                inherited_descriptors,
            )
