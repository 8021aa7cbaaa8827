"""Move a job's lines or rows between its `JobSpec` and their pages, and send the two in one request.

The body of such a request is a series of parts, each behind its length in four bytes, big-endian. The first part is the
spec in JSON, with an empty list in place of the items. Each other part is one page.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from taskyard.model.command.items import Items, Listed, as_lines, as_rows, decode_page
from taskyard.model.command.spec import JobSpec, Table, listed_items, process_bytes
from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.limits import MAX_BODY_BYTES
from taskyard.model.text import decode_json, encode_json, plural
from taskyard.model.units import format_size

_LENGTH_BYTES = 4


def with_listed(spec: JobSpec, listed: Sequence[Any]) -> JobSpec:
    """Return the spec with these in place of its lines or rows. One that has neither is returned as it is."""
    if spec.table is not None:
        return replace(spec, table=Table(spec.table.columns, listed))
    if spec.each is not None:
        return replace(spec, each=listed)
    return spec if spec.commands is None else replace(spec, commands=listed)


def with_items(spec: JobSpec, items: Items) -> JobSpec:
    """Return the spec with these items as its lines or rows."""
    return with_listed(spec, as_lines(items) if spec.table is None else as_rows(items))


def with_plain_list(spec: JobSpec) -> JobSpec:
    """Return the spec in a form that can be encoded as JSON."""
    return with_listed(spec, list(listed)) if isinstance(listed := listed_items(spec), Listed) else spec


def cells_in_an_item(spec: JobSpec) -> int:
    """Return how many values each of the job's lines or rows has."""
    return len(spec.table.columns) if spec.table else 1


def items_of(spec: JobSpec) -> Items:
    """Return the job's lines or rows in pages, after checking them."""
    if isinstance(listed := listed_items(spec), Listed):
        return listed.items
    encoded = _joined_rows(spec.table) if spec.table else map(process_bytes, listed or ())
    return Items(encoded, cells=cells_in_an_item(spec))


def _joined_rows(table: Table) -> Iterator[bytes]:
    """Yield the item of each row. Raise BadInput unless it has one cell for each column."""
    for position, row in enumerate(table.rows):
        if len(row) != len(table.columns):
            raise BadInput(
                f"row {position} has {plural(len(row), 'cell')} for {plural(len(table.columns), 'column')}."
                " Give every row one cell for each column."
            )
        yield b"\0".join(map(process_bytes, row))


def encode_in_parts(spec: JobSpec) -> bytes:
    """Return the body of a request that carries the spec and the pages of its items."""
    parts = [encode_json(with_listed(spec, [])), *items_of(spec).pages]
    return b"".join(piece for part in parts for piece in (len(part).to_bytes(_LENGTH_BYTES), part))


class PartReader:
    """Decodes what `encode_in_parts` has made, as it arrives."""

    def __init__(self) -> None:
        self._unread = bytearray()
        self._spec: JobSpec | None = None
        self._items = Items()

    def feed(self, data: bytes) -> None:
        """Take the next bytes of the body. Raise BadInput as soon as something is wrong with it."""
        unread = self._unread
        unread += data
        while len(unread) >= _LENGTH_BYTES:
            if (size := int.from_bytes(unread[:_LENGTH_BYTES])) > MAX_BODY_BYTES:
                raise TooLarge(
                    f"a part of the body is past the limit of {format_size(MAX_BODY_BYTES)}. Check its length."
                )
            if len(unread) < (end := _LENGTH_BYTES + size):
                return
            self._take(bytes(unread[_LENGTH_BYTES:end]))
            del unread[:end]

    def _take(self, part: bytes) -> None:
        """Decode one whole part."""
        if self._spec is not None:
            self._items.add_page(decode_page(part))
            return
        self._spec = decode_json(part, JobSpec)
        if listed_items(self._spec) != []:
            raise BadInput("the first part must have an empty list as `each`, `commands` or the rows of `table`.")
        self._items = Items(cells=cells_in_an_item(self._spec))

    def spec(self) -> JobSpec:
        """Return the spec with its items, once the body has ended."""
        if self._spec is None or self._unread:
            raise BadInput("the body ends within a part. Put each part's length before it, in four bytes.")
        return with_items(self._spec, self._items)
