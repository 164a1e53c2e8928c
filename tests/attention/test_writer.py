"""Exactly-once delivery of attention counters to both backends, and their storage format."""

import asyncio
import json
import random
import sqlite3
import zlib
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from redis import Redis
from structlog.testing import capture_logs

from attention_writer import LEFT_REGION, RIGHT_REGION, VisitSimulator
from gazeserve.attention import writer as writer_module
from gazeserve.attention.buckets import BUCKET_DURATION_S
from gazeserve.attention.query import aggregate_buckets
from gazeserve.attention.table_codec import decode_table, encode_table
from gazeserve.errors import Conflict, ServiceUnavailable
from gazeserve.schemas.records import SECONDS_PER_DAY, Installation
from gazeserve.schemas.screen import Screen
from gazeserve.sessions.backends.base import HEADER_CHUNK
from gazeserve.sessions.backends.redis import RedisBackend
from gazeserve.sessions.backends.sqlite import SqliteBackend
from gazeserve.sessions.store import SessionStore
from processes import RedisServer

pytestmark = pytest.mark.anyio

TIMEOUT_S = 30
NOON_S = 1_800_014_400
INSTALLATION = Installation(id="first", name="hall", screen=Screen(), regions=[LEFT_REGION, RIGHT_REGION])


@pytest.fixture(params=["sqlite", "redis"])
async def replicas(request, tmp_path, redis):
    """Two stores on the same database, which holds `INSTALLATION`."""
    if request.param == "redis":
        url = redis.url.removesuffix("0") + "2"
        with Redis.from_url(url) as client:
            client.flushdb()
        backends = [RedisBackend(url, TIMEOUT_S) for _ in range(2)]
    else:
        backends = [SqliteBackend(tmp_path, TIMEOUT_S) for _ in range(2)]
    stores = [SessionStore(backend, max_sessions=10, max_samples=10) for backend in backends]
    await put_installation(stores[0])
    yield stores
    for backend in backends:
        await backend.close()


@pytest.fixture
def store(replicas):
    return replicas[0]


async def put_installation(store, installation=INSTALLATION):
    return await store.put_installation(installation.name, lambda _: installation)


