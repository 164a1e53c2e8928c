"""Which frames of an empty scene a stream searches."""

from dataclasses import replace

import numpy as np
import pytest

from gazeserve.pipeline.types import DetectionLevel, Frame, FrameResult
from gazeserve.tracking.empty_scene_throttle import EmptySceneThrottle
from images import encode_test_image, render_gaze_jpeg
from stream_client import make_unique_jpeg, open_stream_client

FRAME = Frame(bytes(1000), "binocular", detection_level=DetectionLevel.NEAR)
EMPTY_RESULT = FrameResult("too_dark", (), 640, 480)


def list_searched_indices(frames, step_ms, result=EMPTY_RESULT):
    throttle = EmptySceneThrottle()
    searched_indices = []
    for index, frame in enumerate(frames):
        if repeated_result := throttle.skip_frame(frame, index * step_ms):
            assert repeated_result is result
        else:
            throttle.record_search(frame, result, index * step_ms)
            searched_indices.append(index)
    return searched_indices


@pytest.mark.parametrize(
    ("step_ms", "expected_indices"),
    [(1, [0, 6]), (33, [0, 6]), (100, [0, 2, 4, 6]), (200, [0, 1, 2, 3, 4, 5, 6])],
)
def test_throttle_bounds_the_time_and_frames_between_searches(step_ms, expected_indices):
    assert list_searched_indices([FRAME] * 7, step_ms) == expected_indices


@pytest.mark.parametrize(
    "changes",
    [{"image": bytes(1040)}, {"image": b""}, {"detection_level": DetectionLevel.FAR}],
    ids=["larger", "empty", "full_detection"],
)
def test_throttle_searches_a_changed_frame(changes):
    assert list_searched_indices([FRAME, FRAME, replace(FRAME, **changes)], 33) == [0, 2]


def test_throttle_skips_nothing_while_a_face_is_in_view():
    assert list_searched_indices([FRAME] * 3, 33, replace(EMPTY_RESULT, faces=(object(),))) == [0, 1, 2]


@pytest.mark.parametrize(("live", "max_delay_frames"), [("true", 5), ("false", 0)])
def test_stream_finds_newcomer_whose_frames_have_the_same_size(server, live, max_delay_frames):
    face_jpeg = render_gaze_jpeg(0.5, 0.5)
    empty_jpeg = encode_test_image(np.full((480, 640, 3), 128, np.uint8)).ljust(len(face_jpeg), b"\0")
    with open_stream_client(server, live=live) as client:
        client.send_frames(empty_jpeg, 2500, step_ms=500)
        assert client.send_frame(make_unique_jpeg(empty_jpeg), 2000)["status"] == "no_face"  # a full detection
        statuses = [client.send_frame(make_unique_jpeg(face_jpeg), 33)["status"] for _ in range(7)]
    assert statuses == ["no_face"] * max_delay_frames + ["ok"] * (7 - max_delay_frames)
