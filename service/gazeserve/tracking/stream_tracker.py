"""Multi-face tracking for a live stream: assigns track IDs to visitors and selects the primary viewer."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from gazeserve.pipeline.types import Face, FaceRoi, FrameResult
from gazeserve.tracking.association import (
    OVERLAP_THRESHOLD,
    REST_RADIUS,
    MotionModel,
    associate_detections,
    get_normalized_rois,
)
from gazeserve.tracking.liveness import HOLD_TIMEOUT_MS, LivenessDetector

TRACK_TIMEOUT_MS = 2000
OCCLUSION_TIMEOUT_MS = 5000  # for a counted visitor who vanished away from the frame's edges
STATIC_TRACK_TIMEOUT_MS = 600_000
PERSONAL_LIVENESS_TIMEOUT_MS = 8000  # a seated person can be this still, whereas a visitor walks into view
MAX_GATE_RADIUS = 1.2
STATIC_GATE_RADIUS = 0.35  # a partial occlusion moves a static face's ROI by less than this
SAME_POSITION_THRESHOLD = 0.5  # between ROI centers, in units of ROI size
MAX_LOG_SIZE_RATIO = 0.3  # of faces at the same depth; an occluding face is larger, and a face behind is smaller
MAX_STATIC_TRACKS = 32


@dataclass(slots=True, eq=False)
class FaceTrack:
    """The state of one tracked face."""

    motion: MotionModel
    liveness: LivenessDetector
    track_id: int = 0
    """The visitor's number, from 1; 0 for a bystander."""
    face: Face | None = None
    """The latest observation. It contains no pixels."""
    last_readable_ms: float = 0
    """When the track was created, or last had `is_readable`."""
    gap_ms: float = 0
    """The time without frames since the face was last seen."""
    evicted: bool = False
    """Whether it lost its visitor slot to another face."""

    @property
    def is_readable(self) -> bool:
        """Whether the face is visible, not static, and near and bright enough for gaze estimation."""
        status = self.face.status if self.face and self.motion.is_visible else None
        return status in ("ok", "eyes_closed") and not self.liveness.is_static

    def get_hidden_ms(self, time_ms: float) -> float:
        """Return for how long frames have arrived without this face."""
        return time_ms - self.motion.last_seen_ms - self.gap_ms


