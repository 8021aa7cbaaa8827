"""A worker on virtual time: the real `Holdings` and `Outbox`, with made-up processes and a journal in a dict."""

from types import SimpleNamespace

from taskyard.model import wire
from taskyard.model.resources import Load
from taskyard.model.states import Cause
from taskyard.worker.holdings import Holdings
from taskyard.worker.outbox import Outbox
from tests.core.faults.network import Link


class Machine:
    def __init__(self, world, offer):
        self.world, self.offer = world, offer
        self.boots, self.journal_whole = 0, True
        self.journal = {}  # each attempt's end, or None while it has only a start
        self.load = Load(world.random.uniform(5, 60), 2**40)
        self.alive = False
        self.cut_off_until = 0.0
        self.life = 0  # what was scheduled in an earlier life does nothing

    def _later(self, seconds, action, *arguments):
        life = self.life
        self.world.time.after(seconds, lambda: self.life == life and action(*arguments))

    def start(self):
        if self.alive:
            return
        self.alive, self.link, self.attached, self.flush_due = True, None, False, False
        self.holdings, self.outbox = Holdings(), Outbox(SimpleNamespace(delete=lambda key: None))
        self.limits = wire.Configure(1.0, 1.0, 0)
        self.stopping = {}
        for key, end in self.journal.items():
            self.journal[key] = end or wire.Ended(key, Cause.DIED, 0.0, self.world.time.now)
            self.outbox.recovered(self.journal[key])
        self._connect()
        self._beat()

    def crash(self, reboot):
        if self.alive:
            self.alive, self.life = False, self.life + 1
            for held in self.holdings.running.values():
                self.world.promises.process_ended(self, held, None)
            if self.link:
                self.link.swallowing |= reboot
                self.link.close("worker")
        if reboot:  # the journal is not synced, so any of its latest lines may be gone
            self.boots, self.journal_whole = self.boots + 1, False
            keys = list(self.journal)
            for key in keys[self.world.random.randint(0, len(keys)) :]:
                del self.journal[key]

    def _connect(self):
        if not self.world.server.up or self.world.time.now < self.cut_off_until:
            self._later(0.5, self._connect)
            return
        self.link, self.attached = Link(self.world, self), False
        self.outbox.reset()
        hello = wire.Hello(
            offer=self.offer,
            load=self.load,
            journal_id=self.offer.name,
            journal_whole=self.journal_whole,
            boot_id=f"{self.offer.host}-{self.boots}",
            store_id=None,
            running=[wire.Started(key, 0.0) for key in self.holdings.running],
            ended=list(self.outbox.ends),
        )
        self.link.send("server", hello)
        self._later(5, lambda link=self.link: link is self.link and not self.attached and link.close("worker"))

    def link_closed(self, link):
        if self.alive and link is self.link:
            self.link, self.attached = None, False
            self.holdings.give_up_backlog()
            self._later(self.world.random.uniform(0.01, 0.5), self._connect)

    def receive(self, link, order):
        match order:
            case wire.Welcome():
                self.attached = self.journal_whole = True
            case wire.Configure():
                self.limits = order
            case wire.Assign():
                self.holdings.assign(order)
                self._launch(order.lane)
            case wire.Ack():
                for key in self.outbox.acknowledge(order.number):
                    del self.journal[key]
            case wire.Recall():
                returned, started = self.holdings.recall(order)
                self.outbox.returned += returned
                for key in started if order.stop else ():
                    if self.stopping.setdefault(key, order.cause) is order.cause:
                        self._later(self.world.random.uniform(0, self.limits.grace_seconds), self._end, key, 0.0, 143)
        self._flush_in(0)

    def _launch(self, lane):
        for held in self.holdings.take_startable(lane):
            self.journal[held.key] = None
            self.world.promises.process_began(self, held)
            seconds, exit_code = self.world.behaviour(held)
            if seconds > (limit := held.assign.time_limit_seconds or seconds):
                self._later(limit, self.stopping.setdefault, held.key, Cause.TIME_LIMIT)
            self._later(min(seconds, limit + 1e-6), self._end, held.key, min(seconds, limit), exit_code)
            if seconds > 0.01:
                self._later(0.01, self._announce, held.key)

    def _announce(self, key):
        if key in self.holdings.running:
            self.outbox.started.append(wire.Started(key, self.world.time.now, 0.01))
            self._flush_in(0)

    def _end(self, key, seconds, exit_code):
        if key not in self.holdings.running:
            return
        held, now = self.holdings.finish(key), self.world.time.now
        end = wire.Ended(key, self.stopping.pop(key, Cause.EXITED), now - seconds, now, exit_code, seconds=seconds)
        self.world.promises.process_ended(self, held, end)
        self.journal[key] = end
        self.outbox.ended(end)
        self._launch(held.assign.lane)
        self._flush_in(min(self.holdings.stock_seconds(held.assign.lane) / 2, 0.01))

    def _flush_in(self, seconds):
        if self.attached and not self.flush_due and self.outbox.has_news:
            self.flush_due = True
            self._later(seconds, self._flush)

    def _flush(self, beat=False):
        self.flush_due &= beat
        if self.attached and (beat or self.outbox.has_news):
            report = self.outbox.take_report()
            report.round_trip_seconds = 0.012
            report.load = self.load if beat else None
            self.link.send("server", report)

    def _beat(self):
        self._flush(beat=True)
        self._later(self.limits.heartbeat_seconds, self._beat)
