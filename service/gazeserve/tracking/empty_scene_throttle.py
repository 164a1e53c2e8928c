"""Limits how often a live stream searches a scene that has stayed empty, which is most of an exhibit's day."""

from gazeserve.pipeline.types import DetectionLevel, Frame, FrameResult

SEARCH_INTERVAL_MS = 180
MAX_SKIPPED_FRAMES = 5
MAX_SIZE_CHANGE = 0.03  # Sensor noise changes the encoded size by less. A larger change is searched at once.


class EmptySceneThrottle:
    """Call `skip_frame` for each frame that `DetectionScheduler` prepared, and `record_search` unless it is skipped."""

    def __init__(self) -> None:
        self._empty_result: FrameResult | None = None
        self._searched_at_ms = 0.0
        self._searched_size_bytes = 0
        self._skipped_count = 0

    def skip_frame(self, frame: Frame, time_ms: float) -> FrameResult | None:
        """Return the result of the last search if `frame` needs none of its own, and otherwise None."""
        is_skipped = (
            frame.detection_level == DetectionLevel.NEAR  # which the scheduler sets only for a scene that stayed empty
            and self._skipped_count < MAX_SKIPPED_FRAMES
            and time_ms - self._searched_at_ms < SEARCH_INTERVAL_MS
            and abs(len(frame.image) - self._searched_size_bytes) <= MAX_SIZE_CHANGE * self._searched_size_bytes
        )
        if is_skipped:
            self._skipped_count += 1
        else:
            self._empty_result = None
        return self._empty_result

    def record_search(self, frame: Frame, result: FrameResult, time_ms: float) -> None:
        """Record that `frame` was analyzed."""
        self._empty_result = None if result.faces else result
        self._searched_at_ms = time_ms
        self._searched_size_bytes = len(frame.image)
        self._skipped_count = 0
