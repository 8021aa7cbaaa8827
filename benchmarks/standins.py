"""Many workers in one process: `python -m benchmarks.standins COUNT`, with a join string in TASKYARD_JOIN.

Each has a TLS link of its own, and greets, beats, resends and reconnects as an agent does. It launches nothing: every
attempt ends as soon as it arrives, and claims to have taken `TASK_SECONDS`.
"""

import asyncio
import gc
import os
import resource
import ssl
import sys
import time
from contextlib import suppress

import msgspec
import uvloop
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from taskyard.model.addressing.spans import positions
from taskyard.model.messages import wire
from taskyard.model.messages.endpoint import parse_endpoint
from taskyard.model.protocol import WORKER_PATH
from taskyard.model.resources import Load, Offer
from taskyard.model.states import Cause
from taskyard.model.units import WHOLE
from taskyard.worker.agent.reconnect import ReconnectDelay
from taskyard.worker.agent.round_trip import RoundTrip

CPUS, TASK_SECONDS = 8, 0.005
_LOAD = Load(memory_percent=10, free_disk_bytes=2**40)
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(wire.Order).decode


class StandIn:
    def __init__(self, name: str) -> None:
        self._offer = Offer(name=name, host=name, capacity=name, cpus=CPUS * WHOLE, mem_bytes=2**36, max_tasks=1000)
        self._store_id: str | None = None
        self._heartbeat_seconds = 2.0
        self._unacknowledged: dict[int, list[wire.Ended]] = {}  # by report
        self._number = 0
        self._round_trip = RoundTrip()

    async def run(self, join: str, context: ssl.SSLContext) -> None:
        endpoint, delay = parse_endpoint(join), ReconnectDelay(remote=True)
        while True:
            with suppress(OSError, WebSocketException):
                async with connect(
                    f"wss://{endpoint.addresses[0]}{WORKER_PATH}",
                    ssl=context,
                    additional_headers=endpoint.headers(),
                    open_timeout=10,
                    max_size=wire.MAX_ORDER_BYTES,
                    ping_interval=None,
                    compression=None,
                    proxy=None,
                ) as link:
                    await self._greet(link)
                    delay.reset()
                    await self._converse(link)
            await asyncio.sleep(delay.next_seconds())

    async def _greet(self, link: ClientConnection) -> None:
        ends = [end for each in self._unacknowledged.values() for end in each]
        hello = wire.Hello(
            offer=self._offer,
            load=_LOAD,
            journal_id=self._offer.name,
            journal_whole=True,
            boot_id="boot",
            store_id=self._store_id,
            running=[],
            ended=[end.key for end in ends],
            shared=True,
        )
        await link.send(_encode(hello))
        if isinstance(answer := await link.recv(), str):
            sys.exit(answer)
        self._store_id = msgspec.msgpack.decode(answer, type=wire.Welcome).store_id
        self._unacknowledged, self._number, self._round_trip = {}, 0, RoundTrip()
        await self._report(link, ends, _LOAD)

    async def _converse(self, link: ClientConnection) -> None:
        beating = asyncio.create_task(self._beat(link))
        try:
            async for frame in link:
                assert isinstance(frame, bytes), frame
                match order := _decode(frame):
                    case wire.Assign():
                        now = time.time()
                        ends = [
                            wire.Ended((order.id, at), Cause.EXITED, now - TASK_SECONDS, now, 0, seconds=TASK_SECONDS)
                            for at in positions(order.spans)
                        ]
                        self._round_trip.ended(time.monotonic())
                        await self._report(link, ends, None)
                    case wire.Ack():
                        self._unacknowledged = {n: each for n, each in self._unacknowledged.items() if n > order.number}
                        self._round_trip.acknowledged(order.number, time.monotonic())
                    case wire.Configure():
                        self._heartbeat_seconds = order.heartbeat_seconds
        finally:
            beating.cancel()

    async def _beat(self, link: ClientConnection) -> None:
        with suppress(WebSocketException):
            while True:
                await asyncio.sleep(self._heartbeat_seconds)
                await self._report(link, [], _LOAD)

    async def _report(self, link: ClientConnection, ends: list[wire.Ended], load: Load | None) -> None:
        self._number += 1
        self._unacknowledged[self._number] = ends
        self._round_trip.reported(self._number)
        await link.send(
            _encode(wire.Report(self._number, ended=ends, load=load, round_trip_seconds=self._round_trip.seconds))
        )


async def _run(count: int, join: str) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # the server is the benchmark's own, on loopback
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    await asyncio.gather(*(StandIn(f"s{number}").run(join, context) for number in range(count)))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.set_threshold(100_000)
    uvloop.run(_run(int(sys.argv[1]), os.environ["TASKYARD_JOIN"]))
