"""The marks in `--output`, `--error` and `--task-env`, which the worker fills in as it launches an attempt."""

import re
from collections.abc import Collection, Mapping

NAMES = ("job", "index", "restarts", "host", "hosts", "worker", "cpus", "gpus", "brace")
_MARK = rf"\{{({'|'.join(NAMES)})(?::([0-9]{{1,2}}))?\}}"


def filled(text: bytes, values: Mapping[bytes, bytes]) -> bytes:
    """`{index:4}` is padded with zeros to four digits."""
    return re.sub(_MARK.encode(), lambda mark: values[mark[1]].zfill(int(mark[2] or 0)), text)


def has(text: bytes, name: str) -> bool:
    return any(mark[1] == name.encode() for mark in re.finditer(_MARK.encode(), text))


def without(text: str, but: Collection[str] = ()) -> str:
    return re.sub(_MARK, lambda mark: mark[0] if mark[1] in but else "", text)


def literal(text: str) -> str:
    """`text`, such that filling it in changes nothing."""
    return text.replace("{", "{brace}")
