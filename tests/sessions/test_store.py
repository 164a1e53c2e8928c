"""`SessionStore`, with each test run on both backends."""

import asyncio
import json
import sqlite3
import tracemalloc
from contextlib import closing

import pytest
from redis import Redis

from gazeserve.errors import Conflict, NotFound, ServiceUnavailable
from gazeserve.schemas.calibration import CalibrationSample
from gazeserve.schemas.face import Gaze, HeadPose
from gazeserve.schemas.records import Installation, Session, VisitorLease, VisitorSnapshot
from gazeserve.schemas.screen import Screen
from gazeserve.sessions import record_cache
from gazeserve.sessions.backends.redis import RedisBackend
from gazeserve.sessions.backends.sqlite import SqliteBackend
from gazeserve.sessions.session_keys import compute_session_key
from gazeserve.sessions.store import SessionStore

pytestmark = pytest.mark.anyio

TIMEOUT_S = 30


@pytest.fixture(params=["sqlite", "redis"])
def backend_name(request):
    return request.param


@pytest.fixture
def redis_url(redis):
    """The URL of an empty database that no test server uses."""
    url = redis.url.removesuffix("0") + "1"
    with Redis.from_url(url) as client:
        client.flushdb()
    return url


@pytest.fixture
async def replicas(backend_name, tmp_path, redis_url):
    """Two stores on the same database."""
    if backend_name == "redis":
        backends = [RedisBackend(redis_url, TIMEOUT_S) for _ in range(2)]
    else:
        backends = [SqliteBackend(tmp_path, TIMEOUT_S) for _ in range(2)]
    yield [SessionStore(backend, max_sessions=3, max_samples=50) for backend in backends]
    for backend in backends:
        await backend.close()


@pytest.fixture
def store(replicas):
    return replicas[0]


@pytest.fixture
def advance_store_clock(backend_name, tmp_path, redis_url):
    """A function that simulates elapsed seconds by moving every stored expiry time back. Redis has no fake clock."""

    def shift_sqlite_expiry_times(duration_s):
        with closing(sqlite3.connect(tmp_path / "sessions.sqlite3")) as connection, connection:
            connection.execute("UPDATE sessions SET expires_s = expires_s - ?", [duration_s])

    def shift_redis_expiry_times(duration_s):
        duration_ms = duration_s * 1000
        with Redis.from_url(redis_url) as client:
            for key in set(client.scan_iter()):
                if client.type(key) == b"zset":
                    for session_id in client.zrange(key, 0, -1):
                        client.zincrby(key, -duration_ms, session_id)
                elif (remaining_ms := client.pttl(key)) > 0:
                    client.pexpire(key, remaining_ms - duration_ms)  # a non-positive TTL deletes the key

    return shift_redis_expiry_times if backend_name == "redis" else shift_sqlite_expiry_times


def build_sample(time_s):
    gaze = Gaze((0, 50, 600), 1, 2, 3, 65)
    return CalibrationSample(x=0.5, y=0.5, time_s=time_s, gaze=gaze, head=HeadPose(0, 0, 0, 600), model="m@1")


async def create_session(store, **fields):
    context = await store.create_session(Session(model="m@1", **fields))
    return context.session


async def get_session(store, session_id):
    context = await store.get_and_renew_session(session_id)
    return context.session


async def renew_session(store, session_id):
    """Read the session and wait for any background task that writes its renewal."""
    existing_tasks = asyncio.all_tasks()
    await store.get_and_renew_session(session_id)
    await asyncio.gather(*(asyncio.all_tasks() - existing_tasks))


async def put_installation(store, name, screen=None):
    await store.put_installation(name, lambda _: Installation(name=name, screen=screen or Screen()))


async def test_session_round_trips_between_replicas(replicas):
    session = await create_session(replicas[0], mirrored=True, screen=Screen(width_px=1920, height_px=1080))
    assert await get_session(replicas[1], session.id) == session


