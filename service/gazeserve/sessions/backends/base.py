"""The interface that a database backend implements for `SessionStore`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Protocol

InsertResult = Literal["ok", "full", "no_installation"]
SessionRecords = tuple[str, str | None]
"""A session's serialized record, and its installation's if it has one."""

HEADER_CHUNK = "head"
"""The key of the attention chunk that every attention write compares and swaps."""
LEASE_MARGIN_DIVISOR = 20
MAX_LEASE_MARGIN_S = 60


def compute_lease_s(ttl_s: float) -> float:
    """Return a session's lifetime after a renewal: `ttl_s` plus a margin.

    A session is renewed only once the margin has elapsed. It therefore never expires early, and most frames cause no
    write.
    """
    return ttl_s + min(ttl_s / LEASE_MARGIN_DIVISOR, MAX_LEASE_MARGIN_S)


class StoreBackend(Protocol):
    """Stores records as opaque text.

    Every call is atomic, and raises `ServiceUnavailable` if the database cannot be reached or written.
    """

    poll_interval_s: float
    """How often an open stream reads its session for other processes' changes. 0 if a read without a change is free."""

    def set_failure_callback(self, callback: Callable[[], None]) -> None:
        """Register `callback`, which is called once for every failed database call."""

    async def insert_session(
        self, session_key: str, record: str, ttl_s: float, installation: str | None, max_sessions: int
    ) -> InsertResult:
        """Insert a session, unless `installation` does not exist or `max_sessions` unexpired sessions do."""

    async def migrate_session(self, session_id: str) -> bool:
        """Move a session that release 0.1.0 stored under its id to its key. Return whether that key may exist now."""

    async def get_and_renew_session(self, session_key: str) -> SessionRecords | None:
        """Renew a session and return its records, or return None if it is unknown or expired."""

    async def compare_and_swap_session(
        self, session_key: str, expected_record: str, new_record: str, drop_samples: bool, ttl_s: float | None = None
    ) -> bool:
        """Replace the record if it equals `expected_record`, and return whether it did.

        With `drop_samples`, a successful swap also deletes the session's samples. With `ttl_s`, it also sets the TTL.
        """

    async def delete_session(self, session_key: str) -> bool:
        """Delete a session with its samples, and return whether it existed."""

    async def append_sample(self, session_key: str, record: str, max_samples: int) -> int | None:
        """Append a sample and keep the newest `max_samples`. Return their count, or None if the session has ended."""

    async def read_samples(self, session_key: str) -> list[str]:
        """Return a session's sample records, oldest first."""

    async def count_samples(self, session_key: str) -> int:
        """Return a session's sample count."""

    async def read_installation_names(self) -> list[str]:
        """Return the names of all installations, in any order."""

    async def read_installation(self, name: str) -> str | None:
        """Return an installation's record, or None if it does not exist."""

    async def compare_and_swap_installation(self, name: str, expected_record: str | None, new_record: str) -> bool:
        """Replace the record if it equals `expected_record` (None for no record), and return whether it did."""

    async def delete_installation(self, name: str) -> bool:
        """Delete an installation with its sessions and attention chunks, and return whether it existed."""

    async def read_installation_sessions(self, name: str) -> list[str]:
        """Return the records of an installation's unexpired sessions, without renewing them."""

    async def read_attention_chunks(
        self, name: str, chunk_keys: Sequence[str]
    ) -> tuple[str, list[bytes | None]] | None:
        """Return an installation's record and one chunk (or None) per key, or None if it does not exist."""

    async def compare_and_swap_attention_chunks(
        self, name: str, expected_record: str, expected_header: bytes | None, chunks: Mapping[str, bytes]
    ) -> bool:
        """Write `chunks` if the installation's record and header chunk are as expected, and return whether it did."""

    async def delete_expired_sessions(self) -> None:
        """Delete all remaining data of expired sessions."""

    async def close(self) -> None:
        """Close the database connections."""