class StreamTracker:
    """Tracks up to `max_visitors` visitors. Other faces are tracked as bystanders, only to prevent ID switches.

    With `counts_visitors`, a visitor who becomes static is evicted, and a visitor's track survives a longer occlusion.
    """

    def __init__(self, max_visitors: int, counts_visitors: bool = False) -> None:
        self.visitors: list[FaceTrack] = []
        """The primary viewer is first."""
        self.next_track_id = 1
        self.bystanders: list[FaceTrack] = []
        """Static ones are kept while they are hidden, so that they are recognized immediately after an occlusion."""
        self.max_visitors = max_visitors
        self.counts_visitors = counts_visitors
        self.is_detection_needed = False
        """Whether a counting stream cannot predict a face's next ROI: it has no velocity yet, or was just lost."""
        self._frame_width = 1.0
        """As a fraction of the frame's longer side."""

    @property
    def tracks(self) -> list[FaceTrack]:
        """The visitors, then the bystanders."""
        return self.visitors + self.bystanders

    def is_replaceable(self, visitor: FaceTrack, time_ms: float) -> bool:
        """Return whether `visitor` has been unreadable, or has shown no liveness, for longer than its timeout."""
        liveness_timeout_ms = TRACK_TIMEOUT_MS if self.counts_visitors else PERSONAL_LIVENESS_TIMEOUT_MS
        is_unproven = not visitor.liveness.is_live and visitor.liveness.idle_ms > liveness_timeout_ms
        return is_unproven or (visitor.motion.is_visible and time_ms - visitor.last_readable_ms > TRACK_TIMEOUT_MS)

    def is_suspected_poster(self, track: FaceTrack) -> bool:
        """Return whether a counting stream has waited `HOLD_TIMEOUT_MS` for the first evidence of `track`'s liveness.

        Such a face is not reported. It keeps its visit until it is static, so that a very still person loses no time.
        """
        return self.counts_visitors and not track.liveness.is_live and track.liveness.idle_ms > HOLD_TIMEOUT_MS

    def skip_gap(self, gap_ms: float) -> None:
        """Exclude `gap_ms` without frames from every track's timeouts."""
        for track in self.tracks:
            track.gap_ms += gap_ms
            track.last_readable_ms += gap_ms

    def expire_tracks(self, time_ms: float) -> list[FaceTrack]:
        """Remove the tracks that have timed out, and return the visitors among them."""
        expired = [track for track in self.visitors if self._has_expired(track, time_ms)]
        if self.bystanders:
            self.bystanders = [track for track in self.bystanders if not self._has_expired(track, time_ms)]
            static_tracks = _sort_by_priority(track for track in self.bystanders if track.liveness.is_static)
            for track in static_tracks[MAX_STATIC_TRACKS:]:
                self.bystanders.remove(track)
        self._remove_visitors(expired)
        return expired

    def are_faces_repeated(self, frame_result: FrameResult) -> bool:
        """Return whether a live face is in view, and all visible faces have the same pixels as in the last frame."""
        detectors = [track.liveness for track in self.visitors if track.motion.is_visible]
        if not (frame_result.faces and any(detector.is_live for detector in detectors)):
            return False
        return all(detector.is_repeated(frame_result.eye_patches.get(detector.anchor_roi)) for detector in detectors)

    def update(self, frame_result: FrameResult, time_ms: float, is_frozen: bool = False) -> list[FaceTrack]:
        """Assign the frame's faces to tracks, and return the visitors that lost their slots."""
        frame_result = _drop_false_positives(frame_result)
        self._frame_width = frame_result.width_px / max(frame_result.width_px, frame_result.height_px)
        rois = get_normalized_rois(frame_result)
        tracks = self.tracks
        had_bystanders = any(not track.liveness.is_static for track in self.bystanders)
        assignments = _assign_tracks(tracks, frame_result.faces, rois, time_ms)
        readable_tracks = [track for track in tracks if track.is_readable]
        predictions = [(track, track.motion.predict_roi(time_ms)) for track in tracks] if len(tracks) > 1 else []
        for known_track in tracks:
            known_track.motion.is_visible = False
        for face_index, (face, roi) in enumerate(zip(frame_result.faces, rois, strict=True)):
            track = assignments.get(face_index)
            if track and track in readable_tracks and not (_is_confirmed(face) or face.status == "eyes_closed"):
                # The face may have left its ROI, so this position must not change the motion model.
                track.face = face
                track.motion.is_visible = True
                continue
            if track is None:
                if not _is_confirmed(face):
                    continue
                track = FaceTrack(MotionModel(roi, time_ms), LivenessDetector(roi), last_readable_ms=time_ms)
                self.bystanders.append(track)
            is_overlapping = any(
                other is not track and roi.compute_distance(predicted_roi) < OVERLAP_THRESHOLD
                for other, predicted_roi in predictions
            )
            eye_patch = frame_result.eye_patches.get(track.liveness.anchor_roi)
            track.liveness.update(face, roi, eye_patch, 0 if is_frozen else track.get_hidden_ms(time_ms))
            track.motion.update(roi, time_ms, is_overlapping)
            track.face = face
            track.gap_ms = 0
            if track.is_readable:
                track.last_readable_ms = time_ms
        self.is_detection_needed = self.counts_visitors and (
            any(not (track.is_readable or track.liveness.is_static) for track in readable_tracks)
            or any(track.motion.is_new and track.motion.is_visible for track in self.tracks)
        )
        evicted = [track for track in self.visitors if self.counts_visitors and track.liveness.is_static]
        self._evict_visitors(evicted)
        if not self.bystanders and len(self.visitors) <= 1:
            return evicted
        if not had_bystanders:
            evicted += self._evict_replaced_viewer()
        return evicted + self._promote_bystanders(time_ms)

    def _yields_to(self, visitor: FaceTrack, other: FaceTrack, time_ms: float) -> bool:
        """Return whether `other` takes the slot or the primary role of `visitor`."""
        is_other_preferred = self._is_viewer(other) and (other.liveness.is_live or not self._is_viewer(visitor))
        return is_other_preferred and self.is_replaceable(visitor, time_ms)

    def _is_viewer(self, track: FaceTrack) -> bool:
        return track.is_readable and not self.is_suspected_poster(track)

    def _has_expired(self, track: FaceTrack, time_ms: float) -> bool:
        hidden_ms = track.get_hidden_ms(time_ms)
        if hidden_ms <= TRACK_TIMEOUT_MS:
            return False
        if not track.track_id:
            return not track.liveness.is_static or hidden_ms > STATIC_TRACK_TIMEOUT_MS
        predicted_roi = track.motion.predict_roi(time_ms)
        edge_distance = min(predicted_roi.x_px, self._frame_width - predicted_roi.x_px)
        may_be_occluded = self.counts_visitors and edge_distance > predicted_roi.size_px / 2
        return not may_be_occluded or hidden_ms > OCCLUSION_TIMEOUT_MS

    def _remove_visitors(self, tracks: list[FaceTrack]) -> None:
        if tracks:
            remaining = [track for track in self.visitors if track not in tracks]
            self.visitors = _sort_by_priority(remaining) if self.visitors[0] in tracks else remaining

    def _evict_visitors(self, tracks: list[FaceTrack]) -> None:
        self._remove_visitors(tracks)
        self.bystanders += [replace(track, track_id=0, evicted=True) for track in tracks]

    def _evict_replaced_viewer(self) -> list[FaceTrack]:
        """With one visitor slot, evict a hidden viewer without a timeout when a face of similar size appears."""
        if self.max_visitors > 1 or not self.visitors or self.visitors[0].motion.is_visible:
            return []
        viewer_size = self.visitors[0].motion.roi.size_px
        new_tracks = (track for track in self.bystanders if not track.liveness.is_static)
        log_size_ratios = (math.log(track.motion.roi.size_px / viewer_size) for track in new_tracks)
        return [self.visitors.pop()] if any(abs(ratio) < MAX_LOG_SIZE_RATIO for ratio in log_size_ratios) else []

    def _promote_bystanders(self, time_ms: float) -> list[FaceTrack]:
        """Fill the visitor slots, select the primary viewer, and return the visitors that this evicts."""
        evicted = []
        candidates = (track for track in self.bystanders if track.motion.is_visible and not track.liveness.is_static)
        for candidate in _sort_by_priority(candidates):
            if len(self.visitors) == self.max_visitors:
                yielding = [track for track in self.visitors if self._yields_to(track, candidate, time_ms)][-1:]
                self._evict_visitors(yielding)
                evicted += yielding
            may_return = candidate.is_readable or not candidate.evicted
            if len(self.visitors) < self.max_visitors and may_return:
                self.bystanders.remove(candidate)
                self.visitors.append(candidate)
                candidate.track_id = self.next_track_id
                self.next_track_id += 1
        if any(self._yields_to(self.visitors[0], track, time_ms) for track in self.visitors[1:]):
            self.visitors = sorted(_sort_by_priority(self.visitors), key=lambda track: not self._is_viewer(track))
        return evicted


