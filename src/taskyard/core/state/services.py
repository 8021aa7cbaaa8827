"""The state of services, which `kinds.rollout` keeps up to date. None of it is saved."""

from dataclasses import dataclass, field

from taskyard.core.state.job import Job
from taskyard.model.messages.wire import Key

ServiceName = tuple[str, str]  # the owner, and the name


@dataclass(slots=True)
class Drain:
    """A replica that gets no new requests, and is stopped once it has answered those that it has."""

    since: float
    is_known: bool = False  # the load has been reported since then, so `ServiceState.busy` is the truth about it


@dataclass(slots=True)
class Service:
    """A named service. It has one job, and more than one while it is being replaced."""

    jobs: list[Job] = field(default_factory=list)  # its open jobs, oldest first
    needed_until: dict[int, float] = field(default_factory=dict)  # until when each number of replicas is kept
    wanted: int = 0  # how many replicas it should have now
    routable: list[Key] = field(default_factory=list)  # the replicas that take new requests
    draining: dict[Key, Drain] = field(default_factory=dict)
    moving_since: dict[Key, float] = field(default_factory=dict)  # the replicas whose worker is being emptied
    blocked_since: float | None = None  # since when a replacement has waited for resources
    making_way: Key | None = None  # the old replica that gives its resources to the replacement
    has_made_way: bool = False  # so the old job starts no more replicas, which would take them back
    notice: str = ""  # says that the latest replacement failed, if it did


@dataclass(slots=True)
class ServiceState:
    """The open services, and what workers and the server have reported about their replicas."""

    by_name: dict[ServiceName, Service] = field(default_factory=dict)
    ready: dict[str, frozenset[Key]] = field(default_factory=dict)  # the replicas that answer, by worker
    # The replicas that are in use: True with a request, and False with only connections that have no natural end.
    busy: dict[Key, bool] = field(default_factory=dict)
    is_due: bool = False  # the next step is to settle the services
    roster_seen: int = 0  # the version of `Ledger.roster` when they were last settled
