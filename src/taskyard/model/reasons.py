"""The reasons for which a task waits, as `why` reports them."""

from enum import StrEnum

import msgspec


class Code(StrEnum):
    """The kind of a reason. Scripts rely on these codes, and the page on scheduling explains each."""

    NO_WORKERS = "no-workers"
    NO_ELIGIBLE_WORKER = "no-eligible-worker"
    TOO_BIG = "too-big"
    UNKNOWN_RESOURCE = "unknown-resource"
    BUSY = "busy"
    GPU_IN_USE = "gpu-in-use"
    GPU_LOST = "gpu-lost"
    MEMORY_PRESSURE = "memory-pressure"
    DISK_PRESSURE = "disk-pressure"
    TASK_LIMIT = "task-limit"
    QUOTA = "quota"
    RESERVED = "reserved"
    BOOKED = "booked"
    EVICTING = "evicting"
    TOO_FEW_WORKERS = "too-few-workers"
    END_OF_LIFE = "end-of-life"
    POOL_STARTING = "pool-starting"
    POOL_FULL = "pool-full"
    POOL_ERROR = "pool-error"
    CONTEXT = "context"
    PYTHON_VERSION = "python-version"
    DEPENDENCY = "dependency"
    HELD = "held"
    BEGIN_TIME = "begin-time"
    MAX_RUNNING = "max-running"
    BACK_OFF = "back-off"
    IDLE_SERVICE = "idle-service"
    PREPARING = "preparing"
    STARTING = "starting"


class Reason(msgspec.Struct, frozen=True):
    """One reason for which a task waits."""

    code: Code
    message: str
    workers: int  # how many workers it applies to; 0 if the cause lies with the job
    remedy: str  # what would unblock the task
