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
    """Raised once --help or --version has been printed, so that the command does nothing else."""


class Grammar:
    """The options of one command, from which come its parser, its help and its row in the docs.

    An option is declared like `o,output=`: its letter if any, its name, and `=` if it takes a value or `?` if the value
    is optional.
    """

    def __init__(
        self, command: str, usage: str, supported: str, ignored: str, refused: Mapping[str, str], *, summary: str
    ) -> None:
        """Declare the options. `refused` maps each group of refused options to what the user can do instead."""
        self.command, self.usage, self.summary = command, usage, summary
        self.takes: dict[str, str] = {}  # by name: "=", "?", or "" for a flag
        self.names: dict[str, str] = {}  # the long name for each letter
        self._declare("help usage V,version")
        self.supported, self.ignored = self._declare(supported), self._declare(ignored)
        self.refused = {name: remedy for options, remedy in refused.items() for name in self._declare(options)}
        self.names.setdefault("h", "help")

    def _declare(self, options: str) -> list[str]:
        """Register these declarations of options, and return the long names."""
        names = []
        for option in options.split():
            letter, _, name = option.rstrip("=?").rpartition(",")
            self.takes[name] = option[-1] if option[-1] in "=?" else ""
            if letter:
                self.names[letter] = name
            names.append(name)
        return names

    def spelled(self, names: Iterable[str]) -> list[str]:
        """Return the options as they are typed, such as `-o --output`, sorted by name."""
        letters = {name: f"-{letter} " for letter, name in self.names.items()}
        return [f"{letters.get(name, '')}--{name}" for name in sorted(names, key=str.lower)]

    def parse(self, words: list[str], *, mixed: bool = False) -> tuple[list[tuple[str, str]], list[str]]:
        """Return the options in order, each as its long name and value, and the other words.

        Unless `mixed` is set, the first other word ends the options. This also answers --help, and raises BadInput for
        a refused option.
        """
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
        """Parse a long option, which may be abbreviated. Its value may be the next word of `rest`."""
        start, equals, value = word[2:].partition("=")
        names = [start] if start in self.takes else [name for name in self.takes if name.startswith(start)]
        if len(names) > 1:
            raise BadInput(f"{quoted('--' + start)} is short for --{names[0]} and --{names[1]}. Write it out.")
        if not names:
            raise self._unknown("--" + start)
        (name,) = names
        if equals and not self.takes[name]:
            raise BadInput(f"--{name} takes no value. Drop {quoted('=' + value)}.")
        return name, _take_value(name, rest) if self.takes[name] == "=" and not equals else value

    def _letters(self, word: str, rest: Iterator[str]) -> Iterator[tuple[str, str]]:
        """Parse a word of short options, such as `-hj12`. The last one's value may be the next word of `rest`."""
        for at, letter in enumerate(word[1:], 2):
            if (name := self.names.get(letter)) is None:
                raise self._unknown("-" + letter)
            if self.takes[name]:
                yield name, word[at:] or (_take_value(name, rest) if self.takes[name] == "=" else "")
                return
            yield name, ""

    def _unknown(self, option: str) -> BadInput:
        """Make the error for an option that the command does not have."""
        return BadInput(f"there is no option {quoted(option)}. `{self.command} --help` lists them.")

    def _help(self) -> str:
        """Return the text of --help."""
        from textwrap import fill

        parts = {"Supported": self.supported, "Ignored, with a notice": self.ignored, "Refused": list(self.refused)}
        lists = (
            f"{title}:\n" + fill("  ".join(each.replace(" ", "/") for each in self.spelled(names)), 100, **_INDENTED)
            for title, names in parts.items()
            if names
        )
        about = f"{self.summary}\nThis is Taskyard's {self.command}. Its supported options follow Slurm's."
        return "\n\n".join([f"Usage: {self.command} {self.usage}", about, *lists])

    def notices(self, given: Given) -> list[str]:
        """Return a notice that names the given options which have no effect, if there are any."""
        ignored = [f"--{name}" for name in given if name in self.ignored]
        return [f"ignoring {', '.join(ignored)}, for which Taskyard has no use"] if ignored else []

    def note_ignored(self, given: Given) -> None:
        """Tell a user at a terminal which of the given options have no effect, unless --quiet is given."""
        if "quiet" not in given:
            notify(self.command, *self.notices(given))

    def read(self, words: list[str], *, lists: Iterable[str] = ()) -> tuple[Given, list[str]]:
        """Parse the arguments of a command that lists or manages jobs, where options and other words may be mixed.

        A repeated option overrides the earlier one, except that the values of those in `lists` add up.
        """
        found, others = self.parse(words, mixed=True)
        given: Given = {}
        for name, value in found:
            given[name] = f"{given[name]},{value}" if name in given and name in lists else value
        self.note_ignored(given)
        if other_clusters := set(listed(given.get("clusters"))) - {"all", CLUSTER}:
            raise BadInput(f"--clusters: there is no cluster {quoted(min(other_clusters))}. Drop the option.")
        return given, others


_INDENTED: dict[str, Any] = {"initial_indent": "  ", "subsequent_indent": "  ", "break_on_hyphens": False}


def _take_value(name: str, rest: Iterator[str]) -> str:
    """Return the next word as the value of this option, or raise BadInput if there is none."""
    if (value := next(rest, None)) is None:
        raise BadInput(f"--{name} needs a value. Write it like --{name}=VALUE.")
    return value


def listed(text: str | None) -> list[str]:
    """Split a comma-separated list, leaving out empty entries."""
    return [part for part in re.split(r"\s*,\s*", (text or "").strip()) if part]


def completed(word: str, names: Iterable[str]) -> str | None:
    """Return the name that a word is, or else the first that it abbreviates to three letters or more, in any case."""
    word = word.lower()
    alike = [name for name in names if name == word or (word[2:] and name.startswith(word))]
    return word if word in alike else next(iter(alike), None)


def unsupported(what: str, remedy: str) -> BadInput:
    """Make the error for a feature of Slurm that Taskyard does not have."""
    return BadInput(f"Taskyard does not support {what}. {remedy}")


def several_components() -> BadInput:
    """Make the error for a heterogeneous job."""
    return unsupported("jobs of several components", "Submit each by itself.")


def no_more(words: list[str]) -> None:
    """Raise BadInput if any arguments are left over."""
    if words:
        raise BadInput(f"{quoted(words[0])} is an unexpected argument. Drop it, or put quotes around a value.")


def notify(command: str, *notices: str) -> None:
    """Print notices to stderr if it is a terminal. A program that reads both streams would take them for the answer."""
    if sys.stderr.isatty():
        for notice in notices:
            tell(command, notice)


def tell(command: str, text: str) -> None:
    """Print a message to stderr, with the command's name in front of each line."""
    print("\n".join(f"{command}: {printable(line)}" for line in text.split("\n")), file=sys.stderr, flush=True)
