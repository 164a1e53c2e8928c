"""The stores of release a39dd6d hold session ids, which the migration replaces by their hashes."""

import re
import shutil
from contextlib import closing

import pytest
from redis import Redis, ResponseError

from gazeserve.errors import NotFound
from gazeserve.sessions.backends.redis import RedisBackend
from gazeserve.sessions.backends.sqlite import SqliteBackend
from gazeserve.sessions.session_keys import compute_session_key
from gazeserve.sessions.store import SessionStore
from processes import RedisServer, wait_until
from released_data import FIXTURE_DIRECTORY, load_exchanges

pytestmark = pytest.mark.anyio


def list_released_sessions(store_name):
    return [exchange["response"] for name, exchange in load_exchanges(store_name).items() if name.endswith(".session")]


def find_stored_ids(directory, store_name):
    content = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
    return [session["id"] for session in list_released_sessions(store_name) if session["id"].encode() in content]


@pytest.fixture
def redis_server(tmp_path):
    shutil.copy(FIXTURE_DIRECTORY / "redis.rdb", tmp_path / "appendonly.aof")
    server = RedisServer(tmp_path)
    yield server
    server.stop()


async def test_sqlite_files_hold_no_id_after_start(tmp_path):
    shutil.copy(FIXTURE_DIRECTORY / "sessions.sqlite3", tmp_path)
    assert find_stored_ids(tmp_path, "sqlite")
    backend = SqliteBackend(tmp_path, timeout_s=30)
    assert not find_stored_ids(tmp_path, "sqlite")
    await backend.close()


async def test_redis_files_hold_no_id_after_cleanup(redis_server, tmp_path):
    assert find_stored_ids(tmp_path, "redis")
    backend = RedisBackend(redis_server.url, timeout_s=30)
    with closing(Redis.from_url(redis_server.url)) as client:
        client.config_set("rdbcompression", "no")
        await backend.delete_expired_sessions()
        expired_tombstones = dict.fromkeys(client.zrange("gazeserve:1:tombstones", 0, -1), 0)
        client.zadd("gazeserve:1:tombstones", expired_tombstones)
        await backend.delete_expired_sessions()
        wait_until(lambda: not client.info()["aof_rewrite_in_progress"])
        assert not [key for key in client.scan_iter() if re.search(rb":[\w-]{32}$", key)]
    wait_until(lambda: not list(tmp_path.rglob("appendonly.aof")))  # Redis unlinks the previous files in a thread
    assert not find_stored_ids(tmp_path, "redis")
    await backend.close()


async def test_commands_of_released_replica_fail_for_migrated_session(redis_server):
    store = SessionStore(RedisBackend(redis_server.url, timeout_s=30), max_sessions=100, max_samples=100)
    sessions = list_released_sessions("redis")
    with closing(Redis.from_url(redis_server.url)) as client:
        sample_counts = [client.llen(f"gazeserve:1:samples:{session['id']}") for session in sessions]
        for _ in range(2):
            await store.backend.delete_expired_sessions()
        for session, sample_count in zip(sessions, sample_counts, strict=True):
            with pytest.raises(ResponseError, match="WRONGTYPE"):
                client.hmget(f"gazeserve:1:session:{session['id']}", ["digest"])
            with pytest.raises(ResponseError, match="WRONGTYPE"):
                client.rpush(f"gazeserve:1:samples:{session['id']}", "sample")
            assert await store.count_samples(session["id"]) == sample_count
            await store.delete_session(session["id"])
    await store.backend.close()


async def test_full_redis_migrates_session_on_first_use(redis_server):
    store = SessionStore(RedisBackend(redis_server.url, timeout_s=30), max_sessions=100, max_samples=100)
    calibrated, deleted, *_ = list_released_sessions("redis")
    with closing(Redis.from_url(redis_server.url)) as client:
        expires_at_s = client.expiretime(f"gazeserve:1:session:{calibrated['id']}")
        client.config_set("maxmemory", 1)
        assert await store.backend.migrate_session(calibrated["id"])
        key = compute_session_key(calibrated["id"])
        assert client.expiretime(f"gazeserve:1:session:{key}") == pytest.approx(expires_at_s, abs=1)
    for session in list_released_sessions("redis")[2:]:
        assert (await store.get_and_renew_session(session["id"])).session.id == session["id"]
    assert await store.count_samples(calibrated["id"]) == calibrated["samples"]
    await store.delete_session(deleted["id"])
    for invalid_id in (deleted["id"], str(key)):
        with pytest.raises(NotFound):
            await store.get_and_renew_session(invalid_id)
    await store.backend.close()
