"""The state of one visit: filters the visitor's gaze, emits fixation and dwell events, and updates the counters."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from gazeserve.attention.counters import AttentionCounters
from gazeserve.attention.visit_metrics import VisitMetrics, is_gaze_unreliable
from gazeserve.calibration.projection import project_gaze_to_screen
from gazeserve.calibration.pursuit import PursuitWindow
from gazeserve.eye_movements.dwell import Dwell, DwellDetector
from gazeserve.eye_movements.fixations import DISPERSION_RADIUS_DEG, Fixation, FixationDetector, Point2D
from gazeserve.eye_movements.online_filter import OnlineGazeFilter
from gazeserve.eye_movements.samples import compute_screen_size_deg
from gazeserve.pipeline.types import Face
from gazeserve.schemas.calibration import Correction
from gazeserve.schemas.records import ScreenRegion
from gazeserve.sessions.context import SessionContext
from gazeserve.tracking.stream_clock import FrameTiming

MAX_PENDING_OBSERVATIONS = 4096


class EnterEvent(NamedTuple):
    """A visit started."""

    time_ms: float


class LeaveEvent(NamedTuple):
    """A visit ended. `time_ms` is when the face was last seen."""

    time_ms: float
    duration_ms: float


class DwellEvent(NamedTuple):
    """A dwell on the region with the name `region` started or ended."""

    region: str
    ended: bool
    start_ms: float
    duration_ms: float


class CalibratedEvent:
    """A visitor followed a moving cue, and has a correction of their own from now on."""


VisitorEvent = EnterEvent | LeaveEvent | Fixation | DwellEvent | CalibratedEvent


class _Observation(NamedTuple):
    """One frame of a visit, after gaze filtering."""

    timing: FrameTiming
    is_counted: bool
    """Whether the frame may add to the attention counters."""
    context: SessionContext
    face: Face | None = None
    """None while the face is hidden."""
    smoothed_point: Point2D | None = None
    correction: Correction | None = None
    is_calibrated: bool = False


class Visit:
    """One visitor's gaze state. Times are on the stream's clock, and points in normalized screen coordinates.

    `observe_visible` and `observe_hidden` update the gaze and queue the frame. Only `commit` emits events and counts,
    so a face that shows liveness late is counted from its arrival, and one that never does is not counted.
    `counted` is true for a resumed visit, which is already included in the visitor count.
    """

    def __init__(self, entered_ms: float, viewed_regions: Iterable[ScreenRegion] = (), counted: bool = False) -> None:
        self.entered_ms = entered_ms
        self.viewed_regions = set(viewed_regions)
        self.point: Point2D | None = None
        self.smoothed_point: Point2D | None = None
        self.has_entered = counted
        """Whether its `EnterEvent` has been emitted."""
        self.metrics = VisitMetrics()
        self.pursuit_window = PursuitWindow()
        self.pursuit_correction: Correction | None = None
        self.is_calibrated = False
        """Whether the latest point used a correction fitted to this visitor."""
        self._pending_observations: deque[_Observation] = deque(maxlen=MAX_PENDING_OBSERVATIONS)
        self._gaze_filter = OnlineGazeFilter()
        self._dwell_detector = DwellDetector()
        self._fixation_detector = FixationDetector((1, 1))
        self._last_committed_ms: float | None = None
        self._hidden_ms = 0.0
        self._was_visible = False
        self._is_counted = counted
        self._correction: Correction | None = None

    @property
    def current_region_name(self) -> str | None:
        """The name of the smallest region with an active dwell."""
        regions = [dwell.region for dwell in self._dwell_detector.active_dwells]
        return min(regions, key=lambda region: region.width * region.height).name if regions else None

    def observe_visible(
        self, timing: FrameTiming, face: Face, context: SessionContext, primary: bool, is_counted: bool
    ) -> None:
        """Process a frame that contains the visitor's face, with or without a gaze."""
        correction = self._select_correction(context, primary)
        self._set_correction(correction)
        self.is_calibrated = correction is not context.profile
        screen_deg = tuple(compute_screen_size_deg(context.geometry, face.head.distance_mm).tolist())
        point = None
        if face.gaze:
            point = project_gaze_to_screen(face.gaze, face.head, context.geometry, correction, face.features)
        self.point = point
        self.smoothed_point = point
        if point and face.gaze:
            self.smoothed_point = self._gaze_filter.update(timing.time_ms, point, screen_deg, face.gaze.uncertainty_deg)
        self._fixation_detector.screen_deg = screen_deg
        self._fixation_detector.radius_deg = max(DISPERSION_RADIUS_DEG, *self._gaze_filter.noise_deg)
        counted_point = None if context.installation and is_gaze_unreliable(face) else self.smoothed_point
        self._pending_observations.append(
            _Observation(timing, is_counted, context, face, counted_point, correction, self.is_calibrated)
        )

    def observe_hidden(self, timing: FrameTiming, context: SessionContext, is_counted: bool) -> None:
        """Process a frame without the visitor's face. Its duration is counted only if the face reappears."""
        self.point = None
        self.smoothed_point = None
        self._pending_observations.append(_Observation(timing, is_counted, context))

    def commit(self, counters: AttentionCounters) -> list[VisitorEvent]:
        """Add the queued frames to `counters`, and return their events."""
        events: list[VisitorEvent] = [] if self.has_entered else [EnterEvent(self.entered_ms)]
        self.has_entered = True
        if self._pending_observations:
            self._count_visitor(self._pending_observations[-1], counters)
        while self._pending_observations:
            observation = self._pending_observations.popleft()
            frame_counters = counters if observation.is_counted else AttentionCounters()
            if not observation.timing.frozen:
                self._last_committed_ms = observation.timing.time_ms
            self._count_frame(observation, frame_counters)
            events += self._detect_events(observation, frame_counters)
        return events

    def finish(self, last_seen_ms: float) -> list[VisitorEvent]:
        """End the visit, and return the events of its open fixation and dwells, then a `LeaveEvent`.

        Frames that are frozen or still queued are not part of the visit.
        """
        if not self.has_entered:
            return []
        if self._last_committed_ms is not None:
            last_seen_ms = min(last_seen_ms, self._last_committed_ms)
        return [*self._flush_detectors(), LeaveEvent(last_seen_ms, last_seen_ms - self.entered_ms)]

    def _select_correction(self, context: SessionContext, primary: bool) -> Correction | None:
        """Return the session's calibration for the primary viewer, or else the pursuit calibration or the profile."""
        if primary and context.calibration:
            return context.calibration
        correction = self.pursuit_correction
        return correction if correction and correction.layout == context.geometry else context.profile

    def _set_correction(self, correction: Correction | None) -> None:
        """Reset the gaze filter when the calibration changes, because earlier points are no longer comparable."""
        if correction is not self._correction and correction != self._correction:
            self._gaze_filter = OnlineGazeFilter()
        self._correction = correction

    def _count_visitor(self, latest: _Observation, counters: AttentionCounters) -> None:
        """Count the visitor by the latest frame: of two streams, both may have held the lease at an earlier one."""
        if not (self._is_counted or latest.timing.frozen or latest.timing.after_gap):
            self._is_counted = True
            counters.visitor_count += latest.is_counted

    def _count_frame(self, observation: _Observation, counters: AttentionCounters) -> None:
        timing = observation.timing
        if observation.face is None:
            self._hidden_ms += timing.uptime_delta_ms if observation.is_counted else 0
            return
        step_ms = timing.uptime_delta_ms if self._was_visible else 0
        counters.visitor_ms += step_ms + self._hidden_ms
        counters.no_gaze_ms += self._hidden_ms + (0 if observation.smoothed_point else step_ms)
        self._hidden_ms = 0
        self._was_visible = True
        if observation.smoothed_point and step_ms:
            counters.add_gaze_point(*observation.smoothed_point, step_ms, observation.context.slide)
            dwell_regions = [dwell.region for dwell in self._dwell_detector.active_dwells]
            self.metrics.add_frame(
                step_ms,
                observation.smoothed_point,
                observation.face,
                observation.context,
                observation.correction,
                dwell_regions,
                counters,
            )

    def _flush_detectors(self) -> list[VisitorEvent]:
        fixation = self._fixation_detector.flush()
        events: list[VisitorEvent] = [fixation] if fixation else []
        events += [_build_dwell_event(dwell, ended=True) for dwell in self._dwell_detector.flush()]
        return events

    def _detect_events(self, observation: _Observation, counters: AttentionCounters) -> list[VisitorEvent]:
        timing = observation.timing
        regions = observation.context.regions
        if timing.frozen or timing.after_gap:
            return self._flush_detectors()
        fixation = self._fixation_detector.update(timing.time_ms, observation.smoothed_point)
        events: list[VisitorEvent] = [fixation] if fixation else []
        if not (regions or self._dwell_detector.active_dwells):
            self._dwell_detector.flush()  # so that a later slide's first dwell does not count from this one's start
            return events
        screen_deg = self._fixation_detector.screen_deg
        ended, started = self._dwell_detector.update(timing.time_ms, observation.smoothed_point, regions, screen_deg)
        self._count_dwells(started, observation.is_calibrated, counters)
        events += [_build_dwell_event(dwell, ended=dwell in ended) for dwell in ended + started]
        return events

    def _count_dwells(self, started: list[Dwell], is_calibrated: bool, counters: AttentionCounters) -> None:
        for dwell in started:
            region_counters = counters.regions[dwell.region]
            region_counters.dwell_count += 1
            if all(region.stable_id != dwell.region.stable_id for region in self.viewed_regions):
                self.viewed_regions.add(dwell.region)
                region_counters.visitor_count += 1
                region_counters.time_to_first_dwell_ms += dwell.start_ms - self.entered_ms
        for dwell in self._dwell_detector.active_dwells:
            uncounted_ms = dwell.last_inside_ms - dwell.counted_until_ms
            region_counters = counters.regions[dwell.region]
            region_counters.dwell_ms += uncounted_ms
            region_counters.calibrated_dwell_ms += uncounted_ms * is_calibrated
            dwell.counted_until_ms = dwell.last_inside_ms


def _build_dwell_event(dwell: Dwell, ended: bool) -> DwellEvent:
    return DwellEvent(dwell.region.name, ended, dwell.start_ms, dwell.last_inside_ms - dwell.start_ms)
