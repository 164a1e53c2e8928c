"""Renders an `AttentionAggregate` as a report: JSON, CSV or a PNG heat map."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from gazeserve.attention import series
from gazeserve.attention.counters import HEATMAP_COLUMNS, HEATMAP_ROWS
from gazeserve.attention.dates import bucket_to_datetime
from gazeserve.attention.query import AttentionAggregate
from gazeserve.attention.table_codec import sum_rows_by_key
from gazeserve.errors import InvalidInput
from gazeserve.media.images import decode_image
from gazeserve.schemas.records import ScreenRegion, Slide
from gazeserve.spreadsheets import escape_spreadsheet_text
from gazeserve.visualization.screen_maps import draw_attention_map

MAX_ROWS = 250_000
MS_PER_MINUTE = 60_000
MS_PER_HOUR = 3_600_000
CSV_COLUMNS = (
    *("from", "to", "scope", "name", "visitors", "dwells", "dwell_ms", "mean_first_look_ms"),
    *("camera_ms", "visitor_ms", "unread_ms", "off_screen_ms", "current", "x", "y", "width", "height"),
    *("id", "slide", "watchers", "passers_by", "watcher_ratio", "dwell_low_ms", "dwell_high_ms"),
    *("calibrated_dwell_ms", "exposure_ms", "watched_ms"),
)


def check_row_limit(period_count: int, item_count: int) -> None:
    """Raise `InvalidInput` if a breakdown with a row for the screen and each region or slide exceeds `MAX_ROWS`."""
    rows_per_period = item_count + 1
    if period_count * rows_per_period > MAX_ROWS:
        raise InvalidInput(
            f"The breakdown would exceed the limit of {MAX_ROWS:,} rows, at {rows_per_period} rows per period."
            " Request a shorter range with `from` and `to`, or longer periods with `by`."
        )


@dataclass
class AttentionReport:
    """A report on the periods between `period_edges` (bucket indices), with times in `zone`.

    It is serialized one period at a time from plain values: one long C call would hold the GIL and delay frames.
    """

    aggregate: AttentionAggregate
    period_edges: Sequence[int]
    zone: tzinfo
    include_periods: bool

    def to_json(self) -> bytes:
        """Return the report in the format of `AttentionReply`."""
        summary = {
            "format": 1,
            "installation": self.aggregate.installation.name,
            "tz": str(self.zone),
            **self._serialize_full_range(),
            "dwell_distribution": series.compute_dwell_distribution(self._full_range_sums),
            "heat_ms": self._heatmap_ms.tolist(),
            "slide_heat_ms": {slide_id: grid.tolist() for slide_id, grid in self._slide_heatmaps_ms.items()},
        }
        periods = self._iter_periods() if self.include_periods else ()
        encoded_periods = b",".join(map(_encode_json, periods))
        return b'%s,"periods":[%s]}' % (_encode_json(summary).removesuffix(b"}"), encoded_periods)

    def to_csv(self) -> bytes:
        """Return one row for the screen and one per region and slide, for each period or else for the full range."""
        buffer = io.StringIO()
        writer = csv.DictWriter(buffer, CSV_COLUMNS)
        writer.writeheader()
        escape_text = cache(escape_spreadsheet_text)
        periods = self._iter_periods() if self.include_periods else [self._serialize_full_range()]
        for period in periods:
            rows_by_scope = {"region": period.pop("regions"), "slide": period.pop("slides")}
            writer.writerow(period | {"scope": "screen"})
            for scope, rows in rows_by_scope.items():
                shared_cells = {"from": period["from"], "to": period["to"], "scope": scope}
                for row in rows:
                    text_cells = {
                        column: escape_text(row[column]) for column in ("name", "id", "slide") if row.get(column)
                    }
                    writer.writerow(shared_cells | row | text_cells | {"current": str(row["current"]).lower()})
        text = buffer.getvalue()
        return text.encode("ascii" if text.isascii() else "utf-8-sig")  # Excel reads UTF-8 only after a BOM

    def select_slide(self, slide_id: str | None) -> Slide | None:
        """Return the slide for `to_png`: that with `slide_id`, or by default the only one that the report lists."""
        slides = {slide.id: slide for slide in self.aggregate.installation.slides}
        if slide_id is None:
            return next(iter(slides.values()), None) if len(self._slide_descriptions) == 1 else None
        if slide_id not in slides:
            raise InvalidInput(f"slide: expected one of the installation's slide ids {list(slides)}, got {slide_id!r}")
        return slides[slide_id]

    def to_png(self, slide: Slide | None = None, artwork: bytes | None = None) -> bytes:
        """Return the full range's heat map over the encoded `artwork`, with the current regions and a caption.

        With `slide`, it has that slide's gaze and regions. Otherwise it has all gaze, and only the regions that
        are always present.
        """
        installation = self.aggregate.installation
        summary = self._serialize_full_range()
        title = installation.name
        heatmap_ms = self._heatmap_ms
        if slide and len(self._slide_descriptions) > 1:
            title = f"{installation.name}: {slide.name}"
            heatmap_ms = self._slide_heatmaps_ms[slide.id]
        start_time = bucket_to_datetime(self.period_edges[0], self.zone)
        end_time = bucket_to_datetime(self.period_edges[-1], self.zone)
        gaze_duration = _format_duration(heatmap_ms.sum())
        caption_lines = [
            f"{start_time:%Y-%m-%d %H:%M} to {end_time:%Y-%m-%d %H:%M} ({self.zone})",
            f"Visitors: {summary['visitors']:,}. Camera up for {_format_duration(summary['camera_ms'])}.",
            f"Gaze over {gaze_duration}; darker is longer. Unread: {_format_duration(summary['unread_ms'])}.",
        ]
        labeled_regions = [
            (region, f"{_format_duration(row['dwell_ms'])}, visitors: {row['visitors']:,}")
            for region, row in zip(installation.regions, summary["regions"], strict=False)
            if region.slide in (None, slide and slide.id)
        ]
        geometry = installation.screen.geometry
        aspect_ratio = geometry.width_mm / geometry.height_mm
        background = decode_image(artwork) if artwork else None
        return draw_attention_map(heatmap_ms, aspect_ratio, labeled_regions, title, caption_lines, background)

    @property
    def _heatmap_ms(self) -> np.ndarray:
        return self.aggregate.heatmap_ms.reshape(HEATMAP_ROWS, HEATMAP_COLUMNS)

    @cached_property
    def _slide_heatmaps_ms(self) -> dict[str, np.ndarray]:
        """The heat map of each slide in the report, by its id."""
        heatmaps_ms = {slide["id"]: np.zeros_like(self._heatmap_ms) for slide in self._slide_descriptions}
        for row in self.aggregate.slide_heatmap_table:
            slide_id = self._series_keys[row[0]].removeprefix(series.SLIDE_PREFIX)
            heatmaps_ms[slide_id] = row[1:].reshape(HEATMAP_ROWS, HEATMAP_COLUMNS)
        return heatmaps_ms

    @cached_property
    def _series_keys(self) -> list[str]:
        return [series.get_series_key(entry) for entry in (None, *self.aggregate.series)]

    @cached_property
    def _full_range_sums(self) -> series.SeriesSums:
        return self._index_by_series(sum_rows_by_key(self.aggregate.counter_table[:, 1:], key_column_count=1))

    @cached_property
    def _region_descriptions(self) -> list[dict[str, Any]]:
        """The current regions, followed by the former ones that have data in the range."""
        current_regions = {region.stable_id: region for region in self.aggregate.installation.regions}
        former_regions = [
            region
            for region in self.aggregate.series
            if isinstance(region, ScreenRegion)
            and region.stable_id not in current_regions
            and series.get_series_key(region) in self._full_range_sums
        ]
        return [
            dict(region) | {"current": region.stable_id in current_regions}
            for region in (*current_regions.values(), *former_regions)
        ]

    @cached_property
    def _slide_descriptions(self) -> list[dict[str, Any]]:
        """The current slides, followed by the former ones that have data in the range."""
        current_names = {slide.id: slide.name for slide in self.aggregate.installation.slides}
        names = self.aggregate.slide_names | current_names
        prefix = series.SLIDE_PREFIX
        counted_ids = [key.removeprefix(prefix) for key in self._full_range_sums if key.startswith(prefix)]
        return [
            {"id": slide_id, "name": names.get(slide_id, slide_id), "current": slide_id in current_names}
            for slide_id in dict.fromkeys([*current_names, *counted_ids])
        ]

    def _index_by_series(self, rows: np.ndarray) -> series.SeriesSums:
        """Convert rows of a series index and its counters, at most one per series."""
        return {self._series_keys[series_index]: counters for series_index, *counters in rows.tolist()}

    def _serialize_full_range(self) -> dict[str, Any]:
        return self._serialize_period(self.period_edges[0], self.period_edges[-1], self._full_range_sums)

    def _iter_periods(self) -> Iterator[dict[str, Any]]:
        check_row_limit(len(self.period_edges) - 1, len(self._region_descriptions) + len(self._slide_descriptions))
        counter_table = self.aggregate.counter_table
        row_offsets = np.searchsorted(counter_table[:, 0], range(len(self.period_edges))).tolist()
        for period_index, (start_bucket, end_bucket) in enumerate(pairwise(self.period_edges)):
            rows = counter_table[row_offsets[period_index] : row_offsets[period_index + 1], 1:]
            yield self._serialize_period(start_bucket, end_bucket, self._index_by_series(rows))

    def _serialize_period(self, start_bucket: int, end_bucket: int, sums: series.SeriesSums) -> dict[str, Any]:
        return {
            "from": bucket_to_datetime(start_bucket, self.zone).isoformat(),
            "to": bucket_to_datetime(end_bucket, self.zone).isoformat(),
            **series.compute_screen_metrics(sums),
            "regions": [row | series.compute_region_metrics(sums, row["id"]) for row in self._region_descriptions],
            "slides": [row | series.compute_slide_metrics(sums, row["id"]) for row in self._slide_descriptions],
        }


def _encode_json(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def _format_duration(duration_ms: float) -> str:
    if duration_ms >= MS_PER_HOUR:
        return f"{duration_ms / MS_PER_HOUR:,.1f} h"
    if duration_ms >= MS_PER_MINUTE:
        return f"{duration_ms / MS_PER_MINUTE:,.1f} min"
    return f"{duration_ms / 1000:,.1f} s"
