"""POST /v1/gaze/clip against a running server."""

import base64
import csv
import json

import cv2
import numpy as np
import pytest

from api_calls import assert_problem, assert_success, calibrate_session, create_session, post_gaze
from gazeserve.client import Client
from gazeserve.eye_movements.screen_blocks import get_block_indices
from images import SCREEN, encode_test_image, load_portrait
from videos import (
    BLINK_FRAMES,
    FIXATION_TARGETS,
    FRAMES_PER_FIXATION,
    LIVE_WEBM_OPTIONS,
    render_visit_frames,
    render_visit_mp4,
    write_video,
)


def post_clip(server, video, **query):
    return assert_success(server.http.post("/v1/gaze/clip", content=video, params=query))


def get_points(rows):
    """Return the `point` of each frame or fixation as an (N, 2) array, with NaN for null."""
    return np.array([(row["point"]["x"], row["point"]["y"]) if row["point"] else (np.nan, np.nan) for row in rows])


@pytest.fixture(scope="module")
def uncalibrated_points(server):
    return get_points(post_clip(server, render_visit_mp4())["frames"])


@pytest.fixture(scope="module")
def calibrated_response(server):
    session = create_session(server.http, screen=SCREEN | {"width_px": 1920, "height_px": 1080})
    calibrate_session(server.http, session)
    return post_clip(server, render_visit_mp4(), session_id=session.rpartition("/")[2])


def test_clip_route_returns_calibrated_smoothed_point_per_frame(calibrated_response):
    expected_fields = {"smoothing": "ccln", "calibrated": True, "truncated": False, "warnings": []}
    assert {name: calibrated_response[name] for name in expected_fields} == expected_fields
    frames = calibrated_response["frames"]
    assert [frame["timestamp_ms"] for frame in frames] == list(range(0, 2400, 40))
    assert np.abs(get_points(frames) - np.repeat(FIXATION_TARGETS, FRAMES_PER_FIXATION, axis=0)).max() < 0.2


def test_clip_route_reports_blinks(calibrated_response):
    expected_blink = {"start_ms": 40 * BLINK_FRAMES.start, "duration_ms": 40 * len(BLINK_FRAMES)}
    assert calibrated_response["blinks"] == [expected_blink]
    assert {calibrated_response["frames"][index]["status"] for index in BLINK_FRAMES} == {"eyes_closed"}


def test_clip_route_reports_fixations_with_blocks(calibrated_response):
    fixations = calibrated_response["fixations"]
    assert [fixation["start_ms"] for fixation in fixations] == pytest.approx([0, 800, 1600], abs=80)
    assert [fixation["duration_ms"] for fixation in fixations] == pytest.approx([760] * 3, abs=120)
    assert [fixation["block"] for fixation in fixations] == get_block_indices(get_points(fixations)).tolist()
    assert all(1 / 37 < fixation["block_confidence"] <= 1 for fixation in fixations)
    assert fixations[0]["point"]["x_px"] == pytest.approx(1920 * fixations[0]["point"]["x"], abs=0.01)


def test_clip_route_reports_data_quality(calibrated_response):
    quality = calibrated_response["quality"]
    assert quality["frames_per_s"] == 25
    assert quality["data_loss"] == pytest.approx(len(BLINK_FRAMES) / 60, abs=1e-4)
    assert quality["precision_rms_deg"] < quality["raw_precision_rms_deg"] / 3


def test_single_frame_clip_matches_calibrated_image_result(server):
    session = create_session(server.http)
    calibrate_session(server.http, session, shift_x=0.4)
    frame = render_visit_frames()[0]
    clip_response = post_clip(server, write_video([frame]), session_id=session.rpartition("/")[2])
    image_response = post_gaze(server.http, session, encode_test_image(frame))
    assert get_points(clip_response["frames"]) == pytest.approx(get_points([image_response]), abs=0.08)
    assert clip_response["frames"][0]["point"]["x"] > FIXATION_TARGETS[0][0] + 0.2
    assert clip_response["fixations"] == []
    assert clip_response["quality"]["precision_rms_deg"] is None


def test_clip_route_returns_same_points_for_every_upload_encoding(server):
    video = write_video(render_visit_frames()[:3], "webm", "libvpx", options=LIVE_WEBM_OPTIONS, audio_codec="libopus")
    video_base64 = base64.b64encode(video).decode()
    request_options = {
        "multipart": {"files": {"file": ("clip.webm", video)}, "data": {"note": "x"}},
        "base64": {"json": {"video": video_base64}},
        "data_url": {"json": {"video": f"data:video/webm;codecs=vp8,opus;base64,{video_base64}"}},
        "chunked": {"content": iter([video[:100], video[100:]])},
    }
    expected_points = get_points(post_clip(server, video)["frames"])
    for encoding, options in request_options.items():
        response = assert_success(server.http.post("/v1/gaze/clip", **options))
        assert get_points(response["frames"]) == pytest.approx(expected_points, abs=1e-3), encoding


