"""The storage layout of an installation's attention data, and the idempotent commit of a delta.

Data is kept in 15-minute buckets, because the hours and days of every time zone start on a bucket boundary. The
newest (open) bucket is in a small header chunk, the only chunk that most writes touch. Closed buckets are in up to
five chunks per UTC day:

    counts:DAY          rows of bucket index, series index and five counters. series.py describes the series.
    quarters:DAY        rows of bucket index and heat map cells
    heat:DAY            one row of 0 and the day's summed heat map, so that a long query can skip the per-bucket ones
    slide-quarters:DAY  rows of bucket index, a slide's series index and its heat map cells
    slide-heat:DAY      the same rows, summed over the day and with 0 as the bucket index

Every write is a compare-and-swap of the header, which holds each writer's last sequence number. Retrying a delta is
therefore safe.
"""

import asyncio
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from pydantic import Field, ValidationError

from gazeserve.attention.counters import HEATMAP_COLUMNS, HEATMAP_ROWS, AttentionCounters
from gazeserve.attention.series import COUNTERS_PER_SERIES, SLIDE_PREFIX, Series, get_series_key, iter_series_rows
from gazeserve.attention.table_codec import UNSUPPORTED_FORMAT_MESSAGE, decode_table, encode_table, sum_rows_by_key
from gazeserve.errors import Conflict
from gazeserve.schemas.records import SECONDS_PER_DAY, StoredRegion, VersionedRecord
from gazeserve.sessions.backends.base import HEADER_CHUNK
from gazeserve.sessions.store import SessionStore, parse_installation

BUCKET_DURATION_S = 900
BUCKETS_PER_DAY = SECONDS_PER_DAY // BUCKET_DURATION_S
HEATMAP_CELL_COUNT = HEATMAP_ROWS * HEATMAP_COLUMNS
COUNTER_TABLE_WIDTH = 2 + COUNTERS_PER_SERIES
HEATMAP_TABLE_WIDTH = 1 + HEATMAP_CELL_COUNT
SLIDE_HEATMAP_TABLE_WIDTH = 2 + HEATMAP_CELL_COUNT
MAX_WRITERS = 256  # a writer's sequence number is needed only until it knows whether its last write succeeded


def _create_heatmap() -> np.ndarray:
    return np.zeros((HEATMAP_ROWS, HEATMAP_COLUMNS))


@dataclass
class BucketDelta:
    """The increments that one process adds to one bucket."""

    bucket_index: int
    """Unix time divided by `BUCKET_DURATION_S`."""
    sequence_number: int | None = None
    """Assigned at the first commit attempt. The delta must not change afterward, as the store may have applied it."""
    counters_by_series: defaultdict[Series, np.ndarray] = field(
        default_factory=lambda: defaultdict(lambda: np.zeros(COUNTERS_PER_SERIES))
    )
    last_streamed_s: float = 0
    """The Unix time at which camera uptime was last added, or 0."""
    heatmap_ms: np.ndarray = field(default_factory=_create_heatmap)
    slide_heatmaps_ms: defaultdict[str, np.ndarray] = field(default_factory=lambda: defaultdict(_create_heatmap))
    """By the slide's series."""

    def add_counters(self, counters: AttentionCounters) -> None:
        """Accumulate `counters`."""
        for series, values in iter_series_rows(counters):
            if series is None or any(values):
                self.counters_by_series[series] += values
        for (column, row), duration_ms in counters.heatmap_ms.items():
            self.heatmap_ms[row, column] += duration_ms
        for slide_id, slide_counters in counters.slides.items():
            for (column, row), duration_ms in slide_counters.heatmap_ms.items():
                self.slide_heatmaps_ms[SLIDE_PREFIX + slide_id][row, column] += duration_ms


class BucketTables(NamedTuple):
    """Rows of the three int64 tables, whose first column is the bucket index."""

    counter_table: np.ndarray
    """`(N, COUNTER_TABLE_WIDTH)`."""
    heatmap_table: np.ndarray
    """`(M, HEATMAP_TABLE_WIDTH)`."""
    slide_heatmap_table: np.ndarray
    """`(K, SLIDE_HEATMAP_TABLE_WIDTH)`."""


