"""The races against other tools, and their targets."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import median

from benchmarks.measuring import Plan, Race, Result
from benchmarks.peers.driver import SLEEP_SECONDS
from benchmarks.peers.turns import contestant, take_turns

_FOR_COMMANDS = ("xargs", "parallel", "task-spooler", "HyperQueue", "Ray", "Dask", "ProcessPool")
FOR_CALLS = ("Ray", "Dask", "ProcessPool")


def entered(plan: Plan, peers: tuple[str, ...]) -> list[str]:
    return ["Taskyard", *(name for name in peers if name in plan.peers or not plan.peers)]


def _warm(
    plan: Plan, peers: tuple[str, ...], work: str, count: int, figure: Callable[[float], float], slots: int = 2
) -> dict[str, list[float]]:
    """All stay up while they take turns, so that the machine's drift hits them alike."""
    with ExitStack() as stack:
        samplers = {}
        for name in entered(plan, peers):
            ask = stack.enter_context(contestant(name, slots, plan))
            ask(work, max(count // 10, slots))
            samplers[name] = partial(ask, work, count)
        return {name: list(map(figure, seconds)) for name, seconds in take_turns(plan.repeats, samplers).items()}


def _against(race: Race, peer: str, relation: str, target: float) -> Iterator[Result]:
    if peer in race.samples:
        ours, theirs = race.median("Taskyard"), race.median(peer)
        behind = f"{race.show(ours)} and {race.show(theirs)} {race.unit}"
        yield Result(f"{race.work}: over {peer}", ours / theirs, relation, target, "x", behind)


def throughput(plan: Plan) -> Iterator[Race | Result]:
    """Short commands, against every peer."""
    count = plan.size(4000)
    rates = _warm(plan, _FOR_COMMANDS, "true", count, lambda seconds: count / seconds)
    yield (race := Race(f"{count:,} `true` commands", "a second", rates, more_is_better=True))
    yield from _against(race, "xargs", "at least", 0.9)
    if others := rates.keys() - {"Taskyard", "xargs"}:
        yield from _against(race, max(others, key=race.median), "over", 1)


def printing(plan: Plan) -> Iterator[Result]:
    """Short commands that each print a line, against xargs."""
    count = plan.size(4000)
    targets = {"print": 0.8, "print,--max-fails=1": 0.65, "print,--preemptible": 0.65}
    with contestant("Taskyard", 2, plan) as ours, contestant("xargs", 2, plan) as theirs:
        for ask in (ours, theirs):
            ask("print", max(count // 10, 2))
        samplers = {work: partial(ours, work, count) for work in targets} | {"xargs": partial(theirs, "print", count)}
        rates = {name: count / median(seconds) for name, seconds in take_turns(plan.repeats, samplers).items()}
    for work, target in targets.items():
        options = "".join(f", with `{option}`" for option in work.split(",")[1:])
        behind = f"{rates[work]:,.0f} and {rates['xargs']:,.0f} a second"
        title = f"{count:,} commands that print a line{options}: over xargs"
        yield Result(title, rates[work] / rates["xargs"], "at least", target, "x", behind)


def map_rate(plan: Plan) -> Iterator[Race | Result]:
    """A `map` of tiny Python calls, against the peers."""
    count = plan.size(15_000)
    rates = _warm(plan, (*FOR_CALLS, "ProcessPool-chunked"), "map", count, lambda seconds: count / seconds)
    yield (race := Race(f"`map` of {count:,} tiny calls", "a second", rates, more_is_better=True))
    yield from _against(race, "ProcessPool", "at least", 7)
    yield from _against(race, "Ray", "at least", 20)


def round_trip(plan: Plan) -> Iterator[Race | Result]:
    """One Python call and its result, against the peers."""
    times = _warm(plan, FOR_CALLS, "call", plan.size(500), lambda seconds: 1000 * seconds)
    yield (race := Race("one call and its result", "ms", times, more_is_better=False))
    yield from _against(race, "Ray", "at most", 0.6)


def cold_start(plan: Plan) -> Iterator[Race | Result]:
    """From nothing running to the first result, against every peer."""

    def first_result(name: str) -> float:
        with contestant(name, 2, plan) as ask:
            return 1000 * ask("first", 1)

    times = take_turns(plan.repeats, {name: partial(first_result, name) for name in entered(plan, _FOR_COMMANDS)})
    yield (race := Race("from nothing running to the first result", "ms", times, more_is_better=False))
    yield from _against(race, "Dask", "under", 1)


def sleeps(plan: Plan) -> Iterator[Race | Result]:
    """How busy many slots are kept with short tasks, against every peer.

    The target applies beside xargs alone, since the other peers use CPU time while they are idle.
    """
    slots, rounds = 64, plan.size(100)

    def race(plan: Plan) -> Race:
        busy = _warm(plan, _FOR_COMMANDS, "sleep", slots * rounds, lambda s: 100 * rounds * SLEEP_SECONDS / s, slots)
        return Race(f"{slots * rounds:,} sleeps of 100 ms on {slots} slots", "% busy", busy, more_is_better=True)

    yield (with_all := race(plan))
    duel = with_all if plan.peers == ("xargs",) else race(replace(plan, peers=("xargs",)))
    behind = f"xargs {duel.median('xargs'):.2f}%; each counted as exactly 100 ms, from the command's start to its exit"
    yield Result(f"{duel.work}, beside xargs alone: slots busy", duel.median("Taskyard"), "at least", 97, "%", behind)
