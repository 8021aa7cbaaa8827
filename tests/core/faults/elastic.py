"""The same world with pools: an engine that is slow, refuses, loses answers and kills, and the driver's rounds."""

from functools import partial

from msgspec.structs import replace

from taskyard.core import membership, scaling
from taskyard.model.members import Engine, Stage
from taskyard.model.resources import Load
from tests.core.faults.machine import Machine
from tests.core.faults.server import Server
from tests.core.faults.world import GIB, World
from tests.core.pooling import belonging_of, offer_of


class Allocation(Machine):
    """A worker in the engine. It is never started again."""

    def __init__(self, world, member):
        super().__init__(world, offer_of(member, mem_bytes=4 * GIB))
        self.member, self.state, self.load = member, "pending", Load(30, 2**40)
        self.belonging = belonging_of(member)
        world.time.after(world.random.choice([0.01, 0.5, 3]), self._come_up)

    def _come_up(self):
        if self.state == "pending":
            self.state, self.began = "running", self.world.time.now
            self.terminate() if self.world.chance("bad node") else self.start()
            if self.alive and (seconds := self.member.settings.time):
                self._later(seconds, self._expire)

    def hello(self):
        return replace(super().hello(), lifetime_seconds=self.member.settings.time)

    def life_left_seconds(self):
        seconds = self.member.settings.time
        return self.began + seconds - self.world.time.now if seconds else 0.0

    def _expire(self):
        for process in self.processes.values():
            self.world.promises.launches[process.task] -= 1  # it need not have used up a rerun
        self.terminate()

    def terminate(self):
        self.state = "ended"
        self.crash(reboot=False)


class PoolServer(Server):
    def start(self):
        if not self.up:
            super().start()
            self._round()

    def _then(self, seconds, action, *arguments):
        life = self.life
        self.world.time.after(seconds, lambda: life == self.life and action(*arguments))

    def _round(self):
        """As the driver's: list, stop, start. It may die between any two."""
        engine, yard = Engine("p", self.world.provider, None, None), self.yard
        if self.world.chance("no answer"):
            self.request(partial(scaling.failed, yard, engine, "no answer", unanswered=True), self._pause)
            return
        states = {name: each.state for name, each in self.world.engine.items()}
        pending, running, ended = ({n: "" for n in states if states[n] == s} for s in ("pending", "running", "ended"))
        self.request(partial(scaling.listed, yard, engine, pending, running, ended), self._stop)

    def _stop(self, to_stop):
        for name, is_over in to_stop.items():
            if allocation := self.world.engine.get(name):
                jobs = {process.task[0] for process in allocation.processes.values()}
                assert all(map(self.world.promises.is_aborted, jobs)), "a pool stopped a task"
                self.world.engine.pop(name) if allocation.state == "ended" else allocation.terminate()
            if is_over:
                self.request(partial(scaling.release, self.yard, name))
        self._ask_for_one()

    def _ask_for_one(self):
        def ask():
            wanted = (name for name, each in self.yard.pools.members.items() if each.stage is Stage.WANTED)
            return scaling.ask(self.yard, next(wanted, ""))

        self.request(ask, lambda member: self._then(0.02, self._start_one, member) if member else self._pause())

    def _start_one(self, member):
        world = self.world
        assert member.name in self.store.members, "a worker was started before its request was saved"
        assert member.name not in world.started, "a name was used twice"
        world.started.add(member.name)
        refused = world.chance("refusal")
        if not refused or world.random.random() < 0.5:  # it may be only the answer that was lost
            world.engine[member.name] = Allocation(world, member)
        self.request(
            partial(scaling.refused, self.yard, member.name, "no"), self._pause
        ) if refused else self._ask_for_one()

    def _pause(self, _=None):
        self._then(0.4, self._round)


class ElasticWorld(World):
    def __init__(self, seed, store=None):
        super().__init__(seed, store)
        self.server, self.machines = PoolServer(self, self.store), self.machines[:1]
        self.engine, self.started, self.lost = {}, set(), []
        self.provider = self.random.choice(["local", "slurm"])
        self.rates |= {fault: self.random.choice([0, 0.05, 0.3]) for fault in ("bad node", "no answer", "refusal")}

    def _settings(self):
        pick = self.random.choice
        pool = {
            "provider": self.provider,
            "owner": "ann",
            "min": pick([0, 0, 1]),
            "max": pick([1, 2, 5]),
            "cpus": pick([2, 2, 4]),
            "gpus": pick([0, 2]),
            "mem": pick([None, "16G"]),
            "labels": pick(["kind=a", "kind=a", "none"]),
            "shared": pick([True, True, False]),
            "retain": pick([True, True, True, False]),
            "idle_timeout": pick(["0s", "2s"]),
            "time": pick([None, None, "5s", "30s"]),
        }
        pools = {f"pools.p.{field}": value for field, value in pool.items()}
        return super()._settings() | (pools if self.random.random() < 0.9 else {"pools.p": None})

    def _fault(self):
        random = self.random
        if not self.engine or random.random() < 0.5:
            super()._fault()
            return
        allocation = random.choice(list(self.engine.values()))
        match random.choice(["kill", "partition", "lose", "drain", "max"]):
            case "kill":
                allocation.terminate()
            case "partition" if allocation.alive and allocation.link:
                allocation.link.swallowing, allocation.cut_off_until = True, self.time.now + random.choice([1, 7])
            case "drain":
                self.ask(membership.set_draining, allocation.offer.name, random.random() < 0.6)
            case "lose" if allocation.alive and allocation.link and allocation.member.settings.provider != "local":
                allocation.link.swallowing, allocation.cut_off_until = True, self.time.now + random.choice([7, 15])
                self.lost.append(self.engine.pop(allocation.offer.name))
            case "max":
                self._change_pool({"pools.p.max": random.choice([1, 3])})

    def _change_pool(self, changes):
        self.ask(lambda yard: yard.settings.pools and membership.configure(yard, changes))

    def _resume_all(self):
        super()._resume_all()
        self._change_pool({"pools.p.min": 0})

    def _is_at_rest(self):
        """Someone has to forget a lost node that has not come back, once it is known to be dead."""
        for allocation in [each for each in self.lost if not each.processes]:
            allocation.terminate()
            self.lost.remove(allocation)
        cut_off = {each.offer.name for each in self.lost}
        for fleet in self.server.yard.pools.fleets.values():
            for name in sorted(fleet.abandoned - cut_off):
                self.ask(membership.forget, name)
        return super()._is_at_rest()

    def _is_empty(self):
        fleets = self.server.yard.pools.fleets.values()
        return not any(each.members or each.target for each in fleets) and super()._is_empty()

    def run(self):
        history = super().run()
        assert not (self.engine or self.store.members), "a pool left something behind"
        assert self.store.workers.keys() <= {each.offer.name for each in self.machines}
        return history


def world_of(seed, store=None):
    return (ElasticWorld if seed % 5 == 0 else World)(seed, store)