class BucketHeader(VersionedRecord):
    """The content of the header chunk. Each alias is a stored key."""

    series: list[StoredRegion | str] = Field(default_factory=list, alias="regions")
    """Series 1 and up. Series 0 is the screen. A region is described as it was when last counted."""
    last_streamed_s: float = 0
    sequence_numbers_by_writer: dict[str, int] = Field(default_factory=dict, alias="writers")
    """Each writer's last committed sequence number, most recent writer last."""
    first_bucket_index: int | None = Field(default=None, alias="first_quarter")
    """The index of the oldest bucket."""
    open_bucket_index: int | None = Field(default=None, alias="open_quarter")
    """The index of the newest bucket, whose rows follow."""
    counter_rows: list[list[int]] = Field(default_factory=list, alias="counts")
    heatmap_rows: list[list[int]] = Field(default_factory=list, alias="heat")
    slide_heatmap_rows: list[list[int]] = Field(default_factory=list, alias="slide_heat")
    slide_names: dict[str, str] = Field(default_factory=dict)
    """By slide id: the name that each slide had when it was last in the playlist during a commit."""

    def get_last_streamed_s(self) -> float | None:
        """Return when a camera last streamed, or None. For data of 0.1.0, it is the start of the newest bucket."""
        return self.last_streamed_s or (self.open_bucket_index and self.open_bucket_index * BUCKET_DURATION_S)

    def build_open_tables(self) -> BucketTables:
        """Return the open bucket's rows as arrays, which are empty before the first commit."""
        return BucketTables(
            np.array(self.counter_rows, np.int64).reshape(-1, COUNTER_TABLE_WIDTH),
            np.array(self.heatmap_rows, np.int64).reshape(-1, HEATMAP_TABLE_WIDTH),
            np.array(self.slide_heatmap_rows, np.int64).reshape(-1, SLIDE_HEATMAP_TABLE_WIDTH),
        )


def parse_header(chunk: bytes | None) -> BucketHeader:
    """Decode a header chunk. None gives an empty header, and an unsupported format raises `Conflict`."""
    try:
        return BucketHeader.model_validate_json(zlib.decompress(chunk)) if chunk else BucketHeader()
    except zlib.error, ValidationError:
        raise Conflict(UNSUPPORTED_FORMAT_MESSAGE) from None


def get_day_chunk_keys(day_index: int) -> tuple[str, str, str]:
    """Return the keys of a UTC day's counters, per-bucket heat maps and summed heat map."""
    return f"counts:{day_index}", f"quarters:{day_index}", f"heat:{day_index}"


def get_slide_chunk_keys(day_index: int) -> tuple[str, str]:
    """Return the keys of a UTC day's per-bucket and summed heat maps of slides."""
    return f"slide-quarters:{day_index}", f"slide-heat:{day_index}"


async def commit_delta(
    store: SessionStore, name: str, installation_id: str, writer_id: str, delta: BucketDelta
) -> None:
    """Add `delta` to installation `name` exactly once, retrying after write conflicts.

    It does nothing if the delta was already committed, or if the installation with `installation_id` was deleted.
    """
    assert delta.sequence_number is not None
    while response := await store.backend.read_attention_chunks(name, [HEADER_CHUNK]):
        installation_record, [header_chunk] = response
        header = parse_header(header_chunk)
        is_committed = header.sequence_numbers_by_writer.get(writer_id, -1) >= delta.sequence_number
        installation = parse_installation(installation_record)
        if installation.id != installation_id or is_committed:
            return
        header, closed_tables = _apply_delta(header, delta)
        header.slide_names.update((slide.id, slide.name) for slide in installation.slides)
        header = _record_sequence_number(header, writer_id, delta.sequence_number)
        chunks = {HEADER_CHUNK: zlib.compress(header.model_dump_json().encode(), zlib.Z_BEST_SPEED)}
        if closed_tables is not None:
            chunks |= await _build_day_chunks(store, name, closed_tables)
        if await store.backend.compare_and_swap_attention_chunks(name, installation_record, header_chunk, chunks):
            return


