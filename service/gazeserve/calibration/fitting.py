"""Fits a subject's calibration or an installation's profile: sample weighting, the solver call and the error report."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import ValidationError

from gazeserve.calibration.feature_regression import MIN_TARGET_COUNT, FeatureFit, fit_feature_correction
from gazeserve.calibration.feature_shift import compute_feature_shift_deg, get_pose_inputs
from gazeserve.calibration.priors import build_profile_prior, build_restored_prior, build_subject_prior
from gazeserve.calibration.projection import CalibrationParameters, GazeRays
from gazeserve.calibration.quality import rate_quality
from gazeserve.calibration.samples import dequantize_features
from gazeserve.calibration.solver import FitResult, Observations, compute_target_coverage, solve_parameters
from gazeserve.errors import InvalidInput
from gazeserve.schemas.calibration import (
    MAX_REPORTED_TARGETS,
    Calibration,
    CalibrationSample,
    Correction,
    FeatureCorrection,
    Point,
    Profile,
    TargetReport,
)
from gazeserve.schemas.screen import ScreenGeometry

TARGET_GROUP_RADIUS = 0.06  # in normalized screen coordinates; clicks and moving targets this close form one group
MAX_FIXATION_GAP_S = 10.0
FIXATION_ERROR_CORRELATION = 0.3  # between the frames of one fixation: ten frames weigh as much as about three
DECAY_GRACE_PERIOD_S = 120.0  # samples of one calibration run do not decay each other
HALF_LIFE_FIXATIONS = 10.0
MIN_DECAY_WEIGHT = 0.002
UNCERTAINTY_OFFSET_DEG = 1  # added to the predicted uncertainty before inverse-variance weighting
MAX_UNCERTAINTY_RATIO = 1.5
SUBJECT_OFFSET_STD_DEG = (3.0, 5.0)  # yaw and pitch
DRIFT_STD_DEG = (1.5, 3.0)  # yaw and pitch drift between two segments
DRIFT_SATURATION_S = 600.0  # the gap after which the drift reaches DRIFT_STD_DEG
MIN_SEGMENT_GAP_S = 60.0
MAX_SEGMENT_GAPS = 12
MIN_INLIER_FRACTION = 0.25
MIN_FEATURE_COVERAGE = 0.5  # with targets near one line, features would cancel all gaze movement across it
REPEAT_ERROR_RATIO = 2.5
MIN_REPEAT_ERROR_DEG = 3.0
MAX_PROFILE_SESSIONS = 40
MAX_PROFILE_SAMPLES_PER_SESSION = 300


def fit_calibration(
    samples: Sequence[CalibrationSample],
    geometry: ScreenGeometry,
    profile: Profile | None = None,
    restored: Correction | None = None,
) -> Calibration:
    """Fit one subject's calibration, starting from `restored` if given and otherwise from `profile`.

    With enough targets, a fit that ignores `restored` competes with it, since the subject may be another person.
    The reported errors come from leave-one-target-out cross-validation.
    """
    samples = _sort_by_time(samples)
    calibration = _fit_subject(samples, geometry, profile, restored)
    if restored and len(calibration.targets) >= MIN_TARGET_COUNT:
        candidates = (_fit_subject(samples, geometry, profile, None), calibration)
        return min(candidates, key=lambda candidate: candidate.error_mm or 0)
    return calibration


def _fit_subject(
    samples: list[CalibrationSample], geometry: ScreenGeometry, profile: Profile | None, restored: Correction | None
) -> Calibration:
    """Fit the parameters, then a feature correction. That of `restored` is kept, because its samples are gone."""
    feature_correction = restored.feature_correction if restored else None
    observations = _build_observations([samples], _compute_drift_stds_deg(samples), geometry, feature_correction)
    if restored:
        prior = build_restored_prior(geometry, observations.rays, CalibrationParameters.from_correction(restored))
    else:
        profile_parameters = CalibrationParameters.from_correction(profile) if profile else None
        prior = build_subject_prior(geometry, observations.rays, profile_parameters)
    fit = solve_parameters(observations, geometry, prior)

    group_indices = observations.group_indices
    report_mask = _select_reported_samples(fit, group_indices)
    residuals_mm = fit.residuals_mm
    error_mm = None
    if group_indices.max() > 0:
        residuals_mm = fit.compute_cross_validation_residuals_mm(group_indices)
        if not feature_correction and (feature_fit := _fit_features(samples, observations, fit)):
            feature_correction = feature_fit.correction
            residuals_mm = feature_fit.cross_validation_residuals_mm
        error_mm = _compute_mean_error_mm(residuals_mm, observations.weights * report_mask)
    reports = []
    for group_index in range(group_indices.max() + 1)[-MAX_REPORTED_TARGETS:]:
        group_mask = (group_indices == group_index) & report_mask
        reports.append(_build_target_report(observations.targets[group_mask], residuals_mm[group_mask]))
    viewing_distance_mm = float(np.median(observations.rays.z_mm))
    subject_fields = {
        "feature_correction": feature_correction,
        "frame_aspect_ratio": samples[-1].gaze.frame_aspect_ratio,
        "camera_id": samples[-1].camera_id,
        "quality": rate_quality(error_mm, observations.targets, geometry, viewing_distance_mm, restored),
        "targets": reports,
        "repeat": _find_targets_to_repeat(reports, viewing_distance_mm),
    }
    return Calibration(**dict(_build_correction(fit, error_mm, geometry, samples[0].model)) | subject_fields)


def _fit_features(
    samples: Sequence[CalibrationSample], observations: Observations, fit: FitResult
) -> FeatureFit | None:
    """Fit a feature correction to the inliers that have features. Samples stored by earlier releases have none."""
    has_features = np.array([sample.features is not None for sample in samples])
    weights = observations.weights * fit.robust_weights * has_features
    if not weights.any() or compute_target_coverage(observations.targets, weights) < MIN_FEATURE_COVERAGE:
        return None
    rows = np.array([dequantize_features(sample.features) for sample in samples if sample.features])
    features = np.tile(rows.mean(axis=0), (len(samples), 1))
    features[has_features] = rows
    pose_inputs = np.array([get_pose_inputs(sample.gaze, sample.head) for sample in samples])
    return fit_feature_correction(features, pose_inputs, weights, observations.group_indices, fit)


def fit_profile(samples_by_session: Sequence[Sequence[CalibrationSample]], geometry: ScreenGeometry) -> Profile:
    """Fit the correction that the newest sessions have in common, treating each subject's bias as a nuisance offset.

    The reported error comes from leave-one-subject-out cross-validation.
    """
    sorted_sessions = [_sort_by_time(samples) for samples in samples_by_session if samples]
    sorted_sessions.sort(key=lambda samples: samples[-1].time_s)
    samples_by_subject = [_limit_sample_count(samples) for samples in sorted_sessions[-MAX_PROFILE_SESSIONS:]]
    subject_count = len(samples_by_subject)
    subject_indices = np.repeat(np.arange(subject_count), [len(samples) for samples in samples_by_subject])
    # With a single subject, the personal bias cannot be separated from the shared one.
    has_multiple_subjects = subject_count > 1
    subject_indicators = has_multiple_subjects * np.eye(subject_count)[subject_indices]
    offset_stds_deg = np.multiply.outer(subject_indicators, SUBJECT_OFFSET_STD_DEG)
    observations = _build_observations(samples_by_subject, offset_stds_deg, geometry)
    fit = solve_parameters(observations, geometry, build_profile_prior(geometry))

    error_mm = None
    if has_multiple_subjects:
        residuals_mm = fit.compute_cross_validation_residuals_mm(subject_indices)
        error_mm = _compute_mean_error_mm(residuals_mm, observations.weights)
    correction = _build_correction(fit, error_mm, geometry, samples_by_subject[0][0].model)
    return Profile(**dict(correction), sessions=subject_count)


def _sort_by_time(samples: Sequence[CalibrationSample]) -> list[CalibrationSample]:
    return sorted(samples, key=lambda sample: sample.time_s)


def _limit_sample_count(samples: list[CalibrationSample]) -> list[CalibrationSample]:
    stride = math.ceil(len(samples) / MAX_PROFILE_SAMPLES_PER_SESSION)
    return samples[::stride]


def _build_observations(
    samples_by_subject: Sequence[Sequence[CalibrationSample]],
    offset_stds_deg: np.ndarray,
    geometry: ScreenGeometry,
    feature_correction: FeatureCorrection | None = None,
) -> Observations:
    """Convert each subject's time-ordered samples to arrays, with weights and target groups."""
    all_samples = [sample for samples in samples_by_subject for sample in samples]
    if not all_samples:
        raise InvalidInput("There are no usable samples. Post frames that show the viewer's open eyes first.")
    model_ids = sorted({sample.model for sample in all_samples})
    if len(model_ids) > 1:
        raise InvalidInput(f"All calibration samples must come from one model, got {', '.join(model_ids)}.")

    targets = []
    weights = []
    group_indices = []
    group_count = 0
    for samples in samples_by_subject:
        subject_targets = np.array([(sample.x, sample.y) for sample in samples])
        subject_group_indices = cluster_targets(subject_targets)
        targets.append(subject_targets)
        weights.append(_compute_sample_weights(samples, subject_group_indices))
        group_indices.append(group_count + subject_group_indices)
        group_count += subject_group_indices.max() + 1
    return Observations(
        rays=build_rays(all_samples, geometry, feature_correction),
        targets=np.concatenate(targets),
        weights=np.concatenate(weights),
        group_indices=np.concatenate(group_indices),
        offset_stds_deg=offset_stds_deg,
    )


