"""Which Python calls wait for which. The rules are in `kinds.call_inputs`."""

from dataclasses import dataclass, field

from taskyard.model.call_graph import Link, Task
from taskyard.model.records import Outcome


@dataclass(slots=True)
class LinkedCall:
    """An unfinished call that takes the results of other calls."""

    link: Link
    sources: list[Task] = field(default_factory=list)  # those that count it as a user
    missing: int = 0  # how many of them have yet to end
    workers: tuple[str, ...] = ()  # the worker that made each of its large inputs, where that is known


@dataclass(slots=True)
class Source:
    """A call whose result some linked calls need."""

    waiters: list[Task] | None  # the calls that wait for its end; None once its result is stored
    users: int = 0  # how many linked calls need it


@dataclass(slots=True)
class CallGraph:
    """The links between calls. It holds no values; those are in the store."""

    linked: dict[int, dict[int, LinkedCall]] = field(default_factory=dict)  # by job and position
    sources: dict[int, dict[int, Source]] = field(default_factory=dict)  # by job and position
    awaiting_calls: set[int] = field(default_factory=set)  # the jobs with a source that their client has yet to send
    made_on: dict[str, str] = field(default_factory=dict)  # the worker that made each recent blob; not saved
    outcomes: list[Outcome] | None = None  # those of the step in which the graph last caught up
    outcomes_seen: int = 0  # how many of them it has taken in
