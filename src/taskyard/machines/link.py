"""What `ssh` runs on a machine: `python -m taskyard.machines.link FOLDER`. It ends with its connection.

It stands in for the server at a socket in the worker's home, and keeps the worker as the server's orders say.
"""

import asyncio
import os
import socket
import sys

import msgspec

from taskyard.machines import bootstrap
from taskyard.machines.resident import Resident
from taskyard.machines.tunnel import Orders, Tunnel
from taskyard.system.home import Home, listen, take_lock

_REPORT_SECONDS = 1.0


async def _accept(listener: socket.socket, tunnel: Tunnel) -> None:
    """Pass each connection to the socket on to the server."""
    listener.setblocking(False)
    while True:
        try:
            tunnel.open((await asyncio.get_running_loop().sock_accept(listener))[0])
        except OSError:  # out of descriptors, for now
            await asyncio.sleep(0.1)


async def _obey(resident: Resident, tunnel: Tunnel) -> None:
    """Carry out the server's orders. That may wait for systemd, so it is done in a thread."""
    while not resident.report.is_removed:
        orders = msgspec.json.decode(await tunnel.messages.get(), type=Orders)
        before = resident.report
        await asyncio.to_thread(resident.obey, orders)
        if resident.report != before:
            tunnel.send(resident.report)
    await asyncio.Future()  # the server ends the connection


async def _report(resident: Resident, tunnel: Tunnel) -> None:
    """Send a report each second, which also shows that the connection is alive."""
    while True:
        tunnel.send(resident.report)
        await asyncio.sleep(_REPORT_SECONDS)


async def _serve(resident: Resident, listener: socket.socket) -> None:
    """Run the tunnel on stdin and stdout until it ends."""
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(limit=2**20)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
    output, _ = await loop.connect_write_pipe(asyncio.Protocol, sys.stdout)
    tunnel = Tunnel(reader, output.write)
    work = tunnel.run(), _accept(listener, tunnel), _obey(resident, tunnel), _report(resident, tunnel)
    done, _ = await asyncio.wait(map(asyncio.create_task, work), return_when=asyncio.FIRST_COMPLETED)
    if error := done.pop().exception():
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    os._exit(0)  # without waiting to flush a connection that may be dead


def main() -> None:
    """Serve one SSH connection, after waiting for the process of an earlier one to exit."""
    home = Home(os.path.join(sys.argv[1], "state"))
    home.create()
    take_lock(home.file("link.lock"), wait=True)
    with listen(home.socket) as listener:
        resident = Resident(home)
        bootstrap.announce("linked")
        asyncio.run(_serve(resident, listener))


if __name__ == "__main__":
    main()
