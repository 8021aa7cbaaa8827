"""Keep a connection over SSH to each machine that has been added, and serve the requests that come through it."""

import asyncio
import logging
import secrets
import socket
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import msgspec
import uvicorn
from msgspec.structs import replace

from taskyard.core.scheduler import events
from taskyard.model.back_off import BackOff
from taskyard.model.errors import InternalError, NotFound, TaskyardError
from taskyard.model.machines import MachineRecord, NewMachine, Phase, check_machine_count
from taskyard.model.text import quoted
from taskyard.server.auth.access import Access
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.http.tls_listener import GuardedProtocol
from taskyard.store.database import fact, set_fact

if TYPE_CHECKING:
    from taskyard.machines.tunnel import Report, Tunnel

log = logging.getLogger("taskyard")
_FACT = "machines"
_DETACH_SECONDS = 10.0
_BACK_OFF = BackOff(first_seconds=1.0, longest_seconds=30.0)


@dataclass(slots=True)
class Machine:
    """A machine that has been added, and how its connection is doing."""

    record: MachineRecord
    phase: Phase | None = "connecting"  # None while it is linked
    problem: str = ""  # why its last connection failed or ended
    report: "Report | None" = None  # the last that it has sent
    task: asyncio.Task[None] | None = None  # keeps it connected


