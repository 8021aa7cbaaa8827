"""The agent's work on its own machine: launch what is assigned, note it in the journal, and gather the news."""

import logging
import os
import socket
import time
from collections.abc import Callable

from msgspec.structs import replace

from taskyard.model import wire
from taskyard.model.spans import Spans
from taskyard.model.states import Cause
from taskyard.worker.agent import connection
from taskyard.worker.agent.calling import Calling
from taskyard.worker.agent.keepers import Keepers
from taskyard.worker.agent.local_queue import LocalAttempt, LocalQueue, as_returned
from taskyard.worker.agent.outbox import Outbox
from taskyard.worker.agent.round_trip import RoundTrip
from taskyard.worker.agent.transfers import Transfers
from taskyard.worker.disk import recovery
from taskyard.worker.disk.account_dirs import AccountDirs
from taskyard.worker.disk.journal import Journal, Start
from taskyard.worker.disk.spool import SpoolReader
from taskyard.worker.host import tree
from taskyard.worker.host.accounts import Accounts, NoAccount
from taskyard.worker.host.hardware import Hardware
from taskyard.worker.keeper.messages import Declined, Finished, FromKeeper, Launch, Launched, Stop, Wrote
from taskyard.worker.options import WorkerOptions

log = logging.getLogger("taskyard")

_GATHER_SECONDS = 0.01
_QUICK_SECONDS = 0.005  # after a command this short, its keeper does not wait for the agent between two


