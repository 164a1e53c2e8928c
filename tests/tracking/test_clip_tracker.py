"""ClipTracker, on simulated face positions."""

from dataclasses import replace

import numpy as np
import pytest

from gazeserve.pipeline.types import DetectionLevel, Face, FaceRoi, Frame, FrameResult, RoiOffset
from gazeserve.schemas.face import BoundingBox, HeadPose
from gazeserve.tracking.clip_tracker import ClipTracker

FRAME = Frame(np.zeros((480, 640, 3), np.uint8), "m@1")


def build_result(*faces):
    """Return a frame result with one face per (x_px, size_px), sorted with the largest first."""
    rois = [FaceRoi(x_px, 240, size_px, 0) for x_px, size_px in sorted(faces, key=lambda face: -face[1])]
    return FrameResult(
        "ok", tuple(Face("ok", BoundingBox(0, 0, 1, 1), HeadPose(0, 0, 0, 600), roi) for roi in rois), 640, 480
    )


def run_tracker(*frame_results):
    """Return each person's x in each frame, or None where that person is not visible."""
    tracker = ClipTracker()
    for index, frame_result in enumerate(frame_results):
        tracker.update(frame_result, 100 * index)
    return [
        [face.roi.x_px if (face := person.faces_by_frame.get(index)) else None for index in range(len(frame_results))]
        for person in tracker.find_people()
    ]


@pytest.mark.parametrize(
    "first_faces", [pytest.param([(150, 200), (450, 100)], id="together"), pytest.param([(150, 200)], id="in_turn")]
)
def test_clip_tracker_ranks_longest_presence_before_larger_face(first_faces):
    viewer, moderator = run_tracker(*[build_result(*first_faces)] * 5, *[build_result((450, 100))] * 30)
    assert viewer[5:] == [450] * 30
    assert moderator == [150] * 5 + [None] * 30


@pytest.mark.parametrize(
    ("delay_frames", "expected_x_px"), [pytest.param(0, 200, id="larger"), pytest.param(3, 500, id="earlier")]
)
def test_clip_tracker_ranks_similar_presences_by_arrival_then_size(delay_frames, expected_x_px):
    viewer, _ = run_tracker(*[build_result((500, 60))] * delay_frames, *[build_result((200, 150), (500, 60))] * 30)
    assert set(viewer) == {expected_x_px}


def test_clip_tracker_joins_returning_person_instead_of_switching_to_bystander():
    bystander = (500, 90)
    people = run_tracker(
        *[build_result((100, 100), bystander)] * 5,
        *[build_result(bystander)] * 100,
        build_result((250, 100), bystander),
    )
    assert people == [[500] * 106, [*[100] * 5, *[None] * 100, 250]]


def test_clip_tracker_ranks_moving_person_before_longer_present_poster():
    poster = (550, 120)
    frame_results = [build_result(poster, (100 + 3 * abs(index % 60 - 30), 100)) for index in range(90)]
    viewer, _ = run_tracker(*[build_result(poster)] * 100, *frame_results)
    assert viewer[:101] == [None] * 100 + [190]


def test_clip_tracker_keeps_viewer_when_timestamps_decrease():
    tracker = ClipTracker()
    for time_ms in (2900, 3000, 0, 100):
        tracker.update(build_result((320, 100)), time_ms)
    assert [len(person.faces_by_frame) for person in tracker.find_people()] == [4]


def test_clip_tracker_does_not_switch_to_occluding_face():
    viewer = (320, 100)
    frame_results = [build_result(viewer)] * 20
    for x_px in range(120, 540, 20):
        unoccluded = [viewer] if abs(x_px - 320) > 50 else []
        frame_results.append(build_result((x_px, 150), *unoccluded))
    assert set(run_tracker(*frame_results)[0]) == {320, None}


@pytest.fixture
def tracker():
    return ClipTracker()


@pytest.fixture
def prepared_frames(tracker):
    """The frames that `tracker` prepared at 250 ms intervals, for a stationary viewer at x = 320."""
    frames = []
    for time_ms in range(0, 1500, 250):
        frames.append(tracker.prepare_frame(FRAME, time_ms))
        tracker.update(build_result((320, 100)), time_ms)
    return frames


def test_prepare_frame_requests_detection_once_per_second(prepared_frames):
    assert [len(frame.tracked_rois) for frame in prepared_frames] == [0, 1, 1, 1, 1, 1]
    assert [frame.max_faces > 1 for frame in prepared_frames] == [True, False, False, False, True, False]
    assert [frame.full_detection for frame in prepared_frames] == [True, False, False, False, True, False]


@pytest.mark.usefixtures("prepared_frames")
def test_prepare_frame_keeps_input_offset_of_latest_detection(tracker):
    result = build_result((320, 100))
    [face] = result.faces
    detected_face = replace(face, roi=replace(face.roi, input_offset=RoiOffset(x=0.02)))
    tracker.update(replace(result, faces=(detected_face,)), 1300)
    tracker.update(replace(result, faces=(replace(face, detected=False),)), 1333)
    assert tracker.prepare_frame(FRAME, 1366).tracked_rois[0].input_offset.x == 0.02


@pytest.mark.parametrize(
    ("faces", "expected_exhaustive_times_ms", "expected_search_count"),
    [
        pytest.param([(320, 100)], [0, 4000], 5, id="viewer"),
        pytest.param([], list(range(0, 5000, 250)), 100, id="empty_room"),
    ],
)
def test_prepare_frame_limits_exhaustive_detections(
    tracker, faces, expected_exhaustive_times_ms, expected_search_count
):
    levels_by_time_ms = {}
    for time_ms in range(0, 5000, 50):
        frame = tracker.prepare_frame(FRAME, time_ms)
        if frame.max_faces > 1:
            levels_by_time_ms[time_ms] = frame.detection_level
        tracker.update(build_result(*faces), time_ms)
    exhaustive_times_ms = [time_ms for time_ms, level in levels_by_time_ms.items() if level == DetectionLevel.ALL]
    assert exhaustive_times_ms == expected_exhaustive_times_ms
    assert len(levels_by_time_ms) == expected_search_count


def test_prepare_retry_searches_exhaustively_after_periodic_detection_misses_viewer(tracker, prepared_frames):
    assert prepared_frames[4].detection_level == DetectionLevel.FAR
    assert tracker.prepare_retry(prepared_frames[4], build_result(), 1300).detection_level == DetectionLevel.ALL


def test_prepare_retry_returns_frame_only_if_viewer_is_missing(tracker, prepared_frames):
    assert tracker.prepare_retry(prepared_frames[-1], build_result((350, 100)), 1300) is None
    assert tracker.prepare_retry(prepared_frames[-1], build_result((600, 200)), 1300).max_faces > 1


@pytest.mark.usefixtures("prepared_frames")
def test_prepare_frame_scales_rois_to_new_resolution(tracker):
    larger_frame = Frame(np.zeros((960, 1280, 3), np.uint8), "m@1")
    assert tracker.prepare_frame(larger_frame, 1300).tracked_rois[0].x_px == 640
