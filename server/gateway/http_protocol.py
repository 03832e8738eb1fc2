"""Adds header size limits, a pipelining limit and timeouts to uvicorn's HTTP protocol."""

import asyncio
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from meanflow_serve.server.connections import CLIENT_TIMEOUT_SECONDS, ConnectionManager
from meanflow_serve.server.gateway.errors import build_error_response

MAX_CONNECTIONS = 4096  # per gateway process
MAX_HEADER_BYTES, MAX_HEADER_LINES = 32 * 1024, 256
MAX_PIPELINED_REQUESTS = 64
PARSE_CHUNK_BYTES = 1024  # the limits are checked after each chunk
LINGER_TIMEOUT_SECONDS = 1
TOO_MANY_HEADERS_MESSAGE = f"The headers exceed the limit of {MAX_HEADER_LINES} lines"


class LimitedHttpProtocol(HttpToolsProtocol):
    """One HTTP connection. It counts as idle unless a complete request awaits its response."""

    def __init__(self, connection_manager: ConnectionManager, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._connection_manager = connection_manager
        # Requests started, requests fully received, and responses completed.
        self._started_count = self._received_count = self._response_count = 0
        self._header_bytes = 0
        self._is_rejected = False
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._update_idle_state()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._connection_manager.mark_closed(self.transport)
        self._set_timer(None)

    def data_received(self, data: bytes | memoryview) -> None:
        for start in range(0, len(data), PARSE_CHUNK_BYTES):
            if self._is_rejected or self.transport.is_closing():
                return
            chunk = data[start : start + PARSE_CHUNK_BYTES]
            self._header_bytes += len(chunk)
            super().data_received(chunk)
            if self._header_bytes >= MAX_HEADER_BYTES:
                self._reject_request(
                    431, f"The headers exceed the limit of {MAX_HEADER_BYTES} bytes"
                )
            elif len(self.headers or ()) > MAX_HEADER_LINES:
                self._reject_request(431, TOO_MANY_HEADERS_MESSAGE)
            elif len(self.pipeline) > MAX_PIPELINED_REQUESTS:
                self.transport.abort()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._started_count += 1

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        if len(self.headers) > MAX_HEADER_LINES:
            self._reject_request(431, TOO_MANY_HEADERS_MESSAGE)
        if not self._is_rejected:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if not self._is_rejected:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        if not self._is_rejected:
            super().on_message_complete()
            self._received_count += 1
            self._update_idle_state()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._response_count += 1
        self._update_idle_state()

    def send_400_response(self, msg: str) -> None:
        self._reject_request(400, "The request is not valid HTTP, or lacks a Host header")

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update_idle_state()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._update_idle_state()

    def _update_idle_state(self) -> None:
        if self._is_rejected or self not in self.connections:
            return
        has_pending_request = self._received_count > self._response_count
        if has_pending_request and not (self.flow.write_paused or self.transport.is_closing()):
            self._connection_manager.mark_busy(self.transport)
            self._set_timer(None)
        else:
            self._connection_manager.mark_idle(self.transport, was_served=self._response_count > 0)
            self._set_timer(CLIENT_TIMEOUT_SECONDS)

    def _set_timer(self, timeout_seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        if timeout_seconds:
            unsent_bytes = self.transport.get_write_buffer_size()
            self._timer = self.loop.call_later(timeout_seconds, self._handle_timeout, unsent_bytes)

    def _handle_timeout(self, previous_unsent_bytes: int) -> None:
        unsent_bytes = self.transport.get_write_buffer_size()
        if 0 < unsent_bytes < previous_unsent_bytes:  # the client is reading over a slow link
            self._set_timer(CLIENT_TIMEOUT_SECONDS)
        elif self._started_count > self._response_count and not (unsent_bytes or self._is_rejected):
            self._reject_request(
                408, f"The complete request was not received within {CLIENT_TIMEOUT_SECONDS} s"
            )
        else:
            self.transport.abort()

    def _reject_request(self, status: int, message: str) -> None:
        """Sends an error response, then discards input until the connection closes.

        Closing immediately would send a TCP reset, and the client might lose the response.
        """
        if self._is_rejected or self.transport.is_closing():
            return
        self._is_rejected = True
        if self.cycle:  # prevent the application from sending a second response
            self.cycle.disconnected = True
        # With an earlier request pending, the client would read this error as its response.
        if self._received_count > self._response_count:
            return self.transport.abort()
        response = build_error_response(status, message, {"Connection": "close"})
        lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode()]
        lines += [b": ".join(header) for header in response.raw_headers]
        self.transport.write(b"\r\n".join([*lines, b"", response.body]))
        self.transport.write_eof()
        self._set_timer(LINGER_TIMEOUT_SECONDS)
