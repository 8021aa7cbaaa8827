"""Services: their owners, who start, replace and stop them, and the router with its requests."""

from random import Random

from taskyard.core.kinds.services import kind_of
from taskyard.core.scheduler import events
from taskyard.core.state.workers import Place
from taskyard.model.addressing.spans import positions
from taskyard.model.command.service import ServiceSpec
from taskyard.model.messages import wire
from taskyard.model.states import Cause, State
from tests.core.faults.workload import options_of_a_task

_TICK_SECONDS = 0.25
_STARTS_END_AT, _STOPPED_AT = 12.0, 45.0
_SETTLING_TICKS = 8  # for which a service may lack a replica without having asked for one


def is_handed_over(group, where):
    """Whether a charge only keeps a stopping replica's place for its replacement, and so holds nothing more."""
    if not (group.job.config.service and isinstance(where, Place)):
        return False
    replicas = (each for each in where.worker.allocations.values() if each.job.config.service and each.stopping)
    return any(each.job is not group.job and (each.place, each.request) == (where, group.request) for each in replicas)


class Services:
    """They are in the seeds that end in 3 or 6, and in half of those with a pool."""

    def __init__(self, world):
        self.world, self.random = world, Random(world.seed)
        self.is_over = world.seed % 20 not in (0, 3, 6, 13, 16)
        self._requests = {}  # by replica: when its last request ends
        self._incarnation = 0  # of the server that has those
        self._ticks_short = {}  # by service

    def begin(self):
        if not self.is_over:
            for _ in range(self.random.randint(2, 7)):
                self.world.time.after(self.random.uniform(0, _STARTS_END_AT), self._start)
            self._tick()

    def _start(self):
        """Most starts of a name that is in use ask for the same resources, as an upgrade of the code does."""
        random, server = self.random, self.world.server
        name, user = random.choice([("a", "ann"), ("a", "ann"), ("b", "bob")])
        chooser = Random(f"{self.world.seed}{name}") if random.random() < 0.6 else random
        options = options_of_a_task(chooser) | {"queue": chooser.choice(["default", "team"])}
        options = {key: value for key, value in options.items() if key not in ("max_running", "retries", "rerun")}
        service = ServiceSpec(replicas=random.choice(["1", "2", "0-2", "1-3"]), keep=random.choice(["0s", "5s"]))
        options |= {"name": name, "user": user, "service": service, "preemptible": chooser.random() < 0.15}
        server.request(lambda: server.submit(object(), options), self.world.promises.acknowledged.append)

    def _tick(self):
        server = self.world.server
        if self.world.time.now < _STOPPED_AT:
            server.request(self._route)
        elif server.up and not server.busy and not server.cluster.services.by_name:
            self.is_over = True
            return
        else:
            server.request(self._stop_all)
        self.world.time.after(_TICK_SECONDS, self._tick)

    def _stop_all(self):
        for name in self.world.server.cluster.services.by_name:
            self.world.server.scheduler.handle(events.StopService(name))

    def _route(self):
        """Pass on which replicas answer, send requests to those that may have them, and report the load."""
        world, random, server = self.world, self.random, self.world.server
        for machine in world.machines:
            if machine.alive and machine.link and server._is_attached(machine.link) and not machine.link.swallowing:
                ready = [key for key, process in machine.processes.items() if process.is_at_rest]
                server.scheduler.handle(events.ReplicasReady(machine.offer.name, ready))
        if self._incarnation != server.incarnation:
            self._incarnation, self._requests = server.incarnation, {}
        self._requests = {key: until for key, until in self._requests.items() if until > world.time.now}
        demand = {}
        for name, service in server.cluster.services.by_name.items():
            self._check(name, service)
            demand[name] = Random(f"{world.seed}{name}{world.time.now // 3}").choice([0, 0, 1, 7])
            for key in service.routable if demand[name] else ():
                self._requests[key] = max(self._requests.get(key, 0), world.time.now + random.choice([0.1, 0.1, 2]))
        server.scheduler.handle(events.ServiceLoad(demand, dict.fromkeys(self._requests, True)))

    def _check(self, name, service):
        kind = kind_of(service.jobs[-1])
        assert len(service.routable) <= max(kind_of(job).rules.max_replicas for job in service.jobs), (
            "too many replicas"
        )
        assert not service.draining.keys() & set(service.routable), "a replica that is draining gets requests"
        coming = sum(group.ready.count for group in kind.job.groups.values()) + kind.job.counts.get(State.HELD, 0)
        is_short = len(kind.live_replicas()) + coming < service.wanted and not kind.is_paused
        self._ticks_short[name] = self._ticks_short.get(name, 0) + 1 if is_short else 0
        assert self._ticks_short[name] < _SETTLING_TICKS, f"service {name} lacks a replica, and asks for none"

    def committed(self, effects):
        for _, message in effects.messages:
            if isinstance(message, wire.Recall) and message.cause is Cause.RETIRED:
                for key in ((message.assignment, position) for position in positions(message.spans)):
                    is_in_use = self._requests.get(key, 0) > self.world.time.now
                    assert not (is_in_use and self._incarnation == self.world.server.incarnation), (
                        "a request was dropped"
                    )
