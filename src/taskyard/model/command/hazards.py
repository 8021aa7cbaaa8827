"""Find where a command would read a task's item as code, and say which items are harmless there.

An interpreter is looked for in every word of a command, so that it is found behind any wrapper, such as `env`,
`timeout` or `docker run`. What a program does with its arguments in its own code cannot be seen from here.
"""

import posixpath
import re
from collections.abc import Iterator
from itertools import pairwise

import msgspec

from taskyard.model.command import interpreters, shell_syntax
from taskyard.model.command.interpreters import Code, program_name
from taskyard.model.command.shell_syntax import ARGUMENTS, DERIVED, ITEM, UNKNOWN, Command, Place, has_item
from taskyard.model.text import printable


class Hazard(msgspec.Struct, frozen=True):
    """A place where a command evaluates the item, described by which values would be dangerous there."""

    unsafe: bytes  # a pattern that is found in any value that could run as code there
    complaint: str  # the rest of a sentence whose subject is such a value, and then the remedy


_PLAIN = r"\w@%+=:,./~^\x80-\xff-"
_NOT_PLAIN, _NOT_PLAIN_WORDS = f"[^{_PLAIN}]".encode(), f"[^ {_PLAIN}]".encode()
_REMEDY = "Change the item, or move the placeholder."

_ARITHMETIC = Hazard(rb"\A(?![-+]?[0-9]+\Z)", f"is not an integer, and stands in the shell's arithmetic. {_REMEDY}")
# Wherever bash takes a number or a variable's name, it runs any command substitution in a subscript: a[$(command)].
_SUBSCRIPT = Hazard(
    rb"(?s)\A[^\[]*+\[.*(?:[$`]|[<>]\()", f"is not an integer, and bash would run what it has in brackets. {_REMEDY}"
)
_EXPANDED_TWICE = Hazard(rb"[$`]|[<>]\(", f"is not an integer or a name, and bash would expand it again. {_REMEDY}")
_ARRAY = Hazard(rb"(?s)\A\(.*(?:[$`]|[<>]\()", f"looks like an array, which bash would expand again. {_REMEDY}")
_TOO_INTRICATE = Hazard(_NOT_PLAIN, "might run as code in so intricate a command. Put the command in a script file.")

_TAKES_NUMBERS_OR_NAMES = (
    r"\(\(|\[|\$\{(?:!|\w+:(?![-=?+]))|\b(?:RANDOM|SRANDOM|OPTIND|HISTCMD|SECONDS)\+?="
    r"|\b(?:let|declare|typeset|local|readonly|export|unset|read|mapfile|readarray|getopts|test|wait)\b"
    r"""|\bprintf\s+["']?[-$\0]"""
)
_IN_A_SUBSCRIPT = r"(?:^|[\w\s=\ud800])\[[^\]\[]{0,200}[\0\ud800]"
_ASSIGNMENT = r"([^\W\d]\w*)(?:\[[^\]]*\])?\+?="
_EXPANDED_VARIABLES = frozenset(("BASH_ENV", "ENV", "PS4", "PROMPT_COMMAND"))
_COMPARISONS = frozenset(("-eq", "-ne", "-lt", "-le", "-gt", "-ge"))
_STDIN = "<"  # among the holders: the input of a compound command, which any command inside may read
_MOST_DEPTH, _MOST_PASSES, _MOST_WORK = 4, 8, 300_000


def in_command(words: list[str], by_variable: int | None = None) -> list[Hazard]:
    """Return the hazards of a program and its arguments, in which `ITEM` stands for the placeholder.

    The word at `by_variable` is a shell's script that gets the value through a variable, and not as part of its text.
    """
    return list(dict.fromkeys(_Search().command(words, "", set(), depth=0, by_variable=by_variable)))


class _Search:
    """One search through a command and its nested scripts, with a bound on the work that it may take.

    In its methods, `holders` has the names of the variables and files that may contain the item, and `depth` counts the
    shells around the code.
    """

    def __init__(self) -> None:
        self._work = 0  # about how many characters have been read; the server must not be kept busy

    def script(self, script: str, holders: set[str], depth: int) -> Iterator[Hazard]:
        """Yield the hazards in a shell script, after following the item through its variables and files."""
        if depth > _MOST_DEPTH:
            yield _TOO_INTRICATE
            return
        functions = {a or b for a, b in re.findall(r"\b(\w+) ?\(\)|\bfunction\s+(\w+)", script)}
        for _ in range(_MOST_PASSES):
            syntax = shell_syntax.parse(script, holders)
            found = {name for command in syntax.commands for name in _new_holders(command, holders, functions)}
            if found <= holders:
                break
            holders, self._work = holders | found, self._work + len(script)
            if self._work > _MOST_WORK:
                yield _TOO_INTRICATE
                return
        else:
            yield _TOO_INTRICATE
        if re.search(_TAKES_NUMBERS_OR_NAMES, script):
            yield _SUBSCRIPT
        if holders & _EXPANDED_VARIABLES or (holders and "@P}" in script):
            yield _EXPANDED_TWICE
        for expression in syntax.arithmetic:
            yield from _in_arithmetic(expression)
        for command in syntax.commands:
            yield from _in_builtin(command, has_bash_tests="[[" in script)
            yield from self.command(command.words, _stdin(command, holders), holders, depth)

    def command(
        self, words: list[str], stdin: str, holders: set[str], depth: int, by_variable: int | None = None
    ) -> Iterator[Hazard]:
        """Yield the hazards in one simple command, including those in any code that it passes to an interpreter."""
        if not (holders or has_item(stdin) or any(map(has_item, words))):
            return
        words = _with_found_names(words, stdin)
        for word in words:
            if word.startswith("BASH_ENV=") and has_item(word):
                yield _EXPANDED_TWICE
        for code in interpreters.code_in(words, stdin, holders):
            self._work += len(code.text) + len(words)
            if self._work > _MOST_WORK:
                yield _TOO_INTRICATE
                return
            if has_item(code.text) and (code.word is None or code.word != by_variable):
                yield _pasted(code)
            if code.is_shell:
                given = {match[1] for word in words if has_item(word) and (match := re.match(_ASSIGNMENT, word))}
                given |= {ARGUMENTS} if any(map(has_item, code.arguments)) else set()
                given |= {_STDIN} if has_item(stdin) and code.text != stdin else set()
                if holders or given or has_item(code.text):
                    yield from self.script(code.text, holders | given, depth + 1)


