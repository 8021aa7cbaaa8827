"""What every benchmark is made of: a plan, interleaved samples, and results with targets."""

import operator
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

COMMAND_REPEATS = 4  # times the plan's, since one command is short and noisy
_RELATIONS = {"at least": operator.ge, "at most": operator.le, "over": operator.gt, "under": operator.lt}


@dataclass(frozen=True)
class Plan:
    scale: float
    repeats: int
    disk: Path  # where the servers keep their state
    peers: tuple[str, ...] = ()  # none: all

    def size(self, full: int) -> int:
        return max(round(full * self.scale), 1)


@dataclass(frozen=True)
class Result:
    work: str
    value: float
    relation: str
    target: float
    unit: str
    behind: str  # the medians that the value comes from

    @property
    def met(self) -> bool:
        return _RELATIONS[self.relation](self.value, self.target)


@dataclass(frozen=True)
class Race:
    work: str
    unit: str
    samples: dict[str, list[float]]  # by contestant
    more_is_better: bool

    def median(self, name: str) -> float:
        return statistics.median(self.samples[name])

    @staticmethod
    def show(value: float) -> str:
        return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


class MissingInput(Exception):
    """It needs files that are not part of the project."""


class WrongOutcome(Exception):
    """The work was not done, so its time means nothing."""


def expect(found: object, wanted: object, what: str) -> None:
    if found != wanted:
        raise WrongOutcome(f"{what}: found {found!r}, wanted {wanted!r}")


def medians(repeats: int, *samplers: Callable[[], float]) -> list[float]:
    """The samplers take turns, each round beginning with the next, so that drift hits all alike. Round 0 warms up."""
    samples: list[list[float]] = [[] for _ in samplers]
    for round_number in range(repeats + 1):
        for turn in range(len(samplers)):
            at = (round_number + turn) % len(samplers)
            samples[at].append(samplers[at]())
    return [statistics.median(each[1:]) for each in samples]


def timed(command: list[str], env: dict[str, str]) -> tuple[float, str]:
    """Its seconds from start to exit, and its stdout."""
    began = time.perf_counter()
    done = subprocess.run(command, env=env, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    expect(done.returncode, 0, f"the exit status of {' '.join(command)} ({done.stderr.strip()})")
    return seconds, done.stdout


def until(holds: Callable[[], object], what: str, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            raise WrongOutcome(f"gave up waiting for {what}")
        time.sleep(0.005)


def ms(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"