def build_rays(
    samples: Sequence[CalibrationSample], geometry: ScreenGeometry, feature_correction: FeatureCorrection | None = None
) -> GazeRays:
    """Return the samples' rays as `(N,)` arrays, with the shifts of `feature_correction` if given."""
    rays = []
    for sample in samples:
        features = dequantize_features(sample.features) if feature_correction and sample.features else None
        shift_deg = compute_feature_shift_deg(feature_correction, sample.gaze, sample.head, features)
        rays.append(GazeRays.from_gaze(sample.gaze, sample.head, geometry, shift_deg))
    return GazeRays(*np.array(rays).T)


def cluster_targets(targets: np.ndarray) -> np.ndarray:
    """Return a group index for each of the `(N, 2)` targets, by greedy clustering in Chebyshev distance."""
    group_indices = np.full(len(targets), -1)
    while (unassigned_mask := group_indices < 0).any():
        seed_target = targets[unassigned_mask.argmax()]
        distances = np.abs(targets - seed_target).max(axis=1)
        group_indices[unassigned_mask & (distances <= TARGET_GROUP_RADIUS)] = group_indices.max() + 1
    return group_indices


def _compute_sample_weights(samples: Sequence[CalibrationSample], group_indices: np.ndarray) -> np.ndarray:
    """Return the `(N,)` weights of time-ordered samples, from their correlation, uncertainty and age."""
    times_s = np.array([sample.time_s for sample in samples])
    order = np.lexsort((times_s, group_indices))
    starts_fixation = (np.diff(group_indices[order]) != 0) | (np.diff(times_s[order]) > MAX_FIXATION_GAP_S)
    fixation_indices = np.empty(len(samples), int)
    fixation_indices[order] = np.append(0, starts_fixation).cumsum()
    fixation_sizes = np.bincount(fixation_indices)[fixation_indices]
    correlation_weights = 1 / (1 + FIXATION_ERROR_CORRELATION * (fixation_sizes - 1))

    uncertainties_deg = np.array([sample.gaze.uncertainty_deg for sample in samples]) + UNCERTAINTY_OFFSET_DEG
    uncertainty_weights = np.minimum(np.median(uncertainties_deg) / uncertainties_deg, MAX_UNCERTAINTY_RATIO) ** 2

    # A sample decays with the number of newer fixations, not with elapsed time alone.
    suffix_sums = np.append(correlation_weights[::-1].cumsum()[::-1], 0)
    newer_fixation_counts = suffix_sums[np.searchsorted(times_s, times_s + DECAY_GRACE_PERIOD_S)]
    decay_weights = np.maximum(0.5 ** (newer_fixation_counts / HALF_LIFE_FIXATIONS), MIN_DECAY_WEIGHT)
    return correlation_weights * uncertainty_weights * decay_weights


