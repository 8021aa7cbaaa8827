"""What the made-up processes do: how long they take, whether they fail, and what they submit in turn."""

import hashlib
from random import Random
from typing import NamedTuple

from tests.core.faults.clients import Client
from tests.core.faults.workload import options_of_a_task

_DEEPEST = 3
_SUBMITTING_TASKS = 3, 2, 1  # of each job, by its depth
SERVICES_END_AT = 24.0


class Traits(NamedTuple):
    """What all the tasks of one job have in common."""

    usual_seconds: float
    failing: float  # how likely each attempt is to fail
    submits: str | None  # "calls" or "command"
    is_service: bool  # its first task runs until long after the faults have stopped
    is_fragile: bool  # it fails on a machine with a defect
    is_handed_back: bool  # by every worker, as a bug would cause


class Programs:
    def __init__(self, world):
        self.world, self.store = world, world.store
        self.history = hashlib.sha256()
        self._traits = {}

    def _depth(self, job):
        """How many tasks there are above a job. That is as the made-up processes know it, and not the core."""
        return self.world.server.depths.get(job, 0)

    def traits(self, job):
        if job not in self._traits:
            world, random, depth = self.world, Random(self.world.seed * 1000 + job), self._depth(job)
            may_submit = depth < _DEEPEST and not self.store.plans[job].replicas and world.uses("nesting", random)
            self._traits[job] = Traits(
                usual_seconds=random.choice([0.001, 0.002, 0.01, 0.3, 1.5]),
                failing=1 if world.uses("failing", random) else random.choice([0, 0, 0, 0.1, 0.9]),
                submits=random.choice(["calls"] * 5 + ["command"]) if may_submit else None,
                is_service=not depth and world.uses("services", random),
                is_fragile=random.random() < 0.5,
                is_handed_back=world.uses("handing back", random),
            )
        return self._traits[job]

    def is_handed_back(self, job):
        return self.traits(job).is_handed_back

    def can_launch(self, machine, assign):
        """A call with a context is not launched, since its replica is running already."""
        return not (machine.defect == "launch" and self.traits(assign.job).is_fragile and not assign.replica)

    def began(self, process):
        """Decide how the process ends, and return how long its own work takes.

        Some jobs are short enough for a backlog, and some only seem so.
        """
        world, random, (job, position) = self.world, self.world.random, process.task
        world.promises.process_began(process)
        traits, is_replica = self.traits(job), process.held.assign.kind == "replica"
        seconds = min(traits.usual_seconds, 5 / sum(self.store.counts[job].values())) * random.uniform(0.5, 1.5)
        if traits.is_service and position == 0 and not is_replica:
            seconds = max(seconds, SERVICES_END_AT - world.time.now)
        elif random.random() < 0.03:  # some of these outlast a write-off
            seconds = random.uniform(0.5, random.choice([3, 9]))
        has_defect = process.machine.defect == "exit" and traits.is_fragile
        process.exit_code = int(
            has_defect or random.random() < (min(traits.failing, 0.3) if is_replica else traits.failing)
        )
        if traits.submits and position < _SUBMITTING_TASKS[self._depth(job)]:
            self._submit_from(process, traits.submits)
        self.history.update(repr((world.time.now, process.held.key, seconds)).encode())
        return seconds

    def _submit_from(self, process, kind):
        """Every attempt of a task submits the same."""
        world, (job, position) = self.world, process.task
        random = Random(f"{world.seed} {job} {position}")
        options = options_of_a_task(random, 0.06) | {"user": self.store.plans[job].user}
        options |= {"cpus": random.choice([0.5, 1, 1, 1, 1, 2, 4])}
        if world.uses("other queues", random):
            options["queue"] = random.choice(["default", "team"])
        if kind == "calls":
            process.client = Client(world, random, options | {"preemptible": random.random() < 0.1}, process)
        else:
            server = world.server
            server.request(lambda: server.submit(object(), options, job), world.promises.acknowledged.append)

    def ended(self, process, end):
        """`end` is None if its machine has crashed."""
        self.world.promises.process_ended(process, end)
        if process.client:
            process.client.end(has_died=True)
