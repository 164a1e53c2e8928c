"""Aggregates an installation's stored attention buckets over periods of time."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np

from gazeserve.attention.buckets import (
    BUCKETS_PER_DAY,
    COUNTER_TABLE_WIDTH,
    HEATMAP_CELL_COUNT,
    HEATMAP_TABLE_WIDTH,
    SLIDE_HEATMAP_TABLE_WIDTH,
    BucketHeader,
    get_day_chunk_keys,
    get_slide_chunk_keys,
    parse_header,
)
from gazeserve.attention.table_codec import decode_table, sum_rows_by_key
from gazeserve.schemas.records import Installation, ScreenRegion
from gazeserve.sessions.backends.base import HEADER_CHUNK
from gazeserve.sessions.store import SessionStore, build_installation_not_found_error, parse_installation

DAYS_PER_READ = 16  # keeps each store call short, so that it does not delay the session lookups of frames


@dataclass(frozen=True)
class AttentionAggregate:
    """An installation's counters summed per period, and its heat maps summed over the whole range."""

    installation: Installation
    series: list[ScreenRegion | str]
    """Series 1 and up."""
    counter_table: np.ndarray
    """Sorted rows of period index, series index and five counters. A series without data in a period has no row."""
    heatmap_ms: np.ndarray
    """`(HEATMAP_CELL_COUNT,)`, in row-major order."""
    slide_heatmap_table: np.ndarray
    """Rows of a slide's series index and its heat map cells. A slide without gaze in the range has no row."""
    slide_names: dict[str, str]
    """By slide id, including removed slides."""


class _PeriodAccumulator:
    """Sums the bucket rows that lie between the first and the last of `period_edges`."""

    def __init__(self, period_edges: Sequence[int]) -> None:
        self._period_edges = np.array(period_edges)
        self._start_bucket = period_edges[0]
        self._end_bucket = period_edges[-1]
        self.partial_counter_tables: list[np.ndarray] = []
        self.heatmap_ms = np.zeros(HEATMAP_CELL_COUNT, np.int64)
        self.slide_heatmap_table = np.zeros((0, 1 + HEATMAP_CELL_COUNT), np.int64)

    def list_stored_days(self, header: BucketHeader) -> range:
        """Return the indices of the days in the range that can have stored chunks."""
        if header.first_bucket_index is None or header.open_bucket_index is None:
            return range(0)
        first_bucket = max(self._start_bucket, header.first_bucket_index)
        last_bucket = min(self._end_bucket - 1, header.open_bucket_index)
        return range(first_bucket // BUCKETS_PER_DAY, last_bucket // BUCKETS_PER_DAY + 1)

    def list_chunk_keys(self, day_indices: Sequence[int]) -> list[str]:
        """Return each day's counter key, heat map key and slide key: the summed ones if the whole day is in range."""
        chunk_keys = []
        for day_index in day_indices:
            counter_key, bucket_heatmap_key, summed_heatmap_key = get_day_chunk_keys(day_index)
            bucket_slide_key, summed_slide_key = get_slide_chunk_keys(day_index)
            if self._contains_whole_day(day_index):
                chunk_keys += [counter_key, summed_heatmap_key, summed_slide_key]
            else:
                chunk_keys += [counter_key, bucket_heatmap_key, bucket_slide_key]
        return chunk_keys

    def add_open_bucket(self, header: BucketHeader) -> None:
        """Add the header's bucket if it is in range."""
        counter_table, heatmap_table, slide_table = header.build_open_tables()
        self._add_counter_rows(counter_table)
        self._add_heatmap_rows(self._select_rows_in_range(heatmap_table), self._select_rows_in_range(slide_table))

    def add_day_chunks(self, day_indices: Sequence[int], chunks: list[bytes | None]) -> None:
        """Decode and add the `chunks` that were read for `list_chunk_keys(day_indices)`."""
        self._add_counter_rows(np.concatenate([decode_table(chunk, COUNTER_TABLE_WIDTH) for chunk in chunks[::3]]))
        for day_index, heatmap_chunk, slide_chunk in zip(day_indices, chunks[1::3], chunks[2::3], strict=True):
            heatmap_table = decode_table(heatmap_chunk, HEATMAP_TABLE_WIDTH)
            slide_table = decode_table(slide_chunk, SLIDE_HEATMAP_TABLE_WIDTH)
            if not self._contains_whole_day(day_index):
                heatmap_table = self._select_rows_in_range(heatmap_table)
                slide_table = self._select_rows_in_range(slide_table)
            self._add_heatmap_rows(heatmap_table, slide_table)

    def _contains_whole_day(self, day_index: int) -> bool:
        day_start_bucket = day_index * BUCKETS_PER_DAY
        return self._start_bucket <= day_start_bucket and day_start_bucket + BUCKETS_PER_DAY <= self._end_bucket

    def _select_rows_in_range(self, table: np.ndarray) -> np.ndarray:
        bucket_indices = table[:, 0]
        return table[(self._start_bucket <= bucket_indices) & (bucket_indices < self._end_bucket)]

    def _add_counter_rows(self, counter_table: np.ndarray) -> None:
        rows = self._select_rows_in_range(counter_table)
        rows[:, 0] = np.searchsorted(self._period_edges, rows[:, 0], "right") - 1  # bucket index to period index
        self.partial_counter_tables.append(sum_rows_by_key(rows, key_column_count=2))

    def _add_heatmap_rows(self, heatmap_table: np.ndarray, slide_table: np.ndarray) -> None:
        self.heatmap_ms += heatmap_table[:, 1:].sum(axis=0)
        self.slide_heatmap_table = sum_rows_by_key(self.slide_heatmap_table, slide_table[:, 1:], key_column_count=1)


async def read_header(store: SessionStore, name: str) -> tuple[Installation, BucketHeader]:
    """Return installation `name` and its attention header, or raise `NotFound`."""
    installation_record, [header_chunk] = await _read_chunks(store, name, [HEADER_CHUNK])
    return parse_installation(installation_record), parse_header(header_chunk)


async def aggregate_buckets(store: SessionStore, name: str, period_edges: Sequence[int]) -> AttentionAggregate:
    """Sum the buckets of installation `name` over the half-open periods between consecutive bucket indices."""
    while True:
        installation, header = await read_header(store, name)
        tables = await _sum_buckets(store, name, header, period_edges)
        latest_installation, latest_header = await read_header(store, name)
        # If the open bucket was closed during the read, it may have been counted in both the header and its day.
        if latest_installation.id == installation.id and latest_header.open_bucket_index == header.open_bucket_index:
            return AttentionAggregate(latest_installation, latest_header.series, *tables, latest_header.slide_names)


async def _sum_buckets(
    store: SessionStore, name: str, header: BucketHeader, period_edges: Sequence[int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    accumulator = _PeriodAccumulator(period_edges)
    accumulator.add_open_bucket(header)
    for day_indices in batched(accumulator.list_stored_days(header), DAYS_PER_READ, strict=False):
        _, chunks = await _read_chunks(store, name, accumulator.list_chunk_keys(day_indices))
        await asyncio.to_thread(accumulator.add_day_chunks, day_indices, chunks)
    counter_table = await asyncio.to_thread(sum_rows_by_key, *accumulator.partial_counter_tables, key_column_count=2)
    return counter_table, accumulator.heatmap_ms, accumulator.slide_heatmap_table


async def _read_chunks(store: SessionStore, name: str, chunk_keys: list[str]) -> tuple[str, list[bytes | None]]:
    response = await store.backend.read_attention_chunks(name, chunk_keys)
    if response is None:
        raise build_installation_not_found_error(name)
    return response
