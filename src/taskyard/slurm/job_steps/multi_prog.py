"""Read the file of `srun --multi-prog`, which gives each task its own command."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.text import quoted, to_bytes
from taskyard.slurm import notation
from taskyard.slurm.options import Given

_MOST_BYTES = 60_000  # as in Slurm
_WORD = re.compile(r"(?:'[^']*'|\\.|[^\s'\\])+", re.ASCII)
_SPECIAL = re.compile(r"'([^']*)'|\\(.)|%([to])")
_COUNTS = ("ntasks", "ntasks-per-node", "ntasks-per-gpu")


class _Line(NamedTuple):
    """One line that names some tasks and their command."""

    number: int
    spans: list[range]  # of the tasks' ranks; empty for `*`
    words: list[str]  # as they were written


class Programs:
    """The commands of a step's tasks, as one --multi-prog file gives them."""

    def __init__(self, path: str) -> None:
        self._path, self._lines = path, list[_Line]()
        for number, text in _logical_lines(_read(path)):
            try:
                self._lines.append(_Line(number, *_parse(text)))
            except ValueError as error:
                raise self._refusal(number, f"{error}. Write it like 0-3,7 ./a %t.") from None

    def with_count(self, given: Given, default: int) -> Given:
        """Return the options with as many tasks as the file names, if that is more than `default` and they set none."""
        named = max((span.stop for line in self._lines for span in line.spans), default=0)
        return given if given.keys() & _COUNTS or named <= default else given | {"ntasks": str(named)}

    def check(self, tasks: int) -> None:
        """Raise BadInput unless each of this many tasks has exactly one program."""
        end, gaps = 0, list[int]()
        spans = [(span, line.number) for line in self._lines for span in line.spans]
        for span, number in sorted(spans, key=lambda each: each[0].start):
            if span.stop > tasks:
                raise self._refusal(number, f"the step has no task {span[-1]}. Raise --ntasks.")
            if span.start < end:
                raise self._refusal(number, f"task {span.start} already has a program. Name it once.")
            gaps += range(end, span.start)[:1]
            end = span.stop
        if (gaps or end < tasks) and all(line.spans for line in self._lines):
            cause = f"{quoted(self._path)} has no program for task {min([*gaps, end])}"
            raise BadInput(f"--multi-prog: {cause}. Add a line for it, or for *.")
        for line in self._lines[:-1]:
            if not line.spans:
                raise self._refusal(line.number, "* stands for the remaining tasks. Make it the last line.")

    def commands(self, arguments: list[str], tasks: int) -> list[list[str]]:
        """Return the command of each task. `arguments` followed the file's name, and are added to each."""
        self.check(tasks)
        found: dict[int, list[str]] = {}
        for line in self._lines:
            for offset, rank in enumerate(rank for span in line.spans or [range(tasks)] for rank in span):
                found.setdefault(rank, [*(_filled(word, rank, offset) for word in line.words), *arguments])
        return [found[rank] for rank in range(tasks)]

    def _refusal(self, number: int, text: str) -> BadInput:
        return BadInput(f"--multi-prog: line {number} of {quoted(self._path)}: {text}")


def _read(path: str) -> str:
    """Return the text of the file, with Unix line ends."""
    from taskyard.cli.items.itemfiles import read_script

    content = to_bytes(read_script("./-" if path == "-" else path))
    if len(content) > _MOST_BYTES:
        raise TooLarge(f"--multi-prog: {quoted(path)} is past the limit of {_MOST_BYTES:,} bytes. Use ranges and %t.")
    return os.fsdecode(content)


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank or comments, with their numbers. A final backslash joins the next line."""
    number = 1
    for written in re.findall(r"^(?:[ \t]*#.*|(?:\\[\s\S]|.)*)", text, re.MULTILINE):
        line = re.sub(r"\\\n|(\\.)", r"\1", written)
        if line.strip() and not line.lstrip().startswith("#"):
            yield number, line
        number += written.count("\n") + 1


def _parse(line: str) -> tuple[list[range], list[str]]:
    """Return a line's ranges of ranks, and the words of its command."""
    if rest := _WORD.sub("", line).strip():
        raise ValueError("a quote is not closed" if "'" in rest else "it ends in a backslash")
    selection, *words = _WORD.findall(line)
    spans = []
    if selection != "*":
        for part in selection.split(","):
            if not (span := notation.span(part)):
                raise ValueError(f"{quoted(part)} is not a range of tasks")
            spans.append(span)
    if not words or not _filled(words[0], 0, 0):
        raise ValueError("it names no program")
    return spans, words


def _filled(word: str, rank: int, offset: int) -> str:
    """Remove a word's quotes and backslashes, and replace the %t and %o that they do not protect."""
    numbers = {"t": str(rank), "o": str(offset)}
    return _SPECIAL.sub(lambda match: numbers[match[3]] if match[3] else match[1] or match[2] or "", word)
