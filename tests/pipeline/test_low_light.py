"""Face detection and gaze estimation in low light, in the pipeline and through the API."""

import cv2
import numpy as np
import pytest

from api_calls import assert_success, calibrate_session, create_session, post_gaze
from gazeserve.media.images import decode_image
from gazeserve.schemas.screen import Screen
from gazeserve.training.evaluation.low_light import LOW_LIGHT_CONDITIONS
from gazeserve.training.synthetic.subject import SyntheticSubject
from gazeserve.training.synthetic.webcam import Webcam
from images import SCREEN, encode_test_image, load_portrait, render_gaze_jpeg
from videos import write_video

VALIDATION_TARGETS = [(x, y) for x in (0.2, 0.5, 0.8) for y in (0.25, 0.75)]


def scale_intensity(pixels, factor):
    return np.rint(pixels * factor).astype(np.uint8)


def build_backlit_frame(intensity_factor):
    """Return the darkened portrait on a white background."""
    frame = np.full_like(load_portrait(), 250)
    frame[60:, 210:450] = scale_intensity(load_portrait(), intensity_factor)[60:, 210:450]
    return frame


def shrink_content(pixels, scale):
    """Downscale `pixels`, and pad the result to 640x480."""
    downscaled = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    height_px, width_px, _ = downscaled.shape
    return cv2.copyMakeBorder(downscaled, 0, 480 - height_px, 0, 640 - width_px, cv2.BORDER_REPLICATE)


def render_low_light_frame(x, y):
    return LOW_LIGHT_CONDITIONS["dim camera"](decode_image(render_gaze_jpeg(x, y)))


def get_gaze_angles_deg(result):
    gaze = result.faces[0].gaze
    return np.array([gaze.yaw_deg, gaze.pitch_deg])


def test_auto_mode_does_not_change_well_lit_frame(analyze_image):
    result = analyze_image(load_portrait())
    assert result == analyze_image(load_portrait(), enhance="off")
    assert not result.enhanced


@pytest.mark.parametrize(
    "pixels",
    [
        pytest.param(scale_intensity(load_portrait(), 0.03), id="dark"),
        pytest.param(build_backlit_frame(0.03), id="backlit"),
    ],
)
def test_auto_mode_detects_face_that_off_mode_misses(analyze_image, pixels):
    frame = shrink_content(pixels, 0.5)
    assert not analyze_image(frame, enhance="off").faces
    result = analyze_image(frame)
    assert result.enhanced
    assert result.faces[0].box.x_px == pytest.approx(116, abs=10)


def test_auto_mode_brightens_dark_face_on_bright_background(analyze_image):
    assert analyze_image(build_backlit_frame(0.15)).enhanced


def test_auto_mode_does_not_brighten_lit_face_on_dark_background(analyze_image):
    frame = scale_intensity(load_portrait(), 0.05)
    frame[100:330, 230:430] = load_portrait()[100:330, 230:430]
    result = analyze_image(frame)
    assert result.status == "ok"
    assert not result.enhanced


def test_auto_mode_does_not_treat_dark_skin_as_low_light(analyze_image):
    subjects = [SyntheticSubject(seed, Screen(**SCREEN).geometry) for seed in range(16)]
    darkest_subject = min(subjects, key=lambda subject: subject.person.skin_reflectance)
    darkest_subject.webcam = Webcam()
    result = analyze_image(darkest_subject.render_frame(0.5, 0.5))
    assert darkest_subject.person.skin_reflectance < 0.07
    assert result.status == "ok"
    assert not result.enhanced
    assert "too_dark" not in result.hints


def test_gaze_is_continuous_as_intensity_decreases(analyze_image):
    pixels = decode_image(render_gaze_jpeg(0.3, 0.6))
    results = [analyze_image(scale_intensity(pixels, factor)) for factor in np.geomspace(0.8, 0.15, 40)]
    enhanced_flags = [result.enhanced for result in results]
    assert not enhanced_flags[0]
    assert enhanced_flags[-1]
    assert enhanced_flags == sorted(enhanced_flags)
    # A moving average of four frames suppresses per-frame noise, but preserves a step.
    angles_deg = [get_gaze_angles_deg(result) for result in results]
    averages_deg = np.lib.stride_tricks.sliding_window_view(angles_deg, 4, 0).mean(2)
    assert np.abs(averages_deg[4:] - averages_deg[:-4]).max() < 1.5


def test_status_is_too_dark_for_black_eye_crops_in_dark_face(analyze_image):
    frame = scale_intensity(load_portrait(), 0.15)
    box = analyze_image(load_portrait()).faces[0].box
    frame[box.y_px + box.height_px // 6 : box.y_px + box.height_px * 2 // 5, box.x_px : box.x_px + box.width_px] = 0
    result = analyze_image(frame)
    assert result.status == "too_dark"
    assert result.hints.count("too_dark") == 1
    assert result.faces[0].gaze is None


def test_status_is_too_dark_for_noise_around_raised_black_level(analyze_image):
    noise = np.random.default_rng(0).normal(16, 4, (480, 640, 3)).clip(0).astype(np.uint8)
    assert analyze_image(noise).status == "too_dark"


def test_on_mode_changes_low_light_gaze_by_less_than_2_deg(analyze_image):
    frames = [render_low_light_frame(x, y) for x, y in VALIDATION_TARGETS]
    differences_deg = [
        get_gaze_angles_deg(analyze_image(frame, enhance="on")) - get_gaze_angles_deg(analyze_image(frame))
        for frame in frames
    ]
    assert 0 < np.abs(differences_deg).mean() < 2


def test_on_mode_does_not_report_enhanced_for_unchanged_crops(analyze_image):
    assert not analyze_image(np.maximum(load_portrait(), 100), enhance="on").enhanced


def test_calibration_from_normal_light_applies_in_low_light(server):
    shift_x = 0.2
    session = create_session(server.http)
    calibrate_session(server.http, session, shift_x=shift_x)
    errors_mm = []
    for x, y in VALIDATION_TARGETS:
        response = post_gaze(server.http, session, encode_test_image(render_low_light_frame(x, y)))
        assert response["enhanced"]
        assert response["calibrated"]
        error_x_mm = SCREEN["width_mm"] * (response["point"]["x"] - x - shift_x)
        error_y_mm = SCREEN["height_mm"] * (response["point"]["y"] - y)
        errors_mm.append(np.hypot(error_x_mm, error_y_mm))
    assert np.mean(errors_mm) < 40


@pytest.mark.parametrize("path_template", ["/v1/gaze", "{session}/calibration/samples"], ids=["frame", "sample"])
def test_enhance_parameter_applies_to_image_routes(server, path_template):
    png = encode_test_image(shrink_content(scale_intensity(load_portrait(), 0.06), 0.3), "PNG")
    path = path_template.format(session=create_session(server.http))
    for mode, expected_status in [("auto", "ok"), ("off", "too_dark")]:
        response = assert_success(server.http.post(path, content=png, params={"x": 0, "y": 0, "enhance": mode}))
        assert response["status"] == expected_status


@pytest.mark.parametrize(
    ("query", "expected_enhanced"),
    [pytest.param({}, True, id="default"), pytest.param({"enhance": "off"}, False, id="off")],
)
def test_enhance_parameter_applies_to_clip_route(server, query, expected_enhanced):
    video = write_video([scale_intensity(load_portrait(), 0.15)] * 3)
    response = assert_success(server.http.post("/v1/gaze/clip", content=video, params=query))
    assert response["enhanced"] is expected_enhanced
