"""Tracks every face of a clip with the streams' tracker, and joins the tracks into people by position and size."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from gazeserve.pipeline.types import DetectionLevel, Face, FaceRoi, Frame, FrameResult, LandmarkKeyframe, RoiOffset
from gazeserve.tracking.association import PROXIMITY_THRESHOLD, MotionModel, associate_detections, get_normalized_rois
from gazeserve.tracking.stream_tracker import PERSONAL_LIVENESS_TIMEOUT_MS, TRACK_TIMEOUT_MS, StreamTracker

MAX_FACES = 5
MAX_TRACKS = 64  # hidden faces keep their tracks for a while, so there are more tracks than faces
MAX_PEOPLE = 100
FULL_DETECTION_INTERVAL_MS = 1000
ABSENCE_DETECTION_INTERVAL_MS = 250  # while someone who was seen earlier is out of view
EXHAUSTIVE_INTERVAL_RATIO = 4  # `DetectionLevel.ALL` takes about seven times as long as `FAR` in a 720p frame
MAX_RETURN_SIZE_RATIO = 1.5  # between the face that left and the one that appears, if they are one person
MIN_PERSON_FRAMES = 5  # a shorter track is a false positive, unless there is no other
SIMILAR_PRESENCE_RATIO = 0.8


@dataclass(eq=False)
class ClipPerson:
    """The observations of one person, or of one uninterrupted track."""

    first_roi: FaceRoi
    last_roi: FaceRoi
    """Both ROIs are normalized by the frame's longer side."""
    faces_by_frame: dict[int, Face] = field(default_factory=dict)
    input_offset: RoiOffset = field(default_factory=RoiOffset)
    """That of the latest detection. The frames that were in flight during it still report an older one."""
    was_live: bool = False
    was_static: bool = False
    """Whether the face ever showed liveness, and whether it showed none for `PERSONAL_LIVENESS_TIMEOUT_MS`."""

    def count_readable_frames(self) -> int:
        """Return the number of frames in which the face is near and bright enough for gaze estimation."""
        return sum(face.status not in ("too_far", "too_dark") for face in self.faces_by_frame.values())


