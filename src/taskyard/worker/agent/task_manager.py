"""Carry out the server's orders on this machine: launch attempts in keepers, stop them, and handle their ends."""

import os
import socket
import time
from functools import partial

from msgspec.structs import replace

from taskyard.model.addressing.spans import Spans
from taskyard.model.messages import tunnels, wire
from taskyard.model.messages.guests import Exec
from taskyard.model.messages.wire_use import Neighbours, WarnTask
from taskyard.model.states import Cause
from taskyard.worker.agent.call_dispatcher import CallDispatcher
from taskyard.worker.agent.connection import server_for_tasks
from taskyard.worker.agent.guests import serve_guest
from taskyard.worker.agent.keepers import Keepers
from taskyard.worker.agent.local_queue import LocalAttempt, LocalQueue
from taskyard.worker.agent.outbox import Outbox
from taskyard.worker.agent.runner_pool import RunnerPool
from taskyard.worker.agent.service_ports import ServicePorts
from taskyard.worker.agent.successors import Successors
from taskyard.worker.agent.tunnel_ends import TunnelEnds
from taskyard.worker.agent.use.watch import UseWatch
from taskyard.worker.agent.worker_state import WorkerState
from taskyard.worker.disk import recovery
from taskyard.worker.disk.brief_output import Brief
from taskyard.worker.disk.journal import Start
from taskyard.worker.host.accounts import Accounts, NoAccount
from taskyard.worker.keeper.messages import Declined, Finished, FromKeeper, Launched, Measured, Preparing, Stop, Wrote

_GATHER_SECONDS = 0.05  # the longest that news waits for more to join it in one report


