"""The SQLite schema. Migration n upgrades version n - 1 to version n: append new migrations and never edit one."""

from gazeserve.sessions.session_keys import compute_session_key

MIGRATION_FUNCTIONS = (compute_session_key,)
MIGRATIONS = (
    """
    CREATE TABLE installations (name TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE sessions (
        id TEXT PRIMARY KEY,
        ttl_s REAL NOT NULL,
        expires_s REAL NOT NULL,
        installation TEXT REFERENCES installations ON DELETE CASCADE,
        record TEXT NOT NULL
    );
    CREATE INDEX sessions_by_expiry ON sessions (expires_s);
    CREATE INDEX sessions_by_installation ON sessions (installation);
    CREATE TABLE samples (
        position INTEGER PRIMARY KEY,
        session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
        record TEXT NOT NULL
    );
    CREATE INDEX samples_by_session ON samples (session, position)
    """,
    """
    CREATE TABLE totals (
        installation TEXT NOT NULL REFERENCES installations ON DELETE CASCADE,
        page TEXT NOT NULL,
        content BLOB NOT NULL,
        PRIMARY KEY (installation, page)
    )
    """,
    """
    PRAGMA defer_foreign_keys = ON;
    UPDATE samples SET session = compute_session_key(session);
    UPDATE sessions SET
        record = replace(record, json_quote(id), json_quote(compute_session_key(id))),
        id = compute_session_key(id)
    """,
)
