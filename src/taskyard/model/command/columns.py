"""Match the placeholders in a command to the columns of a table."""

import re
from collections.abc import Iterable
from unicodedata import normalize

# A placeholder like this must name a column. Other text in braces is left alone unless it does.
COLUMN_LIKE = r"[^\W\d][\w.-]*"
IN_BRACES = r"\{[^\s{}][^{}]{0,255}\}"


def key_of(name: str) -> str:
    """Normalize a column's name, so that `learning_rate` and `Learning Rate` give the same key."""
    return re.sub(r"[\s_-]+", "_", normalize("NFKC", name).casefold().strip())


def names_in(command: Iterable[str]) -> set[str]:
    """Return the text in braces that may name a column, leaving out `${NAME}` and `{{name}}`."""
    pattern = rf"\$\{{\w+\}}|\{{\{{{COLUMN_LIKE}\}}\}}|({IN_BRACES})"
    return {found[1:-1] for word in command for found in re.findall(pattern, word) if found}
