"""Lead each event to the code that carries it out. To find what an event does, begin at its `case` in `handle`."""

from math import inf
from typing import Any

from msgspec.structs import replace

from taskyard.core import events
from taskyard.core.autoscale import scaling
from taskyard.core.kinds import abandonment, call_inputs, rollout
from taskyard.core.lifecycle import (
    attempts,
    begin_times,
    calendar,
    control,
    dependencies,
    draining,
    inputs,
    intake,
    internal_errors,
    membership,
)
from taskyard.core.lifecycle.update import UpdateContext
from taskyard.core.lifecycle.worker_loss import disconnect
from taskyard.core.scheduling import idle_gpus
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.model.errors import NotFound
from taskyard.model.messages import wire
from taskyard.model.states import State


def handle(cluster: ClusterState, event: events.Event[Any], loader: control.Loader | None) -> Any:
    """Carry out one event, and return its result. The cases are tried in order, so the frequent ones come first."""
    workers = cluster.ledger.workers
    match event:
        case events.WorkerReport():
            _take_report(cluster, event)
        case events.ReportsQueued():
            workers[event.worker].has_unread = True
        case events.AcknowledgeReports():
            workers[event.worker].has_unread = event.more_are_queued
            cluster.send(workers[event.worker], wire.Ack(event.last_number))
        case events.AddCalls():
            intake.add_calls(cluster, cluster.jobs[event.append.job], event.append, event.endings)
            return cluster.jobs[event.append.job].tasks.size
        case events.Submit():
            return _submit(cluster, event)

        case events.Cancel():
            return control.cancel(cluster, event.selection, event.request)
        case events.Hold():
            return control.hold(cluster, event.selection)
        case events.Release():
            return control.release(cluster, event.selection, event.only)
        case events.Pause():
            return control.pause(cluster, event.selection)
        case events.Signal():
            return control.signal(cluster, event.selection, event.number, event.to)
        case events.Update():
            context = UpdateContext(event.by_admin, event.wall_now, event.begin_at)
            return control.update(cluster, event.selection, event.request, context)
        case events.Retry(selection, request, user, token, by_admin, wall_now, begin_at) if loader:
            context = UpdateContext(by_admin, wall_now, begin_at)
            return control.retry(cluster, selection, request, loader, context, user=user, token=token)
        case events.Requeue(selection, request, user, token) if loader:
            return control.requeue(cluster, selection, request, loader, user=user, token=token)
        case events.InputSent():
            if job := cluster.jobs.get(event.job):
                inputs.note_sent(cluster, job)
        case events.InputRead():
            inputs.note_read(cluster, cluster.jobs[event.job], event.read_bytes)
        case events.WallClock():
            begin_times.release(cluster, event.unix_seconds)
            calendar.read_wall_clock(cluster, event.unix_seconds)
        case events.FailJob():
            if job := cluster.jobs.get(event.job):
                internal_errors.fail_unplaced(cluster, job, event.error)

        case events.CloseJob():
            if job := cluster.jobs.get(event.job):
                job.kind.on_client_gone()
        case events.DropUnjoined():
            if job := cluster.jobs.get(event.job):
                call_inputs.drop_unjoined(cluster, job)
        case events.Deploy():
            intake.deploy(cluster, _context(cluster, event.context), event.replicas, detach=event.detach)
        case events.RetireReplicas():
            abandonment.retire_replicas(cluster, _context(cluster, event.context))
        case events.ContextAttended():
            _note_attendance(cluster, event)

        case events.ReplicasReady():
            rollout.note_ready(cluster, event.worker, event.keys)
        case events.ServiceLoad():
            rollout.note_load(cluster, event.demand, event.busy)
        case events.StopService():
            return rollout.stop(cluster, cluster.services.by_name[event.name])

        case events.WorkerHello():
            membership.join(cluster, event.hello, event.welcome, event.ownership).outdated = event.is_outdated
            calendar.enforce(cluster, workers[event.hello.offer.name])
        case events.WorkerDisconnected():
            disconnect(cluster, workers[event.worker])
        case events.StopAttempt():
            cluster.send(workers[event.worker], event.recall)
        case events.GpusIdle():
            if (worker := workers.get(event.worker)) and worker.connected:
                idle_gpus.note(cluster, worker, event.seconds)
        case events.SetDraining():
            membership.set_draining(cluster, event.worker, event.draining)
        case events.AskDraining(name, is_draining, caller, reason, wall_now, is_machine):
            if is_machine:
                return draining.set_machine(cluster, name, is_draining, caller, reason, wall_now)
            draining.set_worker(cluster, name, is_draining, caller, reason, wall_now)
            return [name]
        case events.Book():
            return calendar.book(cluster, event.request, event.period, event.by, event.wall_now)
        case events.CancelBooking():
            calendar.cancel(cluster, event.booking, event.caller)
        case events.ForgetWorker():
            if event.caller and event.worker in workers:
                draining.check_may_undo(workers[event.worker], event.caller)
            scaling.forget(cluster, event.worker)
        case events.ChangeSettings():
            membership.configure(cluster, event.changes, event.wall_now)

        case events.PoolListed(engine, pending, running, ended, lost, addresses):
            return scaling.listed(cluster, engine, pending, running, ended, addresses, lost)
        case events.PoolFailed():
            scaling.failed(cluster, event.engine, event.error, unanswered=event.unanswered)
        case events.StartMember():
            member = scaling.ask(cluster, event.name, event.server)
            return member and replace(member)
        case events.MemberRefused():
            scaling.refused(cluster, event.name, event.error)
        case events.MembersGone():
            for name in event.names:
                scaling.release(cluster, name)
        case events.StopUnusedMembers():
            scaling.stop_unused(cluster)
        case _:
            raise TypeError(f"this scheduler cannot handle {type(event).__name__}")
    return None


