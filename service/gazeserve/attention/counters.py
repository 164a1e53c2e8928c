"""The attention counters that streams increment. They are aggregates and identify no individual visitor."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from gazeserve.schemas.records import ScreenRegion

HEATMAP_COLUMNS = 32
HEATMAP_ROWS = 32
WATCH_THRESHOLDS_MS = (1000, 2000, 5000, 10_000, 20_000, 30_000, 60_000, 120_000, 300_000)
"""The bin edges of the watch time histogram. A visitor who reaches the first is a watcher. The order is stored."""


@dataclass(slots=True)
class RegionCounters:
    """The counters of one screen region."""

    visitor_count: int = 0
    """Visitors with at least one dwell on the region."""
    dwell_count: int = 0
    dwell_ms: float = 0
    time_to_first_dwell_ms: float = 0
    """From the start of a visit to its first dwell on the region, summed over those visitors."""
    calibrated_dwell_ms: float = 0
    """The part of `dwell_ms` from calibrated visitors."""
    ambiguous_dwell_ms: float = 0
    """The part of `dwell_ms` in which the gaze was within its error of the region's edge."""
    nearby_ms: float = 0
    """Time without a dwell on the region in which the gaze was within its error of the region."""


@dataclass(slots=True)
class SlideCounters:
    """The counters of one slide."""

    exposure_ms: float = 0
    """Camera uptime while the slide was showing."""
    watched_ms: float = 0
    """Gaze time on the screen while the slide was showing, summed over visitors."""
    heatmap_ms: defaultdict[tuple[int, int], float] = field(default_factory=lambda: defaultdict(float))
    """The slide's part of `AttentionCounters.heatmap_ms`."""


@dataclass(slots=True)
class AttentionCounters:
    """The counters of one installation: for the whole screen, per region, and per heat map cell."""

    camera_ms: float = 0
    """Camera uptime: frames were arriving and the image was not frozen."""
    visitor_count: int = 0
    visitor_ms: float = 0
    no_gaze_ms: float = 0
    """The part of `visitor_ms` without a gaze estimate: face hidden, eyes closed, too far or too dark."""
    off_screen_ms: float = 0
    regions: defaultdict[ScreenRegion, RegionCounters] = field(default_factory=lambda: defaultdict(RegionCounters))
    heatmap_ms: defaultdict[tuple[int, int], float] = field(default_factory=lambda: defaultdict(float))
    """Gaze duration by `(column, row)`."""
    watcher_counts: Counter[int] = field(default_factory=Counter)
    """For each of `WATCH_THRESHOLDS_MS`, the visitors whose watch time has reached it."""
    slides: defaultdict[str, SlideCounters] = field(default_factory=lambda: defaultdict(SlideCounters))
    """By slide id."""

    def add_exposure(self, slide_id: str | None, duration_ms: float) -> None:
        """Add `duration_ms` of camera uptime to the exposure of the slide that is showing, if any."""
        if slide_id:
            self.slides[slide_id].exposure_ms += duration_ms

    def add_gaze_point(self, x: float, y: float, duration_ms: float, slide_id: str | None = None) -> None:
        """Add `duration_ms` to the heat map cell at normalized `(x, y)`, or to `off_screen_ms` outside [0, 1]."""
        if 0 <= x <= 1 and 0 <= y <= 1:
            column = min(math.floor(x * HEATMAP_COLUMNS), HEATMAP_COLUMNS - 1)
            row = min(math.floor(y * HEATMAP_ROWS), HEATMAP_ROWS - 1)
            self.heatmap_ms[column, row] += duration_ms
            if slide_id:
                self.slides[slide_id].heatmap_ms[column, row] += duration_ms
        else:
            self.off_screen_ms += duration_ms
