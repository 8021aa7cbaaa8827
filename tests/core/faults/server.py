"""The commit loop on virtual time, around the real core."""

from functools import partial

from taskyard.core import membership, stepping
from taskyard.model import wire
from taskyard.model.errors import TaskyardError
from taskyard.model.records import Changes


class Server:
    def __init__(self, world, store):
        self.world, self.store = world, store
        self.up = False
        self.life = 0
        self.links = {}
        self.open_links = []

    def start(self):
        if not self.up:
            self.up, self.inbox, self.busy, self.wake_at = True, [], False, None
            self.began = self.world.time.now
            self.yard = stepping.restore(self.store.snapshot(), 0.0)
            self._wake(0)

    def crash(self):
        self.up, self.life, self.links = False, self.life + 1, {}
        while self.open_links:
            self.open_links.pop().close("server")

    def request(self, handler, on_answer=None):
        """`on_answer` hears the result once it is committed, and may never hear."""
        if self.up:
            self.inbox.append((handler, on_answer))
            self._wake(0)

    def receive(self, link, message):
        if not self.up:
            link.close("server")
        elif isinstance(message, wire.Report):
            self.request(partial(self._report, link, message))
        elif not link.greeted:
            link.greeted = True
            self.open_links.append(link)
            self.request(partial(self._join, link, message))

    def link_closed(self, link):
        self.request(partial(self._leave, link))

    def _worker(self, link):
        worker = self.yard.ledger.workers.get(link.machine.offer.name)
        return worker if worker and worker.connected and self.links.get(worker.name) is link else None

    def _join(self, link, hello):
        name = hello.offer.name
        if link.open_at["server"] and link.machine.link is link:  # a socket that was closed delivers nothing more
            membership.join(self.yard, hello, wire.Welcome("store"))
            earlier, self.links[name] = self.links.get(name), link
            if earlier:
                earlier.close("server")

    def _report(self, link, report):
        if worker := self._worker(link):
            self.yard.send(worker, wire.Ack(report.number))
            membership.report(self.yard, worker, report)

    def _leave(self, link):
        if worker := self._worker(link):
            membership.disconnect(self.yard, worker)

    def _wake(self, seconds):
        at = self.world.time.now + seconds
        if not self.busy and (self.wake_at is None or at < self.wake_at):
            self.wake_at = at
            self.world.time.after(seconds, self._turn, self.life, at)

    def _turn(self, life, at):
        if life != self.life or self.busy or at != self.wake_at:
            return
        self.busy, self.wake_at = True, None
        events, self.inbox = self.inbox, []
        stepping.advance(self.yard, self.world.time.now - self.began)
        answers = []
        for handler, on_answer in events:
            try:
                answers.append((on_answer, handler()))
            except TaskyardError:
                continue
        held = self.world.promises.held(self.yard)
        effects = stepping.step(self.yard)
        if effects.changes == Changes():
            self._speak(effects, answers)
            return
        self.world.promises.after_step(self.yard, held, effects.changes)
        self.world.time.after(self.world.random.uniform(0.0005, 0.005), self._commit, life, effects, answers)

    def _commit(self, life, effects, answers):
        world = self.world
        if life != self.life:
            return
        failed = world.chance("failed commit")
        if not failed or world.random.random() < 0.3:  # a commit that reports failure may be on disk all the same
            self.store.commit(effects.changes)
            world.promises.committed(effects.changes)
        if failed:
            self.crash()
            self.start()
        else:
            self._speak(effects, answers)

    def _speak(self, effects, answers):
        for name, message in effects.messages:
            if link := self.links.get(name):
                link.send("worker", message)
        for name in effects.hang_ups:
            worker = self.yard.ledger.workers.get(name)
            if not (worker and worker.connected) and (link := self.links.pop(name, None)):
                link.close("server")
        for on_answer, result in answers:
            if on_answer:
                on_answer(result)
        self.busy = False
        due = self.yard.timers.next_at()
        if self.inbox or due is not None:
            self._wake(0 if self.inbox else max(due - (self.world.time.now - self.began), 0) + 1e-6)
