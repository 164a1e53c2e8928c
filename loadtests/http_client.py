"""A minimal HTTP/1.1 client with little CPU overhead, since the load generator may share cores with the server."""

import asyncio
import os
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import SplitResult, urlsplit

import httptools

CONNECTION_LOST_STATUS = 0

Response = tuple[int, bytes]
"""The status code, or `CONNECTION_LOST_STATUS`, and the body."""


@dataclass(frozen=True)
class Endpoint:
    """The base URL of a server under test."""

    url: str

    @cached_property
    def url_parts(self) -> SplitResult:
        """The parsed URL, without a trailing slash."""
        return urlsplit(self.url.rstrip("/"))

    @cached_property
    def auth_headers(self) -> dict[str, str]:
        """The `Authorization` header for GAZESERVE_API_KEY, if that is set."""
        api_key = os.environ.get("GAZESERVE_API_KEY")
        return {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def encode_post(self, path: str, body: bytes = b"") -> bytes:
        """Serialize a POST request, so that it can be sent many times at no further cost."""
        return self.encode_request("POST", path, body, {"Content-Length": len(body), **self.auth_headers})

    def encode_request(self, method: str, path: str, body: bytes, headers: dict[str, object]) -> bytes:
        """Serialize a request with `Host` and `headers` only."""
        headers = {"Host": self.url_parts.netloc, **headers}
        request_line = f"{method} {self.url_parts.path}{path} HTTP/1.1"
        header_lines = [f"{name}: {value}" for name, value in headers.items()]
        return "\r\n".join([request_line, *header_lines, "", ""]).encode() + body

    async def open_connection(self) -> "HttpConnection":
        """Open a TCP connection, with TLS for an https URL."""
        uses_tls = self.url_parts.scheme == "https"
        port = self.url_parts.port or (443 if uses_tls else 80)
        loop = asyncio.get_running_loop()
        _, connection = await loop.create_connection(
            HttpConnection, self.url_parts.hostname, port, ssl=uses_tls or None
        )
        return connection


class HttpConnection(asyncio.Protocol):
    """A keep-alive connection with one request in flight at a time. It also receives httptools' callbacks."""

    transport: asyncio.Transport
    _response: asyncio.Future[Response] | None = None

    def send_request(self, request: bytes) -> asyncio.Future[Response]:
        """Write a serialized request, and return a future of its response."""
        self._response = asyncio.get_running_loop().create_future()
        self._body = b""
        self.transport.write(request)
        return self._response

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self._parser = httptools.HttpResponseParser(self)
        self._body = b""

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, chunk: bytes) -> None:
        self._body += chunk

    def on_message_complete(self) -> None:
        self._resolve_response(self._parser.get_status_code())
        if not self._parser.should_keep_alive():
            self.transport.close()

    def connection_lost(self, error: Exception | None) -> None:
        self._resolve_response(CONNECTION_LOST_STATUS)

    def _resolve_response(self, status: int) -> None:
        if self._response and not self._response.done():
            self._response.set_result((status, self._body))


class ConnectionPool:
    """An unbounded pool, with one connection per request in flight."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._idle_connections: list[HttpConnection] = []

    async def send_request(self, request: bytes) -> Response:
        """Send a serialized request on an idle or a new connection, and return its response."""
        idle_connections = self._idle_connections
        while idle_connections and idle_connections[-1].transport.is_closing():
            idle_connections.pop()
        try:
            connection = idle_connections.pop() if idle_connections else await self._endpoint.open_connection()
        except OSError:
            return CONNECTION_LOST_STATUS, b""
        response = await connection.send_request(request)
        idle_connections.append(connection)
        return response

    def close(self) -> None:
        """Close the idle connections."""
        for connection in self._idle_connections:
            connection.transport.close()
