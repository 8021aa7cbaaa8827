"""Read a script for sh or bash just far enough to see where a task's item goes.

A word comes out as the text that its command would get, with its quotes removed. `ITEM` stands for a placeholder, and
`DERIVED` for text that may contain the item, such as a variable's value. A script with wrong syntax is read as far as
it goes, and its shell reports the error.
"""

import re
from collections.abc import Container
from enum import Enum, auto

import msgspec

from taskyard.model.errors import BadInput

# No script can hold these characters.
ITEM, DERIVED = "\0", "\ud800"
DERIVED_FILE = "\ud801"  # the path of a process substitution, whose content may contain the item
UNKNOWN = "_"  # what stands for any other expansion

ARGUMENTS = "@"  # the name under which all of $1, $2, $@ and $* are looked up

_MOST_NESTING = 60
_MOST_IN_A_COMPOUND = 50  # how many earlier commands may be the source when `done` or `}` is piped
_KEYWORDS = frozenset(("if", "then", "elif", "else", "while", "until", "do", "{", "!", "time", "coproc"))
_COMPOUND = _KEYWORDS - {"!", "time"} | {"for", "select", "case", "}", "fi", "done", "esac"}
# These print what is in a file or on their input, and not the arguments that they were given.
_FILTERS = frozenset(("cat", "zcat", "tar", "gzip", "gunzip", "zstd", "xz", "sort", "cut", "head", "tail", "cd"))
_ORDINARY = re.compile(r"""[^\s'"`$\\;&|()<>\[\]}\0\ud800]+""")
_OPERATOR = re.compile(r"\|\||\|&?|&&|;;?&?|&(?!>)|\n")
_REDIRECTION = re.compile(r"[0-9]{0,4}(<<<|<<-?|&>>?|>>|[<>]&|<>|>\||[<>](?!\())")
_VARIABLE = re.compile(r"\$(?:\{[#!]?(\w+|[@*])\}?|([^\W\d]\w*|[0-9@*]))")


class Place(Enum):
    """How a placeholder is quoted."""

    UNQUOTED = auto()
    SINGLE_QUOTES = auto()
    DOLLAR_QUOTES = auto()  # bash's $'...'
    DOUBLE_QUOTES = auto()  # or a here-document
    QUOTED_DOCUMENT = auto()  # a here-document in which nothing is expanded
    ARITHMETIC = auto()


class Command(msgspec.Struct):
    """A simple command, or the start or end of a compound one."""

    words: list[str] = []  # without the keywords before them
    is_compound: bool = False  # it begins or ends a loop, a condition, a group or a subshell
    text_input: str = ""  # what it reads from here-documents, here-strings and process substitutions
    is_piped_item: bool = False  # the command before it in a pipeline may print the item
    piped_to: "Command | None" = None  # the next command in its pipeline
    output_files: list[str] = []  # the targets of its redirections
    duplicated: str = ""  # the word after >&, which bash expands a second time


class Syntax(msgspec.Struct):
    """What the parser found in a script."""

    commands: list[Command] = []  # including nested ones
    places: list[Place] = []  # of each ITEM and DERIVED in the script's own text, in order
    arithmetic: list[str] = []  # the text of each arithmetic expression


def has_item(text: str) -> bool:
    """Return whether the text has a stand-in for the item, or for anything derived from it."""
    return ITEM in text or DERIVED in text or DERIVED_FILE in text


def input_of(command: Command) -> str:
    """Return what the command may read from its stdin."""
    return command.text_input + DERIVED * command.is_piped_item


def _may_print_item(command: Command) -> bool:
    """Return whether the command's output may contain the item, from its input or its arguments."""
    return has_item(input_of(command)) or (any(map(has_item, command.words)) and command.words[0] not in _FILTERS)


def parse(script: str, holders: Container[str] = ()) -> Syntax:
    """Parse a shell script. `holders` are the names of the variables that may contain the item."""
    parser = _Parser(script, holders)
    parser.commands(closer="")
    return parser.syntax


