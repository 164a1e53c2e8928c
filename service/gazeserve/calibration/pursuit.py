"""Pursuit calibration: decides by correlation whether a gaze followed a moving cue, and collects its samples."""

from collections.abc import Sequence

import numpy as np

from gazeserve.calibration.fitting import build_rays
from gazeserve.calibration.projection import CalibrationParameters, project_rays_to_screen
from gazeserve.schemas.calibration import CalibrationSample, Correction
from gazeserve.schemas.screen import ScreenGeometry

WINDOW_DURATION_S = 2.75  # a cue of 3 s fills a window at 5 frames a second or more
MIN_WINDOW_DURATION_S = 1.5
MAX_CUE_GAP_S = 0.6  # longer than a blink
MIN_SAMPLE_INTERVAL_S = 0.025
MAX_FOLLOWED_WINDOWS = 4
BIN_COUNT = 10  # a window is reduced to this many medians, which removes blinks and most of the noise
MIN_SAMPLE_COUNT = 8
MIN_CUE_STD_DEG = 1.0
MIN_AXIS_STD_RATIO = 0.3  # a principal axis of the cue with less motion than this, relative to the first, is ignored
MIN_CORRELATION = 0.85
MIN_GAIN = 0.4
MAX_GAIN = 2.0

# Pairs are horizontal and vertical.
MAX_CURVED_CUE_OFFSET_DEG = (20.0, 20.0)
# A gaze that moves parallel to a straight cue correlates with it too, so the offset must be a plausible personal bias.
MAX_STRAIGHT_CUE_OFFSET_DEG = (6.0, 18.0)


class PursuitWindow:
    """Splits one visitor's cue-labeled samples into consecutive windows, so that no sample is tested twice."""

    def __init__(self) -> None:
        self.followed_windows: list[list[CalibrationSample]] = []
        self._samples: list[CalibrationSample] = []

    def update(self, time_s: float, sample: CalibrationSample | None) -> list[CalibrationSample]:
        """Add the `sample` of a frame, if it had a cue and a gaze. Return a window if one is complete, or else []."""
        samples = self._samples
        has_cue_ended = bool(samples) and time_s - samples[-1].time_s > MAX_CUE_GAP_S
        if has_cue_ended:
            self._samples = [sample] if sample else []
            return samples if samples[-1].time_s - samples[0].time_s >= MIN_WINDOW_DURATION_S else []
        if sample and not (samples and time_s - samples[-1].time_s < MIN_SAMPLE_INTERVAL_S):
            samples.append(sample)
            if time_s - samples[0].time_s >= WINDOW_DURATION_S:
                self._samples = []
                return samples
        return []

    def add_followed_window(self, window: list[CalibrationSample]) -> list[CalibrationSample]:
        """Keep `window`, and return the samples of the newest `MAX_FOLLOWED_WINDOWS` windows."""
        self.followed_windows = [*self.followed_windows, window][-MAX_FOLLOWED_WINDOWS:]
        return [sample for samples in self.followed_windows for sample in samples]


def compute_points_mm(
    samples: Sequence[CalibrationSample], geometry: ScreenGeometry, correction: Correction | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the samples' `(N, 2)` gaze points under `correction`, and their targets, in millimeters on the screen."""
    screen_size_mm = np.array([geometry.width_mm, geometry.height_mm])
    parameters = CalibrationParameters.from_correction(correction)
    points = np.column_stack(project_rays_to_screen(build_rays(samples, geometry), geometry, parameters))
    return points * screen_size_mm, np.array([(sample.x, sample.y) for sample in samples]) * screen_size_mm


def compute_mm_per_deg(samples: Sequence[CalibrationSample]) -> float:
    """Return the length of one degree of visual angle at the samples' median distance."""
    return float(np.radians(np.median([sample.head.distance_mm for sample in samples])))


def is_cue_followed(window: Sequence[CalibrationSample], geometry: ScreenGeometry, profile: Correction | None) -> bool:
    """Return whether the gaze in `window` moved with its targets, at a plausible gain and offset.

    Correlation is invariant to the visitor's unknown bias. It must exceed what a single saccade can reach with this
    cue, so a straight path needs a cleaner pursuit than a curved one.
    """
    if len(window) < MIN_SAMPLE_COUNT:
        return False
    mm_per_deg = compute_mm_per_deg(window)
    gaze_deg, cue_deg = (_bin_points(points / mm_per_deg) for points in compute_points_mm(window, geometry, profile))
    offset_deg = (gaze_deg - cue_deg).mean(axis=0)
    gaze_deg -= gaze_deg.mean(axis=0)
    cue_deg -= cue_deg.mean(axis=0)
    _, singular_values, axes = np.linalg.svd(cue_deg, full_matrices=False)
    if singular_values[0] / np.sqrt(len(cue_deg)) < MIN_CUE_STD_DEG:
        return False
    moving_axes = axes[singular_values >= MIN_AXIS_STD_RATIO * singular_values[0]]
    max_offset_deg = MAX_STRAIGHT_CUE_OFFSET_DEG if len(moving_axes) == 1 else MAX_CURVED_CUE_OFFSET_DEG
    if np.linalg.norm(offset_deg / max_offset_deg) > 1:
        return False
    gaze_deg = gaze_deg @ moving_axes.T
    cue_deg = cue_deg @ moving_axes.T
    covariance = np.vdot(gaze_deg, cue_deg)
    if not MIN_GAIN <= covariance / np.vdot(cue_deg, cue_deg) <= MAX_GAIN:
        return False
    correlation = covariance / (np.linalg.norm(gaze_deg) * np.linalg.norm(cue_deg))
    return bool(correlation >= max(MIN_CORRELATION, _compute_saccade_correlation(cue_deg)))


def _bin_points(points: np.ndarray) -> np.ndarray:
    return np.array([np.median(chunk, axis=0) for chunk in np.array_split(points, min(BIN_COUNT, len(points)))])


def _compute_saccade_correlation(centered_cue: np.ndarray) -> float:
    """Return the highest correlation of a step function with the `(N, axes)` cue: 0.87 for a straight path."""
    count = len(centered_cue)
    head_counts = np.arange(1, count)
    head_sums = centered_cue.cumsum(axis=0)[:-1]
    explained_sums = np.square(head_sums).sum(axis=1) * count / (head_counts * (count - head_counts))
    return float(np.sqrt(explained_sums.max() / np.square(centered_cue).sum()))
