"""Visitor tracking and calibration lifetime in walk-up streams, against a running server."""

import asyncio
import json
import socket
import time

import numpy as np
import pytest

from api_calls import assert_success, calibrate_session, create_session
from gazeserve.errors import Conflict
from gazeserve.media.images import decode_image
from gazeserve.schemas.calibration import Calibration
from gazeserve.sessions.backends.redis import RedisBackend
from gazeserve.sessions.context import SessionContext
from gazeserve.sessions.session_keys import compute_session_key
from gazeserve.sessions.updates import apply_fitted_calibration, reset_calibration
from images import SCREEN, encode_test_image, render_gaze_jpeg
from processes import RedisServer, wait_until
from stream_client import make_unique_jpeg, open_stream_client

BLANK_JPEG = encode_test_image(np.full((480, 640, 3), 128, np.uint8))
CENTER_TARGET = {"x": 0.5, "y": 0.5}
HALF_SCREEN_REGIONS = [
    {"name": "left", "x": 0, "y": 0, "width": 0.5, "height": 1},
    {"name": "right", "x": 0.5, "y": 0, "width": 0.5, "height": 1},
]


@pytest.fixture
def center_jpeg():
    return render_gaze_jpeg(0.5, 0.5)


def render_faces_jpeg(*faces):
    """Paste one head per (seed, x_px, downsampling factor) into a wide frame. Later heads occlude earlier ones."""
    frame = np.full((480, 1280, 3), 128, np.uint8)
    for seed, x_px, factor in faces:
        head = decode_image(render_gaze_jpeg(0.5, 0.5, seed))[100:460:factor, 220:420:factor]
        frame[60 : 60 + len(head), x_px : x_px + head.shape[1]] = head
    return encode_test_image(frame)


def create_calibrated_session(server, mode="walk_up"):
    session = create_session(server.http, screen=SCREEN, mode=mode)
    calibrate_session(server.http, session)
    return session


def get_calibration_state(server, session):
    """Return whether the stored session has a calibration, and its sample count."""
    response = assert_success(server.http.get(session))
    return response["calibration"] is not None, response["samples"]


def call_redis_backend(redis_server, operation):
    """Run the coroutine function `operation` on a backend that is connected to `redis_server`."""

    async def run_operation():
        backend = RedisBackend(redis_server.url, timeout_s=60)
        try:
            return await operation(backend)
        finally:
            await backend.close()

    return asyncio.run(run_operation())


def has_unexpired_lease(redis_server, session_id):
    key = compute_session_key(session_id)
    record, _ = call_redis_backend(redis_server, lambda backend: backend.get_and_renew_session(key))
    lease = json.loads(record)["presence"]
    return lease is not None and lease["until_s"] > time.time()


def expire_lease_offline(redis_directory, session_id):
    """Backdate the visitor lease in a stopped Redis's files, through a temporary Redis on another port."""

    async def backdate_lease(backend):
        key = compute_session_key(session_id)
        record, _ = await backend.get_and_renew_session(key)
        fields = json.loads(record)
        fields["presence"]["until_s"] = time.time() - 1
        assert await backend.compare_and_swap_session(key, record, json.dumps(fields), drop_samples=False)

    redis_server = RedisServer(redis_directory)
    try:
        call_redis_backend(redis_server, backdate_lease)
    finally:
        redis_server.stop()


@pytest.mark.parametrize(
    ("mode", "expected_calibrated", "expected_sample_count"),
    [pytest.param("personal", True, 15, id="personal"), pytest.param("walk_up", False, 0, id="walk_up")],
)
def test_calibration_persists_after_visit_only_in_personal_mode(
    server, center_jpeg, mode, expected_calibrated, expected_sample_count
):
    session = create_calibrated_session(server, mode)
    with open_stream_client(server, session) as client:
        assert client.send_frames(center_jpeg, 300)["calibrated"]
        client.send_frames(BLANK_JPEG, 1000, 500)
        response = client.send_frames(center_jpeg, 300)
        assert (response["visitor"], response["calibrated"]) == (1, True)

        client.send_frames(render_gaze_jpeg(0.3, 0.5), 600)
        client.send_frames(BLANK_JPEG, 5500, 500)
        assert [event["duration_ms"] for event in client.get_events("visitor_left")] == [2100]
        response = client.send_frame(render_gaze_jpeg(0.5, 0.5, seed=2))
    assert (response["visitor"], response["calibrated"]) == (2, expected_calibrated)
    assert get_calibration_state(server, session) == (expected_calibrated, expected_sample_count)


def test_visit_resumes_after_dropped_connection_and_ends_on_clean_close(server, center_jpeg):
    session = create_calibrated_session(server)
    with open_stream_client(server, session) as client:
        client.send_frames(center_jpeg, 300)
        client.socket.socket.shutdown(socket.SHUT_RDWR)
    wait_until(lambda: server.get_metric("streams") == 0)
    with open_stream_client(server, session) as client:
        assert client.send_frames(center_jpeg, 300)["calibrated"]
        assert client.get_events("visitor_entered") == []
    wait_until(lambda: get_calibration_state(server, session) == (False, 0))


def test_superseded_stream_does_not_reset_calibration_of_new_stream(server, center_jpeg):
    session = create_calibrated_session(server)
    with open_stream_client(server, session) as old_client, open_stream_client(server, session) as new_client:
        for client in (old_client, new_client):
            client.send_frames(center_jpeg, 300)
            client.send_frame(center_jpeg, target=CENTER_TARGET)
        assert old_client.send_frames(BLANK_JPEG, 6000, 500)["visitor"] is None
        assert new_client.send_frames(center_jpeg, 300)["calibrated"]
        assert get_calibration_state(server, session) == (True, 17)