class _Parser:
    """A recursive-descent parser, whose methods consume text from the current position and add to `syntax`."""

    def __init__(self, text: str, holders: Container[str]) -> None:
        self.syntax = Syntax()
        self._text, self._holders = text, holders
        self._at = self._depth = 0
        self._closer = ""
        self._documents: list[tuple[Command, str, bool]] = []  # that begin after this line: end word, and if quoted

    def _next_is(self, *prefixes: str) -> bool:
        """Return whether one of the prefixes comes next, without consuming it."""
        return self._text.startswith(prefixes, self._at)

    def _take(self, prefix: str) -> bool:
        """Consume the prefix if it comes next, and return whether it did."""
        if found := self._next_is(prefix):
            self._at += len(prefix)
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Consume and return a match of the pattern at the current position, if there is one."""
        if match := pattern.match(self._text, self._at):
            self._at = match.end()
        return match

    def _rest_of_line(self) -> str:
        end = self._text.find("\n", self._at)
        return self._text[self._at : end if end >= 0 else None]

    def _literal(self, length: int, place: Place) -> str:
        """Consume this many characters as plain text, and record how any placeholders among them are quoted."""
        text = self._text[self._at : self._at + length]
        self._at += len(text)
        self.syntax.places += [place] * (text.count(ITEM) + text.count(DERIVED))
        return text

    def _descend(self) -> None:
        """Count one more level of nesting, and refuse a script that has too many."""
        self._depth += 1
        if self._depth > _MOST_NESTING:
            raise BadInput(f"the shell command is nested more than {_MOST_NESTING} deep. Put it in a script file.")

    def commands(self, closer: str) -> list[Command]:
        """Parse and return a list of commands, up to and including `closer`, or else to the end."""
        self._descend()
        outer_closer, self._closer = self._closer, closer
        found, open_cases = [command := Command()], 0
        while self._at < len(self._text):
            if closer and not (closer == ")" and open_cases) and self._take(closer):
                break
            if self._take(" ") or self._take("\t") or self._take("\\\n"):
                continue
            if self._next_is("#"):
                self._literal(len(self._rest_of_line()), Place.UNQUOTED)
            elif operator := self._match(_OPERATOR):
                if operator[0] == "\n":
                    self._read_documents()
                if operator[0] in ("|", "|&"):
                    sources = found[-_MOST_IN_A_COMPOUND:] if command.is_compound else [command]
                    command.piped_to = Command(is_piped_item=any(map(_may_print_item, sources)))
                    found.append(command := command.piped_to)
                elif command.words or command.is_compound:
                    found.append(command := Command())
            elif self._take(")"):  # the end of a pattern of `case`
                found.append(command := Command())
            elif self._take("(("):
                self._arithmetic("(", ")", depth=2)
            elif self._take("("):
                command.is_compound = True
                command.text_input += self._substitution(")", DERIVED)
                if command.words:  # the name of a function, whose body follows
                    found.append(command := Command())
            elif redirection := self._match(_REDIRECTION):
                self._redirect(command, redirection[1])
            elif (word := self._word()) and not command.words:
                command.is_compound |= word in _COMPOUND
                open_cases = max(open_cases + (word == "case") - (word == "esac"), 0)
                command.words += [] if word in _KEYWORDS else [word]
            else:
                command.words.append(word)
        self._closer, self._depth = outer_closer, self._depth - 1
        self.syntax.commands += found
        return found

    def _substitution(self, closer: str, marker: str) -> str:
        """Parse a command or process substitution. Return `marker` if it may print the item, or else UNKNOWN."""
        return marker if any(map(_may_print_item, self.commands(closer))) else UNKNOWN

    def _redirect(self, command: Command, operator: str) -> None:
        """Parse the target of a redirection, and record it on the command."""
        while self._take(" ") or self._take("\t"):
            pass
        start, target = self._at, self._word()
        if operator in ("<<", "<<-"):
            self._documents.append((command, target, target != self._text[start : self._at]))
        elif operator == "<<<" or (operator == "<" and DERIVED_FILE in target):
            command.text_input += target
        elif operator == ">&":
            command.duplicated += target
        elif ">" in operator:
            command.output_files.append(target)

    def _read_documents(self) -> None:
        """Consume the here-documents that the last line announced, and add each to its command's input."""
        documents, self._documents = self._documents, []
        for command, end_word, is_quoted in documents:
            lines = []
            while self._at < len(self._text) and (line := self._rest_of_line()).lstrip("\t") != end_word:
                lines.append(self._literal(len(line) + 1, Place.QUOTED_DOCUMENT) if is_quoted else self._quoted("\n"))
            self._literal(len(self._rest_of_line()) + 1, Place.QUOTED_DOCUMENT)
            command.text_input += "\n".join(lines)
            while command.piped_to and not command.piped_to.is_piped_item and _may_print_item(command):
                command = command.piped_to
                command.is_piped_item = True

    def _word(self) -> str:
        """Consume one word, and return it with its quotes removed and its expansions replaced by stand-ins."""
        parts: list[str] = []
        open_braces = 0  # of ${name:-word}, in which a space or an operator is text
        while self._at < len(self._text):
            if self._take("<(") or self._take(">("):
                parts.append(self._substitution(")", DERIVED_FILE))
            elif parts and parts[-1].endswith("=") and self._take("("):  # an array
                parts.append(" ".join(word for command in self.commands(")") for word in command.words))
            elif (self._next_is(*" \t\n;&|()<>") and not open_braces) or (self._closer == "`" and self._next_is("`")):
                break
            elif self._take("'"):
                parts.append(self._single_quoted(r"[^']*", Place.SINGLE_QUOTES))
            elif self._take("$'"):
                parts.append(self._single_quoted(r"(?s)(?:[^'\\]|\\.)*+", Place.DOLLAR_QUOTES))
            elif self._take('"') or self._take('$"'):
                parts.append(self._quoted('"'))
            else:
                start = self._at
                parts.append(self._piece(Place.UNQUOTED))
                source = self._text[start : self._at]
                open_braces += source.startswith("${") and not source.endswith("}")
                open_braces -= source == "}" and open_braces > 0
        return "".join(parts)

    def _single_quoted(self, content: str, place: Place) -> str:
        """Consume the rest of a single-quoted string, whose inside matches `content`, and return that inside."""
        match = re.compile(content).match(self._text, self._at)
        text = self._literal(len(match[0]) if match else 0, place)
        self._take("'")
        return text

    def _quoted(self, closer: str) -> str:
        """Consume text in which expansions work but spaces do not split, up to and including `closer`."""
        parts = []
        while self._at < len(self._text) and not self._take(closer):
            parts.append(self._piece(Place.DOUBLE_QUOTES))
        return "".join(parts)

    def _arithmetic(self, opener: str, closer: str, depth: int) -> str:
        """Consume and record an arithmetic expression, of which `depth` brackets are already open."""
        self._descend()
        parts = []
        while self._at < len(self._text) and depth:
            depth += self._next_is(opener) - self._next_is(closer)
            parts.append(self._piece(Place.ARITHMETIC))
        self.syntax.arithmetic.append("".join(parts))
        self._depth -= 1
        return UNKNOWN

    def _piece(self, place: Place) -> str:
        """Read one expansion, one escaped character, or some literal text."""
        if ordinary := self._match(_ORDINARY):
            return ordinary[0]
        if self._take("$(("):
            return self._arithmetic("(", ")", depth=2)
        if self._take("$["):
            return self._arithmetic("[", "]", depth=1)
        if self._take("$("):
            return self._substitution(")", DERIVED)
        if self._take("`"):
            return self._substitution("`", DERIVED)
        if variable := self._match(_VARIABLE):
            name = variable[1] or variable[2]
            return DERIVED if (ARGUMENTS if name.isdigit() or name == "*" else name) in self._holders else UNKNOWN
        if self._take("\\\n"):
            return ""
        escapes = self._take("\\")
        if escapes and (self._next_is(ITEM) or (place is Place.DOUBLE_QUOTES and not self._next_is(*'$`"\\'))):
            return "\\"
        return self._literal(1, place)
