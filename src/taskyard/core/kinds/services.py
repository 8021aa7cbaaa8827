"""Services: commands that are kept running, and that answer requests at a port.

A service's job stays open, and each replica is a task of it that runs once. Replicas are therefore charged, saved and
lost like any task. `rollout.py` decides how many each job should have.

A job with no replica has one spare task, which pauses as if before a retry. So the job shows as waiting, and `why`,
`hold` and `cancel` have something to act on.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from taskyard.core.kinds import calls, replicas
from taskyard.core.kinds.array import ArrayKind
from taskyard.core.lifecycle import task_control
from taskyard.core.scheduling import bookings
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.core.state.services import Service
from taskyard.core.state.workers import Allocation
from taskyard.model import task_status
from taskyard.model.back_off import BackOff
from taskyard.model.command.service import ServiceRules
from taskyard.model.errors import TaskyardError
from taskyard.model.messages.wire import Ended, Key
from taskyard.model.reasons import Code
from taskyard.model.states import UNFINISHED, UNSTARTED, Cause, State, WorkerState

_BACK_OFF = BackOff(first_seconds=1.0, longest_seconds=60.0)
_STEADY_SECONDS = 60.0  # a replica that has been ready for this long shows that earlier failures are over
_ASKED_FOR = (Cause.RETIRED, Cause.CANCELLED, Cause.EVICTED)


@dataclass(slots=True)
class ServiceReplica:
    """One replica that is neither lost nor stopping, as it is at this moment."""

    allocation: Allocation  # in which it has its slot
    key: Key  # of its attempt
    is_ready: bool  # its worker is connected, and says that it answers
    is_booked_out: bool = False  # a booking that is not for its owner has begun on its resources

    @property
    def must_move(self) -> bool:
        """Whether its worker is being emptied, or its resources are booked."""
        return self.is_booked_out or self.allocation.worker.state in (WorkerState.DRAINING, WorkerState.UPGRADING)


class ServiceKind(ArrayKind):
    """A job whose tasks are the replicas of a service."""

    is_long_running = True
    is_service = True
    allows_backlog = False

    def __init__(self, cluster: ClusterState, job: Job) -> None:
        super().__init__(cluster, job)
        assert job.config.service is not None
        self.rules: ServiceRules = job.config.service  # the part of the job's configuration that is about the service
        self.failures = 0  # how many replicas have ended unasked since one was steady
        self.failed_starts = 0  # how many have ended by themselves without getting ready, since one was ready
        self.problem = ""  # how the last of either ended
        self._ready_since: dict[Key, float] = {}  # of the replicas that have been ready

    def on_open(self) -> None:
        """Add the job to the service of its name. After a restart, keep as many replicas as are running."""
        job, state = self.job, self.cluster.services
        if job.config.accepting:
            service = state.by_name.setdefault((job.user, self.rules.name), Service())
            service.jobs = sorted([*service.jobs, job], key=lambda each: each.id)
            service.has_made_way, service.notice = False, ""
            if running := job.counts.get(State.RUNNING):
                service.needed_until[running] = self.cluster.now + self.rules.keep_seconds
            state.is_due = True

    def on_change(self) -> None:
        """Have the services settled in the next step."""
        settle_at(self.cluster, "change", self.cluster.now)

    def on_abort(self) -> None:
        self.cluster.services.is_due = True

    def on_cancel_all(self) -> None:
        """Close the job, or else its replicas would be started again."""
        calls.close(self.cluster, self.job)
        self.cluster.services.is_due = True

    def on_attempt_end(self, end: Ended, *, was_running: bool) -> None:
        """Pause before the next start, if a replica has ended although nobody asked it to."""
        cluster, job = self.cluster, self.job
        cluster.services.is_due = True
        was_ready = self._ready_since.pop(end.key, None) is not None
        if end.cause in _ASKED_FOR or job.tasks.at(end.key[1]).state in UNSTARTED:  # the latter tries another worker
            return
        settle_at(cluster, ("restart", job.id), cluster.now + _BACK_OFF.seconds(self.failures))
        self.failures += 1
        self.failed_starts += not was_ready and end.cause is not Cause.DIED
        how = end.detail or f"it exited with status {end.exit_code}"
        self.problem = f"replica {job.id}.{end.key[1]} ended{'' if was_ready else ' before it was ready'}: {how}"

    def is_kept_running(self) -> bool:
        return True

    def check_rerun(self, command: str) -> None:
        raise TaskyardError(f"job {self.job.id} is a service. To start it again, use `taskyard service start`.")

    def can_be_restored(self) -> bool:
        return False

    def cancel_notice(self, *, has_cancelled: bool) -> str | None:
        if not self.job.config.accepting:
            return None
        return f"job {self.job.id} is a service, which replaces its replicas. `taskyard service stop` ends it"

    def explain_pause(self) -> tuple[Code, str]:
        """Say what the spare task waits for."""
        if self.is_paused:
            return Code.BACK_OFF, "its last replica ended, so it pauses before it starts another"
        return Code.IDLE_SERVICE, "the service needs no replica until it gets a request"

    @property
    def is_paused(self) -> bool:
        """Whether it starts no replica for now, because one has just ended."""
        return ("services", ("restart", self.job.id)) in self.cluster.timers

    @property
    def is_deferred(self) -> bool:
        """Whether the job waits for another job, or for the time of its `--begin`."""
        return self.job.awaits_others or self.job.config.awaits_begin

    def live_replicas(self) -> list[ServiceReplica]:
        """Return the replicas that are not lost or stopping, nor on a worker that has been away for too long."""
        cluster, job, found = self.cluster, self.job, []
        for allocation in cluster.ledger.allocations_of(job).values():
            worker = allocation.worker
            if allocation.written_off or cluster.now >= replicas.given_up_at(cluster, worker):
                continue
            ready = cluster.services.ready.get(worker.name, ()) if worker.connected else ()
            for key in allocation.attempt_keys():
                if key not in allocation.stopping and not job.tasks.at(key[1]).is_being_cancelled:
                    found.append(
                        ServiceReplica(allocation, key, key in ready, bookings.must_leave(cluster, allocation))
                    )
        return found

    def note_ready(self, replica: ServiceReplica) -> None:
        """Record that a replica is ready, and forget past failures once it has been for long enough."""
        now = self.cluster.now
        if replica.key not in self._ready_since:
            self._ready_since[replica.key] = now
            self.failed_starts = 0
        steady_at = max(self._ready_since.values()) + _STEADY_SECONDS
        if self.failures and now < steady_at:
            settle_at(self.cluster, ("steady", self.job.id), steady_at)
        elif not (self.failed_starts or self.is_paused):
            self.failures, self.problem = 0, ""

    def take_over(self) -> None:
        """Record that the job has shown that it works, so that the jobs which it replaces are needed no more."""
        if not self.rules.has_taken_over:
            self.rules.has_taken_over = True
            self.cluster.touch_config(self.job)

    def queue_replicas(self, count: int, *, keeps_spare: bool = True) -> None:
        """Add or remove waiting tasks so that there are this many, or else the spare task if nothing runs."""
        cluster, job = self.cluster, self.job
        if job.tasks.size and ((count and not self.is_paused) or not keeps_spare):
            cluster.change(job, [(job.tasks.size - 1, job.tasks.size)], task_status.back_off_ended)
        waiting = [span for group in job.groups.values() for span in group.ready]
        missing = count - sum(stop - start for start, stop in waiting) - job.counts.get(State.HELD, 0)
        if missing > 0 and not self.is_paused:
            calls.grow(cluster, job, missing)
        for start, stop in reversed(waiting):
            if missing < 0:
                unwanted = [(max(start, stop + missing), stop)]
                missing += cluster.change(job, unwanted, lambda old: task_status.finished(old, State.SUCCEEDED))
        if keeps_spare and UNFINISHED.isdisjoint(job.counts):
            calls.grow(cluster, job, 1)
            cluster.change(job, [(job.tasks.size - 1, job.tasks.size)], _paused)

    def stop(self) -> None:
        """Close the job, and cancel its replicas at once."""
        self.on_cancel_all()
        task_control.cancel(self.cluster, self.job, [(0, self.job.tasks.size)])

    def finish(self) -> None:
        """Close a job that has no live replica, once those that are stopping have ended.

        Its waiting tasks do not count as cancelled. Any replica that a silent worker may still have does.
        """
        cluster, job = self.cluster, self.job
        self.queue_replicas(0, keeps_spare=False)
        if not any(each.stopping and each.worker.connected for each in cluster.ledger.allocations_of(job).values()):
            self.stop()


def _paused(old: task_status.TaskStatus) -> task_status.TaskStatus:
    return replace(old, backing_off=True) if isinstance(old, task_status.Queued) else old


def kind_of(job: Job) -> ServiceKind:
    """Return the kind of a job that is known to be a service."""
    assert isinstance(job.kind, ServiceKind)
    return job.kind


def settle_at(cluster: ClusterState, purpose: object, at: float) -> None:
    """Have the services settled at this time, in place of any earlier request with the same purpose."""

    def mark() -> None:
        cluster.services.is_due = True

    cluster.timers.set(("services", purpose), at, mark)
