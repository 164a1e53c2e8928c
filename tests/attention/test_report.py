"""The attention report of a real server, on data that another replica wrote."""

import asyncio
import csv
import io
import secrets

import numpy as np
import pytest
from PIL import Image

from api_calls import assert_problem, assert_success
from attention_writer import LEFT_REGION, RIGHT_REGION, VisitSimulator
from gazeserve.client import Client
from gazeserve.sessions.backends.redis import RedisBackend
from gazeserve.sessions.backends.sqlite import SqliteBackend
from gazeserve.sessions.store import SessionStore
from gazeserve.visualization.screen_maps import MARGIN_PX
from images import SCREEN, encode_test_image


class InstallationHarness:
    """A new installation on `server`. Visits are written directly to the database that `open_backend` opens."""

    def __init__(self, server, open_backend):
        self.http = server.http
        self.url = server.url
        self.name = secrets.token_hex(4)
        self.path = f"/v1/installations/{self.name}"
        self._open_backend = open_backend
        self.put_regions(LEFT_REGION, RIGHT_REGION)

    def put_regions(self, *regions, screen=SCREEN):
        body = {"screen": screen, "regions": [region.model_dump() for region in regions]}
        assert_success(self.http.put(self.path, json=body))

    def record_visits(self, *visits):
        """Store the visits, each a tuple of arguments for `VisitSimulator.record_visit`."""

        async def write_visits():
            store = SessionStore(self._open_backend(), max_sessions=1, max_samples=1)
            simulator = VisitSimulator(store, await store.get_installation(self.name))
            for visit in visits:
                simulator.record_visit(*visit)
            await simulator.flush()
            await store.backend.close()

        asyncio.run(write_visits())

    def get_report(self, query="", **headers):
        """Request the report, sending `query` without percent-encoding."""
        return self.http.get(f"{self.path}/attention?{query}", headers=headers)

    def get_csv_rows(self, query=""):
        text = self.get_report(f"format=csv&{query}").content.decode("utf-8-sig")
        return list(csv.DictReader(io.StringIO(text, newline="")))

    def get_heatmap_pixels(self, query=""):
        """Return the screen area of the PNG report, in grayscale."""
        image = Image.open(io.BytesIO(self.get_report(query, accept="image/png").content)).convert("L")
        border_px = MARGIN_PX + 5
        return np.asarray(image)[border_px:-border_px, border_px:-border_px]


@pytest.fixture
def installation(server):
    return InstallationHarness(server, lambda: SqliteBackend(server.directory / "state", timeout_s=30))


@pytest.fixture
def redis_installation(server_on_redis, redis):
    return InstallationHarness(server_on_redis, lambda: RedisBackend(redis.url, timeout_s=30))


@pytest.mark.parametrize("fixture_name", ["installation", "redis_installation"], ids=["sqlite", "redis"])
def test_report_sums_every_metric(request, fixture_name):
    installation = request.getfixturevalue(fixture_name)
    installation.record_visits(
        ("2026-03-01T10:00Z", LEFT_REGION, 1000, 200), ("2026-06-01T10:00Z", LEFT_REGION, 3000, 600)
    )
    report = assert_success(installation.get_report("from=&to="))
    expected_fields = {
        "from": "2026-03-01T10:00:00+00:00",
        "camera_ms": 10_000,
        "visitors": 2,
        "visitor_ms": 4300,
        "unread_ms": 200,
        "off_screen_ms": 100,
        "periods": [],
    }
    assert report.items() >= expected_fields.items()
    columns = ("name", "visitors", "dwells", "dwell_ms", "mean_first_look_ms")
    region_rows = [[region[column] for column in columns] for region in report["regions"]]
    assert region_rows == [["left", 2, 4, 4000, 400], ["right", 0, 0, 0, None]]
    assert report["heat_ms"][16][8] == np.sum(report["heat_ms"]) == 4000


def test_report_days_start_at_local_midnight_with_half_hour_offset(installation):
    day_times = ("01T23:59", "02T00:00", "02T23:59", "03T00:01")
    installation.record_visits(*[(f"2026-03-{day_time}+05:30",) for day_time in day_times])
    for query in (
        "from=2026-03-02&to=2026-03-02&tz=Asia/Kolkata",
        "from=2026-03-02&to=2026-03-02&tz=+05:30",
        "from=2026-03-02T00:00+05:30&to=2026-03-02",
    ):
        report = assert_success(installation.get_report(query))
        assert report["visitors"] == 2
        assert np.sum(report["heat_ms"]) == 2000
        assert report["to"] == "2026-03-03T00:00:00+05:30"
    rows = installation.get_csv_rows("to=2026-03-04&tz=Asia/Kolkata&by=day")
    assert [row["visitors"] for row in rows if row["scope"] == "screen"] == ["1", "2", "1", "0"]


