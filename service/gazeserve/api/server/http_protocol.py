"""Uvicorn's HTTP protocol, with limits on header size, header time, pipelining, slow readers and connections."""

import asyncio
from http import HTTPStatus
from typing import Any, ClassVar

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gazeserve.api.errors import build_problem_response
from gazeserve.settings import Settings

MAX_HEAD_BYTES = 64 << 10
HEAD_TOO_LARGE_ERROR = (431, f"The request's URL and headers exceed the limit of {MAX_HEAD_BYTES:,} bytes.")
MAX_PIPELINED_REQUESTS = 64
HEADER_OVERHEAD_BYTES = len(": \r\n")


class LimitedHttpProtocol(HttpToolsProtocol):
    """One HTTP connection. It is idle while none of its requests is being handled.

    At `max_connections`, the connection that has been idle longest is evicted.
    """

    _idle_connections: ClassVar[dict[LimitedHttpProtocol, None]] = {}  # an ordered set, longest idle first

    def __init__(self, settings: Settings, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._header_timeout_s = settings.header_timeout_s
        self._max_connections = settings.max_connections
        self._is_reading_request = False
        self._is_reading_head = False
        self._bytes_without_body = 0
        """Bytes received since the last body chunk or complete head, which bounds heads and trailers."""
        self._header_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Start the header timeout, and enforce the connection limit."""
        super().connection_made(transport)
        self._idle_connections[self] = None
        self._start_header_timer()
        if len(self.connections) > self._max_connections:
            next(iter(self._idle_connections))._evict_connection()

    def connection_lost(self, exc: Exception | None) -> None:
        """Cancel the connection's timers."""
        self._mark_active()
        super().connection_lost(exc)
        self.resume_writing()

    def data_received(self, data: bytes | memoryview) -> None:
        """Parse `data`, enforce the head size limit, and restart an idle connection's timeout."""
        if self.parser is None:  # the connection is lost
            return
        self._unset_keepalive_if_required()
        while data:
            self._bytes_without_body += len(data)
            data = self._feed_parser(data)
        if self._bytes_without_body > MAX_HEAD_BYTES:
            self._reject_and_close(*HEAD_TOO_LARGE_ERROR)
        elif self in self._idle_connections:
            if self._is_reading_request:  # a partial head, or the remaining body of a rejected request
                self._start_header_timer()
            else:
                self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def on_message_begin(self) -> None:
        """Note that a request has started."""
        self._is_reading_request = True
        self._is_reading_head = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        """Dispatch the request if it is within the limits. An exception stops the parser."""
        if self._bytes_without_body > MAX_HEAD_BYTES and self._count_head_bytes() > MAX_HEAD_BYTES:
            self._reject_and_close(*HEAD_TOO_LARGE_ERROR)
            raise ValueError(f"the request head exceeds {MAX_HEAD_BYTES} bytes")
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            self.transport.abort()
            raise ValueError(f"more than {MAX_PIPELINED_REQUESTS} pipelined requests")
        if self.parser.should_upgrade() and not self._should_upgrade():
            return  # _decline_upgrade parses this request again
        self._is_reading_head = False
        self._bytes_without_body = 0
        self._mark_active()
        self.scope["state"]["draining"] = self.server_state.lame_duck
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        """Pass a body chunk to the application."""
        self._bytes_without_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        """Note that the request has been read completely."""
        if self._is_reading_head:  # _decline_upgrade parses this request again
            return
        self._is_reading_request = False
        self._cancel_header_timer()
        super().on_message_complete()

    def on_response_complete(self) -> None:
        """Mark the connection idle, unless a pipelined request is waiting."""
        if not self.pipeline and self in self.connections:
            self._idle_connections[self] = None
        super().on_response_complete()

    def pause_writing(self) -> None:
        """Start a timeout for a client that does not read its response."""
        super().pause_writing()
        self._write_timer = self.loop.call_later(self.timeout_keep_alive, self.transport.abort)

    def resume_writing(self) -> None:
        """Cancel the timeout that `pause_writing` started."""
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def _feed_parser(self, data: bytes | memoryview) -> bytes:
        """Parse `data`, and return the bytes that must be parsed again after a declined upgrade."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._reject_invalid_request(str(error.__context__ or error))  # the context is a callback's exception
        except httptools.HttpParserUpgrade as upgrade:
            if self._should_upgrade():
                self.handle_websocket_upgrade()
            elif self.parser.get_method() == b"CONNECT":
                self._reject_invalid_request("CONNECT is not supported")
            else:
                body_offset = upgrade.args[0]
                return self._decline_upgrade() + data[body_offset:]
        return b""

    def _decline_upgrade(self) -> bytes:
        """Reset the parser, and return the request's head without its `Upgrade` header.

        Java's HttpClient and `curl --http2` offer an h2c upgrade. httptools does not parse the body of such a
        request, so uvicorn would pass an empty body to the application.
        """
        http_version = self.parser.get_http_version().encode()
        request_line = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, http_version)
        header_lines = [b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn configures its parser
        self._bytes_without_body = 0
        return b"\r\n".join([request_line, *header_lines, b"", b""])

    def _count_head_bytes(self) -> int:
        return len(self.url) + sum(len(name) + len(value) + HEADER_OVERHEAD_BYTES for name, value in self.headers)

    def _start_header_timer(self) -> None:
        if self._header_timer is None:
            self._header_timer = self.loop.call_later(self._header_timeout_s, self._handle_header_timeout)

    def _cancel_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None

    def _mark_active(self) -> None:
        """Exempt the connection from eviction and from the header timeout."""
        self._idle_connections.pop(self, None)
        self._cancel_header_timer()

    def _handle_header_timeout(self) -> None:
        if self._is_reading_head:
            timeout_s = self._header_timeout_s
            detail = f"The request headers did not arrive within {timeout_s:g} s (GAZESERVE_HEADER_TIMEOUT_S)."
            self._reject_and_close(408, detail)
        self.transport.close()

    def _evict_connection(self) -> None:
        self._mark_active()
        if self.transport.get_write_buffer_size():
            self.transport.abort()
        elif self.cycle is None:  # no request yet
            limit = self._max_connections
            detail = f"This process has reached its limit of {limit} connections (GAZESERVE_MAX_CONNECTIONS)."
            self._reject_and_close(503, detail)
        else:
            self.transport.close()

    def _reject_invalid_request(self, reason: str) -> None:
        detail = f"Invalid HTTP/1.1 request: {reason:.100}. The service itself supports neither TLS nor HTTP/2."
        self._reject_and_close(400, detail)

    def _reject_and_close(self, status: int, detail: str) -> None:
        if self.transport.is_closing():
            return
        self.app_state["runtime"].metrics.record_rejection("connection", status, detail)
        response = build_problem_response(status, detail, {"Connection": "close"})
        status_line = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode()
        header_lines = [b": ".join(header) for header in response.raw_headers]
        self.transport.write(b"\r\n".join([status_line, *header_lines, b"", response.body]))
        self.transport.close()
