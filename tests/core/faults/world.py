"""One seed picks the cluster, the settings, the work and the faults. Then all is healed, and the work must end."""

import hashlib
from functools import partial
from random import Random

from taskyard.core import membership, steering
from taskyard.core.policies import POLICIES
from taskyard.model.records import Verdict
from taskyard.model.resources import Gpu, Load, Offer
from taskyard.model.states import Rerun
from tests.core import driving
from tests.core.faults.machine import Machine
from tests.core.faults.network import Timeline
from tests.core.faults.promises import Promises
from tests.core.faults.server import Server
from tests.core.memory_store import MemoryStore

GIB = 2**30
STORMY_SECONDS = 12
HEALING_SECONDS = 3000


class World:
    def __init__(self, seed, store=None):
        self.seed, self.random, self.time = seed, Random(seed), Timeline()
        random = self.random
        self.rates = {
            "loss": random.choice([0, 0.003, 0.02]),
            "delay": random.choice([0, 0.01, 0.1]),
            "repeat": random.choice([0, 0.02, 0.2]),
            "failed commit": random.choice([0, 0.01, 0.05]),
        }
        self.store = store or MemoryStore()
        self.promises = Promises(self)
        self.server = Server(self, self.store)
        self.machines = [Machine(self, offer) for offer in self._offers()]
        self.history = hashlib.sha256()

    def chance(self, fault):
        return self.random.random() < self.rates.get(fault, 0)

    def _offers(self):
        random = self.random
        for host in map("h{}".format, range(random.randint(1, 4))):
            gpus = tuple(Gpu(str(n), f"GPU-{host}-{n}", 16 * GIB) for n in range(random.choice([0, 0, 1, 2])))
            size = {"cpus": random.choice([1, 2, 4, 8]) * 1000, "mem_bytes": random.choice([4, 16]) * GIB}
            resources = {"licence": 2000} if random.random() < 0.3 else {}
            shared = random.random() < 0.5
            for name in [f"{host}-w{n}" for n in range(random.choice([1, 1, 2]))]:
                yield Offer(
                    name=name,
                    host=host,
                    rack=random.choice(["r1", "r2"]),
                    labels={"kind": random.choice("ab")},
                    room=host if shared else name,
                    gpus=gpus,
                    resources=resources,
                    max_tasks=1000,
                    **size,
                )

    def _settings(self):
        pick = self.random.choice
        team = {
            "weight": pick([1, 3]),
            "max_cpus": pick([None, None, 1, 3]),
            "max_gpus": pick([None, None, 1.5]),
            "max_gpus_per_user": pick([None, 1]),
            "default_time": pick([None, None, "20s"]),
        }
        queues = {f"queues.team.{key}": value for key, value in team.items()}
        return (queues if self.random.random() < 0.85 else {"queues.team": None}) | {
            "placement": pick(list(POLICIES)),
            "gpu_placement": pick(list(POLICIES)),
            "order": pick(["fair", "fifo", "shortest"]),
            "backfill": pick([True, True, False]),
            "sharing": pick(["borrow", "borrow", "strict"]),
            "backlog.metric": pick(["wait", "wait", "length"]),
            "unreachable_after": pick(["2s", "4s"]),
            "lost_after": pick(["2s", "5s", "1m"]),
            "kill_grace": pick(["0s", "1s"]),
            "max_tasks_per_worker": pick([None, None, 1, 3]),
        }

    def _job_options(self):
        random = self.random
        options = {"array": f"0-{random.choice([0, 0, 2, 7, 40])}", "rerun": random.choice(list(Rerun))}
        choices = {
            "cpus": [0.5, 2, 4, 64],
            "mem": ["1G", "3G"],
            "gpus": [0.3, 0.6, 1, 2],
            "gpu_mem": ["6G"],
            "resources": [{"licence": 1}],
            "time": ["1s", "10s"],
            "priority": ["low", "high"],
            "labels": [{"kind": "a"}],
            "avoid": [[self.machines[0].offer.name]],
            "max_running": [1, 3],
            "max_fails": [1, 2],
            "retries": [1, 2],
            "hold": [True],
            "prefer_host": [["h1"]],
        }
        options |= {name: random.choice(values) for name, values in choices.items() if random.random() < 0.12}
        options |= {"user": random.choice(["ann", "bob"]), "queue": random.choice(["default", "team"])}
        options["preemptible"] = random.random() < 0.25
        if spread := random.choice([None] * 8 + [{"nodes": random.randint(1, 3)}, {"total_cpus": 7, "parts": 3}]):
            dropped = {"array", "max_running" if "nodes" in spread else "cpus"}
            return {name: value for name, value in options.items() if name not in dropped} | spread
        if self.promises.acknowledged and random.random() < 0.35:
            parent = random.choice(self.promises.acknowledged)
            kind = random.choice(["after", "after_any", "after_each"])
            options[kind] = (parent, 0) if kind != "after_each" and random.random() < 0.3 else parent
            if kind == "after_each":
                options["array"] = random.choice(["0", self.store.plans[parent].indexes])
        return options

    def behaviour(self, held):
        """Seconds and exit status. Some jobs are short enough for a backlog, and some only seem so."""
        job = Random(self.seed * 1000 + held.assign.job)
        usual, failing = job.choice([0.001, 0.002, 0.01, 0.3, 1.5]), job.choice([0, 0, 0.1, 0.9])
        usual = min(usual, 5 / sum(self.store.counts.get(held.assign.job, {0: 1}).values()))
        seconds = usual * self.random.uniform(0.5, 1.5)
        if self.random.random() < 0.03:  # some of these outlast a write-off
            seconds = self.random.uniform(0.5, self.random.choice([3, 9]))
        self.history.update(repr((self.time.now, held.key, seconds)).encode())
        return seconds, int(self.random.random() < failing)

    def _ask(self, handler, *arguments, on_answer=None, **options):
        self.server.request(lambda: handler(self.server.yard, *arguments, **options), on_answer)

    def _submit(self):
        self._ask(driving.submit, self.store, on_answer=self.promises.acknowledged.append, **self._job_options())

    def _steer(self):
        random, promises = self.random, self.promises
        if not promises.acknowledged:
            return
        job, position = random.choice(promises.acknowledged), random.choice([None, None, 0])
        match random.choice(["cancel", "cancel waiting", "hold", "release", "update", "retry", "retry", "requeue"]):
            case "cancel" | "cancel waiting" as action:
                self._ask(driving.steer, steering.cancel, job, position, only_waiting=action != "cancel")
            case "hold" | "release" as action:
                self._ask(driving.steer, getattr(steering, action), job, position)
            case "update":
                change = random.choice([{"priority": "high"}, {"cpus": 1}, {"queue": "team"}])
                self._ask(driving.update, job, position, by_admin=random.random() < 0.5, **change)
            case "requeue":
                promises.retries_asked[job] += 1
                self._ask(driving.requeue, self.store, job, position, held=random.random() < 0.3)
            case "retry":
                promises.retries_asked[job] += 1
                if force := random.random() < 0.2:
                    promises.forced.add(job)
                self._ask(driving.retry, self.store, job, position, force=force)

    def _fault(self):
        random, machine = self.random, self.random.choice(self.machines)
        name, outage = machine.offer.name, random.choice([0.01, 1, 7])
        match random.choice(["server", "worker", "host", "cut", "partition", "drain", "forget", "load", "settings"]):
            case "server":
                self.server.crash()
                self.time.after(outage / 2, self.server.start)
            case "worker" | "host" as what:
                for each in self.machines:
                    if each is machine or (what == "host" and each.offer.host == machine.offer.host):
                        each.crash(reboot=what == "host")
                        self.time.after(outage, each.start)
            case "cut" if machine.alive and machine.link:
                machine.link.close(random.choice(["server", "worker"]))
            case "partition" if machine.alive and machine.link:
                machine.link.swallowing, machine.cut_off_until = True, self.time.now + outage
            case "drain":
                self._ask(membership.set_draining, name, random.random() < 0.6)
            case "forget":  # only what is truly dead, as the command asks of its user
                self._ask(lambda yard: machine.alive or membership.forget(yard, name))
            case "load":
                machine.load = Load(random.choice([30, 95]), random.choice([0, 2**40, 2**40]))
            case "settings":
                self._ask(membership.configure, self._settings())

    def run(self):
        random = self.random
        self.server.start()
        self._ask(membership.configure, self._settings())
        for machine in self.machines:
            self.time.after(random.uniform(0, 1), machine.start)
        for action, most in ((self._submit, 24), (self._steer, 10), (self._fault, 14)):
            for _ in range(random.randint(most // 4, most)):
                self.time.after(random.uniform(0, STORMY_SECONDS), self._then_a_blow, action)
        self.time.run_until(STORMY_SECONDS + 1)
        self._heal()
        self.time.run_until(HEALING_SECONDS, self._is_calm)
        self.promises.at_the_end(self.server.yard)
        return self.history.hexdigest()

    def _then_a_blow(self, action):
        """Faults matter most in the moment after something has been set going."""
        action()
        if self.random.random() < 0.3:
            self.time.after(self.random.expovariate(30), self.random.choice([self._fault, self._steer]))

    def _heal(self):
        self.rates = {}
        self.server.start()
        for machine in self.machines:
            machine.load, machine.cut_off_until = Load(30, 2**40), 0
            machine.start()
        self.calm_at = self.time.now + 8  # outages that were under way end by then
        self.time.after(7, self._resume_all)

    def _resume_all(self):
        for machine in self.machines:
            self._ask(membership.set_draining, machine.offer.name, False)
        for job in self.store.open:
            self._ask(partial(driving.steer, action=steering.release, job_id=job))

    def _is_calm(self):
        server = self.server
        if self.time.now < self.calm_at or server.busy or server.inbox:
            return False
        self.calm_at = self.time.now + 0.5
        yard = server.yard
        attached = sum(worker.connected for worker in yard.ledger.workers.values()) == len(self.machines)
        attached &= all(each.link and not each.link.swallowing for each in self.machines)
        attached &= all(yard.ledger.workers[each.offer.name].load == each.load for each in self.machines if attached)
        backing_off = any(s.backing_off for job in yard.jobs.values() for *_, s in job.tasks.runs(0, job.tasks.size))
        return attached and not (yard.ledger.assignments or backing_off or self.promises.processes)

    def is_hopeless(self, explainer, job_id):
        """Whether all that is left of the job fits no worker, or waits for something that does not."""
        job = explainer.yard.jobs[job_id]
        for start, stop, standing in job.tasks.runs(0, job.tasks.size):
            waits_for = [need.parent for need in job.needs if need.verdict is Verdict.PENDING]
            if standing.state == "waiting" and explainer.explain(job, [(start, stop)]).can_fit:
                blocked = job.awaits_others or standing.gate is Verdict.PENDING
                if not (blocked and any(p in self.store.open and self.is_hopeless(explainer, p) for p in waits_for)):
                    return False
        return "held" not in job.counts and "running" not in job.counts
