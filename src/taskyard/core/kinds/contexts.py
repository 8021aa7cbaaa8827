"""Contexts: costly state, such as a model, that is loaded once and then serves many calls.

A context is a job, and each replica is a task of it that takes memory and GPUs but no CPU, and runs until it is
retired. So replicas are charged, saved and lost like any task. `context_calls` places the calls that need one.
"""

from collections.abc import Collection
from math import inf

from msgspec.structs import replace

from taskyard.core.kinds import calls, replicas
from taskyard.core.kinds.replicas import Replica
from taskyard.core.scheduling import ancestry, assigning, bookings
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup
from taskyard.core.state.workers import Place
from taskyard.model import task_status
from taskyard.model.command.spec import Ask
from taskyard.model.errors import BadInput
from taskyard.model.job_config import JobConfig
from taskyard.model.messages.wire import Ended, Key
from taskyard.model.states import UNSTARTED, Cause, State, WorkerState, attempt_state

_UNUSED_SECONDS = 30.0  # a new context stays open for this long, for the job that is about to name it
_PAUSE_SECONDS = 60.0  # after a load has failed beside a replica that works, before another is tried


def fixed_size_error(job: Job) -> BadInput:
    """Return the error for an `update` of resources that belong to a context."""
    return BadInput(f"job {job.id} is or uses a context, whose size is set where it is defined. Change it there.")


