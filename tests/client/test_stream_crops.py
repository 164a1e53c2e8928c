"""Streams that send only the crop that the service requests, against a real server."""

from dataclasses import astuple
from functools import cache

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from gazeserve.client import CameraChanged, Screen, stream_connection
from gazeserve.client.frame_encoding import encode_frame
from gazeserve.media.images import decode_image
from gazeserve.schemas.frame_crop import FrameCrop
from images import SCREEN, encode_test_image, load_portrait
from stream_client import open_stream_client

STEP_MS = 33
CROP_FIELDS = {"x_px": 32, "y_px": 16, "width_px": 160, "height_px": 192, "frame_width_px": 640, "frame_height_px": 480}


@cache
def get_face_image(scale):
    return cv2.resize(load_portrait()[:, 120:520], None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


def render_scene(index, *lefts_px, scale=0.6):
    """Return a 1280x720 frame with a face at each of `lefts_px`. Its exposure varies with `index`."""
    frame = np.full((720, 1280, 3), 110, np.uint8)
    face = get_face_image(scale)[:720]
    for left_px in lefts_px:
        frame[-face.shape[0] :, left_px : left_px + face.shape[1]] = face
    return cv2.add(frame, (index % 5,) * 3)


@pytest.fixture
def sent_frames(monkeypatch):
    """The encoded image and the crop of each frame that a stream sends."""
    frames = []

    def encode_and_record(image, crop):
        frames.append(encode_frame(image, crop))
        return frames[-1]

    monkeypatch.setattr(stream_connection, "encode_frame", encode_and_record)
    return frames


def stream_frames(client, frames, session_id=None, step_ms=STEP_MS, **options):
    """Return the response to each frame, and the events."""
    with client.stream(session_id, **options) as stream:
        responses = [stream.gaze(frame, step_ms * index) for index, frame in enumerate(frames)]
        return responses, list(iter(lambda: stream.receive(0.2), None))


def assert_same_responses(actual, expected):
    """Compare the gaze only in the first cropped frame. From then on, tracking amplifies differences in rounding."""
    exact_fields = {"frame", "dropped", "status", "hints", "visitor", "enhanced"}
    for actual_response, expected_response in zip(actual, expected, strict=True):
        assert actual_response.model_dump(include=exact_fields) == expected_response.model_dump(include=exact_fields)
        for actual_face, expected_face in zip(actual_response.faces, expected_response.faces, strict=True):
            assert actual_face.visitor == expected_face.visitor
            assert astuple(actual_face.box) == pytest.approx(astuple(expected_face.box), abs=4)
    assert actual[1].faces[0].gaze.yaw_deg == pytest.approx(expected[1].faces[0].gaze.yaw_deg, abs=0.15)
    assert actual[1].faces[0].gaze.pitch_deg == pytest.approx(expected[1].faces[0].gaze.pitch_deg, abs=0.15)


@pytest.mark.parametrize("mirrored", [False, True])
def test_crops_give_responses_of_whole_frames(client, sent_frames, mirrored):
    frames = [render_scene(index, 200 + 3 * index) for index in range(26)]
    actual, _ = stream_frames(client, frames, mirrored=mirrored)
    crops = [crop for _, crop in sent_frames]
    assert [index for index, crop in enumerate(crops) if crop is None] == [0, 24]
    assert all(crop.width_px * crop.height_px < 1280 * 720 / 8 for crop in crops if crop)
    expected, _ = stream_frames(client, frames, mirrored=mirrored, crop=False)
    assert all(crop is None for _, crop in sent_frames[len(frames) :])
    assert_same_responses(actual, expected)


def test_frame_is_sent_again_whole_if_face_leaves_crop(client, sent_frames):
    frames = [render_scene(index, left_px) for index, left_px in enumerate([100, 100, 150, 150, 900, 900])]
    actual, _ = stream_frames(client, frames)
    assert [crop is None for _, crop in sent_frames[:4]] == [True, False, False, True]
    assert_same_responses(actual, stream_frames(client, frames, crop=False)[0])


def test_newcomer_outside_crop_is_found_as_in_whole_frames(client, sent_frames):
    frames = [render_scene(index, *([100, 700] if index > 3 else [100])) for index in range(15)]
    actual, _ = stream_frames(client, frames, max_faces=2)
    assert len(actual[-1].faces) == 2
    assert sent_frames[-1][1].width_px > 700
    assert_same_responses(actual, stream_frames(client, frames, max_faces=2, crop=False)[0])


def test_empty_scene_is_downscaled_until_face_appears(client, sent_frames):
    frames = [*(render_scene(index) for index in range(3)), render_scene(3, 400, scale=1.2)]
    responses, _ = stream_frames(client, frames)
    assert not sent_frames[2][1].is_partial
    assert sent_frames[2][1].downscale > 1
    assert [response.status for response in responses] == ["no_face"] * 3 + ["ok"]
    assert sent_frames[-1][1] is None


@pytest.mark.parametrize("is_frozen", [True, False], ids=["frozen_camera", "motionless_crop"])
def test_camera_is_frozen_only_if_whole_frames_repeat(client, is_frozen):
    frames = [render_scene(0, 100) for _ in range(20)]
    if not is_frozen:
        for index, frame in enumerate(frames):
            frame[:64, -64:] = 10 * index
    _, events = stream_frames(client, frames, step_ms=200)
    assert [event.state for event in events if isinstance(event, CameraChanged)] == ["frozen"] * is_frozen


def test_calibration_samples_are_sent_whole(client, sent_frames):
    with client.stream(client.create_session(Screen(**SCREEN)).id) as stream:
        for index, target in enumerate([None, None, (0.5, 0.5)]):
            stream.gaze(render_scene(index, 100), STEP_MS * index, target=target)
    assert [crop is None for _, crop in sent_frames] == [True, False, True]


def test_model_that_detects_on_every_frame_gets_whole_frames(client, sent_frames):
    stream_frames(client, [render_scene(index, 100) for index in range(3)], model="binocular@1")
    assert [crop for _, crop in sent_frames] == [None] * 3


def test_send_rejects_pixels_that_are_not_rgb(client):
    with client.stream() as stream, pytest.raises(ValueError, match=r"got uint8 of shape \(48, 64, 4\)"):
        stream.send(np.zeros((48, 64, 4), np.uint8))


@pytest.mark.parametrize(("downscale", "max_mean_error"), [(1, 1), (2, 4)])
@pytest.mark.parametrize("padding_offset", [None, 20, -2], ids=["unpadded", "padded_header", "padded_scan"])
def test_encode_frame_transcodes_jpeg(portrait_jpeg, downscale, max_mean_error, padding_offset):
    jpeg = (
        portrait_jpeg[:padding_offset] + bytes(32) + portrait_jpeg[padding_offset:] if padding_offset else portrait_jpeg
    )
    crop = FrameCrop(**CROP_FIELDS | {"x_px": 240, "downscale": downscale})
    cropped_jpeg, applied_crop = encode_frame(jpeg, crop)
    expected = np.asarray(Image.fromarray(decode_image(portrait_jpeg)[16:208, 240:400]).reduce(downscale), float)
    assert applied_crop == crop
    assert np.abs(decode_image(cropped_jpeg) - expected).mean() < max_mean_error


def test_encode_frame_keeps_images_that_it_cannot_crop(portrait_jpeg):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    images = [
        b"",
        portrait_jpeg[:5000],
        portrait_jpeg[:5000] + portrait_jpeg[7000:],
        encode_test_image(load_portrait(), restart_marker_rows=1).replace(b"\xff\xd0", bytes(12) + b"\xff\xd0")[:5000],
        encode_test_image(load_portrait(), "PNG"),
        encode_test_image(load_portrait(), exif=exif),
        encode_test_image(load_portrait()[:400]),
    ]
    for image in images:
        assert encode_frame(image, FrameCrop(**CROP_FIELDS)) == (image, None)


@pytest.mark.parametrize(
    ("query", "fields", "expected_detail"),
    [
        pytest.param({}, {}, "?crop=true", id="not_enabled"),
        pytest.param({"crop": "true"}, {}, "160x192 pixels, got 640x480", id="wrong_image_size"),
        pytest.param({"crop": "true"}, {"x_px": 500}, "inside the 640x480 frame", id="outside_frame"),
        pytest.param({"crop": "true"}, {"frame_width_px": 10**9}, "16384", id="oversized_frame"),
    ],
)
def test_invalid_crop_gets_error(server, portrait_jpeg, query, fields, expected_detail):
    with open_stream_client(server, **query) as stream:
        error = stream.send_frame(portrait_jpeg, crop=CROP_FIELDS | fields)
    assert error["status"] == 422
    assert expected_detail in error["detail"]