def _stdin(command: Command, holders: set[str]) -> str:
    """Return what the command may read on its standard input, including input inherited from a compound command."""
    return shell_syntax.input_of(command) or DERIVED * (_STDIN in holders)


def _new_holders(command: Command, holders: set[str], functions: set[str]) -> Iterator[str]:
    """Yield the variables and files into which this command may put the item."""
    words, reads_item = command.words, has_item(_stdin(command, holders))
    if reads_item and command.is_compound:
        yield _STDIN
    if reads_item and {"read", "mapfile", "readarray"} & set(words):
        yield from ("REPLY", "MAPFILE", *words[1:])
    if reads_item or any(map(has_item, words)):
        yield from (posixpath.normpath(path) for path in command.output_files if path != UNKNOWN)
    if not any(map(has_item, words)):
        return
    yield from (match[1] for word in words if has_item(word) and (match := re.match(_ASSIGNMENT, word)))
    if words[0] in ("for", "select"):
        yield words[1]
    if words[:2] == ["printf", "-v"]:
        yield words[2]
    if words[0] == "set" or words[0] in functions:
        yield ARGUMENTS
    if "=~" in words:
        yield "BASH_REMATCH"


def _in_arithmetic(expression: str) -> Iterator[Hazard]:
    """Yield a hazard if the item appears in this arithmetic expression of the shell."""
    if ITEM in expression:
        yield _ARITHMETIC
    elif has_item(expression):
        yield _EXPANDED_TWICE


def _in_builtin(command: Command, *, has_bash_tests: bool) -> Iterator[Hazard]:
    """Yield the hazards of what bash itself evaluates in a command's arguments."""
    words = command.words
    if has_item(command.duplicated):
        yield _EXPANDED_TWICE
    if not any(map(has_item, words)):
        return
    name = words[1] if words[0] in ("builtin", "command") else words[0]
    if name == "let":
        yield from _in_arithmetic(" ".join(words))
    if has_bash_tests and name not in ("[", "test"):
        for left, right in pairwise(words):
            yield from _in_arithmetic(left + right if {left, right} & _COMPARISONS else "")
    declares = name in ("declare", "typeset", "local", "readonly", "export")
    if declares and any(re.match(r"-\w*i", word) for word in words):
        yield from _in_arithmetic(" ".join(words))
    # A declaration evaluates an array that it is given as text: declare -a list='($(command))'.
    if declares:
        yield _ARRAY
    if declares and any(re.match(r"-\w*[aAn]|[^=]*[\0\ud800]", word) for word in words):
        yield _EXPANDED_TWICE
    prints = name in ("echo", "printf") and "-v" not in words and not any("_[" in word for word in words)
    if name == "compgen" or (not prints and any(re.search(_IN_A_SUBSCRIPT, word) for word in words)):
        yield _EXPANDED_TWICE


def _with_found_names(words: list[str], stdin: str) -> list[str]:
    """Return the words with the item wherever `xargs` or `find` would put it."""
    for at, word in enumerate(words):
        name, head, rest = program_name(word), words[: at + 1], words[at + 1 :]
        if name == "xargs" and has_item(stdin):
            option = re.search(r"(?:^| )(?:-[0rt]*I ?|-i|--replace=?)(\S*)", " ".join(rest))
            replaced = option and (option[1] or "{}")
            if replaced:
                return [*head, *(each.replace(replaced, DERIVED) for each in rest)]
            return [*words, DERIVED]
        if name == "find":
            return [*head, *(each.replace("{}", DERIVED) for each in rest)] if has_item("".join(rest)) else words
    return words


def _pasted(code: Code) -> Hazard:
    """Return the hazard of a value that becomes part of the code. In quotes, spaces are harmless too."""
    if code.program == "sed":
        delimiters = re.findall(r"(?<![A-Za-z])[sy]([!-/:-@^|~])|(?:^|[;{,])\s*(/)", code.text)
        unsafe = b"|".join([_NOT_PLAIN_WORDS, *{re.escape(a or b).encode() for a, b in delimiters}])
    elif code.is_shell:
        places = set(shell_syntax.parse(code.text).places)
        unsafe = _NOT_PLAIN if not places or places & {Place.UNQUOTED, Place.ARITHMETIC} else _NOT_PLAIN_WORDS
    else:
        outside_strings = re.sub(r"""(?s)'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+(?:"|\Z)""", "", code.text)
        unsafe = _NOT_PLAIN if has_item(outside_strings) else _NOT_PLAIN_WORDS
    if code.text == ITEM:
        remedy = "To run each line as a shell command, use --commands."
    else:
        remedy = "Pass the placeholder as an argument of its own, or have the code read the variable TASKYARD_ITEM."
    return Hazard(unsafe, f"would be read as code by {printable(code.program)[:60]}.\n{remedy}")
