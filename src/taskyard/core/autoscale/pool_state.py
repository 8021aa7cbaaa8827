"""What the core keeps in memory for pools. Only the members are saved; the rest follows from them."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from taskyard.core.state.job import Job, TaskGroup
from taskyard.model.configuration.members import Member
from taskyard.model.configuration.pool_settings import Pool
from taskyard.model.configuration.settings import Settings
from taskyard.model.records import WorkerRecord


@dataclass(slots=True, eq=False)
class PoolState:
    """One pool's workers. It outlasts the pool's settings while any is left."""

    name: str
    settings: Pool | None = None
    members: dict[str, Member] = field(default_factory=dict)
    # Each member is in one of these four. The times say since when, oldest first.
    starting: dict[str, float] = field(default_factory=dict)
    idle: dict[str, float] = field(default_factory=dict)
    busy: dict[str, float] = field(default_factory=dict)
    stopping: dict[str, float] = field(default_factory=dict)
    draining: set[str] = field(default_factory=set)  # of the busy ones
    abandoned: set[str] = field(default_factory=set)  # in an engine no longer used, lost, or withdrawn unstarted
    ended_at: dict[str, float] = field(default_factory=dict)  # when the engine first said so
    unfit: dict[str, float] = field(default_factory=dict)  # idle ones that refuse all that waits, and when they go
    sample: WorkerRecord | None = None  # the last to attach, which shows what the settings leave open
    target: int = 0
    delay: str = ""  # the engine's words on why a worker has not started yet
    failures: int = 0  # in a row
    error: str = ""  # the last
    error_at: float = 0.0
    unanswered: bool = False  # that error was a listing's, so a listing that works ends it
    next_try: float = 0.0
    wake_at: float | None = None

    @property
    def most(self) -> int:
        return (self.settings.max or 0) if self.settings and not self.settings.missing else 0

    @property
    def size(self) -> int:
        """What counts against `max`. The end of an abandoned worker may be long in coming, or never be confirmed."""
        return len(self.members) - sum(name in self.stopping for name in self.abandoned)

    def file(self, name: str, siblings: dict[str, float] | None, now: float) -> None:
        for each in (self.starting, self.idle, self.busy, self.stopping):
            each.setdefault(name, now) if each is siblings else each.pop(name, None)


@dataclass(slots=True, eq=False)
class Line:
    """Queued lots that need the same of a worker."""

    groups: dict[TaskGroup, int] = field(default_factory=dict)  # and how many tasks of each are ready
    count: int = 0

    @property
    def head(self) -> TaskGroup:
        return next(iter(self.groups))


class Waiting:
    """The queued tasks, counted by line, so that sizing a pool costs neither every task nor every job."""

    def __init__(self) -> None:
        self.lines: dict[Hashable, Line] = {}
        self.open: dict[Hashable, Line] = {}  # those that are not known to suit no pool
        self.stale: dict[int, Job] = {}
        self._keys: dict[TaskGroup, Hashable] = {}

    def catch_up(self) -> None:
        for job in self.stale.values():
            for group in job.groups.values():
                self._recount(group)
        self.stale = {}

    def _recount(self, group: TaskGroup) -> None:
        old, new = self._keys.pop(group, None), _key(group) if group.queued else None
        if old is not None:
            line = self.lines[old]
            line.count -= line.groups[group]
            if new != old:
                del line.groups[group]
            if not line.groups:
                del self.lines[old]
                self.open.pop(old, None)
        if new is not None:
            if new not in self.lines:
                self.lines[new] = self.open[new] = Line()
            self._keys[group], line = new, self.lines[new]
            line.groups[group] = group.ready.count - group.nominations
            line.count += line.groups[group]


def is_settled(group: TaskGroup) -> bool:
    """Whether its shape and terms say all about what it needs, and how many of its tasks may run."""
    job = group.job
    has_estimate = group.task_config.time_limit_seconds is None and job.estimate_seconds is not None
    return not (
        job.kind.served_by
        or job.kind.is_long_running
        or job.config.max_running
        or group.request.undealt
        or has_estimate
    )


def _key(group: TaskGroup) -> Hashable:
    task_config = group.task_config
    return (
        (group.request, task_config.time_limit_seconds, task_config.outlasts_seconds, group.job.config.user)
        if is_settled(group)
        else group
    )


class Pools:
    def __init__(self, members: list[Member]) -> None:
        self.pool_states: dict[str, PoolState] = {}
        self.members: dict[str, Member] = {}
        self.waiting = Waiting()
        self.settings_seen: Settings | None = None
        self.changes_seen = 0  # of the ledger's log
        self.is_stale = False  # for a reason that neither that log nor the waiting tasks show
        for member in members:
            self.add(member)

    def add(self, member: Member) -> None:
        self.members[member.name] = self.pool_state(member.pool).members[member.name] = member

    def pool_state(self, name: str) -> PoolState:
        return self.pool_states.get(name) or self.pool_states.setdefault(name, PoolState(name))
