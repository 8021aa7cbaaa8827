"""Share requests among the replicas of services, and report the load to the scheduler."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from taskyard.core.scheduler import Route, ServiceName, events
from taskyard.model.access import Caller
from taskyard.model.errors import TaskyardError, Unavailable
from taskyard.model.messages.tunnels import Port
from taskyard.model.messages.wire import Key
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.streams.tunnels import Tunnels
from taskyard.transport.streams import Stream

WAIT_SECONDS = 600.0  # how long a request waits for a replica
_LOOK_SECONDS = 0.02  # between looks for a replica, by the first of the requests that wait
_REPORT_SECONDS = 0.25
_SUSTAINED_REPORTS = 4  # a load must last for this many to bring more than one replica
_SOME_DEMAND = 1e-6
_SUSPECT_SECONDS = 1.0  # for how long a replica is the last choice after a connection to it has failed
_IDLE_SECONDS = 1.0  # servers close idle connections after 2 s or more, and a request must not cross with that


@dataclass(slots=True)
class _Meter:
    """Measures the requests that are in flight for one service, including those that wait."""

    changed_at: float
    began_at: float  # of the present interval
    in_flight: int = 0
    request_seconds: float = 0.0  # the integral of `in_flight` over the present interval
    means: deque[float] = field(default_factory=lambda: deque([0.0], _SUSTAINED_REPORTS))  # of the last intervals
    turn: int = 0  # rises with each choice of a replica
    waiting: asyncio.Lock = field(default_factory=asyncio.Lock)  # held by the first request that waits for a replica

    def add(self, change: int) -> None:
        """Change the number of requests in flight, after accounting for the time since the last change."""
        now = time.monotonic()
        self.request_seconds += self.in_flight * (now - self.changed_at)
        self.in_flight, self.changed_at = self.in_flight + change, now

    def take_demand(self) -> float:
        """End the interval, and return the load that has been sustained. It is above 0 if there was any request."""
        self.add(0)
        self.means.append(self.request_seconds / max(self.changed_at - self.began_at, _REPORT_SECONDS))
        was_used = bool(self.in_flight or self.request_seconds)
        self.request_seconds, self.began_at = 0.0, self.changed_at
        return max(min(self.means) - _SOME_DEMAND, _SOME_DEMAND) if was_used else 0.0  # rounding must add no replica


@dataclass(slots=True)
class _Replica:
    """The connections to one replica."""

    requests: int = 0  # those that carry a request
    streams: int = 0  # those that carry a WebSocket or another protocol
    suspect_until: float = 0.0
    # Those that are free, each with when it was last used. Users share none, so none can read another's response.
    idle: dict[str, deque[tuple[Stream, float]]] = field(default_factory=dict)

    def take_idle(self, user: str) -> Stream | None:
        """Return the connection that this user has used last, if it is still good."""
        idle = self.idle.get(user)
        while idle:
            stream, used_at = idle.pop()
            if not stream.is_readable and time.monotonic() - used_at < _IDLE_SECONDS:
                return stream
            stream.close()
        return None

    def close_idle(self, used_before: float) -> None:
        """Close the free connections that were last used before this time, by the monotonic clock."""
        for user, idle in list(self.idle.items()):
            while idle and idle[0][1] < used_before:
                idle.popleft()[0].close()
            if not idle:
                del self.idle[user]

    def add(self, change: int, *, for_request: bool) -> None:
        if for_request:
            self.requests += change
        else:
            self.streams += change

    def suspect(self) -> None:
        """Note that a connection has failed. The replica may have died, which its worker is yet to report."""
        self.suspect_until = time.monotonic() + _SUSPECT_SECONDS
        self.close_idle(self.suspect_until)


@dataclass(slots=True)
class ReplicaLease:
    """The use of one connection to a replica. It is a `relay.Lease`."""

    stream: Stream
    may_resend: bool
    _meter: _Meter
    _replica: _Replica
    _user: str
    _for_request: bool

    def release(self, *, is_reusable: bool = False, has_failed: bool = False) -> None:
        self._meter.add(-1)
        self._replica.add(-1, for_request=self._for_request)
        if is_reusable:
            self._replica.idle.setdefault(self._user, deque()).append((self.stream, time.monotonic()))
        else:
            self.stream.close()
        if has_failed:
            self._replica.suspect()


class Router:
    """Gives each request a connection to a ready replica, and has it wait while there is none."""

    def __init__(self, loop: CommitLoop, tunnels: Tunnels) -> None:
        self._loop, self._tunnels = loop, tunnels
        self._meters: dict[ServiceName, _Meter] = {}  # of the services that have had requests lately
        self._turns: dict[ServiceName, int] = {}  # the last `turn` of each service that has no meter now
        self._replicas: dict[Key, _Replica] = {}  # those that have or lately had connections
        self._should_report = asyncio.Event()

    def in_flight(self, name: ServiceName) -> int:
        """Count a service's requests and connections, including those that wait for a replica."""
        return self._meters[name].in_flight if name in self._meters else 0

    async def lease(self, name: ServiceName, caller: Caller, for_request: bool, is_resend: bool) -> ReplicaLease:
        """Return a connection to one of a service's replicas, for one request or for a stream. Raise TaskyardError.

        A request that is being resent has no further chance, so it does not go to a replica that may be dying.
        """
        route, began = self._loop.scheduler.services.route(name, caller), time.monotonic()
        if (meter := self._meters.get(name)) is None:
            meter = self._meters[name] = _Meter(began, began, turn=self._turns.pop(name, 0))
            self._should_report.set()
        meter.add(+1)
        try:
            while True:
                if route.replicas:
                    key = self._choose(route, meter)
                    replica = self._replicas.get(key) or self._replicas.setdefault(key, _Replica())
                    is_risky = is_resend and time.monotonic() < min(replica.suspect_until, began + _SUSPECT_SECONDS)
                    if not is_risky and (stream := await self._connect(key, replica, caller.user, for_request)):
                        return ReplicaLease(stream, route.rules.resend, meter, replica, caller.user, for_request)
                    await asyncio.sleep(_LOOK_SECONDS)
                route = await self._wait_for_replicas(name, caller, meter, began + WAIT_SECONDS)
        except BaseException:
            meter.add(-1)
            raise

    async def _wait_for_replicas(self, name: ServiceName, caller: Caller, meter: _Meter, deadline: float) -> Route:
        """Wait until the service has a ready replica. Raise Unavailable if that is hopeless or takes too long."""
        async with meter.waiting:
            while time.monotonic() < deadline:
                route = self._loop.scheduler.services.route(name, caller)
                if route.replicas:
                    return route
                if job := route.failing_job:
                    raise Unavailable(f"service {name[1]} keeps failing to start. See `taskyard logs {job}`.")
                await asyncio.sleep(_LOOK_SECONDS)
        raise Unavailable(f"no replica of service {name[1]} was ready in time. See `taskyard service ls`.")

    def _choose(self, route: Route, meter: _Meter) -> Key:
        """Choose a replica: the next in turn or, by least load, the next among those with the fewest requests."""
        keys = route.replicas
        if len(keys) == 1:
            return keys[0]
        now, by_load = time.monotonic(), route.rules.balance == "least-load"

        def cost(key: Key) -> tuple[bool, int]:
            replica = self._replicas.get(key)
            return (
                (now < replica.suspect_until, (replica.requests + replica.streams) * by_load) if replica else (False, 0)
            )

        meter.turn += 1
        in_turn = sorted(keys)
        return min(in_turn[meter.turn % len(keys) :] + in_turn[: meter.turn % len(keys)], key=cost)

    async def _connect(self, key: Key, replica: _Replica, user: str, for_request: bool) -> Stream | None:
        """Count one more use of a replica, and return a connection to it. Return None if it cannot be reached."""
        replica.add(+1, for_request=for_request)  # before any wait, or the replica could be stopped as idle meanwhile
        stream = None
        try:
            stream = (replica.take_idle(user) if for_request else None) or await self._tunnels.open(key, Port())
        except TaskyardError:
            replica.suspect()
        finally:
            if stream is None:
                replica.add(-1, for_request=for_request)
        return stream

    def tend(self) -> None:
        """Have the load reported if the scheduler waits for that."""
        if self._loop.scheduler.services.awaits_load():
            self._should_report.set()

    async def run(self) -> None:
        """Report the load a few times a second while there is any, until cancelled."""
        while True:
            await self._should_report.wait()
            self._should_report.clear()
            with suppress(TaskyardError):  # the store has failed, and the next report makes up for this one
                await self._loop.apply(self._report)
            await asyncio.sleep(_REPORT_SECONDS)
            if self._meters or self._replicas:
                self._should_report.set()

    def _report(self) -> None:
        """Tell the scheduler the load, and forget what is no longer in use.

        It runs in a turn, so that no request can go to a replica between the report and the decision to stop it.
        """
        scheduler, now = self._loop.scheduler, time.monotonic()
        demand = {name: meter.take_demand() for name, meter in self._meters.items()}
        if unused := [name for name, amount in demand.items() if not amount]:
            self._turns |= {name: self._meters.pop(name).turn for name in unused}
            self._turns = {name: turn for name, turn in self._turns.items() if name in scheduler.services}
        busy = {}
        for key, replica in list(self._replicas.items()):
            replica.close_idle(now - _IDLE_SECONDS)
            if replica.requests or replica.streams:
                busy[key] = replica.requests > 0
            elif not replica.idle and now >= replica.suspect_until:
                del self._replicas[key]
        scheduler.handle(events.ServiceLoad(demand, busy))


@dataclass(slots=True)
class ServiceBackend:
    """One caller's way to one service. It is a `relay.Backend`."""

    router: Router
    name: ServiceName
    caller: Caller

    async def lease(self, *, for_request: bool, is_resend: bool = False) -> ReplicaLease:
        return await self.router.lease(self.name, self.caller, for_request, is_resend)