def _compute_drift_stds_deg(samples: Sequence[CalibrationSample]) -> np.ndarray:
    """Return `(N, K, 2)` standard deviations of one nuisance offset for each of the K longest gaps between samples.

    An offset applies to the samples before its gap, so the newest segment determines the calibration's own offset.
    """
    gaps_s = np.diff([sample.time_s for sample in samples])
    gap_indices = np.argsort(gaps_s, kind="stable")[-MAX_SEGMENT_GAPS:]
    gap_indices = gap_indices[gaps_s[gap_indices] > MIN_SEGMENT_GAP_S]
    precedes_gap = np.arange(len(samples))[:, None] <= gap_indices
    drift_scales = np.sqrt(np.minimum(gaps_s[gap_indices] / DRIFT_SATURATION_S, 1))
    return np.multiply.outer(precedes_gap * drift_scales, DRIFT_STD_DEG)


def _select_reported_samples(fit: FitResult, group_indices: np.ndarray) -> np.ndarray:
    """Return a mask of the inliers, plus all samples of any target that has too few inliers."""
    inlier_mask = fit.robust_weights > 0
    lacks_inliers = np.bincount(group_indices, inlier_mask) < MIN_INLIER_FRACTION * np.bincount(group_indices)
    return inlier_mask | lacks_inliers[group_indices]


