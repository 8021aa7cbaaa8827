"""The bodies that describe workers, GPUs, bookings, pools and queues."""

from typing import Literal

import msgspec

from taskyard.model.records import Drain
from taskyard.model.reporting.use import Use
from taskyard.model.resources import CpuControl, MemoryControl
from taskyard.model.states import WorkerState

Blocked = Literal["excluded", "low-disk", "low-memory", "quarantined", "private", "booked"]


class GpuHolder(msgspec.Struct):
    """A job that has been allocated all or part of a GPU."""

    job: int
    user: str
    share: float  # the fraction of the device


class GpuView(msgspec.Struct, kw_only=True):
    """One GPU of a worker."""

    id: str  # as it appears in CUDA_VISIBLE_DEVICES
    uuid: str
    model: str
    mem: int | None
    mem_used: int | None  # as measured on the device
    holders: list[GpuHolder]  # the largest first
    outside_use: bool  # a program that Taskyard did not start is using it
    fault: str | None = None  # why it is withdrawn, while it is
    unavailable: str | None = None  # set if its worker takes none of the caller's tasks: why, in a few words
    percent: float | None = None  # how busy it is
    idle_seconds: float | None = None  # set if it is flagged as held but idle


class BookingView(msgspec.Struct, kw_only=True):
    """A period in which a machine, or some of its GPUs, are kept for one user or for maintenance."""

    id: int
    machine: str  # its host name
    gpus: list[str]  # their ids; empty if the whole machine is booked
    starts_at: float
    ends_at: float
    starts_in: float  # seconds from now; 0 once it has begun
    ends_in: float
    user: str | None  # whose tasks may run there; null for maintenance
    reason: str
    by: str  # the admin who made it


class WorkerView(msgspec.Struct, kw_only=True):
    """A worker with its capacity and its current allocations."""

    name: str
    user: str  # its owner
    serves_all: bool  # it runs everyone's tasks, and not only its owner's
    state: WorkerState
    host: str
    rack: str | None
    pool: str | None
    # Own: only its owner's tasks. accounts: everyone's, each under its user's account. shared: everyone's, under one
    # account.
    takes: Literal["own", "accounts", "shared"]
    pid: int
    cpus: float
    cpus_used: float  # allocated to tasks
    mem: int
    mem_used: int  # allocated to tasks
    tmp: int | None = None  # the size of its temporary disk
    version: str | None = None  # of Taskyard
    memory_percent: float | None  # of the machine's memory in use, as measured
    gpus: list[GpuView]
    resources: dict[str, float]
    resources_used: dict[str, float]
    labels: dict[str, str]
    running: int  # the number of running tasks, not counting replicas
    backlog: int  # the number of tasks that are queued on it
    replicas: int  # the number of context replicas that it holds
    problem: str | None  # what is wrong with it, in words
    blocked: Blocked | None = None  # why it takes none of the caller's tasks, although its state is ready
    directory: str | None = None  # where its tasks start by default, if it does not have their submitters' files
    leaving: bool = False  # it exits once its tasks have ended, and cannot be resumed
    usage: Use | None = None  # what its tasks use together now
    cpu_control: CpuControl | None = None  # how it keeps tasks to their CPUs
    memory_control: MemoryControl | None = None  # and to their --mem
    drain: Drain | None = None  # set while someone has drained it or its machine
    bookings: list[BookingView] = []  # those of its machine or its GPUs that have not ended, the earliest first
    manager: str | None = None  # the user who may resume or forget it, as admins may; null if only admins may
    may_manage: bool = True  # the caller is that user or an admin


class PoolView(msgspec.Struct, kw_only=True):
    """A pool with its settings and the number of its workers at each stage."""

    name: str
    provider: str | None
    owner: str | None
    shared: bool  # its workers run everyone's tasks
    cpus: float  # of each worker, as are `mem` and `gpus`
    mem: int | None
    gpus: int
    min: int
    max: int | None
    target: int  # how many workers it should have now
    starting: int
    busy: int
    idle: int
    stopping: int
    workers: list[str]  # the names of its starting, busy, idle and stopping workers
    waiting_for: str | None  # the engine's words on why a worker has not started yet
    last_error: str | None
    last_error_at: float | None
    next_try: float | None  # when it will next try to start a worker, while it backs off
    missing: list[str]  # the settings without which it starts nothing
    removed: bool  # it was deleted from the settings, and is listed until its last worker has gone


class UseView(msgspec.Struct, kw_only=True):
    """The resources allocated to a queue or to one of its users, and the number of its tasks.

    The resources leave out those of preemptible tasks.
    """

    name: str
    cpus: float
    mem: int
    gpus: float
    running: int  # tasks that are not preemptible
    preemptible: int  # running tasks that are
    waiting: int


class QueueView(UseView, kw_only=True):
    """A queue with its settings and its current use."""

    weight: float
    share: float  # its weight, as a fraction of the sum of all weights
    used: float  # its dominant share: the largest fraction that it holds of any one resource
    max_cpus: float | None
    max_gpus: float | None
    max_gpus_per_user: float | None
    labels: dict[str, str]  # that its workers must have
    default_mem: int | None
    default_time: float | None
    max_time: float | None
    users: list[UseView]  # those with unfinished work in it
