"""The feature correction, on synthetic subjects whose gaze error is a linear function of their features."""

from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

from calibration_subjects import EYE_POSITION_MM, GEOMETRY, SCREEN_SIZE_MM, TARGETS, SyntheticSubject
from gazeserve.calibration.feature_shift import compute_feature_shift_deg
from gazeserve.calibration.fitting import fit_calibration
from gazeserve.calibration.projection import project_gaze_to_screen
from gazeserve.calibration.samples import build_sample, dequantize_features
from gazeserve.schemas.calibration import Calibration, CalibrationSample

LATENT_COUNT = 6


class FeatureSubject(SyntheticSubject):
    """The features mix a few latent values. The first two, times `coupling_deg`, are added to yaw and pitch."""

    def __init__(self, feature_count=64, coupling_deg=2.0):
        super().__init__((4, -3))
        self.coupling_deg = coupling_deg
        self.latent_mean = np.zeros(LATENT_COUNT)
        self.mixing_matrix = self.rng.normal(size=(feature_count, LATENT_COUNT))

    def estimate_face(self, target):
        gaze, head_pose = self.estimate_gaze(target, EYE_POSITION_MM, noise_std_deg=0.5)
        latents = self.rng.normal(self.latent_mean)
        yaw_deg, pitch_deg = (gaze.yaw_deg, gaze.pitch_deg) + self.coupling_deg * latents[:2]
        return replace(gaze, yaw_deg=yaw_deg, pitch_deg=pitch_deg), head_pose, self.mixing_matrix @ latents + 3

    def generate_sample(self, target, time_s=0.0):
        return build_sample(*self.estimate_face(target), target, time_s, "m@1")

    def compute_error_mm(self, correction):
        """Return the mean error on new frames at random targets."""
        residuals = []
        for target in self.rng.random((200, 2)):
            gaze, head_pose, features = self.estimate_face(target)
            residuals.append(project_gaze_to_screen(gaze, head_pose, GEOMETRY, correction, features) - target)
        return np.linalg.norm(np.multiply(residuals, SCREEN_SIZE_MM), axis=1).mean()


def drop_features(samples):
    return [sample.model_copy(update={"features": None}) for sample in samples]


@pytest.mark.parametrize("feature_count", [16, 64, 256, 1000])
def test_feature_correction_removes_error_that_features_explain(feature_count):
    subject = FeatureSubject(feature_count)
    samples = subject.generate_samples(TARGETS)
    calibration = fit_calibration(samples, GEOMETRY)
    error_mm = subject.compute_error_mm(calibration)
    assert error_mm < 0.5 * subject.compute_error_mm(fit_calibration(drop_features(samples), GEOMETRY))
    assert calibration.error_mm == pytest.approx(error_mm, rel=0.25)


@pytest.mark.parametrize("samples_per_target", [1, 8])
def test_uninformative_features_do_not_increase_error(samples_per_target):
    subject = FeatureSubject(coupling_deg=0)
    samples = subject.generate_samples(TARGETS, samples_per_target)
    parametric_error_mm = subject.compute_error_mm(fit_calibration(drop_features(samples), GEOMETRY))
    assert subject.compute_error_mm(fit_calibration(samples, GEOMETRY)) < 1.15 * parametric_error_mm


@pytest.mark.parametrize(
    ("targets", "samples_per_target"),
    [
        pytest.param(TARGETS[:1], 8, id="one_target"),
        pytest.param(TARGETS[:4], 8, id="four_targets"),
        pytest.param(TARGETS[:7], 1, id="seven_clicks"),
        pytest.param([(x / 8, 0.5) for x in range(1, 8)], 8, id="one_row"),
    ],
)
def test_weak_evidence_gives_only_parametric_fit(targets, samples_per_target):
    samples = FeatureSubject().generate_samples(targets, samples_per_target)
    assert fit_calibration(samples, GEOMETRY) == fit_calibration(drop_features(samples), GEOMETRY)


def test_later_samples_set_the_offset_when_features_have_drifted():
    subject = FeatureSubject()
    samples = subject.generate_samples(TARGETS)
    subject.latent_mean[:2] = (2, -2)
    samples += subject.generate_samples(TARGETS[:5], time_s=900.0)
    parametric_error_mm = subject.compute_error_mm(fit_calibration(drop_features(samples), GEOMETRY))
    assert subject.compute_error_mm(fit_calibration(samples, GEOMETRY)) < 0.5 * parametric_error_mm


def test_samples_without_features_mix_with_newer_samples():
    subject = FeatureSubject()
    old_samples = drop_features(subject.generate_samples(TARGETS))
    calibration = fit_calibration(old_samples + subject.generate_samples(TARGETS[:9]), GEOMETRY)
    assert subject.compute_error_mm(calibration) < 0.5 * subject.compute_error_mm(
        fit_calibration(old_samples, GEOMETRY)
    )


def test_feature_shift_is_bounded_and_fades_for_distant_features():
    subject = FeatureSubject()
    correction = fit_calibration(subject.generate_samples(TARGETS), GEOMETRY).feature_correction
    direction = subject.mixing_matrix[:, 0]
    gaze, head_pose = subject.estimate_gaze((0.5, 0.5), EYE_POSITION_MM, noise_std_deg=0)
    yaw_shifts_deg = [
        compute_feature_shift_deg(correction, gaze, head_pose, 3 + size * direction)[0] for size in (1, 5, 100)
    ]
    assert yaw_shifts_deg[0] == pytest.approx(-subject.coupling_deg, abs=0.6)
    assert abs(yaw_shifts_deg[1]) < correction.max_shift_deg[0]
    assert yaw_shifts_deg[2] == pytest.approx(0, abs=0.1)


def test_one_target_refines_restored_export_and_keeps_its_feature_correction():
    subject = FeatureSubject()
    calibration = fit_calibration(subject.generate_samples(TARGETS), GEOMETRY)
    subject.compute_error_mm(calibration)  # caches the arrays, which must affect neither the export nor equality
    restored = Calibration.model_validate_json(calibration.model_dump_json())
    subject.bias_deg = (5, 1)
    drifted_error_mm = subject.compute_error_mm(restored)
    assert restored == calibration

    refined = fit_calibration(subject.generate_samples(TARGETS[:1]), GEOMETRY, restored=restored)
    assert refined.feature_correction == calibration.feature_correction
    assert subject.compute_error_mm(refined) < 0.4 * drifted_error_mm


def test_export_rejects_feature_lists_of_different_lengths():
    export = fit_calibration(FeatureSubject().generate_samples(TARGETS), GEOMETRY).model_dump(mode="json")
    export["feature_correction"]["mean"].pop()
    with pytest.raises(ValidationError, match="one length"):
        Calibration.model_validate(export)


@pytest.mark.parametrize("magnitude", [0, 1e-3, 100])
def test_sample_stores_one_byte_per_feature(magnitude):
    gaze, head_pose, features = FeatureSubject().estimate_face((0.5, 0.5))
    features *= magnitude
    record = build_sample(gaze, head_pose, features, (0.5, 0.5), 0, "m@1").model_dump_json()
    stored_features = CalibrationSample.model_validate_json(record).features
    assert len(stored_features.values) == len(features)
    assert dequantize_features(stored_features) == pytest.approx(features, abs=np.abs(features).max() / 250)