def _build_target_report(targets: np.ndarray, residuals_mm: np.ndarray) -> TargetReport:
    x, y = np.median(targets, axis=0).tolist()
    median_residual_mm = np.median(residuals_mm, axis=0)
    squared_deviations = np.square(residuals_mm - median_residual_mm).sum(axis=1)
    return TargetReport(
        x=x,
        y=y,
        samples=len(targets),
        accuracy_mm=float(np.hypot(*median_residual_mm)),
        precision_mm=float(np.sqrt(squared_deviations.mean())),
    )


def _find_targets_to_repeat(reports: Sequence[TargetReport], viewing_distance_mm: float) -> list[Point]:
    """Return the targets whose error is large both relative to the median target and as a visual angle."""
    errors_mm = np.array([np.hypot(report.accuracy_mm, report.precision_mm) for report in reports])
    relative_threshold_mm = REPEAT_ERROR_RATIO * np.median(errors_mm)
    absolute_threshold_mm = np.radians(MIN_REPEAT_ERROR_DEG) * viewing_distance_mm
    threshold_mm = max(relative_threshold_mm, absolute_threshold_mm)
    return [
        Point(x=report.x, y=report.y)
        for report, error_mm in zip(reports, errors_mm, strict=True)
        if error_mm > threshold_mm
    ]


def _compute_mean_error_mm(residuals_mm: np.ndarray, weights: np.ndarray) -> float:
    return float(np.average(np.linalg.norm(residuals_mm, axis=1), weights=weights))


def _build_correction(fit: FitResult, error_mm: float | None, geometry: ScreenGeometry, model_id: str) -> Correction:
    sample_count = len(fit.robust_weights)
    parameter_fields = fit.parameters.to_correction_fields()
    try:
        return Correction(model=model_id, layout=geometry, error_mm=error_mm, samples=sample_count, **parameter_fields)
    except ValidationError as error:
        raise InvalidInput(
            f"The fit on {sample_count} samples produced out-of-range parameters."
            " Check that each sample's x and y are fractions of the screen, from 0 to 1."
        ) from error
