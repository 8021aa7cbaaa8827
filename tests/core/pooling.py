"""Pools for unit tests, in which the test plays the driver and the engine."""

from taskyard.core.scheduler import events
from taskyard.model.configuration.members import Engine, Stage
from taskyard.model.messages import wire
from taskyard.model.records import WorkerOwnership
from taskyard.model.resources import Gpu, Load, Offer
from taskyard.model.states import Cause
from tests.core.desk import PLENTY

GIB = 2**30


def offer_of(member, mem_bytes=64 * GIB, python=""):
    name, pool = member.name, member.settings
    return Offer(
        name=name,
        host=name,
        capacity=name,
        labels=dict(pool.labels),
        cpus=pool.cpus,
        mem_bytes=pool.mem or mem_bytes,
        gpus=tuple(Gpu(str(n), f"GPU-{name}-{n}", 16 * GIB) for n in range(pool.gpus)),
        max_tasks=10_000,
        python=python,
    )


def ownership_of(member):
    return WorkerOwnership(user=member.settings.owner, pool=member.pool, serves_all=member.settings.shared)


class Pool:
    def __init__(self, desk, name="p", **settings):
        self.desk, self.name = desk, name
        self.set(**{"provider": "local", "owner": "ann", "max": 3} | settings)
        self.engine = Engine.of(name, desk.cluster.settings.pools[name])
        self.alive = {}  # what the engine has, with its words on those that it has yet to start
        self.ends_at = {}

    def set(self, **settings):
        self.desk.configure({f"pools.{self.name}.{field}": value for field, value in settings.items()})

    @property
    def pool_state(self):
        return self.desk.cluster.pools.pool_states[self.name]

    def members(self, *stages):
        """As they are saved."""
        saved = self.desk.store.members.values()
        return [each.name for each in saved if each.pool == self.name and each.stage in (stages or Stage)]

    def requested(self):
        return len(self.members(Stage.WANTED, Stage.ASKED))

    def ask(self):
        names = self.members(Stage.WANTED)
        for name in names:
            self.desk.handle(events.StartMember(name))
            self.alive[name] = ""
        return names

    def attach(self, name, running=(), **machine):
        member, life = self.desk.store.members[name], {}
        if seconds := member.settings.time:
            left = self.ends_at.setdefault(name, self.desk.now + seconds - 5) - self.desk.now  # starting takes a while
            life = {"lifetime_seconds": seconds, "life_left_seconds": left}
        hello = wire.Hello(
            offer=offer_of(member, **machine),
            load=Load(10, PLENTY),
            journal_id=name,
            journal_whole=True,
            boot_id="first",
            store_id=None,
            running=[wire.Started(key, 0.0) for key in running],
            ended=[],
            **life,
        )
        self.desk.handle(events.WorkerHello(hello, wire.Welcome("store"), ownership_of(member)))

    def grow(self, **machine):
        """Start and attach all that are wanted."""
        names = self.ask()
        for name in names:
            self.attach(name, **machine)
        return names

    def poll(self, **ended):
        """One round of the driver. A worker that is told to stop has gone by the next."""
        pending = {name: words for name, words in self.alive.items() if words}
        listing = events.PoolListed(self.engine, pending, self.alive.keys() - pending, ended)
        for name, is_over in self.desk.handle(listing).items():
            if is_over:
                self.desk.handle(events.MembersGone([name]))
            else:
                self.kill(name)

    def kill(self, name):
        self.alive.pop(name, None)
        if name in self.desk.cluster.ledger.workers:
            self.desk.disconnect(name)

    def settle(self):
        self.poll()
        self.poll()
        return self.grow()

    def end_life(self, name):
        """As the worker reports it."""
        desk, now = self.desk, self.desk.now
        began = {
            key: at
            for allocation in desk.cluster.ledger.workers[name].allocations.values()
            for key, at in allocation.running.items()
        }
        ends = [
            wire.Ended(k, Cause.DIED, at, now, detail=wire.END_OF_LIFE, seconds=now - at) for k, at in began.items()
        ]
        desk.report(name, ended=ends, leaving=True, gone=True)
        del self.alive[name]
