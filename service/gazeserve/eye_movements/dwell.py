"""Detects one viewer's dwells on screen regions, with spatial and temporal hysteresis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gazeserve.eye_movements.fixations import TIMESTAMP_TOLERANCE_MS, Point2D
from gazeserve.schemas.records import ScreenRegion

ENTER_DELAY_MS = 200
EXIT_DELAY_MS = 300
NO_GAZE_TIMEOUT_MS = 600  # longer than a blink
MARGIN_DEG = 1.5
MAX_MARGIN_FRACTION = 0.25  # of a region's side


@dataclass(slots=True, eq=False)
class Dwell:
    """An interval of gaze on one region."""

    region: ScreenRegion
    start_ms: float
    last_inside_ms: float
    counted_until_ms: float
    """The end of the part that has been added to the attention counters.

    It starts at the frame before `start_ms`, since a frame counts for the time since its predecessor. Otherwise each
    dwell would lose one frame interval, and the totals would depend on the frame rate.
    """
    outside_since_ms: float | None = None
    """When the gaze left the region and its margin; None while it is inside."""


class DwellDetector:
    """Starts a dwell after `ENTER_DELAY_MS` inside a region, and ends it after `EXIT_DELAY_MS` outside its margin.

    Overlapping regions can have simultaneous dwells; adjacent regions cannot.
    """

    def __init__(self) -> None:
        self.active_dwells: list[Dwell] = []
        self._pending_dwells: list[Dwell] = []
        self._last_frame_ms: float | None = None

    def update(
        self, time_ms: float, point: Point2D | None, regions: Sequence[ScreenRegion], screen_deg: Point2D
    ) -> tuple[list[Dwell], list[Dwell]]:
        """Process one frame's `point`, which is None without a gaze. Return the ended and the started dwells."""
        previous_ms = time_ms if self._last_frame_ms is None else self._last_frame_ms
        self._last_frame_ms = time_ms
        ended = [dwell for dwell in self.active_dwells if not _extend_dwell(dwell, time_ms, point, regions, screen_deg)]
        self.active_dwells = [dwell for dwell in self.active_dwells if dwell not in ended]
        if point is None:
            self._pending_dwells = [
                dwell for dwell in self._pending_dwells if time_ms - dwell.last_inside_ms <= NO_GAZE_TIMEOUT_MS
            ]
            return ended, []
        self._update_pending_dwells(previous_ms, time_ms, point, regions)
        if any(dwell.outside_since_ms is not None for dwell in self.active_dwells):
            return ended, []
        min_duration_ms = ENTER_DELAY_MS - TIMESTAMP_TOLERANCE_MS
        started = [dwell for dwell in self._pending_dwells if time_ms - dwell.start_ms >= min_duration_ms]
        self._pending_dwells = [dwell for dwell in self._pending_dwells if dwell not in started]
        self.active_dwells += started
        return ended, started

    def flush(self) -> list[Dwell]:
        """End and return all active dwells."""
        ended = self.active_dwells
        self.active_dwells = []
        self._pending_dwells = []
        self._last_frame_ms = None
        return ended

    def _update_pending_dwells(
        self, previous_ms: float, time_ms: float, point: Point2D, regions: Sequence[ScreenRegion]
    ) -> None:
        # A point in an active dwell's margin belongs to that dwell, not to the adjacent region.
        is_in_margin = any(
            dwell.outside_since_ms is None and not _contains_point(dwell.region, point) for dwell in self.active_dwells
        )
        active_names = {dwell.region.name for dwell in self.active_dwells}
        dwells_by_name = {dwell.region.name: dwell for dwell in self._pending_dwells}
        self._pending_dwells = [
            replace(dwell, region=region, last_inside_ms=time_ms)
            if (dwell := dwells_by_name.get(region.name))
            else Dwell(region, time_ms, time_ms, previous_ms)
            for region in regions
            if not is_in_margin and _contains_point(region, point) and region.name not in active_names
        ]


def _contains_point(region: ScreenRegion, point: Point2D, margin_x: float = 0, margin_y: float = 0) -> bool:
    offset_x = point[0] - region.x
    offset_y = point[1] - region.y
    return -margin_x <= offset_x < region.width + margin_x and -margin_y <= offset_y < region.height + margin_y


def _extend_dwell(
    dwell: Dwell, time_ms: float, point: Point2D | None, regions: Sequence[ScreenRegion], screen_deg: Point2D
) -> bool:
    """Update `dwell` with one frame, and return whether it is still active."""
    region = dwell.region
    if region not in regions:
        return False
    if point is None:
        return time_ms - dwell.last_inside_ms <= NO_GAZE_TIMEOUT_MS
    margin_x = min(MARGIN_DEG / screen_deg[0], MAX_MARGIN_FRACTION * region.width)
    margin_y = min(MARGIN_DEG / screen_deg[1], MAX_MARGIN_FRACTION * region.height)
    if _contains_point(region, point, margin_x, margin_y):
        dwell.last_inside_ms = time_ms
        dwell.outside_since_ms = None
        return True
    if dwell.outside_since_ms is None:
        dwell.outside_since_ms = time_ms
    return time_ms - dwell.outside_since_ms < EXIT_DELAY_MS - TIMESTAMP_TOLERANCE_MS
