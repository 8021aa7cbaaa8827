"""Why a task waits."""

from enum import StrEnum

import msgspec


class Code(StrEnum):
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
    MAX_RUNNING = "max-running"
    BACK_OFF = "back-off"
    STARTING = "starting"


class Reason(msgspec.Struct, frozen=True):
    code: Code
    message: str
    workers: int  # how many workers it holds for; 0 when it lies with the job
    remedy: str  # what would unblock the task
