"""The addresses of the servers that share a PostgreSQL database.

Each writes its own row, which is all that a standby ever writes.
"""

import time

import msgspec

from taskyard.store.database import Connection, to_json

_FORGET_SECONDS = 7 * 24 * 3600.0


def enrol(db: Connection, digest: str, addresses: list[str]) -> None:
    """Record a server's addresses under the digest of its token, and that it was seen now."""
    db.execute(
        "INSERT INTO servers VALUES (?, ?, ?)"
        " ON CONFLICT (digest) DO UPDATE SET addresses = excluded.addresses, seen_at = excluded.seen_at",
        (digest, to_json(addresses), time.time()),
    )


def addresses(db: Connection) -> dict[str, list[str]]:
    """Return the addresses of each server that was seen in the last week, by the digest of its token."""
    query = "SELECT digest, addresses FROM servers WHERE seen_at > ? ORDER BY digest"
    rows = db.execute(query, (time.time() - _FORGET_SECONDS,))
    return {digest: msgspec.json.decode(listed, type=list[str]) for digest, listed in rows}
