"""Misbehaving clients of a loopback server, for the resilience benchmark and the tests."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from meanflow_serve.system.host import raise_open_file_limit
from support.harness import MEANFLOW_COMMAND

PARTIAL_REQUEST = b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Le"
COMPLETE_REQUEST = b"GET /health/live HTTP/1.1\r\nHost: x\r\n\r\n"
# The HTTP/2 connection preface and an empty SETTINGS frame, which a gRPC client sends first.
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"


def limit_open_files(
    max_open_files: int, command: Sequence[object] = MEANFLOW_COMMAND
) -> list[object]:
    """Returns `command`, wrapped to run with a hard RLIMIT_NOFILE of `max_open_files`."""
    return ["sh", "-c", f'ulimit -n {max_open_files} && exec "$@"', "sh", *command]


def open_connection(address: str) -> socket.socket:
    """Connects to 127.0.0.1 on the port of `address`, which is a URL or a gRPC address."""
    return socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), timeout=60)


@contextmanager
def open_idle_connections(address: str, count: int, initial_data: bytes = b"") -> Iterator[None]:
    """Opens `count` connections that send `initial_data` and stay idle until the context exits."""
    raise_open_file_limit(count + 1000)
    with ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(open_connection(address)).sendall(initial_data)
        yield


def read_until_eof(connection: socket.socket) -> bytes:
    """Returns all bytes received until the server closes or resets the connection."""
    content = bytearray()
    with suppress(ConnectionResetError):
        while chunk := connection.recv(2**16):
            content += chunk
    return bytes(content)
