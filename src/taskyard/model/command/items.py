"""A job's lines or rows in pages of MessagePack, which is how they are sent, checked and stored.

As Python objects, ten million short lines take over a gigabyte. In pages they take little more than their file.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Annotated, Any, TypeVar, overload

import msgspec
from msgspec import msgpack

from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.limits import MAX_BODY_BYTES, MAX_ITEM_BYTES, MAX_TASKS
from taskyard.model.text import from_bytes
from taskyard.model.units import format_size

T = TypeVar("T")
PAGE_ITEMS = 256
_decode = msgpack.Decoder(Annotated[list[bytes], msgspec.Meta(min_length=1, max_length=PAGE_ITEMS)]).decode


class SubmissionQuery(msgspec.Struct, forbid_unknown_fields=True):
    """Whether a job's submission is to come with its lines or rows."""

    items: bool = True


class ItemsQuery(msgspec.Struct, forbid_unknown_fields=True):
    """Which of a job's pages of items to begin with."""

    page: Annotated[int, msgspec.Meta(ge=0, le=MAX_TASKS)] = 0


def in_groups(values: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of `size` values each, and then one with the rest."""
    rest = iter(values)
    return iter(lambda: list(islice(rest, size)), [])


def decode_page(page: bytes) -> list[bytes]:
    """Return the items of one page, or raise BadInput if it is none."""
    try:
        items: list[bytes] = _decode(page)
    except msgspec.DecodeError as error:
        raise BadInput(f"a page of items is malformed: {error}. Send arrays of {PAGE_ITEMS} binary values.") from None
    return items


class ComputedSequence(Sequence[T]):
    """A sequence that makes each value when it is asked for it."""

    @abstractmethod
    def at(self, position: int) -> T:
        """Return the value at a position that is within the sequence."""

    @overload
    def __getitem__(self, where: int) -> T: ...
    @overload
    def __getitem__(self, where: slice) -> list[T]: ...
    def __getitem__(self, where: int | slice) -> T | list[T]:
        positions = range(len(self))[where]
        return self.at(positions) if isinstance(positions, int) else list(map(self.at, positions))


class Items(ComputedSequence[bytes]):
    """Items that are known to be within the limits. Each is a line, or the cells of a row joined by NUL."""

    def __init__(self, items: Iterable[bytes] = (), *, cells: int = 1) -> None:
        self.pages: list[bytes] = []  # all but the last have PAGE_ITEMS items
        self._cells = cells  # in each item
        self._count = self._size_bytes = 0
        self._last_read: tuple[int, list[bytes]] = -1, []  # the number of a page, and its items
        for page in in_groups(items, PAGE_ITEMS):
            self.add_page(page)

    def add_page(self, items: list[bytes]) -> None:
        """Check the items of one page, and add them."""
        if self._count % PAGE_ITEMS:
            raise BadInput(f"only the last page may have fewer than {PAGE_ITEMS} items. Fill the others.")
        sizes = list(map(len, items))
        if max(sizes) > MAX_ITEM_BYTES:
            position = self._count + next(at for at, size in enumerate(sizes) if size > MAX_ITEM_BYTES)
            raise TooLarge(f"item {position} is past the limit of 64K for a line or row. Pass a file name instead.")
        if set(map(bytes.count, items, repeat(b"\0"))) != {self._cells - 1}:
            raise BadInput("an item has too many or too few NUL bytes. Put one between each two cells, and no other.")
        self._count += len(items)
        self._size_bytes += sum(sizes) + len(items)
        if self._count > MAX_TASKS:
            raise TooLarge(f"the items are past the limit of {MAX_TASKS:,} tasks. Split them into several jobs.")
        if self._size_bytes - 1 > MAX_BODY_BYTES:  # as a file with one on each line
            raise TooLarge(
                f"the items are past the limit of {format_size(MAX_BODY_BYTES)}. Split them into several jobs."
            )
        self.pages.append(bytes(memoryview(msgpack.encode(items))))  # without the encoder's spare space

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[bytes]:
        return chain.from_iterable(map(decode_page, self.pages))

    def at(self, position: int) -> bytes:
        number, offset = divmod(position, PAGE_ITEMS)
        if self._last_read[0] != number:
            self._last_read = number, decode_page(self.pages[number])
        return self._last_read[1][offset]


class Listed(ComputedSequence[T]):
    """Items in the form that a `JobSpec` has: lines as strings, or rows as lists of them."""

    def __init__(self, items: Items, decode: Callable[[bytes], T]) -> None:
        self.items, self._decode = items, decode

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[T]:
        return map(self._decode, self.items)

    def at(self, position: int) -> T:
        return self._decode(self.items.at(position))


def as_lines(items: Items) -> Sequence[str]:
    """Return items as the value of `each` or `commands`. A few become a plain list."""
    return _listed(items, from_bytes)


def as_rows(items: Items) -> Sequence[list[str]]:
    """Return items as the rows of a table. A few become a plain list."""
    return _listed(items, lambda item: from_bytes(item).split("\0"))


def _listed(items: Items, decode: Callable[[bytes], Any]) -> Sequence[Any]:
    return Listed(items, decode) if len(items.pages) > 1 else list(map(decode, items))


def pages_of(items: Sequence[bytes]) -> Iterable[bytes]:
    """Return the pages in which these items are stored."""
    return items.pages if isinstance(items, Items) else map(msgpack.encode, in_groups(items, PAGE_ITEMS))