class ContextKind(calls.PythonKind):
    """A job whose tasks are the replicas of one context."""

    runs_as = "replica"
    is_long_running = True
    discards_values = True
    allows_backlog = False

    def __init__(self, cluster: ClusterState, job: Job) -> None:
        super().__init__(cluster, job)
        self.rules = replicas.rules(job)  # the part of the job's configuration that is about replicas
        self.users: dict[int, Job] = {}  # the jobs in memory whose calls use it, by id
        self.serves = self.users.keys()
        self._failed_load: Ended | None = None  # the end of a replica that did not load, until its calls are told

    @staticmethod
    def prepare(cluster: ClusterState, config: JobConfig) -> None:
        """Drop any time limit. A queue's limit is for each call, and not for the runner that they share."""
        config.task_configs = [replace(task_config, time_limit_seconds=None) for task_config in config.task_configs]

    @property
    def group(self) -> TaskGroup:
        """The task group of new replicas."""
        return self.job.group(self.job.config.shown_config_index)

    def on_open(self) -> None:
        """List the context as open, unless it was closed before it was stored."""
        if self.job.config.accepting:
            self.cluster.replicas.contexts[self.job.id] = self.job
            self.keep_open()

    def on_abort(self) -> None:
        """Stop listing the context as open."""
        self.cluster.replicas.contexts.pop(self.job.id, None)

    def on_cancel(self) -> None:
        """Unpin the replicas, or else a deployed one would be loaded again at once."""
        self.rules.pinned = 0
        self.cluster.touch_config(self.job)

    def on_client_gone(self) -> None:
        """Unpin the replicas, unless they were deployed to outlast their client."""
        if self.rules.pinned and not self.rules.pin_lasts:
            self.deploy(0, detach=False)

    def on_attempt_end(self, end: Ended, *, was_running: bool) -> None:
        """Remember a replica that failed before it had loaded, unless another worker is going to try."""
        if was_running or attempt_state(end.cause, end.exit_code) is not State.FAILED:
            return
        if not (end.cause is Cause.LAUNCH_FAILED and self.job.tasks.at(end.key[1]).state in UNSTARTED):
            self._failed_load = end

    def on_gpu_lost(self, attempts: Collection[Key]) -> None:
        """Retire the idle replicas among these attempts."""
        for replica in replicas.live(self.cluster, self.job):
            if replica.key in attempts and replica.is_idle:
                replicas.retire(self.cluster, replica, "its GPU was withdrawn")

    def is_kept_running(self) -> bool:
        """Return whether any replicas are deployed."""
        return self.rules.pinned > 0

    def check_update(self, ask: Ask) -> None:
        raise fixed_size_error(self.job)

    def cancel_notice(self, *, has_cancelled: bool) -> str | None:
        if not self.job.config.accepting:
            return None
        return f"job {self.job.id} is a context, which is loaded again if a call needs it"

    def growth_limit(self) -> tuple[int, int] | None:
        """Return the context's id, and how many more replicas its max_replicas allows."""
        most = self.rules.max_replicas
        return (self.job.id, most - len(replicas.live(self.cluster, self.job))) if most else None

    def keep_open(self) -> None:
        """Keep the context open for a while, although no job uses it yet."""
        cluster = self.cluster
        cluster.timers.set(("new", self.job.id), cluster.now + _UNUSED_SECONDS, cluster.ask_for_pass)

    def deploy(self, count: int, *, detach: bool) -> None:
        """Pin this many replicas. A client that deploys what is already detached does not unpin it by ending."""
        rules = self.rules
        rules.pin_lasts = count > 0 and (detach or (rules.pin_lasts and rules.pinned > 0))
        rules.pinned = count
        self.cluster.touch_config(self.job)
        self.cluster.ask_for_pass()

    def load(self, place: Place) -> Key:
        """Start a new replica in this place, and return the key of its attempt."""
        group = self.group
        if not group.ready:
            calls.grow(self.cluster, self.job, 1)
        position = group.ready.first()[0]
        assigning.start(self.cluster, group, [place])
        return self.job.tasks.at(position).assignment, position

    def may_grow(self, user: Job, live: list[Replica]) -> bool:
        """Return whether another replica may be loaded for a call of this job, beside the live ones."""
        is_paused = ("pause", self.job.id) in self.cluster.timers and any(each.is_loaded for each in live)
        if is_paused or self._failed_load:
            return False
        return len(live) < (self._most_for_nested_calls() if user.kind.lineage else self.rules.max_replicas or inf)

    def _most_for_nested_calls(self) -> float:
        """Return max_replicas or, if that many run calls that wait for calls of their own, one more than those."""
        cluster = self.cluster
        waiting = (job for job in cluster.loans.borrowers.values() if not job.finished)
        allocations = (each.allocation for job in waiting for each in ancestry.ancestors(cluster, job))
        taken = {each.replica for each in allocations if each.job.kind.served_by == self.job.id}
        return max(self.rules.max_replicas or inf, len(taken) + 1)

    def _active_users(self) -> list[Job]:
        """Return the jobs that may still need it. A lost call has finished, but runs again if its worker is dead."""
        return [job for job in self.users.values() if job.slots or not job.finished]

    def settle(self, was_idle_since: dict[Key, float]) -> None:
        """Start and retire replicas as the context's rules ask, and close the context once nothing wants it."""
        cluster, job = self.cluster, self.job
        if self._failed_load:
            self._report_failed_load(self._failed_load)
        live = replicas.live(cluster, job)
        self._match_pinned(sum(each.allocation.worker.state is not WorkerState.DRAINING for each in live))
        for rank, replica in enumerate(live):
            worker = replica.allocation.worker
            is_extra = rank >= (self.rules.max_replicas or inf)
            if not worker.connected:
                cluster.wake_at(("holder", replica.key), replicas.given_up_at(cluster, worker))
            elif replica.is_idle and is_extra and rank >= self._most_for_nested_calls():
                replicas.retire(cluster, replica, "it was one more than max_replicas")
            elif replica.is_idle:
                cluster.replicas.idle_since[replica.key] = was_idle_since.get(replica.key, cluster.now)
                self._retire_if_due(replica, was_idle=replica.key in was_idle_since)
        if not (job.slots or self.rules.pinned or self._active_users() or ("new", job.id) in cluster.timers):
            calls.close(cluster, job)
            del cluster.replicas.contexts[job.id]

    def _report_failed_load(self, failure: Ended) -> None:
        """Fail the waiting calls with the load's error, unless another replica works and can take them.

        That happens once for each failure. A call that comes later tries the load again.
        """
        cluster = self.cluster
        if self.rules.pinned:
            self.deploy(0, detach=False)
        allocations = cluster.ledger.allocations_of_all(self._active_users())
        if any(each.replica == failure.key and each.slots and each.worker.connected for each in allocations):
            return  # its worker is about to give that call back
        self._failed_load = None
        cluster.ask_for_pass()
        if any(each.is_loaded for each in replicas.live(cluster, self.job)):
            cluster.timers.set(("pause", self.job.id), cluster.now + _PAUSE_SECONDS, cluster.ask_for_pass)
            return
        for job in self._active_users():
            for group in job.groups.values():
                for outcome in calls.fail_waiting(cluster, group, f"its context did not load: {failure.detail}"):
                    outcome.values, outcome.blobs = failure.values, failure.blobs

    def _match_pinned(self, live: int) -> None:
        """Add or remove waiting replicas, so that with the live ones there are as many as are pinned."""
        cluster, job, group = self.cluster, self.job, self.group
        missing = max(self.rules.pinned - live, 0) - group.ready.count - job.counts.get(State.HELD, 0)
        if missing > 0:
            calls.grow(cluster, job, missing)
        for _ in range(min(-missing, group.ready.count)):
            position = group.ready.first()[0]
            cluster.change(job, [(position, position + 1)], lambda old: task_status.finished(old, State.SUCCEEDED))

    def _retire_if_due(self, replica: Replica, *, was_idle: bool) -> None:
        """Retire an idle replica whose worker is draining or booked, or whose keep time has run out.

        However short that time is, waiting calls get one cycle in which to take the replica.
        """
        cluster = self.cluster
        due = cluster.replicas.idle_since[replica.key] + self.rules.keep_seconds
        if replica.allocation.worker.state is WorkerState.DRAINING:
            replicas.retire(cluster, replica, "its worker was drained")
        elif bookings.must_leave(cluster, replica.allocation):
            replicas.retire(cluster, replica, "a booking began")
        elif not replica.is_pinned and was_idle and cluster.now >= due:
            replicas.retire(cluster, replica, "it was idle for its keep time")
        elif not replica.is_pinned:
            cluster.wake_at(("keep", replica.key), due)


