"""What a runner does about functions that a process pool would fail on obscurely, such as generators."""

import os
import reprlib
import sys
import traceback
import types
from typing import Any, NoReturn

UNFINISHED = frozenset({types.CoroutineType, types.GeneratorType, types.AsyncGeneratorType})
_MOST_CHARACTERS = 200  # of a call's arguments, in words
_NO_DEBUGGER = (
    "A call has no terminal, so it cannot stop in a debugger. Call the function directly in your own process, "
    "or catch the call's exception and use pdb.post_mortem(error.__traceback__)."
)


def finish(value: Any) -> object:
    """Return the result of a call that returned one of the types in `UNFINISHED`. A coroutine gets a new event loop."""
    if isinstance(value, types.CoroutineType):
        import asyncio

        value = asyncio.run(value)
    if isinstance(value, types.GeneratorType | types.AsyncGeneratorType):
        raise TypeError(
            f"the call returned a generator, {value.__qualname__}, which cannot leave its process. "
            "Return a list instead, as in `return list(...)`, or submit one call for each item."
        )
    return value


def end_forked_child(error: BaseException) -> NoReturn:
    """End a process that a call has forked, and in which the call raised this error, with Python's usual status."""
    status = 1
    try:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = (error.code or 0) & 0xFF
        else:
            traceback.print_exception(error)
    finally:
        os._exit(status)


def refuse_breakpoints() -> None:
    """Make `breakpoint()` raise an error that says what to do, unless PYTHONBREAKPOINT chooses what it does."""
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _refuse


def _refuse(*arguments: object, **keywords: object) -> NoReturn:
    raise RuntimeError(f"breakpoint() was reached in a call. {_NO_DEBUGGER}")


def explain(error: BaseException) -> None:
    """Add advice to the error with which `pdb.set_trace()` ends when it finds no input."""
    if (bdb := sys.modules.get("bdb")) and isinstance(error, bdb.BdbQuit | SystemExit):
        modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
        if modules & {"bdb", "pdb"}:
            error.add_note(_NO_DEBUGGER)


def describe_arguments(arguments: tuple[object, ...]) -> str:
    """Return a call's arguments as one short line, for the exception of a `map`."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = _MOST_CHARACTERS // 2
    try:
        text = " ".join(", ".join(map(shortener.repr, arguments[:10])).split("\n"))
    except Exception:
        return ""
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 3] + "..."
