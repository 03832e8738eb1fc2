"""The accept loop and connection limit of the HTTP and gRPC ports.

At the limit, an idle connection is evicted to admit a new one. Rejecting new connections instead
would let idle sockets lock every client out.
"""

import asyncio
import socket
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from meanflow_serve.system import host

# Time allowed for a client to send a complete request, or to resume reading a response.
CLIENT_TIMEOUT_SECONDS = 10
# A connection has at least this long to send a request before it can be evicted.
MIN_IDLE_SECONDS = 0.1
ACCEPT_BATCH_SIZE = 32  # connections accepted before yielding to the event loop
# File descriptors reserved for the rest of the process and for connections still closing.
RESERVED_FD_COUNT = 192
RETRY_INTERVAL_SECONDS = 0.01


class ConnectionManager:
    """Tracks one port's connections in one process. Each protocol reports its own state."""

    def __init__(self, max_connections: int, fds_per_connection: int = 1) -> None:
        fd_limit = host.raise_open_file_limit(
            max_connections * fds_per_connection + RESERVED_FD_COUNT
        )
        self.max_connections = max(
            ACCEPT_BATCH_SIZE,
            min(max_connections, (fd_limit - RESERVED_FD_COUNT) // fds_per_connection),
        )
        self._transports: set[asyncio.BaseTransport] = set()
        self._setup_tasks: set[asyncio.Task[None]] = set()
        # When each connection became idle, oldest first, indexed by `was_served`. Separate groups
        # keep a flood of new connections from evicting those that have already been served.
        self._idle_since: tuple[OrderedDict[asyncio.Transport, float], ...] = (
            OrderedDict(),
            OrderedDict(),
        )

    def mark_idle(self, transport: asyncio.Transport, was_served: bool) -> None:
        """Marks a connection as having no request in progress, which makes it evictable."""
        self.mark_busy(transport)
        self._idle_since[was_served][transport] = time.monotonic()

    def mark_busy(self, transport: asyncio.Transport) -> None:
        """Marks a connection as waiting for a response, which protects it from eviction."""
        self.mark_closed(transport)
        self._transports.add(transport)

    def mark_closed(self, transport: asyncio.Transport) -> None:
        self._transports.discard(transport)
        for group in self._idle_since:
            group.pop(transport, None)

    async def accept_connections(
        self, listener: socket.socket, protocol_factory: Callable[[], asyncio.Protocol]
    ) -> None:
        """Attaches a protocol to each new connection until canceled, then closes `listener`."""
        with listener:
            listener.setblocking(False)
            for accepted_count in count(1):
                client_socket = await _accept_client(listener)
                while (
                    len(self._transports) + len(self._setup_tasks) >= self.max_connections
                    and not self._evict_idle_connection()
                ):
                    await asyncio.sleep(RETRY_INTERVAL_SECONDS)
                self._setup_tasks.add(
                    task := asyncio.create_task(_attach_protocol(client_socket, protocol_factory))
                )
                task.add_done_callback(self._setup_tasks.discard)
                if accepted_count % ACCEPT_BATCH_SIZE == 0:
                    await asyncio.sleep(0)

    def _evict_idle_connection(self) -> bool:
        """Closes the longest-idle connection of the larger group. Returns whether it closed one."""
        for transport, idle_since in max(self._idle_since, key=len).items():
            if time.monotonic() - idle_since < MIN_IDLE_SECONDS:
                break
            self.mark_closed(transport)
            transport.abort()
            return True
        return False


async def _accept_client(listener: socket.socket) -> socket.socket:
    while True:
        try:
            # Try a direct accept first: sock_accept yields one connection per loop iteration.
            with suppress(BlockingIOError):
                return listener.accept()[0]
            return (await asyncio.get_running_loop().sock_accept(listener))[0]
        except OSError:  # the client already disconnected, or file descriptors are exhausted
            await asyncio.sleep(RETRY_INTERVAL_SECONDS)


async def _attach_protocol(
    client_socket: socket.socket, protocol_factory: Callable[[], asyncio.Protocol]
) -> None:
    try:
        client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        await asyncio.get_running_loop().connect_accepted_socket(protocol_factory, client_socket)
    except OSError:
        client_socket.close()
