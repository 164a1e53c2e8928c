"""The embedded SQLite backend, which the processes of one machine share."""

import asyncio
import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple, override

from gazeserve.errors import ServiceUnavailable
from gazeserve.sessions.backends.base import (
    HEADER_CHUNK,
    InsertResult,
    SessionRecords,
    StoreBackend,
    compute_lease_s,
)
from gazeserve.sessions.backends.sqlite_database import SqliteDatabase
from gazeserve.sessions.backends.sqlite_migrations import MIGRATION_FUNCTIONS, MIGRATIONS
from gazeserve.sessions.record_cache import RecordCache

UNEXPIRED_SESSION_CONDITION = "id = ? AND expires_s > ?"
RENEWAL_RETRY_INTERVAL_S = 1
COUNT_SAMPLES_QUERY = "SELECT count(*) FROM samples WHERE session = ?"


class _SessionRow(NamedTuple):
    session_record: str
    installation_record: str | None
    ttl_s: float
    expires_at_s: float


class SqliteBackend(StoreBackend):
    """Stores records in a SQLite file in `state_directory`. `timeout_s` is SQLite's busy timeout."""

    poll_interval_s = 0.0

    def __init__(self, state_directory: Path, timeout_s: float) -> None:
        self._database = SqliteDatabase(
            state_directory / "sessions.sqlite3", MIGRATIONS, timeout_s, MIGRATION_FUNCTIONS
        )
        self._session_cache: RecordCache[_SessionRow] = RecordCache()
        self._cached_data_version: int | None = None
        self._unsaved_renewals: dict[tuple[str, float], float] = {}
        """Expiry times by session key and TTL. They apply in this process even while the disk is full."""
        self._renewal_task: asyncio.Task[None] | None = None

    @override
    def set_failure_callback(self, callback: Callable[[], None]) -> None:
        self._database.on_failure = callback

    @override
    async def insert_session(
        self, session_key: str, record: str, ttl_s: float, installation: str | None, max_sessions: int
    ) -> InsertResult:
        def insert_row(connection: Connection) -> InsertResult:
            now_s = time.time()
            installation_query = "SELECT 1 FROM installations WHERE name = ?"
            if installation and not connection.execute(installation_query, [installation]).fetchone():
                return "no_installation"
            count_query = "SELECT count(*) FROM sessions WHERE expires_s > ?"
            (session_count,) = connection.execute(count_query, [now_s]).fetchone()
            if session_count >= max_sessions:
                return "full"
            row = (session_key, ttl_s, now_s + compute_lease_s(ttl_s), installation, record)
            connection.execute("INSERT INTO sessions VALUES (?, ?, ?, ?, ?)", row)
            return "ok"

        return await self._database.run_transaction(insert_row)

    @override
    async def migrate_session(self, session_id: str) -> bool:
        return False  # a schema migration has moved them all

    @override
    async def get_and_renew_session(self, session_key: str) -> SessionRecords | None:
        now_s = time.time()
        row = await self._get_session_row(session_key)
        if row is None:
            return None
        expires_at_s = max(row.expires_at_s, self._unsaved_renewals.get((session_key, row.ttl_s), 0))
        if expires_at_s <= now_s:
            return None
        if expires_at_s < now_s + row.ttl_s:
            # The renewal is saved in the background, so that a slow or full disk does not delay frames.
            self._unsaved_renewals[session_key, row.ttl_s] = now_s + compute_lease_s(row.ttl_s)
            if self._renewal_task is None or self._renewal_task.done():
                self._renewal_task = asyncio.create_task(self._save_renewals_with_retries())
        return row.session_record, row.installation_record

    @override
    async def compare_and_swap_session(
        self, session_key: str, expected_record: str, new_record: str, drop_samples: bool, ttl_s: float | None = None
    ) -> bool:
        def swap_record(connection: Connection) -> bool:
            statement = "UPDATE sessions SET record = ? WHERE id = ? AND record = ?"
            is_swapped = connection.execute(statement, (new_record, session_key, expected_record)).rowcount > 0
            if is_swapped and drop_samples:
                connection.execute("DELETE FROM samples WHERE session = ?", [session_key])
            if is_swapped and ttl_s:
                statement = "UPDATE sessions SET ttl_s = ?, expires_s = ? WHERE id = ?"
                connection.execute(statement, (ttl_s, time.time() + compute_lease_s(ttl_s), session_key))
            return is_swapped

        return await self._database.run_transaction(swap_record)

    @override
    async def delete_session(self, session_key: str) -> bool:
        await self._save_renewals()
        statement = f"DELETE FROM sessions WHERE {UNEXPIRED_SESSION_CONDITION}"
        return await self._delete_and_truncate_wal(statement, session_key, time.time())

    @override
    async def append_sample(self, session_key: str, record: str, max_samples: int) -> int | None:
        def insert_row(connection: Connection) -> int | None:
            cursor = connection.execute(
                f"INSERT INTO samples (session, record) SELECT id, ? FROM sessions WHERE {UNEXPIRED_SESSION_CONDITION}",
                (record, session_key, time.time()),
            )
            if not cursor.rowcount:
                return None
            excess_query = "SELECT position FROM samples WHERE session = ? ORDER BY position DESC LIMIT -1 OFFSET ?"
            connection.execute(f"DELETE FROM samples WHERE position IN ({excess_query})", (session_key, max_samples))
            (sample_count,) = connection.execute(COUNT_SAMPLES_QUERY, [session_key]).fetchone()
            return sample_count

        await self._save_renewals()
        return await self._database.run_transaction(insert_row)

    @override
    async def read_samples(self, session_key: str) -> list[str]:
        return await self._fetch_records("SELECT record FROM samples WHERE session = ? ORDER BY position", session_key)

    @override
    async def count_samples(self, session_key: str) -> int:
        [(sample_count,)] = await self._database.fetch_rows(COUNT_SAMPLES_QUERY, session_key)
        return sample_count

    @override
    async def read_installation_names(self) -> list[str]:
        return await self._fetch_records("SELECT name FROM installations")

    @override
    async def read_installation(self, name: str) -> str | None:
        records = await self._fetch_records("SELECT record FROM installations WHERE name = ?", name)
        return records[0] if records else None

    @override
    async def compare_and_swap_installation(self, name: str, expected_record: str | None, new_record: str) -> bool:
        if expected_record is None:
            statement = "INSERT OR IGNORE INTO installations VALUES (?, ?)"
            return await self._database.execute_write(statement, name, new_record)
        statement = "UPDATE installations SET record = ? WHERE name = ? AND record = ?"
        return await self._database.execute_write(statement, new_record, name, expected_record)

    @override
    async def delete_installation(self, name: str) -> bool:
        return await self._delete_and_truncate_wal("DELETE FROM installations WHERE name = ?", name)

    @override
    async def read_installation_sessions(self, name: str) -> list[str]:
        query = "SELECT record FROM sessions WHERE installation = ? AND expires_s > ?"
        return await self._fetch_records(query, name, time.time())

    @override
    async def read_attention_chunks(
        self, name: str, chunk_keys: Sequence[str]
    ) -> tuple[str, list[bytes | None]] | None:
        # One statement reads one snapshot. The installation's record is the row with a NULL key.
        query = (
            "SELECT NULL, record FROM installations WHERE name = ? UNION ALL SELECT page, content FROM totals"
            " WHERE installation = ? AND page IN (SELECT value FROM json_each(?))"
        )
        values_by_key = dict(await self._database.fetch_rows(query, name, name, json.dumps(chunk_keys)))
        if not values_by_key:
            return None
        return values_by_key[None], [values_by_key.get(key) for key in chunk_keys]

    @override
    async def compare_and_swap_attention_chunks(
        self, name: str, expected_record: str, expected_header: bytes | None, chunks: Mapping[str, bytes]
    ) -> bool:
        def swap_chunks(connection: Connection) -> bool:
            current_row = connection.execute(
                "SELECT record, content FROM installations LEFT JOIN totals ON installation = name AND page = ?"
                " WHERE name = ?",
                (HEADER_CHUNK, name),
            ).fetchone()
            if current_row != (expected_record, expected_header):
                return False
            rows = [(name, key, chunk) for key, chunk in chunks.items()]
            connection.executemany("REPLACE INTO totals VALUES (?, ?, ?)", rows)
            return True

        return await self._database.run_transaction(swap_chunks)

    @override
    async def delete_expired_sessions(self) -> None:
        await self._save_renewals()
        await self._database.execute_write("DELETE FROM sessions WHERE expires_s <= ?", time.time())
        await self._database.truncate_wal()

    @override
    async def close(self) -> None:
        if self._renewal_task:
            self._renewal_task.cancel()
        with suppress(ServiceUnavailable):
            await self._save_renewals()
        await self._database.close()

    async def _save_renewals_with_retries(self) -> None:
        while self._unsaved_renewals:
            try:
                await self._save_renewals()
            except ServiceUnavailable:
                await asyncio.sleep(RENEWAL_RETRY_INTERVAL_S)

    async def _save_renewals(self) -> None:
        if not (renewals := dict(self._unsaved_renewals)):
            return
        statement = "UPDATE sessions SET expires_s = max(expires_s, ?) WHERE id = ? AND ttl_s = ?"
        rows = [(expires_at_s, *key) for key, expires_at_s in renewals.items()]
        await self._database.run_transaction(lambda connection: connection.executemany(statement, rows).rowcount)
        self._unsaved_renewals = dict(self._unsaved_renewals.items() - renewals.items())

    async def _delete_and_truncate_wal(self, statement: str, *values: object) -> bool:
        is_deleted = await self._database.execute_write(statement, *values)
        if is_deleted:
            await self._database.truncate_wal()
        return is_deleted

    async def _get_session_row(self, session_key: str) -> _SessionRow | None:
        """Return the session's row from a cache that every commit, by any process, invalidates."""
        data_version = self._database.get_data_version()
        if data_version is None or data_version != self._cached_data_version:
            self._session_cache = RecordCache()
            self._cached_data_version = data_version
        # If the cache is replaced during the await below, this older read must not populate its replacement.
        cache = self._session_cache
        if (row := cache.get(session_key)) is None:
            rows = await self._database.fetch_rows(
                "SELECT sessions.record, installations.record, ttl_s, expires_s"
                " FROM sessions LEFT JOIN installations ON name = installation WHERE id = ?",
                session_key,
            )
            if not rows:
                return None
            row = _SessionRow(*rows[0])
            cache.put(session_key, row, row.session_record, row.installation_record)
        return row

    async def _fetch_records(self, query: str, *values: object) -> list[str]:
        return [record for (record,) in await self._database.fetch_rows(query, *values)]
