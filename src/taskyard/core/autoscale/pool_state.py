"""What the core keeps in memory for autoscaling. Only the members are saved, and the rest follows from them.

A member is a pool's worker, from when it is wanted until its engine has nothing left of it.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from taskyard.core.state.job import Job, TaskGroup
from taskyard.model.configuration.members import Member
from taskyard.model.configuration.pool_settings import Pool
from taskyard.model.configuration.settings import Settings
from taskyard.model.records import WorkerRecord


@dataclass(slots=True, eq=False)
class PoolState:
    """The members of one pool, and how starting them has gone. It outlasts the pool's settings while any is left."""

    name: str
    settings: Pool | None = None  # None once the pool has been removed
    members: dict[str, Member] = field(default_factory=dict)  # by name
    # Each member is in one of these four. The times say since when, oldest first.
    starting: dict[str, float] = field(default_factory=dict)
    idle: dict[str, float] = field(default_factory=dict)
    busy: dict[str, float] = field(default_factory=dict)
    stopping: dict[str, float] = field(default_factory=dict)
    draining: set[str] = field(default_factory=set)  # the busy members that take no more tasks
    # The members whose end may never be confirmed: the pool has left their engine, the engine has lost them, or they
    # were to be stopped while they still waited in the engine's queue.
    abandoned: set[str] = field(default_factory=set)
    ended_at: dict[str, float] = field(default_factory=dict)  # when the engine first said that each had ended
    unfit: dict[str, float] = field(default_factory=dict)  # when to stop each idle member that refuses all that waits
    sample: WorkerRecord | None = None  # the last worker to attach, which shows what the settings leave open
    target: int = 0  # how many workers it should have
    delay: str = ""  # the engine's words on why a worker has not started yet
    failures: int = 0  # how many tries to start a worker have failed in a row
    error: str = ""  # the last error
    error_at: float = 0.0  # when that came
    unanswered: bool = False  # that error came from a listing, so the next listing that works ends the back-off
    next_try: float = 0.0  # no worker is asked for before this time, after a failure
    wake_at: float | None = None  # the time of its timer

    @property
    def most(self) -> int:
        """The most workers that the pool may have, which is 0 while its settings are missing or incomplete."""
        return (self.settings.max or 0) if self.settings and not self.settings.missing else 0

    @property
    def size(self) -> int:
        """How many members count against `max`. Abandoned ones do not, since their end may never be confirmed."""
        return len(self.members) - sum(name in self.stopping for name in self.abandoned)

    def classify(self, name: str, table: dict[str, float] | None, now: float) -> None:
        """Put a member into one of `starting`, `idle`, `busy` and `stopping` or, with None, into none of them."""
        for each in (self.starting, self.idle, self.busy, self.stopping):
            if each is table:
                each.setdefault(name, now)
            else:
                each.pop(name, None)


@dataclass(slots=True, eq=False)
class Line:
    """Queued task groups that need the same of a worker."""

    groups: dict[TaskGroup, int] = field(default_factory=dict)  # and how many tasks of each are ready
    count: int = 0  # the ready tasks of all of them

    @property
    def head(self) -> TaskGroup:
        """The first of its groups, which stands for all of them."""
        return next(iter(self.groups))


class Waiting:
    """The queued tasks, counted by line, so that sizing a pool costs neither every task nor every job."""

    def __init__(self) -> None:
        self.lines: dict[Hashable, Line] = {}  # by `_key`
        self.open: dict[Hashable, Line] = {}  # those that are not known to suit no pool
        self.stale: dict[int, Job] = {}  # the jobs that have changed since they were counted
        self._keys: dict[TaskGroup, Hashable] = {}  # the line in which each group is counted

    def catch_up(self) -> None:
        """Count the groups of the stale jobs again."""
        for job in self.stale.values():
            for group in job.groups.values():
                self._recount(group)
        self.stale = {}

    def _recount(self, group: TaskGroup) -> None:
        """Bring the group's line, and its count there, up to date."""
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
            self._keys[group] = new
            line = self.lines[new]
            line.groups[group] = group.ready.count - group.nominations
            line.count += line.groups[group]


def is_settled(group: TaskGroup) -> bool:
    """Return whether the group's task configuration says all about what it needs, and how many tasks may run."""
    job = group.job
    has_estimate = group.task_config.time_limit_seconds is None and job.estimate_seconds is not None
    needs_replica = job.kind.served_by or job.kind.is_long_running
    return not (needs_replica or job.config.max_running or group.request.is_unsized or has_estimate)


def _key(group: TaskGroup) -> Hashable:
    """Return the key of the group's line. A group that is not settled has a line of its own."""
    if not is_settled(group):
        return group
    task_config = group.task_config
    return group.request, task_config.time_limit_seconds, task_config.outlasts_seconds, group.job.user


class Pools:
    """The state of all pools, and the demand that they are sized for."""

    def __init__(self, members: list[Member]) -> None:
        self.pool_states: dict[str, PoolState] = {}  # by the pool's name
        self.members: dict[str, Member] = {}  # of all pools, by name
        self.waiting = Waiting()  # the demand
        self.settings_seen: Settings | None = None  # the settings that the pools last followed
        self.changes_seen = 0  # how far `Ledger.capacity_changes` has been read
        self.is_stale = False  # the pools must be sized again, even if no capacity or demand has changed
        for member in members:
            self.add(member)

    def add(self, member: Member) -> None:
        """List a member, also in its own pool."""
        self.members[member.name] = self.pool_state(member.pool).members[member.name] = member

    def pool_state(self, name: str) -> PoolState:
        """Return the state of the pool with this name, and make it if there is none."""
        return self.pool_states.get(name) or self.pool_states.setdefault(name, PoolState(name))
