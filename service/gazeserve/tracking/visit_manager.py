"""Maintains one `Visit` per tracked visitor of a stream, and turns frame results into visitor events."""

import math

from gazeserve.attention.counters import AttentionCounters
from gazeserve.pipeline.types import FaceRoi, FrameResult
from gazeserve.schemas.records import VisitorSnapshot
from gazeserve.sessions.context import SessionContext
from gazeserve.tracking.association import MotionModel
from gazeserve.tracking.liveness import LivenessDetector
from gazeserve.tracking.stream_clock import FrameTiming
from gazeserve.tracking.stream_tracker import FaceTrack, StreamTracker
from gazeserve.tracking.visit import Visit, VisitorEvent

VisitorEvents = list[tuple[int, VisitorEvent]]
"""Pairs of a track ID and an event."""


class VisitManager:
    """The tracker and visits of one stream. For each frame, call `update_tracks` and then `update_visits`."""

    def __init__(self, max_visitors: int, counts_visitors: bool = False) -> None:
        self.tracker = StreamTracker(max_visitors, counts_visitors)
        self.visits: dict[FaceTrack, Visit] = {}

    @property
    def primary_track_id(self) -> int | None:
        """The primary viewer's track ID, or None without visitors."""
        return self.tracker.visitors[0].track_id if self.tracker.visitors else None

    @property
    def reported_tracks(self) -> list[FaceTrack]:
        """The visitors' tracks without suspected posters, the primary viewer first."""
        return [track for track in self.tracker.visitors if not self.tracker.is_suspected_poster(track)]

    def expire_visitors(self, counters: AttentionCounters, time_ms: float = math.inf) -> VisitorEvents:
        """End the visits whose tracks have timed out at `time_ms`; by default, all visits."""
        return self._finish_visits(self.tracker.expire_tracks(time_ms), counters)

    def update_tracks(
        self, frame_result: FrameResult, timing: FrameTiming, counters: AttentionCounters
    ) -> VisitorEvents:
        """Assign faces to visitors, and start and end visits.

        This is a separate step so that the caller can reset the calibration if the primary viewer has changed.
        """
        events = self._finish_visits(self.tracker.update(frame_result, timing.time_ms, timing.frozen), counters)
        for track in self.tracker.visitors:
            if track not in self.visits:
                self.visits[track] = Visit(timing.time_ms)
        return events

    def update_visits(
        self, context: SessionContext, timing: FrameTiming, counters: AttentionCounters, is_counted: bool = True
    ) -> VisitorEvents:
        """Update each visit with its track's face, and commit the visits of faces that recently showed liveness.

        Unless `is_counted`, this frame causes events but never adds to `counters`.
        """
        events: VisitorEvents = []
        for index, track in enumerate(self.tracker.visitors):
            visit = self.visits[track]
            if track.motion.is_visible and track.face:
                visit.observe_visible(timing, track.face, context, index == 0, is_counted)
            else:
                visit.observe_hidden(timing, context, is_counted)
            if track.liveness.is_recently_live or not self.tracker.counts_visitors:
                events += [(track.track_id, event) for event in visit.commit(counters)]
        return events

    def snapshot_visitors(self, time_ms: float) -> list[VisitorSnapshot]:
        """Return the state that `restore_visitors` needs, the primary viewer first."""
        snapshots = []
        for track in self.tracker.visitors:
            roi = track.motion.roi
            visit = self.visits[track]
            snapshots.append(
                VisitorSnapshot(
                    track_id=track.track_id,
                    face_position=(roi.x_px, roi.y_px, roi.size_px),
                    visit_duration_ms=time_ms - visit.entered_ms,
                    viewed_regions=list(visit.viewed_regions),
                    watched_ms=visit.metrics.watched_ms,
                    counted=visit.has_entered,
                    correction=visit.pursuit_correction,
                )
            )
        return snapshots

    def restore_visitors(self, visitors: list[VisitorSnapshot], time_ms: float) -> None:
        """Resume the visits of a disconnected stream. Each expires unless it is seen within the track timeout."""
        for snapshot in visitors[: self.tracker.max_visitors]:
            motion = MotionModel(FaceRoi(*snapshot.face_position, 0), time_ms, is_visible=False)
            liveness = LivenessDetector(motion.roi, is_live=snapshot.counted)
            track = FaceTrack(motion, liveness, snapshot.track_id, last_readable_ms=time_ms)
            self.tracker.visitors.append(track)
            self.tracker.next_track_id = max(self.tracker.next_track_id, track.track_id + 1)
            self.visits[track] = Visit(
                time_ms - snapshot.visit_duration_ms, snapshot.viewed_regions, counted=snapshot.counted
            )
            self.visits[track].metrics.watched_ms = snapshot.watched_ms
            self.visits[track].pursuit_correction = snapshot.correction

    def _finish_visits(self, tracks: list[FaceTrack], counters: AttentionCounters) -> VisitorEvents:
        events: VisitorEvents = []
        for track in tracks:
            visit = self.visits.pop(track)
            visit_events = visit.commit(counters) if track.liveness.is_live else []
            events += [(track.track_id, event) for event in visit_events + visit.finish(track.motion.last_seen_ms)]
        return events
