"""The Redis backend, which replicas share. Each operation runs atomically inside Redis, in redis.lua."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any, override

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ReadOnlyError, RedisError, ResponseError

from gazeserve.errors import InvalidInput, ServiceUnavailable
from gazeserve.sessions.backends.base import (
    HEADER_CHUNK,
    InsertResult,
    SessionRecords,
    StoreBackend,
    compute_lease_s,
)
from gazeserve.sessions.record_cache import RecordCache
from gazeserve.sessions.session_keys import LEGACY_ID_LENGTH, SessionKey, compute_session_key

MAX_CONNECTIONS = 32
NOT_MODIFIED = 1  # the script's response when the caller's cached records are current
UNCACHED_DIGESTS = b"none"  # matches no stored digest


def _compute_ttl_and_lease_ms(ttl_s: float) -> tuple[int, int]:
    return round(ttl_s * 1000), round(compute_lease_s(ttl_s) * 1000)


class RedisBackend(StoreBackend):
    """Stores records in the Redis at `url`. A call fails after `timeout_s` and is retried only after `READONLY`."""

    poll_interval_s = 0.5

    def __init__(self, url: str, timeout_s: float) -> None:
        try:
            pool = BlockingConnectionPool.from_url(
                url,
                max_connections=MAX_CONNECTIONS,
                socket_timeout=None,  # `_run_script` applies one timeout to the whole call
                # Appending a sample is not idempotent, but a demoted primary has written nothing. The retry reconnects,
                # and so reaches the new primary behind the same address.
                retry=Retry(NoBackoff(), 1, supported_errors=(ReadOnlyError,)),
            )
        except ValueError:
            raise InvalidInput("GAZESERVE_REDIS_URL is malformed. Percent-encode its password.") from None
        self._redis = Redis.from_pool(pool)
        self._script = self._redis.register_script(files(__package__).joinpath("redis.lua").read_text())
        self._timeout_s = timeout_s
        self._on_failure: Callable[[], None] = lambda: None
        self._session_cache: RecordCache[tuple[bytes, SessionRecords]] = RecordCache()
        """Each session's digests and records."""

    @override
    def set_failure_callback(self, callback: Callable[[], None]) -> None:
        self._on_failure = callback

    @override
    async def insert_session(
        self, session_key: str, record: str, ttl_s: float, installation: str | None, max_sessions: int
    ) -> InsertResult:
        ttl_ms, lease_ms = _compute_ttl_and_lease_ms(ttl_s)
        result = await self._run_script(
            "insert_session", session_key, record, ttl_ms, lease_ms, installation or "", max_sessions
        )
        return result.decode()

    @override
    async def migrate_session(self, session_id: str) -> bool:
        if len(session_id) != LEGACY_ID_LENGTH or isinstance(session_id, SessionKey):
            return False
        return bool(await self._run_script("migrate_session", session_id, compute_session_key(session_id)))

    @override
    async def get_and_renew_session(self, session_key: str) -> SessionRecords | None:
        cached_digests, cached_records = self._session_cache.get(session_key) or (UNCACHED_DIGESTS, None)
        response = await self._run_script("get_and_renew_session", session_key, cached_digests)
        if response == NOT_MODIFIED:
            return cached_records
        self._session_cache.discard(session_key)
        if response is None:
            return None
        digests, session_record, installation_record = response
        records = (session_record.decode(), installation_record.decode() or None)
        self._session_cache.put(session_key, (digests, records), *records)
        return records

    @override
    async def compare_and_swap_session(
        self, session_key: str, expected_record: str, new_record: str, drop_samples: bool, ttl_s: float | None = None
    ) -> bool:
        durations_ms = _compute_ttl_and_lease_ms(ttl_s) if ttl_s else ()
        return bool(
            await self._run_script(
                "compare_and_swap_session", session_key, expected_record, new_record, int(drop_samples), *durations_ms
            )
        )

    @override
    async def delete_session(self, session_key: str) -> bool:
        return bool(await self._run_script("delete_session", session_key))

    @override
    async def append_sample(self, session_key: str, record: str, max_samples: int) -> int | None:
        return await self._run_script("append_sample", session_key, record, max_samples)

    @override
    async def read_samples(self, session_key: str) -> list[str]:
        return [record.decode() for record in await self._run_script("read_samples", session_key)]

    @override
    async def count_samples(self, session_key: str) -> int:
        return await self._run_script("count_samples", session_key)

    @override
    async def read_installation_names(self) -> list[str]:
        return [name.decode() for name in await self._run_script("read_installation_names")]

    @override
    async def read_installation(self, name: str) -> str | None:
        record = await self._run_script("read_installation", name)
        return record.decode() if record else None

    @override
    async def compare_and_swap_installation(self, name: str, expected_record: str | None, new_record: str) -> bool:
        return bool(await self._run_script("compare_and_swap_installation", name, expected_record or "", new_record))

    @override
    async def delete_installation(self, name: str) -> bool:
        return bool(await self._run_script("delete_installation", name))

    @override
    async def read_installation_sessions(self, name: str) -> list[str]:
        return [record.decode() for record in await self._run_script("read_installation_sessions", name)]

    @override
    async def read_attention_chunks(
        self, name: str, chunk_keys: Sequence[str]
    ) -> tuple[str, list[bytes | None]] | None:
        response = await self._run_script("read_attention_chunks", name, *chunk_keys)
        if response is None:
            return None
        record, chunks = response
        return record.decode(), chunks

    @override
    async def compare_and_swap_attention_chunks(
        self, name: str, expected_record: str, expected_header: bytes | None, chunks: Mapping[str, bytes]
    ) -> bool:
        arguments: list[str | bytes] = [name, expected_record, HEADER_CHUNK, expected_header or b""]
        for key, chunk in chunks.items():
            arguments += [key, chunk]
        return bool(await self._run_script("compare_and_swap_attention_chunks", *arguments))

    @override
    async def delete_expired_sessions(self) -> None:
        await self._run_script("delete_expired_sessions")
        await self._migrate_legacy_sessions()

    @override
    async def close(self) -> None:
        await self._redis.aclose()

    async def _migrate_legacy_sessions(self) -> None:
        """Migrate the sessions that no request has. It recurs, since an old backup can be restored at any time."""
        legacy_pattern = "?" * LEGACY_ID_LENGTH
        cursor = b"0"
        while True:
            cursor, members_and_scores = await self._run_script("scan_sessions", cursor, legacy_pattern)
            for session_id in members_and_scores[::2]:
                await self.migrate_session(session_id.decode())
            if cursor == b"0":
                break
        if await self._run_script("delete_expired_tombstones"):
            # The append-only file has the ids until it is rewritten. A hosted Redis may not allow this command.
            with suppress(RedisError, TimeoutError):
                await asyncio.wait_for(self._redis.bgrewriteaof(), self._timeout_s)

    async def _run_script(self, operation: str, *arguments: str | bytes | int) -> Any:
        try:
            async with asyncio.timeout(self._timeout_s):
                return await self._script(args=[operation, *arguments])
        except TimeoutError as error:
            self._on_failure()
            raise ServiceUnavailable(
                f"The session store (Redis) did not respond within {self._timeout_s:g} s (GAZESERVE_STORE_TIMEOUT_S)."
            ) from error
        except RedisError as error:
            self._on_failure()
            # The text of a connection error has Redis's address, which is for the log only.
            cause = error if isinstance(error, ResponseError) else type(error).__name__
            raise ServiceUnavailable(f"The session store (Redis) failed: {cause}") from error
