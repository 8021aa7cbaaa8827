"""The jobs and workers of a trace, in a form that is the same for all formats."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from taskyard.model.configuration.settings import Value
from taskyard.model.job_config import DEFAULT_QUEUE
from taskyard.model.reporting.history import WorkerKind
from taskyard.model.resources import TaskConfig

UNKNOWN_USER = "unknown"


class Arrival(msgspec.Struct, gc=False):
    """One job of a trace."""

    at: float  # when it was submitted, in seconds on the trace's clock
    user: str
    task_config: TaskConfig
    seconds: Sequence[float]  # how long each task runs, which the scheduler is never told
    waits: Sequence[float] = ()  # how long each task really waited, if the trace records that
    queue: str = DEFAULT_QUEUE
    hosts: int = 0  # if above 0, its request is the sum over this many hosts, and may be divided over any number
    max_running: int | None = None
    total_cpus: int | None = None
    id: int = 0  # its id in the trace, which breaks ties and which dependencies refer to
    after: Sequence[int] = ()  # the ids of the jobs that it waits for
    after_each: int | None = None  # the id of a job; each task waits for the task at the same position in it

    @property
    def count(self) -> int:
        """How many jobs it counts as in the figures: one for each task, unless they start together."""
        return 1 if self.task_config.request.nodes else len(self.seconds)


@dataclass(slots=True)
class Workload:
    """The jobs of a trace, and what it says of the cluster that they ran on."""

    name: str  # of its file
    arrivals: list[Arrival] = field(default_factory=list)
    workers: list[WorkerKind] = field(default_factory=list)  # if the trace names them
    settings: dict[str, Value] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)  # rows, by reason
    notes: list[str] = field(default_factory=list)  # what had to be assumed
    models: dict[str, frozenset[str]] = field(default_factory=dict)  # labels that stand for any of these GPU models
    has_times: bool = True  # or else it can be used only with --fill
    credit: str = ""  # where the trace comes from, for the report
