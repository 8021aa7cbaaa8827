"""Checks that work goes forward: that nothing is stuck, and that nothing goes round in circles."""

from collections import Counter

from taskyard.core.explain.explainer import Explainer
from taskyard.model.addressing.spans import positions
from taskyard.model.messages import wire
from taskyard.model.states import UNFINISHED
from taskyard.model.task_status import DependencyState

_MOST_ASSIGNMENTS = 60  # of one task, once the faults have stopped
_MOST_IDLE_TURNS = 200
_LONGEST_STALL_SECONDS = 400  # longer than any pause that the core makes on purpose


class Progress:
    def __init__(self, world):
        self.world, self.store = world, world.store
        self._assignments = Counter()
        self._idle_turns, self._turn_at = 0, 0.0
        self._pausing_since = {}
        self.moved_at = 0.0  # when a task was last assigned

    def note_turn(self, events):
        now = self.world.time.now
        self._idle_turns = 0 if events or now > self._turn_at + 0.01 else self._idle_turns + 1
        self._turn_at = now
        assert self._idle_turns < _MOST_IDLE_TURNS, "livelock: the server takes turn after turn with no news"

    def committed(self, effects):
        for _, message in effects.messages:
            if isinstance(message, wire.Assign) and self.world.is_healed:
                self.moved_at = self.world.time.now
                for position in positions(message.spans):
                    self._assignments[message.job, position] += 1
                    count = self._assignments[message.job, position]
                    assert count < _MOST_ASSIGNMENTS, f"livelock: task {message.job}.{position} is assigned for ever"

    def check_pauses(self, cluster):
        """A pause before a retry doubles from one second. It begins anew whenever the core is rebuilt."""
        earlier, self._pausing_since = self._pausing_since, {}
        for job in cluster.jobs.values():
            for start, _, status in job.tasks.runs(0, job.tasks.size) if job.config.retries else ():
                if status.backing_off and status.state in UNFINISHED:
                    pause = cluster, job, start, status.attempts
                    since = self._pausing_since[pause] = earlier.get(pause, cluster.now)
                    assert cluster.now <= since + 2**status.failures, (
                        f"promise 6: task {job.id}.{start} pauses for ever"
                    )

    def unfinished(self):
        """The jobs that still have tasks to run, less those of which nothing that is left could ever start."""
        explainer = Explainer(self.world.server.cluster)
        jobs = [job for job in sorted(self.store.open) if not UNFINISHED.isdisjoint(self.store.counts[job])]
        return [job for job in jobs if not self.is_hopeless(explainer, job)]

    def check_for_a_stall(self):
        if self.world.time.now > self.moved_at + _LONGEST_STALL_SECONDS:
            jobs = [job for job in self.unfinished() if not self.store.plans[job].replicas]
            assert not jobs, f"promise 6: jobs {jobs} could fit, and are stuck"
            raise AssertionError("promise 6: the cluster never came to rest")

    def is_hopeless(self, explainer, job_id):
        """Whether all that is left of the job fits no worker, or waits for something that does not."""
        job = explainer.cluster.jobs[job_id]
        for start, stop, status in job.tasks.runs(0, job.tasks.size):
            waits_for = [
                dependency.parent
                for dependency in job.depends_on
                if dependency.dependency_state is DependencyState.PENDING
            ]
            is_linked = job.config.calls and status.state == "waiting" and status.gate is DependencyState.PENDING
            if is_linked and all(self.world.graphs.is_hopeless(explainer, job, at) for at in range(start, stop)):
                continue
            if status.state == "waiting" and explainer.explain(job, [(start, stop)]).can_fit:
                blocked = job.awaits_others or status.gate is DependencyState.PENDING
                if not (blocked and any(p in self.store.open and self.is_hopeless(explainer, p) for p in waits_for)):
                    return False
        return "held" not in job.counts and "running" not in job.counts
