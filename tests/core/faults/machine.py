"""A worker on virtual time: the real `Holdings` and `Outbox`, with made-up processes and a journal in a dict."""

from dataclasses import dataclass
from types import SimpleNamespace

from taskyard.model.messages import wire
from taskyard.model.records import ANYONES
from taskyard.model.resources import Load
from taskyard.model.states import Cause
from taskyard.worker.agent.local_queue import LocalAttempt, LocalQueue, as_returned
from taskyard.worker.agent.outbox import Outbox
from tests.core.faults.network import Link


@dataclass(eq=False)
class Process:
    """A command, a call or a replica that is running."""

    machine: "Machine"
    held: LocalAttempt
    began: float
    exit_code: int = 0
    is_done: bool = False  # with its own work; a replica has then loaded
    stopping: Cause | None = None
    is_paused: bool = False
    client: object = None  # the executor that it has made

    @property
    def task(self):
        return self.held.assign.job, self.held.key[1]

    @property
    def is_at_rest(self):
        """Whether it is a loaded replica, or a task that only waits for its calls."""
        return self.is_done and not (self.stopping or self.is_paused)


class Machine:
    ownership = ANYONES

    def __init__(self, world, offer):
        self.world, self.offer = world, offer
        self.boots, self.journal_whole, self.journal_id, self.store_id = 0, True, offer.name, None
        self.journal = {}  # each attempt's end, or None while it has only a start
        self.load = Load(world.random.uniform(5, 60), 2**40)
        self.processes = {}
        self.alive = self.is_outdated = self.is_leaving = False
        self.defect = None  # "launch" or "exit": how it fails the tasks of some jobs
        self.cut_off_until = 0.0
        self.incarnation = 0  # what was scheduled before a restart does nothing

    def _later(self, seconds, action, *arguments):
        incarnation = self.incarnation
        self.world.time.after(seconds, lambda: self.incarnation == incarnation and action(*arguments))

    def start(self):
        if self.alive:
            return
        self.alive, self.link, self.attached, self.flush_due = True, None, False, False
        self.local_queue, self.outbox = LocalQueue(), Outbox(SimpleNamespace(delete=lambda key: None))
        self.limits = wire.Configure(1.0, 1.0, 0)
        self.awaiting_replicas = {}  # allocations
        for key, end in self.journal.items():
            self.journal[key] = end or wire.Ended(key, Cause.DIED, 0.0, self.world.time.now)
            self.outbox.recovered(self.journal[key])
        self._connect()
        self._beat()

    def crash(self, reboot):
        if self.alive:
            self.alive = self.is_outdated = self.is_leaving = False
            self.incarnation += 1
            while self.processes:
                self.world.programs.ended(self.processes.popitem()[1], None)
            if self.link:
                self.link.swallowing |= reboot
                self.link.close("worker")
        if reboot:  # the journal is not synced, so any of its latest lines may be gone
            self.boots, self.journal_whole = self.boots + 1, False
            keys = list(self.journal)
            for key in keys[self.world.random.randint(0, len(keys)) :]:
                del self.journal[key]

    def finish_upgrade(self):
        if self.is_outdated:
            self.crash(reboot=False)
            self.start()

    def life_left_seconds(self):
        return 0.0

    def _connect(self):
        if not self.world.server.up or self.world.time.now < self.cut_off_until:
            self._later(0.5, self._connect)
            return
        self.link, self.attached = Link(self.world, self), False
        self.outbox.reset()
        self.link.send("server", self.hello())
        self._later(5, lambda link=self.link: link is self.link and not self.attached and link.close("worker"))

    def hello(self):
        return wire.Hello(
            offer=self.offer,
            load=self.load,
            journal_id=self.journal_id,
            journal_whole=self.journal_whole,
            boot_id=f"{self.offer.host}-{self.boots}",
            store_id=self.store_id,
            running=[wire.Started(key, 0.0) for key in self.processes],
            ended=list(self.outbox.ends),
            paused=[key for key, process in self.processes.items() if process.is_paused],
            leaving=self.is_leaving or self.is_outdated,
            last_assignment=self.local_queue.last_assignment,
        )

    def link_closed(self, link):
        if self.alive and link is self.link:
            self.link, self.attached = None, False
            self.local_queue.give_up_backlog()
            self._later(self.world.random.uniform(0.01, 0.5), self._connect)

    def receive(self, link, order):
        match order:
            case wire.Welcome():
                self.attached = self.journal_whole = True
                self.store_id = order.store_id
            case wire.Configure():
                self.limits = order
            case wire.Assign():
                self.local_queue.assign(order)
                self._launch(order.allocation)
            case wire.Ack():
                for key in (ended := self.outbox.acknowledge(order.number)):
                    del self.journal[key]
                for allocation in self.local_queue.acknowledge(ended):
                    self._launch(allocation)
            case wire.Recall():
                returned, started = self.local_queue.recall(order)
                self.outbox.returned += returned
                for key in started if order.stop else ():
                    self._stop(
                        self.processes[key], order.cause, self.world.random.uniform(0, self.limits.grace_seconds)
                    )
            case wire.SetPaused() if process := self.processes.get(order.key):
                process.is_paused = order.paused
                self.exit_if_done(process)
            case wire.SetTimeLimit() if not self.is_outdated:
                self.local_queue.set_time_limit(order)
                if process := self.processes.get(order.key):
                    self._watch_limit(process)
        self._flush_in(0)

    def _launch(self, allocation):
        while waiting := self.local_queue.waiting_for_a_start(allocation):
            assign = waiting[0].assign
            if self._hands_back(assign):
                self.outbox.returned += as_returned(self.local_queue.take_backlog(allocation))
            elif assign.replica and (not self.processes[assign.replica].is_at_rest or self._call_in(assign.replica)):
                self.awaiting_replicas[allocation] = None
                return
            else:
                for held in self.local_queue.take_startable(allocation):
                    self._begin(held)

    def _hands_back(self, assign):
        if not self.load.free_disk_bytes or (self.is_leaving and not assign.borrowed):
            return True
        has_lost_replica = assign.replica and assign.replica not in self.processes
        return has_lost_replica or self.world.programs.is_handed_back(assign.job)

    def _call_in(self, replica):
        return next((each for each in self.processes.values() if each.held.assign.replica == replica), None)

    def _launch_calls(self):
        allocations, self.awaiting_replicas = self.awaiting_replicas, {}
        for allocation in allocations:
            self._launch(allocation)
        self._flush_in(0)

    def _begin(self, held):
        now, programs = self.world.time.now, self.world.programs
        if not programs.can_launch(self, held.assign):
            self._record(wire.Ended(held.key, Cause.LAUNCH_FAILED, now, now, 126))
            return
        self.journal[held.key] = None
        process = self.processes[held.key] = Process(self, held, now)
        seconds = programs.began(process)
        self._later(seconds, self._finish_work, process)
        self._watch_limit(process)
        if held.assign.kind != "replica" and (seconds > 0.01 or process.client or held.assign.health is not None):
            self._later(0.01, self._announce, process)

    def _is_running(self, process):
        return self.processes.get(process.held.key) is process

    def _announce(self, process):
        if self._is_running(process):
            now = self.world.time.now
            self.outbox.started.append(wire.Started(process.held.key, now, now - process.began))
            self._flush_in(0)

    def _watch_limit(self, process):
        if not (limit := process.held.time_limit_seconds) or not self._is_running(process):
            return
        if (left := process.began + limit - self.world.time.now) > 0:
            self._later(left + 1e-6, self._watch_limit, process)
        else:
            self._stop(process, Cause.TIME_LIMIT, 0)

    def _stop(self, process, cause, seconds):
        """A call is stopped by stopping its runner, so its replica goes with it."""
        process = self.processes.get(process.held.assign.replica, process)
        if not process.stopping:
            process.stopping, process.exit_code = cause, 143
            self._later(seconds, self.end, process)

    def _finish_work(self, process):
        process.is_done = True
        if process.held.assign.kind == "replica" and not process.exit_code:
            self._announce(process)
            self._launch_calls()
        else:
            self.exit_if_done(process)

    def exit_if_done(self, process):
        if process.held.assign.health is not None and not process.exit_code:  # a service, which stays
            return
        if process.is_paused:
            return
        if process.is_done and not process.stopping and not (process.client and process.client.alive):
            self.end(process)

    def end(self, process):
        if not self._is_running(process):
            return
        key, allocation, now = process.held.key, process.held.assign.allocation, self.world.time.now
        cause = process.stopping or Cause.EXITED
        del self.processes[key]
        if call := self._call_in(key):
            call.stopping, call.exit_code = Cause.DIED if cause is Cause.RETIRED else cause, process.exit_code
            self.end(call)
        end = wire.Ended(key, cause, process.began, now, process.exit_code, seconds=now - process.began)
        end = self.world.graphs.with_result(process, end)
        self.world.programs.ended(process, end)
        self._record(end)
        self._launch(allocation)
        self._flush_in(min(self.local_queue.stock_seconds(allocation) / 2, 0.01))
        self._launch_calls()

    def _record(self, end):
        self.local_queue.halt_if_failed(end)
        self.local_queue.finish(end.key)
        self.journal[end.key] = end
        self.outbox.ended(end)

    def _flush_in(self, seconds):
        if self.attached and not self.flush_due and self.outbox.has_news:
            self.flush_due = True
            self._later(seconds, self._flush)

    def _flush(self, beat=False):
        self.flush_due &= beat
        if self.attached and (beat or self.outbox.has_news):
            report = self.outbox.take_report()
            report.round_trip_seconds = 0.012
            report.load, report.leaving = self.load if beat or report.returned else None, self.is_leaving
            self.link.send("server", report)

    def _beat(self):
        self._flush(beat=True)
        self._later(self.limits.heartbeat_seconds, self._beat)
        if self.is_leaving and all(each.held.assign.kind == "replica" for each in self.processes.values()):
            self._leave()

    def _leave(self):
        """Retire the replicas. Once the server has every result, say goodbye, and be started again a little later."""
        for process in self.processes.values():
            self._stop(process, Cause.RETIRED, 0)
        if self.attached and not (self.processes or self.outbox.ends):
            report = self.outbox.take_report()
            report.leaving = report.gone = True
            self.link.send("server", report)
            self.crash(reboot=False)
            self.world.time.after(1, self.start)
