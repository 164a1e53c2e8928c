"""Relays a source's frames to a stream, and the stream's messages to a sink."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from gazeserve.client import ConnectionChanged, Message, Stream, StreamError, StreamGaze
from gazeserve.client.transport import RETRYABLE_STATUS_CODES, iter_backoff_delays_s
from gazeserve.live.capture import CapturedFrame
from gazeserve.live.sinks import Sink, print_status
from gazeserve.live.sources import POLL_INTERVAL_S, FrameSource, VideoFileSource


class Relay:
    """Reads the source on a worker thread, so that the calling thread handles signals and writes to the sink."""

    def __init__(self, source: FrameSource, stream: Stream, sink: Sink) -> None:
        self._source = source
        self._stream = stream
        self._sink = sink
        self._is_lossless = isinstance(source, VideoFileSource) and not source.is_real_time
        self._stop_event = threading.Event()
        self._responses: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._last_status = ""

    def run(self, check_health: Callable[[], None]) -> None:
        """Relay until a video file ends or an error is raised. `check_health` is polled, and may raise."""
        with ThreadPoolExecutor(1, "source") as executor:
            try:
                source_future = executor.submit(self._send_source_frames)
                while not source_future.done():
                    check_health()
                    if message := self._stream.receive(POLL_INTERVAL_S):
                        self._forward_message(message)
            finally:
                self._stop_event.set()
                self._stream.close()
        for message in self._stream:
            self._forward_message(message)
        source_future.result()

    def _send_source_frames(self) -> None:
        on_frame = self._send_frame_and_wait if self._is_lossless else self._send_frame
        self._source.read_frames(on_frame, self._stop_event)
        self._stream.wait()

    def _send_frame(self, frame: CapturedFrame) -> None:
        self._stream.send(frame.pixels, frame.capture_ms)

    def _send_frame_and_wait(self, frame: CapturedFrame) -> None:
        """Return once the frame's response is written to the sink: backpressure, so that a slow reader misses none."""
        for delay_s in iter_backoff_delays_s():
            self._send_frame(frame)
            response = self._wait_for_response()
            if not _is_retryable(response) or self._stop_event.wait(delay_s):
                return

    def _wait_for_response(self) -> Message | None:
        while not self._stop_event.is_set():
            with suppress(queue.Empty):
                return self._responses.get(timeout=POLL_INTERVAL_S)
        return None

    def _forward_message(self, message: Message) -> None:
        will_retry = self._is_lossless and _is_retryable(message)
        if not will_retry:
            self._sink.write(message)
        if self._is_lossless and isinstance(message, StreamGaze | StreamError):
            self._responses.put(message)
        if isinstance(message, ConnectionChanged):
            self._print_status_if_changed(f"Connection {message.state}. {message.detail}".strip())
        elif isinstance(message, StreamError):
            self._print_status_if_changed(message.detail)

    def _print_status_if_changed(self, status: str) -> None:
        if status != self._last_status:
            print_status(status)
        self._last_status = status


def _is_retryable(response: Message | None) -> bool:
    return isinstance(response, StreamError) and response.status in RETRYABLE_STATUS_CODES
