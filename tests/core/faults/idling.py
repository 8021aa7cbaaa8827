"""Tasks that leave their GPUs idle, in every tenth seed. It has its own source of chance."""

from random import Random

from taskyard.core.scheduler import events
from taskyard.model.messages import wire
from taskyard.model.messages.wire_use import WarnTask

_LIMIT_SECONDS, _REPORT_SECONDS = 0.2, 0.15


class IdleGpus:
    """Submits GPU jobs, and reports two jobs in three as idle. Only a task that was warned may be stopped for that."""

    def __init__(self, world):
        self.world, self.random = world, Random(world.seed)
        self.is_on = world.seed % 10 == 7
        self._reported, self._warned = set(), set()
        self.reclaimed = 0

    def begin(self, seconds):
        if not self.is_on:
            return
        world = self.world
        for _ in range(8):
            world.time.after(self.random.uniform(0, seconds), self._submit)
        for number in range(int(seconds / _REPORT_SECONDS)):
            world.time.after(number * _REPORT_SECONDS, self._report)

    def _submit(self):
        server, pick = self.world.server, self.random.choice
        options = {"gpus": pick([0.6, 1, 1, 2]), "cpus": 0.5, "user": pick(["ann", "bob"])}
        options |= pick([{"array": "0-2"}, {"array": "0-0"}, {"nodes": 2}])
        server.send(events.ChangeSettings({"queues.default.idle_gpu_after": f"{_LIMIT_SECONDS}s"}))
        server.request(lambda: server.submit(object(), options), self.world.promises.acknowledged.append)

    def _report(self):
        for machine in self.world.machines:
            running = machine.processes.items()
            idle = {key: self.world.time.now - each.began for key, each in running if each.task[0] % 3}
            self._reported.update(key for key, seconds in idle.items() if seconds >= _LIMIT_SECONDS)
            self.world.server.send(events.GpusIdle(machine.offer.name, idle))

    def check(self, cluster, effects):
        """Look at the messages of a step."""
        for _, message in effects.messages if self.is_on else ():
            if isinstance(message, WarnTask):
                assert message.key in self._reported, "a busy task was warned"
                self._warned.add(message.key)
            elif isinstance(message, wire.Recall) and "GPU idle" in message.detail:
                assert (message.assignment, message.spans[0][0]) in self._warned, "a task was stopped with no warning"
                assert cluster.ledger.nominations, "an idle task was stopped for nobody"
                self.world.promises.retries_asked[cluster.ledger.assignments[message.assignment].allocation.job.id] += 1
                self.reclaimed += 1
