"""Writes a study's tidy CSV tables, one participant at a time."""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from gazeserve.spreadsheets import escape_spreadsheet_text
from gazeserve.studies.results import COORDINATE_DIGITS, DIGITS, ParticipantResult, Row
from gazeserve.studies.study_file import Stimulus

_EVENT_COLUMNS = ("participant", "stimulus", "start_ms", "end_ms", "duration_ms")
COLUMNS_BY_TABLE = {
    "frames": (
        *("participant", "stimulus", "frame", "time_ms", "status", "x", "y", "raw_x", "raw_y", "yaw_deg", "pitch_deg"),
        *("uncertainty_deg", "head_yaw_deg", "head_pitch_deg", "head_roll_deg", "head_distance_mm"),
    ),
    "samples": ("participant", "stimulus", "time_ms", "x", "y", "x_deg", "y_deg"),
    "fixations": (*_EVENT_COLUMNS, "x", "y"),
    "saccades": (*_EVENT_COLUMNS, "start_x", "start_y", "end_x", "end_y", "amplitude_deg"),
    "blinks": _EVENT_COLUMNS,
    "areas": (
        *("participant", "stimulus", "area", "coverage", "included"),
        *("looked", "dwell_ms", "fixation_count", "time_to_first_fixation_ms"),
    ),
    "area_summary": (
        *("stimulus", "area", "participants", "looked", "looked_fraction", "mean_dwell_ms", "mean_fixation_count"),
        *("mean_time_to_first_fixation_ms", "median_time_to_first_fixation_ms"),
    ),
    "quality": (
        *("participant", "status", "calibration", "calibration_error_mm", "frames", "duration_ms", "frames_per_s"),
        *("data_loss", "precision_rms_deg", "precision_sd_deg", "raw_precision_rms_deg", "people", "model", "notes"),
    ),
}

# pymovements reads a column that begins with empty cells as text.
_MISSING_POINT = {"x": math.nan, "y": math.nan}
PLAIN_INTEGER_PATTERN = re.compile(r"0|[1-9][0-9]{0,10}")  # A spreadsheet displays these unchanged.
MISSING_VALUE_NAMES = ("NA", "N/A", "n/a", "NULL", "null", "None", "NaN", "nan", "<NA>", "#N/A")  # as pandas reads them


class TableWriter(ExitStack):
    """A context manager that holds every table's file in `directory` open.

    A column whose `names_by_column` are all plain integers is not escaped, so that it joins with a user's own tables.
    """

    def __init__(self, directory: Path, names_by_column: Mapping[str, Iterable[str]]) -> None:
        super().__init__()
        self._integer_columns = {
            column for column, names in names_by_column.items() if all(map(PLAIN_INTEGER_PATTERN.fullmatch, names))
        }
        self._writers = {}
        for table, columns in COLUMNS_BY_TABLE.items():
            # The byte order mark makes Excel read UTF-8. pandas and Polars skip it.
            file = self.enter_context((directory / f"{table}.csv").open("w", encoding="utf-8-sig", newline=""))
            self._writers[table] = csv.writer(file)
            self._writers[table].writerow(columns)

    def write_rows(self, table: str, rows: Iterable[Row]) -> None:
        """Append `rows` to `table`. A missing or None value is an empty cell."""
        columns = [(column, column in self._integer_columns) for column in COLUMNS_BY_TABLE[table]]
        self._writers[table].writerows(
            [row.get(column) if is_integer else _format_cell(row.get(column)) for column, is_integer in columns]
            for row in rows
        )

    def write_gaze_tables(self, participant: str, result: ParticipantResult, stimuli: Sequence[Stimulus]) -> None:
        """Append a participant's frames, samples and events. An event's stimulus is the one at its midpoint."""
        rows_by_table = {
            "frames": [row if row["x"] is not None else row | _MISSING_POINT for row in result.frames],
            "samples": list(_iter_sample_rows(result)),
            "fixations": result.fixations,
            "saccades": result.saccades,
            "blinks": result.blinks,
        }
        for table, rows in rows_by_table.items():
            times_ms = [row["time_ms"] if "time_ms" in row else (row["start_ms"] + row["end_ms"]) / 2 for row in rows]
            labeled_rows = (
                row | {"participant": participant, "stimulus": stimulus and stimulus.name}
                for row, stimulus in zip(rows, find_shown_stimuli(stimuli, times_ms), strict=True)
            )
            self.write_rows(table, labeled_rows)


def find_shown_stimuli(stimuli: Sequence[Stimulus], times_ms: Sequence[float]) -> list[Stimulus | None]:
    """Return the stimulus that was shown at each of the nondecreasing `times_ms`, or None between stimuli."""
    shown_stimuli: list[Stimulus | None] = [None] * len(times_ms)
    bounds_ms = [(stimulus.start_ms, stimulus.end_ms) for stimulus in stimuli]
    for stimulus, (start, stop) in zip(stimuli, np.searchsorted(times_ms, bounds_ms).tolist(), strict=True):
        shown_stimuli[start:stop] = [stimulus] * (stop - start)
    return shown_stimuli


def _iter_sample_rows(result: ParticipantResult) -> Iterator[Row]:
    times_ms, points = result.resample_points()
    points_deg = ((points - 0.5) * result.screen_deg).round(DIGITS)
    values = np.c_[points.round(COORDINATE_DIGITS), points_deg].tolist()
    for time_ms, (x, y, x_deg, y_deg) in zip(times_ms.tolist(), values, strict=True):
        yield {"time_ms": time_ms, "x": x, "y": y, "x_deg": x_deg, "y_deg": y_deg}


@lru_cache(maxsize=1024)
def _escape_text(text: str) -> str:
    return f"'{text}" if text in MISSING_VALUE_NAMES else escape_spreadsheet_text(text)


def _format_cell(value: Any) -> Any:
    if isinstance(value, float):
        return "NaN" if math.isnan(value) else value
    if isinstance(value, bool):
        return str(value).lower()
    return _escape_text(value) if isinstance(value, str) else value
