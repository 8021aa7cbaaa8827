"""Match the placeholders in a command to the columns of a table."""

import re
from collections.abc import Iterable
from unicodedata import normalize

# A placeholder like this must name a column. Other text in braces is left alone unless it does.
COLUMN_LIKE = r"[^\W\d][\w.-]*"
IN_BRACES = r"\{[^\s{}][^{}]{0,255}\}"


def key_of(name: str) -> str:
    """Return a form of the name that is the same for `learning_rate` and `Learning Rate`."""
    return re.sub(r"[\s_-]+", "_", normalize("NFKC", name).casefold().strip())


def names_in(command: Iterable[str]) -> set[str]:
    """Return the text in braces that may name a column, leaving out `${NAME}` and `{{name}}`."""
    pattern = rf"\$\{{\w+\}}|\{{\{{{COLUMN_LIKE}\}}\}}|({IN_BRACES})"
    return {mark[1:-1] for word in command for mark in re.findall(pattern, word) if mark}
