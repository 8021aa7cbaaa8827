"""Services as the API lists them, and the words that the command line and the pages use for them."""

from typing import Literal

import msgspec

from taskyard.model.api import Request

ADDRESS_PREFIX = "/services"  # a service's stable address is this, then its owner, then its name


class ServiceReplica(msgspec.Struct, kw_only=True):
    """One replica of a service."""

    task: str  # its id, such as 12.3
    worker: str
    state: Literal["starting", "ready", "draining", "unreachable"]


class ServiceView(msgspec.Struct, kw_only=True):
    """A service as the API lists it."""

    name: str
    user: str  # its owner
    id: int  # of its job; during a replacement, of the new one
    # `waiting` is for resources or another job, `idle` is scaled to zero, and `restarting` is a pause after a failure.
    state: Literal["ready", "replacing", "starting", "waiting", "restarting", "idle"]
    ready: int  # how many replicas take requests
    wanted: int  # how many it should have now
    min_replicas: int
    max_replicas: int
    replicas: list[ServiceReplica]
    has_taken_over: bool = False  # a replica of job `id` has been ready, or none was needed
    in_flight: int = 0  # the requests and connections that are being served or wait for a replica
    users: list[str] = []  # with whom it is shared; shown only to its owner and admins, as is `problem`
    problem: str = ""  # its latest failure, until it has recovered
    may_use: bool = False  # whether the caller may send it requests
    url: str | None = None  # its stable address, if the server listens and the caller may use it


class StopService(Request):
    """A request to stop a service."""

    name: str  # NAME for the caller's own, or OWNER/NAME


class StoppedService(msgspec.Struct):
    """A service that has been stopped."""

    jobs: list[int]  # its job and, during a replacement, the earlier ones; their replicas may still be exiting


def replicas_text(service: ServiceView) -> str:
    """Describe a service's replicas, as in `1/2 (0-4)`: how many are ready, how many are wanted, and the range."""
    scales = service.min_replicas != service.max_replicas
    return f"{service.ready}/{service.wanted}" + f" ({service.min_replicas}-{service.max_replicas})" * scales
