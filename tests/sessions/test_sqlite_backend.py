"""The SQLite backend's migrations, and its behavior while another connection holds the write lock."""

import asyncio
import sqlite3
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
from filelock import FileLock

from gazeserve.errors import ServiceUnavailable
from gazeserve.schemas.records import Session, VisitorLease
from gazeserve.sessions.backends import sqlite, sqlite_database
from gazeserve.sessions.backends.sqlite import SqliteBackend
from gazeserve.sessions.backends.sqlite_database import SqliteDatabase
from gazeserve.sessions.backends.sqlite_migrations import MIGRATIONS
from gazeserve.sessions.session_keys import compute_session_key
from gazeserve.sessions.store import SessionStore

pytestmark = pytest.mark.anyio


def open_connection(state_directory):
    return closing(sqlite3.connect(state_directory / "sessions.sqlite3"))


async def test_backend_rejects_newer_schema_version(tmp_path):
    with open_connection(tmp_path) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(ServiceUnavailable, match="format 99"):
        SqliteBackend(tmp_path, timeout_s=1)


async def test_migration_from_schema_1_preserves_data(tmp_path):
    installation_record = '{"format": 1, "name": "hall", "screen": {}}'
    with open_connection(tmp_path) as connection, connection:
        connection.executescript(f"{MIGRATIONS[0]}; PRAGMA user_version = 1")
        connection.execute("INSERT INTO installations VALUES ('hall', ?)", [installation_record])
        connection.execute("""INSERT INTO sessions VALUES ('old', 60, 9e9, 'hall', '{"model": "m@1"}')""")
    for expected_header in (None, b"header"):  # the second start has no pending migration
        backend = SqliteBackend(tmp_path, timeout_s=1)
        store = SessionStore(backend, max_sessions=3, max_samples=3)
        assert (await store.get_and_renew_session("old")).installation.name == "hall"
        chunks = {"head": b"header"}
        assert await backend.compare_and_swap_attention_chunks("hall", installation_record, expected_header, chunks)
        await backend.close()


async def test_failed_migration_is_rolled_back(tmp_path):
    path = tmp_path / "migrated.sqlite3"
    with pytest.raises(ServiceUnavailable, match="syntax"):
        SqliteDatabase(path, ["CREATE TABLE a (x)", "CREATE TABLE b (x); invalid"], timeout_s=1)
    database = SqliteDatabase(path, ["CREATE TABLE a (x)", "CREATE TABLE b (y)"], timeout_s=1)
    assert await database.fetch_rows("SELECT x, y FROM a, b") == []
    await database.close()


async def test_locked_database_serves_reads_and_counts_failed_writes(tmp_path):
    failures = []
    backend = SqliteBackend(tmp_path, timeout_s=0)
    store = SessionStore(backend, max_sessions=3, max_samples=3, on_failure=lambda: failures.append(1))
    session = (await store.create_session(Session(model="m@1"))).session
    with open_connection(tmp_path) as blocking_connection:
        blocking_connection.execute("BEGIN EXCLUSIVE")
        assert (await store.get_and_renew_session(session.id)).session == session
        with pytest.raises(ServiceUnavailable):
            await store.create_session(Session(model="m@1"))
    assert failures == [1]
    await backend.close()


async def test_session_read_does_not_wait_for_renewal_write(tmp_path):
    backend = SqliteBackend(tmp_path, timeout_s=600)
    store = SessionStore(backend, max_sessions=3, max_samples=50)
    session = (await store.create_session(Session(model="m@1", ttl_s=1000))).session
    with open_connection(tmp_path) as blocking_connection:
        with blocking_connection:
            blocking_connection.execute("UPDATE sessions SET expires_s = expires_s - 500")
        (initial_expiry_s,) = blocking_connection.execute("SELECT expires_s FROM sessions").fetchone()
        blocking_connection.execute("BEGIN IMMEDIATE")
        async with asyncio.timeout(30):
            assert (await store.get_and_renew_session(session.id)).session == session
        blocking_connection.rollback()
        await backend.close()
        (renewed_expiry_s,) = blocking_connection.execute("SELECT expires_s FROM sessions").fetchone()
        assert renewed_expiry_s > initial_expiry_s + 400


async def test_session_with_expired_visitor_lease_is_readable_while_writes_fail(tmp_path):
    backend = SqliteBackend(tmp_path, timeout_s=0)
    store = SessionStore(backend, max_sessions=3, max_samples=3)
    session = Session(model="m@1", visitor_lease=VisitorLease(stream_id="closed", expires_at_s=1, visitors=[]))
    await backend.insert_session(
        compute_session_key(session.id), session.model_dump_json(), session.ttl_s, None, max_sessions=1
    )
    with open_connection(tmp_path) as blocking_connection:
        blocking_connection.execute("BEGIN IMMEDIATE")
        assert (await store.get_and_renew_session(session.id)).session.visitor_lease is None
        with pytest.raises(ServiceUnavailable):
            await store.update_session(session.id, lambda context: {})
    await backend.close()


async def test_session_in_use_does_not_expire_while_writes_fail(tmp_path, monkeypatch):
    now_s = 0
    monkeypatch.setattr(sqlite, "time", SimpleNamespace(time=lambda: now_s))
    backend = SqliteBackend(tmp_path, timeout_s=0)
    for session_id in ("used", "unused"):
        await backend.insert_session(session_id, "record", 100, None, max_sessions=2)
    with open_connection(tmp_path) as blocking_connection:
        blocking_connection.execute("BEGIN IMMEDIATE")
        for _ in range(5):
            now_s += 90
            assert await backend.get_and_renew_session("used") == ("record", None)
        with pytest.raises(ServiceUnavailable):
            await backend.delete_expired_sessions()
        blocking_connection.rollback()
        await backend.delete_expired_sessions()
        assert blocking_connection.execute("SELECT id, expires_s FROM sessions").fetchall() == [("used", 555)]
    await backend.close()


async def test_queued_write_waits_for_lock_only_until_its_deadline(tmp_path, monkeypatch):
    clock = SimpleNamespace(now_s=0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(sqlite_database, "time", clock)
    database = SqliteDatabase(tmp_path / "empty.sqlite3", [], timeout_s=2)
    all_submitted = threading.Event()

    def read_busy_timeout_ms(connection):
        all_submitted.wait()
        clock.now_s += 1.5
        return connection.execute("PRAGMA busy_timeout").fetchone()[0]

    writes = asyncio.gather(*(database.run_transaction(read_busy_timeout_ms) for _ in range(3)))
    asyncio.get_running_loop().call_soon(all_submitted.set)
    assert await writes == [2000, 500, 0]
    assert await database.fetch_rows("PRAGMA fullfsync") == [(1,)]
    await database.close()


async def test_write_and_checkpoint_wait_for_file_lock_of_another_process(tmp_path):
    database = SqliteDatabase(tmp_path / "shared.sqlite3", ["CREATE TABLE a (x)"], timeout_s=0)
    wal_path = tmp_path / "shared.sqlite3-wal"
    with FileLock(tmp_path / "shared.lock"):
        with pytest.raises(ServiceUnavailable, match=r"failed: database is locked$"):
            await database.execute_write("INSERT INTO a VALUES (1)")
        await database.truncate_wal()
        assert wal_path.stat().st_size > 0
    assert await database.execute_write("INSERT INTO a VALUES (1)")
    await database.truncate_wal()
    assert wal_path.stat().st_size == 0
    await database.close()
