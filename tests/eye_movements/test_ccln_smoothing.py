"""The built-in CCLN on simulated points with an exact ground truth."""

from functools import partial

import numpy as np
import pytest

from gazeserve.eye_movements.ccln_smoothing import smooth_samples
from gazeserve.eye_movements.samples import GazeSamples
from gazeserve.eye_movements.trajectory import build_trajectory, compute_rms
from gazeserve.files import get_default_cache_dir
from gazeserve.inference.cpu.engine import CpuEngine
from gazeserve.inference.cuda.engine import TorchEngine
from gazeserve.models.registry import ModelRegistry
from gazeserve.training.ccln.examples import Example
from gazeserve.training.ccln.gaze_simulation import GAZE_PATH_DTYPE
from gazeserve.training.ccln.metrics import compute_saccade_widths

SCREEN_DEG = np.array([48.0, 28.0])
FRAME_COUNT = 450
FRAME_INDICES = np.arange(FRAME_COUNT)
FIXATION_INDICES = FRAME_INDICES // 18
TRUE_POINTS = np.c_[0.25 + 0.5 * (FIXATION_INDICES % 2), 0.2 + 0.3 * (FIXATION_INDICES % 3)]


@pytest.fixture(scope="module")
def ccln_entry():
    registry = ModelRegistry()
    return registry.cclns[registry.resolve_model(None).id]


@pytest.fixture(scope="module")
def run_ccln(ccln_entry):
    return partial(CpuEngine([ccln_entry], get_default_cache_dir()).run, ccln_entry.id)


@pytest.fixture
def build_samples(ccln_entry):
    def build_samples(noise_deg=1.5, closed_frames=(), times_ms=None):
        points = TRUE_POINTS + np.random.default_rng(0).normal(0, noise_deg, TRUE_POINTS.shape) / SCREEN_DEG
        statuses = np.where(np.isin(FRAME_INDICES, closed_frames), "eyes_closed", "ok")
        points[statuses != "ok"] = np.nan
        return GazeSamples(
            timestamps_ms=FRAME_INDICES * 1000 / 30 if times_ms is None else times_ms,
            statuses=statuses,
            points=points,
            uncertainty_deg=np.full(FRAME_COUNT, 3.0),
            features=np.zeros((FRAME_COUNT, ccln_entry.manifest.features)),
            screen_deg=SCREEN_DEG,
        )

    return build_samples


def build_example(samples):
    gaze_path = np.zeros(FRAME_COUNT, GAZE_PATH_DTYPE)
    gaze_path["point"] = TRUE_POINTS
    gaze_path["event"] = FIXATION_INDICES
    return Example(samples, gaze_path)


def compute_jitter_deg(points):
    is_within_fixation = np.diff(FIXATION_INDICES) == 0
    return compute_rms(np.diff(points, axis=0)[is_within_fixation] * SCREEN_DEG)


@pytest.mark.parametrize("noise_deg", [0.5, 2.5])
def test_ccln_reduces_jitter_threefold_and_preserves_saccades(run_ccln, build_samples, noise_deg):
    samples = build_samples(noise_deg)
    points = smooth_samples(samples, run_ccln).points
    assert compute_jitter_deg(points) < compute_jitter_deg(samples.points) / 3
    widths = sorted(compute_saccade_widths(build_example(samples), points))
    assert widths[-2] <= 2, widths
    assert widths[-1] <= 3, widths


@pytest.mark.parametrize("window_frames", [1, 4])
def test_compute_saccade_widths_equals_moving_average_window(build_samples, window_frames):
    points = np.mean([TRUE_POINTS[(FRAME_INDICES - lag).clip(0)] for lag in range(window_frames)], axis=0)
    assert set(compute_saccade_widths(build_example(build_samples()), points)) == {window_frames}


def test_trajectory_interpolates_blink_with_outliers_but_not_long_closure(run_ccln, build_samples):
    samples = build_samples(closed_frames=[*range(25, 29), *range(200, 230)])
    samples.points[[24, 29], 1] += 0.5
    trajectory = build_trajectory(samples, smooth_samples(samples, run_ccln))
    assert trajectory.blinks == [slice(25, 29)]
    assert np.isnan(trajectory.points[200:230]).all()
    assert np.abs((trajectory.points - TRUE_POINTS)[18:36] * SCREEN_DEG).max() < 2


def test_ccln_handles_repeated_discontinuous_and_decreasing_timestamps(run_ccln, build_samples):
    samples = build_samples(times_ms=np.r_[np.zeros(150), 1e6 + 33 * np.arange(150), 33 * np.arange(150)])
    trajectory = build_trajectory(samples, smooth_samples(samples, run_ccln))
    assert np.isfinite(trajectory.points).all()
    assert np.abs((trajectory.points - TRUE_POINTS)[150:] * SCREEN_DEG).mean() < 1


def test_ccln_outputs_match_between_cpu_and_torch_engines(run_ccln, ccln_entry, build_samples):
    samples = build_samples(closed_frames=range(25, 29))
    samples.features[:] = np.random.default_rng(0).normal(size=samples.features.shape)
    torch_engine = TorchEngine([ccln_entry], get_default_cache_dir(), "cpu")
    torch_outputs = smooth_samples(samples, partial(torch_engine.run, ccln_entry.id))
    for cpu_output, torch_output in zip(smooth_samples(samples, run_ccln), torch_outputs, strict=True):
        assert cpu_output == pytest.approx(torch_output, abs=1e-3)