def test_visitor_stays_calibrated_when_lease_expires_during_store_outage(launch, own_redis, center_jpeg):
    server = launch(redis_url=own_redis.url).wait_until_ready()
    session = create_calibrated_session(server)
    session_id = session.rpartition("/")[2]
    with open_stream_client(server, session) as client:

        def send_calibrated_frame():
            assert client.send_frames(center_jpeg, 100)["calibrated"]

        def is_outage_detected():
            send_calibrated_frame()
            return server.get_metric("store_failures_total") > 0

        def is_sample_stored():
            return client.send_frame(make_unique_jpeg(center_jpeg), target=CENTER_TARGET)["type"] == "gaze"

        def is_lease_valid():
            send_calibrated_frame()
            return has_unexpired_lease(own_redis, session_id)

        assert is_sample_stored()
        wait_until(is_lease_valid)
        own_redis.stop()
        wait_until(is_outage_detected)
        expire_lease_offline(own_redis.directory, session_id)
        own_redis.start()
        wait_until(is_sample_stored)
        wait_until(is_lease_valid)
        send_calibrated_frame()
        is_calibrated, _ = get_calibration_state(server, session)
        assert is_calibrated


def test_face_after_long_camera_freeze_is_new_visitor(server, center_jpeg):
    session = create_calibrated_session(server)
    with open_stream_client(server, session) as client:
        frozen_responses = [client.send_frame(center_jpeg, 1500) for _ in range(10)]
        assert frozen_responses[-1]["calibrated"]
        response = client.send_frame(render_gaze_jpeg(0.5, 0.5, seed=2))
    assert (response["visitor"], response["calibrated"]) == (2, False)


def test_apply_fitted_calibration_rejects_fit_after_samples_were_reset():
    fit_context = SessionContext.create_transient("binocular@1")
    reset_context = SessionContext(fit_context.session.model_copy(update=reset_calibration(fit_context)))
    calibration = Calibration(model="binocular@1", layout=fit_context.geometry, affine=((1, 0, 0), (0, 1, 0)))
    assert apply_fitted_calibration(fit_context, calibration, fit_context, None)["calibration"] == calibration
    with pytest.raises(Conflict, match="visitor left"):
        apply_fitted_calibration(reset_context, calibration, fit_context, None)


def test_fast_moving_face_keeps_one_track_at_low_frame_rate(server):
    with open_stream_client(server, create_session(server.http, mode="walk_up")) as client:
        for x_px in range(0, 1000, 80):
            client.send_frame(render_faces_jpeg((1, x_px, 1)), 100)
        assert len(client.get_events("visitor_entered")) == 1


def test_crossing_visitors_keep_their_track_ids(server):
    with open_stream_client(server, create_session(server.http, mode="walk_up")) as client:
        frames = (render_faces_jpeg((1, 200 + 20 * step, 1), (2, 880 - 20 * step, 1)) for step in range(35))
        responses = [client.send_frame(frame, 66) for frame in frames]
        assert len(client.get_events("visitor_entered")) == 2
    first_x_px = {face["visitor"]: face["box"]["x_px"] for face in responses[0]["faces"]}
    last_x_px = {face["visitor"]: face["box"]["x_px"] for face in responses[-1]["faces"]}
    assert sorted(first_x_px, key=first_x_px.get) == sorted(last_x_px, key=last_x_px.get, reverse=True)
    assert {response["visitor"] for response in responses} == {1}
    assert {response["faces"][0]["visitor"] for response in responses} == {1}


@pytest.mark.parametrize(("mode", "expected_face_count"), [("personal", 1), ("walk_up", 2)])
def test_larger_new_face_does_not_become_primary_viewer(server, mode, expected_face_count):
    with open_stream_client(server, create_session(server.http, mode=mode)) as client:
        client.send_frames(render_faces_jpeg((1, 300, 2)), 300)
        response = client.send_frames(render_faces_jpeg((1, 300, 2), (2, 800, 1)), 3000, 300)
    assert response["visitor"] == 1
    assert len(response["faces"]) == expected_face_count
    assert response["faces"][0]["box"]["x_px"] < 400


def test_stream_emits_fixations_and_dwells_and_updates_attention_report(server):
    assert_success(server.http.put("/v1/installations/halves", json={"screen": SCREEN, "regions": HALF_SCREEN_REGIONS}))
    session = create_session(server.http, installation="halves", mode="walk_up")
    calibrate_session(server.http, session)
    with open_stream_client(server, session) as client:
        client.send_frames(render_gaze_jpeg(0.1, 0.1), 1000)
        client.send_frame(make_unique_jpeg(render_gaze_jpeg(0.1, 0.1, eyes_closed=True)), 100)
        client.send_frames(render_gaze_jpeg(0.1, 0.1), 500)
        assert client.send_frames(render_gaze_jpeg(0.9, 0.9), 1000)["faces"][0]["region"] == "right"
        client.send_frames(BLANK_JPEG, 6000, 500)
        dwells = client.get_events("dwell")
        fixations = client.get_events("fixation")
    assert [(dwell["region"], dwell["phase"], dwell["start_ms"], dwell["duration_ms"]) for dwell in dwells] == [
        ("left", "start", 100, 200),
        ("left", "end", 100, 1500),
        ("right", "start", 1700, 300),
        ("right", "end", 1700, 900),
    ]
    assert [round(fixation["point"]["x"], 1) for fixation in fixations] == [0.1, 0.9]
    report = assert_success(server.http.get("/v1/installations/halves/attention"))
    totals = {region["name"]: (region["visitors"], region["dwell_ms"]) for region in report["regions"]}
    assert totals == {"left": (1, 1500), "right": (1, 1000)}  # a visit's first frame has no duration