class TaskManager:
    """Runs commands and replicas in keepers, and passes Python calls on to the `CallDispatcher`."""

    def __init__(self, state: WorkerState, supervisor: socket.socket) -> None:
        self._state = state
        self._accounts = Accounts()
        handlers = self._on_keeper_message, lambda: self._successors.line_up(), self._on_keeper_death
        self.keepers = Keepers(
            supervisor, *handlers, descriptors=state.offer.max_tasks, inherits=state.options.shared_files
        )
        self.runners = RunnerPool(state, self.keepers)
        self.calls = CallDispatcher(state, self.runners, start_allocation=self.start)
        self.services = ServicePorts(state, stop=self.keepers.send)
        self.tunnels = TunnelEnds(state)
        self._use = UseWatch(state, self.keepers, self.runners)
        self._successors: Successors = Successors(state, self.keepers, self._use)
        self.tunnels.handlers[tunnels.Port] = self.services.serve_port
        self.tunnels.handlers[Exec] = partial(serve_guest, self.keepers)

    def obey(self, order: wire.Order) -> None:
        """Carry out one order from the server."""
        state = self._state
        match order:
            case wire.Assign():
                self._accept(order)
            case wire.Ack():
                for key in (ended := state.outbox.acknowledge(order.number)):
                    state.transfers.delete_results(state.journal.ends[key].blobs)
                    state.journal.drop(key)
                for allocation in state.local_queue.acknowledge(ended):
                    self.start(allocation)
                state.round_trip.acknowledged(order.number, time.monotonic())
                state.on_news(0 if state.outbox.behind or state.leaving else _GATHER_SECONDS)
            case wire.Recall():
                self._recall(order)
            case wire.Signal():
                self._tell(order.key, order)
            case wire.SetTimeLimit():
                state.local_queue.set_time_limit(order)
                self._tell(order.key, order)
            case wire.SetPaused():
                self._set_paused(order)
            case wire.RetireRunners():
                self.runners.retire_group(order.group)
            case Neighbours():
                self._use.hear(order)
            case wire.Resize() | WarnTask():
                self.keepers.send(order.key, order)
            case wire.Input():
                if (want := state.input_wanted.get(order.key)) and want.offset == order.offset:
                    del state.input_wanted[order.key]
                    self.keepers.send(order.key, order)
            case wire.OpenTunnel():
                self.tunnels.open(order)
            case wire.Configure():
                state.limits = order

    def _accept(self, assign: wire.Assign) -> None:
        """Queue an assignment under its owner's account and start what can start, or fail it if there is no account."""
        state = self._state
        account, problem = None, ""
        try:
            if account := self._accounts.of(assign.owner):
                state.account_dirs.provide(account.uid, account.gid)
        except NoAccount as error:
            problem = str(error)
        except OSError as error:
            problem = f"cannot make a folder for its account: {error.strerror}"
        server = partial(server_for_tasks, state.transfers.server, assign.credential)
        state.collectors.accept(assign, account, state.journal.header.store_id or "", server)
        state.local_queue.assign(assign, account)
        if problem:
            state.fail_allocation(assign.allocation, f"{problem} (on worker {state.offer.name})")
        elif state.leaving and not assign.borrowed:
            state.give_up_backlog(assign.allocation)
        self.start(assign.allocation)

    def _recall(self, recall: wire.Recall) -> None:
        """Hand back the recalled attempts that still wait, and stop the running ones if the recall says so."""
        state = self._state
        returned, started = state.local_queue.recall(recall)
        state.outbox.returned += returned
        self._successors.withdraw_unwanted()
        if recall.stop:
            grace_seconds = state.limits.grace_seconds
            if recall.cause is Cause.DISK_FULL:  # the server has no space for their output, and would discard it
                grace_seconds = 0
                named = Spans(recall.spans)
                ended = [key for key in state.outbox.ends if key[0] == recall.assignment and key[1] in named]
                state.outbox.skip_output([*started, *ended])
            for key in started:
                self._tell(key, Stop(key, recall.cause, recall.detail, grace_seconds))
        state.on_news(0)

    def _set_paused(self, order: wire.SetPaused) -> None:
        """Freeze a running attempt or let it go on, and remember which for the next `Hello`."""
        state = self._state
        if order.paused and order.key in state.local_queue.running:
            state.paused.add(order.key)
        else:
            state.paused.discard(order.key)
        self._tell(order.key, order)

    def _tell(self, key: wire.Key, message: Stop | wire.Signal | wire.SetTimeLimit | wire.SetPaused) -> None:
        """Route a message about a running attempt to its runner if it is a call, and otherwise to its keeper."""
        if not self.calls.tell(key, message):
            self.keepers.send(key, message)

    def stop_all(self, detail: str, grace_seconds: float) -> None:
        """Stop every running attempt, and have each reported as dead for the reason in `detail`."""
        for key in self._state.local_queue.running:
            self._tell(key, Stop(key, Cause.DIED, detail, grace_seconds))

    def start_afresh(self, store_id: str) -> None:
        """Discard all results, because the server now has another store. Nothing may be running."""
        state = self._state
        for key in [key for key in state.journal.starts if key not in self.runners.by_key]:
            state.journal.drop(key)
        state.journal.set_header(store_id=store_id, whole=False)
        state.spool.delete_all_but(set())
        self.keepers.retire_idle(everyone=True)
        self.runners.retire_idle(everyone=True)
        state.outbox, state.local_queue = Outbox(state.spool), LocalQueue()

    def start(self, allocation: int) -> list[LocalAttempt]:
        """Start as many of an allocation's waiting attempts as it has free slots. Return those given to keepers.

        Unless the attempts are calls, this also writes the journal's pending lines, even if nothing starts.
        """
        state = self._state
        waiting = state.local_queue.waiting_for_a_start(allocation)
        if waiting and waiting[0].assign.kind == "call":
            self.calls.dispatch(allocation)
            return []
        starting = []
        if waiting and self.runners.make_space(waiting[0].assign):
            starting = state.local_queue.take_startable(allocation)
        elif waiting:
            self.calls.wait_for_runners(allocation)
        now = time.time()
        for attempt in starting:
            state.journal.note_start(Start(attempt.key, now, uid=attempt.uid))
        if not state.write_journal(starting):
            return []
        for attempt in starting:
            state.began[attempt.key] = time.monotonic()
            if attempt.assign.health is not None:
                self.services.adopt(attempt)
            self.keepers.launch(self._use.launch_for(attempt))
            if attempt.assign.kind == "replica":
                self.runners.adopt(attempt)
        return starting

    def _on_keeper_message(self, key: wire.Key, message: FromKeeper) -> None:
        """Handle what a keeper says about its attempt or runner: a start, output, a wish for input, or an end."""
        state = self._state
        runner = self.runners.by_key.get(key)
        start = state.journal.starts[key]
        if start.uid is not None and isinstance(message, Wrote | Finished):
            state.account_dirs[start.uid].collect_output(key)
        match message:
            case Finished(end, brief) if end:
                self._finish(end, brief)
                return
            case Finished():  # a successor did not begin, since the disk refused its start
                state.journal.close()  # for a rewrite, since the annex may end in a part of a line
                state.give_up_backlog()
                attempt = state.local_queue.finish(key)
                attempt.is_asked_back = True
                self._successors.take_back([attempt])
                self.start(attempt.assign.allocation)
                return
            case Declined():
                if state.local_queue.successor_of(key):
                    self._successors.take_back(state.local_queue.put_back_successors(key))
                    self.start(state.local_queue.running[key].assign.allocation)
                return
            case Preparing():
                state.note_stage(key, (runner or state.local_queue.running[key]).assign.job, message.words)
                return
            case Measured():
                state.meters[key].note(message)
                return
            case Launched():
                self._use.begin(key, message)
                state.journal.note_start(replace(start, pid=message.pid, start_ticks=message.start_ticks))
                state.journal.write()
                if runner:  # a replica has started only once it has loaded
                    runner.pid = message.pid
                    return
                state.outbox.started.append(
                    wire.Started(key, start.at, time.monotonic() - state.began[key], source=message.source)
                )
            case Wrote() if runner and not runner.is_replica:
                return
            case Wrote():
                state.outbox.wrote(key, message.output_bytes)
            case wire.WantInput():
                state.input_wanted[key] = message
                state.unsent_messages.append(message)
        self._report_soon(state.local_queue.running[key].assign.allocation)

    def _report_soon(self, allocation: int) -> None:
        """Ask for a report, after a delay that lets more news share its commit but does not drain the backlog."""
        self._state.on_news(min(self._state.local_queue.stock_seconds(allocation) / 2, _GATHER_SECONDS))

    def _on_keeper_death(self, key: wire.Key, fork_errno: int) -> None:
        """End the attempt of a keeper that has died, or that could not be forked if `fork_errno` is set."""
        state = self._state
        start = state.journal.starts[key]
        if fork_errno:
            detail = f"cannot start a process: {os.strerror(fork_errno)} (on worker {state.offer.name})"
            self._finish(wire.Ended(key, Cause.LAUNCH_FAILED, start.at, time.time(), 126, detail=detail))
            return
        if not self.keepers.supervised:
            recovery.kill_processes(state.journal, [start])
        state.account_dirs[start.uid].collect_output(key)
        self._finish(recovery.died(start, state.spool, "its keeper died"))

    def _finish(self, end: wire.Ended, brief: Brief | None = None) -> None:
        """Handle the end of a keeper's process tree, which was a command, a runner or a replica."""
        self._state.preparing.pop(end.key, None)
        self._use.end(end)
        if runner := self.runners.by_key.get(end.key):
            self.calls.runner_exited(runner, end)
        if end.key in self._state.local_queue.running:
            self._finish_attempt(end, brief)
        if runner:
            self.calls.retry_waiting()

    def _finish_attempt(self, end: wire.Ended, brief: Brief | None) -> None:
        """Record the end of a command or a replica, start the next attempt in its slot, and report the end."""
        state = self._state
        assign = state.local_queue.running[end.key].assign
        if end.exit_code and assign.gpus and state.hardware.gpus.any_is_lost(assign.gpus):
            state.give_up_backlog(assign.allocation)  # or all of it would fail before the server hears of the loss
        is_halted = state.local_queue.halt_if_failed(end)
        successor = self._successors.promote(end.key)
        state.local_queue.finish(end.key)
        state.journal.note_end(end, brief)
        if is_halted:
            self._successors.withdraw_unwanted()
            state.on_news(0)
        next_ones = [successor] if successor else self.start(assign.allocation)
        self._successors.note_end(end, next_ones[0] if next_ones and assign.kind == "command" else None)
        state.report_end(end, self._successors.unread_seconds(successor))
        state.input_wanted.pop(end.key, None)
        state.paused.discard(end.key)
        if assign.gpus:  # or the memory that it has just freed would look like an outside program's
            state.load_is_stale = True
        self._report_soon(assign.allocation)
