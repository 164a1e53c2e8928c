"""The routes that serve the built-in page, the browser client and the feature flags."""

import re

import httpx
import pytest


@pytest.fixture
def anonymous_http(secured_server):
    with httpx.Client(base_url=secured_server.url, trust_env=False) as http:
        yield http


def test_page_has_a_strict_content_security_policy(anonymous_http):
    policy = anonymous_http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "frame-ancestors 'none'" in policy
    assert not re.search(r"unsafe|\*|https?:", policy)


def test_page_resources_need_no_api_key(anonymous_http):
    paths = re.findall(r'(?:src|href)="([^"]+)"', anonymous_http.get("/").text)
    assert "static/main.js" in paths
    for path in paths:
        assert anonymous_http.get(path).status_code == 200, path


def test_features_report_the_api_key_and_recording(anonymous_http):
    assert anonymous_http.get("/v1/features").json() == {"key_required": True, "recording": True}


def test_features_are_disabled_by_default(server):
    assert server.http.get("/v1/features").json() == {"key_required": False, "recording": False}


def test_script_is_revalidated_by_etag(server):
    response = server.http.get("/gazeserve.js")
    assert response.headers["content-type"] == "text/javascript; charset=utf-8"
    assert response.headers["cache-control"] == "no-cache"
    headers = {"If-None-Match": response.headers["etag"]}
    assert server.http.get("/gazeserve.js", headers=headers).status_code == 304
    assert server.http.get("/static/main.js", headers=headers).status_code == 200


def test_script_head_response_has_the_headers_and_no_body(server):
    head_response = server.http.head("/gazeserve.js")
    get_response = server.http.get("/gazeserve.js")
    assert (head_response.status_code, head_response.content) == (200, b"")
    for name in ("content-length", "content-type", "etag"):
        assert head_response.headers[name] == get_response.headers[name]


@pytest.mark.parametrize(
    "path",
    [
        pytest.param("/static/missing.js", id="missing_file"),
        pytest.param("/static/%2e%2e", id="parent_directory"),
        pytest.param("/static/..%2fgazeserve.d.ts", id="file_in_parent_directory"),
    ],
)
def test_static_route_serves_only_files_in_its_directory(server, path):
    assert server.http.get(path).status_code == 404
