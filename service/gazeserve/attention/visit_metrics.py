"""Per-visit metrics that account for gaze error: watch time, and the bounds of each region's dwell time."""

import math
from collections.abc import Collection

from gazeserve.attention.counters import WATCH_THRESHOLDS_MS, AttentionCounters
from gazeserve.pipeline.types import Face
from gazeserve.schemas.calibration import Correction
from gazeserve.schemas.records import ScreenRegion
from gazeserve.schemas.screen import ScreenGeometry
from gazeserve.sessions.context import SessionContext

WHOLE_SCREEN = ScreenRegion(name="screen", x=0, y=0, width=1, height=1)
TURNED_HEAD_YAW_DEG = 35
MAX_TURNED_HEAD_UNCERTAINTY_DEG = 10


class VisitMetrics:
    """Accumulates one visitor's watch time. `watched_ms` is that of a resumed visit."""

    def __init__(self, watched_ms: float = 0) -> None:
        self.watched_ms = watched_ms

    def add_frame(
        self,
        step_ms: float,
        point: tuple[float, float] | None,
        face: Face,
        context: SessionContext,
        correction: Correction | None,
        dwell_regions: Collection[ScreenRegion],
        counters: AttentionCounters,
    ) -> None:
        """Count `step_ms` of gaze at `point`. `dwell_regions` are the regions with an active dwell.

        The gaze is on the exhibit if it is within its error of the screen or of a region.
        """
        if point is None or not step_ms or context.installation is None:
            return
        error_mm = estimate_error_mm(face, correction)
        is_on_screen = compute_signed_distance_mm(WHOLE_SCREEN, point, context.geometry) <= error_mm
        is_watching = is_on_screen
        for region in context.regions:
            distance_mm = compute_signed_distance_mm(region, point, context.geometry)
            is_watching |= distance_mm <= error_mm
            if region in dwell_regions:
                if distance_mm > -error_mm:
                    counters.regions[region].ambiguous_dwell_ms += step_ms
            elif distance_mm <= error_mm:
                counters.regions[region].nearby_ms += step_ms
        if is_on_screen and context.slide:
            counters.slides[context.slide].watched_ms += step_ms
        if is_watching:
            previous_ms = self.watched_ms
            self.watched_ms += step_ms
            counters.watcher_counts.update(
                threshold_ms for threshold_ms in WATCH_THRESHOLDS_MS if previous_ms < threshold_ms <= self.watched_ms
            )


def is_gaze_unreliable(face: Face) -> bool:
    """Return whether an uncertain gaze points back toward the camera from a head that is turned far away from it.

    The gaze model underestimates angles beyond its range, and so can put the gaze of a passer-by on the screen.
    """
    if face.gaze is None or face.gaze.uncertainty_deg <= MAX_TURNED_HEAD_UNCERTAINTY_DEG:
        return False
    return abs(face.head.yaw_deg) > max(TURNED_HEAD_YAW_DEG, abs(face.gaze.yaw_deg))


def estimate_error_mm(face: Face, correction: Correction | None) -> float:
    """Return the cross-validated error of `correction`, or else the model's uncertainty at the face's distance."""
    if correction and correction.error_mm is not None:
        return correction.error_mm
    return face.head.distance_mm * math.radians(face.gaze.uncertainty_deg) if face.gaze else 0


def compute_signed_distance_mm(region: ScreenRegion, point: tuple[float, float], geometry: ScreenGeometry) -> float:
    """Return the distance from a normalized `point` to the region's edge, negative inside the region."""
    offset_x_mm = (abs(point[0] - region.x - region.width / 2) - region.width / 2) * geometry.width_mm
    offset_y_mm = (abs(point[1] - region.y - region.height / 2) - region.height / 2) * geometry.height_mm
    return math.hypot(max(offset_x_mm, 0), max(offset_y_mm, 0)) + min(max(offset_x_mm, offset_y_mm), 0)