async def test_session_update_preserves_format_1_keys(store):
    visitor = {"number": 4, "place": [0.5, 0.25, 0.125], "stayed_ms": 1500, "looked_at": []}
    record = {
        "format": 1,
        "id": compute_session_key("stored"),
        "model": "m@1",
        "adopted_layout": None,
        "restored": None,
        "presence": {"stream": "first", "until_s": 9e9, "visitors": [visitor]},
        "sample_drops": 2,
    }
    await store.backend.insert_session(record["id"], json.dumps(record), 60, None, 3)
    await store.update_session("stored", lambda _: {"mirrored": True})
    updated_record, _ = await store.backend.get_and_renew_session(record["id"])
    assert json.loads(updated_record).items() >= (record | {"mirrored": True}).items()


async def test_delete_session_deletes_its_samples(store):
    session = await create_session(store)
    await store.add_sample(session.id, build_sample(0))
    await store.delete_session(session.id)
    assert await store.get_samples(session.id) == []
    with pytest.raises(NotFound):
        await store.get_and_renew_session(session.id)
    with pytest.raises(NotFound):
        await store.delete_session(session.id)
    with pytest.raises(NotFound):
        await store.add_sample(session.id, build_sample(1))


async def test_session_expires_after_ttl_unless_renewed(store, advance_store_clock):
    await put_installation(store, "hall")
    active_session = await create_session(store, ttl_s=2000, installation="hall")
    idle_session = await create_session(store, ttl_s=2000, installation="hall")
    for session in (active_session, idle_session):
        await store.add_sample(session.id, build_sample(0))
    for _ in range(12):
        advance_store_clock(200)
        await renew_session(store, active_session.id)
    with pytest.raises(NotFound):
        await store.get_and_renew_session(idle_session.id)
    await store.backend.delete_expired_sessions()
    assert await store.count_samples(active_session.id) == 1
    assert await store.count_samples(idle_session.id) == 0
    listed_session = active_session.model_copy(update={"id": compute_session_key(active_session.id)})
    assert await store.list_installation_sessions("hall") == [listed_session]


async def test_updated_ttl_applies_to_session_and_samples(store, advance_store_clock):
    session = await create_session(store, ttl_s=1000)
    await store.add_sample(session.id, build_sample(0))
    await store.update_session(session.id, lambda _: {"ttl_s": 5000})
    for _ in range(2):
        advance_store_clock(4000)
        await renew_session(store, session.id)
    assert await store.count_samples(session.id) == 1
    advance_store_clock(6000)
    with pytest.raises(NotFound):
        await store.get_and_renew_session(session.id)


async def test_session_limit_excludes_deleted_sessions(store):
    sessions = [await create_session(store) for _ in range(3)]
    with pytest.raises(ServiceUnavailable, match="limit of 3"):
        await create_session(store)
    await store.delete_session(sessions[0].id)
    assert await create_session(store)


async def test_concurrent_add_sample_calls_lose_no_sample(replicas):
    session = await create_session(replicas[0])
    calls = [replicas[index % 2].add_sample(session.id, build_sample(index)) for index in range(50)]
    sample_counts = await asyncio.gather(*calls)
    assert sorted(sample_counts) == list(range(1, 51))
    assert sorted(sample.time_s for sample in await replicas[0].get_samples(session.id)) == list(range(50))


async def test_add_sample_evicts_oldest_beyond_limit(store):
    session = await create_session(store)
    sample_counts = [await store.add_sample(session.id, build_sample(index)) for index in range(55)]
    assert sample_counts[-1] == 50
    assert await store.get_samples(session.id) == [build_sample(index) for index in range(5, 55)]


async def test_concurrent_update_session_calls_lose_no_update(replicas):
    session = await create_session(replicas[0], created_s=0)

    def increment_created_s(context):
        return {"created_s": context.session.created_s + 1}

    await asyncio.gather(*(replicas[index % 2].update_session(session.id, increment_created_s) for index in range(12)))
    assert (await get_session(replicas[0], session.id)).created_s == 12


async def test_session_context_has_current_installation(store):
    await put_installation(store, "Entrée 2")
    session = await create_session(store, installation="Entrée 2")
    screen = Screen(width_mm=800, height_mm=1400)
    await put_installation(store, session.installation, screen)
    assert (await store.get_and_renew_session(session.id)).screen == screen


