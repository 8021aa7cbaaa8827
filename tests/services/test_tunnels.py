"""Tunnels from a client to a port beside a running task."""

import asyncio
import os
import sys

import pytest

from taskyard.model.errors import BadInput, Unavailable
from taskyard.model.messages.tunnels import Port, ToTask
from taskyard.transport.tunnel import open_tunnel
from tests.rig import until

ECHO = """
import socket
with socket.create_server(("127.0.0.1", 0)) as listener:
    print(listener.getsockname()[1], flush=True)
    while True:
        with listener.accept()[0] as link:
            while data := link.recv(65536):
                link.sendall(data)
            link.sendall(b"bye")
"""


async def exchange(endpoint, request, data):
    """Send all of it and then the end, while reading. Return what came back."""
    tunnel = await open_tunnel(endpoint, request)

    async def send():
        for at in range(0, len(data), 100_000):
            tunnel.write(data[at : at + 100_000])
            await tunnel.drain()
        tunnel.write_eof()

    sending, pieces = asyncio.create_task(send()), []
    while piece := await tunnel.read():
        pieces.append(piece)
    await sending
    tunnel.close()
    await asyncio.wait([tunnel.gone])
    return b"".join(pieces)


def test_a_tunnel_over_tls_carries_bytes_both_ways_and_outlasts_a_half_close(site):
    alice = site.user("alice")
    alice.add_worker("hers", "--cpus", 2, "--gpus", "none")
    job = alice.submit([sys.executable, "-c", ECHO])
    port, data = int(until(job.logs)), os.urandom(20_000_000)
    assert asyncio.run(exchange(alice.client.endpoint, ToTask(str(job), Port(port)), data)) == data + b"bye"


def test_a_refusal_says_why(yard):
    def refusal(kind, id):
        with pytest.raises(kind) as refused:
            asyncio.run(open_tunnel(yard.client.endpoint, ToTask(id, Port(1))))
        return str(refused.value)

    job = yard.submit(["sleep", "600"], array="4-6")
    until(lambda: yard.client.wait(job, timeout=0).counts.get("running") == 2)
    assert "2 running tasks. Name one, like 1.4" in refusal(BadInput, "1")
    assert "task 1.6 is not running" in refusal(Unavailable, "1.6")
    assert "nothing answers at port 1" in refusal(Unavailable, "1.5")
