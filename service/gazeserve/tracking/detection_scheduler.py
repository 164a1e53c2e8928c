"""Chooses the ROIs of each stream frame, and schedules the more expensive full detections."""

import math
from dataclasses import replace

from gazeserve.pipeline.types import DetectionLevel, FaceRoi, Frame, FrameResult, LandmarkKeyframe
from gazeserve.tracking.association import PROXIMITY_THRESHOLD
from gazeserve.tracking.stream_tracker import TRACK_TIMEOUT_MS, FaceTrack, StreamTracker

FULL_DETECTION_INTERVAL_MS = 500
MIN_DETECTION_INTERVAL_MS = 200  # for a detection that the tracker requests
MAX_FRAMES_BETWEEN_DETECTIONS = 12
MIN_FRAMES_BETWEEN_DETECTIONS = 6  # without it, an overloaded server would run a full detection on every frame
EXTENDED_INTERVAL_FACTOR = 2  # applies to the interval and to the maximum frame count
EXHAUSTIVE_DETECTION_PERIOD = 4  # every fourth full detection uses DetectionLevel.ALL
CROP_LOOKAHEAD_FRAMES = 3  # a client receives a crop after it has sent the next frame


class DetectionScheduler:
    """Sets the search options of a stream's frames. Pass each frame to `prepare_frame`, and its result to `update`."""

    def __init__(self, tracker: StreamTracker) -> None:
        self._tracker = tracker
        self._last_detection_ms = -math.inf
        self._frames_since_detection = 0
        self._detection_count = 0
        self._last_occupied_ms: float | None = None
        self._long_side_px = 1
        self._for_calibration = False
        self._keyframes: tuple[LandmarkKeyframe, ...] = ()

    def prepare_frame(self, frame: Frame, time_ms: float, mask_count: int = 0) -> Frame:
        """Return `frame` with the ROIs predicted for `time_ms`, a detection level and a face count.

        Each of `mask_count` exclusion masks may contain a face, which must not displace a visitor from the search.
        """
        tracker = self._tracker
        self._for_calibration = frame.for_calibration
        is_detection_due = frame.crop is None and self.is_full_detection_due(time_ms)
        self._frames_since_detection += 1
        if is_detection_due:
            # One extra face lets a new visitor replace an unreadable or static one.
            max_faces = self._get_face_limit(mask_count) + self._has_replaceable_visitor(time_ms)
            return self._prepare_full_detection(frame, time_ms, max_faces)
        if not tracker.visitors:
            was_just_occupied = self._last_occupied_ms is None or time_ms - self._last_occupied_ms < TRACK_TIMEOUT_MS
            level = DetectionLevel.TILED if was_just_occupied else DetectionLevel.NEAR
            return self._set_search_options(frame, [], time_ms, self._get_face_limit(mask_count), level)
        tracks = self._select_tracks(time_ms)
        return self._set_search_options(frame, tracks, time_ms, len(tracks), DetectionLevel.FAR)

    def update(self, frame_result: FrameResult, time_ms: float) -> None:
        """Record the frame's size, its keyframes and whether a visitor is in view. Call it after the tracker's."""
        self._keyframes = frame_result.keyframes
        self._long_side_px = max(frame_result.width_px, frame_result.height_px)
        if self._last_occupied_ms is None or any(track.motion.is_visible for track in self._tracker.visitors):
            self._last_occupied_ms = time_ms

    def is_full_detection_due(self, time_ms: float) -> bool:
        """Return whether the next frame gets a full detection, if it is whole and is captured at `time_ms`."""
        elapsed_ms = time_ms - self._last_detection_ms
        if elapsed_ms >= (MIN_DETECTION_INTERVAL_MS if self._tracker.is_detection_needed else TRACK_TIMEOUT_MS):
            return True
        factor = EXTENDED_INTERVAL_FACTOR if self._can_extend_interval(time_ms) else 1
        if elapsed_ms >= factor * FULL_DETECTION_INTERVAL_MS:
            return self._frames_since_detection + 1 >= MIN_FRAMES_BETWEEN_DETECTIONS
        return self._frames_since_detection + 1 >= factor * MAX_FRAMES_BETWEEN_DETECTIONS

    def predict_searched_rois(self, time_ms: float, step_ms: float) -> list[FaceRoi] | None:
        """Return ROIs that span what the frames after `time_ms` are searched for, if they come every `step_ms`.

        The list is empty without visitors. Return None if a tracked face is hidden, since it may reappear anywhere.
        """
        tracks = self._select_tracks(time_ms) if self._tracker.visitors else []
        if not all(track.motion.is_visible for track in tracks):
            return None
        times_ms = (time_ms, time_ms + CROP_LOOKAHEAD_FRAMES * step_ms)
        return [track.motion.predict_roi(at_ms).scale_by(self._long_side_px) for track in tracks for at_ms in times_ms]

    def _can_extend_interval(self, time_ms: float) -> bool:
        """Return whether readable viewers hold every slot of a stream that counts nobody, with no one else in view.

        A calibrated stream keeps the shorter interval, because its error would rise by 1.5%.
        """
        tracker = self._tracker
        return (
            not (tracker.counts_visitors or self._for_calibration)
            and sum(track.is_readable for track in tracker.visitors) == tracker.max_visitors
            and all(track.liveness.is_static for track in tracker.bystanders)
            and not self._has_replaceable_visitor(time_ms)
        )

    def _has_replaceable_visitor(self, time_ms: float) -> bool:
        return any(self._tracker.is_replaceable(track, time_ms) for track in self._tracker.visitors)

    def _select_tracks(self, time_ms: float) -> list[FaceTrack]:
        """Return the visitors, and the bystanders that may replace or be mistaken for one."""
        return self._tracker.visitors + [
            track
            for track in self._tracker.bystanders
            if not track.liveness.is_static
            and (self._has_replaceable_visitor(time_ms) or self._is_near_visitor(track, time_ms))
        ]

    def _get_face_limit(self, mask_count: int) -> int:
        static_count = sum(track.liveness.is_static for track in self._tracker.bystanders)
        return self._tracker.max_visitors + static_count + mask_count

    def _is_near_visitor(self, bystander: FaceTrack, time_ms: float) -> bool:
        roi = bystander.motion.predict_roi(time_ms)
        return any(track.motion.roi.compute_distance(roi) < PROXIMITY_THRESHOLD for track in self._tracker.visitors)

    def _prepare_full_detection(self, frame: Frame, time_ms: float, max_faces: int) -> Frame:
        """Request a full detection, which finds new faces."""
        tracker = self._tracker
        is_exhaustive_due = self._detection_count % EXHAUSTIVE_DETECTION_PERIOD == 0
        has_hidden_visitor = not all(track.motion.is_visible for track in tracker.visitors)
        level = DetectionLevel.ALL if is_exhaustive_due or has_hidden_visitor else DetectionLevel.FAR
        self._last_detection_ms = time_ms
        self._frames_since_detection = 0
        self._detection_count += 1
        frame = self._set_search_options(frame, tracker.tracks, time_ms, max_faces, level)
        return replace(frame, full_detection=True)

    def _set_search_options(
        self, frame: Frame, tracks: list[FaceTrack], time_ms: float, max_faces: int, level: DetectionLevel
    ) -> Frame:
        tracked_rois = tuple(
            track.motion.predict_roi(time_ms).scale_by(self._long_side_px) for track in tracks if track.face
        )
        eye_patch_rois = tuple(track.liveness.anchor_roi for track in self._tracker.tracks)
        return replace(
            frame,
            max_faces=max_faces,
            tracked_rois=tracked_rois,
            detection_level=level,
            eye_patch_rois=eye_patch_rois,
            keyframes=self._keyframes,
        )
