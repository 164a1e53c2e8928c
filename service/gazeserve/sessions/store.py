"""The typed store of sessions, calibration samples and installations, on top of a SQLite or Redis backend."""

import asyncio
from collections.abc import Callable
from weakref import WeakValueDictionary

from pydantic import ValidationError

from gazeserve.errors import Conflict, NotFound, ServiceUnavailable
from gazeserve.schemas.calibration import CalibrationSample
from gazeserve.schemas.records import Installation, Session, VersionedRecord
from gazeserve.sessions.backends.base import SessionRecords, StoreBackend
from gazeserve.sessions.context import SessionContext
from gazeserve.sessions.record_cache import RecordCache
from gazeserve.sessions.session_keys import SessionKey, compute_session_key
from gazeserve.sessions.updates import SessionUpdates, is_visitor_lease_expired, release_visitor_lease

SESSION_NOT_FOUND_MESSAGE = "The session is unknown or has expired. Create another with POST /v1/sessions."

_installation_cache: RecordCache[Installation] = RecordCache()


class StoredSample(VersionedRecord):
    """A calibration sample with its format version."""

    sample: CalibrationSample


class ChangeCounter:
    """Counts this process's writes to one session, and to any installation."""

    value = 0


class SessionStore:
    """Serializes records and updates them with optimistic concurrency control (compare-and-swap with retries).

    A session is stored under the hash of its id, which also replaces the id in its record. `on_failure` is called for
    every backend call that fails.
    """

    def __init__(
        self, backend: StoreBackend, max_sessions: int, max_samples: int, on_failure: Callable[[], None] = lambda: None
    ) -> None:
        self.backend = backend
        backend.set_failure_callback(on_failure)
        self._max_sessions = max_sessions
        self._max_samples = max_samples
        self._context_cache: RecordCache[tuple[SessionRecords, SessionContext]] = RecordCache()
        self._change_counters: WeakValueDictionary[str, ChangeCounter] = WeakValueDictionary()

    def watch_session(self, session_id: str) -> ChangeCounter:
        """Return the session's change counter, which is updated for as long as the caller keeps a reference to it."""
        return self._change_counters.setdefault(compute_session_key(session_id), ChangeCounter())

    async def create_session(self, session: Session) -> SessionContext:
        """Store a new session and return its context."""
        key = compute_session_key(session.id)
        result = await self.backend.insert_session(
            key, _serialize_session(session), session.ttl_s, session.installation, self._max_sessions
        )
        if result == "no_installation":
            raise build_installation_not_found_error(session.installation)
        if result == "full":
            raise ServiceUnavailable(
                f"The store has reached its limit of {self._max_sessions} sessions (GAZESERVE_MAX_SESSIONS)."
            )
        return await self.get_and_renew_session(session.id)

    async def get_and_renew_session(self, session_id: str, stream_id: str | None = None) -> SessionContext:
        """Return the session's context and renew its TTL. `stream_id` identifies the calling stream, if any."""
        _, context = await self._load_session(session_id, stream_id, is_read_only=True)
        return context

    async def require_session(self, session_id: str) -> None:
        """Renew the session without parsing it, or raise `NotFound`."""
        await self._read_records(session_id)

    async def update_session(
        self, session_id: str, compute_updates: Callable[[SessionContext], SessionUpdates], stream_id: str | None = None
    ) -> SessionContext:
        """Atomically replace the fields that `compute_updates` returns. It is called again after a write conflict."""
        while True:
            record, context = await self._load_session(session_id, stream_id)
            if updated_context := await self._try_update_session(record, context, compute_updates(context)):
                return updated_context

    async def delete_session(self, session_id: str) -> None:
        """Delete the session and its samples, or raise `NotFound`."""
        key = compute_session_key(session_id)
        await self.backend.migrate_session(session_id)
        is_deleted = await self.backend.delete_session(key)
        self._context_cache.discard(key)
        self._count_session_change(key)
        if not is_deleted:
            raise NotFound(SESSION_NOT_FOUND_MESSAGE)

    async def add_sample(self, session_id: str, sample: CalibrationSample) -> int:
        """Append `sample`, evicting the oldest beyond `max_samples`, and return the session's sample count."""
        record = StoredSample(sample=sample).model_dump_json()
        sample_count = await self.backend.append_sample(compute_session_key(session_id), record, self._max_samples)
        if sample_count is None:
            raise NotFound(SESSION_NOT_FOUND_MESSAGE)
        return sample_count

    async def get_samples(self, session_id: str) -> list[CalibrationSample]:
        """Return the session's samples, oldest first."""
        records = await self.backend.read_samples(compute_session_key(session_id))
        return await asyncio.to_thread(lambda: [_parse_record(StoredSample, record).sample for record in records])

    async def count_samples(self, session_id: str) -> int:
        """Return the session's sample count, which is 0 for an unknown session."""
        return await self.backend.count_samples(compute_session_key(session_id))

    async def get_installation(self, name: str) -> Installation:
        """Return the installation, or raise `NotFound`."""
        record = await self.backend.read_installation(name)
        if record is None:
            raise build_installation_not_found_error(name)
        return parse_installation(record)

    async def put_installation(
        self, name: str, build_installation: Callable[[Installation | None], Installation]
    ) -> Installation:
        """Atomically create or replace an installation.

        `build_installation` receives the current installation or None, and is called again after a write conflict.
        """
        while True:
            record = await self.backend.read_installation(name)
            installation = build_installation(parse_installation(record) if record else None)
            if await self.backend.compare_and_swap_installation(name, record, installation.model_dump_json()):
                self._count_installation_change()
                return installation

    async def delete_installation(self, name: str) -> None:
        """Delete the installation with its sessions and attention data, or raise `NotFound`."""
        if not await self.backend.delete_installation(name):
            raise build_installation_not_found_error(name)
        self._count_installation_change()

    async def list_installation_sessions(self, name: str) -> list[Session]:
        """Return the installation's unexpired sessions without renewing them. Each `id` is a `SessionKey`."""
        records = await self.backend.read_installation_sessions(name)
        sessions = await asyncio.to_thread(lambda: [_parse_record(Session, record) for record in records])
        return [session.model_copy(update={"id": SessionKey(session.id)}) for session in sessions]

    def _count_session_change(self, key: SessionKey) -> None:
        if counter := self._change_counters.get(key):
            counter.value += 1

    def _count_installation_change(self) -> None:
        for counter in self._change_counters.values():
            counter.value += 1

    async def _try_update_session(
        self, expected_record: str, context: SessionContext, updates: SessionUpdates
    ) -> SessionContext | None:
        """Return the updated context, or None if the stored record is no longer `expected_record`."""
        session = context.session.model_copy(update=updates)
        drop_samples = "sample_generation" in updates
        key = compute_session_key(session.id)
        is_swapped = await self.backend.compare_and_swap_session(
            key, expected_record, _serialize_session(session), drop_samples, updates.get("ttl_s")
        )
        if not is_swapped:
            return None
        self._count_session_change(key)
        return SessionContext(session, context.installation)

    async def _read_records(self, session_id: str) -> SessionRecords:
        key = compute_session_key(session_id)
        records = await self.backend.get_and_renew_session(key)
        if records is None and await self.backend.migrate_session(session_id):
            records = await self.backend.get_and_renew_session(key)
        if records is None:
            raise NotFound(SESSION_NOT_FOUND_MESSAGE)
        return records

    async def _load_session(
        self, session_id: str, stream_id: str | None, is_read_only: bool = False
    ) -> tuple[str, SessionContext]:
        """Return the session's serialized record and context.

        An expired visitor lease is released first, so that no reader gets the calibration of a visitor who has left.
        With `is_read_only`, a release that cannot be stored applies to the returned context only.
        """
        while True:
            records = await self._read_records(session_id)
            session_record, _ = records
            context = self._parse_context(session_id, records)
            if not is_visitor_lease_expired(context, stream_id):
                return session_record, context
            updates = release_visitor_lease(context)
            try:
                await self._try_update_session(session_record, context, updates)
            except ServiceUnavailable:
                if not is_read_only:
                    raise
                return session_record, SessionContext(context.session.model_copy(update=updates), context.installation)

    def _parse_context(self, session_id: str, records: SessionRecords) -> SessionContext:
        """Return the context of `records`. Each session's latest is cached, since a calibration is slow to parse."""
        key = compute_session_key(session_id)
        if (entry := self._context_cache.get(key)) and entry[0] == records and entry[1].session.id == session_id:
            return entry[1]
        session_record, installation_record = records
        installation = parse_installation(installation_record) if installation_record else None
        session = _parse_record(Session, session_record).model_copy(update={"id": session_id})
        context = SessionContext(session, installation)
        self._context_cache.put(key, (records, context), *records)
        return context


def build_installation_not_found_error(name: str | None) -> NotFound:
    """Return the error to raise when installation `name` does not exist."""
    return NotFound(f"There is no installation named {name!r}. Create it with PUT /v1/installations/{{name}}.")


def parse_installation(record: str) -> Installation:
    """Parse a serialized installation. Raises `Conflict` if its format is unsupported."""
    if (installation := _installation_cache.get(record)) is None:
        installation = _parse_record(Installation, record)
        _installation_cache.put(record, installation, record)
    return installation


def _serialize_session(session: Session) -> str:
    return session.model_copy(update={"id": compute_session_key(session.id)}).model_dump_json()


def _parse_record[RecordT: VersionedRecord](record_type: type[RecordT], record: str) -> RecordT:
    try:
        return record_type.model_validate_json(record)
    except ValidationError:
        raise Conflict(
            f"This release cannot read the {record_type.__name__} record, which another release wrote."
            " Delete it and create it again."
        ) from None
