"""Robust maximum a posteriori (MAP) estimation of the calibration parameters.

The algorithm is Gauss-Newton with iteratively reweighted least squares (IRLS): Cauchy weights first, then Tukey's
biweight. The Gaussian prior is the regularization term.

Shapes: N samples, P calibration parameters, K nuisance offsets, and V = P + 2K variables.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from gazeserve.calibration.priors import GaussianPrior
from gazeserve.calibration.projection import (
    DEPTH_SCALE_INDEX,
    PITCH_OFFSET_INDEX,
    RADIANS_PER_DEGREE,
    YAW_OFFSET_INDEX,
    CalibrationParameters,
    GazeRays,
    project_rays_to_screen,
)
from gazeserve.schemas.screen import ScreenGeometry

PARAMETER_COUNT = len(CalibrationParameters._fields)
ITERATION_COUNT = 14
CAUCHY_ITERATION_COUNT = 8
DAMPED_ITERATION_COUNT = 3
DAMPED_STEP_SIZE = 0.6
FINITE_DIFFERENCE_STEP = 1e-5
COVARIANCE_JITTER = 1e-10  # makes a rank-deficient prior covariance invertible
DEFAULT_NOISE_STD_DEG = 2.5
MIN_NOISE_STD_DEG = 0.7
MAD_TO_STD = 1.48  # for normally distributed residuals
CAUCHY_SCALE_STDS = 2
OUTLIER_THRESHOLD_STDS = 10.0  # real errors are heavy-tailed, and the residuals of a fit underestimate them
MIN_DEPTH_SCALE = 0.3
MAX_DEPTH_SCALE = 3
# In normalized screen coordinates. Targets with a smaller standard deviation along some axis are nearly collinear.
COLLINEAR_TARGET_STD = 0.12
_OFFSET_INDICES = [YAW_OFFSET_INDEX, PITCH_OFFSET_INDEX]


@dataclass(frozen=True)
class Observations:
    """The samples of one fit, as arrays."""

    rays: GazeRays
    targets: np.ndarray
    """`(N, 2)`, in normalized screen coordinates."""
    weights: np.ndarray
    """`(N,)`: each sample's weight, in units of one independent fixation."""
    group_indices: np.ndarray
    """`(N,)`, counted from 0. A group is one subject's samples at one target."""
    offset_stds_deg: np.ndarray
    """`(N, K, 2)`: the prior yaw and pitch standard deviations of K nuisance offsets, which are fitted and discarded.

    An entry is 0 where the offset does not apply to the sample.
    """


class LinearizedFit(NamedTuple):
    """A fit's objective near its solution: `(N, 2)` residuals, their `(N, 2, V)` Jacobian, and the regularization."""

    residuals_deg: np.ndarray
    jacobian: np.ndarray
    noise_std_deg: np.ndarray
    prior_precision: np.ndarray
    prior_gradient: np.ndarray


@dataclass(frozen=True)
class FitResult:
    """The fitted parameters, and the linearization at the solution."""

    parameters: CalibrationParameters
    residuals_mm: np.ndarray
    """`(N, 2)`: the projected point minus the target."""
    robust_weights: np.ndarray
    """`(N,)`, in [0, 1]. A sample that was rejected as an outlier has 0."""
    _jacobian: np.ndarray
    _weighted_jacobian: np.ndarray
    _normal_matrix: np.ndarray
    _regularization: tuple[np.ndarray, np.ndarray, np.ndarray]
    """The last three fields of `LinearizedFit`."""

    def compute_cross_validation_residuals_mm(self, group_indices: np.ndarray) -> np.ndarray:
        """Return the `(N, 2)` residuals of leave-one-group-out cross-validation.

        It downdates the normal equations instead of refitting, which is exact for the linearized model.
        """
        residuals_mm = self.residuals_mm.copy()
        for group_index in np.unique(group_indices):
            group_mask = group_indices == group_index
            residuals_mm[group_mask] += self._jacobian[group_mask] @ self._compute_downdate_step(group_mask)
        return residuals_mm

    def linearize(self) -> LinearizedFit:
        """Return the linearization at the solution, with errors as the yaw and pitch that would cause them."""
        # A pseudoinverse, because no angle moves the point of an eye that is behind the screen plane.
        deg_per_mm = np.linalg.pinv(self._jacobian[..., _OFFSET_INDICES])
        residuals_deg = (deg_per_mm @ self.residuals_mm[..., None])[..., 0]
        return LinearizedFit(residuals_deg, deg_per_mm @ self._jacobian, *self._regularization)

    def convert_shifts_to_mm(self, shifts_deg: np.ndarray) -> np.ndarray:
        """Return how far `(N, 2)` shifts of yaw and pitch move the samples' points on the screen."""
        shifts_mm: np.ndarray = np.einsum("nij,nj->ni", self._jacobian[..., _OFFSET_INDICES], shifts_deg)
        return shifts_mm

    def _compute_downdate_step(self, held_out_mask: np.ndarray) -> np.ndarray:
        """Return the `(V,)` change of the variables when the samples of `held_out_mask` are left out."""
        variable_count = self._jacobian.shape[2]
        jacobian = self._jacobian[held_out_mask].reshape(-1, variable_count)
        weighted_jacobian = self._weighted_jacobian[held_out_mask].reshape(-1, variable_count)
        normal_matrix = self._normal_matrix - weighted_jacobian.T @ jacobian
        return np.linalg.solve(normal_matrix, weighted_jacobian.T @ self.residuals_mm[held_out_mask].ravel())


