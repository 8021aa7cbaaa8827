"""One seed picks the cluster, the settings, the work and the faults. Then all is healed, and the work must end."""

from random import Random

from msgspec.structs import replace

from taskyard.core.explain.explainer import Explainer
from taskyard.core.scheduler import PLACEMENT_POLICIES, events
from taskyard.model import api
from taskyard.model.resources import Gpu, Load, Offer
from taskyard.model.states import UNFINISHED, State
from tests.core.faults.calendar import Calendar
from tests.core.faults.forecasts import Forecasts
from tests.core.faults.graphs import Graphs
from tests.core.faults.idling import IdleGpus
from tests.core.faults.machine import Machine
from tests.core.faults.network import Timeline
from tests.core.faults.ordering import hastened
from tests.core.faults.pausing import Pauses
from tests.core.faults.programs import Programs
from tests.core.faults.progress import Progress
from tests.core.faults.promises import Promises
from tests.core.faults.server import Server
from tests.core.faults.services import Services
from tests.core.faults.wall_clock import WallClock
from tests.core.faults.workload import Users
from tests.core.memory_store import MemoryStore

GIB = 2**30
STORMY_SECONDS = 12
HEALING_SECONDS = 3000
_PATIENCE_SECONDS = 10

# Each seed picks one rate for each. So any features can meet, and in some seeds a few of them dominate.
_FEATURES = {
    "calls": [0, 0.2, 0.5],
    "contexts": [0, 0.3, 0.7],
    "nesting": [0, 0.15, 0.4],
    "preemptible": [0.1, 0.25, 0.5],
    "retries": [0, 0, 0.6],
    "failing": [0, 0.1, 0.5],
    "services": [0, 0, 0.15],
    "other queues": [0.1, 0.9],
    "handing back": [0, 0, 0, 0.05],
}
# Some features matter only together. These are the rates for the seeds that end in a certain digit.
_THEMES = {
    1: {"nesting": 0.3, "other queues": 0.9, "contexts": 0, "strict": 1, "tiny workers": 0.9, "long maps": 0.8},
    2: {"calls": 0.5, "contexts": 0.1, "failing": 0.5, "retries": 0, "dependencies": 0.8, "retrying parents": 0.7},
}
_USUAL_RATES = {"dependencies": 0.35}
_FAULTS = [
    *("server", "server", "worker", "host", "cut", "partition", "drain", "forget", "load", "settings"),
    *("client", "process", "defect", "gpu", "rename", "leave", "upgrade", "bug"),
]


