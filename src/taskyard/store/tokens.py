"""Store access tokens. Only the digests of their secrets are kept."""

from collections.abc import Iterable

import msgspec

from taskyard.model.access import Token
from taskyard.store.database import Connection, Store, to_json


def load(db: Connection) -> list[Token]:
    """Return all stored tokens."""
    return [msgspec.json.decode(record, type=Token) for (record,) in db.execute("SELECT record FROM tokens")]


def change(store: Store, removed: Iterable[str], added: Iterable[Token]) -> None:
    """Delete the tokens with these names and add the new ones, in one transaction."""
    with store.writing() as db:
        db.executemany("DELETE FROM tokens WHERE name = ?", [(name,) for name in removed])
        db.executemany("INSERT INTO tokens VALUES (?, ?)", [(token.name, to_json(token)) for token in added])
