"""The bodies that describe contexts and carry the results of Python calls."""

from typing import Annotated, Literal

import msgspec

from taskyard.model.api.base import Count, Request, WaitSeconds
from taskyard.model.calls import Results


class ReplicaView(msgspec.Struct, kw_only=True):
    """One loaded copy of a context."""

    worker: str
    state: Literal["loading", "idle", "busy"]
    gpus: list[str]
    deployed: bool  # it is kept loaded even while no call needs it


class ContextView(msgspec.Struct, kw_only=True):
    """A context, which is costly state that Python calls share, with its replicas."""

    id: int  # of its job, whose tasks are the replicas
    name: str
    user: str
    mem: int | None
    gpus: float
    max_replicas: int | None
    deployed: int  # how many replicas are kept loaded
    replicas: list[ReplicaView]


class Deploy(Request):
    """A request to keep a number of a context's replicas loaded."""

    replicas: Annotated[int, msgspec.Meta(ge=0, le=10_000)]
    detach: bool = False  # keep them after the client has gone


class ResultsQuery(Request):
    """Which results of a job of Python calls to fetch."""

    after: Count = 0  # only results with a higher id
    wait: WaitSeconds = 0


class ResultsPage(msgspec.Struct):
    """One page of the results of a job of Python calls."""

    results: list[Results]
    finished: bool
