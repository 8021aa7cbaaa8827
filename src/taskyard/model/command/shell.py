"""Put values into a shell script without letting them become code.

A placeholder is replaced by a reference to a variable, never by the value. The reference is quoted such that the value
stays one word. `hazards.py` finds the places where a script would go on to evaluate it.
"""

import re

from taskyard.model.errors import BadInput
from taskyard.model.text import to_bytes


def with_variables(pieces: list[str | int], arguments: int | None = None) -> tuple[str, dict[str, int]]:
    """Return the script with a reference in place of each field, and the field that each variable must hold.

    The field `arguments` needs no variable, and refers to all the arguments of the script.
    """
    fields = [piece for piece in pieces if isinstance(piece, int)]
    if not fields:
        return "".join(map(str, pieces)), {}
    from taskyard.model.command.shell_syntax import ITEM, Place, parse

    references = {Place.UNQUOTED: '"${%s}"', Place.SINGLE_QUOTES: "'\"${%s}\"'", Place.DOLLAR_QUOTES: "'\"${%s}\"$'"}
    text = "".join(piece if isinstance(piece, str) else ITEM for piece in pieces)
    names = {field: f"TASKYARD_VALUE_{number}" for number, field in enumerate(dict.fromkeys(fields), 1)}
    *literals, last = text.split(ITEM)
    parts = []
    for literal, field, place in zip(literals, fields, parse(text).places, strict=True):
        if place is Place.QUOTED_DOCUMENT:
            raise BadInput(
                "a placeholder stands in a quoted here-document, where nothing is filled in. Unquote its word."
            )
        parts.append(literal if place is Place.SINGLE_QUOTES else _defused(literal))
        parts.append(references.get(place, "${%s}") % ("@" if field == arguments else names[field]))
    return "".join([*parts, last]), {name: field for field, name in names.items() if field != arguments}


def unquoted_fields(pieces: list[str | int]) -> set[int]:
    """Return the fields that stand outside any quotes somewhere in the script."""
    from taskyard.model.command.shell_syntax import ITEM, Place, parse

    fields = [piece for piece in pieces if isinstance(piece, int)]
    places = parse("".join(piece if isinstance(piece, str) else ITEM for piece in pieces)).places
    return {field for field, place in zip(fields, places, strict=True) if place is Place.UNQUOTED}


def _defused(literal: str) -> str:
    """Escape a backslash or dollar sign at the end of literal text, which would change the reference that follows."""
    stem = literal.removesuffix("$")
    escaped = (len(stem) - len(stem.rstrip("\\"))) % 2
    if literal.endswith("$"):
        return literal if escaped else stem + "\\$"
    return literal + "\\" * escaped


def quote(word: str) -> str:
    """Quote a word for a shell, using only printable characters."""
    if re.fullmatch(r"[\w@%+=:,./-]+|\{(?:\w*|\.|/[./]?)\}", word):
        return word
    if word.isprintable():
        return "'" + word.replace("'", "'\\''") + "'"
    spelled = (c if c.isprintable() and c not in "'\\" else "".join(map(_escape, to_bytes(c))) for c in word)
    return f"$'{''.join(spelled)}'"


def _escape(byte: int) -> str:
    """Return the escape for one byte inside bash's $'...' quotes."""
    return {10: "\\n", 9: "\\t"}.get(byte, f"\\x{byte:02x}")