def test_report_has_two_periods_for_repeated_daylight_saving_hour(installation):
    installation.record_visits(
        ("2026-10-25T02:30+02:00",), ("2026-10-25T02:30+01:00", RIGHT_REGION), ("2026-10-25T02:50+01:00", RIGHT_REGION)
    )
    with Client(installation.url) as client:
        periods = client.attention(installation.name, "2026-10-25", "2026-10-25", tz="Europe/Paris", by="hour").periods
    assert len(periods) == 25
    nonempty_periods = [
        (str(period.from_.timetz()), [region.visitors for region in period.regions])
        for period in periods
        if period.visitors
    ]
    assert nonempty_periods == [("02:00:00+02:00", [1, 0]), ("02:00:00+01:00", [0, 2])]


def test_report_keeps_totals_through_edits_and_lists_removed_regions(installation):
    def get_region_rows(query=""):
        regions = assert_success(installation.get_report(query))["regions"]
        return [(region["name"], region["width"], region["current"], region["dwell_ms"]) for region in regions]

    installation.record_visits(("2026-03-01T10:00Z", LEFT_REGION), ("2026-03-01T10:00Z", RIGHT_REGION))
    resized_region = LEFT_REGION.model_copy(update={"width": 0.25})
    installation.put_regions(resized_region, RIGHT_REGION.model_copy(update={"name": "renamed"}))
    assert get_region_rows() == [("left", 0.25, True, 1000), ("renamed", 0.5, True, 1000)]
    edited_region = LEFT_REGION.model_copy(update={"id": LEFT_REGION.stable_id, "name": "both", "width": 0.1})
    installation.put_regions(edited_region, LEFT_REGION)
    installation.record_visits(("2026-03-02T10:00Z", edited_region, 2000))
    assert get_region_rows() == [("both", 0.1, True, 3000), ("left", 0.5, True, 0), ("right", 0.5, False, 1000)]
    assert len(get_region_rows("from=2026-03-02")) == 2


def test_report_weeks_start_on_monday(installation):
    installation.record_visits(("2026-03-01T23:50+01:00",), ("2026-03-02T00:10+01:00",), ("2026-03-08T12:00+01:00",))
    periods = assert_success(installation.get_report("to=2026-03-10&tz=Europe/Paris&by=week"))["periods"]
    rows = [(period["to"][:10], period["visitors"]) for period in periods]
    assert rows == [("2026-03-02", 1), ("2026-03-09", 2), ("2026-03-11", 0)]


def test_csv_report_escapes_region_names(installation):
    expected_cell_by_name = {"=1+1": "'=1+1", "@A1": "'@A1", "a;-2": "a;'-2", "1-2": "'1-2", "007": "'007", "'x": "''x"}
    expected_cell_by_name |= {name: name for name in ('a,"b"\nc', "Entrée 展示", "1889 Irises")}
    installation.put_regions(*(LEFT_REGION.model_copy(update={"name": name}) for name in expected_cell_by_name))
    assert [row["name"] for row in installation.get_csv_rows()] == ["", *expected_cell_by_name.values()]
    assert installation.get_report("format=csv").content.startswith(b"\xef\xbb\xbffrom,")


def test_png_report_draws_heatmap_and_regions(installation):
    installation.record_visits(("2026-03-01T10:00Z", RIGHT_REGION))
    labeled_pixels = installation.get_heatmap_pixels()
    installation.put_regions()
    unlabeled_pixels = installation.get_heatmap_pixels()
    darkest_position = np.unravel_index(unlabeled_pixels.argmin(), unlabeled_pixels.shape)
    assert darkest_position / np.array(unlabeled_pixels.shape) == pytest.approx((0.5, 0.75), abs=0.04)
    assert labeled_pixels[:15, :60].min() < 128 < unlabeled_pixels[:15, :60].min()


def record_playlist_visits(installation):
    """Store looks at the left of slide `dark` and at the right of slide `light`, in closed buckets and the open one."""
    slides = [{"id": "dark", "name": "Night"}, {"id": "light", "name": "Day"}]
    assert_success(installation.http.put(installation.path, json={"slides": slides, "regions": []}))
    dark_region = LEFT_REGION.model_copy(update={"slide": "dark"})
    light_region = RIGHT_REGION.model_copy(update={"slide": "light"})
    for timestamp in ("2026-03-01T10:00Z", "2026-03-01T11:00Z", "2026-03-02T10:00Z", "2026-03-03T10:00Z"):
        installation.record_visits((timestamp, dark_region, 1000), (timestamp, light_region, 10))


