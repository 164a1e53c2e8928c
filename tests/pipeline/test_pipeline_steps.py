"""The pipeline steps that training calls directly: face location, acceptance and output decoding."""

import cv2
import numpy as np
import pytest

from gazeserve.geometry import direction_to_angles
from gazeserve.models.face_models import SHORT_RANGE_DETECTOR
from gazeserve.pipeline.acceptance import classify_eye_state, has_sufficient_resolution, is_inside_frame
from gazeserve.pipeline.face_detection import detect_faces, get_full_frame_transforms, select_short_range_detector
from gazeserve.pipeline.gaze_estimation import decode_gaze_output, run_gaze_model
from gazeserve.pipeline.primary_faces import locate_primary_faces
from gazeserve.pipeline.quality_hints import EyeLighting, EyeVisibility
from images import load_portrait

ORIGIN_MM = np.array([0.0, 0.0, 500.0])
ROLL_90_DEG = np.array([[0.0, 1, 0], [-1, 0, 0], [0, 0, 1]])


@pytest.fixture
def portrait_face(engine):
    [face] = locate_primary_faces(engine, [engine.load(load_portrait())])
    return face


def test_locate_primary_faces_returns_largest_face_or_none(engine):
    two_faces = np.pad(load_portrait(), ((0, 0), (320, 0), (0, 0)), "edge")
    two_faces[:240, :320] = load_portrait()[::2, ::2]
    images = [engine.load(np.zeros_like(load_portrait())), engine.load(two_faces)]
    blank_result, face = locate_primary_faces(engine, images)
    assert blank_result is None
    assert face.image is images[1]
    assert face.landmarks.shape == (468, 3)
    assert face.landmarks[:, 0].min() > 320


@pytest.mark.parametrize("fov_deg", [None, 90], ids=["default_fov", "wide_fov"])
def test_steps_reproduce_pipeline_result(engine, store, model, analyze_image, fov_deg):
    [expected] = analyze_image(load_portrait(), fov_deg=fov_deg, for_calibration=True).faces
    entry = store.resolve_model(model)
    images = [engine.load(load_portrait())]
    [(image, _, pose)] = locate_primary_faces(engine, images, fov_deg, entry.manifest.crop_invariant)
    [output] = run_gaze_model(engine, entry, [(image, pose)]).outputs
    direction = decode_gaze_output(entry.manifest.output, output, pose.origin_mm, pose.normalization_rotation)
    assert pose.head == expected.head
    assert direction_to_angles(direction) == (expected.gaze.yaw_deg, expected.gaze.pitch_deg)


def test_is_inside_frame_requires_both_eyes(engine, portrait_face):
    left_eye_x_px = int(portrait_face.pose.anchors_px["left_eye"][0])
    assert is_inside_frame(engine.load(load_portrait()[:, : left_eye_x_px + 1]), portrait_face.pose)
    assert not is_inside_frame(engine.load(load_portrait()[:, :left_eye_x_px]), portrait_face.pose)


def test_has_sufficient_resolution_rejects_small_face(engine, portrait_face):
    thumbnail = cv2.resize(load_portrait(), (128, 96), interpolation=cv2.INTER_AREA)
    [small_face] = locate_primary_faces(engine, [engine.load(thumbnail)])
    assert has_sufficient_resolution(portrait_face.pose)
    assert not has_sufficient_resolution(small_face.pose)


@pytest.mark.parametrize(
    ("lighting", "hidden_probability", "closed_probability", "expected_status"),
    [
        pytest.param(EyeLighting(dim=True, glare=True), 0.5, 0.5, "ok", id="poor_lighting_open"),
        pytest.param(EyeLighting(), 0, 0.51, "eyes_closed", id="closed"),
        pytest.param(EyeLighting(black=True), 0, 0.9, "too_dark", id="black_overrides_closed"),
        pytest.param(EyeLighting(), 0.51, 0.9, "eyes_hidden", id="hidden_overrides_closed"),
        pytest.param(EyeLighting(dim=True), 0.9, 0, "too_dark", id="hidden_by_darkness"),
    ],
)
def test_classify_eye_state(lighting, hidden_probability, closed_probability, expected_status):
    assert classify_eye_state(lighting, EyeVisibility(0, hidden_probability), closed_probability) == expected_status


@pytest.mark.parametrize(
    ("output_kind", "output", "rotation", "expected_angles_deg"),
    [
        pytest.param("angles", (20, -10), np.eye(3), (20, -10), id="angles"),
        pytest.param("angles", (20, 0), ROLL_90_DEG, (0, 20), id="angles_with_roll"),
        pytest.param("point", (500, 0), np.eye(3), (45, 0), id="point_right_of_camera"),
        pytest.param("point", (0, 500), ROLL_90_DEG, (0, -45), id="point_below_camera_ignores_roll"),
    ],
)
def test_decode_gaze_output(output_kind, output, rotation, expected_angles_deg):
    direction = decode_gaze_output(output_kind, output, ORIGIN_MM, rotation)
    assert direction_to_angles(direction) == pytest.approx(expected_angles_deg, abs=1e-9)


@pytest.mark.parametrize(
    ("glare_on_both_eyes", "occluded_probability", "expected_status"),
    [
        pytest.param(True, 0.2, "eyes_hidden", id="reflections"),
        pytest.param(True, 0.01, "ok", id="overexposed_skin"),
        pytest.param(False, 0.2, "ok", id="one_eye"),
    ],
)
def test_classify_eye_state_needs_less_evidence_under_glare(glare_on_both_eyes, occluded_probability, expected_status):
    lighting = EyeLighting(glare=True, glare_on_both_eyes=glare_on_both_eyes)
    visibility = EyeVisibility(either_occluded_probability=occluded_probability)
    assert classify_eye_state(lighting, visibility, 0) == expected_status


@pytest.mark.parametrize(
    ("rows", "columns", "expected_height_px"),
    [
        pytest.param(slice(None), slice(None), 96, id="4:3"),
        pytest.param(slice(40, 400), slice(None), 80, id="16:9"),
        pytest.param(slice(None), slice(140, 500), 128, id="portrait"),
    ],
)
def test_detector_variant_finds_same_roi_as_square_detector(engine, rows, columns, expected_height_px):
    image = engine.load(load_portrait()[rows, columns])
    variant = select_short_range_detector(image)
    [[expected]], [[actual]] = (
        detect_faces(engine, detector, get_full_frame_transforms(image, detector))
        for detector in (SHORT_RANGE_DETECTOR, variant)
    )
    assert variant.height_px == expected_height_px
    assert expected.compute_distance(actual) < 0.1
