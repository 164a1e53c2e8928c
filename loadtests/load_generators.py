"""Closed-loop and open-loop load generators, for HTTP and WebSocket.

An open-loop request's latency counts from its scheduled time, which avoids coordinated omission.
"""

import asyncio
import itertools
import json
import math
import time
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache

from pydantic_core import from_json
from websockets.asyncio.client import ClientConnection, connect
from websockets.frames import Frame, Opcode

from gazeserve.client.frame_encoding import encode_frame
from gazeserve.media.image_structure import END_OF_IMAGE
from gazeserve.media.images import decode_image
from gazeserve.schemas.frame_crop import FrameCrop
from gazeserve.schemas.stream_messages import CropRequest, FrameMetadata
from loadtests.http_client import ConnectionPool, Endpoint

DRAIN_TIMEOUT_S = 1.0
MAX_CACHED_CROPS = 2048
MAX_BURST_SIZE = 16  # overdue requests that are started without yielding to the event loop


@dataclass
class LoadResult:
    """The latencies and failure counts of one run."""

    success_latencies_s: array = field(default_factory=lambda: array("f"))
    rejection_latencies_s: array = field(default_factory=lambda: array("f"))
    dropped_count: int = 0
    failure_counts: Counter[int] = field(default_factory=Counter)
    """By status code: 0 is a lost connection, and 200 a response with an unexpected body."""

    def record_response(self, status: int, has_expected_body: bool, start_s: float) -> None:
        """Count a response as a success, a rejection (503) or a failure. `start_s` is a `perf_counter` time."""
        if status == 503:
            self.rejection_latencies_s.append(time.perf_counter() - start_s)
        elif 200 <= status < 300 and has_expected_body:
            self.success_latencies_s.append(time.perf_counter() - start_s)
        else:
            self.failure_counts[status] += 1


def merge_results(results: Sequence[LoadResult]) -> LoadResult:
    """Combine the results of concurrent loads."""
    merged = LoadResult()
    for result in results:
        merged.success_latencies_s += result.success_latencies_s
        merged.rejection_latencies_s += result.rejection_latencies_s
        merged.dropped_count += result.dropped_count
        merged.failure_counts += result.failure_counts
    return merged


async def post_closed_loop(
    endpoint: Endpoint, requests: Sequence[bytes], client_count: int, duration_s: float, expected: Sequence[bytes] = ()
) -> LoadResult:
    """Run clients that each send their next request as soon as the previous one has its response.

    A successful response must contain one of the substrings in `expected`, if any are given.
    """
    result = LoadResult()
    pool = ConnectionPool(endpoint)
    request_cycle = itertools.cycle(requests)
    deadline_s = time.perf_counter() + duration_s

    async def run_client() -> None:
        while (start_s := time.perf_counter()) < deadline_s:
            status, body = await pool.send_request(next(request_cycle))
            result.record_response(status, _is_expected_body(body, expected), start_s)

    await asyncio.gather(*(run_client() for _ in range(client_count)))
    pool.close()
    return result


async def post_open_loop(
    endpoint: Endpoint, requests: Sequence[bytes], rate_per_s: float, duration_s: float, expected: Sequence[bytes] = ()
) -> LoadResult:
    """Send requests at a fixed rate, regardless of how many are still in flight."""
    result = LoadResult()
    pool = ConnectionPool(endpoint)
    start_s = time.perf_counter()

    async def send_request(request: bytes, scheduled_s: float) -> None:
        status, body = await pool.send_request(request)
        result.record_response(status, _is_expected_body(body, expected), scheduled_s)

    async with asyncio.TaskGroup() as task_group:
        for index in range(round(rate_per_s * duration_s)):
            scheduled_s = start_s + index / rate_per_s
            if scheduled_s > time.perf_counter() or index % MAX_BURST_SIZE == 0:
                await asyncio.sleep(scheduled_s - time.perf_counter())
            request = requests[index % len(requests)]
            task_group.create_task(send_request(request, min(scheduled_s, time.perf_counter())))
    pool.close()
    return result


async def stream_closed_loop(
    endpoint: Endpoint, frames: Sequence[bytes], duration_s: float, query: str = ""
) -> LoadResult:
    """Send each frame over one WebSocket as soon as the previous one has its response.

    Frames are masked once, in advance, to keep the client's CPU overhead low.
    """
    frame_cycle = itertools.cycle([_encode_masked_frame(frame) for frame in frames])
    result = LoadResult()
    deadline_s = time.perf_counter() + duration_s
    async with _open_websocket(endpoint, query) as websocket:
        while (start_s := time.perf_counter()) < deadline_s:
            websocket.transport.write(next(frame_cycle))
            response = await _receive_response(websocket)
            status = response["status"] if response["type"] == "error" else 200
            result.record_response(status, True, start_s)
    return result


