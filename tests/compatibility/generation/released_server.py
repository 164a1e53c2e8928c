"""Runs the release's CLI, its server and Redis, and sends requests and frames to the server."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import httpx
import redis
from websockets.sync.client import connect

FRAME_INTERVAL_MS = 100
TIMEOUT_S = 600
MAX_TTL_S = 3650 * 86_400
SERVE_WITH_CLOCK_OFFSET = """
import os, time
real_time, offset_s = time.time, float(os.environ["CLOCK_OFFSET_S"])
time.time = lambda: real_time() + offset_s
from gazeserve.cli import main
main()
"""


def run_cli(*arguments):
    command = [sys.executable, "-m", "gazeserve", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_connected(probe):
    deadline_s = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline_s:
        with suppress(httpx.TransportError, redis.ConnectionError):
            if probe():
                return
        time.sleep(0.1)
    raise TimeoutError(f"The server was not ready within {TIMEOUT_S} s.")


@contextmanager
def run_process(command, **options):
    with subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def run_redis(directory):
    port = find_free_port()
    with run_process(["redis-server", "--bind", "127.0.0.1", "--port", port, "--dir", directory, "--save", ""]):
        url = f"redis://127.0.0.1:{port}/0"
        wait_until_connected(redis.from_url(url).ping)
        yield url


@contextmanager
def run_server(flags, start_time=None):
    """Yield a `ReleasedServer` whose wall clock starts at the ISO 8601 `start_time` (default: now)."""
    port = find_free_port()
    offset_s = datetime.fromisoformat(start_time).timestamp() - time.time() if start_time else 0
    command = [sys.executable, "-c", SERVE_WITH_CLOCK_OFFSET, "serve", "--port", port, "--processes", 1, *flags]
    with (
        run_process(command, env=os.environ | {"CLOCK_OFFSET_S": str(offset_s)}) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=TIMEOUT_S, trust_env=False) as http,
    ):
        wait_until_connected(lambda: http.get("/readyz").is_success)
        yield ReleasedServer(process, http)


class ReleasedServer:
    def __init__(self, process, http):
        self.process = process
        self.http = http

    def request(self, method, path, file=None, body=None):
        response = self.http.request(method, path, content=file and Path(file).read_bytes(), json=body)
        assert response.is_success, response.text
        return response.json()

    def create_session(self, **fields):
        return self.request("POST", "/v1/sessions", body={"ttl_s": MAX_TTL_S, **fields})["id"]

    def calibrate(self, session_id, frames):
        """Calibrate with distorted labels, so that a correction which is lost moves the gaze point measurably."""
        for frame in frames:
            if frame["use"] == "calibrate":
                query = f"x={0.25 + 0.7 * frame['x']:.3f}&y={0.02 + 0.7 * frame['y']:.3f}"
                self.request("POST", f"/v1/sessions/{session_id}/calibration/samples?{query}", frame["file"])
        return self.request("POST", f"/v1/sessions/{session_id}/calibration")

    def open_stream(self, session_id):
        return connect(f"ws://127.0.0.1:{self.http.base_url.port}/v1/stream?session_id={session_id}", proxy=None)


def stream_frames(stream, files, start_index=0):
    """Send each file as a frame, wait for its result, and return every message received."""
    messages = []
    for index, file in enumerate(files, start_index):
        stream.send(json.dumps({"type": "frame", "capture_ms": index * FRAME_INTERVAL_MS}))
        stream.send(Path(file).read_bytes() + b"%d" % index)  # identical bytes would be a frozen camera
        messages.append(json.loads(stream.recv(TIMEOUT_S)))
        while messages[-1]["type"] != "gaze":
            messages.append(json.loads(stream.recv(TIMEOUT_S)))
    return messages
