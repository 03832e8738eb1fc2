"""Runs the gRPC proxy in a separate process, so that gRPC and HTTP never block each other."""

import asyncio
from functools import partial

import grpc

from meanflow_serve.clients.connection import CHANNEL_OPTIONS
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.server.admission import (
    PROXY_PROCESS_INDEX,
    AdmissionController,
    BacklogMemory,
)
from meanflow_serve.server.connections import CLIENT_TIMEOUT_SECONDS
from meanflow_serve.server.grpc_proxy.handlers import ProxyRpcHandler
from meanflow_serve.server.grpc_proxy.tcp_proxy import TcpProxy
from meanflow_serve.server.settings import ServerSettings, open_listener
from meanflow_serve.server.signals import run_until_signal
from meanflow_serve.system.host import retain_freed_memory
from meanflow_serve.system.processes import run_in_child, run_with_restarts

PROCESS_DESCRIPTION = "The gRPC proxy"
MAX_MESSAGE_BYTES = 128 * 1024  # twice the size of a request for 4,096 images, the max_batch limit
MAX_HEADER_BYTES = 16 * 1024
IDLE_TIMEOUT_SECONDS = 60
KEEPALIVE_INTERVAL_SECONDS = 30
# The proxy stops after Triton, so it only needs to flush responses that are already in transit.
STOP_TIMEOUT_SECONDS = 2
SERVER_OPTIONS = [
    ("grpc.enable_channelz", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_metadata_size", MAX_HEADER_BYTES),
    ("grpc.absolute_max_metadata_size", MAX_HEADER_BYTES),
    ("grpc.server_handshake_timeout_ms", 1000 * CLIENT_TIMEOUT_SECONDS),
    ("grpc.max_connection_idle_ms", 1000 * IDLE_TIMEOUT_SECONDS),
    # BDP probing would grow the flow-control window, and with it a client's unread buffered data.
    ("grpc.http2.bdp_probe", 0),
    # Keepalive pings release the buffered responses of a client that has stopped reading.
    ("grpc.keepalive_time_ms", 1000 * KEEPALIVE_INTERVAL_SECONDS),
    ("grpc.keepalive_timeout_ms", 1000 * KEEPALIVE_INTERVAL_SECONDS),
    ("grpc.http2.ping_timeout_ms", 1000 * KEEPALIVE_INTERVAL_SECONDS),
    # meanflow_serve.clients sends keepalive pings while it waits for a slow request.
    ("grpc.http2.max_ping_strikes", 0),
]
# Clients retry on their own, so disabling retries here saves per-call overhead.
TRITON_CHANNEL_OPTIONS = [*CHANNEL_OPTIONS, ("grpc.enable_retries", 0), ("grpc.enable_channelz", 0)]


async def run_grpc_proxy(
    triton_socket: str, settings: ServerSettings, backlog_memory: BacklogMemory
) -> None:
    """Runs the proxy process and restarts it on failure. The port opens once Triton listens."""

    async def run_process() -> None:
        await run_in_child(
            partial(_run_proxy_process, triton_socket, settings, backlog_memory),
            PROCESS_DESCRIPTION,
            STOP_TIMEOUT_SECONDS + 2,
            pass_fds=[backlog_memory.descriptor],
        )
        raise MeanFlowError(f"{PROCESS_DESCRIPTION} was stopped.")

    await run_with_restarts(run_process, "Starting another process.")


def _run_proxy_process(
    triton_socket: str, settings: ServerSettings, backlog_memory: BacklogMemory
) -> None:
    retain_freed_memory()  # each response is copied through several large buffers
    run_until_signal(_serve_grpc(triton_socket, settings, backlog_memory))


async def _serve_grpc(
    triton_socket: str, settings: ServerSettings, backlog_memory: BacklogMemory
) -> None:
    tcp_proxy, admission = TcpProxy(), AdmissionController(backlog_memory, PROXY_PROCESS_INDEX)
    async with grpc.aio.insecure_channel(triton_socket, TRITON_CHANNEL_OPTIONS) as triton_channel:
        await triton_channel.channel_ready()
        handler = ProxyRpcHandler(triton_channel, triton_socket, settings, tcp_proxy, admission)
        server = grpc.aio.server(handlers=[handler], options=SERVER_OPTIONS)
        server.add_insecure_port(tcp_proxy.server_address)
        await server.start()
        try:
            await tcp_proxy.accept_connections(
                open_listener(settings.host, settings.grpc_port, "--grpc-port")
            )
        finally:
            await server.stop(STOP_TIMEOUT_SECONDS)
            for _ in range(100):  # wait up to 1 s for the TCP proxy to flush
                if tcp_proxy.clients:
                    await asyncio.sleep(0.01)
