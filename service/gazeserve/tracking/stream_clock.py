"""Derives a monotonic clock from a stream's frame timestamps, and detects a frozen camera."""

import zlib
from collections.abc import Hashable
from typing import NamedTuple

FREEZE_TIMEOUT_MS = 3000
MAX_FRAME_INTERVAL_MS = 2000  # a longer interval counts as camera downtime
MAX_CLOCK_SLOWDOWN = 200  # timestamps this much slower than arrivals are stuck, were reset, or are in seconds


class FrameTiming(NamedTuple):
    """The timestamps and camera state of one frame."""

    capture_ms: float
    """On the client's clock."""
    time_ms: float
    """On the stream's clock, which starts at 0 and never decreases."""
    uptime_delta_ms: float
    """The camera's uptime since the previous frame: 0 if `frozen` or `after_gap`."""
    frozen: bool
    after_gap: bool = False

    def to_client_time_ms(self, time_ms: float) -> float:
        """Convert `time_ms` from the stream's clock to the client's."""
        return round(time_ms + self.capture_ms - self.time_ms, 3)


class StreamClock:
    """Advances by the client's timestamps, or by arrival times where those are missing or implausible.

    For each frame, call `advance`, and `detect_freeze` once it is analyzed. Unless `is_live`, the frames come from a
    recording, whose timestamps may run ahead of their arrival by any amount.
    """

    def __init__(self, is_live: bool = True) -> None:
        self.timing = FrameTiming(0, 0, 0, False)
        """Of the latest frame."""
        self.step_ms = 0.0
        """The time between the latest frame and its predecessor."""
        self.frozen_duration_ms = 0.0
        """If the latest frame differs from its predecessor, the time since the previous change; otherwise 0."""
        self._is_live = is_live
        self._arrival_ms: float | None = None
        self._size_bytes: int | None = None
        self._checksum: int | None = None
        self._crop: Hashable = None
        self._last_change_ms = 0.0
        self._is_repeat = False

    @property
    def unchanged_ms(self) -> float:
        """The time for which frames have repeated their predecessor."""
        return self.timing.time_ms - self._last_change_ms

    def advance(self, capture_ms: float | None, arrival_ms: float) -> FrameTiming:
        """Advance the clock to the next frame, and return its timing with the previous frame's `frozen`."""
        previous = self.timing
        arrival_step_ms = arrival_ms - (self._arrival_ms or 0)
        if capture_ms is None:
            capture_ms = previous.capture_ms + arrival_step_ms
        if self._arrival_ms is not None:
            self.step_ms = self._select_step_ms(capture_ms - previous.capture_ms, arrival_step_ms)
        self._arrival_ms = arrival_ms
        after_gap = self.step_ms > MAX_FRAME_INTERVAL_MS
        self.timing = FrameTiming(capture_ms, previous.time_ms + self.step_ms, 0, previous.frozen, after_gap)
        return self.timing

    def detect_freeze(self, image: bytes, are_faces_repeated: bool = False, crop: Hashable = None) -> FrameTiming:
        """Compare the encoded frame `image` with its predecessor, and return its final timing.

        `are_faces_repeated` marks a frame as a repeat although its bytes differ, as they do under a clock overlay.
        Frames with different values of `crop` cannot be compared, so the later one is a repeat if the earlier one was.
        """
        timing = self.timing
        self.frozen_duration_ms = 0.0
        have_bytes_changed = self._have_bytes_changed(image)
        if crop == self._crop:
            self._is_repeat = are_faces_repeated or not have_bytes_changed
        self._crop = crop
        if not self._is_repeat:
            self.frozen_duration_ms = self.unchanged_ms
            self._last_change_ms = timing.time_ms
        frozen = self.unchanged_ms >= FREEZE_TIMEOUT_MS
        uptime_delta_ms = 0 if frozen or timing.after_gap else self.step_ms
        self.timing = FrameTiming(timing.capture_ms, timing.time_ms, uptime_delta_ms, frozen, timing.after_gap)
        return self.timing

    def _select_step_ms(self, capture_step_ms: float, arrival_step_ms: float) -> float:
        is_too_slow = capture_step_ms < arrival_step_ms / MAX_CLOCK_SLOWDOWN
        # The client's clock was set forward, or its unit is smaller than a millisecond.
        is_too_fast = self._is_live and capture_step_ms > arrival_step_ms + MAX_FRAME_INTERVAL_MS
        return arrival_step_ms if is_too_slow or is_too_fast else capture_step_ms

    def _have_bytes_changed(self, image: bytes) -> bool:
        """Compare `image` with the previous frame. Sensor noise changes every frame, so equal bytes are a repeat."""
        has_same_size = len(image) == self._size_bytes
        # Most frames differ in size, and need no checksum.
        checksum = zlib.crc32(image) if has_same_size or self._size_bytes is None else None
        has_changed = not has_same_size or self._checksum not in (None, checksum)
        self._size_bytes = len(image)
        self._checksum = checksum
        return has_changed
