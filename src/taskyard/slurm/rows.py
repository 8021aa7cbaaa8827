"""Present jobs as Slurm lists them: a row for each job or array member, and one for all the members that wait."""

import os
import pwd
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from taskyard.client import BadInput, Client
from taskyard.model.api import AttemptView, TermsView
from taskyard.model.reporting.listing import JobTasks, TaskGroup
from taskyard.model.states import UNFINISHED, Cause, State
from taskyard.model.text import quoted
from taskyard.slurm import notation
from taskyard.slurm.lookups import Lookups
from taskyard.slurm.options import listed

MIN_JOB_AGE_SECONDS = 300  # how long `squeue` and `scontrol` go on showing a job that has ended
SHORT_STATES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "SUSPENDED": "S",
    "COMPLETING": "CG",
    "COMPLETED": "CD",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "OUT_OF_MEMORY": "OOM",
    "NODE_FAIL": "NF",
    "CANCELLED": "CA",
    # No job is ever in one of these, but a filter may name them.
    "CONFIGURING": "CF",
    "PREEMPTED": "PR",
    "BOOT_FAIL": "BF",
    "DEADLINE": "DL",
    "REQUEUED": "RQ",
    "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH",
    "RESV_DEL_HOLD": "RD",
    "SIGNALING": "SI",
    "STAGE_OUT": "SO",
    "RESIZING": "RS",
    "REVOKED": "RV",
    "SPECIAL_EXIT": "SE",
    "STOPPED": "ST",
}
_STATES = {
    State.RUNNING: "RUNNING",
    State.PAUSED: "SUSPENDED",
    State.WAITING: "PENDING",
    State.HELD: "PENDING",
    State.SUCCEEDED: "COMPLETED",
    State.FAILED: "FAILED",
    State.TIMED_OUT: "TIMEOUT",
    State.LOST: "NODE_FAIL",
    State.CANCELLED: "CANCELLED",
    State.SKIPPED: "CANCELLED",
}
_REASONS = {
    State.HELD: "JobHeldUser",
    State.FAILED: "NonZeroExitCode",
    State.TIMED_OUT: "TimeLimit",
    State.LOST: "NodeDown",
    State.SKIPPED: "DependencyNeverSatisfied",
}
_WAITING_REASONS = {
    "dependency": "Dependency",
    "max-running": "JobArrayTaskLimit",
    "quota": "QOSResourceLimit",
    "reserved": "Priority",
    "back-off": "BeginTime",
    "begin-time": "BeginTime",
    "starting": "None",
    **dict.fromkeys(("no-workers", "no-eligible-worker", "booked"), "ReqNodeNotAvail"),
    **dict.fromkeys(("too-big", "unknown-resource", "too-few-workers"), "PartitionConfig"),
}


