"""Derives the key under which a session is stored. A session's id is a credential, so no store or backup holds it."""

import hashlib

LEGACY_ID_LENGTH = 32
"""Release 0.1.0 stored a session under its id, which has this length. A key is twice as long."""


class SessionKey(str):
    """A session's storage key. The store accepts it in place of the id, which a listed session does not have.

    Text from a client is a plain `str`, so a key that has leaked is hashed again and matches no session.
    """

    __slots__ = ()


def compute_session_key(session_id: str) -> SessionKey:
    """Return the SHA-256 digest of `session_id`, in hexadecimal. An id has 192 random bits, so it needs no salt."""
    if isinstance(session_id, SessionKey):
        return session_id
    # The prefix makes the key unrelated to a recording's code, which is a digest of the same id.
    return SessionKey(hashlib.sha256(f"session:{session_id}".encode()).hexdigest())
