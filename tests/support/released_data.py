"""Replays the requests that release a39dd6d answered on tests/compatibility/fixtures, and compares the responses."""

import json
from pathlib import Path

import pytest

from api_calls import assert_success

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "compatibility" / "fixtures"
# In normalized screen coordinates. Losing a fixture's calibration or profile moves a point by more than 0.2.
# The release's networks ran in float32, and fixed point moves a point by about 0.01.
POINT_TOLERANCE = 0.015
GAZE_FIELDS = ("status", "model", "calibrated", "profiled", "screen_assumed")


def load_exchanges(name):
    """Return the recorded `{exchange_name: {"request", "response"}}` of "sqlite", "redis" or "cli"."""
    exchanges = json.loads((FIXTURE_DIRECTORY / "responses" / f"{name}.json").read_text())
    for exchange_name, exchange in exchanges.items():
        # The release reported an assumed screen even after restoring a calibration with millimeters.
        if exchange_name.startswith(("restored.", "predict")) and "screen_assumed" in exchange["response"]:
            exchange["response"]["screen_assumed"] = False
    return exchanges


def drop_new_fields(actual, expected):
    """Return `actual` without the keys that `expected` lacks, recursively, since responses may gain fields."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: drop_new_fields(value, expected[key]) for key, value in actual.items() if key in expected}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(drop_new_fields, actual, expected))
    return actual


def select_fields(mapping, *names):
    """Return the entries of `mapping` with these keys."""
    return {name: mapping[name] for name in names}


def assert_same_point(actual, expected, tolerance=POINT_TOLERANCE):
    """Assert that two points agree within `tolerance` on each axis."""
    assert select_fields(actual, "x", "y") == pytest.approx(select_fields(expected, "x", "y"), abs=tolerance)


def assert_same_gaze(actual, expected, tolerance=POINT_TOLERANCE):
    """Assert that two gaze responses have the same model, corrections and point."""
    assert select_fields(actual, *GAZE_FIELDS) == select_fields(expected, *GAZE_FIELDS)
    assert_same_point(actual["point"], expected["point"], tolerance)


class ExchangeReplayer:
    """Sends recorded requests to `server`, which runs on a copy of the released store `store_name`."""

    def __init__(self, server, store_name):
        self.server = server
        self.exchanges = load_exchanges(store_name)

    def replay(self, name):
        """Send the request of exchange `name`. Return today's response and the released one."""
        request = self.exchanges[name]["request"]
        content = (FIXTURE_DIRECTORY / request["file"]).read_bytes() if "file" in request else None
        response = self.server.http.request(
            request["method"], request["path"], content=content, json=request.get("body")
        )
        return assert_success(response), self.exchanges[name]["response"]

    def assert_unchanged(self, name):
        """Assert that every field of the released response has exactly the same value today."""
        actual, expected = self.replay(name)
        assert drop_new_fields(actual, expected) == expected
