"""What the agent knows about its attempts, and the steps that record a change and queue it for the server.

The agent's parts depend on each other in one direction: `Agent` uses `TaskManager`, which uses `CallDispatcher`, which
uses `RunnerPool`. All of them share one `WorkerState`, which starts no process and uses none of them.
"""

import logging
import time
from collections.abc import Callable

from msgspec.structs import replace

from taskyard.model.messages import wire
from taskyard.model.states import Cause
from taskyard.worker.agent import connection
from taskyard.worker.agent.collectors import Collectors
from taskyard.worker.agent.local_queue import LocalAttempt, LocalQueue, as_returned
from taskyard.worker.agent.outbox import Outbox
from taskyard.worker.agent.round_trip import RoundTrip
from taskyard.worker.agent.transfers import Transfers
from taskyard.worker.agent.use.meter import Meter
from taskyard.worker.disk import recovery
from taskyard.worker.disk.account_dirs import AccountDirs
from taskyard.worker.disk.brief_output import OutputReader
from taskyard.worker.disk.journal import Journal, Start
from taskyard.worker.host import tree
from taskyard.worker.host.hardware import Hardware
from taskyard.worker.keeper.messages import Launch
from taskyard.worker.options import WorkerOptions

log = logging.getLogger("taskyard")
_STAGE_SECONDS = 0.05  # so that the quick stages of many keepers share one report


