"""Submit a workload's jobs at their times, and let the virtual workers run what the core gives them."""

from collections import Counter
from dataclasses import dataclass
from math import inf

import msgspec
from msgspec.structs import replace

from taskyard.core.scheduler import events
from taskyard.model.errors import TaskyardError
from taskyard.model.messages import wire
from taskyard.model.records import Dependency
from taskyard.model.states import Cause
from taskyard.simulate.cluster import Divider
from taskyard.simulate.crew import Crew, Stint
from taskyard.simulate.forecasts import Sample, Scores
from taskyard.simulate.scenario import Progress, Scenario, start, submit
from taskyard.simulate.workload import Arrival, Workload


class Served(msgspec.Struct, gc=False):
    """A task that ran to its end or its time limit. The tasks of a --nodes job count as one."""

    user: str
    at: float  # when it was submitted, counted from the first submission
    wait: float
    seconds: float
    cpus: int
    gpus: int


@dataclass(slots=True)
class Replay:
    """What happened in one replay."""

    served: list[Served]
    stints: list[Stint]  # also those that were evicted
    skipped: Counter[str]  # jobs, by reason
    timed_out: int  # how many of `served` were stopped at their time limit
    evictions: int
    forecasts: Scores | None = None  # if they were asked for


def replay(workload: Workload, scenario: Scenario, progress: Progress, *, scores_forecasts: bool = False) -> Replay:
    """Run a workload to its end on a scenario's cluster."""
    sample = Sample(len(workload.arrivals), scenario.seed) if scores_forecasts else None
    return _Run(workload, scenario, sample).run(progress)


class _Run:
    """The state of one replay while it runs."""

    def __init__(self, workload: Workload, scenario: Scenario, sample: Sample | None) -> None:
        self._sample = sample  # the jobs whose forecasts are scored
        self._arrivals = workload.arrivals
        self._zero = workload.arrivals[0].at  # the trace's time at which the scheduler's clock begins
        self._scheduler = start(scenario)
        self._crew = Crew([offer.name for offer, _ in scenario.cluster.workers])
        self._divider = Divider(scenario.cluster)
        self._skipped = Counter[str]()  # jobs, by reason
        self._submitted: dict[int, Arrival] = {}  # by the scheduler's id
        self._ids: dict[int, int] = {}  # the scheduler's id of each job, by the trace's

    def run(self, progress: Progress) -> Replay:
        """Move the clock from event to event. At each instant come the ends, then the arrivals, and then one step."""
        scheduler, crew, arrivals = self._scheduler, self._crew, self._arrivals
        times = [*(each.at - self._zero for each in arrivals), inf]
        total = sum(len(each.seconds) for each in arrivals)
        arrived = 0
        now = active_at = 0.0  # the latter is when a job last arrived or a task last ended
        while now < inf:
            scheduler.advance(now)
            for name, report in crew.run_until(now):
                scheduler.handle(events.WorkerReport(name, report, sends_heartbeats=False))
                if report.ended:
                    active_at = now
            while times[arrived] <= now:
                self._submit(arrived)
                arrived += 1
                active_at = now
            for name, order in scheduler.step().messages:
                if isinstance(order, wire.Assign):
                    crew.assign(name, order, scheduler.workers.gpu_share(order.id), now)
                elif isinstance(order, wire.Recall):
                    crew.recall(name, order, now)
            if self._sample:
                self._sample.after_step(scheduler)
            progress(len(crew.stints), total)
            if not crew.has_urgent_report:
                now = self._next_step(min(times[arrived], crew.next_end()), now - active_at)
        return self._outcome()

    def _next_step(self, next_event: float, quiet_seconds: float) -> float:
        """Return the time of the next step: that of the next arrival or end, or of a timer before it."""
        now, timer = self._scheduler.now, self._scheduler.next_timer_at()
        if timer is None or (next_event == inf and timer > now):  # what waits on an idle cluster waits for ever
            return next_event
        if timer > now and self._scheduler.has_periodic_timers():
            # Periodic timers fire every few seconds, which is too slow for a month of history. So they are spaced
            # out while nothing happens.
            timer = max(timer, now + quiet_seconds / 2)
        return min(max(timer, now), next_event)

    def _submit(self, number: int) -> None:
        """Submit a job of the trace, and tell the virtual workers how long its tasks run. Count it if it is refused."""
        arrival = self._arrivals[number]
        task_config, seconds = arrival.task_config, arrival.seconds
        if arrival.hosts:
            if (request := self._divider.divide(task_config.request, arrival.hosts)) is None:
                self._skipped["too large for the cluster"] += 1
                return
            task_config, seconds = replace(task_config, request=request), [seconds[0]] * (request.nodes or 1)
        try:
            job = submit(self._scheduler, arrival, task_config, len(seconds), self._dependencies(arrival))
        except TaskyardError:
            self._skipped["refused by its queue"] += arrival.count
            return
        self._submitted[job] = arrival
        self._crew.seconds[job] = seconds
        self._ids[arrival.id] = job
        if self._sample:
            self._sample.arrived(number, job)

    def _dependencies(self, arrival: Arrival) -> list[Dependency]:
        """Return a job's dependencies on those of its parents that have not finished.

        The trace has only tasks that ran, so whatever they waited for is known to have ended as they needed.
        """
        kinds = dict.fromkeys(arrival.after, "after-any")
        if arrival.after_each is not None:
            kinds.setdefault(arrival.after_each, "after-each")
        depends_on = []
        for parent, kind in kinds.items():
            job = self._scheduler.jobs.info(self._ids.get(parent, 0))
            if job and not job.is_finished:
                is_paired = job.size == len(arrival.seconds) and not arrival.task_config.request.nodes
                depends_on.append(Dependency(0, job.id, kind if is_paired else "after-any"))
        return depends_on

    def _outcome(self) -> Replay:
        """Gather the attempts into the jobs that the figures count."""
        served: dict[tuple[int, int], Served] = {}
        timed_out: set[tuple[int, int]] = set()
        for stint in self._crew.stints:
            if stint.cause not in (Cause.EXITED, Cause.TIME_LIMIT):
                continue
            arrival = self._submitted[stint.job]
            key, at = (stint.job, stint.position if arrival.count > 1 else 0), arrival.at - self._zero
            task = served.get(key)
            if task is None or task.wait < stint.began - at:  # an eviction makes all ranks of a job run again
                task = served[key] = Served(arrival.user, at, stint.began - at, 0.0, 0, 0)
            task.seconds = max(task.seconds, stint.seconds)
            task.cpus, task.gpus = task.cpus + stint.cpus, task.gpus + stint.gpus
            if stint.cause is Cause.TIME_LIMIT:
                timed_out.add(key)
        self._skipped["could never start"] += sum(each.count for each in self._submitted.values()) - len(served)
        evictions = sum(stint.cause is Cause.EVICTED for stint in self._crew.stints)
        scores = self._sample.scores(self._crew.stints) if self._sample else None
        return Replay(list(served.values()), self._crew.stints, +self._skipped, len(timed_out), evictions, scores)
