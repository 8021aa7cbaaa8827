"""What a process passes on to its children besides its environment: priorities, resource limits and groups.

A job records those of its submitter, and a worker offers its own. `attainable` says what a task then gets, both for the
keeper that applies it and for the server that tells the submitter what is missing.
"""

from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

UNLIMITED = 2**63 - 1
REALTIME_IO = 1 << 13  # an I/O priority is a class in its top three bits, and a level below them
BEST_EFFORT_IO = 2 << 13
_NORMAL, _BATCH, _IDLE = 0, 3, 5  # the scheduling policies of Linux that are not real-time

LimitName = Literal[
    "as", "core", "cpu", "data", "fsize", "memlock", "msgqueue", "nice", "nofile", "nproc", "rss", "rtprio", "rttime",
    "sigpending", "stack",
]  # fmt: skip
Privilege = Literal["groups", "limits", "priority"]
_Amount = Annotated[int, msgspec.Meta(ge=0, le=UNLIMITED)]
_Id = Annotated[int, msgspec.Meta(ge=0, lt=2**32 - 1)]

# These depend on a machine's size or its network cards, so they mean nothing on another host.
_LIMITS_OF_ONE_HOST = ("memlock", "nproc", "sigpending")
# Logins, terminals and systemd each choose other large values for these. No program notices the difference.
_AMPLE = {"nofile": 2**17, "nproc": 2**16, "sigpending": 2**16}
_POLICY_NAMES = {_NORMAL: "normal", _BATCH: "batch", _IDLE: "idle"}


class Limit(msgspec.Struct, frozen=True, array_like=True):
    """One resource limit of a process (an rlimit), in the kernel's unit for it."""

    name: LimitName  # as `prlimit` spells it
    soft: _Amount
    hard: _Amount


class ProcessState(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, cache_hash=True):
    """The identity, priorities and limits of a process, which its children inherit."""

    host: str  # the machine on which they were read
    uid: _Id
    gid: _Id
    groups: tuple[_Id, ...] = ()  # the supplementary groups, sorted
    nice: Annotated[int, msgspec.Meta(ge=-20, le=19)] = 0
    policy: Annotated[int, msgspec.Meta(ge=0, le=255)] = _NORMAL  # Linux's number for the scheduling policy
    io_priority: Annotated[int, msgspec.Meta(ge=0, lt=4 << 13)] = 0  # as ioprio_get returns it
    oom_score_adj: Annotated[int, msgspec.Meta(ge=-1000, le=1000)] = 0
    limits: tuple[Limit, ...] = ()
    cores: Annotated[str, msgspec.Meta(max_length=4096)] = ""  # its CPU affinity, as a hexadecimal mask
    privileges: tuple[Privilege, ...] = ()  # what it may raise or change at will


def attainable(wanted: ProcessState, worker: ProcessState) -> ProcessState:
    """Return the state nearest to `wanted` that this worker can give a task.

    A worker uses its privileges only for its own account, since nothing proves what a submission says of itself.
    """
    privileges = worker.privileges if wanted.uid == worker.uid else ()
    limits = _attainable_limits(wanted, worker, may_raise="limits" in privileges)
    allowed_nice = 20 - next((min(limit.soft, 40) for limit in limits if limit.name == "nice"), 0)
    least_nice = -20 if "priority" in privileges else allowed_nice
    nice = max(wanted.nice, min(worker.nice, least_nice))
    policy = wanted.policy if wanted.policy in _POLICY_NAMES else _NORMAL
    if worker.policy == _IDLE and nice < least_nice:
        policy = _IDLE  # the kernel lets only those leave it who could also take their nice value anew
    is_io_barred = REALTIME_IO <= wanted.io_priority < BEST_EFFORT_IO and "priority" not in privileges
    with_groups = wanted if wanted.host == worker.host and "groups" in privileges else worker
    return replace(
        worker,
        gid=with_groups.gid,
        groups=with_groups.groups,
        nice=nice,
        policy=policy,
        io_priority=BEST_EFFORT_IO if is_io_barred else wanted.io_priority,
        oom_score_adj=wanted.oom_score_adj if "limits" in privileges else max(wanted.oom_score_adj, 0),
        limits=limits,
    )


def _attainable_limits(wanted: ProcessState, worker: ProcessState, *, may_raise: bool) -> tuple[Limit, ...]:
    """Return the wanted limits, lowered to the worker's hard limits unless it may raise those."""
    asked, limits = _portable_limits(wanted, worker), []
    for own in worker.limits:
        limit = asked.get(own.name, own)
        hard = limit.hard if may_raise and wanted.host == worker.host else min(limit.hard, own.hard)
        limits.append(Limit(own.name, min(limit.soft, hard), hard))
    return tuple(limits)


def _portable_limits(wanted: ProcessState, worker: ProcessState) -> dict[str, Limit]:
    """Return the wanted limits by name, without those that mean nothing on the worker's host."""
    same_host = wanted.host == worker.host
    return {limit.name: limit for limit in wanted.limits if same_host or limit.name not in _LIMITS_OF_ONE_HOST}


def shortfalls(wanted: ProcessState, worker: ProcessState) -> list[str]:
    """Describe each thing that a task on this worker gets in place of what its submitter has."""
    given, same_host = attainable(wanted, worker), wanted.host == worker.host
    found = []
    if given.nice != wanted.nice:
        found.append(f"a nice value of {given.nice} (yours is {wanted.nice})")
    if given.policy != wanted.policy:
        yours = _POLICY_NAMES.get(wanted.policy, "real-time")
        found.append(f"the {_POLICY_NAMES[given.policy]} scheduling policy (yours is {yours})")
    if given.io_priority != wanted.io_priority:
        found.append("best-effort I/O priority (yours is real-time)")
    asked = _portable_limits(wanted, worker)
    for limit in given.limits:
        if (own := asked.get(limit.name)) is None or limit.hard >= _AMPLE.get(limit.name, UNLIMITED):
            continue
        if limit.soft < own.soft:
            found.append(f"a limit of {limit.soft} on {limit.name} (yours is {_amount(own.soft)})")
        elif limit.hard < own.hard and same_host:
            found.append(f"a hard limit of {limit.hard} on {limit.name} (yours is {_amount(own.hard)})")
    has_other_groups = given.gid != wanted.gid or {given.gid, *given.groups} != {wanted.gid, *wanted.groups}
    if same_host and wanted.uid == worker.uid and has_other_groups:
        found.append(f"the groups {_group_ids(given)} (yours are {_group_ids(wanted)})")
    return found


def _amount(limit: int) -> str:
    """Format a resource limit for a message."""
    return "unlimited" if limit == UNLIMITED else str(limit)


def _group_ids(state: ProcessState) -> str:
    """Format a process's primary and supplementary group ids for a message."""
    return ",".join(map(str, dict.fromkeys([state.gid, *state.groups])))