@pytest.mark.parametrize("fixture_name", ["installation", "redis_installation"], ids=["sqlite", "redis"])
def test_report_has_heatmap_and_name_of_each_slide_even_after_removal(request, fixture_name):
    installation = request.getfixturevalue(fixture_name)
    record_playlist_visits(installation)
    assert_success(installation.http.put(installation.path, json={"slides": [{"id": "light", "name": "Noon"}]}))
    for query, visit_count in (("from=2026-03-01", 4), ("from=2026-03-01T10:30Z&to=2026-03-02", 2)):
        report = assert_success(installation.get_report(query))
        assert [(slide["name"], slide["current"]) for slide in report["slides"]] == [("Noon", True), ("Night", False)]
        heatmaps_ms = report["slide_heat_ms"]
        assert heatmaps_ms["dark"][16][8] == np.sum(heatmaps_ms["dark"]) == 1000 * visit_count
        assert heatmaps_ms["light"][16][24] == np.sum(heatmaps_ms["light"]) == 10 * visit_count


def test_png_report_draws_slide_heatmap_over_its_artwork(installation):
    record_playlist_visits(installation)
    artwork = encode_test_image(np.full((300, 530, 3), 200, np.uint8))
    assert_success(installation.http.put(f"{installation.path}/slides/light/image", content=artwork))
    pixels = installation.get_heatmap_pixels("slide=light")
    assert np.median(pixels) == 200
    assert pixels.min(axis=0).argmin() / pixels.shape[1] == pytest.approx(0.75, abs=0.04)
    assert np.median(installation.get_heatmap_pixels()) == 255  # no single artwork holds for a playlist's sum
    assert "'dark', 'light'" in assert_problem(installation.get_report("format=png&slide=other"), 422)


@pytest.mark.parametrize(
    "names",
    [("展示", "絵画"), ("αβ", "δε"), ("한글", "그림"), ("कल", "मन")],
    ids=["han", "greek", "hangul", "devanagari"],
)
def test_png_report_draws_distinct_glyphs_for_names_in_any_script(installation, names):
    images = []
    for name in names:
        installation.put_regions(LEFT_REGION.model_copy(update={"name": name}))
        images.append(installation.get_heatmap_pixels())
    assert not np.array_equal(*images)


@pytest.mark.parametrize(
    ("width_mm", "height_mm"), [pytest.param(30, 50_000, id="tall"), pytest.param(50_000, 30, id="wide")]
)
def test_png_report_handles_extreme_aspect_ratio(installation, width_mm, height_mm):
    installation.record_visits(("2026-03-01T10:00Z", RIGHT_REGION))
    installation.put_regions(LEFT_REGION, screen={"width_mm": width_mm, "height_mm": height_mm})
    assert installation.get_report("format=png").content.startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("query", "accept", "expected_media_type"),
    [
        pytest.param("", "text/html,image/apng,*/*;q=0.8", "application/json", id="browser_default"),
        pytest.param("", "application/json;q=0.5, text/csv", "text/csv", id="quality_values"),
        pytest.param("format=json", "image/png", "application/json", id="query_overrides_header"),
    ],
)
def test_report_negotiates_media_type(installation, query, accept, expected_media_type):
    assert installation.get_report(query, accept=accept).headers["content-type"].startswith(expected_media_type)


@pytest.mark.parametrize(
    ("query", "expected_detail"),
    [
        pytest.param("from=2026-03-05&to=2026-03-01", "later than", id="reversed_range"),
        pytest.param("from=01/02/2026", "YYYY-MM-DD", id="ambiguous_date"),
        pytest.param("from=1900&by=hour", "shorter range", id="too_many_rows"),
    ],
)
def test_report_rejects_invalid_query(installation, query, expected_detail):
    assert expected_detail in assert_problem(installation.get_report(query), 422)


@pytest.mark.parametrize("query", ["from=0001-01-01&to=9999-12-31", "from=2999"], ids=["all_time", "future"])
def test_report_accepts_extreme_range(installation, query):
    assert assert_success(installation.get_report(query))["visitors"] == 0


def test_report_of_deleted_installation_is_not_found(installation):
    assert_success(installation.http.delete(installation.path))
    assert "no installation" in assert_problem(installation.get_report(), 404)