async def stream_crops_closed_loop(
    endpoint: Endpoint, frames: Sequence[bytes], duration_s: float, query: str = ""
) -> LoadResult:
    """Stream like `stream_closed_loop`, but send the crop that the server requests, as gazeserve's clients do.

    Each crop of each frame is encoded once, because a camera's own computer would bear that cost.
    """
    result = LoadResult()
    deadline_s = time.perf_counter() + duration_s
    request = CropRequest(crop=None)
    async with _open_websocket(endpoint, f"crop=true&{query}") as websocket:
        for frame in itertools.cycle(frames):
            if (start_s := time.perf_counter()) > deadline_s:
                break
            websocket.transport.write(_encode_cropped_frame(frame, None if request.whole_frame else request.crop))
            request.whole_frame = False
            while (message := from_json(await websocket.recv(decode=False)))["type"] not in ("gaze", "error"):
                if message["type"] == "crop":
                    request = CropRequest(**message)
                    if request.rejected_frame is not None:
                        websocket.transport.write(_encode_masked_frame(frame))
            result.record_response(message["status"] if message["type"] == "error" else 200, True, start_s)
    return result


async def stream_open_loop(
    endpoint: Endpoint,
    frames: Sequence[bytes],
    rate_per_s: float,
    duration_s: float,
    query: str = "",
    has_cue: bool = False,
) -> LoadResult:
    """Send frames over one WebSocket at a fixed rate. Each carries its scheduled time, which its response echoes.

    With `has_cue`, each also carries the position of a cue that moves in a circle.
    """
    result = LoadResult()
    frame_count = round(rate_per_s * duration_s)

    async def receive_responses() -> None:
        while True:
            response = await _receive_response(websocket)
            if response["type"] == "gaze":
                result.record_response(200, True, response["capture_ms"] / 1000)
            else:
                result.record_response(response["status"], False, time.perf_counter())
            if response["frame"] == frame_count - 1:
                return

    async with _open_websocket(endpoint, query) as websocket:
        receiver = asyncio.create_task(receive_responses())
        start_s = time.perf_counter()
        for index in range(frame_count):
            scheduled_s = start_s + index / rate_per_s
            await asyncio.sleep(scheduled_s - time.perf_counter())
            capture_ms = min(scheduled_s, time.perf_counter()) * 1000
            cue = {"x": 0.5 + 0.4 * math.cos(scheduled_s), "y": 0.5 + 0.4 * math.sin(scheduled_s)} if has_cue else None
            await websocket.send(json.dumps({"type": "frame", "capture_ms": capture_ms, "cue": cue}))
            await websocket.send(frames[index % len(frames)])
        await asyncio.wait([receiver], timeout=DRAIN_TIMEOUT_S)
        receiver.cancel()
    response_count = len(result.success_latencies_s) + len(result.rejection_latencies_s) + result.failure_counts.total()
    result.dropped_count = frame_count - response_count
    return result


async def churn_connections(endpoint: Endpoint, frame: bytes, connection_count: int, query: str = "") -> LoadResult:
    """Open WebSockets one after another. Each gets one response, and is then aborted with a frame in flight."""
    result = LoadResult()
    for _ in range(connection_count):
        start_s = time.perf_counter()
        websocket = await _open_websocket(endpoint, query)
        await websocket.send(frame)
        response = await _receive_response(websocket)
        result.record_response(200, response["type"] == "gaze", start_s)
        await websocket.send(frame)
        websocket.transport.abort()
    return result


def _is_expected_body(body: bytes, expected: Sequence[bytes]) -> bool:
    return not expected or any(substring in body for substring in expected)


def _open_websocket(endpoint: Endpoint, query: str) -> connect:
    base_url = endpoint.url_parts.geturl().replace("http", "ws", 1)
    url = f"{base_url}/v1/stream?{query}"
    return connect(url, additional_headers=endpoint.auth_headers, compression=None, proxy=None)


@cache
def _encode_masked_frame(frame: bytes) -> bytes:
    return Frame(Opcode.BINARY, frame).serialize(mask=True)


@lru_cache(maxsize=MAX_CACHED_CROPS)
def _encode_cropped_frame(frame: bytes, crop: FrameCrop | None) -> bytes:
    """Return the WebSocket messages for `crop` of a JPEG. Any bytes after the JPEG's end marker are kept."""
    if crop is None:
        return _encode_masked_frame(frame)
    jpeg, end_marker, trailer = frame.rpartition(END_OF_IMAGE)
    metadata = FrameMetadata(type="frame", crop=crop).model_dump_json(exclude_none=True)
    image_message = Frame(Opcode.BINARY, _encode_crop(jpeg + end_marker, crop) + trailer)
    return Frame(Opcode.TEXT, metadata.encode()).serialize(mask=True) + image_message.serialize(mask=True)


@lru_cache(maxsize=MAX_CACHED_CROPS)
def _encode_crop(jpeg: bytes, crop: FrameCrop) -> bytes:
    return encode_frame(decode_image(jpeg), crop)[0]


async def _receive_response(websocket: ClientConnection) -> dict:
    """Return the next response to a frame, skipping events."""
    while True:
        message = from_json(await websocket.recv(decode=False))
        if message["type"] in ("gaze", "error"):
            return message
