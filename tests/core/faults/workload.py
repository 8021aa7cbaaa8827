"""What the users ask for: jobs with a random mix of options, and random changes to them."""

from taskyard.core.scheduler import events
from taskyard.model import api
from taskyard.model.states import UNSUCCESSFUL, Rerun
from tests.core import driving
from tests.core.faults.clients import Client

_OPTIONS = {
    "cpus": [0.5, 2, 4, 64],
    "mem": ["1G", "3G"],
    "gpus": [0.3, 0.6, 1, 2],
    "gpu_mem": ["6G"],
    "resources": [{"licence": 1}],
    "time": ["1s", "10s"],
    "priority": ["low", "high"],
    "labels": [{"kind": "a"}, {"kind": "c|b"}],
    "tmp": ["8G"],
    "avoid": [["h0-w0"]],
    "max_running": [1, 3],
    "max_fails": [1, 2],
    "retries": [1, 2],
    "prefer_host": [["h1"]],
}
_UPDATES = [{"priority": "high"}, {"cpus": 1}, {"queue": "team"}, {"time": "2s"}, {"time": "15s"}, {"max_running": 2}]
_ACTIONS = ["cancel", "cancel waiting", "hold", "release", "update", "update", "retry", "retry", "requeue", "restart"]


def options_of_a_task(random, rate=0.12):
    """The options that commands and calls have in common."""
    options = {name: random.choice(values) for name, values in _OPTIONS.items() if random.random() < rate}
    return options | {"rerun": random.choice(list(Rerun))}


class Users:
    def __init__(self, world):
        self.world, self.random, self.store = world, world.random, world.store
        self.acknowledged = world.promises.acknowledged

    def submit(self):
        world, random = self.world, self.random
        options = options_of_a_task(random)
        options |= {"user": random.choice(["ann", "bob"]), "queue": random.choice(["default", "team"])}
        options["preemptible"] = world.uses("preemptible")
        if world.uses("retries"):
            options["retries"] = 3
        if world.uses("calls"):
            Client(world, random, options | self._dependency(["after", "after", "after_any"]))
            return
        options |= {"array": f"0-{random.choice([0, 0, 2, 7, 40])}", "hold": random.random() < 0.12}
        if spread := random.choice([None] * 8 + [{"nodes": random.randint(1, 3)}, {"total_cpus": 7, "parts": 3}]):
            dropped = {"array", "max_running" if "nodes" in spread else "cpus"}
            options = {name: value for name, value in options.items() if name not in dropped} | spread
        else:
            options |= self._dependency(["after", "after_any", "after_each", "after_each", "after_fail", "after_start"])
            if parent := options.get("after_each"):
                options["array"] = random.choice(["0", self.store.plans[parent].indexes])
        options |= world.wall_clock.begin_option()
        world.server.request(lambda: world.server.submit(object(), options), self.acknowledged.append)

    def _dependency(self, kinds):
        random = self.random
        if not (self.acknowledged and self.world.uses("dependencies")):
            return {}
        parent, kind = self._pick_job(), random.choice(kinds)
        on_one_task = kind != "after_each" and self.store.counts[parent] and random.random() < 0.3
        return {kind: (parent, 0) if on_one_task else parent}

    def _pick_job(self):
        """Half of the time it is one that is in trouble, since people attend to those."""
        troubled = [
            job
            for job in self.acknowledged
            if any(each.backing_off or each.state in UNSUCCESSFUL for each in self.store.runs[job].values())
        ]
        return self.random.choice(troubled if troubled and self.random.random() < 0.5 else self.acknowledged)

    def control_a_job(self):
        world, random = self.world, self.random
        if not self.acknowledged:
            return
        job = self._pick_job()
        position = random.choice([None, None, 0]) if self.store.counts[job] else None
        tasks, send = driving.selection(job, position), world.server.send
        match random.choice(_ACTIONS):
            case "cancel" | "cancel waiting" as action:
                send(events.Cancel(tasks, api.Cancel(waiting=action != "cancel")))
            case "hold":
                send(events.Hold(tasks))
            case "release":
                send(events.Release(tasks))
            case "update":
                by_admin = random.random() < 0.5
                changes = random.choice(_UPDATES) | world.wall_clock.begin_change()
                begin_at = world.wall_clock.begin_at(changes)
                send(events.Update(tasks, api.Update(**changes), by_admin, world.wall_clock.now(), begin_at))
            case "requeue":
                world.promises.retries_asked[job] += 1
                send(events.Requeue(tasks, api.Requeue(hold=random.random() < 0.3)))
            case "retry":
                self._retry(job, position)
            case "restart":
                self.restart_a_task(job)

    def pausing_jobs(self):
        """Those whose first task is pausing before a retry."""
        return [job for job in self.acknowledged if 0 in self.store.runs[job] and self.store.runs[job][0].backing_off]

    def restart_a_task(self, job=None):
        """Cancel the first task of a job, and retry it. Without a job, pick one that is pausing."""
        job = job or self.random.choice(self.pausing_jobs() or [None])
        if job and self.store.counts[job]:
            cancel = events.Cancel(driving.selection(job, 0), api.Cancel())
            self.world.server.send(cancel, on_answer=lambda _: self._retry(job, 0))

    def retry_parents(self, job):
        for dependency in self.store.depends_on.get(job, {}).values():
            self._retry(dependency.parent, None)

    def _retry(self, job, position):
        promises = self.world.promises
        promises.retries_asked[job] += 1
        if force := self.random.random() < 0.2:
            promises.forced.add(job)
        clock = self.world.wall_clock
        if changes := clock.begin_change():
            changes |= self.random.choice(_UPDATES)
        request = api.Retry(force=force, **changes)
        tasks = driving.selection(job, position)
        self.world.server.send(events.Retry(tasks, request, wall_now=clock.now(), begin_at=clock.begin_at(changes)))
