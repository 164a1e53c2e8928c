"""Each person is counted once, and nothing else is: from streamed frames to the attention report."""

import itertools
import sqlite3
import time
from contextlib import closing

import numpy as np
import pytest

from api_calls import assert_success, create_session
from gazeserve.media.images import decode_image
from gazeserve.schemas.records import Session
from gazeserve.sessions.session_keys import compute_session_key
from images import SCREEN, encode_test_image, load_portrait, render_gaze_jpeg
from processes import wait_until
from stream_client import open_stream_client

BLANK_IMAGE = np.full((480, 640, 3), 128, np.uint8)
SCREEN_REGION = {"name": "screen", "x": 0, "y": 0, "width": 1, "height": 1}
NOISE = np.random.default_rng(0).normal(0, 3, (600, 760, 1)).round().astype(np.int16)
STEP_MS = 200

_installation_numbers = itertools.count()
_noise_offsets = itertools.count()


def create_exhibit(server, **fields):
    """Return the paths of a new installation's attention report and of a walk-up session in it."""
    name = f"counting-{next(_installation_numbers)}"
    body = {"screen": SCREEN, "regions": [SCREEN_REGION], **fields}
    assert_success(server.http.put(f"/v1/installations/{name}", json=body))
    return f"/v1/installations/{name}/attention", create_session(server.http, installation=name, mode="walk_up")


def encode_with_noise(image):
    offset = next(_noise_offsets) % 120
    noise = NOISE[offset : offset + image.shape[0], offset : offset + image.shape[1]]
    return encode_test_image((image + noise).clip(0, 255).astype(np.uint8), quality=75)


def render_gaze_image(x, seed=1):
    return decode_image(render_gaze_jpeg(x, 0.5, seed))


def send_images(client, image, frame_count, step_ms=STEP_MS):
    """Send `image` with new sensor noise in each frame, and return the last response."""
    return [client.send_frame(encode_with_noise(image), step_ms) for _ in range(frame_count)][-1]


def send_live_visitor(client, step_ms=STEP_MS):
    """Send 8 frames of a subject who shifts their gaze once."""
    send_images(client, render_gaze_image(0.3), 4, step_ms)
    return send_images(client, render_gaze_image(0.7), 4, step_ms)


def get_report(server, report_path):
    return assert_success(server.http.get(report_path))


def has_counted_visitor(server, session):
    """Return whether the lease that is stored in SQLite marks a visitor as counted."""
    with closing(sqlite3.connect(server.directory / "state" / "sessions.sqlite3")) as connection:
        query = "SELECT record FROM sessions WHERE id = ?"
        (record,) = connection.execute(query, [compute_session_key(session.rpartition("/")[2])]).fetchone()
    lease = Session.model_validate_json(record).visitor_lease
    return lease is not None and any(visitor.counted for visitor in lease.visitors)


def test_portrait_is_never_counted_despite_noise_lighting_and_occlusion(server):
    report_path, session = create_exhibit(server)
    portrait = load_portrait()
    with open_stream_client(server, session) as client:
        send_images(client, portrait, 7)
        send_images(client, (portrait * np.linspace(0.5, 0.8, 640)[:, None]).astype(np.uint8), 7)
        for left_px in range(-300, 500, 60):
            occluded = portrait.copy()
            occluded[:, max(left_px, 0) : max(left_px + 340, 0)] = 90
            send_images(client, occluded, 1)
        send_images(client, BLANK_IMAGE, 3, 1000)
        assert send_images(client, portrait, 18, 1900)["visitor"] is None
        assert client.get_events("visitor_entered") == client.get_events("dwell") == []
    report = get_report(server, report_path)
    assert (report["visitors"], report["visitor_ms"], report["regions"][0]["dwell_ms"]) == (0, 0, 0)


def test_still_visitor_is_counted_from_arrival_after_showing_liveness(server):
    report_path, session = create_exhibit(server)
    with open_stream_client(server, session) as client:
        response = send_images(client, render_gaze_image(0.3), 7, 1000)
        assert (response["status"], response["faces"][0]["live"]) == ("ok", False)
        assert get_report(server, report_path)["visitors"] == 0
        assert send_images(client, render_gaze_image(0.7), 4, 1000)["faces"][0]["live"]
        assert [event["capture_ms"] for event in client.get_events("visitor_entered")] == [1000]
    report = get_report(server, report_path)
    assert (report["visitors"], report["visitor_ms"]) == (1, 10_000)


def test_face_without_liveness_is_not_reported_after_10_s_but_keeps_its_arrival(server):
    report_path, session = create_exhibit(server)
    with open_stream_client(server, session) as client:
        response = send_images(client, render_gaze_image(0.3), 9, 1500)
        assert (response["visitor"], response["point"], response["faces"]) == (None, None, [])
        assert send_images(client, render_gaze_image(0.7), 4, 1500)["visitor"] == 1
    report = get_report(server, report_path)
    assert (report["visitors"], report["visitor_ms"]) == (1, 12 * 1500)


def test_gaze_is_added_to_heatmap_of_slide_that_is_showing(server):
    report_path, session = create_exhibit(server, slides=[{"id": name, "name": name} for name in ("first", "second")])
    assert_success(server.http.patch(f"{session}/exhibit", json={"slide": "second"}))
    with open_stream_client(server, session) as client:
        send_live_visitor(client)
    report = get_report(server, report_path)
    assert report["slide_heat_ms"]["second"] == report["heat_ms"]
    assert np.sum(report["slide_heat_ms"]["first"]) == 0 < np.sum(report["heat_ms"])


