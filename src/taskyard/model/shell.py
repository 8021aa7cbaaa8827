"""Put values into a shell script without letting them become code.

A placeholder is replaced by a reference to a variable, never by the value. The scan below only decides how to quote
that reference so that the value stays one word.
"""

import re
from enum import Enum, auto

import msgspec

from taskyard.model.errors import BadInput
from taskyard.model.text import to_bytes

_MARK = "\0"  # stands for a placeholder during the scan; no script holds one


class Script(msgspec.Struct):
    text: str
    variables: dict[str, int]
    arithmetic_fields: set[int]


class _In(Enum):
    COMMAND = auto()
    BACKTICKS = auto()
    CASE = auto()  # a command in which ) ends a pattern
    SINGLE_QUOTES = auto()
    DOUBLE_QUOTES = auto()
    ARITHMETIC = auto()
    DOCUMENT = auto()


_UNQUOTED = (_In.COMMAND, _In.BACKTICKS, _In.CASE)
_REFERENCES = dict.fromkeys(_UNQUOTED, '"${%s}"') | {_In.SINGLE_QUOTES: "'\"${%s}\"'"}
_COMMAND_START = r"(?:^|[;&|(){`\n]|\b(?:do|then|else|in))[ \t]*\Z"
_TOKEN = r"""\$\(\(|\$\(|\bcase(?=\s)|\besac\b|<<<|<<-?[ \t]*(?:'[^']*'|"[^"]*"|\\?\w+)|[\s\S]"""


def with_variables(pieces: list[str | int]) -> Script:
    fields = [piece for piece in pieces if isinstance(piece, int)]
    text = "".join(piece if isinstance(piece, str) else _MARK for piece in pieces)
    script = Script("", {}, set())
    if not fields:
        return Script(text, {}, set())
    literals, places = text.split(_MARK), _places(text)
    for literal, field, (place, in_arithmetic) in zip(literals, fields, places, strict=False):
        names = {known: name for name, known in script.variables.items()}
        name = names.get(field, f"TASKYARD_VALUE_{len(names) + 1}")
        script.variables[name] = field
        if in_arithmetic:
            script.arithmetic_fields.add(field)
        if place is not _In.SINGLE_QUOTES:
            literal = _defused(literal)
        script.text += literal + _REFERENCES.get(place, "${%s}") % name
    script.text += literals[-1]
    return script


def _defused(literal: str) -> str:
    """A backslash or a dollar sign just before a placeholder would otherwise change the reference."""
    stem = literal.removesuffix("$")
    escaped = (len(stem) - len(stem.rstrip("\\"))) % 2
    if literal.endswith("$"):
        return literal if escaped else stem + "\\$"
    return literal + "\\" * escaped


def _places(text: str) -> list[tuple[_In, bool]]:
    """For each placeholder, what it stands in, and whether that is within arithmetic."""
    stack, places, at = [_In.COMMAND], [], 0
    documents: list[str] = []  # the end words of here-documents that begin after this line
    tokens = re.compile(_TOKEN)
    while match := tokens.match(text, at):
        token, at, place = match[0], match.end(), stack[-1]
        if token.startswith("<<") and place not in _UNQUOTED:
            at = match.start() + 1
        elif token == _MARK:
            places.append((place, _In.ARITHMETIC in stack))
        elif place is _In.SINGLE_QUOTES:
            if token == "'":
                stack.pop()
        elif token == "\\":
            at += text[at : at + 1] != _MARK
        elif token == "$((":
            stack += [_In.ARITHMETIC] * 2
        elif token == "$(":
            stack.append(_In.COMMAND)
        elif token == "`":
            stack = stack[:-1] if place is _In.BACKTICKS else [*stack, _In.BACKTICKS]
        elif place is _In.DOUBLE_QUOTES:
            if token == '"':
                stack.pop()
        elif token == "\n" and documents and place is not _In.ARITHMETIC:
            at, stack = _at_document_line(text, at, stack, documents)
        elif place is _In.DOCUMENT:
            continue
        elif token in ("'", '"'):
            stack.append(_In.SINGLE_QUOTES if token == "'" else _In.DOUBLE_QUOTES)
        elif token == "(":
            stack.append(_In.ARITHMETIC if place is _In.ARITHMETIC or text[at : at + 1] == "(" else _In.COMMAND)
        elif token in ("case", "esac") and re.search(_COMMAND_START, text[max(at - 200, 0) : at - 4]):
            stack = [*stack, _In.CASE] if token == "case" else stack[:-1] if place is _In.CASE else stack
        elif token == ")" and len(stack) > 1 and place not in (_In.BACKTICKS, _In.CASE):
            stack.pop()
        elif token == "#" and (at == 1 or text[at - 2] in " \t\n;&|("):
            end = at + len(text[at:].partition("\n")[0])
            places += [(_In.COMMAND, False)] * text.count(_MARK, at, end)
            at = end
        elif token.startswith("<<") and token != "<<<":
            documents.append(token[2:].lstrip("- \t"))
    return places + [(_In.COMMAND, True)] * (text.count(_MARK) - len(places))


def _at_document_line(text: str, at: int, stack: list[_In], documents: list[str]) -> tuple[int, list[_In]]:
    """At the start of a line of a here-document: where the scan goes on, and in what."""
    outside = stack[:-1] if stack[-1] is _In.DOCUMENT else stack
    line = text[at:].partition("\n")[0]
    word = documents[0].strip("'\"\\")
    if line.lstrip("\t") == word:
        documents.pop(0)
        return at + len(line), outside
    if word == documents[0]:
        return at, [*outside, _In.DOCUMENT]
    if _MARK in line:
        raise BadInput("a placeholder stands in a quoted here-document, where nothing is filled in. Unquote its word.")
    return at + len(line), [*outside, _In.DOCUMENT]


def quote(word: str) -> str:
    """`word` as a shell reads it back, in printable characters."""
    if re.fullmatch(r"[\w@%+=:,./-]+|\{(?:\w*|\.|/\.?)\}", word):
        return word
    if word.isprintable():
        return "'" + word.replace("'", "'\\''") + "'"
    spelled = (c if c.isprintable() and c not in "'\\" else "".join(map(_escape, to_bytes(c))) for c in word)
    return f"$'{''.join(spelled)}'"


def _escape(byte: int) -> str:
    return {10: "\\n", 9: "\\t"}.get(byte, f"\\x{byte:02x}")
