"""Watch time and dwell intervals, from frames with a known error to a report's metrics."""

from types import SimpleNamespace

import pytest

from gazeserve.attention import series
from gazeserve.attention.counters import AttentionCounters
from gazeserve.attention.visit_metrics import VisitMetrics, is_gaze_unreliable
from gazeserve.schemas.face import Gaze, HeadPose
from gazeserve.schemas.records import Installation, ScreenRegion, Session, Slide
from gazeserve.schemas.screen import Screen
from gazeserve.sessions.context import SessionContext

LEFT_REGION = ScreenRegion(id="left", name="left", x=0, y=0, width=0.5, height=1, slide="first")
BESIDE_REGION = ScreenRegion(id="beside", name="beside", x=1.5, y=0, width=0.5, height=1)
INSTALLATION = Installation(
    name="hall",
    screen=Screen(width_mm=1000, height_mm=1000),
    regions=[LEFT_REGION, BESIDE_REGION],
    slides=[Slide(id="first", name="First"), Slide(id="second", name="Second")],
)
CORRECTION = SimpleNamespace(error_mm=100)
STEP_MS = 500


def count_visits(*visits, slide=None):
    """Return the series sums of visits, each a list of `(x, dwell_regions)` with one entry per `STEP_MS`."""
    context = SessionContext(Session(model="any@1", slide=slide), INSTALLATION)
    counters = AttentionCounters(visitor_count=len(visits))
    for frames in visits:
        metrics = VisitMetrics()
        for x, dwell_regions in frames:
            metrics.add_frame(STEP_MS, (x, 0.5), None, context, CORRECTION, dwell_regions, counters)
            for region in dwell_regions:
                counters.regions[region].dwell_ms += STEP_MS
    return {series.get_series_key(entry): values for entry, values in series.iter_series_rows(counters)}


@pytest.mark.parametrize(
    ("x", "frame_count", "expected_watchers"),
    [
        pytest.param(0.7, 1, 0, id="glance"),
        pytest.param(0.7, 2, 1, id="one_second"),
        pytest.param(1.05, 2, 1, id="within_error_of_screen"),
        pytest.param(1.25, 20, 0, id="between_screen_and_region"),
        pytest.param(1.7, 2, 1, id="region_beside_screen"),
    ],
)
def test_visitor_is_watcher_after_one_second_on_exhibit(x, frame_count, expected_watchers):
    metrics = series.compute_screen_metrics(count_visits([(x, [])] * frame_count, []))
    assert (metrics["watchers"], metrics["passers_by"]) == (expected_watchers, 2 - expected_watchers)
    assert metrics["watcher_ratio"] == expected_watchers / 2


@pytest.mark.parametrize(
    ("head_yaw_deg", "gaze_yaw_deg", "uncertainty_deg", "expected_unreliable"),
    [
        pytest.param(-49, -28, 14, True, id="passer_by"),
        pytest.param(-49, -28, 7, False, id="clear_sideways_look"),
        pytest.param(40, 50, 14, False, id="painting_beside_screen"),
        pytest.param(15, 5, 14, False, id="watcher_in_dim_light"),
    ],
)
def test_is_gaze_unreliable_needs_turned_head_and_uncertainty(
    head_yaw_deg, gaze_yaw_deg, uncertainty_deg, expected_unreliable
):
    gaze = Gaze((0, 0, 800), gaze_yaw_deg, 0, uncertainty_deg, 54)
    assert is_gaze_unreliable(SimpleNamespace(gaze=gaze, head=HeadPose(head_yaw_deg, 0, 0, 800))) == expected_unreliable


def test_dwell_distribution_counts_each_watcher_once():
    sums = count_visits(*([(0.7, [])] * frame_count for frame_count in (1, 3, 12, 13, 700)))
    bins = {
        entry["from_ms"]: entry["watchers"] for entry in series.compute_dwell_distribution(sums) if entry["watchers"]
    }
    assert bins == {1000: 1, 5000: 2, 300_000: 1}


def test_dwell_interval_spans_time_within_error_of_edge():
    sums = count_visits([(0.25, [LEFT_REGION])] * 4 + [(0.45, [LEFT_REGION])] * 2 + [(0.55, []), (0.8, [])])
    metrics = series.compute_region_metrics(sums, "left")
    assert (metrics["dwell_low_ms"], metrics["dwell_ms"], metrics["dwell_high_ms"]) == (2000, 3000, 3500)


def test_data_without_new_series_has_no_interval_and_no_passers_by():
    sums = {"screen": (9000, 3, 5000, 0, 0), "region:left": (1, 1, 3000, 0, 0)}
    assert series.compute_region_metrics(sums, "left")["dwell_high_ms"] is None
    assert series.compute_screen_metrics(sums).items() >= {"passers_by": 0, "watcher_ratio": None}.items()


def test_region_of_another_slide_is_not_counted():
    sums = count_visits([(0.25, [])] * 4, slide="second")
    assert series.compute_region_metrics(sums, "left")["dwell_high_ms"] == 0
    assert [series.compute_slide_metrics(sums, slide_id)["watched_ms"] for slide_id in ("first", "second")] == [0, 2000]
