"""The races of calls that carry real values, and their targets."""

import io
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from benchmarks.measuring import MissingInput, Plan, Race, Result
from benchmarks.peers.races import FOR_CALLS, entered
from benchmarks.peers.turns import ROOT, Ask, contestant, take_turns

KB, MB = 1000, 1000**2
_RELEASE, _RELEASE_COMMIT = "0.1.0", "256db06"
_NAMES = {"array": "arrays", "bytes": "`bytes`", "frame": "data frames", "tensor": "torch tensors"}
_HOW = {"echo": "sent and returned", "arguments": "as arguments", "results": "as results"}


class Work(NamedTuple):
    """Some calls that are timed together."""

    shape: str  # one of those in `values.py`
    count: int  # of values, at full scale
    size: int = 0  # of each, in bytes
    kind: str = "array"

    def scaled(self, plan: Plan) -> "Work":
        count = plan.size(self.count)
        return self._replace(count=max(1 << count.bit_length() - 1, 2) if self.shape == "tree" else count)

    def __str__(self) -> str:
        size = f"{self.size // MB} MB" if self.size >= MB else f"{self.size // KB} KB"
        if self.shape == "tree":
            return f"a tree of {self.count - 1:,} additions"
        if self.shape == "pipeline":
            return f"{self.count} pipelines: make {size}, double it, sum it"
        return f"{self.count:,} {_NAMES[self.kind]} of {size}, {_HOW[self.shape]}"


_TABLE = (
    Work("echo", 2000, 10 * KB),
    Work("echo", 1000, 100 * KB),
    Work("echo", 200, MB),
    Work("arguments", 20, 20 * MB),
    Work("results", 20, 20 * MB),
)
_PIPELINE, _TREE = Work("pipeline", 16, 20 * MB), Work("tree", 4096)
_BETWEEN = (Work("echo", 1000, 30 * KB), Work("echo", 400, 300 * KB), Work("echo", 40, 5 * MB))


@contextmanager
def _started(plan: Plan) -> Iterator[dict[str, Ask]]:
    """Start Taskyard and its peers. All stay up while they take turns, so that the machine's drift hits them alike."""
    with ExitStack() as stack:
        yield {name: stack.enter_context(contestant(name, 2, plan)) for name in entered(plan, FOR_CALLS)}


def _race(plan: Plan, contestants: Mapping[str, Ask], work: Work) -> Race:
    """Time a work for each contestant, after a short round that imports what it needs."""
    work, order = work.scaled(plan), f"{work.shape}:{work.kind}:{work.size}"
    for ask in contestants.values():
        ask(order, max(work.count // 4, 2))
    samples = take_turns(plan.repeats, {name: partial(ask, order, work.count) for name, ask in contestants.items()})
    return Race(str(work), "s", samples, more_is_better=False)


def _rate_over(race: Race, peer: str, target: float, *, ours: str = "Taskyard") -> Iterator[Result]:
    """Yield our rate over a peer's, if that has taken part, with the times of all."""
    if peer in race.samples:
        times = ", ".join(f"{name} {race.show(race.median(name))} s" for name in race.samples)
        ratio = race.median(peer) / race.median(ours)
        yield Result(f"{race.work}: rate over {peer}", ratio, "at least", target, "x", times)


def _by_size(plan: Plan, *works: Work) -> Iterator[Result]:
    """Race these works. Up to 100 KB the targets are set by the process pool and Ray, and beyond by the best peer."""
    with _started(plan) as contestants:
        for work in works:
            race = _race(plan, contestants, work)
            if work.size <= 100 * KB:
                yield from _rate_over(race, "ProcessPool", 1)
                yield from _rate_over(race, "Ray", 2)
            elif peers := race.samples.keys() - {"Taskyard"}:
                yield from _rate_over(race, min(peers, key=race.median), 1.2)


def arrays(plan: Plan) -> Iterator[Result]:
    """Calls with arrays of 10 KB to 20 MB, against the peers."""
    return _by_size(plan, *_TABLE)


def sizes(plan: Plan) -> Iterator[Result]:
    """Calls with arrays of the sizes in between, against the peers."""
    return _by_size(plan, *_BETWEEN)


def _of_kind(plan: Plan, kind: str) -> Iterator[Result]:
    """Race the table's works with another kind of value, and half as many calls."""
    return _by_size(plan, *(work._replace(kind=kind, count=work.count // 2) for work in _TABLE))


def byte_strings(plan: Plan) -> Iterator[Result]:
    """Calls with `bytes` of 10 KB to 20 MB, against the peers."""
    return _of_kind(plan, "bytes")


def frames(plan: Plan) -> Iterator[Result]:
    """Calls with data frames of 10 KB to 20 MB, against the peers."""
    return _of_kind(plan, "frame")


def tensors(plan: Plan) -> Iterator[Result]:
    """Calls with torch tensors of 10 KB to 20 MB, against the peers."""
    if not find_spec("torch"):
        raise MissingInput("it needs PyTorch in the benchmarks' environment")
    return _of_kind(plan, "tensor")


def futures(plan: Plan) -> Iterator[Result]:
    """A pipeline of large arrays and a tree of tiny calls, with futures as arguments, against the peers."""
    with _started(plan) as contestants:
        race = _race(plan, contestants, _PIPELINE)
        yield from _rate_over(race, "Ray", 1.5)
        peak = contestants["Taskyard"]("peak", 0)
        yield Result(f"{race.work}: the client's memory", peak, "under", 100, " MB", "its peak resident size")
        yield from _rate_over(_race(plan, contestants, _TREE), "Ray", 4)


@contextmanager
def _source_of_release(plan: Plan) -> Iterator[str]:
    """Unpack the earlier release from the repository's history, and yield the folder to import it from."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", _RELEASE_COMMIT, "src"], capture_output=True)
    if archive.returncode:
        raise MissingInput(f"it needs the repository's history, for release {_RELEASE}")
    with tempfile.TemporaryDirectory(dir=plan.disk) as folder, tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
        yield f"{folder}/src"


def remote(plan: Plan) -> Iterator[Result]:
    """Calls with arrays on a worker in another network namespace, over TLS, against release 0.1.0."""
    with ExitStack() as stack:
        source = stack.enter_context(_source_of_release(plan))
        contestants = {
            "Taskyard": stack.enter_context(contestant("Taskyard-remote", 2, plan)),
            _RELEASE: stack.enter_context(contestant("Taskyard-remote", 2, plan, source)),
        }
        for work in (*_TABLE, _BETWEEN[0], _PIPELINE, _TREE):
            yield from _rate_over(_race(plan, contestants, work._replace(count=work.count // 2)), _RELEASE, 1)
