"""The load tests run and count correctly. Their timings are not asserted."""

import csv
import json
import subprocess
import sys

import pytest

from processes import STARTUP_TIMEOUT_S, build_clean_environment

API_KEY = "a-key-for-the-load-tests"


@pytest.fixture
def run_module(request):
    """Runs `python -m ARGUMENTS` in the checkout, and returns its stdout."""

    def run_python(*arguments):
        result = subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=request.config.rootpath,
            env=build_clean_environment(GAZESERVE_API_KEY=API_KEY),
            capture_output=True,
            text=True,
            timeout=STARTUP_TIMEOUT_S,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run_python


def test_loadtests_start_server_and_run_scenarios_on_both_stores(run_module):
    names = [
        "frames-calibrated",
        "frames-no-face",
        "paced-70%",
        "streams",
        "streams-cropped",
        "cameras-6",
        "calibration-fits",
    ]
    output = run_module("loadtests", "--json", "--seconds", "0.3", *names)
    rows = [json.loads(line) for line in output.splitlines()]
    assert [row["scenario"] for row in rows] == ["frames", *names, "frames-calibrated (redis)"]
    for row in rows:
        assert row["per_s"] > 0, row
        assert row["failed"] == 0, row
        assert row["memory_mb"] > 100, row
    assert rows[0]["stages_ms"].keys() >= {"decode", "detect", "landmarks", "gaze"}


def test_locustfile_runs_without_failures_and_reports_no_session_id(run_module, launch, tmp_path):
    server = launch(api_key=API_KEY).wait_until_ready()
    options = ["--headless", "--users", "1", "--run-time", "5s", "--csv", tmp_path / "run"]
    run_module("locust", "-f", "loadtests/locustfile.py", "--host", server.url, *options)
    stats_lines = (tmp_path / "run_stats.csv").read_text().splitlines()
    rows_by_name = {row["Name"]: row for row in csv.DictReader(stats_lines)}
    required_names = {"sample", "calibration", "/v1/gaze"}
    assert rows_by_name.keys() >= required_names
    assert rows_by_name.keys() <= required_names | {"/v1/sessions", "end of session", "Aggregated"}
    assert rows_by_name["Aggregated"]["Failure Count"] == "0"
