"""Fits a visitor's correction to a few seconds of pursuit, changing only what those samples support.

The frames of one window share a local error, which the visitor's other frames do not have. An ordinary fit absorbs it,
and so harms a visitor whose bias is smaller than that error. Pairs of values are horizontal and vertical.
"""

import math
from collections.abc import Sequence

import numpy as np

from gazeserve.calibration.fitting import build_rays, cluster_targets
from gazeserve.calibration.priors import GaussianPrior, build_subject_prior
from gazeserve.calibration.projection import (
    PITCH_OFFSET_INDEX,
    YAW_OFFSET_INDEX,
    CalibrationParameters,
    GazeRays,
    compute_corrected_angles_deg,
)
from gazeserve.calibration.pursuit import compute_mm_per_deg
from gazeserve.calibration.solver import Observations, solve_parameters
from gazeserve.schemas.calibration import CalibrationSample, Correction
from gazeserve.schemas.screen import ScreenGeometry

LOCAL_ERROR_DEG = (2.0, 2.5)
GAIN_ERROR = (0.2, 0.6)  # adds local error in proportion to the cue's distance from the screen's center
LOCAL_ERROR_EXTENT_DEG = 4.0  # a cue with this standard deviation along its minor axis halves the local error variance
MIN_GAIN_EXTENT_DEG = 3.0  # with a smaller standard deviation of the cue, noise alone lowers a fitted gain
MAX_FIXATION_COUNT = 10  # the samples of a fit weigh at most as much as this many independent fixations
PERSONAL_PITCH_GAIN = 0.5  # the weight of the network's personal output in a pitch whose fitted change is discarded

_FIELDS = CalibrationParameters._fields
_YAW_MASK = np.isin(_FIELDS, ["yaw_offset_deg", "yaw_gain", "head_yaw_gain", "personal_yaw_gain"])
_PITCH_MASK = np.isin(
    _FIELDS, ["pitch_offset_deg", "pitch_gain", "head_pitch_gain", "personal_pitch_gain", "lid_gain", "corner_gain"]
)
_AXIS_MASKS = np.array([_YAW_MASK, _PITCH_MASK])
"""`(2, P)`: the parameters in which the corrected yaw, and the corrected pitch, are linear."""


def fit_pursuit_correction(
    samples: Sequence[CalibrationSample], geometry: ScreenGeometry, profile: Correction | None
) -> Correction:
    """Fit the gaze angles to the `samples` of a followed cue, then shrink each angle's change toward `profile`.

    The shrinkage is a non-negative garrote: it discards a change within the local error, and keeps a large one almost
    whole. A discarded pitch still gains the personal output's variation about its median, which needs no offset.
    """
    rays = build_rays(samples, geometry)
    targets = np.array([(sample.x, sample.y) for sample in samples])
    mm_per_deg = compute_mm_per_deg(samples)
    cue_deg = (targets - 0.5) * (geometry.width_mm, geometry.height_mm) / mm_per_deg
    initial = CalibrationParameters.from_correction(profile)
    weights = np.full(len(samples), min(MAX_FIXATION_COUNT / len(samples), 1))
    observations = Observations(rays, targets, weights, cluster_targets(targets), np.zeros((len(samples), 0, 2)))
    fit = solve_parameters(observations, geometry, _build_prior(geometry, rays, initial, cue_deg))

    changes = np.subtract(fit.parameters, initial)
    changes_deg = compute_corrected_angles_deg(rays, CalibrationParameters(*changes))
    error_variance = _compute_local_error_variance(cue_deg)
    kept_fractions = 1 - error_variance / np.maximum(np.square(changes_deg).mean(axis=1), error_variance)
    parameters = CalibrationParameters(*(initial + changes * (kept_fractions @ _AXIS_MASKS)).tolist())
    personal_gain = PERSONAL_PITCH_GAIN * float(1 - kept_fractions[1])
    parameters = parameters._replace(
        personal_pitch_gain=parameters.personal_pitch_gain + personal_gain,
        pitch_offset_deg=parameters.pitch_offset_deg - personal_gain * float(np.median(rays.personal_pitch_deg)),
    )
    residual_mm = np.linalg.norm(fit.residuals_mm, axis=1).mean()
    return Correction(
        model=samples[0].model,
        layout=geometry,
        error_mm=math.hypot(residual_mm, mm_per_deg * math.hypot(*LOCAL_ERROR_DEG)),
        samples=len(samples),
        **parameters.to_correction_fields(),
    )


def _build_prior(
    geometry: ScreenGeometry, rays: GazeRays, initial: CalibrationParameters, cue_deg: np.ndarray
) -> GaussianPrior:
    """Return a subject's prior with only the offsets free, and the gains of each axis along which the cue moves."""
    prior = build_subject_prior(geometry, rays, initial)
    free_mask = _AXIS_MASKS[cue_deg.std(axis=0) >= MIN_GAIN_EXTENT_DEG].any(axis=0)
    free_mask[[YAW_OFFSET_INDEX, PITCH_OFFSET_INDEX]] = True
    changes_fixed_parameter = prior.covariance_factor[~free_mask].any(axis=0)
    return GaussianPrior(prior.mean, prior.covariance_factor[:, ~changes_fixed_parameter])


def _compute_local_error_variance(cue_deg: np.ndarray) -> np.ndarray:
    """Return the `(2,)` variance in squared degrees, for `(N, 2)` cue positions relative to the screen's center."""
    variance = np.square(LOCAL_ERROR_DEG) + np.square(cue_deg.mean(axis=0) * GAIN_ERROR)
    minor_axis_variance = np.linalg.eigvalsh(np.cov(cue_deg.T, ddof=0))[0]
    return np.asarray(variance / (1 + minor_axis_variance / LOCAL_ERROR_EXTENT_DEG**2))