def _take_report(cluster: ClusterState, event: events.WorkerReport) -> None:
    """Take in a worker's report. The input that attempts have read comes first, as it decides about reruns."""
    worker = cluster.ledger.workers[event.worker]
    for end in event.report.ended:
        if end.input_bytes and (assignment := attempts.find(cluster, worker, end.key)):
            inputs.note_read(cluster, assignment.allocation.job, end.input_bytes)
    membership.report(cluster, worker, event.report)
    if not event.sends_heartbeats:
        worker.heard_at = inf


def _submit(cluster: ClusterState, event: events.Submit) -> events.Accepted:
    """Make a job of a submission, with its dependencies on the jobs that have left memory."""
    for dependency in event.depends_on:
        if state := event.pruned_parents.get(dependency.parent):
            succeeded = state is State.SUCCEEDED
            dependency.dependency_state = dependencies.dependency_state_after_end(dependency.kind, succeeded=succeeded)
    closed = {record.config.id: Job(record, saved=True) for record in event.finished_parents}
    job = intake.submit(cluster, event.spec, event.config, event.depends_on, closed, event.submitter)
    return events.Accepted(job.id, is_new=job.config is event.config)


def _context(cluster: ClusterState, job_id: int) -> Job:
    """Return the open context with this id, or refuse the event."""
    if job_id not in cluster.replicas.contexts:
        raise NotFound(f"job {job_id} is no open context. `taskyard contexts` lists them.")
    return cluster.replicas.contexts[job_id]


def _note_attendance(cluster: ClusterState, event: events.ContextAttended) -> None:
    """Record whether a connected client holds a context."""
    if event.is_attended:
        cluster.replicas.unattended.discard(event.context)
    elif event.context in cluster.replicas.contexts and event.context not in cluster.replicas.unattended:
        cluster.replicas.unattended &= cluster.replicas.contexts.keys()  # or those that have closed would pile up
        cluster.replicas.unattended.add(event.context)
