"""Queries about services."""

from typing import NamedTuple

from taskyard.core.kinds.services import ServiceKind, ServiceReplica, kind_of
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.services import Service, ServiceName
from taskyard.model.access import Caller
from taskyard.model.command.service import ServiceRules
from taskyard.model.errors import Forbidden, NotFound
from taskyard.model.messages.wire import Key
from taskyard.model.reporting import services as reporting

_HOPELESS_STARTS = 3  # after this many failed starts in a row, requests no longer wait for a replica


class Route(NamedTuple):
    """Where a service's requests may go now."""

    rules: ServiceRules  # of its newest job
    replicas: list[Key]  # those that take new requests from the caller
    failing_job: int | None  # set while its replicas keep ending before they are ready


class ServiceViews:
    """Answers questions about the open services."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster, self._state = cluster, cluster.services

    def route(self, name: ServiceName, caller: Caller) -> Route:
        """Return where this caller's requests to a service may go. Raise NotFound or Forbidden."""
        if (service := self._state.by_name.get(name)) is None:
            raise self.missing(name, caller)
        kind = kind_of(service.jobs[-1])
        if not _may_use(caller, kind):
            raise Forbidden(f"service {name[1]} belongs to {name[0]}. Ask them to add {caller.user} to its --users.")
        is_failing = kind.failed_starts >= _HOPELESS_STARTS and kind.is_paused
        replicas = service.routable
        for older in map(kind_of, service.jobs[:-1]):
            if not _may_use(caller, older):  # sharing the new job does not share the one that it replaces
                private = {each.key for each in older.live_replicas()}
                replicas = [key for key in replicas if key not in private]
        return Route(kind.rules, replicas, kind.job.id if is_failing else None)

    def missing(self, name: ServiceName, caller: Caller) -> NotFound:
        """Return the error for a service that does not exist, with a hint if another user shares one of that name."""
        for (owner, other), service in self._state.by_name.items():
            if other == name[1] and _may_use(caller, kind_of(service.jobs[-1])):
                return NotFound(f"{name[0]} has no service {other}. Did you mean {owner}/{other}?")
        return NotFound(f"{name[0]} has no service {name[1]}. `taskyard service ls` lists the services.")

    def __contains__(self, name: ServiceName) -> bool:
        return name in self._state.by_name

    def awaits_load(self) -> bool:
        """Whether a replica is draining, or was last reported as busy, so that the load should be reported again."""
        return bool(self._state.busy) or any(service.draining for service in self._state.by_name.values())

    def views(self, caller: Caller) -> list[reporting.ServiceView]:
        """Describe every service for the API, without what the server alone knows."""
        return [self._view(service, caller) for _, service in sorted(self._state.by_name.items())]

    def _view(self, service: Service, caller: Caller) -> reporting.ServiceView:
        kind = kind_of(service.jobs[-1])
        replicas = [_replica_view(service, each) for job in service.jobs for each in kind_of(job).live_replicas()]
        view = reporting.ServiceView(
            name=kind.rules.name,
            user=kind.job.user,
            id=kind.job.id,
            state="waiting",
            ready=len(service.routable),
            wanted=service.wanted,
            min_replicas=kind.rules.min_replicas,
            max_replicas=kind.rules.max_replicas,
            replicas=replicas,
            may_use=_may_use(caller, kind),
            has_taken_over=kind.rules.has_taken_over,
        )
        if len(service.jobs) > 1:
            view.state = "replacing"
        elif service.routable:
            view.state = "ready"
        elif not (service.wanted or kind.is_deferred):
            view.state = "idle"
        elif any(each.state == "starting" for each in replicas):
            view.state = "starting"
        elif kind.is_paused:
            view.state = "restarting"
        if caller.owns(view.user):
            view.users = list(kind.rules.users)
            view.problem = "; ".join(filter(None, [service.notice, kind.problem]))
        return view


def _may_use(caller: Caller, kind: ServiceKind) -> bool:
    return caller.owns(kind.job.user) or kind.rules.is_shared_with(caller.user)


def _replica_view(service: Service, replica: ServiceReplica) -> reporting.ServiceReplica:
    allocation = replica.allocation
    task = f"{allocation.job.id}.{replica.key[1]}"
    view = reporting.ServiceReplica(task=task, worker=allocation.worker.name, state="starting")
    if not allocation.worker.connected:
        view.state = "unreachable"
    elif replica.key in service.draining:
        view.state = "draining"
    elif replica.is_ready:
        view.state = "ready"
    return view