class ClipTracker:
    """Collects the observations of up to `MAX_FACES` simultaneous faces.

    Pass each frame to `prepare_frame` and its result to `update`, both in order. `prepare_frame` may run several
    frames ahead of `update`.
    """

    def __init__(self) -> None:
        self._tracker = StreamTracker(MAX_TRACKS)
        self._tracks_by_id: dict[int, ClipPerson] = {}
        self._visible_motions: list[MotionModel] = []
        self._visible_rois: list[FaceRoi] = []
        self._max_visible_count = 0
        self._frame_count = 0
        self._last_detection_ms = -math.inf
        self._last_exhaustive_detection_ms = -math.inf
        self._last_redetection_ms = -math.inf
        self._last_loss_ms = -math.inf
        self._long_side_px = 1
        self._keyframes: tuple[LandmarkKeyframe, ...] = ()

    def prepare_frame(self, frame: Frame, time_ms: float) -> Frame:
        """Return `frame` with tracked ROIs, so that the pipeline runs the detector only when that is needed."""
        level = self._select_detection_level(time_ms)
        if level is None:
            return self._set_search_options(frame, len(self._visible_motions), DetectionLevel.ALL)
        self._last_detection_ms = time_ms
        if level == DetectionLevel.ALL:
            self._last_exhaustive_detection_ms = time_ms
        # Tracked landmarks keep their detection's bias, which changes with the head's pose. So detect those faces too.
        if abs(time_ms - self._last_redetection_ms) >= FULL_DETECTION_INTERVAL_MS:
            self._last_redetection_ms = time_ms
            frame = replace(frame, full_detection=True)
        return self._set_search_options(frame, MAX_FACES, level)

    def prepare_retry(self, frame: Frame, frame_result: FrameResult, time_ms: float) -> Frame | None:
        """Return a frame to analyze again if a visible face is missing from `frame_result`, or else None."""
        if frame.max_faces == MAX_FACES and frame.detection_level == DetectionLevel.ALL:
            return None
        assignments = associate_detections(self._visible_motions, get_normalized_rois(frame_result), time_ms)
        if len(assignments) == len(self._visible_motions):
            return None
        return replace(self._set_search_options(frame, MAX_FACES, DetectionLevel.ALL), is_retry=True)

    def update(self, frame_result: FrameResult, time_ms: float) -> None:
        """Add the faces of the next frame to their tracks."""
        self._long_side_px = max(frame_result.width_px, frame_result.height_px)
        self._keyframes = frame_result.keyframes
        self._tracker.expire_tracks(time_ms)
        self._tracker.update(frame_result, time_ms)
        visible_tracks = [track for track in self._tracker.visitors if track.motion.is_visible]
        for track in visible_tracks:
            assert track.face
            roi = track.motion.roi
            observations = self._tracks_by_id.setdefault(track.track_id, ClipPerson(roi, roi))
            observations.last_roi = roi
            if track.face.detected:
                observations.input_offset = roi.input_offset
            observations.was_live |= track.liveness.is_live
            observations.was_static |= track.liveness.idle_ms > PERSONAL_LIVENESS_TIMEOUT_MS
            observations.faces_by_frame[self._frame_count] = track.face
            if len(observations.faces_by_frame) >= MIN_PERSON_FRAMES:
                self._max_visible_count = max(self._max_visible_count, len(visible_tracks))
        if len(visible_tracks) < len(self._visible_motions):
            self._last_loss_ms = time_ms
        self._visible_motions = [track.motion for track in visible_tracks[:MAX_FACES]]
        self._visible_rois = [
            replace(track.motion.roi, input_offset=self._tracks_by_id[track.track_id].input_offset)
            for track in visible_tracks[:MAX_FACES]
        ]
        self._frame_count += 1

    def find_people(self) -> list[ClipPerson]:
        """Return the people, the one with the longest presence first.

        Of similar presences, the earliest leads, and then the largest face.
        A static face that never shows liveness does not lead while another face does show it.
        """
        people: list[ClipPerson] = []
        for track in self._tracks_by_id.values():
            candidates = [person for person in people[-MAX_PEOPLE:] if _may_continue(person, track)]
            if candidates:
                person = min(candidates, key=lambda candidate: candidate.last_roi.compute_distance(track.first_roi))
                person.faces_by_frame |= track.faces_by_frame
                person.last_roi = track.last_roi
                person.was_live |= track.was_live
                person.was_static |= track.was_static
            else:
                people.append(replace(track, faces_by_frame=dict(track.faces_by_frame)))
        people = [person for person in people if len(person.faces_by_frame) >= MIN_PERSON_FRAMES] or people
        people.sort(key=lambda person: (person.count_readable_frames(), len(person.faces_by_frame)), reverse=True)
        if not people:
            return []
        has_live_person = any(person.was_live for person in people)
        eligible = [person for person in people if person.was_live or not (person.was_static and has_live_person)]
        min_frame_count = SIMILAR_PRESENCE_RATIO * eligible[0].count_readable_frames()
        contenders = (person for person in eligible if person.count_readable_frames() >= min_frame_count)
        viewer = min(contenders, key=lambda person: (min(person.faces_by_frame), -person.first_roi.size_px))
        return [viewer, *(person for person in people if person is not viewer)][:MAX_PEOPLE]

    def _set_search_options(self, frame: Frame, max_faces: int, level: DetectionLevel) -> Frame:
        long_side_px = max(frame.image.shape) if isinstance(frame.image, np.ndarray) else self._long_side_px
        tracked_rois = tuple(roi.scale_by(long_side_px) for roi in self._visible_rois)
        eye_patch_rois = tuple(track.liveness.anchor_roi for track in self._tracker.tracks if track.motion.is_visible)
        return replace(
            frame,
            max_faces=max_faces,
            tracked_rois=tracked_rois,
            detection_level=level,
            eye_patch_rois=eye_patch_rois,
            keyframes=self._keyframes,
        )

    def _select_detection_level(self, time_ms: float) -> DetectionLevel | None:
        """Return the level of this frame's search for new faces, or None if none is due."""
        motions = self._visible_motions
        is_someone_absent = len(motions) < self._max_visible_count
        if (is_someone_absent or not motions) and abs(time_ms - self._last_loss_ms) < TRACK_TIMEOUT_MS:
            return DetectionLevel.ALL
        interval_ms = ABSENCE_DETECTION_INTERVAL_MS if is_someone_absent else FULL_DETECTION_INTERVAL_MS
        exhaustive_interval_ms = EXHAUSTIVE_INTERVAL_RATIO * interval_ms if motions else ABSENCE_DETECTION_INTERVAL_MS
        if abs(time_ms - self._last_exhaustive_detection_ms) >= exhaustive_interval_ms:
            return DetectionLevel.ALL
        if not motions or abs(time_ms - self._last_detection_ms) >= interval_ms:
            return DetectionLevel.FAR
        has_close_faces = any(
            motion.roi.compute_distance(other.roi) < PROXIMITY_THRESHOLD
            for index, motion in enumerate(motions)
            for other in motions[:index]
        )
        return DetectionLevel.FAR if has_close_faces else None


def _may_continue(person: ClipPerson, track: ClipPerson) -> bool:
    """Return whether `track` can be `person` again: it has a similar size, and they share no frame."""
    log_size_ratio = math.log(track.first_roi.size_px / person.last_roi.size_px)
    has_similar_size = abs(log_size_ratio) < math.log(MAX_RETURN_SIZE_RATIO)
    return has_similar_size and person.faces_by_frame.keys().isdisjoint(track.faces_by_frame.keys())
