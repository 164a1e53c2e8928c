"""Tests of the installation and profile routes."""

import uuid

import numpy as np
import pytest

from api_calls import assert_problem, assert_success, calibrate_session, create_session, post_gaze
from images import SCREEN, encode_test_image, load_portrait, render_gaze_jpeg

LEFT_REGION = {"name": "Water Lilies", "x": 0.0, "y": 0.0, "width": 0.5, "height": 1.0}


def create_installation(http, **fields):
    """Create an installation with a unique name, and return its name and URL path."""
    name = f"Entrée {uuid.uuid4().hex}"
    path = f"/v1/installations/{name}"
    assert_success(http.put(path, json={"screen": SCREEN} | fields))
    return name, path


def test_installation_round_trips_through_get_and_put(http):
    name, path = create_installation(http, regions=[LEFT_REGION])
    installation = assert_success(http.get(path))
    expected_region = LEFT_REGION | {"id": installation["regions"][0]["id"]}
    assert (installation["name"], installation["regions"], installation["profile"]) == (name, [expected_region], None)
    assert assert_success(http.put(path, json=installation)) == installation


def test_delete_installation_deletes_its_sessions(http):
    name, path = create_installation(http)
    session = create_session(http, installation=name)
    assert http.delete(path).status_code == 204
    assert name in assert_problem(http.get(path), 404)
    assert name in assert_problem(http.post("/v1/sessions", json={"installation": name}), 404)
    assert_problem(http.get(session), 404)


def test_session_uses_installation_screen(http):
    name, path = create_installation(http)
    session = create_session(http, installation=name)
    calibrate_session(http, session)
    assert_success(http.put(path, json={"screen": SCREEN | {"width_mm": 600}}))
    state = assert_success(http.get(session))
    assert state["screen"]["width_mm"] == state["calibration"]["layout"]["width_mm"] == 600
    assert_success(http.put(path, json={"screen": SCREEN | {"camera_rotation_deg": 90}}))
    state = assert_success(http.get(session))
    assert (state["calibration"], state["calibration_stale"]) == (None, True)
    assert name in assert_problem(http.patch(session, json={"screen": SCREEN}), 409)
    assert "not both" in assert_problem(http.post("/v1/sessions", json={"installation": name, "screen": SCREEN}), 422)


def test_profile_corrects_uncalibrated_session_only_while_valid(http):
    name, path = create_installation(http)
    session = create_session(http, installation=name)
    image = render_gaze_jpeg(0.5, 0.5, seed=3)
    uncorrected = post_gaze(http, session, image)
    assert "no calibrated session" in assert_problem(http.post(f"{path}/profile"), 422)
    for seed in (1, 2):
        calibrate_session(http, create_session(http, installation=name), seed, shift_x=0.4)
    profile = assert_success(http.post(f"{path}/profile"))
    corrected = post_gaze(http, session, image)
    assert (uncorrected["profiled"], corrected["profiled"], corrected["calibrated"]) == (False, True, False)
    assert corrected["point"]["x"] - uncorrected["point"]["x"] > 0.15

    assert assert_success(http.put(path, json={"screen": SCREEN, "regions": [LEFT_REGION]}))["profile"] == profile
    moved_camera = {"screen": SCREEN | {"camera_y_mm": 310}}
    assert assert_success(http.put(path, json=moved_camera))["profile_stale"]
    assert not post_gaze(http, session, image)["profiled"]
    assert "camera_y_mm" in assert_problem(http.put(path, json=moved_camera | {"profile": profile}), 409)
    assert_success(http.put(path, json={"screen": SCREEN, "profile": profile | {"model": "old@1"}}))
    assert post_gaze(http, session, image) == uncorrected


def test_profile_corrects_all_faces_and_calibration_only_primary_face(server):
    http = server.http
    two_face_image = encode_test_image(np.hstack([load_portrait()[:, 160:480]] * 2))
    name, path = create_installation(http)
    calibrated_session = create_session(http, installation=name)
    uncalibrated_session = create_session(http, installation=name)

    def get_points(session):
        return [face["point"] for face in post_gaze(http, session, two_face_image, max_faces=2)["faces"]]

    raw_points = get_points(uncalibrated_session)
    calibrate_session(http, calibrated_session, shift_x=0.3)
    calibrated_points = get_points(calibrated_session)
    # A calibrated session's frame gets a second landmark pass, which moves every face's point slightly.
    raw_primary, raw_bystander = (pytest.approx(point, abs=0.05) for point in raw_points)
    assert calibrated_points[0] != raw_primary
    assert calibrated_points[1] == raw_bystander
    assert_success(http.post(f"{path}/profile"))
    profiled_bystander = get_points(uncalibrated_session)[1]
    assert profiled_bystander != raw_bystander
    assert get_points(calibrated_session)[1] == pytest.approx(profiled_bystander, abs=0.05)


@pytest.mark.parametrize(
    ("regions", "expected_detail"),
    [
        pytest.param([LEFT_REGION, LEFT_REGION], "more than one region", id="duplicate_name"),
        pytest.param([LEFT_REGION | {"width": 960}], "fractions", id="pixel_units"),
        pytest.param([LEFT_REGION | {"height": 0}], "regions.0.height", id="zero_height"),
        pytest.param([LEFT_REGION | {"name": " "}], "regions.0.name", id="blank_name"),
    ],
)
def test_put_installation_rejects_invalid_regions(server, regions, expected_detail):
    response = server.http.put("/v1/installations/hall", json={"regions": regions})
    assert expected_detail in assert_problem(response, 422)


@pytest.mark.parametrize("name", ["a%00b", "%20hall", "x" * 65], ids=["null_byte", "leading_space", "too_long"])
def test_put_installation_rejects_invalid_name(server, name):
    assert "name" in assert_problem(server.http.put(f"/v1/installations/{name}", json={}), 422)
