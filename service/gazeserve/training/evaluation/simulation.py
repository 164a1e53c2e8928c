"""Estimates the accuracy of a screen and camera setup on synthetic visitors, for `gazeserve simulate`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gazeserve.calibration.fitting import fit_calibration, fit_profile
from gazeserve.calibration.targets import get_calibration_targets
from gazeserve.pipeline.pipeline import Pipeline
from gazeserve.pipeline.types import Face, Frame
from gazeserve.schemas.calibration import Correction
from gazeserve.schemas.screen import ScreenGeometry
from gazeserve.training.evaluation.metrics import MetricsDict, compute_errors_cm, get_screen_size_cm
from gazeserve.training.evaluation.predictions import (
    build_calibration_samples,
    predict_primary_face,
    project_faces_to_screen,
)
from gazeserve.training.synthetic.head_model import HeadModel
from gazeserve.training.synthetic.subject import SyntheticSubject

CALIBRATION_TARGETS = get_calibration_targets(13)  # the first is the center
TEST_TARGET_COUNT = 8
PROFILE_VISITOR_COUNT = 10
EYE_HEIGHT_STD_MM = 80.0
LATERAL_STD_FRACTION = 0.1  # of the viewing distance
# The largest head movement after calibration.
MAX_TRANSLATION_MM = (80.0, 50.0, 120.0)
MAX_ROTATION_DEG = (12.0, 8.0, 5.0)
REGION_COVERAGE = 0.8  # the fraction of points inside a square of side `region_cm` around their target


@dataclass(frozen=True)
class SimulationConfig:
    """The simulated installation and its visitors' appearance."""

    geometry: ScreenGeometry
    size_px: tuple[int, int]
    """The frame's width and height."""
    eye_level_mm: float
    """The mean eye height, measured down from the screen's top edge."""
    tilt_error_deg: float = 0.0
    """The true camera tilt minus the configured one."""
    head_models: Sequence[HeadModel] = ()


@dataclass(frozen=True)
class SimulatedVisit:
    """One visitor's predicted faces at `CALIBRATION_TARGETS`, then at `targets` without and with head movement."""

    calibration_faces: list[Face | None]
    targets: np.ndarray
    stationary_faces: list[Face | None]
    moved_faces: list[Face | None]


def simulate_visit(
    pipeline: Pipeline, model: str, config: SimulationConfig, distance_mm: float, seed: int
) -> SimulatedVisit:
    """Render one visitor at `distance_mm` from the screen, and run the pipeline on every frame."""
    geometry = config.geometry
    rng = np.random.default_rng([seed, 11])
    true_geometry = replace(geometry, camera_tilt_deg=geometry.camera_tilt_deg + config.tilt_error_deg)
    subject = SyntheticSubject(seed, true_geometry, config.size_px, config.head_models, randomize_conditions=True)
    mean_position_mm = (geometry.width_mm / 2, config.eye_level_mm, distance_mm)
    position_std_mm = (LATERAL_STD_FRACTION * distance_mm, EYE_HEIGHT_STD_MM, 0)
    position_mm = rng.normal(mean_position_mm, position_std_mm)
    subject.position_mm = position_mm
    targets = rng.uniform(0.05, 0.95, (TEST_TARGET_COUNT, 2))

    def predict_face(x: float, y: float) -> Face | None:
        frame = Frame(subject.render_frame(x, y), model, fov_deg=geometry.camera_fov_deg)
        return predict_primary_face(pipeline, frame)

    calibration_faces = [predict_face(x, y) for x, y in CALIBRATION_TARGETS]
    stationary_faces = [predict_face(x, y) for x, y in targets]
    moved_faces = []
    for x, y in targets:
        subject.position_mm = position_mm + rng.uniform(-1, 1, 3) * MAX_TRANSLATION_MM
        subject.head_rotation_deg = tuple(rng.uniform(-1, 1, 3) * MAX_ROTATION_DEG)
        moved_faces.append(predict_face(x, y))
    return SimulatedVisit(calibration_faces, targets, stationary_faces, moved_faces)


def evaluate_visits(visits: Sequence[SimulatedVisit], geometry: ScreenGeometry, model: str) -> MetricsDict:
    """Fit a profile on the first `PROFILE_VISITOR_COUNT` visits, and return the others' mean errors by scenario."""
    profile_samples = [
        build_calibration_samples(visit.calibration_faces, CALIBRATION_TARGETS, model)
        for visit in visits[:PROFILE_VISITOR_COUNT]
    ]
    profile = fit_profile(profile_samples, geometry) if any(profile_samples) else None

    def calibrate_visitor(faces: list[Face | None]) -> Correction | None:
        samples = build_calibration_samples(faces, CALIBRATION_TARGETS[: len(faces)], model)
        return fit_calibration(samples, geometry, profile) if samples else profile

    test_visits = visits[PROFILE_VISITOR_COUNT:]
    points_by_scenario: dict[str, list[np.ndarray]] = defaultdict(list)
    for visit in test_visits:
        full_calibration = calibrate_visitor(visit.calibration_faces)
        scenarios: dict[str, tuple[list[Face | None], Correction | None]] = {
            "uncalibrated": (visit.stationary_faces, None),
            "profile": (visit.stationary_faces, profile),
            "1_dot": (visit.stationary_faces, calibrate_visitor(visit.calibration_faces[:1])),
            "13_dots": (visit.stationary_faces, full_calibration),
            "then_moved": (visit.moved_faces, full_calibration),
        }
        for scenario, (faces, correction) in scenarios.items():
            points_by_scenario[scenario].append(project_faces_to_screen(faces, geometry, correction))

    targets = np.concatenate([visit.targets for visit in test_visits])
    profile_points = np.concatenate(points_by_scenario["profile"])
    has_gaze = ~np.isnan(profile_points[:, 0])
    metrics: MetricsDict = {"answered": float(has_gaze.mean())}
    for scenario, points in points_by_scenario.items():
        metrics[f"{scenario}_cm"] = float(compute_errors_cm(np.concatenate(points), targets, geometry).mean())
    chebyshev_errors_cm = np.abs((profile_points - targets) * get_screen_size_cm(geometry))[has_gaze].max(1, initial=0)
    metrics["region_cm"] = float(2 * np.quantile(chebyshev_errors_cm, REGION_COVERAGE)) if has_gaze.any() else None
    return metrics
