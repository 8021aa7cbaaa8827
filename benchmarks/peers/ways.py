"""What a contestant can do, once it is set up. This is imported before its clock starts, so it imports little."""

import subprocess
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Calls:
    """How a contestant runs any function."""

    submit: Callable[..., Any]  # takes the function and its arguments, and returns a future
    result: Callable[[Any], Any] = lambda future: future.result()
    takes_futures: bool = True  # as arguments


@dataclass(frozen=True)
class Ways:
    commands: Callable[[list[str], int], int] | None = None  # runs one so often, and says how many succeeded
    map: Callable[[int], Iterable[int]] | None = None  # the squares of so many numbers, with a call for each
    call: Callable[[int], int] | None = None  # one square
    calls: Calls | None = None
    lines: Callable[[int, list[str]], str] | None = None  # the output of `echo N` for each N from 1, with options
    uncounted_seconds: float = 0  # of its start, spent on the benchmark's own precautions


def square(number: int) -> int:
    return number * number


def succeeds(command: list[str], _: int = 0) -> bool:
    return subprocess.call(command, stdin=subprocess.DEVNULL) == 0
