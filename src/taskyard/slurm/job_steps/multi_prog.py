"""Read the file of `srun --multi-prog`, which gives each task its own command."""

import os
import re

from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.text import quoted

_MOST_BYTES = 60_000  # as in Slurm


def commands(path: str, arguments: list[str], tasks: int) -> list[list[str]]:
    """Return the command of each task. `arguments` followed the file's name, and are added to each."""
    found: dict[int, list[str]] = {}
    for number, line in enumerate(_read(path).replace("\\\n", " ").split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            ranks, words = _parse(line, tasks, found)
        except ValueError as error:
            raise BadInput(
                f"--multi-prog: line {number} of {quoted(path)}: {error}. Write it like 0-3,7 ./a %t."
            ) from None
        for offset, rank in enumerate(ranks):
            found[rank] = [*(_filled(word, rank, offset) for word in words), *arguments]
    for rank in range(tasks):
        if rank not in found:
            raise BadInput(f"--multi-prog: {quoted(path)} has no program for task {rank}. Add a line for it, or for *.")
    return [found[rank] for rank in range(tasks)]


def _read(path: str) -> str:
    """Return the text of the file."""
    with open(path, "rb") as file:
        content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise TooLarge(f"--multi-prog: {quoted(path)} is past the limit of {_MOST_BYTES:,} bytes. Use ranges and %t.")
    return os.fsdecode(content)


def _parse(line: str, tasks: int, taken: dict[int, list[str]]) -> tuple[list[int], list[str]]:
    """Return a line's ranks, of which `*` stands for all that are not yet taken, and the words of its command."""
    if line.count("'") % 2:
        raise ValueError("a quote is not closed")
    selection, *words = re.findall(r"(?:'[^']*'|[^\s'])+", line)
    if not words or "\0" in line:
        raise ValueError("it names no program")
    if selection == "*":
        return [rank for rank in range(tasks) if rank not in taken], words
    ranks: dict[int, None] = {}
    for part in selection.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        if match is None or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ValueError(f"{quoted(part)} is not a range of tasks")
        if span[-1] >= tasks:
            raise ValueError(f"the step has no task {span[-1]}")
        for rank in span:
            if rank in taken or rank in ranks:
                raise ValueError(f"task {rank} already has a program")
            ranks[rank] = None
    return list(ranks), words


def _filled(word: str, rank: int, offset: int) -> str:
    """Replace %t by the task's rank and %o by its offset among those of its line, except in single quotes."""
    pieces = word.split("'")
    pieces[::2] = (piece.replace("%t", str(rank)).replace("%o", str(offset)) for piece in pieces[::2])
    return "".join(pieces)
