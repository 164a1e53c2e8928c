"""Tests of the routes that run an exhibit from another computer."""

import uuid

import pytest

from api_calls import assert_problem, assert_success, create_session
from gazeserve.sessions.artwork import MAX_IMAGE_BYTES
from images import SCREEN
from stream_client import make_unique_jpeg, open_stream_client

REGION = {"name": "Irises", "x": 0.0, "y": 0.0, "width": 0.5, "height": 1.0}
SLIDES = [{"id": "first", "name": "First"}, {"id": "second", "name": "Second"}]


@pytest.fixture
def name():
    return f"Children's Art & Design {uuid.uuid4().hex}"


@pytest.fixture
def path(http, name):
    path = f"/v1/installations/{name}"
    assert_success(http.put(path, json={"screen": SCREEN, "regions": [REGION]}))
    return path


def test_put_keeps_omitted_fields(http, path):
    before = assert_success(http.get(path))
    assert assert_success(http.put(path, json={"regions": [REGION | {"x": -1.2}]}))["screen"] == before["screen"]
    [region] = assert_success(http.put(path, json={"pursuit_cue": True}))["regions"]
    assert region == before["regions"][0] | {"x": -1.2}


def test_if_match_rejects_changed_deleted_and_recreated_installation(http, path):
    first_etag = http.get(path).headers["etag"]
    second_etag = http.put(path, json={"regions": []}, headers={"If-Match": f"W/{first_etag}"}).headers["etag"]
    assert "changed" in assert_problem(http.put(path, json={}, headers={"If-Match": first_etag}), 412)
    assert "exists" in assert_problem(http.put(path, json={}, headers={"If-None-Match": "*"}), 412)
    assert_success(http.delete(path))
    assert "deleted" in assert_problem(http.put(path, json={}, headers={"If-Match": second_etag}), 412)
    assert_success(http.put(path, json={"screen": SCREEN}, headers={"If-None-Match": "*"}))
    assert_problem(http.put(path, json={}, headers={"If-Match": second_etag}), 412)


def test_put_rejects_name_that_differs_only_in_case_or_apostrophe(http, name, path):
    for similar_name in (name.lower(), name.replace("'", "\u2019"), f"{name}%20"):
        assert name in assert_problem(http.put(f"/v1/installations/{similar_name}", json={}), 409)


def test_slide_image_is_readable_by_session_until_slide_is_removed(http, name, path, portrait_jpeg):
    image_path = f"{create_session(http, installation=name)}/exhibit/slides/first/image"
    [slide] = assert_success(http.put(f"{path}/slides/first/image", content=portrait_jpeg))["slides"]
    assert assert_success(http.put(path, json={"slides": SLIDES}))["slides"][0]["image"] == slide["image"]
    response = http.get(image_path)
    assert (response.content, response.headers["content-type"]) == (portrait_jpeg, "image/jpeg")
    assert_problem(http.put(f"{path}/slides/first/image", content=b"<svg/>"), 422)
    assert_problem(http.put(f"{path}/slides/first/image", content=portrait_jpeg + bytes(MAX_IMAGE_BYTES)), 413)
    assert_success(http.put(path, json={"slides": []}))
    assert_problem(http.get(image_path), 404)


def test_session_shows_first_slide_until_told_otherwise(http, name, path):
    assert "not in slides" in assert_problem(http.put(path, json={"regions": [REGION | {"slide": "first"}]}), 422)
    assert_success(http.put(path, json={"slides": SLIDES}))
    exhibit_path = f"{create_session(http, installation=name)}/exhibit"
    assert assert_success(http.get(exhibit_path))["slide"] == "first"
    assert assert_success(http.patch(exhibit_path, json={"slide": "second"}))["slide"] == "second"
    assert "'first', 'second'" in assert_problem(http.patch(exhibit_path, json={"slide": "third"}), 422)


def test_links_list_sessions_until_revoked(http, name, path):
    session = create_session(http, installation=name, mode="walk_up")
    [link] = assert_success(http.get(f"{path}/links"))["links"]
    assert assert_success(http.get(session))["link_id"] == link["id"]
    for method in ("GET", "DELETE"):
        assert_problem(http.request(method, f"/v1/sessions/{link['id']}"), 404)
    assert_problem(http.delete(f"{path} other/links/{link['id']}"), 404)
    assert_success(http.delete(f"{path}/links/{link['id']}"))
    assert_problem(http.get(session), 404)
    assert assert_success(http.get(f"{path}/links"))["links"] == []


@pytest.mark.parametrize("is_stopped", [False, True], ids=["running", "stopped"])
def test_list_reports_streaming_installation_as_live(server, name, portrait_jpeg, is_stopped):
    def get_summary():
        summaries = assert_success(server.http.get("/v1/installations"))["installations"]
        return next(summary for summary in summaries if summary["name"] == name)

    assert_success(server.http.put(f"/v1/installations/{name}", json={"stopped": is_stopped}))
    assert get_summary() == {"name": name, "live": False, "last_streamed_at": None, "stopped": is_stopped}
    session_id = create_session(server.http, installation=name).rpartition("/")[2]
    with open_stream_client(server, session_id) as stream:
        for _ in range(3):
            stream.send_frame(make_unique_jpeg(portrait_jpeg), 100)
        summary = get_summary()
    assert (summary["live"], summary["last_streamed_at"] is None) == (not is_stopped, is_stopped)
