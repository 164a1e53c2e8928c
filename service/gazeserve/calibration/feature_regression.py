"""Ridge regression from the gaze model's features to gaze angles, fitted jointly with the calibration parameters.

The parametric fit stays as it is, for faces whose features are far from the samples'. The correction holds the
difference: weights on the features, and weights on the parametric fit's own inputs that turn it into the joint one.

Shapes: N samples, D features, R principal components, V variables of the parametric fit, S regularization strengths.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from gazeserve.calibration.feature_shift import POSE_INPUT_SCALES
from gazeserve.calibration.solver import PARAMETER_COUNT, FitResult, LinearizedFit
from gazeserve.schemas.calibration import MAX_SHIFT_LIMIT_DEG, MIN_SHIFT_LIMIT_DEG, FeatureCorrection

MIN_TARGET_COUNT = 5  # fewer targets cannot cross-validate a regression
MIN_SAMPLE_COUNT = 8  # with fewer, such as single clicks, it does harm as often as it helps
MAX_FOLD_COUNT = 13
MAX_COMPONENT_COUNT = 40  # the regularization suppresses the other principal components anyway
# Per unit of sample weight, for features with a total variance of 1. The first amounts to no correction.
REGULARIZATION_STRENGTHS = np.array([1e6, 0.015, 0.005, 0.0015])
STRENGTH_PRIORS = np.array([0.1, 0.25, 0.45, 0.2])
REWEIGHTING_STRENGTH_INDEX = 2
CAUCHY_SCALE_MEDIANS = 2.0
POSE_REGULARIZATION_STRENGTH = 1e-6
MAX_SHIFT_RMS_RATIO = 5.0
STORED_SIGNIFICANT_DIGITS = 5


@dataclass(frozen=True)
class FeatureFit:
    """A feature correction, and the samples' `(N, 2)` cross-validation residuals with it."""

    correction: FeatureCorrection
    cross_validation_residuals_mm: np.ndarray


class _JointSystem:
    """The least-squares problem in the V parametric variables, then the R yaw and the R pitch coefficients."""

    def __init__(self, fit: LinearizedFit, components: np.ndarray, total_weight: float) -> None:
        self.fit = fit
        component_jacobian = np.einsum("ij,nr->nijr", np.eye(2), components).reshape(len(components), 2, -1)
        self.jacobian = np.concatenate([fit.jacobian, component_jacobian], axis=2)
        unit_precision = np.diag(np.repeat(total_weight / fit.noise_std_deg**2, components.shape[1]))
        self._prior_precisions = np.array(
            [block_diag(fit.prior_precision, strength * unit_precision) for strength in REGULARIZATION_STRENGTHS]
        )
        self._prior_gradient = np.append(fit.prior_gradient, np.zeros(len(unit_precision)))

    def compute_moments(self, weights: np.ndarray) -> np.ndarray:
        """Return the normal matrix of the weighted samples, with their gradient as a last column."""
        used = weights > 0
        row_weights = (weights[used, None] / self.fit.noise_std_deg**2).ravel()
        rows = self.jacobian[used].reshape(len(row_weights), -1)
        moments: np.ndarray = rows.T * row_weights @ np.column_stack([rows, self.fit.residuals_deg[used].ravel()])
        return moments

    def solve_steps(self, moments: np.ndarray) -> np.ndarray:
        """Return the `(S, V + 2R)` change of the variables, for each of `REGULARIZATION_STRENGTHS`."""
        gradient = moments[:, -1] + self._prior_gradient
        return -np.linalg.solve(self._prior_precisions + moments[:, :-1], gradient[:, None])[..., 0]


