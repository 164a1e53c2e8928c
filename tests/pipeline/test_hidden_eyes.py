"""Faces whose eyes cannot be read get no gaze, with every built-in model."""

import cv2
import numpy as np
import pytest

from api_calls import assert_success, create_session
from gazeserve.media.images import decode_image
from gazeserve.pipeline.primary_faces import locate_primary_faces
from gazeserve.pipeline.types import Frame
from images import encode_test_image, load_portrait, render_gaze_jpeg
from stream_client import open_stream_client
from videos import write_video


@pytest.fixture(scope="module")
def eye_centers_px(engine):
    [face] = locate_primary_faces(engine, [engine.load(load_portrait())])
    return [list(map(round, face.pose.anchors_px[eye])) for eye in ("right_eye", "left_eye")]


def draw_lenses(centers_px, color):
    frame = load_portrait().copy()
    for center_px in centers_px:
        cv2.ellipse(frame, center_px, (36, 28), 0, 0, 360, color, cv2.FILLED)
    return frame


@pytest.mark.parametrize("model_id", ["binocular@1", "binocular@2"])
@pytest.mark.parametrize("color", [(0, 0, 0), (25, 22, 20), (190, 210, 235)], ids=["black", "dark", "reflecting"])
def test_covered_eyes_get_no_gaze(pipeline, eye_centers_px, model_id, color):
    [result] = pipeline.run([Frame(draw_lenses(eye_centers_px, color), model_id)])
    [face] = result.faces
    assert (result.status, face.gaze, face.features) == ("eyes_hidden", None, None)
    assert not {"too_dark", "blur", "upside_down"} & set(result.hints)


def test_one_covered_eye_gives_gaze_only_with_calibration(analyze_image, eye_centers_px):
    frame = draw_lenses(eye_centers_px[:1], (20, 20, 20))
    assert analyze_image(frame).status == "eyes_hidden"
    assert analyze_image(frame, for_calibration=True).status == "ok"


def test_blurred_eyes_get_blur_hint(analyze_image):
    result = analyze_image(cv2.GaussianBlur(load_portrait(), (0, 0), 7))
    assert result.status == "eyes_hidden"
    assert "blur" in result.hints


def test_inverted_face_gets_hint_when_detected_and_when_tracked(analyze_image):
    frame = decode_image(render_gaze_jpeg(0.5, 0.3))[::-1, ::-1].copy()
    detected = analyze_image(frame)
    tracked = analyze_image(frame, tracked_rois=(detected.faces[0].roi,))
    for result in (detected, tracked):
        assert (result.status, result.faces[0].gaze) == ("eyes_hidden", None)
        assert "upside_down" in result.hints
    assert analyze_image(frame, rotation_deg=180).status == "ok"


@pytest.mark.parametrize("margin_px", [6, 15])
def test_eyes_above_frame_get_no_gaze(analyze_image, eye_centers_px, margin_px):
    top_px = max(y_px for _, y_px in eye_centers_px) + margin_px
    assert analyze_image(np.ascontiguousarray(load_portrait()[top_px:])).status in ("no_face", "eyes_hidden")


def test_api_reports_hidden_eyes_and_keeps_no_sample(server, eye_centers_px):
    frame = draw_lenses(eye_centers_px, (25, 22, 20))
    jpeg = encode_test_image(frame)
    gaze = assert_success(server.http.post("/v1/gaze", content=jpeg))
    assert (gaze["status"], gaze["point"], gaze["faces"][0]["gaze"]) == ("eyes_hidden", None, None)

    samples_path = f"{create_session(server.http)}/calibration/samples"
    sample = assert_success(server.http.post(samples_path, content=jpeg, params={"x": 0.5, "y": 0.5}))
    assert (sample["status"], sample["samples"]) == ("eyes_hidden", 0)

    clip = assert_success(server.http.post("/v1/gaze/clip", content=write_video([frame] * 3)))
    assert [(row["status"], row["point"]) for row in clip["frames"]] == [("eyes_hidden", None)] * 3


def test_stream_reports_no_point_for_hidden_eyes(server, eye_centers_px):
    with open_stream_client(server) as client:
        assert client.send_frames(encode_test_image(load_portrait()), 300)["status"] == "ok"
        response = client.send_frames(encode_test_image(draw_lenses(eye_centers_px, (25, 22, 20))), 600)
    assert (response["status"], response["point"], response["smoothed"]) == ("eyes_hidden", None, None)
