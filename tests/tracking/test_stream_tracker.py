"""StreamTracker on simulated face positions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gazeserve.pipeline.types import Face, FaceRoi, Frame, FrameResult
from gazeserve.schemas.face import BoundingBox, HeadPose
from gazeserve.tracking.detection_scheduler import DetectionScheduler
from gazeserve.tracking.stream_tracker import StreamTracker

FRAME_INTERVAL_MS = 1000 / 30


def build_face(x_px, size_px, status="ok", detected=True):
    roi = FaceRoi(x_px, 300, size_px, 0)
    return Face(status, BoundingBox(round(x_px), 0, 1, 1), HeadPose(0, 0, 0, 600), roi, detected=detected)


def build_result(*faces):
    """Return a frame result with one face per tuple of `build_face` arguments."""
    return FrameResult("ok", tuple(build_face(*arguments) for arguments in faces), 1280, 720)


def run_tracker(max_visitors, frame_results, counts_visitors=False, interval_ms=FRAME_INTERVAL_MS):
    """Return, for each frame, the x of each visible visitor by track ID, with the primary viewer first."""
    tracker = StreamTracker(max_visitors, counts_visitors)
    positions = []
    for index, frame_result in enumerate(frame_results):
        tracker.expire_tracks(index * interval_ms)
        tracker.update(frame_result, index * interval_ms)
        positions.append({track.track_id: track.face.roi.x_px for track in tracker.visitors if track.motion.is_visible})
    return positions


@given(st.floats(4, 20), st.floats(0, 20), st.floats(0.85, 1.3), st.integers(0, 1000))
def test_stream_tracker_keeps_track_ids_through_crossing(front_speed_px, back_speed_px, size_ratio, seed):
    rng = np.random.default_rng(seed)
    frame_count = round(1000 / (front_speed_px + back_speed_px))
    frame_results = []
    for step in range(-frame_count // 2, frame_count // 2):
        front_x_px = 640 + front_speed_px * step + rng.normal()
        back_x_px = 640 - back_speed_px * step + rng.normal()
        unoccluded = [(back_x_px, 150)] if abs(front_x_px - back_x_px) > 70 else []
        frame_results.append(build_result((front_x_px, 150 * size_ratio), *unoccluded))
    first, *_, last = run_tracker(5, frame_results)
    assert sorted(first, key=first.get) == sorted(last, key=last.get, reverse=True)


def test_stream_tracker_does_not_switch_viewer_to_occluding_face():
    frame_results = [build_result((640, 150))] * 5
    for x_px in range(100, 1200, 15):
        unoccluded = [(640, 150)] if abs(x_px - 640) > 120 else []
        frame_results.append(build_result((x_px, 230), *unoccluded))
    assert {item for positions in run_tracker(1, frame_results) for item in positions.items()} == {(1, 640)}


@pytest.mark.parametrize(
    ("frames", "expected_positions"),
    [
        pytest.param(
            [[(690, 170)], [(625, 180)], [(560, 180)], [(495, 180), (640, 150)]],
            {1: 640, 2: 495},
            id="passer_by_first_seen_in_front",
        ),
        pytest.param(
            [[(540, 170), (640, 150, "ok", False)]], {1: 640, 2: 540}, id="passer_by_detected_beside_tracked_face"
        ),
        pytest.param(
            [[(655, 150)], [(665, 150, "eyes_hidden", False)], [(525, 150)]],
            {1: 525},
            id="spurious_landmarks_at_departure",
        ),
        pytest.param(
            [[(575, 150)], [(510, 150)], [(510, 150), (445, 150, "eyes_closed", False)]],
            {1: 510},
            id="spurious_landmarks_after_stop",
        ),
        pytest.param(
            [[(640, 150), (900, 150)]]
            + [[(640 - 65 * step, 150), (900 - 65 * step, 150)] for step in (1, 2, 3, 4)]
            + [[(315, 150), (640, 150)]],
            {1: 315, 2: 640},
            id="next_in_line_takes_position",
        ),
    ],
)
def test_stream_tracker_keeps_id_of_resting_visitor_at_low_frame_rate(frames, expected_positions):
    frame_results = [build_result((640, 150))] * 8 + [build_result(*faces) for faces in frames]
    assert run_tracker(5, frame_results, counts_visitors=True, interval_ms=250)[-1] == expected_positions


@pytest.mark.parametrize("counts_visitors", [False, True])
def test_counting_stream_detects_once_after_new_or_lost_face(counts_visitors):
    tracker = StreamTracker(5, counts_visitors)
    scheduler = DetectionScheduler(tracker)
    detections = []
    for index, status in enumerate(["ok", "ok", "eyes_hidden", "eyes_hidden", "eyes_hidden"]):
        detections.append(scheduler.prepare_frame(Frame(b"", "any@1"), index * 250).full_detection)
        tracker.update(build_result((640, 150, status, index == 0)), index * 250)
    assert detections == [True, counts_visitors, False, counts_visitors, False]


@pytest.mark.parametrize(
    ("tracker_arguments", "for_calibration", "faces", "expected_indices"),
    [
        pytest.param((1, False), False, [(640, 150)], [0, 24], id="sole_viewer"),
        pytest.param((2, False), False, [(640, 150)], [0, 12, 24], id="free_slot"),
        pytest.param((1, True), False, [(640, 150)], [0, 12, 24], id="counting"),
        pytest.param((1, False), True, [(640, 150)], [0, 12, 24], id="calibrated"),
        pytest.param((1, False), False, [(640, 150), (200, 100)], [0, 12, 24], id="bystander"),
        pytest.param((1, False), False, [(640, 150, "too_far")], [0, 12, 24], id="unreadable_viewer"),
    ],
)
def test_detection_interval_doubles_only_for_sole_viewer(tracker_arguments, for_calibration, faces, expected_indices):
    tracker = StreamTracker(*tracker_arguments)
    scheduler = DetectionScheduler(tracker)
    frame = Frame(b"", "any@1", for_calibration=for_calibration)
    indices = []
    for index in range(30):
        if scheduler.prepare_frame(frame, index * FRAME_INTERVAL_MS).full_detection:
            indices.append(index)
        tracker.update(build_result(*faces), index * FRAME_INTERVAL_MS)
    assert indices == expected_indices


@pytest.mark.parametrize("counts_visitors", [False, True])
def test_stream_tracker_assigns_new_id_to_face_entering_where_another_exited(counts_visitors):
    exiting = [build_result((x_px, 150)) for x_px in range(400, 60, -20)]
    frame_results = [*exiting, *[build_result()] * 30, build_result((80, 150))]
    assert run_tracker(5, frame_results, counts_visitors)[-1] == {2: 80}


@pytest.mark.parametrize(
    ("size_px", "frame_count", "expected_positions"),
    [pytest.param(80, 5, {}, id="smaller_face"), pytest.param(140, 1, {2: 900}, id="similar_size")],
)
def test_stream_tracker_replaces_hidden_viewer_only_with_similar_size(size_px, frame_count, expected_positions):
    frame_results = [build_result((300, 150))] * 5 + [build_result((900, size_px))] * frame_count
    assert run_tracker(1, frame_results)[-1] == expected_positions


def test_stream_tracker_keeps_track_id_after_abrupt_size_change():
    assert run_tracker(5, [build_result((600, 220))] * 5 + [build_result((610, 140))])[-1] == {1: 610}


@pytest.mark.parametrize("face", [pytest.param((400, 200), id="whole"), pytest.param((360, 125), id="half_hidden")])
def test_stream_tracker_recognizes_static_face_again_after_occlusion(face):
    frame_results = [build_result((400, 200))] * 930 + [build_result()] * 600 + [build_result(face)] * 5
    positions = run_tracker(5, frame_results, counts_visitors=True)
    assert positions[0] == {1: 400}
    assert not any(positions[920:])


@pytest.mark.parametrize("max_visitors", [1, 5])
@pytest.mark.parametrize("counts_visitors", [False, True])
def test_stream_tracker_prefers_live_face_to_larger_static_face(max_visitors, counts_visitors):
    poster = (200, 200)
    walking = [build_result(poster, (1200 - 10 * step, 150)) for step in range(20)]
    positions = run_tracker(max_visitors, [build_result(poster)] * 250 + walking, counts_visitors)
    assert next(iter(positions[-1].values())) == 1010


@pytest.mark.parametrize(
    ("hidden_frame_count", "return_x_px", "expected_track_id"),
    [
        pytest.param(90, 640, 1, id="3_s"),
        pytest.param(90, 780, 2, id="3_s_other_position"),
        pytest.param(160, 640, 2, id="over_5_s"),
    ],
)
def test_stream_tracker_keeps_counted_visitor_through_occlusion(hidden_frame_count, return_x_px, expected_track_id):
    frame_results = [build_result((640, 150))] * 5 + [build_result()] * hidden_frame_count
    positions = run_tracker(5, [*frame_results, build_result((return_x_px, 150))], counts_visitors=True)
    assert positions[-1] == {expected_track_id: return_x_px}


@pytest.mark.parametrize("max_visitors", [1, 5])
def test_stream_tracker_demotes_unreadable_primary_viewer(max_visitors):
    distant_face = (100, 40, "too_far")
    frame_results = [build_result(distant_face)] * 90 + [build_result((700, 150), distant_face)] * 90
    primary_ids = [next(iter(positions)) for positions in run_tracker(max_visitors, frame_results)]
    assert primary_ids == [1] * 90 + [2] * 90


@pytest.mark.parametrize(
    ("first_face", "expected_live"),
    [
        pytest.param((323, 64), False, id="uncovered_poster"),
        pytest.param((300, 100, "eyes_hidden"), False, id="poster_with_one_eye_hidden"),
        pytest.param((300, 130), True, id="moved_person"),
    ],
)
def test_stream_tracker_takes_displacement_for_liveness_only_at_full_face_size(first_face, expected_live):
    tracker = StreamTracker(1, counts_visitors=True)
    for index, face in enumerate([first_face, (340, 100), (352, 130), (352, 130), (352, 130)]):
        tracker.update(build_result(face), index * 250)
    [visitor] = tracker.visitors
    assert (visitor.track_id, visitor.liveness.is_live) == (1, expected_live)
