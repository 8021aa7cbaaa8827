"""The promises, checked against what really runs on the made-up machines and not against what the core believes."""

from collections import Counter, defaultdict
from math import inf

from taskyard.core.explain.explainer import Explainer
from taskyard.core.lifecycle import retries, time_limits
from taskyard.core.policy import filters
from taskyard.core.scheduling import reservation
from taskyard.core.state.workers import Use
from taskyard.model.messages import wire
from taskyard.model.records import DependencyState
from taskyard.model.states import UNFINISHED, Cause, Rerun, State
from tests.core import plain_scan
from tests.core.faults.services import is_handed_over
from tests.core.invariants import all_allocations, charges_of, cpus_charged, validate


class Promises:
    def __init__(self, world):
        self.world, self.store = world, world.store
        self.processes = {}  # the keys are all that run
        self.launches = Counter()
        self.begun, self.tries = set(), set()
        self.succeeded = set()
        self.failures = defaultdict(dict)  # by job and life of a worker: the attempt number of each task that failed
        self.acknowledged = []
        self.retries_asked = Counter()  # by job, for it or for anything before it
        self.forced = set()
        self.aborted = set()  # failed for an internal error, after which the core knows nothing of their processes
        self.discarded = set()  # the jobs of calls whose arguments the store has deleted
        self.assigned_before = {}  # by job: the last assignment when it was submitted
        self.begins = {}  # by job: its time to begin, and the last assignment before that was set
        self.most_running = Counter()  # by job
        self.steps = self.last_assignment = 0
        self._held = Counter()  # after the last step
        self._saved = Counter()  # after the last one that was committed, to which a restart goes back

    def before_step(self, cluster):
        """What counts against each cap and strict split, by its name and its limit."""
        held, settings = Counter(), cluster.settings
        for group, where, slots in charges_of(cluster):
            request, user = group.request, group.job.config.user
            if not (request.preemptible or is_handed_over(group, where)):
                queue, gpus = settings.queues[request.queue], slots * sum(share for _, share in where.gpus)
                held["max_cpus", request.queue, queue.max_cpus] += slots * cpus_charged(group, where)
                held["max_gpus", request.queue, queue.max_gpus] += gpus
                held["max_gpus_per_user", request.queue, user, queue.max_gpus_per_user] += gpus
                if settings.sharing == "strict" and not where.borrowed:
                    part = int(where.worker.offer.cpus * queue.weight / settings.total_weight / 1000 + 0.5)
                    held["the split", request.queue, where.capacity.name, 1000 * max(part, 1)] += slots * request.cpus
        for queue, cpus in cluster.loans.guest_cpus.items():
            if queue in settings.queues:
                held["max_cpus", queue, settings.queues[queue].max_cpus] += cpus
        for allocation in all_allocations(cluster) if settings.max_tasks_per_worker else ():
            if not (allocation.borrowed or allocation.group.request.replica):
                held["the task limit", allocation.worker.name, settings.max_tasks_per_worker] += allocation.slots
        return held

    def after_step(self, cluster, held_before, effects):
        validate(cluster)
        changes = effects.changes
        for process in self.processes:
            assignment, position = cluster.ledger.assignments.get(process.held.key[0]), process.held.key[1]
            is_known = assignment and position in assignment.positions
            assert is_known or self.is_aborted(process.task[0]), "promise 5: the resources of a live process were freed"
        self._check_caps(cluster, held_before, effects)
        # What a reservation lets in also changes with time alone. Steps for pools or statistics leave it to its review.
        is_aside = (changes.members or changes.learned_stats) and not (changes.jobs or changes.allocations)
        awaits_review = cluster.reservations.has_refused and is_aside
        if not ("pass" in cluster.timers or awaits_review):
            self._check_idle_capacity(cluster)
        self.steps += 1
        if self.steps % 8 == 0:
            self.world.progress.check_pauses(cluster)
            self._check_reservation(cluster)
            explainer = Explainer(cluster)
            for job in cluster.jobs.values():
                found = explainer.explain(job, [(0, job.tasks.size)])
                assert found.reasons or not found.waiting, "promise 6: a task waits without a reason"

    def is_aborted(self, job):
        calls = self.store.plans[job].calls
        return job in self.aborted or (calls and calls.context in self.aborted)

    def _check_caps(self, cluster, held_before, effects):
        """A lowered limit evicts nothing, and grants nothing. A step that assigns nothing can only pass CPUs on."""
        held, earlier = self.before_step(cluster), self._held
        self._held = held
        for (*name, limit), amount in held.items():
            most = max(limit or 0, held_before[*name, limit], earlier[*name, limit], self._saved[*name, limit])
            assert limit is None or amount <= most, f"a grant went past {name}"
        for _, message in effects.messages:
            if isinstance(message, wire.Assign) and message.id == message.allocation and message.gpus:
                allocation = cluster.ledger.assignments[message.id].allocation
                faulty = allocation.worker.load.gpu_faults if allocation.worker.load else {}
                assert not any(uuid in faulty for uuid, _ in allocation.gpus), "a GPU that is withdrawn was handed out"

    def _check_idle_capacity(self, cluster):
        """A call with a context needs more than resources, and a preemptible task waits while others are evicted."""
        for group, _ in plain_scan.startable(cluster):
            is_excused = group.job.kind.served_by or (group.request.preemptible and cluster.cycle.making_way)
            assert is_excused, f"promise 6: capacity is idle while job {group.job.id} fits"

    def _check_reservation(self, cluster):
        """One that has to wait for tasks that have no time limit, and ran before its job came, keeps nobody out."""
        reserved = cluster.reservations.claim and cluster.settings.backfill and reservation.current(cluster)
        if not reserved or reserved.is_open or reserved.claim.group.job.id in cluster.loans.borrowers:
            return
        worker, use = reserved.claim.workers[0], Use({})
        last = self.assigned_before.get(reserved.claim.group.job.id, 0)
        for allocation in worker.allocations.values():
            for key in allocation.running if len(allocation.running) == allocation.attempts == allocation.slots else ():
                is_guaranteed = not (allocation.group.request.preemptible or allocation.group.request.replica)
                if is_guaranteed and key[0] <= last and not time_limits.of_attempt(allocation, key):
                    use.charge(allocation.request, allocation.gpus, +1)
        assert filters.fits(worker, use, reserved.request), (
            "promise 6: capacity is reserved behind a task with no limit"
        )

    def check_time_limits(self, cluster):
        """Long after the last update, every worker that can take a new limit has it."""
        for process in self.processes:
            assignment, held = cluster.ledger.assignments.get(process.held.key[0]), process.held
            is_settled = process.began < self.world.time.now - 1 and not (
                process.stopping or process.machine.is_outdated
            )
            if is_settled and assignment and assignment.allocation.worker.connected and held.assign.kind != "replica":
                assert held.time_limit_seconds == time_limits.of_attempt(assignment.allocation, held.key), (
                    "a stale time limit"
                )

    def committed(self, effects):
        changes, self._saved = effects.changes, self._held
        for job in changes.jobs:
            self.assigned_before.setdefault(job.id, self.last_assignment)
            if job.config:  # a lower limit stops nothing that is out already
                self.most_running[job.id] = max(self.most_running[job.id], job.config.max_running or inf)
            if job.config and self.begins.get(job.id, (None,))[0] != job.config.begin_at:
                self.begins[job.id] = job.config.begin_at, self.last_assignment
            if job.id in self.discarded:
                assert UNFINISHED.isdisjoint(job.counts), "a call is to run whose arguments are gone"
            if job.discard_values:
                self.discarded.add(job.id)
            if nodes := self.store.plans[job.id].task_configs[0].request.nodes:
                workers = [
                    allocation.worker
                    for allocation in changes.allocations.values()
                    if allocation and allocation.job == job.id and self._is_new(allocation)
                ]
                assert len(set(workers)) == len(workers) and len(workers) in (0, nodes), "--nodes: not all or none"
        self.last_assignment = self.store.counters.assignment
        for attempt in changes.attempts:
            if attempt.end and attempt.end.cause is Cause.INTERNAL_ERROR:
                has_bug = self.is_aborted(attempt.job) or self.world.programs.is_handed_back(attempt.job)
                assert has_bug, "a task failed for an internal error, and there was none"
            if attempt.end and attempt.end.cause is Cause.EXITED and attempt.end.exit_code == 0:
                assert (attempt.job, attempt.key[1]) in self.succeeded, "a success was recorded that never happened"
        for _, message in effects.messages:
            if isinstance(message, wire.Assign) and message.kind == "call":
                needs_replica = self.store.plans[message.job].calls.context is not None
                assert needs_replica == bool(message.replica), "a call was assigned without its context"

    def _is_new(self, allocation):
        return allocation.assignments[-1][0] > self.last_assignment

    def process_began(self, process):
        held, assign, store = process.held, process.held.assign, self.store
        job, position = task = process.task
        self.processes[process] = None
        if self.is_aborted(job):
            return
        assert job in store.plans and assign.id <= store.counters.assignment, "promise 1: work began before its commit"
        assert held.key not in self.begun, "promise 3: one attempt began twice"
        assert (task, assign.number) not in self.tries, "promise 3: an attempt that had begun was not counted"
        self.begun.add(held.key)
        self.tries.add((task, assign.number))
        config, status = store.plans[job], store.status(job, position)
        if assign.id > self.begins[job][1]:  # an update may come too late for what is out already
            assert config.begin_at <= self.world.wall_clock.latest, "a task began before its --begin"
        copies_allowed = config.rerun is Rerun.ALWAYS or job in self.forced
        if not copies_allowed:
            others = [other for other in self.processes if other.task == task and other is not process]
            assert not others, "promise 3: two attempts of one task run at once"
            assert status.assignment == assign.id, f"promise 3: a task began that is recorded as {status.state}"
            # Making way for another, or stopping with a peer, uses up no try.
            self.launches[task] += not (
                config.task_configs[0].request.preemptible or config.task_configs[0].request.nodes or config.replicas
            )
            tries = 1 + config.retries + (0 if config.rerun is Rerun.NEVER else retries.MAX_RERUNS)
            assert self.launches[task] <= tries * (1 + self.retries_asked[job]), "promise 3: a task ran too often"
            self._check_dependencies(job, position)
        if assign.halts_on_failure:
            self._check_max_fails(process.machine, job)
        assert bool(assign.peers) == bool(config.task_configs[0].request.nodes)
        self._check_capacity(process.machine, config)

    def _check_max_fails(self, machine, job):
        """The failures on a worker are all recorded before it begins another task, and are too few for --max-fails."""
        final = 0
        for position, number in self.failures[job, machine, machine.incarnation].items():
            status = self.store.status(job, position)
            assert status.attempts >= number, "a task began before a failure beside it was counted"
            final += status.state is State.FAILED and status.attempts == number
        assert final < self.store.plans[job].max_fails, "a task began on a worker where --max-fails tasks had failed"

    def _check_dependencies(self, job, position):
        for dependency in self.store.depends_on.get(job, {}).values():
            size = sum(self.store.counts[dependency.parent].values())
            tasks = (
                [position]
                if dependency.kind == "after-each"
                else [dependency.position]
                if dependency.position >= 0
                else range(size)
            )
            parent = self.store.plans[dependency.parent]
            if dependency.kind in ("after", "after-each") and not (parent.replicas or parent.service):
                assert all((dependency.parent, at) in self.succeeded for at in tasks), (
                    "a task began before its dependency"
                )
            assert dependency.kind == "after-each" or dependency.dependency_state is DependencyState.MET, (
                "a task began before its dependency"
            )

    def _check_capacity(self, machine, config):
        offer = machine.offer
        known = [each for each in self.processes if not self.is_aborted(each.task[0])]
        here = [each for each in known if each.machine.offer.capacity == offer.capacity]
        plans = [self.store.plans[each.task[0]] for each in here]
        lenders = {task for each in plans if each.calls for task in (each.calls.parent, *each.calls.elders)}
        working = [each for each in here if each.task not in lenders and each.held.assign.kind != "replica"]
        assert sum(each.held.assign.cpus for each in working) <= offer.cpus, "promise 5: CPUs were given away twice"
        assert sum(each.held.assign.mem_bytes for each in here) <= offer.mem_bytes, "promise 5: memory was given twice"
        shares, licences, running = Counter(), 0, 0
        for process in known:
            assign, theirs = process.held.assign, process.machine.offer
            request = self.store.plans[assign.job].task_configs[0].request
            shares.update({gpu.uuid: gpu.share_for(request) for gpu in theirs.gpus if gpu.id in assign.gpus})
            licences += dict(request.resources).get("licence", 0) * (theirs.capacity == offer.capacity)
            running += assign.job == config.id
        assert max(shares.values(), default=0) <= 1000, "promise 5: a GPU was given away twice"
        assert licences <= offer.resources.get("licence", licences), "promise 5: a resource was given away twice"
        most = self.most_running[config.id]
        assert running <= most, "more tasks run than --max-running allows"

    def process_ended(self, process, end):
        del self.processes[process]
        if end and end.cause is Cause.EXITED and end.exit_code == 0:
            self.succeeded.add(process.task)
        elif end and end.has_failed:
            self.failures[process.task[0], process.machine, process.machine.incarnation][process.task[1]] = (
                process.held.assign.number
            )

    def at_the_end(self, cluster):
        assert all(job in self.store.plans for job in self.acknowledged), "promise 1: an acknowledged job is gone"
        assert not self.processes and not cluster.ledger.assignments, "promise 6: work never ended"
        assert not cluster.ledger.gpu_use and not any(
            capacity.use.cpus for capacity in cluster.ledger.capacities.values()
        )
        kept = [job for job in cluster.jobs.values() if job not in cluster.closed_jobs]
        assert {job.id for job in kept} == self.store.open, "a closed job was kept"
        assert not (cluster.backlogs.refillable or cluster.ledger.nominations), (
            "a finished allocation or nomination was kept"
        )
        assert cluster.order.lines <= sum(
            group.queued for job in cluster.jobs.values() for group in job.groups.values()
        )
        for job in kept:
            assert not job.finished or any(dependency.parent in cluster.jobs for dependency in job.depends_on), (
                "a finished job was kept"
            )
        assert not (unfinished := self.world.progress.unfinished()), f"promise 6: jobs {unfinished} never ended"
        assert not (cluster.loans.lending or cluster.loans.guest_cpus or cluster.cycle.making_way), (
            "a finished loan or eviction was kept"
        )
        assert all(group.queued for group in cluster.reservations.reservers), "a reservation that is over was kept"
        for job, counts in self.store.counts.items():
            really = sum(task[0] == job for task in self.succeeded)
            assert (
                counts.get(State.SUCCEEDED, 0) <= really
                or self.store.plans[job].replicas
                or self.store.plans[job].service
            ), "a task counts as succeeded, and never did"
