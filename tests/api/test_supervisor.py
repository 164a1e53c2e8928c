"""Tests of startup failures and of multi-process serving."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest
from uvicorn.config import STARTUP_FAILURE

from api_calls import assert_success
from gazeserve.api.server.runner import WORKER_HEALTHCHECK_TIMEOUT_S
from processes import STARTUP_TIMEOUT_S, run_gazeserve, wait_until
from raw_http import open_tcp


@pytest.mark.parametrize("process_count", [1, 2])
def test_server_exits_after_failed_warm_up(launch, process_count):
    server = launch(device="cuda", processes=process_count, environment={"CUDA_VISIBLE_DEVICES": ""})
    assert server.process.wait(STARTUP_TIMEOUT_S) == STARTUP_FAILURE == 3
    assert "no usable GPU" in server.log


def test_supervisor_aggregates_metrics_replaces_hung_process_and_leaves_no_orphans(launch, portrait_jpeg):
    server = launch(processes=2).wait_until_ready()
    wait_until(lambda: server.get_metric("ready_processes") == 2)

    def post_on_new_connection(_):
        return assert_success(server.http.post("/v1/gaze", content=portrait_jpeg, headers={"connection": "close"}))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(post_on_new_connection, range(40)))
    assert server.get_metric("frames_total", status="ok") == 40

    def get_ready_pids():
        return [json.loads(line)["process"] for line in server.log.splitlines() if '"event": "ready"' in line]

    wait_until(lambda: len(list(server.directory.glob("tmp/*/heartbeat-*"))) == 2)
    psutil.Process(get_ready_pids()[0]).suspend()  # it is then killed with a health check pending
    wait_until(lambda: "process_replaced" in server.log, WORKER_HEALTHCHECK_TIMEOUT_S / 2)
    assert server.log.count("process_hung") == 1
    wait_until(lambda: len(get_ready_pids()) == 3, STARTUP_TIMEOUT_S)
    assert server.get_metric("ready_processes") == 2
    assert server.get_metric("frames_total") == 40

    server.kill()
    wait_until(lambda: server.log.count('"event": "stopped"') == 2)
    with pytest.raises(httpx.TransportError):
        server.http.get("/healthz")


def test_listeners_balance_connection_burst_and_exclude_second_server(launch, tmp_path):
    server = launch(processes=2).wait_until_ready()
    wait_until(lambda: server.get_metric("ready_processes") == 2)
    server_processes = [child for child in server.process.children() if child.net_connections()]

    def count_connections():
        return [len(process.net_connections()) for process in server_processes]

    server_processes[0].suspend()  # simulates a busy process
    with ExitStack() as stack:
        for _ in range(80):
            stack.enter_context(open_tcp(server))
        server_processes[0].resume()
        wait_until(lambda: sum(count_connections()) > 80)
        assert min(count_connections()) > 15
    second_server = run_gazeserve(tmp_path, "serve", "--port", str(server.port), "--processes", "2")
    assert second_server.returncode != 0
    assert "in use" in second_server.stderr