class WorkerState:
    """The worker's attempts: in its local queue, in its journal, and in its outbox for the server."""

    def __init__(self, options: WorkerOptions, hardware: Hardware, on_news: Callable[[float], None]) -> None:
        """Recover what an earlier agent left, and queue the results that it had not delivered."""
        self.options = options
        self.hardware = hardware
        self.offer = hardware.offer  # the worker's name and resources, as they were at its start
        self.on_news = on_news  # asks for a report to the server, within the given number of seconds
        self.limits = wire.Configure(heartbeat_seconds=2.0, grace_seconds=10.0, min_free_disk_bytes=0)  # the server's
        self.local_queue = LocalQueue()  # the attempts that wait or run
        self.began: dict[wire.Key, float] = {}  # the monotonic start of each attempt that counts as started
        self.paused: set[wire.Key] = set()  # the running attempts that are frozen
        self.preparing: dict[wire.Key, tuple[int, str]] = {}  # the job and stage of each keeper that is building
        self.meters: dict[wire.Key, Meter] = {}  # of the commands, replicas and runners that have lasted a moment
        self.round_trip = RoundTrip()  # how long the server takes to acknowledge an end
        self.leaving = False  # the worker takes no more work, and exits once its tasks have ended
        self.load_is_stale = False  # the next report must carry a new measurement of the machine
        self.can_write = True  # false while the disk refuses the journal
        self.input_wanted: dict[wire.Key, wire.WantInput] = {}  # unanswered requests for stdin, repeated on a new link
        self.unsent_messages: list[wire.FromWorker] = []  # to send beside the reports

        self.journal = Journal(options.journal, tree.boot_id())  # starts and ends, for the agent after a crash
        self.spool = OutputReader(options.spool, self.journal.briefs)  # output that the server has not committed
        self.account_dirs = AccountDirs(options)  # where each account's tasks leave their files
        recovery.recover(self.journal, self.spool, self.account_dirs)
        self.journal.write()

        self.outbox = Outbox(self.spool)  # what the server has yet to hear or to acknowledge
        results = {name for end in self.journal.ends.values() for name in end.blobs}
        self.transfers = Transfers(options, connection.keyed_endpoint(options), results)  # moves large values
        for end in self.journal.ends.values():
            self.outbox.recovered(end)
            self._send_value(end)
        self.collectors = Collectors(options, lambda: self.local_queue, self._on_files_delivered)  # of work folders
        if self.collectors.recover(list(self.journal.ends.values())):
            self.outbox.awaiting_files.update(self.journal.ends)

    def _on_files_delivered(self, end: wire.Ended) -> None:
        """Allow an end to be reported. If its delivery has failed it, first save that for the agent after a crash."""
        if end.cause is Cause.DISK_FULL:
            self.journal.close()  # for a rewrite, since only an attempt's first end counts
            self.write_journal([])
        self.outbox.files_delivered(end.key)
        self.on_news(0)

    def running(self) -> list[wire.Started]:
        """List the attempts that count as started, for the Hello of a new link."""
        now = time.monotonic()
        return [wire.Started(key, self.journal.starts[key].at, now - began) for key, began in self.began.items()]

    def launch_for(self, attempt: LocalAttempt) -> Launch:
        """Build the message that tells a keeper to run this attempt or, for a call, to start a runner for it."""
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
            device_variables=self.hardware.gpus.variables(assign.gpus),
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
            halts_on_failure=assign.halts_on_failure or bool(assign.gpus),  # whose loss would fail every successor
        )

    def write_journal(self, starting: list[LocalAttempt]) -> bool:
        """Write the journal, and return whether that worked.

        If the disk refuses, the attempts in `starting` and every backlog are handed back to the server.
        """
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
        """Tell the server that a long call or a loaded replica has started, at the monotonic time `began` if given."""
        began = self.began[key] = began or self.began[key]
        self.outbox.started.append(wire.Started(key, self.journal.starts[key].at, time.monotonic() - began))
        self.on_news(0)

    def note_stage(self, key: wire.Key, job: int, words: str) -> None:
        """Record what a keeper is making ready, for `why`. When that is over, its attempt's time counts from then."""
        self.preparing[key] = job, words
        if not words:
            del self.preparing[key]
            self.journal.note_start(replace(self.journal.starts[key], at=time.time()))
            if key in self.began:
                self.began[key] = time.monotonic()
        self.load_is_stale = True
        self.on_news(_STAGE_SECONDS)

    def reply(self, message: wire.FromWorker) -> None:
        """Queue a message for the server that need not survive a broken link."""
        self.unsent_messages.append(message)
        self.on_news(0)

    def end_calls(self, ends: list[wire.Ended], unstarted: list[LocalAttempt]) -> None:
        """Journal and report the ends of attempts that had no keeper of their own, and hand back those `unstarted`."""
        for end in ends:
            self.journal.note_start(Start(end.key, end.started_at or 0, count=end.count))
            self.journal.note_end(end)
            self.report_end(end)
        for attempt in unstarted[:1]:  # it may have been announced just before its runner declined it
            self.began.pop(attempt.key, None)
        self.outbox.returned += as_returned(unstarted)
        self.write_journal([])
        self.on_news(0)

    def report_end(self, end: wire.Ended, age_seconds: float = 0.0) -> None:
        """Queue an attempt's end for the server, and begin to upload its large result if it has one."""
        self.outbox.ended(end)
        if self.collectors.holds_back(end):
            self.outbox.awaiting_files.add(end.key)
        self.round_trip.ended(time.monotonic() - age_seconds)
        self.began.pop(end.key, None)
        self._send_value(end)

    def _send_value(self, end: wire.Ended) -> None:
        """Upload an end's large result, and keep the end out of reports until that is done."""

        def then() -> None:
            self.outbox.let_go(end.key)
            self.on_news(0)

        for name in end.blobs:
            self.outbox.held_back.add(end.key)
            self.transfers.send(name, then)

    def fail_allocation(self, allocation: int, detail: str) -> None:
        """Fail all of an allocation's waiting attempts as impossible to launch, for the reason in `detail`."""
        now = time.time()
        keys = [attempt.key for attempt in self.local_queue.take_backlog(allocation)]
        self.end_calls([wire.Ended(key, Cause.LAUNCH_FAILED, now, now, 126, detail=detail) for key in keys], [])

    def give_up_backlog(self, allocation: int | None = None) -> None:
        """Hand the waiting attempts of one allocation, or of all, back to the server."""
        if allocation is None:
            self.outbox.returned += self.local_queue.give_up_backlog()
        else:
            self.outbox.returned += as_returned(self.local_queue.take_backlog(allocation))
        self.on_news(0)