def _apply_delta(header: BucketHeader, delta: BucketDelta) -> tuple[BucketHeader, BucketTables | None]:
    """Return the updated header, and any rows that belong in a day's chunks.

    Those rows are the previously open bucket if `delta` is newer, or `delta` itself if it is older.
    """
    all_series = (None, *header.series, *delta.counters_by_series, *delta.slide_heatmaps_ms)
    series_by_key = {get_series_key(series): series for series in all_series}
    series_indices = {key: index for index, key in enumerate(series_by_key)}
    counter_rows = [
        [delta.bucket_index, series_indices[get_series_key(series)], *counters]
        for series, counters in delta.counters_by_series.items()
    ]
    heatmap_row = np.append(delta.bucket_index, delta.heatmap_ms)
    slide_heatmap_rows = [
        np.append([delta.bucket_index, series_indices[series]], heatmap_ms)
        for series, heatmap_ms in delta.slide_heatmaps_ms.items()
    ]
    delta_tables = BucketTables(
        _round_to_integers(np.array(counter_rows)),
        _round_to_integers(heatmap_row[None]),
        _round_to_integers(np.reshape(slide_heatmap_rows, (-1, SLIDE_HEATMAP_TABLE_WIDTH))),
    )

    open_tables = header.build_open_tables()
    closed_tables = None
    if header.open_bucket_index is None or delta.bucket_index == header.open_bucket_index:
        open_tables = _merge_tables(open_tables, delta_tables)
    elif delta.bucket_index > header.open_bucket_index:
        closed_tables = open_tables
        open_tables = delta_tables
    else:
        closed_tables = delta_tables

    first_bucket_index = delta.bucket_index
    if header.first_bucket_index is not None:
        first_bucket_index = min(first_bucket_index, header.first_bucket_index)
    updated_header = BucketHeader(
        series=[series for series in series_by_key.values() if series is not None],
        last_streamed_s=max(header.last_streamed_s, delta.last_streamed_s),
        sequence_numbers_by_writer=header.sequence_numbers_by_writer,
        first_bucket_index=first_bucket_index,
        open_bucket_index=int(open_tables.heatmap_table[0, 0]),
        counter_rows=open_tables.counter_table.tolist(),
        heatmap_rows=open_tables.heatmap_table.tolist(),
        slide_heatmap_rows=open_tables.slide_heatmap_table.tolist(),
        slide_names=header.slide_names,
    )
    return updated_header, closed_tables


def _record_sequence_number(header: BucketHeader, writer_id: str, sequence_number: int) -> BucketHeader:
    """Return `header` with the writer's new sequence number, evicting the least recent writers beyond the limit."""
    sequence_numbers = dict(header.sequence_numbers_by_writer)
    sequence_numbers.pop(writer_id, None)
    sequence_numbers[writer_id] = sequence_number
    recent_entries = list(sequence_numbers.items())[-MAX_WRITERS:]
    return header.model_copy(update={"sequence_numbers_by_writer": dict(recent_entries)})


async def _build_day_chunks(store: SessionStore, name: str, bucket_tables: BucketTables) -> dict[str, bytes]:
    """Return the chunks of a closed bucket's day, with the bucket's rows added to the stored ones."""
    bucket_index = int(bucket_tables.heatmap_table[0, 0])
    day_index = bucket_index // BUCKETS_PER_DAY
    chunk_keys = [*get_day_chunk_keys(day_index), *get_slide_chunk_keys(day_index)]
    response = await store.backend.read_attention_chunks(name, chunk_keys)
    if response is None:
        return {}
    _, [counter_chunk, heatmap_chunk, _, slide_heatmap_chunk, _] = response

    def encode_chunks() -> dict[str, bytes]:
        stored_tables = BucketTables(
            decode_table(counter_chunk, COUNTER_TABLE_WIDTH),
            decode_table(heatmap_chunk, HEATMAP_TABLE_WIDTH),
            decode_table(slide_heatmap_chunk, SLIDE_HEATMAP_TABLE_WIDTH),
        )
        counter_table, heatmap_table, slide_table = _merge_tables(stored_tables, bucket_tables)
        summed_heatmap_table = np.append(0, heatmap_table[:, 1:].sum(axis=0))[None]
        tables = [counter_table, heatmap_table, summed_heatmap_table]
        if len(slide_table):
            summed_slide_table = np.insert(sum_rows_by_key(slide_table[:, 1:], key_column_count=1), 0, 0, axis=1)
            tables += [slide_table, summed_slide_table]
        return dict(zip(chunk_keys, map(encode_table, tables), strict=False))

    return await asyncio.to_thread(encode_chunks)


def _merge_tables(first: BucketTables, second: BucketTables) -> BucketTables:
    return BucketTables(
        sum_rows_by_key(first.counter_table, second.counter_table, key_column_count=2),
        sum_rows_by_key(first.heatmap_table, second.heatmap_table, key_column_count=1),
        sum_rows_by_key(first.slide_heatmap_table, second.slide_heatmap_table, key_column_count=2),
    )


def _round_to_integers(table: np.ndarray) -> np.ndarray:
    return np.rint(table).clip(min=0).astype(np.int64)
