"""Tests of authentication and CORS on a server with an API key."""

import re
import ssl
from contextlib import ExitStack

import httpx
import pytest
from websockets.sync.client import connect

from api_calls import assert_problem, assert_success, calibrate_session, post_gaze
from images import SCREEN
from processes import run_server, wait_until
from proxy import NginxProxy
from raw_http import (
    API_KEY,
    AUTH_HEADERS,
    build_request_head,
    get_session_id,
    open_stream,
    open_tcp,
    read_response,
    read_until_closed,
    send_stream_frame,
)

ALLOWED_ORIGIN = "https://kiosk.example.org"
PUBLIC_PATHS = {"/healthz", "/readyz", "/metrics", "/v1/calibration/targets", "/v1/features"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("server"), api_key=API_KEY, cors_origins=ALLOWED_ORIGIN) as server:
        yield server


def create_session_with_key(server, **fields):
    response = server.http.post("/v1/sessions", json=fields, headers=AUTH_HEADERS)
    return "/v1/sessions/" + assert_success(response)["id"]


def test_non_public_routes_reject_unauthenticated_requests(server):
    paths = assert_success(server.http.get("/openapi.json"))["paths"]
    assert set(paths) > PUBLIC_PATHS
    for template, operations in paths.items():
        is_public = template in PUBLIC_PATHS
        for method, operation in operations.items():
            response = server.http.request(method, re.sub(r"\{\w+\}", "unknown", template))
            assert ("security" not in operation) == response.is_success == is_public, (method, template)
            if not is_public:
                assert_problem(response, 404 if "{session_id}" in template else 401)
    assert server.http.get("/v1/undefined-route").headers["www-authenticate"] == "Bearer"
    assert_problem(server.http.post("/v1/calibration/targets"), 401)


def test_page_browser_client_and_docs_are_public(server):
    docs_links = re.findall(r'(?:src|href)="(/[^"]+)"', server.http.get("/docs").text)
    for path in ("/", "/gazeserve.js", "/gazeserve.d.ts", *docs_links):
        assert server.http.get(path).status_code == 200, path


@pytest.mark.parametrize(
    ("authorization", "expected_status"),
    [
        pytest.param(f"Bearer {API_KEY}", 200, id="exact"),
        pytest.param(f"bearer  {API_KEY}", 200, id="lowercase_scheme"),
        pytest.param(f"Bearer {API_KEY}x", 401, id="extra_character"),
        pytest.param(f"Bearer {API_KEY[:-1]}", 401, id="prefix"),
        pytest.param(f"Basic {API_KEY}", 401, id="basic_scheme"),
        pytest.param(API_KEY, 401, id="no_scheme"),
        pytest.param("Bearer", 401, id="no_token"),
        pytest.param("Bearer clé".encode(), 401, id="non_ascii"),
    ],
)
def test_authentication_requires_exact_bearer_token(server, authorization, expected_status):
    assert server.http.get("/v1/models", headers={"authorization": authorization}).status_code == expected_status


def test_session_id_authorizes_its_own_routes(server, portrait_jpeg):
    http = server.http
    session = create_session_with_key(server)
    session_id = get_session_id(session)
    assert_success(http.patch(session, json={"screen": SCREEN}))
    calibrate_session(http, session)
    assert post_gaze(http, session, portrait_jpeg)["calibrated"]
    assert "video" in assert_problem(http.post(f"/v1/gaze/clip?session_id={session_id}", content=b"\0"), 422)
    with open_stream(server, f"session_id={session_id}") as stream:
        assert send_stream_frame(stream, portrait_jpeg)["calibrated"]
    assert_success(http.delete(session))
    assert_problem(http.get(session), 404)
    logged_tokens = set(re.split(r"[^\w-]", server.log + http.get("/metrics").text))
    assert not {API_KEY, session_id} & logged_tokens


def test_session_id_authorizes_no_other_route(server):
    http = server.http
    assert_success(http.put("/v1/installations/hall", json={}, headers=AUTH_HEADERS))
    session = create_session_with_key(server, installation="hall")
    session_id = get_session_id(session)
    credentials = {"params": {"session_id": session_id}, "headers": {"authorization": f"Bearer {session_id}"}}
    for method, path in (
        ("POST", "/v1/sessions"),
        ("POST", "/v1/enhance"),
        ("GET", "/v1/models"),
        ("GET", "/v1/installations/hall"),
        ("GET", "/v1/installations/hall/attention"),
        ("DELETE", "/v1/installations/hall"),
    ):
        assert_problem(http.request(method, path, **credentials), 401)
    assert_problem(http.patch(session, json={"screen": SCREEN}), 409)
    standalone_session = create_session_with_key(server)
    for update in ({"installation": "hall"}, {"ttl_s": 1e8}, {"model": "binocular"}, {"mode": "walk_up"}):
        assert_problem(http.patch(standalone_session, json=update), 422)
    traversal_paths = (f"{session}/../../installations/hall", "/static/../v1/models", f"{session}%2F..%2F..%2Fmodels")
    for path in traversal_paths:
        with open_tcp(server, build_request_head(0, path, method="GET")) as connection:
            assert read_response(connection)[0] == 404