async def count_visitors(store, start_s=0, end_s=2 * NOON_S, name="hall"):
    """Return the screen's visitor count, asserting that the region counters and the heat map agree with it."""
    aggregate = await aggregate_buckets(store, name, [start_s // BUCKET_DURATION_S, end_s // BUCKET_DURATION_S])
    screen_mask = aggregate.counter_table[:, 1] == 0
    visitor_count = aggregate.counter_table[screen_mask, 3].sum()
    region_indices = [index for index, series in enumerate(aggregate.series, 1) if not isinstance(series, str)]
    region_mask = np.isin(aggregate.counter_table[:, 1], region_indices)
    assert aggregate.counter_table[region_mask, 2].sum() == visitor_count
    assert aggregate.heatmap_ms.sum() == 1000 * visitor_count
    return visitor_count


async def test_aggregate_is_exact_for_any_range_and_write_order(replicas):
    rng = random.Random(1)
    simulators = [VisitSimulator(replicas[index % 2], INSTALLATION) for index in range(3)]
    times_s = [NOON_S + rng.randrange(rng.choice([3600, 40 * SECONDS_PER_DAY])) for _ in range(90)]
    for index, time_s in enumerate(times_s):
        simulators[index % 3].record_visit(time_s, rng.choice([LEFT_REGION, RIGHT_REGION]))
        if index % 6 == 5:
            await asyncio.gather(*(simulator.flush() for simulator in simulators))
    assert await count_visitors(replicas[0]) == 90
    for _ in range(20):
        start_s, end_s = sorted(rng.choice(times_s) // BUCKET_DURATION_S * BUCKET_DURATION_S for _ in range(2))
        expected_count = sum(start_s <= time_s < end_s for time_s in times_s)
        assert await count_visitors(replicas[1], start_s, end_s) == expected_count


@pytest.mark.parametrize("apply_time", ["never", "before_timeout", "before_retry", "after_retry"])
@pytest.mark.parametrize("delay_s", [0, BUCKET_DURATION_S], ids=["same_bucket", "next_bucket"])
async def test_timed_out_write_is_counted_once(store, monkeypatch, apply_time, delay_s):
    simulator = VisitSimulator(store, INSTALLATION)
    swap_chunks = store.backend.compare_and_swap_attention_chunks
    timed_out_writes = []

    async def swap_with_timeout(*arguments):
        timed_out_writes.append(arguments)
        if apply_time == "before_timeout":
            await swap_chunks(*arguments)
        raise ServiceUnavailable("Injected timeout.")

    async def swap_with_race(*arguments):
        if apply_time == "before_retry":
            await swap_chunks(*timed_out_writes[0])
        return await swap_chunks(*arguments)

    simulator.record_visit(NOON_S)
    await simulator.flush()
    simulator.record_visit(NOON_S + delay_s)
    monkeypatch.setattr(store.backend, "compare_and_swap_attention_chunks", swap_with_timeout)
    await simulator.flush()
    simulator.record_visit(NOON_S + delay_s)
    monkeypatch.setattr(store.backend, "compare_and_swap_attention_chunks", swap_with_race)
    await simulator.flush()
    if apply_time == "after_retry":
        await swap_chunks(*timed_out_writes[0])
    assert await count_visitors(store) == 3


async def test_bucket_closed_during_query_is_counted_once(replicas, monkeypatch):
    reading_store, writing_store = replicas
    simulator = VisitSimulator(writing_store, INSTALLATION)
    read_chunks = reading_store.backend.read_attention_chunks
    simulator.record_visit(NOON_S)
    await simulator.flush()
    simulator.record_visit(NOON_S + BUCKET_DURATION_S)

    async def read_chunks_after_flush(name, chunk_keys):
        if chunk_keys != [HEADER_CHUNK]:
            await simulator.flush()
        return await read_chunks(name, chunk_keys)

    monkeypatch.setattr(reading_store.backend, "read_attention_chunks", read_chunks_after_flush)
    assert await count_visitors(reading_store, end_s=NOON_S + BUCKET_DURATION_S) == 1


async def test_flush_discards_counters_of_deleted_installation(store):
    first_simulator = VisitSimulator(store, INSTALLATION)
    second_simulator = VisitSimulator(store, INSTALLATION)
    for time_s in (NOON_S, NOON_S + BUCKET_DURATION_S):
        first_simulator.record_visit(time_s)
        await first_simulator.flush()
    first_simulator.record_visit(NOON_S)
    second_simulator.record_visit(NOON_S)
    await store.delete_installation("hall")
    await first_simulator.flush()
    recreated_installation = await put_installation(store, INSTALLATION.model_copy(update={"id": "second"}))
    await second_simulator.flush()
    assert await count_visitors(store) == 0
    new_simulator = VisitSimulator(store, recreated_installation)
    new_simulator.record_visit(NOON_S + 2 * BUCKET_DURATION_S)
    await new_simulator.flush()
    assert await count_visitors(store) == 1


async def test_flush_skips_only_installation_with_unsupported_format(store):
    record, _ = await store.backend.read_attention_chunks("hall", [HEADER_CHUNK])
    await store.backend.compare_and_swap_attention_chunks("hall", record, None, {HEADER_CHUNK: b"newer"})
    simulator = VisitSimulator(store, INSTALLATION)
    simulator.record_visit(NOON_S)
    simulator.installation = await put_installation(store, INSTALLATION.model_copy(update={"name": "foyer"}))
    simulator.record_visit(NOON_S)
    await simulator.flush()
    assert await count_visitors(store, name="foyer") == 1
    with pytest.raises(Conflict, match="cannot read"):
        await count_visitors(store)


async def test_writer_loses_nothing_when_redis_hangs_and_restarts(tmp_path):
    redis = RedisServer(tmp_path)
    failures = []
    reading_store = SessionStore(RedisBackend(redis.url, TIMEOUT_S), 1, 1)
    short_timeout_store = SessionStore(RedisBackend(redis.url, 0.3), 1, 1, on_failure=lambda: failures.append(1))
    try:
        simulator = VisitSimulator(short_timeout_store, await put_installation(reading_store))
        simulator.record_visit(NOON_S)
        redis.process.suspend()
        await asyncio.gather(*(simulator.flush() for _ in range(20)))
        assert len(failures) == 2  # the concurrent flushes were coalesced
        redis.process.resume()
        await reading_store.backend.close()
        redis.process.terminate()
        redis.process.wait()
        simulator.record_visit(NOON_S + BUCKET_DURATION_S)
        await simulator.flush()
        redis.start()
        for _ in range(10):
            await simulator.flush()
        assert await count_visitors(reading_store) == 2
    finally:
        await asyncio.gather(reading_store.backend.close(), short_timeout_store.backend.close())
        redis.stop()


async def test_writer_evicts_oldest_deltas_during_long_outage(tmp_path, monkeypatch):
    monkeypatch.setattr(writer_module, "MAX_PENDING_DELTAS", 3)
    store = SessionStore(SqliteBackend(tmp_path, timeout_s=0), 1, 1)
    simulator = VisitSimulator(store, await put_installation(store))
    with closing(sqlite3.connect(tmp_path / "sessions.sqlite3")) as blocking_connection:
        blocking_connection.execute("BEGIN IMMEDIATE")
        for bucket_offset in (0, 1, 2, 3, 4, 4, 4):
            simulator.record_visit(NOON_S + bucket_offset * BUCKET_DURATION_S)
            await simulator.flush()
    await simulator.flush()
    assert await count_visitors(store) == 5
    assert await count_visitors(store, start_s=NOON_S + 2 * BUCKET_DURATION_S) == 5
    await store.backend.close()


async def test_writer_reports_counters_that_store_rejected(tmp_path):
    store = SessionStore(SqliteBackend(tmp_path, timeout_s=0), 1, 1)
    simulator = VisitSimulator(store, await put_installation(store))
    writer = simulator.attention_writer
    with closing(sqlite3.connect(tmp_path / "sessions.sqlite3")) as blocking_connection, capture_logs() as events:
        blocking_connection.execute("BEGIN IMMEDIATE")
        simulator.record_visit(NOON_S)
        await writer.close()
        with pytest.raises(ServiceUnavailable, match="latest totals of 'hall'"):
            writer.check_stored(INSTALLATION)
        writer.check_stored(INSTALLATION.model_copy(update={"name": "lobby"}))
        blocking_connection.rollback()
        await writer.close()
        writer.check_stored(INSTALLATION)
    assert [event["installation"] for event in events if event["event"] == "totals_lost"] == ["hall"]
    await store.backend.close()


async def test_header_is_stored_with_format_1_keys(store):
    simulator = VisitSimulator(store, INSTALLATION)
    simulator.record_visit(NOON_S)
    await simulator.flush()
    _, [chunk] = await store.backend.read_attention_chunks("hall", ["head"])
    header = json.loads(zlib.decompress(chunk))
    format_1_keys = {"format", "regions", "writers", "first_quarter", "open_quarter", "counts", "heat"}
    assert header.keys() == format_1_keys | {"last_streamed_s", "slide_heat", "slide_names"}


@given(arrays(np.int64, array_shapes(min_dims=2, max_dims=2), elements=st.integers(0, 2**63 - 1)))
def test_table_round_trips_through_codec(table):
    assert np.array_equal(decode_table(encode_table(table), table.shape[1]), table)
