"""Read a command line as getopt_long does, and deal with the options that are ignored or refused."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from taskyard import __version__
from taskyard.model.errors import BadInput
from taskyard.model.text import printable, quoted

CLUSTER = "taskyard"
VERSION = "22.05.0"  # of the Slurm that these commands are compared with

Given = dict[str, str]  # by long name; a flag has the empty string


class Answered(Exception):
    """--help or --version was all that was asked."""


class Grammar:
    """An option is written `o,output=`: its letter if any, its name, and `=` for a value or `?` for an optional one."""

    def __init__(self, command: str, usage: str, supported: str, ignored: str, refused: Mapping[str, str]) -> None:
        """`refused` gives the remedy for each group of options."""
        self.command, self.usage = command, usage
        self.takes: dict[str, str] = {}
        self.names: dict[str, str] = {}  # by letter
        self._learn("help usage V,version")
        self.supported, self.ignored = self._learn(supported), self._learn(ignored)
        self.refused = {name: remedy for options, remedy in refused.items() for name in self._learn(options)}

    def _learn(self, options: str) -> list[str]:
        names = []
        for option in options.split():
            letter, _, name = option.rstrip("=?").rpartition(",")
            self.takes[name] = option[-1] if option[-1] in "=?" else ""
            if letter:
                self.names[letter] = name
            names.append(name)
        return names

    def spelled(self, names: Iterable[str]) -> list[str]:
        letters = {name: f"-{letter} " for letter, name in self.names.items()}
        return [f"{letters.get(name, '')}--{name}" for name in sorted(names, key=str.lower)]

    def parse(self, words: list[str], *, mixed: bool = False) -> tuple[list[tuple[str, str]], list[str]]:
        """The options in order, and the other words. Unless `mixed`, the first of those ends the options."""
        found: list[tuple[str, str]] = []
        others: list[str] = []
        rest = iter(words)
        for word in rest:
            if word == "--":
                break
            if word.startswith("--"):
                found.append(self._long(word, rest))
            elif word.startswith("-") and word != "-":
                found += self._letters(word, rest)
            else:
                others.append(word)
                if not mixed:
                    break
        for name, _ in found:
            if name in ("help", "usage", "version"):
                print(f"slurm {VERSION} (Taskyard {__version__})" if name == "version" else self._help())
                raise Answered
            if name in self.refused:
                raise unsupported(f"--{name}", self.refused[name])
        return found, [*others, *rest]

    def _long(self, word: str, rest: Iterator[str]) -> tuple[str, str]:
        start, equals, value = word[2:].partition("=")
        names = [start] if start in self.takes else [name for name in self.takes if name.startswith(start)]
        if len(names) > 1:
            raise BadInput(f"{quoted('--' + start)} is short for --{names[0]} and --{names[1]}. Write it out.")
        if not names:
            raise self._unknown("--" + start)
        (name,) = names
        if equals and not self.takes[name]:
            raise BadInput(f"--{name} takes no value. Drop {quoted('=' + value)}.")
        return name, _next(name, rest) if self.takes[name] == "=" and not equals else value

    def _letters(self, word: str, rest: Iterator[str]) -> Iterator[tuple[str, str]]:
        for at, letter in enumerate(word[1:], 2):
            if (name := self.names.get(letter)) is None:
                raise self._unknown("-" + letter)
            if self.takes[name]:
                yield name, word[at:] or (_next(name, rest) if self.takes[name] == "=" else "")
                return
            yield name, ""

    def _unknown(self, option: str) -> BadInput:
        return BadInput(f"there is no option {quoted(option)}. `{self.command} --help` lists them.")

    def _help(self) -> str:
        from textwrap import fill

        parts = {"Supported": self.supported, "Ignored, with a notice": self.ignored, "Refused": list(self.refused)}
        lists = (
            f"{title}:\n" + fill("  ".join(each.replace(" ", "/") for each in self.spelled(names)), 100, **_INDENTED)
            for title, names in parts.items()
            if names
        )
        return "\n\n".join([f"Usage: {self.command} {self.usage}", f"This is Taskyard's {self.command}.", *lists])

    def note_ignored(self, given: Given) -> None:
        if (ignored := [f"--{name}" for name in given if name in self.ignored]) and "quiet" not in given:
            tell(self.command, f"ignoring {', '.join(ignored)}, for which Taskyard has no use")

    def read(self, words: list[str], *, lists: Iterable[str] = ()) -> tuple[Given, list[str]]:
        """For the commands that only look or steer. The options in `lists` add up when they are repeated."""
        found, others = self.parse(words, mixed=True)
        given: Given = {}
        for name, value in found:
            given[name] = f"{given[name]},{value}" if name in given and name in lists else value
        self.note_ignored(given)
        if others_clusters := set(listed(given.get("clusters"))) - {"all", CLUSTER}:
            raise BadInput(f"--clusters: there is no cluster {quoted(min(others_clusters))}. Drop the option.")
        return given, others


_INDENTED: dict[str, Any] = {"initial_indent": "  ", "subsequent_indent": "  ", "break_on_hyphens": False}


def _next(name: str, rest: Iterator[str]) -> str:
    if (value := next(rest, None)) is None:
        raise BadInput(f"--{name} needs a value. Write it like --{name}=VALUE.")
    return value


def listed(text: str | None) -> list[str]:
    return [part for part in re.split(r"\s*,\s*", (text or "").strip()) if part]


def unsupported(what: str, remedy: str) -> BadInput:
    return BadInput(f"Taskyard does not support {what}. {remedy}")


def no_more(words: list[str]) -> None:
    if words:
        raise BadInput(f"{quoted(words[0])} is no option and no option's value. Drop it, or put quotes around a value.")


def tell(command: str, text: str) -> None:
    print("\n".join(f"{command}: {printable(line)}" for line in text.split("\n")), file=sys.stderr, flush=True)
