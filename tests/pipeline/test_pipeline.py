"""The pipeline on well-lit frames: detection, hints, gaze, head pose, batching and ROI tracking."""

import cv2
import numpy as np
import pytest

from gazeserve.errors import InvalidInput, NotFound
from gazeserve.media.images import decode_image
from gazeserve.pipeline.pipeline import Pipeline
from gazeserve.pipeline.types import Frame
from gazeserve.schemas.screen import Screen
from gazeserve.training.synthetic.subject import SyntheticSubject
from images import SCREEN, encode_test_image, load_portrait, render_gaze_jpeg

GEOMETRY = Screen(**SCREEN).geometry


@pytest.fixture
def build_1080p_frame(analyze_image):
    """A function that pastes the portrait into a gray 1080p frame, scaled to a given face width."""
    portrait_face_width_px = analyze_image(load_portrait()).faces[0].box.width_px

    def build_frame(face_width_px, left_px, top_px):
        scale = face_width_px / portrait_face_width_px
        portrait = cv2.resize(load_portrait(), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        frame = np.full((1080, 1920, 3), 110, np.uint8)
        frame[top_px : top_px + portrait.shape[0], left_px : left_px + portrait.shape[1]] = portrait
        return frame

    return build_frame


def get_gaze_angles_deg(result):
    gaze = result.faces[0].gaze
    return gaze.yaw_deg, gaze.pitch_deg


@pytest.mark.parametrize(
    ("left_px", "top_px"),
    [
        pytest.param(0, 0, id="top_left"),
        pytest.param(570, 440, id="left_tile_boundary"),
        pytest.param(900, 500, id="center"),
        pytest.param(1210, 590, id="right_tile_boundary"),
        pytest.param(1740, 940, id="bottom_right"),
    ],
)
def test_pipeline_reports_40_px_face_in_1080p_as_too_far(analyze_image, build_1080p_frame, left_px, top_px):
    result = analyze_image(build_1080p_frame(40, left_px, top_px))
    [face] = result.faces
    assert result.status == "too_far"
    assert "too_far" in result.hints
    assert face.gaze is None
    assert face.box.width_px == pytest.approx(40, abs=6)
    assert 0 < face.box.x_px - left_px < 100
    assert 0 < face.box.y_px - top_px < 80


def test_pipeline_accepts_90_px_face_in_1080p(analyze_image, build_1080p_frame):
    assert analyze_image(build_1080p_frame(90, 800, 300)).status == "ok"


def test_hints_report_face_at_frame_edge(analyze_image, build_1080p_frame):
    assert "off_centre" in analyze_image(build_1080p_frame(120, 0, 300)).hints
    assert "off_centre" not in analyze_image(load_portrait()).hints


def test_hints_report_glare_on_eye(analyze_image):
    result = analyze_image(load_portrait())
    box = result.faces[0].box
    eye_px = (box.x_px + round(0.3 * box.width_px), box.y_px + round(0.28 * box.height_px))
    frame_with_glare = cv2.circle(load_portrait().copy(), eye_px, 10, (255, 255, 255), cv2.FILLED)
    assert "glare" in analyze_image(frame_with_glare).hints
    assert "glare" not in result.hints


def test_gaze_has_unit_gain_on_both_axes(analyze_image):
    def measure_range_deg(seed):
        targets = [(0.9, 0.5), (0.1, 0.5), (0.5, 0.1), (0.5, 0.9)]
        right, left, top, bottom = (analyze_image(render_gaze_jpeg(x, y, seed)).faces[0].gaze for x, y in targets)
        return right.yaw_deg - left.yaw_deg, top.pitch_deg - bottom.pitch_deg

    expected_range_deg = (42, 23)  # The horizontal and vertical separation of the targets, at 550 mm.
    gains = np.array([measure_range_deg(seed) for seed in range(1, 7)]) / expected_range_deg
    assert gains.mean(0) == pytest.approx([1, 1], abs=0.15)
    assert gains.min() > 0.5


@pytest.mark.parametrize(("axis", "field_name"), [(0, "yaw_deg"), (1, "pitch_deg"), (2, "roll_deg")])
def test_head_pose_angles_have_documented_signs(analyze_image, axis, field_name):
    subject = SyntheticSubject(1, GEOMETRY)
    estimates_deg = []
    for rotation_deg in (-15, 15):
        subject.head_rotation_deg = tuple(rotation_deg * np.eye(3)[axis])
        head = analyze_image(subject.render_frame(0.5, 0.3)).faces[0].head
        estimates_deg.append(getattr(head, field_name))
    assert estimates_deg[1] - estimates_deg[0] == pytest.approx(30, abs=9)


@pytest.mark.parametrize("distance_mm", [450, 900])
def test_head_pose_distance_is_within_15_percent(analyze_image, distance_mm):
    subject = SyntheticSubject(2, GEOMETRY)
    subject.position_mm[2] = distance_mm
    head = analyze_image(subject.render_frame(0.5, 0.5)).faces[0].head
    assert head.distance_mm == pytest.approx(distance_mm, rel=0.15)


def test_frame_result_is_independent_of_batch(pipeline, model, analyze_image):
    images = [
        render_gaze_jpeg(0.1, 0.1),
        b"invalid",
        encode_test_image(load_portrait()),
        np.zeros((9, 9, 3), np.uint8),
        render_gaze_jpeg(0.9, 0.9),
    ]
    results = pipeline.run([*(Frame(image, model) for image in images), Frame(images[0], "unknown-model")])
    assert isinstance(results[1], InvalidInput)
    assert results[3].status == "too_dark"
    assert isinstance(results[5], NotFound)
    for index in (0, 2, 4):
        expected_deg = get_gaze_angles_deg(analyze_image(images[index]))
        assert get_gaze_angles_deg(results[index]) == pytest.approx(expected_deg, abs=0.01)


def test_tracked_roi_skips_detection(engine, store, model, analyze_image):
    [detected_face] = analyze_image(load_portrait()).faces
    stages = []
    pipeline = Pipeline(engine, store, lambda stage, _: stages.append(stage))
    [result] = pipeline.run([Frame(load_portrait(), model, tracked_rois=(detected_face.roi,))])
    assert "landmarks" in stages
    assert "detect" not in stages
    assert result.status == "ok"
    assert result.faces[0].box.x_px == pytest.approx(detected_face.box.x_px, abs=4)


def test_stale_tracked_roi_falls_back_to_detection(analyze_image, build_1080p_frame):
    stale_roi = analyze_image(build_1080p_frame(120, 0, 0)).faces[0].roi
    result = analyze_image(build_1080p_frame(120, 1200, 500), tracked_rois=(stale_roi,))
    assert result.faces[0].box.x_px > 1200


@pytest.mark.parametrize("scale", [1.25, 6.25], ids=["small_face", "large_face"])
def test_downscaled_jpeg_decoding_preserves_gaze(pipeline, engine, model, scale):
    pixels = cv2.resize(decode_image(render_gaze_jpeg(0.2, 0.3)), None, fx=scale, fy=scale)
    padding = ((0, 3000 - pixels.shape[0]), (0, 4000 - pixels.shape[1]), (0, 0))
    jpeg = encode_test_image(np.pad(pixels, padding, "edge"))
    assert engine.load(jpeg).levels[0] is None
    downscaled, full_size = pipeline.run([Frame(image, model, mirrored=True) for image in (jpeg, decode_image(jpeg))])
    assert (downscaled.width_px, downscaled.height_px) == (4000, 3000)
    assert get_gaze_angles_deg(downscaled) == pytest.approx(get_gaze_angles_deg(full_size), abs=0.5)


@pytest.mark.parametrize("row_count", [220, 232])
def test_face_cut_by_bottom_edge_of_landscape_frame_is_found(analyze_image, row_count):
    image = np.pad(load_portrait()[:row_count], ((400 - row_count, 0), (0, 0), (0, 0)), "edge")
    assert analyze_image(image).status == "ok"