def _is_confirmed(face: Face) -> bool:
    """Return whether `face` is certainly one. A tracked ROI with part of a face, or none, yields spurious landmarks."""
    return face.detected or face.status == "ok"


def _drop_false_positives(frame_result: FrameResult) -> FrameResult:
    """Drop unconfirmed faces that overlap a detected one."""
    if len(frame_result.faces) < 2:
        return frame_result
    detected_rois = [face.roi for face in frame_result.faces if face.detected]
    faces = (
        face
        for face in frame_result.faces
        if _is_confirmed(face)
        or all(roi.compute_center_distance(face.roi) > OVERLAP_THRESHOLD for roi in detected_rois)
    )
    return replace(frame_result, faces=tuple(faces))


def _assign_tracks(
    tracks: list[FaceTrack], faces: Sequence[Face], rois: list[FaceRoi], time_ms: float
) -> dict[int, FaceTrack]:
    """Map indices of `faces` and their normalized `rois` to tracks, in a cascade from the most certain matches."""
    assignments = _assign_static_tracks(tracks, rois, time_ms)
    confirmed_indices = {index for index, face in enumerate(faces) if _is_confirmed(face)}
    for assign, is_confirmed in (
        (_assign_by_rest_position, True),
        (_assign_by_motion, True),
        (_assign_by_motion, False),
        (_assign_by_center, True),
        (_assign_by_center, False),
    ):
        if len(assignments) == len(rois):
            break
        free_tracks = [track for track in tracks if not (track.liveness.is_static or track in assignments.values())]
        free_rois = {
            index: roi
            for index, roi in enumerate(rois)
            if index not in assignments and (index in confirmed_indices) == is_confirmed
        }
        assignments |= assign(free_tracks, free_rois, time_ms)
    return assignments


