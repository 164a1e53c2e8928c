"""Tests of what the server sends over the network, writes to disk and retains."""

import re
from pathlib import Path

import psutil
import pytest
from redis import Redis

from api_calls import assert_problem, assert_success, calibrate_session, create_session, post_gaze
from gazeserve.files import get_default_cache_dir
from gazeserve.sessions.session_keys import compute_session_key
from images import SCREEN, encode_test_image, load_portrait, render_gaze_jpeg
from processes import GAZESERVE_COMMAND, wait_until
from raw_http import get_session_id
from stream_client import open_stream_client
from videos import render_visit_mp4

INSTALLATION_NAME = "east-wing-lobby"
INSTALLATION_PATH = f"/v1/installations/{INSTALLATION_NAME}"
REGION_NAME = "the-blue-vase"
LARGE_UPLOAD_BYTES = 3 << 20  # common form parsers spool to disk above 1 MiB
NETWORK_SYSCALLS = ("connect", "sendto", "sendmsg", "sendmmsg")
FILE_SYSCALLS = ("open", "openat", "openat2", "creat", "mknodat", "memfd_create")
# The "?" makes strace ignore a syscall that the architecture lacks.
TRACE_EXPRESSION = "trace=" + ",".join(f"?{syscall}" for syscall in NETWORK_SYSCALLS + FILE_SYSCALLS)
PEER_PATTERN = r"sa_family=AF_INET6?, sin6?_port=htons\((\d+)\).*?\"([^\"]+)\""
WRITTEN_PATH_PATTERN = r"open\w*\([^\"]*\"([^\"]+)\", [^)\n]*O_(?:WRONLY|RDWR|CREAT|TMPFILE)"
MEDIA_SIGNATURE_PATTERN = rb"JFIF|IHDR|ftyp|/9j/4A|iVBORw0"  # JPEG, PNG, MP4, and JPEG and PNG as base64


@pytest.fixture(params=["sqlite", "redis"])
def optional_redis(request):
    """Return a dedicated Redis server, or None for the SQLite case."""
    return request.getfixturevalue("own_redis") if request.param == "redis" else None


def simulate_visit(server):
    """Create an installation with a profile and attention data, and return its calibrated session."""
    region = {"name": REGION_NAME, "x": 0, "y": 0, "width": 1, "height": 1}
    assert_success(server.http.put(INSTALLATION_PATH, json={"screen": SCREEN, "regions": [region]}))
    session = create_session(server.http, installation=INSTALLATION_NAME)
    calibrate_session(server.http, session)
    assert_success(server.http.post(f"{INSTALLATION_PATH}/profile"))
    with open_stream_client(server, session) as client:
        client.send_frames(render_gaze_jpeg(0.5, 0.5), 1000)
        client.send_frames(render_gaze_jpeg(0.1, 0.1), 1000)  # a gaze shift shows liveness
    wait_until(lambda: assert_success(server.http.get(f"{INSTALLATION_PATH}/attention"))["visitors"])
    return session


def exercise_media_routes(server):
    http = server.http
    session = simulate_visit(server)
    large_png = encode_test_image(load_portrait(), "PNG").ljust(LARGE_UPLOAD_BYTES, b"\0")
    post_gaze(http, session, encode_test_image(load_portrait() // 8), enhance="on")
    assert_success(http.post("/v1/gaze", files={"file": large_png}))
    assert_success(http.post("/v1/gaze/clip", files={"file": render_visit_mp4().ljust(LARGE_UPLOAD_BYTES, b"\0")}))
    assert http.post("/v1/enhance", content=large_png).is_success
    assert http.get(f"{INSTALLATION_PATH}/attention?format=png").is_success
    assert_problem(http.post("/v1/gaze", json={"image": f"{server.url}/face.jpg"}), 422)
    assert_problem(http.post("/v1/gaze", content=large_png[:5000]), 422)


@pytest.mark.usefixtures("engine")  # populates the cache, as a first start does
def test_server_connects_only_to_redis_and_writes_only_its_store(launch, optional_redis, tmp_path):
    """strace also covers native libraries and the decoder process. With -D, the server remains our direct child."""
    trace_path = tmp_path / "trace"
    strace_command = ("strace", "-D", "-f", "-qq", "--seccomp-bpf", "-s0", "-e", TRACE_EXPRESSION, "-o", trace_path)
    server = launch(
        command=(*strace_command, *GAZESERVE_COMMAND),
        redis_url=optional_redis and optional_redis.url,
        environment={"PYTHONDONTWRITEBYTECODE": "1"},
    ).wait_until_ready()
    exercise_media_routes(server)
    assert server.process.rlimit(psutil.RLIMIT_CORE) == (0, 0)
    server.stop()

    trace = trace_path.read_text()
    assert "video_decoder" in trace
    expected_peers = {(str(optional_redis.port), "127.0.0.1")} if optional_redis else set()
    assert set(re.findall(PEER_PATTERN, trace)) == expected_peers
    written_paths = set(re.findall(WRITTEN_PATH_PATTERN, trace))
    store_pattern = rf"{server.directory}/state(/sessions\.[\w-]+)?"
    store_paths = {path for path in written_paths if re.fullmatch(store_pattern, path)}
    # At startup, numba creates a temporary file to test whether its cache is writable.
    numba_paths = {path for path in written_paths if Path(path).parent == get_default_cache_dir() / "kernels"}
    assert written_paths - store_paths - numba_paths <= {"/dev/null"}
    assert bool(store_paths) != bool(optional_redis)
    assert not re.search(r"\b(creat|mknodat|memfd_create)\(", trace)

    data_files = (
        optional_redis.directory.glob("appendonlydir/*") if optional_redis else server.directory.glob("state/*")
    )
    retained_paths = [*data_files, server.log_path]
    assert len(retained_paths) > 1
    for path in retained_paths:
        assert not re.search(MEDIA_SIGNATURE_PATTERN, path.read_bytes()), path


def test_delete_removes_all_stored_data_of_session_and_installation(launch, optional_redis):
    server = launch(redis_url=optional_redis and optional_redis.url).wait_until_ready()

    def is_stored(text):
        if not optional_redis:
            return any(text.encode() in path.read_bytes() for path in server.directory.glob("state/*"))
        with Redis.from_url(optional_redis.url) as redis:
            redis.config_set("rdbcompression", "no")
            return any(text.encode() in key + redis.dump(key) for key in redis.scan_iter())

    installation_session = simulate_visit(server)
    standalone_session = create_session(server.http)
    calibration_offset = repr(calibrate_session(server.http, standalone_session, seed=2)["affine"][0][2])
    session_ids = [get_session_id(standalone_session), get_session_id(installation_session)]
    assert not any(map(is_stored, session_ids))
    standalone_key, installation_key = map(compute_session_key, session_ids)
    markers_by_resource = {
        standalone_session: [standalone_key, calibration_offset],
        INSTALLATION_PATH: [installation_key, INSTALLATION_NAME, REGION_NAME],
    }
    for path, markers in markers_by_resource.items():
        assert all(map(is_stored, markers))
        assert_success(server.http.delete(path))
        assert not [marker for marker in markers if is_stored(marker)]
    assert not is_stored('"sample"')
    if optional_redis:
        with Redis.from_url(optional_redis.url) as redis:
            assert not redis.keys()
