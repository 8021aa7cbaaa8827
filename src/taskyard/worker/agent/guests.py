"""The agent's part of `taskyard exec`: have the attempt's keeper start a guest, and join that to a tunnel."""

import asyncio
import os
import socket
from contextlib import suppress

from taskyard.model.errors import BadInput, NotFound, Unavailable
from taskyard.model.messages import guests
from taskyard.system.unix_sockets import peer_uid
from taskyard.transport.tunnel import Tunnel
from taskyard.worker.agent.keepers import Keepers
from taskyard.worker.agent.local_queue import LocalAttempt
from taskyard.worker.agent.tunnel_ends import Accept
from taskyard.worker.keeper.messages import StartGuest

_START_SECONDS = 15.0
_CHECK_SECONDS = 0.1


async def serve_guest(keepers: Keepers, attempt: LocalAttempt, target: guests.Exec, accept: Accept) -> None:
    """Serve one tunnel whose target is a command."""
    if attempt.assign.kind == "call":
        raise BadInput("that task is a Python call, which has no process of its own. Name a command or a context.")
    with await _start(keepers, attempt, target) as guest:
        tunnel = await accept()
        inward, outward = asyncio.create_task(_pass_in(tunnel, guest)), asyncio.create_task(_pass_out(guest, tunnel))
        try:
            await asyncio.wait([outward, tunnel.gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            inward.cancel()
            outward.cancel()
            await asyncio.wait([inward, outward])  # the event loop must let go of the socket before it closes


async def _start(keepers: Keepers, attempt: LocalAttempt, target: guests.Exec) -> socket.socket:
    """Ask the keeper for a guest, and return the connection that the guest makes.

    The address is abstract, since the worker's folder may be closed to the task's account. Any account can connect to
    such an address, so only the task's own is let in.
    """
    uid = attempt.account.uid if attempt.account else os.geteuid()
    address = b"\0taskyard-guest-" + os.urandom(16).hex().encode()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as listener:
        listener.bind(address)
        listener.listen()
        keepers.send(attempt.key, StartGuest(attempt.key, address, target))
        clock = asyncio.get_running_loop()
        deadline = clock.time() + _START_SECONDS
        while clock.time() < deadline:
            await _await_connection(listener, _CHECK_SECONDS)
            with suppress(BlockingIOError):
                while True:
                    guest, _ = listener.accept()
                    if peer_uid(guest) == uid:
                        guest.setblocking(False)
                        return guest
                    guest.close()
            if not keepers.can_reach(attempt.key):
                raise NotFound("the task has just ended.")
    raise Unavailable("the task's worker could not start another process. Try again.")


async def _await_connection(listener: socket.socket, seconds: float) -> None:
    """Wait until a connection can be accepted, but no longer than `seconds`."""
    loop, is_ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener.fileno(), is_ready.set)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await is_ready.wait()
    finally:
        loop.remove_reader(listener.fileno())


async def _pass_in(tunnel: Tunnel, guest: socket.socket) -> None:
    """Give the guest each message from the client, and then the end."""
    with suppress(OSError):  # the guest has ended, and its last messages may still be on their way out
        while message := await tunnel.read():
            await asyncio.get_running_loop().sock_sendall(guest, message)
    with suppress(OSError):
        guest.shutdown(socket.SHUT_WR)


async def _pass_out(guest: socket.socket, tunnel: Tunnel) -> None:
    """Give the client each message from the guest, until the guest has ended."""
    while True:
        try:
            message = await asyncio.get_running_loop().sock_recv(guest, guests.MAX_MESSAGE_BYTES)
        except ConnectionResetError:  # it has ended with input unread, and Linux says so before its last messages
            continue
        if not message:
            return
        tunnel.write(message)
        await tunnel.drain()
