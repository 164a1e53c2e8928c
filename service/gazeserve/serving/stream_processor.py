"""Processes the frames of one live stream: inference, tracking, visits and attention. It is transport-independent."""

from copy import copy
from dataclasses import dataclass, replace

from gazeserve.attention.counters import AttentionCounters
from gazeserve.errors import InvalidInput, ServiceUnavailable
from gazeserve.eye_movements.fixations import Fixation, Point2D
from gazeserve.pipeline.types import Frame, FrameResult
from gazeserve.schemas.frame_crop import FrameCrop
from gazeserve.schemas.records import ExclusionMask
from gazeserve.schemas.requests import MAX_FACES, StreamQuery
from gazeserve.schemas.stream_messages import CropRequest
from gazeserve.serving.calibration import store_calibration_sample
from gazeserve.serving.pursuit_calibration import update_pursuits
from gazeserve.serving.runtime import Runtime
from gazeserve.serving.stream_session import StreamSession
from gazeserve.sessions.context import SessionContext
from gazeserve.tracking.crop_planner import CropPlanner, is_crop_sufficient
from gazeserve.tracking.detection_scheduler import DetectionScheduler
from gazeserve.tracking.empty_scene_throttle import EmptySceneThrottle
from gazeserve.tracking.exclusion_masks import remove_masked_faces
from gazeserve.tracking.stream_clock import FrameTiming, StreamClock
from gazeserve.tracking.time_budget import get_time_budget
from gazeserve.tracking.visit_manager import VisitManager, VisitorEvents

MAX_CAMERA_OUTAGE_S = 10  # after a longer freeze or time without frames, the visitors have left
MAX_CROP_REPEAT_MS = 300  # then only whole frames tell a frozen camera from a motionless part of the scene


@dataclass(frozen=True, slots=True)
class ReceivedFrame:
    """An encoded frame with its metadata. `arrival_ms` is on the server's clock and `capture_ms` on the client's."""

    sequence_number: int
    image: bytes
    arrival_ms: float
    capture_ms: float | None = None
    target: Point2D | None = None
    cue: Point2D | None = None
    crop: FrameCrop | None = None