@pytest.mark.parametrize(
    "query_template",
    [
        "",
        "session_id",
        "session_id=",
        "session_id={0}&session_id=",
        "session_id=&session_id={0}",
        "session_id={0}&session%5Fid=",
        "xsession_id={0}",
        "model=;session_id={0}",
    ],
)
def test_authentication_requires_exactly_one_session_id(server, portrait_jpeg, query_template):
    query = query_template.format(get_session_id(create_session_with_key(server)))
    assert_problem(server.http.post(f"/v1/gaze?{query}", content=portrait_jpeg), 401)
    with open_stream(server, query) as stream:
        [error], close_code = read_until_closed(stream)
    assert (error["type"], error["status"], close_code) == ("error", 401, 4401)


@pytest.mark.parametrize(
    ("method", "target", "expected_status"),
    [
        ("POST", "/v1/gaze", 401),
        ("POST", "/v1/gaze?session_id=unknown", 404),
        ("POST", "/v1/gaze/clip?session_id=unknown", 404),
        ("POST", "/v1/sessions/unknown/calibration/samples?x=0&y=0", 404),
        ("PUT", "/v1/sessions/unknown/calibration", 404),
        ("PATCH", "/v1/sessions/unknown", 404),
    ],
)
def test_unauthenticated_request_is_rejected_before_100_continue(server, method, target, expected_status):
    with open_tcp(server, build_request_head(100_000, target, b"expect: 100-continue\r\n", method)) as connection:
        assert connection.recv(12) == b"HTTP/1.1 %d" % expected_status


def test_stream_with_unknown_session_closes_with_4404(server):
    with open_stream(server, "session_id=unknown") as stream:
        [error], close_code = read_until_closed(stream)
    assert (error["status"], close_code) == (404, 4404)


def test_session_without_key_has_concurrency_limits(server, portrait_jpeg):
    query = f"session_id={get_session_id(create_session_with_key(server))}"
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(open_stream(server, query))
        stack.enter_context(open_tcp(server, build_request_head(1000, f"/v1/gaze/clip?{query}") + bytes(100)))
        wait_until(lambda: server.get_metric("clip_bytes"))
        assert "limited to 1 concurrent" in assert_problem(server.http.post(f"/v1/gaze/clip?{query}"), 503)
        with (
            open_stream(server, query) as excess_stream,
            open_stream(server, query, additional_headers=AUTH_HEADERS) as stream_with_key,
        ):
            assert read_until_closed(excess_stream)[1] == 4503
            assert send_stream_frame(stream_with_key, portrait_jpeg)["status"] == "ok"
    wait_until(lambda: server.get_metric("streams") == 0)
    with open_stream(server, query) as stream:
        assert send_stream_frame(stream, portrait_jpeg)["status"] == "ok"


def test_cors_preflight_succeeds_only_for_allowed_origin(server):
    headers = {"access-control-request-method": "PATCH", "access-control-request-headers": "authorization,content-type"}
    response = server.http.options("/v1/sessions/any", headers={"origin": ALLOWED_ORIGIN, **headers})
    assert response.is_success
    assert "PATCH" in response.headers["access-control-allow-methods"]
    response = server.http.options("/v1/sessions", headers={"origin": f"{ALLOWED_ORIGIN}.example.com", **headers})
    assert assert_problem(response, 403)
    assert "access-control-allow-origin" not in response.headers


def test_cors_headers_are_set_on_successes_and_rejections(server):
    for path, expected_status in (("/v1/models", 401), ("/gazeserve.js", 200), (create_session_with_key(server), 200)):
        response = server.http.get(path, headers={"origin": ALLOWED_ORIGIN})
        assert response.status_code == expected_status
        assert response.headers["access-control-allow-origin"] == ALLOWED_ORIGIN
        assert "Retry-After" in response.headers["access-control-expose-headers"]


def test_same_origin_is_allowed_behind_tls_proxy(server, tmp_path, portrait_jpeg):
    session = create_session_with_key(server)
    public_origin = "https://gaze.example.org"
    with NginxProxy(tmp_path, [server], tls=True) as proxy:
        ssl_context = ssl.create_default_context(cafile=proxy.certificate_path)
        with httpx.Client(base_url=proxy.url, verify=ssl_context, trust_env=False) as http:
            assert_success(http.patch(session, json={}, headers={"origin": proxy.url}))
            assert_success(http.patch(session, json={}, headers={"origin": public_origin, "host": "gaze.example.org"}))
            assert_problem(http.patch(session, json={}, headers={"origin": public_origin}), 403)
        url = f"{proxy.url.replace('https', 'wss')}/v1/stream?session_id={get_session_id(session)}"
        with connect(url, ssl=ssl_context, origin=proxy.url, proxy=None) as stream:
            assert send_stream_frame(stream, portrait_jpeg)["status"] == "ok"
    forwarded_headers = {"origin": public_origin, "x-forwarded-host": "gaze.example.org:443"}
    assert_success(server.http.patch(session, json={}, headers=forwarded_headers))


def test_wrong_keys_are_throttled_for_one_forwarded_client(server):
    def get_with_key(path, key, address="44.0.0.1"):
        return server.http.get(path, headers={"authorization": f"Bearer {key}", "x-forwarded-for": address})

    assert [get_with_key("/v1/models", index).status_code for index in range(12)] == [401] * 10 + [429] * 2
    response = get_with_key("/v1/models", API_KEY)
    assert "10 wrong API keys" in assert_problem(response, 429)
    assert response.headers["retry-after"] == "60"
    assert_success(get_with_key(create_session_with_key(server), "wrong"))
    assert_success(get_with_key("/v1/models", API_KEY, address="44.0.0.2"))
