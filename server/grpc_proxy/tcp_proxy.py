"""Forwards bytes between the public gRPC port and the proxy's gRPC server.

At its connection limit, gRPC's listener can only reject new connections, so idle ones could lock
clients out. The gRPC server therefore listens on a Unix socket, and TCP is accepted here.
"""

import asyncio
import secrets
import socket
from itertools import count

from meanflow_serve.server.connections import CLIENT_TIMEOUT_SECONDS, ConnectionManager

MAX_CONNECTIONS = 1024
FDS_PER_CONNECTION = 3  # the client socket and both ends of the upstream connection


class TcpProxy:
    """Owns the gRPC port's connections. Its Unix sockets are abstract, so they leave no files."""

    def __init__(self) -> None:
        self.connection_manager = ConnectionManager(MAX_CONNECTIONS, FDS_PER_CONNECTION)
        self._socket_name, self._connection_ids = f"meanflow-{secrets.token_hex(8)}", count()
        self.server_address = f"unix-abstract:{self._socket_name}"
        self.clients: dict[str, _ClientProtocol] = {}  # keyed by gRPC's `context.peer()`

    async def accept_connections(self, listener: socket.socket) -> None:
        await self.connection_manager.accept_connections(listener, lambda: _ClientProtocol(self))

    def connect_upstream(self) -> tuple[socket.socket, str]:
        """Connects to the gRPC server. Returns the socket and the peer name the server sees."""
        upstream_socket = socket.socket(socket.AF_UNIX)
        name = f"{self._socket_name}-{next(self._connection_ids)}"
        upstream_socket.setblocking(False)
        upstream_socket.bind(f"\0{name}")
        upstream_socket.connect(f"\0{self._socket_name}")
        return upstream_socket, f"unix-abstract:{name}"

    def adjust_pending_count(self, peer: str, delta: int) -> None:
        """Adds `delta` to a connection's pending request count. Only at 0 is it evictable."""
        if client := self.clients.get(peer):
            client.pending_count += delta
            if client.pending_count:
                self.connection_manager.mark_busy(client.transport)
            else:
                self.connection_manager.mark_idle(client.transport, was_served=True)


class _ForwardingProtocol(asyncio.Protocol):
    """Copies received bytes to `destination`, with backpressure in both directions."""

    transport: asyncio.Transport
    destination: asyncio.Transport | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        if self.destination and not self.destination.is_closing():
            self.destination.write(data)

    def pause_writing(self) -> None:
        if self.destination:
            self.destination.pause_reading()

    def resume_writing(self) -> None:
        if self.destination:
            self.destination.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.destination:
            self.destination.close()  # waits for the buffer to flush, which may never happen
            if self.destination.get_write_buffer_size():
                asyncio.get_running_loop().call_later(
                    CLIENT_TIMEOUT_SECONDS, self.destination.abort
                )


class _ClientProtocol(_ForwardingProtocol):
    """A client connection. It connects upstream on the first byte, so idle clients are cheap."""

    def __init__(self, proxy: TcpProxy) -> None:
        self._proxy, self._peer, self.pending_count = proxy, "", 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._proxy.connection_manager.mark_idle(transport, was_served=False)
        self._first_byte_timer = asyncio.get_running_loop().call_later(
            CLIENT_TIMEOUT_SECONDS, transport.abort
        )

    def data_received(self, data: bytes) -> None:
        if self.destination:
            return super().data_received(data)
        self._first_byte_timer.cancel()  # the gRPC server's timeouts apply from now on
        self.transport.pause_reading()
        self._connect_task = asyncio.create_task(self._connect_upstream(data))

    async def _connect_upstream(self, initial_data: bytes) -> None:
        upstream_protocol = _ForwardingProtocol()
        upstream_protocol.destination = self.transport
        try:
            upstream_socket, self._peer = self._proxy.connect_upstream()
            loop = asyncio.get_running_loop()
            self.destination, _ = await loop.create_unix_connection(
                lambda: upstream_protocol, sock=upstream_socket
            )
        except OSError:
            return self.transport.abort()
        if self.transport.is_closing():
            return self.destination.abort()
        self._proxy.clients[self._peer] = self
        self.transport.resume_reading()
        super().data_received(initial_data)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._first_byte_timer.cancel()
        self._proxy.clients.pop(self._peer, None)
        self._proxy.connection_manager.mark_closed(self.transport)