def test_clip_points_are_invariant_to_mirroring_and_resolution_change(server, uncalibrated_points):
    mirrored_frames = [frame[:, ::-1] for frame in render_visit_frames()[10:28]]
    frames = mirrored_frames[:5] + [cv2.resize(frame, (960, 720)) for frame in mirrored_frames[5:]]
    response = post_clip(server, write_video(frames, "webm", "libvpx", options=LIVE_WEBM_OPTIONS), mirrored="true")
    assert get_points(response["frames"]) == pytest.approx(uncalibrated_points[10:28], abs=0.15)


def test_clip_route_keeps_viewer_when_larger_face_appears(server):
    frames = [np.pad(frame, ((0, 0), (400, 400), (0, 0))) for frame in render_visit_frames()[:28]]
    expected_points = get_points(post_clip(server, write_video(frames))["frames"])

    bystander = cv2.resize(load_portrait()[:, 170:470], (400, 640))[60:540]
    for frame in frames[2:]:
        frame[:, :400] = bystander
    largest_face = assert_success(server.http.post("/v1/gaze", content=encode_test_image(frames[5])))["faces"][0]
    assert largest_face["box"]["x_px"] < 400

    for frame in frames[8:14]:
        frame[:, 400:] = 128
    response = post_clip(server, write_video(frames))
    assert [frame["status"] for frame in response["frames"]] == ["ok"] * 8 + ["no_face"] * 6 + ["ok"] * 14
    assert np.nanmax(np.abs(get_points(response["frames"]) - expected_points)) < 0.1


def test_clip_route_reports_statuses_for_video_without_face(server):
    response = post_clip(server, write_video([np.full((48, 64, 3), intensity, np.uint8) for intensity in (0, 128)]))
    assert [(frame["status"], frame["point"]) for frame in response["frames"]] == [
        ("too_dark", None),
        ("no_face", None),
    ]
    assert response["quality"]["data_loss"] == 1


def test_clip_route_flags_truncated_video_in_json_and_csv(server):
    video = write_video(render_visit_frames()[:10], "avi", "mjpeg", pixel_format="yuvj420p")
    truncated_video = video[: len(video) // 2]
    json_response = post_clip(server, truncated_video)
    assert json_response["truncated"]
    assert json_response["warnings"] == ["The video is cut short."]
    assert len(json_response["frames"]) in (4, 5)

    csv_response = server.http.post(
        "/v1/gaze/clip?table=quality", content=truncated_video, headers={"accept": "text/csv"}
    )
    [quality] = csv.DictReader(csv_response.text.splitlines())
    assert csv_response.headers["gazeserve-truncated"] == quality["truncated"] == "true"


def test_client_returns_matching_clip_json_and_csv(server, uncalibrated_points, tmp_path):
    video_path = tmp_path / "visit.mp4"
    video_path.write_bytes(render_visit_mp4())
    with Client(server.url) as client:
        response = client.clip(video_path)
        csv_text = client.clip_csv(render_visit_mp4(), table="fixations")
    assert get_points(json.loads(response.model_dump_json())["frames"]) == pytest.approx(uncalibrated_points, abs=1e-3)
    rows = [(float(row["x"]), int(row["block"])) for row in csv.DictReader(csv_text.splitlines())]
    assert rows
    assert rows == [(pytest.approx(fixation.point.x, abs=1e-3), fixation.block) for fixation in response.fixations]


@pytest.mark.parametrize(
    ("query", "body", "expected_status", "expected_detail"),
    [
        pytest.param("session_id=unknown", b"", 404, "session", id="unknown_session"),
        pytest.param("table=saccades", b"", 422, "table", id="unknown_table"),
        pytest.param("", b"#EXTM3U\n#EXTINF:1,\nface.mp4\n", 422, "playlist", id="playlist"),
        pytest.param("", b'{"image": "abcd"}', 422, "'video'", id="missing_video_key"),
    ],
)
def test_clip_route_error_names_cause(server, query, body, expected_status, expected_detail):
    response = server.http.post(f"/v1/gaze/clip?{query}", content=body)
    assert expected_detail in assert_problem(response, expected_status)


def test_clip_route_follows_longest_presence_and_selects_other_person(server):
    participant_frame = render_visit_frames()[0]
    moderator_frame = cv2.resize(participant_frame[60:420, 140:500], (480, 480))
    frames = [np.hstack([moderator_frame * (index < 6), participant_frame]) for index in range(16)]
    video = write_video(frames)
    response = post_clip(server, video)
    assert [(person["frames"], person["box"]["x_px"] > 480) for person in response["people"]] == [
        (16, True),
        (6, False),
    ]
    assert {frame["status"] for frame in response["frames"]} == {"ok"}
    assert "shows 2 people" in response["warnings"][0]
    assert [frame["status"] for frame in post_clip(server, video, person=2)["frames"][5:7]] == ["ok", "no_face"]
    query = {"person": 2, "targets": '[{"x": 0.5, "y": 0.5, "start_ms": 300, "end_ms": 500}]'}
    assert "shows 2 people" in assert_problem(server.http.post("/v1/gaze/clip", params=query, content=video), 422)