class TaskManager:
    def __init__(
        self, options: WorkerOptions, hardware: Hardware, supervisor: socket.socket, on_news: Callable[[float], None]
    ) -> None:
        """`on_news` is told for how many seconds the news may wait."""
        self._hardware, self.on_news = hardware, on_news
        self.options, self.offer = options, hardware.offer
        self.spool = SpoolReader(options.spool)
        self.journal = Journal(options.journal, tree.boot_id())
        self.account_dirs, self._accounts = AccountDirs(options), Accounts()
        recovery.recover(self.journal, self.spool, self.account_dirs)
        self.journal.write()
        self.outbox = Outbox(self.spool)
        for end in self.journal.ends.values():
            self.outbox.recovered(end)
        self.transfers = Transfers(
            options,
            connection.keyed_endpoint(options),
            {name for end in self.journal.ends.values() for name in end.blobs},
        )
        for end in self.journal.ends.values():
            self._send_value(end)
        self.calling = Calling(self)
        self.local_queue = LocalQueue()
        self.keepers = Keepers(
            supervisor, self._hear, self._keeper_died, descriptors=self.offer.max_tasks, inherits=options.shared_files
        )
        self.limits = wire.Configure(heartbeat_seconds=2.0, grace_seconds=10.0, min_free_disk_bytes=0)
        self.round_trip = RoundTrip()
        self.leaving = False
        self.load_is_stale = False
        self.can_write = True  # false while the disk refuses the journal
        self.input_wanted: dict[wire.Key, wire.WantInput] = {}
        self.unsent_messages: list[wire.WantInput | wire.RunnersRetired] = []
        self._began: dict[wire.Key, float] = {}

    def running(self) -> list[wire.Started]:
        now = time.monotonic()
        return [wire.Started(key, self.journal.starts[key].at, now - began) for key, began in self._began.items()]

    def obey(self, order: wire.Order) -> None:
        match order:
            case wire.Assign():
                self._take(order)
            case wire.Ack():
                for key in self.outbox.acknowledge(order.number):
                    self.transfers.delete_results(self.journal.ends[key].blobs)
                    self.journal.drop(key)
                self.round_trip.acknowledged(order.number, time.monotonic())
                self.on_news(0 if self.outbox.behind or self.leaving else _GATHER_SECONDS)
            case wire.Recall():
                self._recall(order)
            case wire.Signal():
                self._tell(order.key, order)
            case wire.SetTimeLimit():
                self.local_queue.set_time_limit(order)
                self._tell(order.key, order)
            case wire.RetireRunners():
                self.calling.retire_group(order.group)
            case wire.Resize():
                self.keepers.send(order.key, order)
            case wire.Input():
                if (want := self.input_wanted.get(order.key)) and want.offset == order.offset:
                    del self.input_wanted[order.key]
                    self.keepers.send(order.key, order)
            case wire.Configure():
                self.limits = order

    def _recall(self, recall: wire.Recall) -> None:
        returned, started = self.local_queue.recall(recall)
        self.outbox.returned += returned
        if recall.stop:
            grace_seconds = self.limits.grace_seconds
            if recall.cause is Cause.DISK_FULL:  # the server has no space for their output, and would discard it
                grace_seconds, named = 0, Spans(recall.spans)
                ended = [key for key in self.outbox.ends if key[0] == recall.assignment and key[1] in named]
                self.outbox.skip_output([*started, *ended])
            for key in started:
                self._tell(key, Stop(key, recall.cause, recall.detail, grace_seconds))
        self.on_news(0)

    def _take(self, assign: wire.Assign) -> None:
        account, problem = None, ""
        try:
            if account := self._accounts.of(assign.owner):
                self.account_dirs.provide(account.uid, account.gid)
        except NoAccount as error:
            problem = str(error)
        except OSError as error:
            problem = f"cannot make a folder for its account: {error.strerror}"
        self.local_queue.assign(assign, account)
        if problem:
            self.fail_allocation(assign.allocation, f"{problem} (on worker {self.offer.name})")
        elif self.leaving and not assign.borrowed:
            self.give_up_backlog(assign.allocation)
        self.start(assign.allocation)

    def fail_allocation(self, allocation: int, detail: str) -> None:
        now, keys = time.time(), [attempt.key for attempt in self.local_queue.take_backlog(allocation)]
        self.end_calls([wire.Ended(key, Cause.LAUNCH_FAILED, now, now, 126, detail=detail) for key in keys], [])

    def _tell(self, key: wire.Key, message: Stop | wire.Signal | wire.SetTimeLimit) -> None:
        if not self.calling.tell(key, message):
            self.keepers.send(key, message)

    def give_up_backlog(self, allocation: int | None = None) -> None:
        local_queue = self.local_queue
        self.outbox.returned += (
            local_queue.give_up_backlog() if allocation is None else as_returned(local_queue.take_backlog(allocation))
        )
        self.on_news(0)

    def stop_all(self, detail: str, grace_seconds: float) -> None:
        for key in self.local_queue.running:
            self._tell(key, Stop(key, Cause.DIED, detail, grace_seconds))

    def start_afresh(self, store_id: str) -> None:
        """Forget all results, which are another store's. Nothing may be running."""
        for key in [key for key in self.journal.starts if key not in self.calling.runners]:
            self.journal.drop(key)
        self.journal.set_header(store_id=store_id, whole=False)
        self.spool.delete_all_but(set())
        self.keepers.retire_idle(everyone=True)
        self.calling.retire_idle(everyone=True)
        self.outbox, self.local_queue = Outbox(self.spool), LocalQueue()

    def start(self, allocation: int) -> list[LocalAttempt]:
        """Returns those that it has given a keeper. Also writes whatever else the journal has been told."""
        waiting = self.local_queue.waiting_for_a_start(allocation)
        if waiting and waiting[0].assign.kind == "call":
            self.calling.pump(allocation)
            return []
        starting = (
            self.local_queue.take_startable(allocation)
            if waiting and self.calling.make_space(waiting[0].assign)
            else []
        )
        now = time.time()
        for attempt in starting:
            self.journal.note_start(Start(attempt.key, now, uid=attempt.uid))
        if not self.write_journal(starting):
            return []
        for attempt in starting:
            self._began[attempt.key] = time.monotonic()
            self.keepers.launch(self.launch_for(attempt))
            if attempt.assign.kind == "replica":
                self.calling.adopt(attempt)
        return starting

    def _line_up(self, after: wire.Key) -> None:
        """Give a running command a successor. To the server that has started, until it is given back."""
        if self.keepers.can_reach(after) and (attempt := self.local_queue.take_successor(after)):
            self.journal.expect(Start(attempt.key, time.time(), uid=attempt.uid))
            self._began[attempt.key] = time.monotonic()
            self.keepers.line_up(self.launch_for(attempt), after)

    def _take_back(self, attempt: LocalAttempt, *, give_up: bool) -> None:
        """A successor that never began."""
        self.journal.note_start(Start(attempt.key, 0, count=0))
        del self._began[attempt.key]
        if give_up:
            self.outbox.returned += as_returned([attempt])
            self.on_news(0)
        self.start(attempt.assign.allocation)

    def write_journal(self, starting: list[LocalAttempt]) -> bool:
        """If the disk refuses, these are given back."""
        could_write, self.can_write = self.can_write, self.journal.write()
        if not self.can_write:
            if could_write:
                log.error("taking no tasks until %s can be written: %s", self.options.journal, self.journal.problem)
            for attempt in starting:
                if attempt.key in self.local_queue.running:
                    self.local_queue.finish(attempt.key)
                self.journal.drop(attempt.key)
            self.outbox.returned += as_returned(starting)
            self.load_is_stale = True
            self.give_up_backlog()
        return self.can_write

    def announce(self, key: wire.Key, began: float | None = None) -> None:
        began = self._began[key] = began or self._began[key]
        self.outbox.started.append(wire.Started(key, self.journal.starts[key].at, time.monotonic() - began))
        self.on_news(0)

    def reply(self, message: wire.RunnersRetired) -> None:
        """Send a message that need not survive a broken link."""
        self.unsent_messages.append(message)
        self.on_news(0)

    def is_announced(self, key: wire.Key) -> bool:
        return key in self._began

    def end_calls(self, ends: list[wire.Ended], unstarted: list[LocalAttempt]) -> None:
        for end in ends:
            self.journal.note_start(Start(end.key, end.started_at or 0, count=end.count))
            self.journal.note_end(end)
            self._pass_on(end)
        for attempt in unstarted[:1]:  # it may have been announced just before its runner declined it
            self._began.pop(attempt.key, None)
        self.outbox.returned += as_returned(unstarted)
        self.write_journal([])
        self.on_news(0)

    def _pass_on(self, end: wire.Ended) -> None:
        self.outbox.ended(end)
        self.round_trip.ended(time.monotonic())
        self._began.pop(end.key, None)
        self._send_value(end)

    def _send_value(self, end: wire.Ended) -> None:
        def then() -> None:
            self.outbox.let_go(end.key)
            self.on_news(0)

        for name in end.blobs:
            self.outbox.held_back.add(end.key)
            self.transfers.send(name, then)

    def launch_for(self, attempt: LocalAttempt) -> Launch:
        assign = attempt.assign
        is_runner = assign.kind == "call"
        index = 0 if is_runner else assign.indexes[attempt.rank]
        return Launch(
            key=attempt.key,
            job=assign.job,
            index=index,
            item=assign.items[attempt.rank] if assign.items and not is_runner else b"%d" % index,
            number=assign.number,
            cpus=assign.cpus,
            mem_bytes=assign.mem_bytes,
            gpus=assign.gpus,
            device_variables=self._hardware.gpus.variables(assign.gpus),
            time_limit_seconds=attempt.time_limit_seconds if assign.kind == "command" else None,
            grace_seconds=self.limits.grace_seconds,
            min_free_disk_bytes=self.limits.min_free_disk_bytes,
            marker=recovery.marker(self.journal, attempt.key),
            peers=assign.peers,
            account=attempt.account,
            recipe=assign.recipe,
            server=connection.server_for_tasks(self.transfers.server, assign.credential),
            host=self.offer.host,
            is_runner=assign.kind != "command",
            store_id=self.journal.header.store_id or "",
        )

    def _hear(self, key: wire.Key, message: FromKeeper) -> None:
        runner, start = self.calling.runners.get(key), self.journal.starts[key]
        if start.uid is not None and isinstance(message, Wrote | Finished):
            self.account_dirs[start.uid].collect_output(key)
        match message:
            case Finished(end) if end:
                self._finish(end)
                return
            case Finished():
                self.journal.close()  # for a rewrite, since the annex may end in a part of a line
                self.give_up_backlog()
                self._take_back(self._vacate(key)[0], give_up=True)
                return
            case Declined():
                attempt = self.local_queue.put_back_successor(key)
                self._take_back(attempt, give_up=attempt.is_asked_back)
                return
            case Launched():
                self.journal.note_start(replace(start, pid=message.pid, start_ticks=message.start_ticks))
                self.journal.write()
                if runner:  # a replica has started only once it has loaded
                    runner.pid = message.pid
                    return
                self.outbox.started.append(wire.Started(key, start.at, time.monotonic() - self._began[key]))
            case Wrote() if runner and not runner.is_replica:
                return
            case Wrote():
                self.outbox.wrote(key, message.output_bytes)
            case wire.WantInput():
                self.input_wanted[key] = message
                self.unsent_messages.append(message)
        self._on_news_of(self.local_queue.running[key].assign.allocation)

    def _on_news_of(self, allocation: int) -> None:
        """Gathered news shares a commit, but the lane must not run dry meanwhile."""
        self.on_news(min(self.local_queue.stock_seconds(allocation) / 2, _GATHER_SECONDS))

    def _keeper_died(self, key: wire.Key, fork_errno: int) -> None:
        start = self.journal.starts[key]
        if fork_errno:
            detail = f"cannot start a process: {os.strerror(fork_errno)} (on worker {self._hardware.offer.name})"
            self._finish(wire.Ended(key, Cause.LAUNCH_FAILED, start.at, time.time(), 126, detail=detail))
            return
        if not self.keepers.supervised:
            recovery.kill_processes(self.journal, [start])
        self.account_dirs[start.uid].collect_output(key)
        self._finish(recovery.died(start, self.spool, "its keeper died"))

    def _finish(self, end: wire.Ended) -> None:
        if runner := self.calling.runners.get(end.key):
            self.calling.bury(runner, end)
        if end.key in self.local_queue.running:
            self._finish_attempt(end)
        if runner:
            self.calling.pump_all()

    def _vacate(self, key: wire.Key) -> tuple[LocalAttempt, LocalAttempt | None]:
        """The attempt, and the successor that now has its slot."""
        if successor := self.local_queue.successor_of(key):
            self.journal.note_start(Start(successor.key, time.time(), uid=successor.uid))
        return self.local_queue.finish(key), successor

    def _finish_attempt(self, end: wire.Ended) -> None:
        failed = self.local_queue.running[end.key].assign if end.exit_code else None
        if failed and failed.gpus and self._hardware.gpus.any_is_lost(failed.gpus):
            self.give_up_backlog(failed.allocation)  # or all of it would fail before the server hears of the loss
        attempt, successor = self._vacate(end.key)
        assign = attempt.assign
        self.journal.note_end(end)
        next_ones = [successor] if successor and self.write_journal([]) else self.start(assign.allocation)
        if next_ones and assign.kind == "command" and end.cause is Cause.EXITED and end.seconds < _QUICK_SECONDS:
            self._line_up(next_ones[0].key)
        self._pass_on(end)
        self.input_wanted.pop(end.key, None)
        if assign.gpus:  # or the memory that it has just freed would look like an outside program's
            self.load_is_stale = True
        self._on_news_of(assign.allocation)