def fit_feature_correction(
    features: np.ndarray, pose_inputs: np.ndarray, weights: np.ndarray, group_indices: np.ndarray, fit: FitResult
) -> FeatureFit | None:
    """Extend the parametric `fit` by `(N, D)` `features`. A sample with a weight of 0 is ignored.

    Returns None if there are too few targets or samples, or if no correction is the most probable choice.
    """
    used_groups = np.unique(group_indices[weights > 0])
    is_too_small = len(used_groups) < MIN_TARGET_COUNT or np.count_nonzero(weights) < MIN_SAMPLE_COUNT
    if is_too_small or not np.ptp(features[weights > 0], axis=0).any():
        return None
    fractions = weights / weights.sum()
    feature_mean = fractions @ features
    feature_scale = (fractions @ np.square(features - feature_mean)).sum() ** -0.5
    standardized_features = (features - feature_mean) * feature_scale
    axes = np.linalg.svd(standardized_features * np.sqrt(fractions)[:, None], full_matrices=False).Vh
    axes = axes[:MAX_COMPONENT_COUNT]
    system = _JointSystem(fit.linearize(), standardized_features @ axes.T, weights.sum())
    weights = _downweight_outliers(system, weights)

    # Groups are numbered in time order, so a fold of a moving target is one stretch of its path.
    fold_count = min(len(used_groups), MAX_FOLD_COUNT)
    fold_indices = np.searchsorted(used_groups[:-1], group_indices) * fold_count // len(used_groups)
    moments = system.compute_moments(weights)
    residuals_deg = np.repeat(system.fit.residuals_deg[..., None], len(REGULARIZATION_STRENGTHS), axis=2)
    for fold_index in range(fold_count):
        fold_mask = fold_indices == fold_index
        steps = system.solve_steps(moments - system.compute_moments(weights * fold_mask))
        residuals_deg[fold_mask] += system.jacobian[fold_mask] @ steps.T

    # A dozen folds cannot tell similar strengths apart, so they are averaged by posterior instead of selected.
    errors_deg = weights @ np.linalg.norm(residuals_deg, axis=1)
    posterior = STRENGTH_PRIORS * (errors_deg.min() / errors_deg) ** fold_count
    posterior /= posterior.sum()
    if posterior.argmax() == 0:
        return None
    step = posterior @ system.solve_steps(moments)

    feature_weights_deg = (step[-2 * len(axes) :].reshape(2, -1) @ axes).T
    pose_mean = np.append(fractions @ pose_inputs[:, :-1], 0)  # the intercept is not centered
    standardized_pose = (pose_inputs - pose_mean) * POSE_INPUT_SCALES
    parameter_shifts_deg = system.jacobian[..., :PARAMETER_COUNT] @ step[:PARAMETER_COUNT]
    pose_weights_deg = _solve_ridge(standardized_pose, parameter_shifts_deg, fractions)
    shifts_deg = standardized_features @ feature_weights_deg + standardized_pose @ pose_weights_deg
    max_shift_deg = MAX_SHIFT_RMS_RATIO * np.sqrt(fractions @ np.square(shifts_deg))
    yaw_weights_deg, pitch_weights_deg = np.vstack([feature_weights_deg, pose_weights_deg]).T
    correction = FeatureCorrection(
        mean=_round_values(np.append(feature_mean, pose_mean)),
        scale=_round_values(np.append(np.full(len(feature_mean), feature_scale), POSE_INPUT_SCALES)),
        yaw_weights_deg=_round_values(yaw_weights_deg),
        pitch_weights_deg=_round_values(pitch_weights_deg),
        max_shift_deg=_round_values(max_shift_deg.clip(MIN_SHIFT_LIMIT_DEG, MAX_SHIFT_LIMIT_DEG)),
    )
    return FeatureFit(correction, fit.convert_shifts_to_mm(residuals_deg @ posterior))


def _downweight_outliers(system: _JointSystem, weights: np.ndarray) -> np.ndarray:
    """Return `weights` times Cauchy weights. The features could otherwise fit a glance away or a half blink."""
    step = system.solve_steps(system.compute_moments(weights))[REWEIGHTING_STRENGTH_INDEX]
    errors_deg = np.linalg.norm(system.fit.residuals_deg + system.jacobian @ step, axis=1)
    error_scale_deg = max(CAUCHY_SCALE_MEDIANS * np.median(errors_deg[weights > 0]), system.fit.noise_std_deg.min())
    robust_weights: np.ndarray = weights / (1 + np.square(errors_deg / error_scale_deg))
    return robust_weights


def _solve_ridge(inputs: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    weighted_inputs = inputs.T * weights
    normal_matrix = weighted_inputs @ inputs + POSE_REGULARIZATION_STRENGTH * np.eye(inputs.shape[1])
    return np.linalg.solve(normal_matrix, weighted_inputs @ outputs)


def _round_values(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.{STORED_SIGNIFICANT_DIGITS}g}") for value in values.tolist())
