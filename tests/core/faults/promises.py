"""The promises, checked against what really runs on the made-up machines and not against what the core believes."""

from collections import Counter

from taskyard.core import attempts
from taskyard.core.explain import Explainer
from taskyard.model.records import Verdict
from taskyard.model.states import UNFINISHED, Cause, Rerun, State
from tests.core import plain_scan
from tests.core.invariants import all_lanes, charges_of, validate


class Promises:
    def __init__(self, world):
        self.world, self.store = world, world.store
        self.processes = {}  # by machine and attempt
        self.launches = Counter()
        self.begun, self.tries = set(), set()
        self.succeeded = set()
        self.acknowledged = []
        self.retries_asked = Counter()  # by job, for it or for anything before it
        self.forced = set()
        self.steps = self.last_assignment = 0

    def held(self, yard):
        """What counts against each cap and strict split, by its name and its limit."""
        held, settings = Counter(), yard.settings
        for lot, where, slots in charges_of(yard):
            shape, user = lot.shape, lot.job.plan.user
            if not shape.preemptible:
                queue, gpus = settings.queues[shape.queue], slots * sum(share for _, share in where.gpus)
                part = int(where.worker.offer.cpus * queue.weight / settings.total_weight / 1000 + 0.5)
                split = 1000 * max(part, 1) if settings.sharing == "strict" else None
                held[f"max_cpus of {shape.queue}", queue.max_cpus] += slots * shape.cpus
                held[f"max_gpus of {shape.queue}", queue.max_gpus] += gpus
                held[f"max_gpus_per_user of {shape.queue} for {user}", queue.max_gpus_per_user] += gpus
                held[f"the split of {shape.queue} in {where.room.name}", split] += slots * shape.cpus
        for lane in all_lanes(yard):
            held[f"the task limit of {lane.worker.name}", settings.max_tasks_per_worker] += lane.slots
        return held

    def after_step(self, yard, held_before, changes):
        validate(yard)
        for _, key in self.processes:
            assignment = yard.ledger.assignments.get(key[0])
            assert assignment and key[1] in assignment.positions, "promise 5: the room of a live process was freed"
        for (name, limit), held in self.held(yard).items():  # a lowered limit evicts nothing, and grants nothing
            assert limit is None or held <= max(limit, held_before[name, limit]), f"a grant went past {name}"
        # What a reservation lets in also changes with time alone. A pool's own steps leave that to its review.
        awaits_review = yard.claim_refused and changes.members and not (changes.jobs or changes.lanes)
        if not (yard.order.fresh or awaits_review):
            assert not (idle := plain_scan.startable(yard)), (
                f"promise 6: room is idle while job {idle[0][0].job.id} fits"
            )
        self.steps += 1
        if self.steps % 8 == 0:
            explainer = Explainer(yard)
            for job in yard.jobs.values():
                found = explainer.explain(job, [(0, job.tasks.size)])
                assert found.reasons or not found.waiting, "promise 6: a task waits without a reason"

    def committed(self, changes):
        for job in changes.jobs:
            if nodes := self.store.plans[job.id].terms[0].shape.nodes:
                workers = [
                    lane.worker for lane in changes.lanes.values() if lane and lane.job == job.id and self._is_new(lane)
                ]
                assert len(set(workers)) == len(workers) and len(workers) in (0, nodes), "--nodes: not all or none"
        self.last_assignment = self.store.counters.assignment
        for attempt in changes.attempts:
            if attempt.end and attempt.end.cause is Cause.EXITED and attempt.end.exit_code == 0:
                assert (attempt.job, attempt.key[1]) in self.succeeded, "a success was recorded that never happened"

    def _is_new(self, lane):
        return lane.assignments[-1][0] > self.last_assignment

    def process_began(self, machine, held):
        assign, store = held.assign, self.store
        job, position = task = assign.job, held.key[1]
        assert job in store.plans and assign.id <= store.counters.assignment, "promise 1: work began before its commit"
        assert held.key not in self.begun, "promise 3: one attempt began twice"
        assert (task, assign.number) not in self.tries, "promise 3: an attempt that had begun was not counted"
        self.begun.add(held.key)
        self.tries.add((task, assign.number))
        plan, standing = store.plans[job], store.standing(job, position)
        copies_allowed = plan.rerun is Rerun.ALWAYS or job in self.forced
        if not copies_allowed:
            others = [other for _, other in self.processes.values() if (other.assign.job, other.key[1]) == task]
            assert not others, "promise 3: two attempts of one task run at once"
            assert standing.assignment == assign.id, f"promise 3: a task began that is recorded as {standing.state}"
            # Making way for another, or stopping with a peer, uses up no try.
            self.launches[task] += not (plan.terms[0].shape.preemptible or plan.terms[0].shape.nodes)
            tries = 1 + plan.retries + (0 if plan.rerun is Rerun.NEVER else attempts.MAX_RERUNS)
            assert self.launches[task] <= tries * (1 + self.retries_asked[job]), "promise 3: a task ran too often"
            self._check_dependencies(job, position)
        assert bool(assign.peers) == bool(plan.terms[0].shape.nodes)
        self.processes[machine, held.key] = machine, held
        self._check_room(machine, plan)

    def _check_dependencies(self, job, position):
        for need in self.store.needs.get(job, {}).values():
            size = sum(self.store.counts[need.parent].values())
            tasks = [position] if need.kind == "after-each" else [need.position] if need.position >= 0 else range(size)
            if need.kind != "after-any":
                assert all((need.parent, at) in self.succeeded for at in tasks), "a task began before its dependency"
            assert need.kind == "after-each" or need.verdict is Verdict.MET, "a task began before its dependency"

    def _check_room(self, machine, plan):
        offer = machine.offer
        here = [held.assign for other, held in self.processes.values() if other.offer.room == offer.room]
        assert sum(assign.cpus for assign in here) <= offer.cpus, "promise 5: CPUs were given away twice"
        assert sum(assign.mem_bytes for assign in here) <= offer.mem_bytes, "promise 5: memory was given away twice"
        shares, licences, running = Counter(), 0, 0
        for other, held in self.processes.values():
            shape = self.store.plans[held.assign.job].terms[0].shape
            shares.update({gpu.uuid: gpu.share_for(shape) for gpu in other.offer.gpus if gpu.id in held.assign.gpus})
            licences += dict(shape.resources).get("licence", 0) * (other.offer.room == offer.room)
            running += held.assign.job == plan.id
        assert max(shares.values(), default=0) <= 1000, "promise 5: a GPU was given away twice"
        assert licences <= offer.resources.get("licence", licences), "promise 5: a resource was given away twice"
        assert running <= (plan.max_running or running), "more tasks run than --max-running allows"

    def process_ended(self, machine, held, end):
        del self.processes[machine, held.key]
        if end and end.cause is Cause.EXITED and end.exit_code == 0:
            self.succeeded.add((held.assign.job, held.key[1]))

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
        explainer = Explainer(yard)
        for job in self.store.open:
            if not UNFINISHED.isdisjoint(self.store.counts[job]):
                assert self.world.is_hopeless(explainer, job), f"promise 6: job {job} could fit, and never ended"
        for job, counts in self.store.counts.items():
            really = sum(task[0] == job for task in self.succeeded)
            assert counts.get(State.SUCCEEDED, 0) <= really, "a task counts as succeeded, and never did"
