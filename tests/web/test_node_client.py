"""The exports and the `Service` of gazeserve.js in Node.js."""

import json
import re

import pytest

from browsers import API_KEY
from images import render_gaze_jpeg
from node_scripts import run_node_module
from processes import find_free_port

PRELUDE = """
import { readFile } from "node:fs/promises";
import { Service } from "./gazeserve.js";
const { SERVER_URL: url, API_KEY: key } = process.env;
const service = new Service({ url, key });
"""


@pytest.fixture
def evaluate_in_node(secured_server, tmp_path):
    """Return a function that runs the body of an async function, and returns its result or its error's fields."""
    (tmp_path / "face.jpg").write_bytes(render_gaze_jpeg(0.5, 0.5))

    def evaluate_in_node(body):
        source = f"""{PRELUDE}
        async function main() {{ {body} }}
        const result = await main().catch((error) => ({{ ...error, name: error.name, message: error.message }}));
        console.log(JSON.stringify(result));
        """
        stdout = run_node_module(source, tmp_path, secured_server, SERVER_URL=secured_server.url, API_KEY=API_KEY)
        return json.loads(stdout)

    return evaluate_in_node


def test_joined_module_has_exactly_the_declared_exports(evaluate_in_node, secured_server):
    declarations = secured_server.http.get("/gazeserve.d.ts").text
    declared_names = re.findall(r"export (?:class|function) (\w+)", declarations)
    assert evaluate_in_node('return Object.keys(await import("./gazeserve.js"));') == sorted(declared_names)


def test_service_creates_and_deletes_a_session(evaluate_in_node, secured_server):
    session = evaluate_in_node('return service.call("POST", "/v1/sessions", { ttl_s: 3600 });')
    session_path = f"/v1/sessions/{session['id']}"
    assert session["expires_in_s"] == 3600
    assert secured_server.http.get(session_path).json() == session
    assert evaluate_in_node(f'return service.call("DELETE", "{session_path}");') is None
    assert secured_server.http.get(session_path).status_code == 404


@pytest.mark.parametrize(
    "body",
    [
        pytest.param("jpeg", id="buffer"),
        pytest.param("new Uint8Array(jpeg).buffer", id="array_buffer"),
        pytest.param("new Blob([jpeg])", id="blob"),
    ],
)
def test_service_sends_a_binary_body_as_bytes(evaluate_in_node, secured_server, body):
    gaze = evaluate_in_node(
        f'const jpeg = await readFile("face.jpg"); return service.call("POST", "/v1/gaze", {body});'
    )
    assert gaze["status"] == "ok"
    assert gaze == secured_server.http.post("/v1/gaze", content=render_gaze_jpeg(0.5, 0.5)).json()


def test_service_rejects_with_401_without_the_api_key(evaluate_in_node):
    error = evaluate_in_node('return new Service({ url }).call("GET", "/v1/models");')
    assert (error["name"], error["code"], error["status"]) == ("GazeError", "refused", 401)


def test_service_reports_an_unreachable_url(evaluate_in_node):
    url = f"http://127.0.0.1:{find_free_port()}/"
    error = evaluate_in_node(f'return new Service({{ url: "{url}", patienceMs: 0 }}).call("GET", "/v1/features");')
    assert error["code"] == "unreachable"
    assert error["message"] == f"{url} does not respond."


@pytest.mark.parametrize(
    "call",
    [
        pytest.param('new Service({ url, key: "“key”" }).call("GET", "/v1/models")', id="key_with_curly_quotes"),
        pytest.param('service.call("GET", "/v1/models", {})', id="get_with_body"),
    ],
)
def test_service_does_not_retry_an_invalid_request(evaluate_in_node, call):
    assert evaluate_in_node(f"return {call};")["name"] == "TypeError"


@pytest.mark.parametrize(
    "options",
    [
        pytest.param("", id="missing"),
        pytest.param('{ url: "/gaze" }', id="relative"),
        pytest.param('{ url: "localhost:8000" }', id="no_scheme"),
    ],
)
def test_service_requires_an_absolute_http_url(evaluate_in_node, options):
    error = evaluate_in_node(f"return new Service({options});")
    assert error["name"] == "TypeError"
    assert error["message"].startswith("url must be the service's HTTP or HTTPS URL")
