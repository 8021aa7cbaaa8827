"""Store what a job runs: its specification, recipe, environment and items. The core never sees these."""

import hashlib
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import msgpack

from taskyard.model.command.items import PAGE_ITEMS, pages_of
from taskyard.model.command.paging import with_listed
from taskyard.model.command.placeholders import compile_job, computed_items, has_computed_items
from taskyard.model.command.recipe import Recipe
from taskyard.model.command.spec import JobSpec
from taskyard.model.text import decode_json, encode_json, to_bytes
from taskyard.store import serials
from taskyard.store.database import Connection

_RULE_PAGE = -1  # the only page of a job whose items are computed. It holds the JSON of what they follow from


class Command(msgspec.Struct):
    """A submission, encoded for the store."""

    spec: str  # JSON, without the environment and the items
    recipe: bytes  # MessagePack
    environment: bytes  # MessagePack; stored once for all jobs that have the same
    items: Sequence[bytes]
    item_rule: bytes | None = None  # the content of `_RULE_PAGE`


def encode(spec: JobSpec) -> Command:
    """Compile a submission, and encode it for `save`."""
    recipe, items = compile_job(spec)
    variables = [(to_bytes(name), to_bytes(value)) for name, value in (spec.base_env | spec.env).items()]
    bare = msgspec.structs.replace(
        with_listed(spec, []),
        base_env={},
        env={},
        process=None,
        environment=spec.environment and msgspec.structs.replace(spec.environment, files=b""),
        notify=[],
        # The setup may hold secrets, as `env` may.
        python=spec.python and msgspec.structs.replace(spec.python, setup=b"", checksums=b""),
        service=spec.service and msgspec.structs.replace(spec.service, function=b""),
    )
    rule = (
        encode_json(JobSpec(grid=spec.grid, array=spec.array, batch=spec.batch)) if has_computed_items(spec) else None
    )
    return Command(encode_json(bare).decode(), msgpack.encode(recipe), msgpack.encode(variables), items, rule)


def add_notices(command: Command, notices: list[str]) -> None:
    """Add to the notices that are kept in an encoded submission."""
    spec = decode_json(command.spec, JobSpec)
    spec.notices = [*(spec.notices or ()), *notices]
    command.spec = encode_json(spec).decode()


def save(db: Connection, job: int, command: Command) -> None:
    """Insert the rows that hold a new job's command."""
    digest = hashlib.sha256(command.environment).digest()
    db.execute("INSERT INTO environments VALUES (?, ?) ON CONFLICT DO NOTHING", (digest, command.environment))
    db.execute("INSERT INTO commands VALUES (?, ?, ?, ?)", (job, digest, command.spec, command.recipe))
    db.executemany("INSERT INTO items VALUES (?, ?, ?)", ((job, *page) for page in enumerate(pages_of(command.items))))
    if command.item_rule:
        db.execute("INSERT INTO items VALUES (?, ?, ?)", (job, _RULE_PAGE, command.item_rule))


def spec_of_job(db: Connection, job: int) -> JobSpec:
    """Load a job's specification, which lacks its environment and items."""
    return decode_json(db.execute("SELECT spec FROM commands WHERE job = ?", (job,)).fetchone()[0], JobSpec)


def recipe_of_job(db: Connection, job: int) -> Recipe:
    """Load a job's recipe, with its environment."""
    recipe, variables = db.execute(
        "SELECT recipe, variables FROM commands JOIN environments ON digest = environment WHERE job = ?", (job,)
    ).fetchone()
    decoded = msgpack.decode(recipe, type=Recipe)
    decoded.env = msgpack.decode(variables, type=list[tuple[bytes, bytes]])
    if decoded.task_variables or decoded.output or decoded.error:
        decoded.first_serial = serials.first_of(db, job)
    return decoded


def item_pages(db: Connection, job: int, first: int, enough_bytes: int) -> list[bytes]:
    """Load a job's pages of lines or rows from this one on, until they are `enough_bytes` or there are no more."""
    pages: list[bytes] = []
    query = "SELECT items FROM items WHERE job = ? AND page = ?"
    while enough_bytes > 0 and (row := db.execute(query, (job, first + len(pages))).fetchone()):
        pages.append(row[0])
        enough_bytes -= len(row[0])
    return pages


def items_at(db: Connection, job: int, positions: Iterable[int]) -> list[bytes]:
    """Load the items of the tasks at these positions. The result is empty for a job that has no items."""
    found, loaded, items = [], -1, []
    for position in (rest := iter(positions)):
        page, at = divmod(position, PAGE_ITEMS)
        if page != loaded:
            query = f"SELECT items, page FROM items WHERE job = ? AND page IN (?, {_RULE_PAGE})"
            if (row := db.execute(query, (job, page)).fetchone()) is None:
                return []
            if row[1] == _RULE_PAGE:
                return list(computed_items(decode_json(row[0], JobSpec), [position, *rest]))
            loaded, items = page, msgpack.decode(row[0], type=list[bytes])
        found.append(items[at])
    return found
