"""The bounded buffers of a stream: frames to send, frames in flight, and messages to read."""

import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel

from gazeserve.schemas.frame_crop import FrameCrop
from gazeserve.schemas.stream_messages import CropRequest, FrameMetadata, StreamError, StreamEvent, StreamGaze

MAX_FRAMES_IN_FLIGHT = 2  # one being analyzed and one in transit, which hides the network latency
MAX_UNREAD_MESSAGES = 4096


class ConnectionChanged(BaseModel):
    """An event that the client itself generates. Visitor numbers may restart on the next connection."""

    type: Literal["connection"] = "connection"
    state: Literal["lost", "restored"]
    detail: str = ""


Message = StreamGaze | StreamEvent | StreamError | ConnectionChanged


@dataclass(slots=True)
class OutgoingFrame:
    """A frame from the caller, and its response once that arrives."""

    index: int
    """Counted from the stream's first frame, across reconnections."""
    image: bytes | np.ndarray
    """The whole frame, encoded or as RGB pixels."""
    metadata: FrameMetadata
    is_awaited: bool
    """Whether a caller blocks on the response, which then bypasses the unread messages."""
    crop: FrameCrop | None = None
    """The part of `image` to send, which is chosen when the frame is dequeued."""
    sent_at_s: float = 0
    response: StreamGaze | StreamError | None = None


class StreamBuffers:
    """State shared by the caller's threads and the connection's. Hold `condition` for every access."""

    def __init__(self) -> None:
        self.condition = threading.Condition()
        self.queued_frame: OutgoingFrame | None = None
        self.frames_in_flight: dict[int, OutgoingFrame] = {}
        """Keyed by the frame's index on the current connection."""
        self.unread_messages: deque[Message] = deque(maxlen=MAX_UNREAD_MESSAGES)
        self.is_connected = False
        self.is_closing = False
        self.has_ended = False
        self.fatal_error: Exception | None = None
        self._frame_count = 0
        self._response_count = 0
        self._connection_frame_count = 0
        self._requested_crop: FrameCrop | None = None
        self._needs_whole_frame = False

    def enqueue_frame(self, image: bytes | np.ndarray, metadata: FrameMetadata, is_awaited: bool) -> OutgoingFrame:
        """Queue a frame for sending. It replaces a queued frame that has not been sent yet."""
        frame = OutgoingFrame(self._frame_count, image, metadata, is_awaited)
        self.queued_frame = frame
        self._frame_count += 1
        self.condition.notify_all()
        return frame

    def dequeue_frame(self) -> OutgoingFrame | None:
        """Mark the queued frame as in flight and return it, or None if there is none or too many are in flight."""
        frame = self.queued_frame
        if frame is None or len(self.frames_in_flight) >= MAX_FRAMES_IN_FLIGHT:
            return None
        self.queued_frame = None
        frame.crop = None if self._needs_whole_frame or frame.metadata.target else self._requested_crop
        self._needs_whole_frame = False
        frame.sent_at_s = time.monotonic()
        self.frames_in_flight[self._connection_frame_count] = frame
        self._connection_frame_count += 1
        return frame

    def get_newest_pending_frame(self) -> OutgoingFrame | None:
        """Return the newest frame that is queued or in flight."""
        return self.queued_frame or next(reversed(self.frames_in_flight.values()), None)

    def is_pending(self, frame: OutgoingFrame) -> bool:
        """Return whether `frame` is queued or in flight."""
        return any(frame is other for other in (self.queued_frame, *self.frames_in_flight.values()))

    def deliver_message(self, message: Message) -> None:
        """Pass a message to the caller that awaits it, or append it to the unread messages.

        A response's `frame` and `dropped` are rewritten to count from the stream's first frame.
        """
        self.condition.notify_all()
        if isinstance(message, StreamGaze | StreamError) and message.frame is not None:
            frame = self._acknowledge_frame(message.frame)
            frame.response = message
            message.frame = frame.index
            if isinstance(message, StreamGaze):
                message.dropped = frame.index - self._response_count
            self._response_count += 1
            if frame.is_awaited:
                return
        if isinstance(message, StreamGaze):
            self._discard_unread_gaze()
        self.unread_messages.append(message)

    def apply_crop_request(self, request: CropRequest) -> None:
        """Crop later frames as requested. A rejected frame is queued again, unless a newer one supersedes it."""
        self._requested_crop = request.crop
        self._needs_whole_frame |= request.whole_frame
        if request.rejected_frame is not None:
            frame = self._acknowledge_frame(request.rejected_frame)
            if self.get_newest_pending_frame() is None:
                self.queued_frame = frame
            self.condition.notify_all()

    def reset_connection(self) -> None:
        """Clear the state of a lost connection, and queue the newest pending frame for the next one."""
        self.queued_frame = self.get_newest_pending_frame()
        self.frames_in_flight = {}
        self._connection_frame_count = 0
        self._requested_crop = None
        self.is_connected = False
        self.condition.notify_all()

    def _acknowledge_frame(self, connection_index: int) -> OutgoingFrame:
        """Remove a frame from those in flight, along with earlier ones, which the service has dropped."""
        acknowledged = self.frames_in_flight[connection_index]
        self.frames_in_flight = {
            index: frame for index, frame in self.frames_in_flight.items() if index > connection_index
        }
        return acknowledged

    def _discard_unread_gaze(self) -> None:
        for offset, message in enumerate(reversed(self.unread_messages), 1):
            if isinstance(message, StreamGaze):
                del self.unread_messages[-offset]
                return