async def test_delete_installation_cascades_only_to_its_sessions(store):
    await put_installation(store, "hall")
    installation_session = await create_session(store, installation="hall")
    standalone_session = await create_session(store)
    await store.add_sample(installation_session.id, build_sample(0))
    await store.delete_installation("hall")
    assert await store.count_samples(installation_session.id) == 0
    assert await get_session(store, standalone_session.id) == standalone_session
    with pytest.raises(NotFound):
        await store.get_and_renew_session(installation_session.id)
    with pytest.raises(NotFound):
        await store.get_installation("hall")
    with pytest.raises(NotFound):
        await create_session(store, installation="hall")


async def test_record_of_unsupported_format_is_rejected_but_deletable(store):
    await store.backend.insert_session(compute_session_key("newer"), '{"format": 2, "model": "m@1"}', 60, None, 3)
    with pytest.raises(Conflict, match="cannot read the Session record"):
        await store.get_and_renew_session("newer")
    await store.delete_session("newer")


async def test_session_cache_is_invalidated_by_writes_of_another_replica(replicas):
    writing_store, reading_store = replicas
    await put_installation(writing_store, "hall")
    session = await create_session(writing_store, installation="hall")
    for width_mm in (100, 200, 100):
        for _ in range(2):
            await reading_store.get_and_renew_session(session.id)
        await put_installation(writing_store, "hall", Screen(width_mm=width_mm, height_mm=100))
        assert (await reading_store.get_and_renew_session(session.id)).screen.width_mm == width_mm
        await writing_store.update_session(session.id, lambda context: {"created_s": context.screen.width_mm})
        assert (await get_session(reading_store, session.id)).created_s == width_mm
    await writing_store.delete_session(session.id)
    with pytest.raises(NotFound):
        await reading_store.get_and_renew_session(session.id)


@pytest.mark.parametrize(
    ("mode", "visitor_count", "expected_sample_count"),
    [
        pytest.param("walk_up", 1, 0, id="walk_up_deletes_samples"),
        pytest.param("walk_up", 0, 1, id="walk_up_without_visitors_keeps_samples"),
        pytest.param("personal", 1, 1, id="personal_keeps_samples"),
    ],
)
async def test_expired_visitor_lease_is_released_on_next_read(store, mode, visitor_count, expected_sample_count):
    visitor = VisitorSnapshot(track_id=1, face_position=(0.5, 0.5, 0.2), visit_duration_ms=0, viewed_regions=[])
    session = await create_session(store, mode=mode)
    await store.add_sample(session.id, build_sample(0))
    expired_lease = VisitorLease(stream_id="disconnected", expires_at_s=1, visitors=[visitor] * visitor_count)
    await store.update_session(session.id, lambda _: {"visitor_lease": expired_lease})
    assert (await get_session(store, session.id)).visitor_lease is None
    assert await store.count_samples(session.id) == expected_sample_count


async def test_store_call_propagates_cancellation_at_every_await(store):
    """A swallowed cancellation would keep a closing stream running indefinitely."""
    session = await create_session(store)
    for loop_iteration_count in range(12):
        await store.count_samples(session.id)
        task = asyncio.create_task(store.count_samples(session.id))
        for _ in range(loop_iteration_count):
            await asyncio.sleep(0)
        if task.cancel():
            with pytest.raises(asyncio.CancelledError):
                await task


@pytest.fixture
def small_record_caches(monkeypatch):
    monkeypatch.setattr(record_cache, "MAX_CACHED_RECORD_BYTES", 300_000)


async def test_session_caches_are_bounded_by_bytes(small_record_caches, store):
    session_ids = [f"session-{index}" for index in range(40)]
    for session_id in session_ids:
        record = Session(id=session_id, model="m@1").model_dump_json().ljust(100_000)
        await store.backend.insert_session(compute_session_key(session_id), record, 60, None, len(session_ids))
    tracemalloc.start()
    try:
        for session_id in session_ids:
            context = await store.get_and_renew_session(session_id)
            assert await store.get_and_renew_session(session_id) is context
        assert tracemalloc.get_traced_memory()[0] < 1_500_000  # of 4 MB read
    finally:
        tracemalloc.stop()
