"""Server settings, and helpers for listening sockets and their addresses."""

import errno
import hashlib
import hmac
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from meanflow_serve.clients.connection import validate_api_key
from meanflow_serve.errors import MeanFlowError

# Time allowed for in-flight requests to finish at shutdown.
DRAIN_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class ServerSettings:
    host: str
    port: int
    grpc_port: int
    gateway: bool
    workers: int
    api_key: str | None = field(repr=False)
    # If None, max_queue and timeout are derived from the model's measured throughput.
    max_queue: int | None
    timeout: float | None
    cors_origin: Sequence[str] = ()
    root_path: str = ""  # empty, or a path with a leading slash and no trailing slash

    def __post_init__(self) -> None:
        validate_api_key(self.api_key)

    def is_key_valid(self, key: str) -> bool:
        """Compares `key` with the API key in constant time. Hashing also hides its length."""
        return self.api_key is None or hmac.compare_digest(_hash_key(key), _hash_key(self.api_key))


def normalize_origin(text: str) -> str:
    """Returns an origin in the form that browsers send, because CORS compares exact strings."""
    origin = text.lower().rstrip("/")
    if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin):
        raise MeanFlowError(
            "--cors-origin must be * or a scheme and host with no path, such as "
            f"https://example.com, not {text!r}."
        )
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def normalize_root_path(text: str) -> str:
    path = f"/{text.strip('/')}".rstrip("/")
    if not re.fullmatch(r"(/[A-Za-z0-9_~-][A-Za-z0-9_.~-]*)*", path):
        raise MeanFlowError(f"--root-path must be a URL path such as /images, not {text!r}.")
    return path


def _hash_key(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def open_listener(host: str, port: int, flag: str) -> socket.socket:
    """Returns a listening socket. Error messages name `flag`, the CLI option that set `port`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    is_dual_stack = host == "::" and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(
            (host, port), family=family, backlog=2048, dualstack_ipv6=is_dual_stack
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise MeanFlowError(
                f"Port {port} is already in use. Free it, or choose another with {flag}."
            ) from error
        raise MeanFlowError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and {flag}."
        ) from error


def bracket_ipv6_host(host: str) -> str:
    """Returns `host` as written in HOST:PORT, where an IPv6 address needs brackets."""
    return f"[{host}]" if ":" in host else host


def format_local_address(host: str, port: int) -> str:
    """Returns the HOST:PORT at which a local client reaches a server bound to `host`."""
    connect_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{bracket_ipv6_host(connect_host)}:{port}"
