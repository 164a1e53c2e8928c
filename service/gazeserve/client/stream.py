"""The caller's interface to a live stream: sends frames, and receives gaze responses and events."""

import threading
import time
from collections.abc import Iterator
from typing import Self

from gazeserve.client.frame_encoding import FrameInput, read_frame
from gazeserve.client.stream_buffers import Message, OutgoingFrame, StreamBuffers
from gazeserve.client.stream_connection import CLOSE_TIMEOUT_S, StreamConnection, WebSocketFactory
from gazeserve.client.transport import RETRYABLE_STATUS_CODES, ServiceError, iter_backoff_delays_s
from gazeserve.schemas.requests import SampleTarget
from gazeserve.schemas.responses import Target
from gazeserve.schemas.stream_messages import FrameMetadata, StreamGaze

TargetInput = Target | tuple[float, float]
"""A calibration target, in normalized screen coordinates."""


def _to_sample_target(target: TargetInput | None) -> SampleTarget | None:
    if isinstance(target, Target):
        target = (target.x, target.y)
    return None if target is None else SampleTarget(x=target[0], y=target[1])


class Stream:
    """A live stream, created by `Client.stream`. One thread may send while another receives."""

    def __init__(self, connect: WebSocketFactory, timeout_s: float, retry_s: float) -> None:
        buffers = StreamBuffers()
        self._buffers = buffers
        self._timeout_s = timeout_s
        self._retry_s = retry_s
        self._unix_time_offset_s = time.time() - time.perf_counter()
        connection = StreamConnection(connect, buffers, timeout_s, retry_s)
        self._thread = threading.Thread(target=connection.run, name="gazeserve-stream", daemon=True)
        self._thread.start()
        try:
            with buffers.condition:
                buffers.condition.wait_for(lambda: buffers.is_connected or buffers.has_ended)
                self._require_open()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Message]:
        """Iterate over the messages until the stream is closed."""
        return iter(self.receive, None)

    def send(
        self,
        image: FrameInput,
        capture_ms: float | None = None,
        *,
        target: TargetInput | None = None,
        cue: TargetInput | None = None,
    ) -> int:
        """Queue a frame without blocking, and return the `frame` number that its response will have.

        It replaces a queued frame that has not been sent yet. With `target`, it becomes a calibration sample.
        `cue` is where a moving cue was drawn when the frame was captured: visitors who follow it are calibrated.
        """
        return self._enqueue_frame(image, capture_ms, target, cue, is_awaited=False).index

    def gaze(
        self,
        image: FrameInput,
        capture_ms: float | None = None,
        *,
        target: TargetInput | None = None,
        cue: TargetInput | None = None,
    ) -> StreamGaze:
        """Send a frame and wait for its response, across reconnections. Events remain for `receive`."""
        if capture_ms is None:
            capture_ms = self._get_time_ms()
        backoff_delays_s = iter_backoff_delays_s()
        deadline_s = time.monotonic() + self._retry_s
        while True:
            frame = self._enqueue_frame(image, capture_ms, target, cue, is_awaited=True)
            self._wait_for_response(frame)
            response = frame.response
            if isinstance(response, StreamGaze):
                return response
            if response is None:
                raise RuntimeError(f"Frame {frame.index} was superseded by a newer frame from another thread.")
            if response.status not in RETRYABLE_STATUS_CODES or time.monotonic() > deadline_s:
                raise ServiceError(response.status, response.detail)
            time.sleep(next(backoff_delays_s))

    def receive(self, timeout_s: float | None = None) -> Message | None:
        """Return the next message, or None if none arrives within `timeout_s` or the stream is closed.

        Of the unread gaze responses, only the newest is kept.
        """
        buffers = self._buffers
        with buffers.condition:
            buffers.condition.wait_for(lambda: buffers.unread_messages or buffers.has_ended, timeout_s)
            if buffers.unread_messages:
                return buffers.unread_messages.popleft()
        if buffers.fatal_error:
            raise buffers.fatal_error
        return None

    def wait(self) -> None:
        """Block until the last frame that was sent has its response."""
        with self._buffers.condition:
            frame = self._buffers.get_newest_pending_frame()
        if frame:
            self._wait_for_response(frame)

    def close(self) -> None:
        """Close the stream, which ends its visits. Messages that have already arrived can still be read."""
        with self._buffers.condition:
            self._buffers.is_closing = True
            self._buffers.condition.notify_all()
        self._thread.join(2 * CLOSE_TIMEOUT_S)

    def _enqueue_frame(
        self,
        image: FrameInput,
        capture_ms: float | None,
        target: TargetInput | None,
        cue: TargetInput | None,
        is_awaited: bool,
    ) -> OutgoingFrame:
        if capture_ms is None:
            capture_ms = self._get_time_ms()
        metadata = FrameMetadata(
            type="frame", capture_ms=capture_ms, target=_to_sample_target(target), cue=_to_sample_target(cue)
        )
        content = read_frame(image, copy=not is_awaited)
        with self._buffers.condition:
            self._require_open()
            return self._buffers.enqueue_frame(content, metadata, is_awaited)

    def _wait_for_response(self, frame: OutgoingFrame) -> None:
        buffers = self._buffers
        timeout_s = self._timeout_s + self._retry_s
        with buffers.condition:
            if not buffers.condition.wait_for(lambda: buffers.has_ended or not buffers.is_pending(frame), timeout_s):
                raise TimeoutError(f"No response to frame {frame.index} within timeout_s + retry_s = {timeout_s:g} s.")
            if frame.response is None:
                self._require_open()

    def _require_open(self) -> None:
        if self._buffers.fatal_error:
            raise self._buffers.fatal_error
        if self._buffers.is_closing:
            raise RuntimeError("The stream is closed.")

    def _get_time_ms(self) -> float:
        """Return Unix time from a monotonic clock, so that setting the system clock does not affect it."""
        return round(1000 * (time.perf_counter() + self._unix_time_offset_s), 3)