class Row(msgspec.Struct):
    """One line of `squeue` or `sacct`: a job, a member of an array, or several members that have not started."""

    job: JobTasks
    group: TaskGroup  # the status and latest attempt of the row's tasks
    indexes: list[range] | None  # of its members; None if the job is not an array
    hosts: list[str]  # on which it runs or ran
    lookups: Lookups
    is_earlier: bool = False  # it stands for an attempt that was followed by another

    @property
    def attempt(self) -> AttemptView | None:
        """The latest attempt of the row's task, if it has one to show."""
        return self.group.attempt

    @property
    def asks(self) -> TermsView:
        """What each of the row's tasks asks for."""
        return self.group.asks or self.job.asks

    @property
    def index(self) -> int | None:
        """The array index if the row is exactly one member, or else None."""
        return self.indexes[0][0] if self.indexes and len(self.indexes) == len(self.indexes[0]) == 1 else None

    @property
    def members(self) -> str:
        """The row's array indexes as Slurm writes them, such as `3-9%2`."""
        several = self.index is None and self.group.state in UNFINISHED
        throttle = f"%{self.job.max_running}" if several and self.job.max_running else ""
        return notation.array_text(self.indexes or []) + throttle

    @property
    def id(self) -> str:
        """The id as Slurm shows it: `12`, `12_3` or `12_[3-9]`."""
        if self.indexes is None:
            return str(self.job.id)
        return f"{self.job.id}_[{self.members}]" if self.index is None else f"{self.job.id}_{self.index}"

    @property
    def raw_id(self) -> int:
        """The numeric id. A member's is its serial number or, if it has none, the job's id and its padded index."""
        job, index = self.job, self.index
        if index is None:
            return job.id
        return job.serials.of(index) if job.serials else job.id * notation.MAX_ARRAY_SIZE + index

    @property
    def state(self) -> str:
        """Slurm's name for the row's state."""
        cause = self.attempt and self.attempt.cause
        if self.group.state is State.FAILED and cause in (Cause.MEMORY_LIMIT, Cause.OUT_OF_MEMORY):
            return "OUT_OF_MEMORY"
        return "COMPLETING" if self.group.stopping else _STATES[self.group.state]

    @property
    def reason(self) -> str:
        """Slurm's name for why the row waits or has failed, or "None"."""
        if self.group.state is State.WAITING:
            return _WAITING_REASONS.get(self.job.reason or "starting", "Resources")
        if self.group.state is State.FAILED and self.attempt and self.attempt.cause is Cause.LAUNCH_FAILED:
            return "JobLaunchFailure"
        return "OutOfMemory" if self.state == "OUT_OF_MEMORY" else _REASONS.get(self.group.state, "None")

    @property
    def restarts(self) -> int:
        """The number of attempts before the present or next one."""
        return max(self.group.attempts - (self.attempt is not None), 0)

    @property
    def nodes(self) -> int:
        """The number of nodes."""
        return self.job.nodes or 1

    @property
    def cpus(self) -> float:
        """The CPUs on all of its nodes together."""
        return self.asks.cpus * self.nodes

    @property
    def started_at(self) -> float | None:
        if self.attempt:
            return self.attempt.started_at
        return None if self.job.groups else self.job.started_at

    @property
    def ended_at(self) -> float | None:
        if self.attempt and self.attempt.ended_at:
            return self.attempt.ended_at
        return None if self.group.state in UNFINISHED else self.job.ended_at

    @property
    def exact_seconds(self) -> float:
        """How long it has run."""
        return 0 if self.started_at is None else max((self.ended_at or time.time()) - self.started_at, 0)

    @property
    def seconds(self) -> int:
        """How many whole seconds it has run."""
        return int(self.exact_seconds)

    @property
    def exit_code(self) -> tuple[int, int]:
        """The exit status, and the number of the signal that killed it or else 0."""
        if self.attempt is None or self.attempt.exit_code is None:
            return int(self.group.state is State.LOST), 0
        return (0, self.attempt.exit_code - 128) if self.attempt.signal else (self.attempt.exit_code, 0)

    @property
    def tres(self) -> str:
        """Its CPUs, GPUs, memory and nodes, written as Slurm's trackable resources (TRES)."""
        nodes = self.nodes
        return notation.tres(self.cpus, (self.asks.mem or 0) * nodes, nodes=nodes, gpus=self.asks.gpus * nodes)

    @property
    def parts(self) -> list[TaskGroup]:
        """Its task on each of its nodes."""
        return [self.group] if self.job.indexed else self.job.groups

    def one_by_one(self) -> Iterator["Row"]:
        """Yield a separate row for each member, or this row if the job is not an array."""
        if self.indexes is None:
            yield self
            return
        for index in (index for part in self.indexes for index in part):
            yield replace(self, indexes=[range(index, index + 1)])


class Filter(msgspec.Struct, kw_only=True):
    """Which jobs to list. Each text is the value of one of Slurm's options: a list separated by commas."""

    ids: str | None = None
    mine: bool = False  # only the caller's jobs
    users: str | None = None
    names: str | None = None
    partitions: str | None = None
    states: str | None = None
    nodes: str | None = None


