"""The agent's work on its own machine: launch what is assigned, note it in the journal, and gather the news."""

import os
import socket
import time
from collections.abc import Callable

from taskyard.model import wire
from taskyard.model.states import Cause
from taskyard.worker import recovery, tree
from taskyard.worker.hardware import Hardware
from taskyard.worker.holdings import Held, Holdings, as_returned
from taskyard.worker.journal import Journal, Start
from taskyard.worker.keeper_wire import Finished, FromKeeper, Launch, Launched, Stop, Wrote
from taskyard.worker.keepers import Keepers
from taskyard.worker.options import WorkerOptions
from taskyard.worker.outbox import Outbox
from taskyard.worker.round_trip import RoundTrip
from taskyard.worker.spool import SpoolReader

_GATHER_SECONDS = 0.01


class Workshop:
    def __init__(
        self, options: WorkerOptions, hardware: Hardware, supervisor: socket.socket, on_news: Callable[[float], None]
    ) -> None:
        """`on_news` is told for how many seconds the news may wait."""
        self._hardware, self._on_news = hardware, on_news
        self._spool = SpoolReader(options.spool)
        self.journal = Journal(options.journal, tree.boot_id())
        recovery.recover(self.journal, self._spool)
        self.journal.write()
        self.outbox = Outbox(self._spool)
        for end in self.journal.ends.values():
            self.outbox.recovered(end)
        self.holdings = Holdings()
        self.keepers = Keepers(supervisor, self._hear, self._keeper_died)
        self.limits = wire.Configure(heartbeat_seconds=2.0, grace_seconds=10.0, min_free_disk_bytes=0)
        self.round_trip = RoundTrip()
        self.leaving = False
        self.load_is_stale = False
        self.can_write = True  # false while the disk refuses the journal
        self.input_wanted: dict[wire.Key, wire.WantInput] = {}
        self.unsent_wants: list[wire.WantInput] = []
        self._began: dict[wire.Key, float] = {}

    def running(self) -> list[wire.Started]:
        now = time.monotonic()
        return [wire.Started(key, self.journal.starts[key].at, now - began) for key, began in self._began.items()]

    def obey(self, order: wire.Order) -> None:
        match order:
            case wire.Assign():
                self.holdings.assign(order)
                if self.leaving:
                    self.give_up_backlog()
                self._start(order.lane)
            case wire.Ack():
                for key in self.outbox.acknowledge(order.number):
                    self.journal.drop(key)
                self.round_trip.acknowledged(order.number, time.monotonic())
                self._on_news(0 if self.outbox.behind or self.leaving else _GATHER_SECONDS)
            case wire.Recall():
                returned, started = self.holdings.recall(order)
                self.outbox.returned += returned
                for key in started if order.stop else ():
                    self.keepers.send(key, Stop(key, order.cause, order.detail, self.limits.grace_seconds))
                self._on_news(0)
            case wire.Signal() | wire.Resize():
                self.keepers.send(order.key, order)
            case wire.Input():
                if (want := self.input_wanted.get(order.key)) and want.offset == order.offset:
                    del self.input_wanted[order.key]
                    self.keepers.send(order.key, order)
            case wire.Configure():
                self.limits = order

    def give_up_backlog(self) -> None:
        self.outbox.returned += self.holdings.give_up_backlog()
        self._on_news(0)

    def stop_all(self, detail: str, grace_seconds: float) -> None:
        for key in self.holdings.running:
            self.keepers.send(key, Stop(key, Cause.DIED, detail, grace_seconds))

    def start_afresh(self, store_id: str) -> None:
        """Forget all results, which are another store's. Nothing may be running."""
        for key in list(self.journal.starts):
            self.journal.drop(key)
        self.journal.set_header(store_id=store_id, whole=False)
        self._spool.delete_all_but(set())
        self.keepers.retire_idle(everyone=True)
        self.outbox, self.holdings = Outbox(self._spool), Holdings()

    def _start(self, lane: int) -> None:
        """Also writes whatever else the journal has been told."""
        starting = self.holdings.take_startable(lane)
        now = time.time()
        for held in starting:
            self.journal.note_start(Start(held.key, now))
        self.can_write = self.journal.write()
        if self.can_write:
            for held in starting:
                self._began[held.key] = time.monotonic()
                self.keepers.launch(self._launch_for(held))
            return
        for held in starting:
            self.holdings.finish(held.key)
            self.journal.drop(held.key)
        self.outbox.returned += as_returned(starting)
        self.load_is_stale = True
        self.give_up_backlog()

    def _launch_for(self, held: Held) -> Launch:
        assign = held.assign
        index = assign.indexes[held.rank]
        return Launch(
            key=held.key,
            job=assign.job,
            index=index,
            item=assign.items[held.rank] if assign.items else b"%d" % index,
            number=assign.number,
            cpus=assign.cpus,
            mem_bytes=assign.mem_bytes,
            gpus=assign.gpus,
            gpu_order=self._hardware.gpus.order,
            time_limit_seconds=assign.time_limit_seconds,
            grace_seconds=self.limits.grace_seconds,
            min_free_disk_bytes=self.limits.min_free_disk_bytes,
            marker=recovery.marker(self.journal, held.key),
            peers=assign.peers,
            recipe=assign.recipe,
        )

    def _hear(self, key: wire.Key, message: FromKeeper) -> None:
        match message:
            case Finished():
                self._finish(message.end)
                return
            case Launched():
                at = self.journal.starts[key].at
                self.journal.note_start(Start(key, at, message.pid, message.start_ticks))
                self.journal.write()
                self.outbox.started.append(wire.Started(key, at, time.monotonic() - self._began[key]))
            case Wrote():
                self.outbox.wrote(key, message.output_bytes)
            case wire.WantInput():
                self.input_wanted[key] = message
                self.unsent_wants.append(message)
        self._on_news(_GATHER_SECONDS if self.holdings.is_well_stocked(self.holdings.running[key].assign.lane) else 0)

    def _keeper_died(self, key: wire.Key, fork_errno: int) -> None:
        start = self.journal.starts[key]
        if fork_errno:
            detail = f"cannot start a process: {os.strerror(fork_errno)} (on worker {self._hardware.offer.name})"
            self._finish(wire.Ended(key, Cause.LAUNCH_FAILED, start.at, time.time(), 126, detail=detail))
            return
        if not self.keepers.supervised:
            recovery.kill_processes(self.journal, [start])
        self._finish(recovery.died(start, self._spool, "its keeper died"))

    def _finish(self, end: wire.Ended) -> None:
        assign = self.holdings.finish(end.key).assign
        self.journal.note_end(end)
        self._start(assign.lane)
        self.outbox.ended(end)
        self.round_trip.ended(time.monotonic())
        del self._began[end.key]
        self.input_wanted.pop(end.key, None)
        if assign.gpus:  # or the memory that it has just freed would look like an outside program's
            self.load_is_stale = True
        self._on_news(_GATHER_SECONDS if self.holdings.is_well_stocked(assign.lane) else 0)
