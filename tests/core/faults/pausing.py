"""Users who pause and release their tasks, in every tenth seed. It has its own source of chance."""

from collections import Counter
from random import Random

from taskyard.core.scheduler import events


class Pauses:
    """Pauses running tasks at any moment, and checks that the workers end up with exactly those frozen."""

    def __init__(self, world):
        self.world, self.random = world, Random(f"pauses {world.seed}")
        self.is_on = world.seed % 10 == 8
        self.seen = Counter()  # what the check has met

    def begin(self, seconds):
        for _ in range(25 if self.is_on else 0):
            self.world.time.after(self.random.uniform(0, seconds), self._pause)

    def _pause(self):
        world, random = self.world, self.random
        if not (tasks := [process.task for process in world.promises.processes]):
            return
        job, position = random.choice(tasks)
        selection = {job: random.choice([None, [(position, position + 1)]])}
        world.server.send(events.Pause(selection))
        if random.random() < 0.6:
            world.time.after(random.choice([0.001, 0.3, 3]), world.server.send, events.Release(selection, "paused"))

    def check(self, cluster):
        """Compare the processes with the statuses, some seconds after the last fault and the last request."""
        for process in self.world.promises.processes if self.is_on else ():
            assignment = cluster.ledger.assignment_of(process.held.key)
            if assignment and assignment.allocation.worker.connected and not process.stopping:
                status = assignment.allocation.job.tasks.at(process.task[1])
                assert process.is_paused == status.paused, f"task {process.task} is {status.state}, unlike its process"
                self.seen[status.state] += 1
