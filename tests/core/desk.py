"""A scheduler for unit tests, in which the test plays the workers and the clock and may look inside the core."""

from collections import Counter

from taskyard.core.explain.explainer import Explainer
from taskyard.core.lifecycle import control
from taskyard.core.scheduler import Scheduler, events
from taskyard.model import api
from taskyard.model.addressing.spans import positions
from taskyard.model.messages import wire
from taskyard.model.resources import Gpu, Load, Offer
from taskyard.model.states import Cause, job_state
from taskyard.model.units import parse_size
from tests.core import driving
from tests.core.invariants import all_allocations, validate
from tests.core.memory_store import MemoryStore

PLENTY = 2**40


class Desk:
    """Every call is one step, unless it is made inside `with desk.together()`."""

    def __init__(self):
        self.store = MemoryStore()
        self.now = 0.0
        self._restore()
        self.offers, self.loads = {}, {}
        self.sent = []
        self._gathering = False
        self.configure(unreachable_after="1000d", lost_after="1000d")

    def _restore(self):
        self.scheduler = Scheduler(self.store.snapshot(), self.now, loader=driving.loader(self.store))
        self.cluster = self.scheduler._cluster

    def step(self):
        if self._gathering:
            return
        effects = self.scheduler.step()
        validate(self.cluster)
        self.store.commit(effects.changes)
        self.sent += effects.messages
        self.scheduler.advance(self.now)
        due = self.scheduler.next_timer_at()
        if (
            self.cluster.cycle.is_due
            or self.cluster.changed_allocations
            or self.cluster.changed_jobs
            or (due is not None and due <= self.now)
        ):
            self.step()

    def together(self):
        return self

    def __enter__(self):
        self._gathering = True

    def __exit__(self, *exception):
        self._gathering = False
        self.step()

    def handle(self, event):
        result = self.scheduler.handle(event)
        self.step()
        return result

    def do(self, handler, *arguments, **options):
        """Call a function from inside the core with the cluster's state, and then step."""
        result = handler(self.cluster, *arguments, **options)
        self.step()
        return result

    def pass_time(self, seconds):
        self.now += seconds
        self.scheduler.advance(self.now)
        self.step()

    def restart(self):
        self._restore()
        self.step()

    def configure(self, changes=None, **more):
        self.handle(events.ChangeSettings((changes or {}) | more))

    def add_worker(self, name, cpus=1, mem="64G", gpus=0, gpu_mem="16G", memory_percent=10, resources=None, **more):
        host, capacity = more.pop("host", name), more.pop("capacity", name)
        self.offers[name] = Offer(
            name=name,
            host=host,
            capacity=capacity,
            cpus=int(cpus * 1000),
            mem_bytes=parse_size(mem),
            gpus=tuple(Gpu(str(n), f"GPU-{host}-{n}", parse_size(gpu_mem)) for n in range(gpus)),
            resources={resource: count * 1000 for resource, count in (resources or {}).items()},
            max_tasks=10_000,
            **more,
        )
        self.loads[name] = None if memory_percent is None else Load(memory_percent, PLENTY)
        self.rejoin(name)

    def rejoin(self, name, running=(), ended=(), **changed):
        fields = {"journal_id": name, "journal_whole": True, "boot_id": "first", "store_id": None} | changed
        started = [wire.Started(key, 0.0) for key in running]
        hello = wire.Hello(offer=self.offers[name], load=self.loads[name], running=started, ended=list(ended), **fields)
        self.handle(events.WorkerHello(hello, wire.Welcome("store")))

    def disconnect(self, name):
        self.handle(events.WorkerDisconnected(name))

    def report(self, name, **news):
        self.handle(events.WorkerReport(name, wire.Report(1, **news)))

    def measure(self, name, memory_percent=10, free_disk=PLENTY, gpu_used=None):
        self.loads[name] = Load(memory_percent, free_disk, gpu_used or {})
        self.report(name, load=self.loads[name])

    def submit(self, tasks=1, **options):
        return self.do(driving.submit, self.store, **({"array": f"0-{tasks - 1}"} if tasks > 1 else {}) | options)

    def steer(self, action, job, position=None, **options):
        """Apply a function of `task_control` to a job or task, and count the tasks that it changed."""
        return self.do(control.on_each, driving.selection(job, position), lambda *at: action(*at, **options)).changed

    def update(self, job, position=None, by_admin=False, **ask):
        self.handle(events.Update(driving.selection(job, position), api.Update(**ask), by_admin))

    def retry(self, job, position=None, **options):
        self.handle(events.Retry(driving.selection(job, position), api.Retry(**options)))

    def attempts(self, job=None, worker=None):
        """The worker and key of each attempt that is out, oldest first."""
        return [
            (assignment.allocation.worker.name, (assignment.id, position))
            for assignment in self.cluster.ledger.assignments.values()
            if job in (None, assignment.allocation.group.job.id) and worker in (None, assignment.allocation.worker.name)
            for position in positions(assignment.positions)
        ]

    def start(self, job=None):
        """Report as started as many of each allocation's attempts as it has slots."""
        for allocation in [
            allocation for allocation in all_allocations(self.cluster) if job in (None, allocation.group.job.id)
        ]:
            keys = [(each.id, at) for each in allocation.assignments.values() for at in positions(each.positions)]
            news = [wire.Started(key, self.now) for key in keys[: allocation.slots] if key not in allocation.running]
            self.report(allocation.worker.name, started=news)

    def finish(self, job=None, position=None, *, worker=None, exit_code=0, seconds=60.0, cause=Cause.EXITED):
        """End the oldest attempt that matches."""
        name, key = next(each for each in self.attempts(job, worker) if position in (None, each[1][1]))
        self.report(name, ended=[wire.Ended(key, cause, self.now - seconds, self.now, exit_code, seconds=seconds)])
        return key

    def finish_all(self, job=None, **outcome):
        while self.attempts(job):
            self.finish(job, **outcome)

    def slots(self, job=None):
        """By worker."""
        found = Counter()
        for allocation in all_allocations(self.cluster):
            if job in (None, allocation.group.job.id):
                found[allocation.worker.name] += allocation.slots
        return dict(found)

    def use_over_time(self, jobs, rounds):
        """End the oldest task once a minute, and add up the slots that each job holds meanwhile."""
        total = [0] * len(jobs)
        for _ in range(rounds):
            total = [before + sum(self.slots(job).values()) for before, job in zip(total, jobs, strict=True)]
            self.pass_time(60)
            self.finish()
        return total

    def running(self):
        """The jobs that hold a slot."""
        return {allocation.group.job.id for allocation in all_allocations(self.cluster)}

    def backlog(self, job=None):
        return sum(
            allocation.backlog for allocation in all_allocations(self.cluster) if job in (None, allocation.group.job.id)
        )

    def counts(self, job):
        return self.store.counts[job]

    def state(self, job):
        return job_state(self.counts(job))

    def why(self, job):
        found = self.cluster.jobs[job]
        return Explainer(self.cluster).explain(found, [(0, found.tasks.size)])

    def codes(self, job):
        return {reason.code for reason in self.why(job).reasons} - {"starting"}

    def take_sent(self, kind):
        sent, self.sent = self.sent, []
        return [message for _, message in sent if isinstance(message, kind)]

    def answer_recalls(self):
        """As workers would whose backlogs had not moved."""
        sent, self.sent = self.sent, []
        for name, recall in sent:
            if isinstance(recall, wire.Recall) and (
                assignment := self.cluster.ledger.assignments.get(recall.assignment)
            ):
                unstarted = [
                    at for at in positions(recall.spans) if (assignment.id, at) not in assignment.allocation.running
                ]
                self.report(name, returned=[(assignment.id, [(at, at + 1) for at in unstarted])])