class Machines:
    """The machines of `taskyard machines add`. Their records are in the store, so any later leader connects too."""

    def __init__(self, loop: CommitLoop, access: Access, folder: str) -> None:
        self._loop, self._access = loop, access
        self._folder = folder  # for temporary files
        with loop.store.reading() as db:
            records = fact(db, _FACT, list[MachineRecord]) or []
        self.by_name = {record.request.name: Machine(record) for record in records}
        self._changing = asyncio.Lock()  # held while a record is changed
        self._http: uvicorn.Server | None = None  # serves the connections that come through the tunnels

    def start(self, http: uvicorn.Server) -> None:
        """Begin to connect to all machines."""
        self._http = http
        for machine in self.by_name.values():
            self._reconnect(machine)

    def stop(self) -> None:
        """End all connections. The workers carry on, and wait for the next server."""
        for machine in self.by_name.values():
            if machine.task:
                machine.task.cancel()

    async def add(self, request: NewMachine, user: str) -> None:
        """Save a machine and begin to connect. One that is known gets the new options, and is tried again at once."""
        request.check()
        name, workers = request.name, self._loop.scheduler.workers
        async with self._changing:
            known = self.by_name.get(name)
            if known and known.record.is_installed:
                if (known.record.request.destination, known.record.user) != (request.destination, user):
                    raise TaskyardError(
                        f"{known.record.user} has added {name} as {known.record.request.destination}."
                        f" Run `taskyard machines remove {name}` first."
                    )
                if known.record.request.shared != request.shared:
                    raise TaskyardError(f"--shared cannot be changed. Run `taskyard machines remove {name}` first.")
            elif name in workers:
                raise TaskyardError(f"a worker is already named {name}. Stop it, or use another alias for the host.")
            else:
                check_machine_count(len(self.by_name) + 1)
            if known and known.record.is_removing and name in workers:
                await self._loop.handle(events.SetDraining(name, False))
            old = known.record if known else MachineRecord(id=secrets.token_hex(4), user=user, request=request)
            self._reconnect(
                await self._save(replace(old, user=user, request=request, is_removing=False, is_forced=False))
            )

    async def remove(self, name: str, *, force: bool) -> None:
        """Begin to drain a machine and clean it up. With `force`, stop its tasks, or forget it if it has no link."""
        async with self._changing:
            if (machine := self.by_name.get(name)) is None:
                raise NotFound(f"no machine named {quoted(name)} was added over SSH. `taskyard machines` lists them.")
            if (force and machine.phase is not None) or not machine.record.is_installed:
                if machine.task:
                    machine.task.cancel()
                await asyncio.shield(self._forget(name))
                return
            await self._save(replace(machine.record, is_removing=True, is_forced=force))
            if name in self._loop.scheduler.workers:
                await self._loop.handle(events.SetDraining(name, True))
            if machine.phase == "unreachable":
                self._reconnect(machine)

    async def _save(self, record: MachineRecord) -> Machine:
        """Add or replace a record, in the store and then in memory. The caller must hold `_changing`."""
        name = record.request.name
        await self._write([*self._records_but(name), record])
        machine = self.by_name.setdefault(name, Machine(record))
        machine.record = record
        return machine

    def _records_but(self, name: str) -> list[MachineRecord]:
        return [machine.record for other, machine in self.by_name.items() if other != name]

    async def _write(self, records: list[MachineRecord]) -> None:
        """Replace the records in the store."""

        def write() -> None:
            with self._loop.store.writing() as db:
                set_fact(db, _FACT, records)

        await self._loop.between_turns(write)

    async def _forget(self, name: str) -> None:
        """Revoke a machine's token, declare its worker dead, and delete its record. The caller holds `_changing`."""
        await self._access.dismiss_machine(name)
        if self.by_name[name].record.is_installed:
            with suppress(TimeoutError):
                async with asyncio.timeout(_DETACH_SECONDS):
                    while self._loop.scheduler.workers.is_connected(name):  # its connection has just been cut
                        await asyncio.sleep(0.01)
            with suppress(TaskyardError):  # it has left by itself, or another worker has taken its name
                await self._loop.handle(events.ForgetWorker(name))
        await self._write(self._records_but(name))
        del self.by_name[name]
        log.info("removed machine %s", name)

    def _reconnect(self, machine: Machine) -> None:
        """Connect to a machine afresh. Its tasks are not affected."""
        if machine.task:
            machine.task.cancel()
        machine.phase, machine.problem, machine.report = "connecting", "", None
        machine.task = asyncio.create_task(self._stay_connected(machine))

    async def _stay_connected(self, machine: Machine) -> None:
        """Connect again whenever the connection ends, unless the machine is removed or has never been reached."""
        name, failures = machine.record.request.name, 0
        while True:
            try:
                await self._connect(machine)
                return
            except TaskyardError as error:
                problem = str(error)
            except Exception as error:
                log.exception("the connection to machine %s failed", name)
                problem = str(InternalError.of(error))
            if problem != machine.problem:
                log.warning("machine %s: %s", name, problem)
            failures = 0 if machine.phase is None else failures + 1
            machine.phase, machine.problem = "unreachable" if machine.record.is_installed else "failed", problem
            if not machine.record.is_installed:
                return
            await asyncio.sleep(_BACK_OFF.seconds(failures))

    async def _connect(self, machine: Machine) -> None:
        """Serve one connection. Return once the machine has been removed, or raise TaskyardError when it ends."""
        from taskyard.machines import bundle, ssh  # not before, since most servers have no such machine

        def on_install() -> None:
            machine.phase, machine.problem = "installing", ""

        release = await asyncio.to_thread(bundle.own_bundle, self._folder)
        async with ssh.connect(machine.record, release, on_install) as tunnel:
            carrying = asyncio.create_task(tunnel.run(self._accept))
            answering = asyncio.create_task(self._answer(machine, tunnel))
            try:
                done, _ = await asyncio.wait([carrying, answering], return_when=asyncio.FIRST_COMPLETED)
            finally:
                carrying.cancel()
                answering.cancel()
            for task in done:
                task.result()
            if answering not in done:
                raise ConnectionError("it closed the connection")
        async with self._changing:
            await self._forget(machine.record.request.name)

    async def _accept(self) -> socket.socket:
        """Return a socket that is connected to the HTTP server. As on TCP, each request on it needs a token."""
        assert self._http is not None
        ours, theirs = socket.socketpair()
        protocol = partial(_TunnelledProtocol.for_server, self._http)
        await asyncio.get_running_loop().connect_accepted_socket(protocol, theirs)
        return ours

    async def _answer(self, machine: Machine, tunnel: "Tunnel") -> None:
        """Answer each of a machine's reports with its orders, until it says that it has cleaned up."""
        from taskyard.machines.tunnel import Orders, Report

        name, secret = machine.record.request.name, ""
        while not (report := msgspec.json.decode(await tunnel.messages.get(), type=Report)).is_removed:
            if not machine.record.is_installed:
                async with self._changing:
                    await self._save(replace(machine.record, is_installed=True))
            machine.phase, machine.problem, machine.report = None, "", report
            record, workers = machine.record, self._loop.scheduler.workers
            if self._access.is_machines_token(name, report.token):
                secret = ""
            elif not secret:
                secret = await self._access.admit_machine(name, record.user, record.request.shared)
            remove = record.is_removing and (record.is_forced or name not in workers or not workers.has_tasks(name))
            arguments = record.request.worker_arguments()
            tunnel.send(Orders(arguments=arguments, token=secret, remove=remove, stop_tasks=record.is_forced))


class _TunnelledProtocol(GuardedProtocol):
    """Serves a connection from another machine, although it arrives on a Unix socket."""

    may_be_local = False