def _assign_by_rest_position(tracks: list[FaceTrack], rois: dict[int, FaceRoi], time_ms: float) -> dict[int, FaceTrack]:
    """Match each face that is where a track recently rested, unless another visible track has arrived there.

    A passer-by who hides a visitor may capture their track. It then returns to the visitor when they reappear.
    """
    assignments: dict[int, FaceTrack] = {}
    if not rois:
        return assignments
    for track in sorted(tracks, key=lambda track: -track.motion.last_rest_ms):
        rest_roi = track.motion.rest_roi
        if rest_roi is None or time_ms - track.motion.last_rest_ms - track.gap_ms > OCCLUSION_TIMEOUT_MS:
            continue
        distance, index = min((rest_roi.compute_distance(roi), index) for index, roi in rois.items())
        has_moved_away = rest_roi.compute_distance(track.motion.roi) > REST_RADIUS
        min_other_cost = SAME_POSITION_THRESHOLD if has_moved_away else distance
        other_motions = (other.motion for other in tracks if other is not track and other.motion.is_visible)
        other_costs = (motion.compute_costs([rois[index]], time_ms)[0] for motion in other_motions)
        if distance < REST_RADIUS and all(cost >= min_other_cost for cost in other_costs):
            assignments.setdefault(index, track)
    return assignments


def _assign_by_motion(tracks: list[FaceTrack], rois: dict[int, FaceRoi], time_ms: float) -> dict[int, FaceTrack]:
    """Match faces to the tracks' predicted ROIs. After a long occlusion only the same position identifies a visitor."""
    indices = list(rois)
    matches = associate_detections([track.motion for track in tracks], list(rois.values()), time_ms, MAX_GATE_RADIUS)
    assignments = {indices[roi_index]: tracks[track_index] for track_index, roi_index in matches.items()}
    return {
        index: track
        for index, track in assignments.items()
        if track.get_hidden_ms(time_ms) <= TRACK_TIMEOUT_MS
        or track.motion.roi.compute_distance(rois[index]) < OVERLAP_THRESHOLD
    }


def _assign_by_center(tracks: list[FaceTrack], rois: dict[int, FaceRoi], time_ms: float) -> dict[int, FaceTrack]:
    """Match faces to visible tracks by position alone: a hand or the frame's edge can change an ROI's size abruptly."""
    assignments: dict[int, FaceTrack] = {}
    for track in (track for track in tracks if track.motion.is_visible):
        predicted_roi = track.motion.predict_roi(time_ms)
        for index, roi in rois.items():
            if index not in assignments and predicted_roi.compute_center_distance(roi) < SAME_POSITION_THRESHOLD:
                assignments[index] = track
                break
    return assignments


def _assign_static_tracks(tracks: list[FaceTrack], rois: list[FaceRoi], time_ms: float) -> dict[int, FaceTrack]:
    """Map the indices of `rois` at a static track's position to that track, unless a live face is as near."""
    assignments: dict[int, FaceTrack] = {}
    static_tracks = [track for track in tracks if track.liveness.is_static]
    if not (static_tracks and rois):
        return assignments
    live_rois = [
        track.motion.predict_roi(time_ms) for track in tracks if track.liveness.is_live and track.motion.is_visible
    ]
    for track in static_tracks:
        anchor_roi = track.liveness.anchor_roi
        # A partly hidden face has a smaller ROI, so only a larger size counts against a match.
        distances = [
            anchor_roi.compute_distance(replace(roi, size_px=max(roi.size_px, anchor_roi.size_px))) for roi in rois
        ]
        index = distances.index(min(distances))
        live_distances = (live_roi.compute_distance(rois[index]) for live_roi in live_rois)
        if distances[index] < min(STATIC_GATE_RADIUS, min(live_distances, default=math.inf)):
            assignments.setdefault(index, track)
    return assignments


def _sort_by_priority(tracks: Iterable[FaceTrack]) -> list[FaceTrack]:
    """Sort visible tracks first, then live ones, and within each group the largest face first."""
    return sorted(
        tracks, key=lambda track: (not track.motion.is_visible, not track.liveness.is_live, -track.motion.roi.size_px)
    )