def test_single_blink_shows_liveness(server):
    _, session = create_exhibit(server)
    with open_stream_client(server, session) as client:
        assert not send_images(client, render_gaze_image(0.3), 5)["faces"][0]["live"]
        blink_image = decode_image(render_gaze_jpeg(0.3, 0.5, eyes_closed=True))
        assert send_images(client, blink_image, 1)["faces"][0]["live"]


@pytest.mark.parametrize(
    ("mask_x", "expected_count"), [pytest.param(0.4, 0, id="on_face"), pytest.param(0, 1, id="beside")]
)
def test_exclusion_mask_hides_face(server, mask_x, expected_count):
    report_path, session = create_exhibit(server, exclusion_masks=[{"x": mask_x, "y": 0, "width": 0.2, "height": 1}])
    with open_stream_client(server, session) as client:
        assert len(send_live_visitor(client)["faces"]) == expected_count
    assert get_report(server, report_path)["visitors"] == expected_count


def test_frozen_image_under_clock_overlay_is_frozen_camera_and_later_visitor_counts(server):
    report_path, session = create_exhibit(server)
    with open_stream_client(server, session) as client:
        send_live_visitor(client)
        frozen_image = render_gaze_image(0.7)
        for second in range(25):
            frozen_image[:16, :64] = 10 * second
            client.send_frame(encode_test_image(frozen_image), 1900)
        assert client.get_events("camera")[-1]["state"] == "frozen"
        assert get_report(server, report_path)["visitor_ms"] <= 7 * STEP_MS + 2 * 1900
        send_live_visitor(client)
        (left_event,) = client.get_events("visitor_left")
        assert left_event["duration_ms"] <= 7 * STEP_MS + 2 * 1900
    assert get_report(server, report_path)["visitors"] == 2


@pytest.mark.parametrize(
    ("blank_frame_count", "step_ms"),
    [
        pytest.param(6, 500, id="occlusion_3_s"),
        pytest.param(1, 3_600_000, id="clock_step"),
        pytest.param(6, 33_333, id="microseconds"),
    ],
)
def test_visitor_stays_one_through_interruption(server, blank_frame_count, step_ms):
    report_path, session = create_exhibit(server)
    with open_stream_client(server, session) as client:
        send_live_visitor(client)
        send_images(client, BLANK_IMAGE, blank_frame_count, step_ms)
        assert send_live_visitor(client)["visitor"] == 1
    assert get_report(server, report_path)["visitors"] == 1


def test_visitor_stays_one_through_gap_in_frames(server):
    _, session = create_exhibit(server)
    with open_stream_client(server, session, live=False) as client:
        send_live_visitor(client)
        assert send_images(client, render_gaze_image(0.7), 1, 8000)["visitor"] == 1
        assert send_images(client, render_gaze_image(0.7), 1, 11_000)["visitor"] == 2


def test_two_streams_of_one_session_count_once(server):
    report_path, session = create_exhibit(server)
    with open_stream_client(server, session) as first_client, open_stream_client(server, session) as second_client:
        for x in [0.3] * 4 + [0.7] * 6:
            for client in (first_client, second_client):
                send_images(client, render_gaze_image(x), 1)
    report = get_report(server, report_path)
    assert report["visitors"] == 1
    assert report["camera_ms"] == pytest.approx(9 * STEP_MS, abs=STEP_MS)


def test_eight_faces_are_eight_visitors(server):
    report_path, session = create_exhibit(server)
    with open_stream_client(server, session) as client:
        for x in [0.3] * 4 + [0.7] * 6 + [0.3] * 3:  # some faces are first found by a later detection
            head = render_gaze_image(x)[100:400, 190:450]
            response = client.send_frame(encode_test_image(np.tile(head, (2, 4, 1))), STEP_MS)
    assert len(response["faces"]) == get_report(server, report_path)["visitors"] == 8


def test_counted_time_is_bounded_by_wall_clock_and_visitor_survives_kill(server, launch):
    replica = launch(max_clock_lead_s=2, state_dir=server.directory / "state").wait_until_ready()
    report_path, session = create_exhibit(server)
    with open_stream_client(replica, session) as client:
        send_live_visitor(client)
        wait_until(lambda: has_counted_visitor(server, session))
        assert get_report(server, report_path)["visitors"] == 1  # stored no later than the lease

        fast_report_path, fast_session = create_exhibit(server)
        start_s = time.monotonic()
        for _ in range(3):
            with open_stream_client(replica, fast_session) as fast_client:
                send_live_visitor(fast_client, 1900)
        fast_report = get_report(replica, fast_report_path)
        assert 1900 <= fast_report["camera_ms"] <= 1000 * (2 + time.monotonic() - start_s)
        assert fast_report["regions"][0]["dwell_ms"] <= fast_report["camera_ms"]

        send_live_visitor(client)
        replica.process.kill()
        replica.process.wait()
    with open_stream_client(server, session) as client:
        send_live_visitor(client)
        assert client.get_events("visitor_entered") == []
    assert get_report(server, report_path)["visitors"] == 1
