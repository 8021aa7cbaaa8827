"""Put the items of `--batch` into a command. A task's item is then several values, joined by NUL."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.command.items import ComputedSequence, in_groups
from taskyard.model.command.recipe import INDEX, ITEM
from taskyard.model.errors import BadInput

_Pieces = list[str | int]  # literal text, and the fields between
_USE_A_LOOP = """Loop over them, as in --shell 'for f in {}; do cp "$f" "${f%.*}.bak"; done'."""


class Batches(ComputedSequence[bytes]):
    """The item of each task, given the lines of `--each`."""

    def __init__(self, lines: Sequence[bytes], size: int) -> None:
        self._lines, self._size = lines, size

    def __len__(self) -> int:
        return -(-len(self._lines) // self._size)

    def __iter__(self) -> Iterator[bytes]:
        return map(b"\0".join, in_groups(self._lines, self._size))

    def at(self, position: int) -> bytes:
        return b"\0".join(self._lines[position * self._size : (position + 1) * self._size])

    def most_bytes(self) -> int:
        """Return the size of the largest item, without putting any together."""
        sizes, count = map(len, self._lines), len(self._lines)
        counts = (min(self._size, count - first) for first in range(0, count, self._size))
        return max((sum(islice(sizes, each)) + each - 1 for each in counts), default=0)


def of_array(array: str, size: int, positions: Iterable[int]) -> Iterator[bytes]:
    """Yield the item of the task at each position, given the numbers of `--array`."""
    numbers = parse_indexes(array)
    for position in positions:
        ranges = numbers.ranges(position * size, min((position + 1) * size, numbers.size))
        yield b"\0".join(b"%d" % number for part in ranges for number in part)


def has_item(word: _Pieces) -> bool:
    """Return whether an argument has a placeholder for the item, and so is repeated for each value."""
    return any(isinstance(piece, int) and piece != INDEX for piece in word)


def check_command(command: list[str], words: list[_Pieces], *, has_script: bool) -> None:
    """Raise BadInput if an argument is repeated that the program would read only once, and so drop the other items."""
    from taskyard.model.command.interpreters import code_in

    if has_script:
        return
    code = {each.word for each in code_in(command, "", ())}
    if any(has_item(word) and (at == 0 or at in code) for at, word in enumerate(words)):
        raise BadInput(
            "--batch repeats each argument that has a placeholder, so the program's name and its code cannot have one."
            " Pass {} as an argument of its own, or use --shell."
        )


def check_script(script: _Pieces) -> None:
    """Raise BadInput unless each placeholder of a `--shell` string can stand for the shell's `"$@"`."""
    for at, piece in enumerate(script):
        if isinstance(piece, str) or piece == INDEX:
            continue
        if piece != ITEM:
            raise BadInput(f"with --batch and --shell, only {{}} stands for the items. {_USE_A_LOOP}")
        before, after = str(script[at - 1]).rstrip("\"'"), str(script[at + 1]).lstrip("\"'")
        if re.search(r"[^\s;&|(]\Z", before) or re.match(r"[^\s;&|)<>]", after):
            raise BadInput(f"with --batch and --shell, {{}} is several words, so no text can touch it. {_USE_A_LOOP}")


def repeated(words: list[_Pieces]) -> Iterator[list[_Pieces]]:
    """Yield the command as it is for two and for three values, where a later value can land in another role."""
    for count in (2, 3):
        yield [word for word in words for _ in range(count if has_item(word) else 1)]