def solve_parameters(observations: Observations, geometry: ScreenGeometry, prior: GaussianPrior) -> FitResult:
    """Fit the calibration parameters to `observations` under `prior`, in a fixed number of iterations."""
    rays = observations.rays
    mm_per_deg = RADIANS_PER_DEGREE * np.sqrt(rays.x_mm**2 + rays.y_mm**2 + rays.z_mm**2)[:, None]
    prior_mean, prior_precision = _extend_prior(prior, 2 * observations.offset_stds_deg.shape[1])
    variables = prior_mean.copy()
    for iteration in range(ITERATION_COUNT + 1):  # the last pass only evaluates the solution
        residuals_mm, jacobian = _linearize_residuals(variables, observations, geometry)
        absolute_residuals_deg = np.abs(residuals_mm) / mm_per_deg
        noise_std_deg = _estimate_noise_std_deg(absolute_residuals_deg, observations.weights)
        standardized_residuals = np.linalg.norm(absolute_residuals_deg / noise_std_deg, axis=1)
        if iteration < CAUCHY_ITERATION_COUNT:
            robust_weights = 1 / (1 + (standardized_residuals / CAUCHY_SCALE_STDS) ** 2)
            # The cap keeps the prior from dominating when the screen differs greatly from its description.
            noise_std_deg = np.minimum(noise_std_deg, DEFAULT_NOISE_STD_DEG)
        else:
            robust_weights = np.maximum(1 - (standardized_residuals / OUTLIER_THRESHOLD_STDS) ** 2, 0) ** 2
        weights = (observations.weights * robust_weights)[:, None] / (noise_std_deg * mm_per_deg) ** 2
        weighted_jacobian = _weight_jacobian(jacobian, weights[..., None], observations)
        weighted_rows = weighted_jacobian.reshape(-1, len(variables))
        normal_matrix = prior_precision + weighted_rows.T @ jacobian.reshape(weighted_rows.shape)
        if iteration < ITERATION_COUNT:
            gradient = weighted_rows.T @ residuals_mm.ravel() + prior_precision @ (variables - prior_mean)
            step_size = DAMPED_STEP_SIZE if iteration < DAMPED_ITERATION_COUNT else 1
            variables -= step_size * np.linalg.solve(normal_matrix, gradient)
            variables[DEPTH_SCALE_INDEX] = np.clip(variables[DEPTH_SCALE_INDEX], MIN_DEPTH_SCALE, MAX_DEPTH_SCALE)
    parameters = CalibrationParameters(*variables[:PARAMETER_COUNT].tolist())
    regularization = (noise_std_deg, prior_precision, prior_precision @ (variables - prior_mean))
    return FitResult(
        parameters, residuals_mm, robust_weights, jacobian, weighted_jacobian, normal_matrix, regularization
    )


