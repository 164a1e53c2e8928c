"""The pursuit test and the profile refit, on simulated gaze rays."""

from dataclasses import replace

import numpy as np
import pytest

from gaze_rays import build_gaze_ray
from gazeserve.calibration.pursuit import PursuitWindow, compute_points_mm, is_cue_followed
from gazeserve.calibration.pursuit_fitting import fit_pursuit_correction
from gazeserve.calibration.samples import build_sample
from gazeserve.schemas.records import Installation
from gazeserve.schemas.screen import Screen
from gazeserve.serving.pursuit_calibration import PROFILE_REFIT_VISITOR_COUNT, PursuitHistory
from gazeserve.sessions.backends.sqlite import SqliteBackend
from gazeserve.sessions.store import SessionStore
from images import SCREEN

GEOMETRY = Screen(**SCREEN).geometry
TIMES_S = np.arange(30) / 10
CURVED_CUE = 0.5 + 0.3 * np.column_stack([np.cos(2.6 * TIMES_S), np.sin(2.6 * TIMES_S)])
STRAIGHT_CUE = np.column_stack([0.2 + 0.2 * TIMES_S, np.full(30, 0.5)])
NOISE_STD = (0.02, 0.05)  # about 1 and 1.5 degrees


def build_window(cue, gaze_points, rng, noise_std=NOISE_STD):
    noisy_points = gaze_points + rng.normal(0, noise_std, cue.shape)
    return [
        build_sample(*build_gaze_ray(GEOMETRY, (265, 50, 600), *point), None, target, time_s, "model@1")
        for time_s, target, point in zip(TIMES_S, cue, noisy_points, strict=True)
    ]


@pytest.mark.parametrize("cue", [pytest.param(CURVED_CUE, id="curved"), pytest.param(STRAIGHT_CUE, id="straight")])
def test_is_cue_followed_accepts_biased_pursuit_and_rejects_free_viewing(cue):
    rng = np.random.default_rng(0)
    for _ in range(20):
        assert is_cue_followed(build_window(cue, cue + rng.normal(0, (0.04, 0.15)), rng), GEOMETRY, None)
    scan_paths = [rng.random((30, 2))[(rng.random(30) < 0.25).cumsum() % 30] for _ in range(200)]
    assert sum(is_cue_followed(build_window(cue, path, rng), GEOMETRY, None) for path in scan_paths) < 4


@pytest.mark.parametrize(
    ("cue", "expected_followed"),
    [pytest.param(CURVED_CUE, True, id="curved"), pytest.param(STRAIGHT_CUE, False, id="straight")],
)
def test_is_cue_followed_needs_curved_cue_for_large_horizontal_offset(cue, expected_followed):
    window = build_window(cue, cue + np.array([0.2, 0]), np.random.default_rng(0))
    assert is_cue_followed(window, GEOMETRY, None) == expected_followed


def compute_error_after_pursuit_mm(cue, gaze_points, bias):
    """Fit on `gaze_points`, and return the mean error over the screen of a visitor whose true offset is `bias`."""
    correction = fit_pursuit_correction(build_window(cue, gaze_points, np.random.default_rng(0)), GEOMETRY, None)
    targets = np.random.default_rng(1).random(cue.shape)
    samples = build_window(targets, targets + bias, np.random.default_rng(2), noise_std=0)
    points_mm, targets_mm = compute_points_mm(samples, GEOMETRY, correction)
    return np.linalg.norm(points_mm - targets_mm, axis=1).mean()


@pytest.mark.parametrize("cue", [pytest.param(CURVED_CUE, id="curved"), pytest.param(STRAIGHT_CUE, id="straight")])
def test_fit_pursuit_correction_removes_large_bias(cue):
    bias = np.array([0, 0.4])  # 120 mm
    assert compute_error_after_pursuit_mm(cue, cue + bias, bias) < 25


@pytest.mark.parametrize(
    ("cue_y", "local_error"),
    [pytest.param(0.5, (0.02, 0.06), id="drift"), pytest.param(0.9, (0, -0.2), id="low_pitch_gain_at_edge")],
)
def test_fit_pursuit_correction_leaves_unbiased_visitor_unchanged(cue_y, local_error):
    cue = np.column_stack([STRAIGHT_CUE[:, 0], np.full(30, cue_y)])
    assert compute_error_after_pursuit_mm(cue, cue + local_error, 0) < 1


def test_fit_pursuit_correction_uses_personal_pitch_without_its_offset():
    window = [
        sample.model_copy(update={"gaze": replace(sample.gaze, personal_deg=(0, 4))})
        for sample in build_window(STRAIGHT_CUE, STRAIGHT_CUE, np.random.default_rng(0), noise_std=0)
    ]
    correction = fit_pursuit_correction(window, GEOMETRY, None)
    assert correction.personal_gain == (0, 0.5)
    np.testing.assert_allclose(*compute_points_mm(window, GEOMETRY, correction), atol=0.1)


def test_fit_pursuit_correction_reports_error_beyond_window_of_perfect_pursuit():
    window = build_window(CURVED_CUE, CURVED_CUE, np.random.default_rng(0), noise_std=0)
    assert fit_pursuit_correction(window, GEOMETRY, None).error_mm > 30  # 3 degrees


def test_is_cue_followed_rejects_stationary_cue():
    cue = np.full((30, 2), 0.5)
    assert not is_cue_followed(build_window(cue, cue, np.random.default_rng(0)), GEOMETRY, None)


@pytest.mark.parametrize(
    ("cue_sample_count", "expected_lengths"),
    [pytest.param(10, [], id="too_short"), pytest.param(20, [20], id="ended_early"), pytest.param(30, [29], id="full")],
)
def test_pursuit_window_completes_when_full_or_when_cue_ends(cue_sample_count, expected_lengths):
    samples = build_window(CURVED_CUE, CURVED_CUE, np.random.default_rng(0))[:cue_sample_count]
    window = PursuitWindow()
    windows = [window.update(index / 10, sample) for index, sample in enumerate(samples + [None] * 10)]
    assert [len(samples) for samples in windows if samples] == expected_lengths


@pytest.mark.anyio
async def test_pursuit_history_stores_profile_that_removes_shared_offset(tmp_path):
    rng = np.random.default_rng(0)
    store = SessionStore(SqliteBackend(tmp_path, 60), 10, 10)
    installation = await store.put_installation("hall", lambda _: Installation(name="hall", screen=Screen(**SCREEN)))
    history = PursuitHistory()
    shared_offset = np.array([0.05, 0.3])
    for _ in range(PROFILE_REFIT_VISITOR_COUNT):
        gaze_points = CURVED_CUE + shared_offset + rng.normal(0, 0.03, 2)
        history.add_visitor(build_window(CURVED_CUE, gaze_points, rng), store, installation)
    await history.refit_task
    profile = (await store.get_installation("hall")).profile
    await store.backend.close()
    points_mm, targets_mm = compute_points_mm(
        build_window(CURVED_CUE, CURVED_CUE + shared_offset, rng), GEOMETRY, profile
    )
    assert profile.sessions == PROFILE_REFIT_VISITOR_COUNT
    assert np.linalg.norm((points_mm - targets_mm).mean(axis=0)) < 20  # 94 mm without a profile
