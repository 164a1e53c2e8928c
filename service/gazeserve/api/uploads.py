"""Reads request bodies into memory, within size limits and timeouts."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from gazeserve.api.dependencies import get_runtime
from gazeserve.api.upload_extraction import (
    extract_multipart_file,
    extract_upload,
    find_multipart_boundary,
    is_text,
    parse_json,
)
from gazeserve.errors import PayloadTooLarge, RequestTimeout
from gazeserve.media.containers import VideoBuffer, detect_container
from gazeserve.media.images import is_image
from gazeserve.serving.memory_budget import Reservation

MAX_JSON_BYTES = 1 << 20
MAX_INLINE_EXTRACT_BYTES = 256 << 10  # a larger body is decoded in a thread, off the event loop
MIN_UPLOAD_BYTES_PER_S = 32 << 10
TEXT_BODY_MEMORY_FACTOR = 6  # peak memory over body size, while JSON and base64 are decoded


async def read_body(request: Request, max_bytes: int) -> bytes:
    """Read the whole body. Raises `PayloadTooLarge` past `max_bytes` and `RequestTimeout` past `upload_timeout_s`."""
    _check_body_size(_get_content_length(request), max_bytes)
    timeout_s = get_runtime(request).settings.upload_timeout_s
    chunks = []
    size_bytes = 0
    try:
        async with asyncio.timeout(timeout_s):
            async for chunk in request.stream():
                size_bytes += len(chunk)
                _check_body_size(size_bytes, max_bytes)
                chunks.append(chunk)
    except TimeoutError:
        raise RequestTimeout(
            f"The request body did not arrive within {timeout_s:g} s (GAZESERVE_UPLOAD_TIMEOUT_S)."
        ) from None
    return b"".join(chunks)


async def read_image(request: Request, query_names: Collection[str]) -> bytes:
    """Return the encoded image from a raw, multipart, JSON or base64 body."""
    body = await read_body(request, get_runtime(request).settings.max_body_bytes)
    if is_image(body):
        return body
    content_type = request.headers.get("content-type", "")
    if len(body) <= MAX_INLINE_EXTRACT_BYTES:
        return extract_upload(body, content_type, "image", query_names)
    return await asyncio.to_thread(extract_upload, body, content_type, "image", query_names)


async def read_video(request: Request, query_names: Collection[str], reservation: Reservation) -> VideoBuffer:
    """Return the encoded video from a raw, multipart, JSON or base64 body.

    Resizes `reservation` to the memory in use. `Content-Length` is not reserved, since declaring it costs nothing.
    """
    reservation.client_key = get_client_key(request)
    body = await _read_video_body(request, reservation)
    if detect_container(body):
        return body
    if boundary := find_multipart_boundary(body, request.headers.get("content-type", "")):
        await asyncio.to_thread(extract_multipart_file, body, boundary, query_names)
    if detect_container(body) or not is_text(body):
        return body
    max_bytes = get_runtime(request).settings.max_body_bytes
    if len(body) > max_bytes:
        raise PayloadTooLarge(
            f"A JSON or base64 body may have {max_bytes:,} bytes (GAZESERVE_MAX_BODY_BYTES), got {len(body):,}."
            " Send the video raw or as multipart."
        )
    reservation.resize(TEXT_BODY_MEMORY_FACTOR * len(body))
    video = await asyncio.to_thread(extract_upload, bytes(body), "", "video", query_names)
    reservation.resize(len(video))
    return video


async def _read_video_body(request: Request, reservation: Reservation) -> bytearray:
    """Read a body with no overall timeout, as long as it sustains `MIN_UPLOAD_BYTES_PER_S`."""
    settings = get_runtime(request).settings
    _check_body_size(_get_content_length(request), settings.max_clip_bytes)
    loop = asyncio.get_running_loop()
    deadline_s = loop.time() + settings.upload_timeout_s
    body = bytearray()
    try:
        async with asyncio.timeout_at(deadline_s) as timeout, reservation.allow_eviction():
            async for chunk in request.stream():
                size_bytes = len(body) + len(chunk)
                _check_body_size(size_bytes, settings.max_clip_bytes)
                reservation.resize(size_bytes)
                body += chunk
                deadline_s = extend_upload_deadline(deadline_s, len(chunk), loop.time(), settings.upload_timeout_s)
                timeout.reschedule(deadline_s)
    except TimeoutError:
        raise RequestTimeout(
            f"The upload fell {settings.upload_timeout_s:g} s (GAZESERVE_UPLOAD_TIMEOUT_S) behind"
            f" the minimum rate of {MIN_UPLOAD_BYTES_PER_S:,} bytes per second."
        ) from None
    return body


def extend_upload_deadline(deadline_s: float, chunk_bytes: int, now_s: float, timeout_s: float) -> float:
    """Return `deadline_s` plus the time that `chunk_bytes` take at the minimum rate, at most `timeout_s` from now."""
    return min(deadline_s + chunk_bytes / MIN_UPLOAD_BYTES_PER_S, now_s + timeout_s)


def get_client_key(request: Request) -> str:
    """Return the request's session ID or, without one, its peer's address."""
    session_id = request.path_params.get("session_id") or request.query_params.get("session_id")
    return session_id or (request.client.host if request.client else "")


def _get_content_length(request: Request) -> int:
    return int(request.headers.get("content-length", 0))


def _check_body_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise PayloadTooLarge(f"The request body has at least {size_bytes:,} bytes; the limit is {max_bytes:,}.")


async def cancel_on_disconnect[Result](request: Request, awaitable: Awaitable[Result]) -> Result:
    """Await `awaitable`, or cancel it and raise `ClientDisconnect` if the client disconnects first.

    The request body must have been read completely.
    """

    async def expire_on_disconnect(cancel_scope: asyncio.Timeout) -> None:
        await request.receive()  # after the body, the only possible message is http.disconnect
        cancel_scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as cancel_scope:
            disconnect_task = asyncio.create_task(expire_on_disconnect(cancel_scope))
            try:
                return await awaitable
            finally:
                disconnect_task.cancel()
    except TimeoutError:
        raise ClientDisconnect from None


class RawRoute(APIRoute):
    """A route whose endpoint maps a `Request` to a `Response`. It skips FastAPI's dependency injection, for speed."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """Return the endpoint itself."""
        return self.endpoint


class JsonRoute(APIRoute):
    """A route that parses its body as JSON regardless of `Content-Type`, so that a plain `curl -d` works."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """Return FastAPI's handler, wrapped to read and parse the body within limits if the route has one."""
        handle_request = super().get_route_handler()

        async def handle_json_request(request: Request) -> Response:
            body = await read_body(request, MAX_JSON_BYTES)
            return await handle_request(_ParsedJsonRequest(request, body))

        return handle_json_request if self.body_field else handle_request


class _ParsedJsonRequest(Request):
    def __init__(self, request: Request, body: bytes) -> None:
        headers = [(name, value) for name, value in request.scope["headers"] if name != b"content-type"]
        headers.append((b"content-type", b"application/json"))
        super().__init__({**request.scope, "headers": headers})
        self._stripped_body = body.strip()
        self._parsed_body = parse_json(body) if self._stripped_body else None

    async def body(self) -> bytes:
        return self._stripped_body

    async def json(self) -> Any:
        return self._parsed_body