class World:
    def __init__(self, seed, store=None):
        self.seed, self.random, self.time = seed, Random(seed), Timeline()
        random = self.random
        self.rates = {
            "loss": random.choice([0, 0.003, 0.02]),
            "delay": random.choice([0, 0.01, 0.1]),
            "repeat": random.choice([0, 0.02, 0.2]),
            "failed commit": random.choice([0, 0.01, 0.05]),
            "restart in a pause": random.choice([0, 0.2]),
        }
        self._features = {feature: random.choice(rates) for feature, rates in _FEATURES.items()}
        self._features |= _USUAL_RATES | _THEMES.get(seed % 10, {})
        self.store = store or MemoryStore()
        self.promises, self.progress = Promises(self), Progress(self)
        self.users, self.programs, self.clients = Users(self), Programs(self), []
        self.graphs = Graphs(self)
        self.wall_clock = WallClock(self)
        self.idle_gpus = IdleGpus(self)
        self.calendar, self.pauses = Calendar(self), Pauses(self)
        self.server = Server(self, self.store)
        self.machines = [Machine(self, offer) for offer in self._offers()]
        self.services = Services(self)
        self.is_healed = False

    def chance(self, fault):
        return self.random.random() < self.rates.get(fault, 0)

    def uses(self, feature, random=None):
        return feature in self._features and (random or self.random).random() < self._features[feature]

    def _offers(self):
        random = self.random
        for host in map("h{}".format, range(random.randint(1, 4))):
            gpus = tuple(Gpu(str(n), f"GPU-{host}-{n}", 16 * GIB) for n in range(random.choice([0, 0, 1, 2])))
            size = {"cpus": random.choice([1, 2, 4, 8]) * 1000, "mem_bytes": random.choice([4, 16]) * GIB}
            size |= {"cpus": 1000} if self.uses("tiny workers") else {}
            resources = {"licence": 2000} if random.random() < 0.3 else {}
            shared = random.random() < 0.5
            for name in [f"{host}-w{n}" for n in range(random.choice([1, 1, 2]))]:
                yield Offer(
                    name=name,
                    host=host,
                    rack=random.choice(["r1", "r2"]),
                    labels={"kind": random.choice("ab")},
                    capacity=host if shared else name,
                    gpus=gpus,
                    resources=resources,
                    tmp_bytes=size["mem_bytes"],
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
            "placement": pick(PLACEMENT_POLICIES),
            "gpu_placement": pick(PLACEMENT_POLICIES),
            "order": pick(["fair", "fifo", "shortest"]),
            "backfill": pick([True, True, False]),
            "sharing": "strict" if self.uses("strict") else pick(["borrow", "borrow", "strict"]),
            "backlog.metric": pick(["wait", "wait", "length"]),
            "unreachable_after": pick(["2s", "4s"]),
            "lost_after": pick(["2s", "5s", "1m"]),
            "kill_grace": pick(["0s", "1s"]),
            "max_tasks_per_worker": pick([None, None, 1, 3]),
        }

    def send_if(self, condition, event):
        """Give the scheduler an event in the next turn, if the condition holds then."""
        self.server.request(lambda: condition() and self.server.scheduler.handle(event))

    def committed(self, effects):
        self.graphs.committed(effects)
        self.promises.committed(effects)
        self.progress.committed(effects)
        self.services.committed(effects)
        self.clients = [each for each in self.clients if each.alive or each.requests_out]
        is_pause = (status and status.backing_off for job in effects.changes.jobs for _, status in job.runs)
        if any(is_pause) and self.chance("restart in a pause"):
            del self.rates["restart in a pause"]
            self.time.after(self.random.uniform(0, 0.9), self._restart_server, 0.01)
        for outcome in effects.changes.outcomes:
            for client in self.clients:
                client.hear(outcome)
            if outcome.state is State.SKIPPED and not self.is_healed and self.uses("retrying parents"):
                self.time.after(self.random.uniform(0, 0.5), self.users.retry_parents, outcome.job)

    def _fault(self):
        random, machine = self.random, self.random.choice(self.machines)
        name, outage = machine.offer.name, random.choice([0.01, 1, 7])
        match random.choice(_FAULTS):
            case "server":
                self._restart_server(outage / 2)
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
                self.server.send(events.SetDraining(name, random.random() < 0.6))
            case "forget":  # only what is truly dead, as the command asks of its user
                self.send_if(lambda: not machine.alive, events.ForgetWorker(name))
            case "load":
                machine.load = Load(random.choice([30, 95]), random.choice([0, 2**40, 2**40]))
            case "settings":
                self.server.send(events.ChangeSettings(self._settings()))
            case "client" if self.clients:
                random.choice(self.clients).end(has_died=True)
            case "process" if machine.processes:
                process = random.choice(list(machine.processes.values()))
                process.exit_code = 137
                machine.end(process)
            case "defect":
                machine.defect = random.choice(["launch", "exit"])
            case "gpu" if machine.offer.gpus:
                machine.load = replace(machine.load, gpu_faults={random.choice(machine.offer.gpus).uuid: "lost"})
            case "rename" if machine.store_id:
                machine.crash(reboot=False)
                self.time.after(outage, self._start_under_a_new_name, machine)
            case "leave":
                machine.is_leaving = machine.alive
            case "upgrade":
                for each in self.machines:
                    each.is_outdated = each.alive
                self._restart_server(0.01)
            case "bug":
                jobs = sorted(self.store.open)
                self.server.meet_a_bug(random.sample(jobs, min(len(jobs), random.randint(0, 1))))

    def _start_under_a_new_name(self, machine):
        """The server follows a worker to its new name only if it has seen it go."""
        workers = self.server.cluster.ledger.workers.values()
        if not (
            machine.alive or any(each.connected and each.record.journal_id == machine.journal_id for each in workers)
        ):
            machine.offer, machine.link = replace(machine.offer, name=f"{machine.offer.name}x"), None
        machine.start()

    def _restart_server(self, seconds):
        """People often give a task another go just after that."""
        self.server.crash()
        self.time.after(seconds, self.server.start)
        self.time.after(seconds + self.random.uniform(0, 0.5), self.users.restart_a_task)

    def run(self):
        with hastened(self.seed):
            return self._run()

    def _run(self):
        random = self.random
        self.server.start()
        self.server.send(events.ChangeSettings(self._settings()))
        for machine in self.machines:
            self.time.after(random.uniform(0, 1), machine.start)
            machine.defect = random.choice([None] * 12 + ["launch", "exit"])
        for action, most in ((self.users.submit, 20), (self.users.control_a_job, 12), (self._fault, 16)):
            for _ in range(random.randint(most // 4, most)):
                self.time.after(random.uniform(0, STORMY_SECONDS), self._then_a_blow, action)
        self.idle_gpus.begin(STORMY_SECONDS)
        self.calendar.begin(STORMY_SECONDS)
        self.pauses.begin(STORMY_SECONDS)
        self.services.begin()
        Forecasts(self).begin(STORMY_SECONDS)
        self.graphs.begin(STORMY_SECONDS / 2)
        self.time.run_until(STORMY_SECONDS + 1)
        self._heal()
        self.time.run_until(HEALING_SECONDS, self._has_ended)
        self.promises.at_the_end(self.server.cluster)
        self.graphs.at_the_end(self.server.cluster)
        return self.programs.history.hexdigest()

    def _then_a_blow(self, action):
        """Faults matter most in the moment after something has been set going."""
        action()
        if self.random.random() < 0.3:
            self.time.after(self.random.expovariate(30), self.random.choice([self._fault, self.users.control_a_job]))

    def _heal(self):
        self.rates, self.is_healed = {}, True
        self.server.start()
        for machine in self.machines:
            machine.load, machine.cut_off_until, machine.defect = Load(30, 2**40), 0, None
            machine.start()
        self._look_at = self.progress.moved_at = self.time.now + 8  # outages that were under way end by then
        self.time.after(7, self._resume_all)

    def _resume_all(self):
        self.pauses.check(self.server.cluster)
        for machine in self.machines:
            self.server.send(events.SetDraining(machine.offer.name, False))
            self.calendar.resume(machine.offer.host)
        for job in self.store.open:
            self.server.send(events.Release({job: None}))

    def _has_ended(self):
        """Called between any two events. Whenever all is at rest, the users give up on what can never finish."""
        server = self.server
        if self.time.now < self._look_at or server.busy or server.inbox or not self.services.is_over:
            return False
        self._look_at = self.time.now + 0.5
        self.progress.check_pauses(server.cluster)
        self.progress.check_for_a_stall()
        self.promises.check_time_limits(server.cluster)
        return self._is_at_rest() and not self._give_up_on_something() and self._is_empty()

    def _is_at_rest(self):
        workers = self.server.cluster.ledger.workers
        for each in self.machines:
            worker = workers.get(each.offer.name)
            if (
                not (each.alive and worker and worker.connected and worker.load == each.load and each.link)
                or each.link.swallowing
            ):
                return False
        assigned = sum(each.positions.count for each in self.server.cluster.ledger.assignments.values())
        processes = self.promises.processes
        is_asking = any(client.requests_out for client in self.clients)
        return assigned == len(processes) and all(each.is_at_rest for each in processes) and not is_asking

    def _give_up_on_something(self):
        """End the programs whose calls fit nowhere. Once no program is left, let go of the contexts."""
        cluster, waiting = self.server.cluster, [client for client in self.clients if client.alive]
        explainer = Explainer(cluster)
        for client in waiting:
            if (job := cluster.jobs.get(client.job)) is None or UNFINISHED.isdisjoint(job.counts):
                assert len(client.answered) == client.size, f"a call of job {client.job} never got its result"
            elif self.progress.is_hopeless(explainer, client.job):
                client.end(has_died=True)
        if self.time.now > self.progress.moved_at + _PATIENCE_SECONDS:  # a deployed replica gives way to nothing
            for context in [each for each in cluster.replicas.contexts.values() if each.config.replicas.pinned]:
                self.server.send(events.Deploy(context.id, 0, detach=False))
        if waiting or any(not self.store.plans[job].replicas for job in self.progress.unfinished()):
            return True
        held = [
            context for context in cluster.replicas.contexts.values() if context.slots or context.config.replicas.pinned
        ]
        for context in held:
            self.server.send(events.Deploy(context.id, 0, detach=False))
            self.server.send(events.Cancel({context.id: None}, api.Cancel()))
        return bool(held)

    def _is_empty(self):
        return not self.progress.unfinished()