class StreamProcessor:
    """The state of one live stream. It processes one frame at a time."""

    def __init__(self, runtime: Runtime, context: SessionContext, query: StreamQuery) -> None:
        default_max_faces = MAX_FACES if context.session.mode == "walk_up" else 1
        self.session = StreamSession(runtime, context)
        self.clock = StreamClock(query.live)
        self.visit_manager = VisitManager(query.max_faces or default_max_faces, self.session.uses_visitor_lease)
        self.events: VisitorEvents = []
        """The visitor events that the caller has not yet consumed."""
        self.crop_request: CropRequest | None = None
        """What the client must be told after the last frame, if its crop has changed."""
        self._crop_planner = CropPlanner()
        self._runtime = runtime
        self._query = query
        self._client_key = context.session.id or self
        self._detection_scheduler = DetectionScheduler(self.visit_manager.tracker)
        self._empty_scene_throttle = EmptySceneThrottle()
        self._discarded_counters = AttentionCounters()
        """Receives the counts of a session without an installation."""
        self._is_first_frame = True
        self._primary_track_id: int | None = None

    async def process_frame(self, received_frame: ReceivedFrame) -> FrameResult | None:
        """Analyze one frame, update the visits and append their events. Call `session.refresh_context` first.

        Return None for a frame whose crop is insufficient, which does not advance the stream.
        """
        crop = received_frame.crop
        if crop and not self._query.crop:
            raise InvalidInput("A frame with a crop needs a stream that was opened with ?crop=true.")
        checkpoint = (copy(self.clock), copy(self._detection_scheduler)) if crop else None
        context = self.session.context
        visit_manager = self.visit_manager
        timing = self.clock.advance(received_frame.capture_ms, received_frame.arrival_ms)
        if checkpoint and timing.after_gap:
            self._reject_crop(received_frame, *checkpoint)
            return None
        if timing.after_gap and self.clock.step_ms <= MAX_CAMERA_OUTAGE_S * 1000:
            visit_manager.tracker.skip_gap(self.clock.step_ms)
        self._record_events(visit_manager.expire_visitors(self._get_counters(), timing.time_ms))

        masks = context.installation.exclusion_masks if context.installation else []
        query = self._query
        is_sample = bool(received_frame.target)
        frame = context.build_frame(received_frame.image, 1, query.mirrored, query.enhance, is_sample)
        if crop:
            frame = replace(frame, crop=crop)
        frame = self._detection_scheduler.prepare_frame(frame, timing.time_ms, len(masks))
        result = await self._analyze_frame(frame, timing.time_ms, masks)
        if checkpoint and not is_crop_sufficient(frame, result):
            self._reject_crop(received_frame, *checkpoint)
            return None
        timing = self.clock.detect_freeze(received_frame.image, visit_manager.tracker.are_faces_repeated(result), crop)
        if self.clock.frozen_duration_ms > MAX_CAMERA_OUTAGE_S * 1000:
            self.end_visits()
        if self._is_first_frame:
            self._is_first_frame = False
            await self._restore_visitors(timing.time_ms)

        is_counted = self._update_visits(result, timing)
        self._detection_scheduler.update(result, timing.time_ms)
        if self._query.crop:
            self._plan_crop(frame, result)
        profile_store = self._runtime.store if is_counted else None
        self._record_events(await update_pursuits(visit_manager, context, timing, received_frame.cue, profile_store))
        return result

    async def store_calibration_sample(self, target: Point2D) -> int:
        """Store the primary viewer's gaze in the last frame, labeled with `target`. Return the sample count."""
        session = self.session.context.session
        visitors = self.visit_manager.tracker.visitors
        if not session.id:
            raise InvalidInput("A frame with a target needs a session. Open the stream with ?session_id=.")
        if not await self.session.wait_for_pending_resets():
            raise ServiceUnavailable("The store has not yet deleted the previous visitor's samples. Retry shortly.")
        face = visitors[0].face if visitors and visitors[0].motion.is_visible else None
        return await store_calibration_sample(self._runtime, session, face, *target)

    def end_visits(self) -> None:
        """End every visit and append the resulting events."""
        self._record_events(self.visit_manager.expire_visitors(self._get_counters()))

    async def close(self, is_final: bool) -> None:
        """Flush the stream's state to the store. Unless `is_final`, a reconnecting stream can resume the visits."""
        if is_final:
            self.end_visits()
        await self.session.close(is_final)
        if self.session.context.installation:
            await self._runtime.attention_writer.flush()

    async def _analyze_frame(self, frame: Frame, time_ms: float, masks: list[ExclusionMask]) -> FrameResult:
        if self._query.live and (result := self._empty_scene_throttle.skip_frame(frame, time_ms)):
            self._runtime.metrics.frames.labels(result.status).inc()
            return result
        result = remove_masked_faces(await self._runtime.batcher.analyze_frame(frame, self._client_key), masks)
        self._empty_scene_throttle.record_search(frame, result, time_ms)
        return result

    def _plan_crop(self, frame: Frame, result: FrameResult) -> None:
        clock = self.clock
        scheduler = self._detection_scheduler
        may_be_frozen = clock.unchanged_ms > MAX_CROP_REPEAT_MS
        rois = None if may_be_frozen else scheduler.predict_searched_rois(clock.timing.time_ms, clock.step_ms)
        is_detection_due = scheduler.is_full_detection_due(clock.timing.time_ms + clock.step_ms)
        self.crop_request = self._crop_planner.plan_crop(frame, result, rois, is_detection_due)

    def _reject_crop(self, received_frame: ReceivedFrame, clock: StreamClock, scheduler: DetectionScheduler) -> None:
        """Roll back to the `clock` and `scheduler` from before the frame, so that the client can send it again."""
        self.clock = clock
        self._detection_scheduler = scheduler
        self.crop_request = self._crop_planner.reject_frame(received_frame.sequence_number)

    async def _restore_visitors(self, time_ms: float) -> None:
        if not self.session.uses_visitor_lease:
            return
        await self.session.refresh_context()  # the previous stream may have written its lease since this one opened
        if lease := self.session.context.session.visitor_lease:
            self.visit_manager.restore_visitors(lease.visitors, time_ms)
            self._primary_track_id = self.visit_manager.primary_track_id

    def _get_counters(self) -> AttentionCounters:
        installation = self.session.context.installation
        return self._runtime.attention_writer.get_counters(installation) if installation else self._discarded_counters

    def _update_visits(self, result: FrameResult, timing: FrameTiming) -> bool:
        """Update the tracks, visits and counters with one frame, and return whether it was counted."""
        session = self.session
        if not timing.frozen:
            session.take_over_stale_lease()
        is_counted = self._is_frame_counted(timing)
        counters = self._get_counters()
        if is_counted:
            counters.camera_ms += timing.uptime_delta_ms
            counters.add_exposure(session.context.slide, timing.uptime_delta_ms)
        self._record_events(self.visit_manager.update_tracks(result, timing, counters))
        # The context is read again, because a change of the primary viewer has just cleared its calibration.
        events = self.visit_manager.update_visits(session.context, timing, counters, is_counted)
        self._record_events(events, renews_lease=not timing.frozen and session.is_lease_renewal_due)
        return is_counted

    def _is_frame_counted(self, timing: FrameTiming) -> bool:
        """Return whether the frame is live, from the session's active stream, and within the wall clock's budget."""
        context = self.session.context
        if not (context.installation and self._query.live) or self.session.is_standby:
            return False
        time_budget = get_time_budget(context.session.id, self._runtime.settings.max_clock_lead_s)
        return time_budget.try_consume(timing.uptime_delta_ms)

    def _record_events(self, events: VisitorEvents, renews_lease: bool = False) -> None:
        """Append `events`, and save the visitor lease if the visits changed or if `renews_lease`."""
        self.events += events
        previous_track_id = self._primary_track_id
        self._primary_track_id = self.visit_manager.primary_track_id
        if not self.session.uses_visitor_lease:
            return
        has_primary_changed = previous_track_id != self._primary_track_id
        if renews_lease or has_primary_changed or any(not isinstance(event, Fixation) for _, event in events):
            visitors = self.visit_manager.snapshot_visitors(self.clock.timing.time_ms)
            self.session.save_visitors(visitors, primary_left=has_primary_changed and previous_track_id is not None)