def kind_of(context: Job) -> ContextKind:
    """Return the kind of a job that is known to be a context."""
    assert isinstance(context.kind, ContextKind)
    return context.kind


def settle(cluster: ClusterState) -> None:
    """Bring the replicas of every open context into line with its rules, before tasks are placed."""
    state = cluster.replicas
    was_idle_since, state.idle_since = state.idle_since, {}
    for context in list(state.contexts.values()):
        kind_of(context).settle(was_idle_since)


def reuse(cluster: ClusterState, config: JobConfig) -> Job | None:
    """Return the open context that equals one that is being submitted, if there is one, and keep it open.

    A deployed one serves every client. Any other serves only clients of the same origin, since its loader may have
    read their arguments or variables, and only while one of them is alive.
    """
    if not (wanted := config.replicas):
        return None
    for context in cluster.replicas.contexts.values():
        kind = kind_of(context)
        rules = kind.rules
        # After a restart, its own client may submit calls before it has taken up its lease again.
        is_own = bool(rules.client) and rules.client == wanted.client
        has_client = is_own or context.id not in cluster.replicas.unattended
        is_shared = rules.pin_lasts or (has_client and (rules.pinned or rules.origin == wanted.origin))
        if is_shared and (rules.key, context.user) == (wanted.key, config.user):
            kind.keep_open()
            _spare_submitters(cluster, context, config)
            return context
    return None


def _spare_submitters(cluster: ClusterState, context: Job, config: JobConfig) -> None:
    """Keep an open context from preempting one more task that has asked for it."""
    if config.never_evicts:
        spared = dict(sorted(context.config.never_evicts + config.never_evicts))
        context.config.never_evicts = tuple(each for each in spared.items() if each[0] in cluster.jobs)
        cluster.touch_config(context)
