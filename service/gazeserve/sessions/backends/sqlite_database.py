"""Non-blocking access to a SQLite database from an event loop, and its schema migration."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gazeserve.errors import ServiceUnavailable

LOCK_POLL_INTERVAL_S = 0.002


class SqliteDatabase:
    """A database in WAL mode with one reader thread and one writer thread, so that reads never wait for a write.

    Every write and checkpoint holds a file lock. Before SQLite 3.51.3, a checkpoint that overlaps another connection's
    write can lose committed pages (the WAL-reset bug). `functions` are made available to the migrations by name.
    """

    def __init__(
        self, path: Path, migrations: Sequence[str], timeout_s: float, functions: Sequence[Callable[[str], str]] = ()
    ) -> None:
        self._file_lock = FileLock(path.with_suffix(".lock"))
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # The file lock is also needed because the switch to WAL mode ignores SQLite's busy timeout.
            with self._file_lock, ExitStack() as error_cleanup:
                path.touch(mode=0o600)
                self._write_connection = _open_connection(path, timeout_s, error_cleanup)
                for function in functions:
                    self._write_connection.create_function(function.__name__, 1, function)
                _apply_migrations(self._write_connection, migrations)
                self._read_connection = _open_connection(path, timeout_s, error_cleanup)
                self._version_connection = _open_connection(path, timeout_s, error_cleanup)
                self._version_connection.execute("PRAGMA busy_timeout = 0")
                error_cleanup.pop_all()
        except (OSError, sqlite3.Error) as error:
            raise ServiceUnavailable(f"Cannot open the store {path} (see GAZESERVE_STATE_DIR): {error}") from error
        self._timeout_s = timeout_s
        self._read_executor = ThreadPoolExecutor(1, "sqlite-read")
        self._write_executor = ThreadPoolExecutor(1, "sqlite-write")
        self.on_failure: Callable[[], None] = lambda: None

    def get_data_version(self) -> int | None:
        """Return a number that changes with every commit by any process, or None if reading it would block.

        It is safe on the event loop: in WAL mode it reads shared memory and does not wait for writers.
        """
        try:
            [(data_version,)] = self._version_connection.execute("PRAGMA data_version").fetchall()
        except sqlite3.DatabaseError:
            return None
        return data_version

    async def fetch_rows(self, query: str, *values: object) -> list[Any]:
        """Run `query` on the reader thread and return all rows."""
        return await self._run_in_executor(
            self._read_executor, lambda: self._read_connection.execute(query, values).fetchall()
        )

    async def execute_write(self, statement: str, *values: object) -> bool:
        """Run `statement` in its own transaction and return whether any row changed."""
        return await self.run_transaction(lambda connection: connection.execute(statement, values).rowcount > 0)

    async def run_transaction[ResultT](self, operation: Callable[[sqlite3.Connection], ResultT]) -> ResultT:
        """Run `operation` in a write transaction on the writer thread. An exception rolls the transaction back."""

        def run_and_commit() -> ResultT:
            with self._write_connection:
                self._write_connection.execute("BEGIN IMMEDIATE")
                return operation(self._write_connection)

        return await self._run_on_writer(run_and_commit)

    async def truncate_wal(self) -> None:
        """Checkpoint and truncate the write-ahead log, which otherwise retains deleted rows.

        A failure is ignored, because the periodic deletion of expired sessions calls this again.
        """
        statement = "PRAGMA wal_checkpoint(TRUNCATE)"
        with suppress(ServiceUnavailable):
            await self._run_on_writer(lambda: self._write_connection.execute(statement).fetchall())

    async def close(self) -> None:
        """Close the connections after their queued operations, and stop both threads."""
        self._version_connection.close()
        await self._run_in_executor(self._read_executor, self._read_connection.close)
        self._read_executor.shutdown()
        await self._run_in_executor(self._write_executor, self._write_connection.close)
        self._write_executor.shutdown()

    async def _run_on_writer[ResultT](self, operation: Callable[[], ResultT]) -> ResultT:
        """Run `operation` on the writer thread. Its time in the queue counts against its wait for the lock."""
        deadline_s = time.monotonic() + self._timeout_s

        def run_within_deadline() -> ResultT:
            try:
                with self._file_lock.acquire(max(0, deadline_s - time.monotonic()), LOCK_POLL_INTERVAL_S):
                    remaining_ms = max(0, round((deadline_s - time.monotonic()) * 1000))
                    self._write_connection.execute(f"PRAGMA busy_timeout = {remaining_ms}")
                    return operation()
            except OSError as error:  # Its text has the lock's path, which is for the log only.
                cause = "database is locked" if isinstance(error, Timeout) else error.strerror
                raise sqlite3.OperationalError(cause) from error

        return await self._run_in_executor(self._write_executor, run_within_deadline)

    async def _run_in_executor[ResultT](
        self, executor: ThreadPoolExecutor, operation: Callable[[], ResultT]
    ) -> ResultT:
        try:
            return await asyncio.get_running_loop().run_in_executor(executor, operation)
        except sqlite3.DatabaseError as error:
            self.on_failure()
            raise ServiceUnavailable(f"The session store (SQLite) failed: {error}") from error


def _open_connection(path: Path, timeout_s: float, error_cleanup: ExitStack) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=timeout_s, isolation_level=None, check_same_thread=False)
    error_cleanup.callback(connection.close)
    connection.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;"
        " PRAGMA fullfsync = ON"  # On macOS, a plain fsync leaves data in the drive's cache.
    )
    return connection


def _apply_migrations(connection: sqlite3.Connection, migrations: Sequence[str]) -> None:
    """Apply each pending migration in its own transaction, so that an interrupted upgrade resumes at the next start."""
    (current_version,) = connection.execute("PRAGMA user_version").fetchone()
    if current_version > len(migrations):
        raise sqlite3.DatabaseError(
            f"the database has format {current_version}, but this release supports formats up to {len(migrations)}"
        )
    for version, migration in enumerate(migrations[current_version:], start=current_version + 1):
        with connection:
            connection.executescript(f"BEGIN IMMEDIATE; {migration}; PRAGMA user_version = {version}; COMMIT")
    if 0 < current_version < len(migrations):
        # Removes what the migrations replaced from the file. It needs free space, and the upgrade is valid without it.
        with suppress(sqlite3.OperationalError):
            connection.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
