"""The definitions that the pickler shares with its callers. They need no import of cloudpickle."""

import sys
from collections.abc import Callable
from enum import Enum
from typing import Any

SCALARS = frozenset({int, float, str, bytes, bool, type(None), complex})
Reducer = Callable[[object], tuple[Any, ...] | None]


class Purpose(Enum):
    """What a pickle is for. That decides how it holds the script's functions and classes."""

    CALL = "call"  # they share the runner's copy of the script's globals
    RESULT = "result"  # a class that the client has sent goes back as its name alone
    COPY = "copy"  # they are complete, and have globals of their own
    NAME = "name"  # as COPY, but it is only hashed, to name a class
    DIGEST = "digest"  # it is only hashed, to tell whether a value has changed


class StandIn:
    """An object whose mere presence in a call changes where the call runs, as a context's does."""

    def is_plain(self) -> bool:
        """Return whether the standard pickler is enough for it."""
        return False


class Rebuilt:
    """An object that is unpickled as the result of `make(*arguments)`."""

    def __init__(self, make: Callable[..., object], *arguments: object) -> None:
        self._reduction = make, arguments

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduction


def own_modules() -> dict[str, str]:
    """Return the files of the user's own modules, by name. Installed packages are left out, as nobody edits them."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return {name: path for name, path in files.items() if isinstance(path, str) and not is_installed(path)}


def is_installed(path: str) -> bool:
    """Return whether a path belongs to Python itself or to an installed package."""
    in_prefix = path.startswith((sys.prefix + "/lib", sys.base_prefix + "/lib"))
    return in_prefix or "/site-packages/" in path or "/dist-packages/" in path
