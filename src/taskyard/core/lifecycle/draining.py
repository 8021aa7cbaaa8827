"""Drain and resume workers and whole machines, and keep users from undoing what an admin has drained.

A worker's own drain is in its record. That of a machine is in the calendar, so it also holds for workers that attach
later, and resuming the machine leaves alone what a user has drained.
"""

from taskyard.core.lifecycle import membership
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.workers import Worker
from taskyard.model.access import Caller
from taskyard.model.errors import Forbidden, NotFound, TaskyardError
from taskyard.model.records import Drain
from taskyard.model.reporting.worker_words import describe_drainer
from taskyard.model.text import natural_key, quoted
from taskyard.model.timing.calendar import check_reason


def machine_named(cluster: ClusterState, name: str) -> str:
    """Return the host name of the machine that has this name, or that has a worker of this name."""
    ledger = cluster.ledger
    if name in ledger.calendar.drains or ledger.workers_on(name):
        return name
    if name in ledger.workers:
        return ledger.workers[name].offer.host
    raise NotFound(f"there is no machine or worker named {quoted(name)}. `taskyard workers` lists them.")


def set_worker(cluster: ClusterState, name: str, draining: bool, caller: Caller, reason: str, at: float) -> None:
    """Drain or resume one worker for a caller who may manage it. Resuming a machine's only worker resumes that too."""
    worker = membership.named(cluster, name)
    if draining:
        _drain(cluster, worker, Drain(caller.user, caller.is_admin, at, check_reason(reason)))
        return
    check_may_undo(worker, caller)
    host = worker.offer.host
    if worker.machine_drain and len(cluster.ledger.workers_on(host)) > 1:
        raise TaskyardError(f"all of machine {host} is drained. To end that, run `taskyard resume {host}`.")
    if worker.leaving and worker.connected:
        raise TaskyardError(f"worker {name} was told to exit, and takes no more work. Start it again once it has.")
    membership.set_draining(cluster, name, False)
    if worker.machine_drain:
        _set_machine_drain(cluster, host, None)


def _drain(cluster: ClusterState, worker: Worker, drain: Drain) -> None:
    """Drain one worker. A user's drain does not replace an admin's, and one with no reason keeps the earlier reason."""
    old = worker.record.drain
    if old is None or drain.by_admin > old.by_admin or (drain.by_admin == old.by_admin and drain.reason):
        worker.record.drain = drain
    membership.set_draining(cluster, worker.name, True)


def check_may_undo(worker: Worker, caller: Caller) -> None:
    """Raise Forbidden if an admin has drained the worker or its machine, and the caller is no admin."""
    if (drain := worker.drain) and drain.by_admin and not caller.is_admin:
        what = f"machine {worker.offer.host}" if drain.is_machine else f"worker {worker.name}"
        raise Forbidden(f"{what} was drained by {describe_drainer(drain)}. Only an admin can undo that, so ask one.")


def set_machine(cluster: ClusterState, name: str, draining: bool, caller: Caller, reason: str, at: float) -> list[str]:
    """Drain or resume a machine, and return the names of the workers that this concerns.

    For an admin that is every worker there, now and later. For a user it is only their own workers.
    """
    machine = machine_named(cluster, name)
    workers = cluster.ledger.workers_on(machine)
    drain = Drain(caller.user, caller.is_admin, at, check_reason(reason), is_machine=caller.is_admin)
    if not caller.is_admin:
        workers = [each for each in workers if each.record.ownership.manager == caller.user]
        if not workers:
            verb = "drain" if draining else "resume"
            raise Forbidden(f"you have no worker of your own on machine {machine}. Ask an admin to {verb} it.")
    if not draining:
        _resume_machine(cluster, machine, workers, caller)
    elif caller.is_admin:
        if drain.reason or machine not in cluster.ledger.calendar.drains:
            _set_machine_drain(cluster, machine, drain)
    else:
        for worker in workers:
            _drain(cluster, worker, drain)
    return sorted((worker.name for worker in workers), key=natural_key)


def _resume_machine(cluster: ClusterState, machine: str, workers: list[Worker], caller: Caller) -> None:
    """Resume these workers of a machine, but for those that are exiting, or that another user has drained."""
    for worker in workers:
        check_may_undo(worker, caller)
    if machine in cluster.ledger.calendar.drains:
        _set_machine_drain(cluster, machine, None)
    for worker in workers:
        drain = worker.record.drain
        is_anothers = drain is not None and not drain.by_admin and drain.by != caller.user
        is_exiting = membership.is_leaving(cluster, worker) and (worker.connected or worker.record.ownership.pool)
        if not (is_anothers or is_exiting):
            membership.set_draining(cluster, worker.name, False)


def _set_machine_drain(cluster: ClusterState, machine: str, drain: Drain | None) -> None:
    """Put a drain on a whole machine or, with None, take it off."""
    calendar = cluster.ledger.calendar
    if drain:
        calendar.drains[machine] = drain
    else:
        del calendar.drains[machine]
    cluster.effects.changes.calendar = calendar.record()
    for worker in cluster.ledger.workers_on(machine):
        cluster.ledger.apply_calendar(worker)
        cluster.ledger.reconsider(worker)
        if drain:
            membership.recall_backlogs(cluster, worker)
