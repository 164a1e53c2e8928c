"""Applies a fitted feature correction to one face."""

import math

import numpy as np

from gazeserve.calibration.samples import reduce_features
from gazeserve.schemas.calibration import FeatureCorrection
from gazeserve.schemas.face import Gaze, HeadPose

FADE_START_SQUARED_DISTANCE = 8.0  # from the samples' mean inputs, where the samples themselves average just over 1
# How much each of `get_pose_inputs` counts toward that distance, per degree or millimeter.
POSE_INPUT_SCALES = (0.01, 0.01, 0.03, 0.03, 0.03, 0.03, 0.1, 0.1, 0.1)


def get_pose_inputs(gaze: Gaze, head_pose: HeadPose) -> tuple[float, ...]:
    """Return the parametric fit's inputs, then 1 for an intercept. A correction can replace a noisy one by features."""
    return (gaze.yaw_deg, gaze.pitch_deg, *gaze.personal_deg, head_pose.yaw_deg, head_pose.pitch_deg, *gaze.lids_mm, 1)


def compute_feature_shift_deg(
    correction: FeatureCorrection | None, gaze: Gaze, head_pose: HeadPose, features: np.ndarray | None
) -> tuple[float, float]:
    """Return the yaw and pitch to add to the gaze of a face with `features`.

    A linear model extrapolates without limit. So the shift saturates at `max_shift_deg`, and fades to zero, which
    leaves the parametric fit, for features far from those of the calibration samples.
    """
    if correction is None or features is None:
        return 0.0, 0.0
    arrays = correction.arrays
    inputs = np.concatenate((reduce_features(features), get_pose_inputs(gaze, head_pose)))
    if len(inputs) != len(arrays.mean):
        return 0.0, 0.0
    standardized_inputs = (inputs - arrays.mean) * arrays.scale
    squared_distance = float(standardized_inputs.dot(standardized_inputs))
    fade = FADE_START_SQUARED_DISTANCE / max(squared_distance, FADE_START_SQUARED_DISTANCE)
    yaw_deg, pitch_deg = arrays.weights_deg.dot(standardized_inputs).tolist()
    max_yaw_deg, max_pitch_deg = correction.max_shift_deg
    return (
        fade * max_yaw_deg * math.tanh(yaw_deg / max_yaw_deg),
        fade * max_pitch_deg * math.tanh(pitch_deg / max_pitch_deg),
    )
