"""Data association: a constant-velocity motion model per face, and gated Hungarian matching to detections.

ROIs are normalized by the frame's longer side. Distances are in units of ROI size, which is 1.5 times the face's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from gazeserve.pipeline.types import FaceRoi, FrameResult

GATE_RADIUS = 0.6
GATE_GROWTH_PER_S = 1.5
NEW_TRACK_COST_FACTOR = 0.5  # scales the costs of a track that has no velocity estimate yet
PROXIMITY_THRESHOLD = 1.5
OVERLAP_THRESHOLD = 0.7  # below this distance one face occludes the other and biases its landmarks
STOP_PENALTY = 0.3  # added to the cost of the hypothesis that a hidden face stopped moving
VELOCITY_TIME_CONSTANT_MS = 300
MIN_VELOCITY_WINDOW_MS = 100
MAX_EXTRAPOLATION_MS = 1500
REST_RADIUS = 0.2
MIN_REST_DURATION_MS = 700


def get_normalized_rois(frame_result: FrameResult) -> list[FaceRoi]:
    """Return the faces' ROIs divided by the frame's longer side, so that tracks survive a change of resolution."""
    scale = 1 / max(frame_result.width_px, frame_result.height_px)
    return [face.roi.scale_by(scale) for face in frame_result.faces]


@dataclass(slots=True, eq=False)
class MotionModel:
    """A face's last ROI and its velocity, estimated as a ratio of exponentially decayed sums."""

    roi: FaceRoi
    last_seen_ms: float
    is_visible: bool = True
    is_new: bool = False
    _displacement: complex = 0
    """The decayed sum of displacements, as x + yj."""
    _elapsed_ms: float = 0
    """The decayed sum of their durations."""
    rest_roi: FaceRoi | None = None
    """Where the face last stayed within `REST_RADIUS` for `MIN_REST_DURATION_MS`."""
    last_rest_ms: float = 0
    """When it was last seen there."""
    _rest_start: tuple[FaceRoi, float] | None = None
    """The ROI and the time since which the face has stayed within `REST_RADIUS` of that ROI."""

    def predict_roi(self, time_ms: float) -> FaceRoi:
        """Extrapolate the ROI to `time_ms` at constant velocity, by at most `MAX_EXTRAPOLATION_MS`."""
        roi = self.roi
        velocity = self._displacement / (self._elapsed_ms or 1)
        offset = velocity * min(max(time_ms - self.last_seen_ms, 0), MAX_EXTRAPOLATION_MS)
        return FaceRoi(roi.x_px + offset.real, roi.y_px + offset.imag, roi.size_px, roi.roll_deg, roi.input_offset)

    def update(self, roi: FaceRoi, time_ms: float, is_overlapping: bool) -> None:
        """Record an observation. An overlapping one may be misassigned, so it keeps an established velocity."""
        step_ms = time_ms - self.last_seen_ms
        keeps_velocity = is_overlapping and self._elapsed_ms > MIN_VELOCITY_WINDOW_MS
        if step_ms > 0 and not keeps_velocity:
            decay = math.exp(-step_ms / VELOCITY_TIME_CONSTANT_MS)
            displacement = complex(roi.x_px - self.roi.x_px, roi.y_px - self.roi.y_px)
            self._displacement = decay * self._displacement + displacement
            self._elapsed_ms = decay * self._elapsed_ms + step_ms
        self.roi = roi
        self.last_seen_ms = time_ms
        self.is_visible = True
        self.is_new = not self._elapsed_ms
        self._update_rest(roi, time_ms)

    def _update_rest(self, roi: FaceRoi, time_ms: float) -> None:
        if self._rest_start is None or self._rest_start[0].compute_distance(roi) > REST_RADIUS:
            self._rest_start = (roi, time_ms)
        elif time_ms - self._rest_start[1] >= MIN_REST_DURATION_MS:
            self.rest_roi = roi
            self.last_rest_ms = time_ms

    def compute_costs(self, rois: Sequence[FaceRoi], time_ms: float) -> list[float]:
        """Return each ROI's assignment cost: its distance from the predicted ROI or, penalized, from the last one."""
        predicted_roi = self.predict_roi(time_ms)
        stop_penalty = STOP_PENALTY if 0 < predicted_roi.x_px < 1 else math.inf  # a face that left the frame is gone
        factor = NEW_TRACK_COST_FACTOR if self.is_new else 1
        return [
            factor * min(predicted_roi.compute_distance(roi), self.roi.compute_distance(roi) + stop_penalty)
            for roi in rois
        ]

    def get_gate_radius(self, time_ms: float) -> float:
        """Return the largest cost of a valid match, which grows with the time since the last observation."""
        unseen_s = abs(time_ms - self.last_seen_ms) / 1000  # timestamps decrease where recordings are concatenated
        return GATE_RADIUS + GATE_GROWTH_PER_S * unseen_s


def associate_detections(
    motion_models: Sequence[MotionModel], rois: Sequence[FaceRoi], time_ms: float, max_gate_radius: float = math.inf
) -> dict[int, int]:
    """Solve the linear assignment problem, and map indices of `motion_models` to indices of `rois` within the gate."""
    if not (motion_models and rois):
        return {}
    costs = [model.compute_costs(rois, time_ms) for model in motion_models]
    is_single_pair = len(motion_models) == len(rois) == 1
    # Squared costs would favor shifting every track to its neighbor. Square roots favor the tracks that did not move.
    pairs = [(0, 0)] if is_single_pair else zip(*linear_sum_assignment(np.sqrt(costs)), strict=True)
    return {
        int(track_index): int(roi_index)
        for track_index, roi_index in pairs
        if costs[track_index][roi_index] < min(motion_models[track_index].get_gate_radius(time_ms), max_gate_radius)
    }
