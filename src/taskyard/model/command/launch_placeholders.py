"""Launch-time placeholders, such as `{host}`, in `--output`, `--error` and `--task-env`.

The worker fills them in as it launches an attempt. The placeholders in the command itself are in `placeholders.py`.
"""

import re
from collections.abc import Collection, Mapping

NAMES = ("job", "index", "serial", "restarts", "host", "hosts", "worker", "cpus", "gpus", "brace")
_PLACEHOLDER = rf"\{{({'|'.join(NAMES)})(?::([0-9]{{1,2}}))?\}}"


def filled(text: bytes, values: Mapping[bytes, bytes]) -> bytes:
    """Return the text with its placeholders replaced by their values. `{index:4}` is padded with zeros to 4 digits."""
    return re.sub(_PLACEHOLDER.encode(), lambda found: values[found[1]].zfill(int(found[2] or 0)), text)


def has(text: bytes, *names: str) -> bool:
    """Return whether the text has a placeholder with one of these names."""
    return any(found[1].decode() in names for found in re.finditer(_PLACEHOLDER.encode(), text))


def without(text: str, but: Collection[str] = ()) -> str:
    """Return the text with its placeholders removed, except those named in `but`."""
    return re.sub(_PLACEHOLDER, lambda found: found[0] if found[1] in but else "", text)


def literal(text: str) -> str:
    """Escape the text, so that filling in placeholders gives it back unchanged."""
    return text.replace("{", "{brace}")
