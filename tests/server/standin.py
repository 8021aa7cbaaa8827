"""A worker that speaks the real protocol and launches nothing, for more tasks than real processes would allow."""

import msgspec
from websockets.sync.client import unix_connect

from taskyard.model.addressing.spans import positions
from taskyard.model.messages import wire
from taskyard.model.protocol import PROTOCOL, PROTOCOL_HEADER, WORKER_PATH
from taskyard.model.resources import Load, Offer
from taskyard.model.states import Cause
from taskyard.system.home import connect

HELLO = wire.Hello(
    offer=Offer(name="stand-in", host="h", capacity="r", cpus=16_000, mem_bytes=2**30, max_tasks=100),
    load=Load(memory_percent=1, free_disk_bytes=2**40),
    journal_id="j",
    journal_whole=True,
    boot_id="b",
    store_id=None,
    running=[],
    ended=[],
)


def finish_tasks(rig, count):
    """Attach, and report `count` attempts as ended, each with a line of output. Every seventh task fails."""
    headers = {PROTOCOL_HEADER: str(PROTOCOL)}
    with unix_connect(sock=connect(rig.home.socket), uri=f"ws://t{WORKER_PATH}", additional_headers=headers) as link:
        link.send(msgspec.msgpack.encode(HELLO))
        sent = acknowledged = 0
        while count > 0 or acknowledged < sent:
            order = msgspec.msgpack.decode(link.recv(60), type=wire.Order)
            if isinstance(order, wire.Ack):
                acknowledged = order.number
            elif isinstance(order, wire.Assign):
                keys = [(order.id, position) for position in positions(order.spans)]
                report = wire.Report(
                    sent := sent + 1,
                    output=[wire.Output(key, wire.STDOUT, 0, b"x\n") for key in keys],
                    ended=[
                        wire.Ended(key, Cause.EXITED, 1, 2, int(key[1] % 7 == 6), seconds=1e-4, output_bytes=(2, 0))
                        for key in keys
                    ],
                )
                link.send(msgspec.msgpack.encode(report))
                count -= len(keys)