def _extend_prior(prior: GaussianPrior, nuisance_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `(V,)` mean and `(V, V)` precision of `prior` extended by standard normal nuisance variables."""
    covariance = prior.covariance_factor @ prior.covariance_factor.T + COVARIANCE_JITTER * np.eye(PARAMETER_COUNT)
    precision = np.eye(PARAMETER_COUNT + nuisance_count)
    precision[:PARAMETER_COUNT, :PARAMETER_COUNT] = np.linalg.inv(covariance)
    return np.concatenate([prior.mean, np.zeros(nuisance_count)]), precision


def _linearize_residuals(
    variables: np.ndarray, observations: Observations, geometry: ScreenGeometry
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `(N, 2)` residuals in mm at `variables`, and their `(N, 2, V)` Jacobian by forward differences."""
    screen_size_mm = np.array([geometry.width_mm, geometry.height_mm])
    # Row 0 is unperturbed, and row i + 1 perturbs parameter i. One broadcast call projects all of them.
    perturbations = FINITE_DIFFERENCE_STEP * np.eye(PARAMETER_COUNT + 1, PARAMETER_COUNT, -1)
    perturbed_values = variables[:PARAMETER_COUNT] + perturbations
    perturbed_parameters = CalibrationParameters(*perturbed_values.T[..., None])
    points = np.stack(project_rays_to_screen(observations.rays, geometry, perturbed_parameters), axis=-1)
    points_mm = points * screen_size_mm
    parameter_jacobian = (points_mm[1:] - points_mm[0]).transpose(1, 2, 0) / FINITE_DIFFERENCE_STEP

    offset_jacobian = parameter_jacobian[:, :, None, _OFFSET_INDICES]
    nuisance_jacobian = offset_jacobian * observations.offset_stds_deg[:, None]
    nuisance_jacobian = nuisance_jacobian.reshape(len(parameter_jacobian), 2, -1)

    targets_mm = observations.targets * screen_size_mm
    residuals_mm = points_mm[0] - targets_mm + nuisance_jacobian @ variables[PARAMETER_COUNT:]
    return residuals_mm, np.concatenate([parameter_jacobian, nuisance_jacobian], axis=2)


def _estimate_noise_std_deg(absolute_residuals_deg: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the `(2,)` noise standard deviation in x and y, from the weighted median absolute residual."""
    median_deg = np.quantile(absolute_residuals_deg, 0.5, axis=0, weights=weights, method="inverted_cdf")
    measured_std_deg = MAD_TO_STD * median_deg
    # A few fixations can be fitted exactly, so their residuals underestimate the noise. Shrink toward the default.
    fixation_count = weights.sum()
    variance = (fixation_count * measured_std_deg**2 + DEFAULT_NOISE_STD_DEG**2) / (fixation_count + 1)
    return np.maximum(np.sqrt(variance), MIN_NOISE_STD_DEG)


def compute_target_coverage(targets: np.ndarray, weights: np.ndarray) -> float:
    """Return 0 for `(N, 2)` targets on one line, rising to 1 for targets that spread in every direction."""
    target_covariance = np.cov(targets.T, aweights=weights, ddof=0)
    return min(float(np.linalg.eigvalsh(target_covariance)[0]) / COLLINEAR_TARGET_STD**2, 1)


def _weight_jacobian(jacobian: np.ndarray, weights: np.ndarray, observations: Observations) -> np.ndarray:
    """Return the weighted `(N, 2, V)` Jacobian, blended toward its group means as the targets approach a line.

    Least squares reduces the scatter around a target by lowering a gain (regression dilution). With collinear
    targets nothing constrains the perpendicular gain, so scatter counts only as far as the targets cover the screen.
    """
    sample_count = len(jacobian)
    group_indices = observations.group_indices
    coverage = compute_target_coverage(observations.targets, observations.weights)
    membership_matrix = csr_array((np.ones(sample_count), (group_indices, np.arange(sample_count))))
    weighted_jacobian = jacobian * weights
    group_sums = (membership_matrix @ weighted_jacobian.reshape(sample_count, -1)).reshape(-1, *jacobian.shape[1:])
    group_weights = membership_matrix @ weights[..., 0] + 1e-12  # nonzero even if a whole group was rejected
    group_means = group_sums / group_weights[..., None]
    return coverage * weighted_jacobian + (1 - coverage) * group_means[group_indices] * weights
