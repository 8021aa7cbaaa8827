"""Many workers in one process: `python -m benchmarks.standins COUNT`, with a join string in TASKYARD_JOIN.

Each has a TLS link and a key of its own. It greets, beats, reports live use, resends and reconnects as an agent does,
and at the same pace. It launches nothing. An attempt of `sleep` runs until it is stopped. Any other ends as soon as it
arrives, and claims to have taken `TASK_SECONDS`.
"""

import asyncio
import gc
import os
import random
import resource
import sys
import time
from contextlib import suppress
from functools import lru_cache
from itertools import cycle

import msgspec
import uvloop
from msgspec.structs import replace

from taskyard import __version__
from taskyard.model.addressing.spans import positions
from taskyard.model.command.recipe import Recipe
from taskyard.model.messages import wire
from taskyard.model.messages.endpoint import Endpoint, parse_endpoint
from taskyard.model.messages.wire_use import CpuDemand, Figures, Sample, UseReport
from taskyard.model.protocol import WORKER_PATH
from taskyard.model.resources import MASTER_PORTS, Load, Offer
from taskyard.model.states import Cause
from taskyard.model.units import WHOLE
from taskyard.server.commit.clock import UptimeClock
from taskyard.transport.channel import Channel
from taskyard.transport.channel_dialling import open_channel
from taskyard.worker.agent.reconnect import ReconnectDelay
from taskyard.worker.agent.round_trip import RoundTrip
from taskyard.worker.agent.use.watch import report_seconds

CPUS, MEM_BYTES = 9, 2**36
TASK_SECONDS, TASK_BYTES = 0.005, 2**28
_TICK_SECONDS = 0.5  # an agent looks at its timers this often
_SLICES = 25  # the stand-ins tick in this many groups, one after another
_DIALLING_AT_ONCE = 500  # they share one CPU, on which more would time each other's handshakes out
_MEMORY_PERCENTS = (10.1, 10.2, 10.3, 10.4, 10.6)  # now and then the server sees a difference
_LOADS = [Load(each, 2**40, free_ports=tuple(MASTER_PORTS[-8:])) for each in _MEMORY_PERCENTS]
_FIGURES = [Figures(cpus=0.9 + number / 100, mem_bytes=TASK_BYTES + number) for number in range(10)]
_decode = msgspec.msgpack.Decoder(wire.Order).decode


@lru_cache(maxsize=64)
def _is_sleep(recipe: bytes) -> bool:
    return msgspec.msgpack.decode(recipe, type=Recipe).words[0] == [b"sleep"]


class StandIn:
    def __init__(self, name: str, endpoint: Endpoint) -> None:
        self._offer = Offer(
            name=name,
            host=name,
            capacity=name,
            cpus=CPUS * WHOLE,
            mem_bytes=MEM_BYTES,
            max_tasks=1000,
            version=__version__,
            cpu_control="cgroup",
            memory_control="cgroup",
        )
        self._endpoint = replace(endpoint, key=os.urandom(24).hex())
        self._store_id: str | None = None
        self._link: Channel | None = None  # once the server has welcomed it
        self._heartbeat_seconds = 2.0
        self._beaten_at = self._use_reported_at = 0.0
        self._sleeping: dict[wire.Key, tuple[int, float]] = {}  # each one's job, and when it started
        self._unacknowledged: dict[int, list[wire.Ended]] = {}  # by report
        self._number = 0
        self._round_trip = RoundTrip()

    async def run(self, dialling: asyncio.Semaphore) -> None:
        delay = ReconnectDelay(remote=True)
        while True:
            with suppress(OSError):
                async with dialling:
                    link, _ = await open_channel(self._endpoint, WORKER_PATH, self._obey)
                async with link:
                    self._greet(link)
                    await link.ended
            if self._link:
                delay.reset()
            self._link = None
            await asyncio.sleep(delay.next_seconds())

    def _greet(self, link: Channel) -> None:
        ends, now = [end for each in self._unacknowledged.values() for end in each], time.time()

        def take_welcome(answer: bytes) -> None:
            if answer.startswith(b"{"):
                sys.exit(answer.decode())
            self._store_id = msgspec.msgpack.decode(answer, type=wire.Welcome).store_id
            self._link, link.take = link, self._obey
            self._unacknowledged, self._number, self._round_trip = {}, 0, RoundTrip()
            if ends:
                self._report(ends)

        link.take = take_welcome
        link.put(
            wire.Hello(
                offer=self._offer,
                load=_LOADS[0],
                journal_id=self._offer.name,
                journal_whole=True,
                boot_id=self._offer.name,
                store_id=self._store_id,
                running=[wire.Started(key, at, now - at) for key, (_, at) in self._sleeping.items()],
                ended=[end.key for end in ends],
                shared=True,
            )
        )

    def _obey(self, data: bytes) -> None:
        match order := _decode(data):
            case wire.Assign():
                now, keys = time.time(), [(order.id, at) for at in positions(order.spans)]
                if _is_sleep(order.recipe):
                    self._sleeping |= dict.fromkeys(keys, (order.job, now))
                    self._report([], started=[wire.Started(key, now) for key in keys])
                else:
                    self._round_trip.ended(time.monotonic())
                    began = now - TASK_SECONDS
                    self._report([wire.Ended(key, Cause.EXITED, began, now, 0, seconds=TASK_SECONDS) for key in keys])
            case wire.Ack():
                self._unacknowledged = {n: each for n, each in self._unacknowledged.items() if n > order.number}
                self._round_trip.acknowledged(order.number, time.monotonic())
            case wire.Configure():
                self._heartbeat_seconds = order.heartbeat_seconds

    def tick(self, now: float) -> None:
        """Send a heartbeat and a report of use, if they are due."""
        if self._link is None:
            return
        if now - self._beaten_at > self._heartbeat_seconds - _TICK_SECONDS:
            self._beaten_at = now
            self._report([], load=random.choice(_LOADS))
        if self._sleeping and now - self._use_reported_at >= report_seconds(self._heartbeat_seconds):
            self._use_reported_at, figures = now, random.choice(_FIGURES)
            samples = [Sample(key, job, figures, figures) for key, (job, _) in self._sleeping.items()]
            self._link.put(UseReport(self._offer.name, "1ff", CpuDemand(calm=WHOLE * len(samples)), samples))

    def _report(
        self, ends: list[wire.Ended], started: list[wire.Started] | None = None, load: Load | None = None
    ) -> None:
        assert self._link
        self._number += 1
        self._unacknowledged[self._number] = ends
        self._round_trip.reported(self._number)
        seconds = self._round_trip.seconds
        self._link.put(wire.Report(self._number, started or [], ended=ends, load=load, round_trip_seconds=seconds))


async def _tick(standins: list[StandIn]) -> None:
    """Stand in for the timers of all agents. Their clock stops while this process is frozen, so they stay apart."""
    clock = UptimeClock()
    for group in cycle([standins[first::_SLICES] for first in range(_SLICES)]):
        await asyncio.sleep(_TICK_SECONDS / _SLICES)
        now = clock.now()
        for standin in group:
            standin.tick(now)


async def _run(count: int, join: str) -> None:
    standins = [StandIn(f"s{number}", parse_endpoint(join)) for number in range(count)]
    dialling = asyncio.Semaphore(_DIALLING_AT_ONCE)
    await asyncio.gather(_tick(standins), *(each.run(dialling) for each in standins))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.set_threshold(1_000_000)
    uvloop.run(_run(int(sys.argv[1]), os.environ["TASKYARD_JOIN"]))
