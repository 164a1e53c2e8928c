"""Writes synthetic visits through an `AttentionWriter` with a fake clock."""

from datetime import datetime

from gazeserve.attention.writer import AttentionWriter
from gazeserve.schemas.records import ScreenRegion

LEFT_REGION = ScreenRegion(name="left", x=0, y=0, width=0.5, height=1)
RIGHT_REGION = ScreenRegion(name="right", x=0.5, y=0, width=0.5, height=1)
CAMERA_MS = 5000
NO_GAZE_MS = 100
OFF_SCREEN_MS = 50


class VisitSimulator:
    """Simulates the attention writes of one server process."""

    def __init__(self, store, installation):
        self.installation = installation
        self.now_s = 0
        self.attention_writer = AttentionWriter(store, lambda: self.now_s)
        self.flush = self.attention_writer.flush

    def record_visit(self, timestamp, region=LEFT_REGION, dwell_ms=1000, time_to_first_dwell_ms=200):
        """Count one visitor with two dwells on `region`, at an ISO 8601 or Unix `timestamp`."""
        self.now_s = datetime.fromisoformat(timestamp).timestamp() if isinstance(timestamp, str) else timestamp
        counters = self.attention_writer.get_counters(self.installation)
        counters.camera_ms += CAMERA_MS
        counters.visitor_count += 1
        counters.visitor_ms += dwell_ms + NO_GAZE_MS + OFF_SCREEN_MS
        counters.no_gaze_ms += NO_GAZE_MS
        counters.add_gaze_point(2, 2, OFF_SCREEN_MS)
        counters.add_gaze_point(region.x + region.width / 2, region.y + region.height / 2, dwell_ms, region.slide)
        counters.add_exposure(region.slide, CAMERA_MS)
        region_counters = counters.regions[region]
        region_counters.visitor_count += 1
        region_counters.dwell_count += 2
        region_counters.dwell_ms += dwell_ms
        region_counters.time_to_first_dwell_ms += time_to_first_dwell_ms
