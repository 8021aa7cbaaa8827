"""The promises, checked against what really runs on the made-up machines and not against what the core believes."""

from collections import Counter
from math import inf

from taskyard.core import admission, attempts, reservation, time_limits
from taskyard.core.explain import Explainer
from taskyard.core.ledger import Use
from taskyard.model import wire
from taskyard.model.records import Verdict
from taskyard.model.states import UNFINISHED, Cause, Rerun, State
from tests.core import plain_scan
from tests.core.invariants import all_lanes, charges_of, cpus_charged, validate


class Promises:
    def __init__(self, world):
        self.world, self.store = world, world.store
        self.processes = {}  # the keys are all that run
        self.launches = Counter()
        self.begun, self.tries = set(), set()
        self.succeeded = set()
        self.acknowledged = []
        self.retries_asked = Counter()  # by job, for it or for anything before it
        self.forced = set()
        self.aborted = set()  # failed for an internal error, after which the core knows nothing of their processes
        self.discarded = set()  # the jobs of calls whose arguments the store has deleted
        self.assigned_before = {}  # by job: the last assignment when it was submitted
        self.most_running = Counter()  # by job
        self.steps = self.last_assignment = 0
        self._held = Counter()  # after the last step

    def before_step(self, yard):
        """What counts against each cap and strict split, by its name and its limit."""
        held, settings = Counter(), yard.settings
        for lot, where, slots in charges_of(yard):
            shape, user = lot.shape, lot.job.plan.user
            if not shape.preemptible:
                queue, gpus = settings.queues[shape.queue], slots * sum(share for _, share in where.gpus)
                held["max_cpus", shape.queue, queue.max_cpus] += slots * cpus_charged(lot, where)
                held["max_gpus", shape.queue, queue.max_gpus] += gpus
                held["max_gpus_per_user", shape.queue, user, queue.max_gpus_per_user] += gpus
                if settings.sharing == "strict" and not where.borrowed:
                    part = int(where.worker.offer.cpus * queue.weight / settings.total_weight / 1000 + 0.5)
                    held["the split", shape.queue, where.room.name, 1000 * max(part, 1)] += slots * shape.cpus
        for queue, cpus in yard.guest_cpus.items():
            if queue in settings.queues:
                held["max_cpus", queue, settings.queues[queue].max_cpus] += cpus
        for lane in all_lanes(yard) if settings.max_tasks_per_worker else ():
            if not (lane.borrowed or lane.lot.shape.replica):
                held["the task limit", lane.worker.name, settings.max_tasks_per_worker] += lane.slots
        return held

    def after_step(self, yard, held_before, effects):
        validate(yard)
        changes = effects.changes
        for process in self.processes:
            assignment, position = yard.ledger.assignments.get(process.held.key[0]), process.held.key[1]
            is_known = assignment and position in assignment.positions
            assert is_known or self.is_aborted(process.task[0]), "promise 5: the room of a live process was freed"
        self._check_caps(yard, held_before, effects)
        # What a reservation lets in also changes with time alone. A pool's own steps leave that to its review.
        awaits_review = yard.claim_refused and changes.members and not (changes.jobs or changes.lanes)
        if not ("pass" in yard.timers or awaits_review):
            self._check_idle_room(yard)
        self.steps += 1
        if self.steps % 8 == 0:
            self.world.progress.check_pauses(yard)
            self._check_reservation(yard)
            explainer = Explainer(yard)
            for job in yard.jobs.values():
                found = explainer.explain(job, [(0, job.tasks.size)])
                assert found.reasons or not found.waiting, "promise 6: a task waits without a reason"

    def is_aborted(self, job):
        calls = self.store.plans[job].calls
        return job in self.aborted or (calls and calls.context in self.aborted)

    def _check_caps(self, yard, held_before, effects):
        """A lowered limit evicts nothing, and grants nothing. A step that assigns nothing can only pass CPUs on."""
        held, earlier = self.before_step(yard), self._held
        self._held = held
        for (*name, limit), amount in held.items():
            most = max(limit or 0, held_before[*name, limit], earlier[*name, limit])
            assert limit is None or amount <= most, f"a grant went past {name}"
        for _, message in effects.messages:
            if isinstance(message, wire.Assign) and message.id == message.lane and message.gpus:
                lane = yard.ledger.assignments[message.id].lane
                faulty = lane.worker.load.gpu_faults if lane.worker.load else {}
                assert not any(uuid in faulty for uuid, _ in lane.gpus), "a GPU that is withdrawn was handed out"

    def _check_idle_room(self, yard):
        """A call with a context needs more than room, and a preemptible task waits while others are evicted."""
        for lot, _ in plain_scan.startable(yard):
            is_excused = lot.job.context or (lot.shape.preemptible and yard.making_way)
            assert is_excused, f"promise 6: room is idle while job {lot.job.id} fits"

    def _check_reservation(self, yard):
        """One that has to wait for tasks that have no time limit, and ran before its job came, keeps nobody out."""
        reserved = yard.claim and yard.settings.backfill and reservation.standing(yard)
        if not reserved or reserved.is_open or reserved.claim.lot.job.id in yard.borrowers:
            return
        worker, use = reserved.claim.workers[0], Use({})
        last = self.assigned_before.get(reserved.claim.lot.job.id, 0)
        for lane in worker.lanes.values():
            for key in lane.running if len(lane.running) == lane.attempts == lane.slots else ():
                is_firm = not (lane.lot.shape.preemptible or lane.lot.shape.replica)
                if is_firm and key[0] <= last and not time_limits.of_attempt(lane, key):
                    use.charge(lane.shape, lane.gpus, +1)
        assert admission.fits(worker, use, reserved.shape), "promise 6: room is reserved behind a task with no limit"

    def check_time_limits(self, yard):
        """Long after the last update, every worker that can take a new limit has it."""
        for process in self.processes:
            assignment, held = yard.ledger.assignments.get(process.held.key[0]), process.held
            is_settled = process.began < self.world.time.now - 1 and not (
                process.stopping or process.machine.is_outdated
            )
            if is_settled and assignment and assignment.lane.worker.connected and held.assign.kind != "replica":
                assert held.time_limit_seconds == time_limits.of_attempt(assignment.lane, held.key), (
                    "a stale time limit"
                )

    def committed(self, effects):
        changes = effects.changes
        for job in changes.jobs:
            self.assigned_before.setdefault(job.id, self.last_assignment)
            if job.plan:  # a lower limit stops nothing that is out already
                self.most_running[job.id] = max(self.most_running[job.id], job.plan.max_running or inf)
            if job.id in self.discarded:
                assert UNFINISHED.isdisjoint(job.counts), "a call is to run whose arguments are gone"
            if job.discard_values:
                self.discarded.add(job.id)
            if nodes := self.store.plans[job.id].terms[0].shape.nodes:
                workers = [
                    lane.worker for lane in changes.lanes.values() if lane and lane.job == job.id and self._is_new(lane)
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

    def _is_new(self, lane):
        return lane.assignments[-1][0] > self.last_assignment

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
        plan, standing = store.plans[job], store.standing(job, position)
        copies_allowed = plan.rerun is Rerun.ALWAYS or job in self.forced
        if not copies_allowed:
            others = [other for other in self.processes if other.task == task and other is not process]
            assert not others, "promise 3: two attempts of one task run at once"
            assert standing.assignment == assign.id, f"promise 3: a task began that is recorded as {standing.state}"
            # Making way for another, or stopping with a peer, uses up no try.
            self.launches[task] += not (plan.terms[0].shape.preemptible or plan.terms[0].shape.nodes or plan.replicas)
            tries = 1 + plan.retries + (0 if plan.rerun is Rerun.NEVER else attempts.MAX_RERUNS)
            assert self.launches[task] <= tries * (1 + self.retries_asked[job]), "promise 3: a task ran too often"
            self._check_dependencies(job, position)
        assert bool(assign.peers) == bool(plan.terms[0].shape.nodes)
        self._check_room(process.machine, plan)

    def _check_dependencies(self, job, position):
        for need in self.store.needs.get(job, {}).values():
            size = sum(self.store.counts[need.parent].values())
            tasks = [position] if need.kind == "after-each" else [need.position] if need.position >= 0 else range(size)
            if need.kind in ("after", "after-each") and not self.store.plans[need.parent].replicas:
                assert all((need.parent, at) in self.succeeded for at in tasks), "a task began before its dependency"
            assert need.kind == "after-each" or need.verdict is Verdict.MET, "a task began before its dependency"

    def _check_room(self, machine, plan):
        offer = machine.offer
        known = [each for each in self.processes if not self.is_aborted(each.task[0])]
        here = [each for each in known if each.machine.offer.room == offer.room]
        plans = [self.store.plans[each.task[0]] for each in here]
        lenders = {task for each in plans if each.calls for task in (each.calls.parent, *each.calls.elders)}
        working = [each for each in here if each.task not in lenders and each.held.assign.kind != "replica"]
        assert sum(each.held.assign.cpus for each in working) <= offer.cpus, "promise 5: CPUs were given away twice"
        assert sum(each.held.assign.mem_bytes for each in here) <= offer.mem_bytes, "promise 5: memory was given twice"
        shares, licences, running = Counter(), 0, 0
        for process in known:
            assign, theirs = process.held.assign, process.machine.offer
            shape = self.store.plans[assign.job].terms[0].shape
            shares.update({gpu.uuid: gpu.share_for(shape) for gpu in theirs.gpus if gpu.id in assign.gpus})
            licences += dict(shape.resources).get("licence", 0) * (theirs.room == offer.room)
            running += assign.job == plan.id
        assert max(shares.values(), default=0) <= 1000, "promise 5: a GPU was given away twice"
        assert licences <= offer.resources.get("licence", licences), "promise 5: a resource was given away twice"
        most = self.most_running[plan.id]
        assert running <= most, "more tasks run than --max-running allows"

    def process_ended(self, process, end):
        del self.processes[process]
        if end and end.cause is Cause.EXITED and end.exit_code == 0:
            self.succeeded.add(process.task)

    def at_the_end(self, yard):
        assert all(job in self.store.plans for job in self.acknowledged), "promise 1: an acknowledged job is gone"
        assert not self.processes and not yard.ledger.assignments, "promise 6: work never ended"
        assert not yard.ledger.gpu_use and not any(room.use.cpus for room in yard.ledger.rooms.values())
        kept = [job for job in yard.jobs.values() if job not in yard.closed_jobs]
        assert {job.id for job in kept} == self.store.open, "a closed job was kept"
        assert not (yard.hungry or yard.ledger.holds), "a finished lane or hold was kept"
        assert yard.order.lines <= sum(lot.queued for job in yard.jobs.values() for lot in job.lots.values())
        for job in kept:
            assert not job.finished or any(need.parent in yard.jobs for need in job.needs), "a finished job was kept"
        assert not (unfinished := self.world.progress.unfinished()), f"promise 6: jobs {unfinished} never ended"
        assert not (yard.lending or yard.guest_cpus or yard.making_way), "a finished loan or eviction was kept"
        assert all(lot.queued for lot in yard.reservers), "a reservation that is over was kept"
        for job, counts in self.store.counts.items():
            really = sum(task[0] == job for task in self.succeeded)
            assert counts.get(State.SUCCEEDED, 0) <= really or self.store.plans[job].replicas, (
                "a task counts as succeeded, and never did"
            )