def find(client: Client, wanted: Filter, *, since: float | None) -> list[Row]:
    """Fetch the rows that match the filter, by rising id.

    Rows that ended before `since`, in Unix seconds, are left out. If it is None, so are all that have ended.
    """
    users, names, queues = list(map(_user, listed(wanted.users))), listed(wanted.names), listed(wanted.partitions)
    states, hosts = state_names(wanted.states), set(notation.hosts(wanted.nodes or ""))
    if "localhost" in hosts:
        hosts.add(os.uname().nodename)
    chosen: dict[int, list[range] | None] = {}
    for job_id, ranges in map(notation.job_id, notation.split(wanted.ids or "")):
        earlier = chosen.get(job_id, [])
        chosen[job_id] = None if ranges is None or earlier is None else earlier + ranges
    members = [part for ranges in chosen.values() for part in ranges or ()]
    if states and states <= {"PENDING", "RUNNING", "COMPLETING", "SUSPENDED"}:
        since = None
    jobs = client.tasks(
        None if wanted.ids is None else chosen,
        index=members[0][0] if len(chosen) == len(members) == 1 == len(members[0]) else None,
        mine=wanted.mine,
        user=users[0] if len(users) == 1 else None,
        name=names[0] if len(names) == 1 else None,
        since=since,
    )
    lookups = Lookups(client, jobs)
    return [
        row
        for job in jobs
        if job.user in (users or [job.user]) and job.name in (names or [job.name])
        if job.queue in (queues or [job.queue])
        for row in _narrowed(_rows(job, lookups), chosen.get(job.id))
        if row.state in (states or [row.state]) and (not hosts or hosts.intersection(row.hosts))
        if since is None or (row.ended_at or since) >= since
    ]


def state_names(text: str | None) -> set[str]:
    """Parse a list of long or short state names into long ones. An empty set means any state."""
    names = {short: name for name, short in SHORT_STATES.items()} | {name: name for name in SHORT_STATES}
    words = listed((text or "").upper())
    if unknown := set(words) - names.keys() - {"ALL"}:
        raise BadInput(f"{quoted(min(unknown))} is not a job state. Give one such as PENDING, RUNNING, FAILED or all.")
    return set() if "ALL" in words else {names[word] for word in words}


def _user(name: str) -> str:
    """Convert a numeric user id to its name. Anything else is returned as it is."""
    with suppress(KeyError, ValueError, OverflowError):
        return pwd.getpwuid(int(name)).pw_name
    return name


def _rows(job: JobTasks, lookups: Lookups) -> list[Row]:
    """Convert a job into rows, merging the members without an attempt that have the same state and request."""
    if not job.indexed:  # one task, the tasks of --nodes, or Python calls
        alike = (group for group in job.groups if group.state is job.state)
        whole = next(alike, None) or TaskGroup(indexes=[], state=job.state)
        return [Row(job, whole, None, [group.host for group in job.groups if group.host], lookups)]
    rows: list[Row] = []
    unstarted: dict[State, Row] = {}
    for group in job.groups:
        ranges = [range(first, last + 1, step) for first, last, step in group.indexes]
        row = unstarted.get(group.state) if group.attempt is None else None
        if row and row.indexes and row.group.asks == group.asks:
            row.indexes[-1:] = notation.joined([row.indexes[-1], *ranges])
            continue
        rows.append(Row(job, group, notation.joined(ranges), [group.host] if group.host else [], lookups))
        if group.attempt is None:
            unstarted[group.state] = rows[-1]
    return rows


def _narrowed(rows: Iterable[Row], ranges: list[range] | None) -> Iterator[Row]:
    """Yield the rows cut down to the members in `ranges`, or unchanged if that is None."""
    for row in rows:
        if ranges is None:
            yield row
        elif row.indexes:
            shared = (
                range(index, index + 1)
                for ours in row.indexes
                for theirs in ranges
                for index in min(ours, theirs, key=len)
                if index in ours and index in theirs
            )
            if indexes := notation.joined(sorted(set(shared), key=lambda part: part.start)):
                yield replace(row, indexes=indexes)
