"""The commit loop on virtual time, around the real core."""

from functools import partial

from msgspec.structs import replace

from taskyard.core.lifecycle import internal_errors, membership
from taskyard.core.scheduling import stepping
from taskyard.model import wire
from taskyard.model.errors import TaskyardError
from taskyard.model.records import Changes
from tests.core import driving


class Server:
    def __init__(self, world, store):
        self.world, self.store = world, store
        self.up = False
        self.life = 0
        self.links = {}
        self.open_links = []
        self.depths = {}  # by job: how many tasks there are above it
        self._submitted, self._unsaved = {}, {}  # jobs, by the key of their request

    def start(self):
        if not self.up:
            self.up, self.inbox, self.busy, self.wake_at = True, [], False, None
            self.began, self._unsaved, self._culprits = self.world.time.now, {}, None
            self.cluster = stepping.restore(self.store.snapshot(), 0.0)
            self._wake(0)

    def crash(self):
        self.up, self.life, self.links = False, self.life + 1, {}
        while self.open_links:
            self.open_links.pop().close("server")

    def meet_a_bug(self, culprits):
        """Begin the next turn by rebuilding the core with these jobs failed, while the workers stay connected."""
        if self.up:
            self._culprits = culprits
            self._wake(0)

    def request(self, handler, on_answer=None, on_refusal=None):
        """`on_answer` hears the result once it is committed, and may never hear."""
        if self.up:
            self.inbox.append((handler, on_answer, on_refusal))
            self._wake(0)

    def submit(self, key, options, submitter=None):
        """Take a job in, during a turn. Requests with the same key make one job."""
        if (job := self.job_of(key)) is None:
            last = self.cluster.last_job
            job = self._unsaved[key] = driving.submit(self.cluster, self.store, submitter=submitter, **options)
            if job > last:
                self.depths[job] = self.depths.get(submitter, 0) + 1 if submitter else 0
        return job

    def job_of(self, key):
        return self._unsaved.get(key) or self._submitted.get(key)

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
        worker = self.cluster.ledger.workers.get(link.machine.offer.name)
        return worker if worker and worker.connected and self.links.get(worker.name) is link else None

    def _join(self, link, hello):
        name, machine = hello.offer.name, link.machine
        if link.open_at["server"] and machine.link is link:  # a socket that was closed delivers nothing more
            hello = replace(hello, life_left_seconds=machine.life_left_seconds())
            worker = membership.join(self.cluster, hello, wire.Welcome("store"), machine.ownership)
            worker.outdated = machine.is_outdated
            earlier, self.links[name] = self.links.get(name), link
            if earlier:
                earlier.close("server")

    def _report(self, link, report):
        if worker := self._worker(link):
            self.cluster.send(worker, wire.Ack(report.number))
            membership.report(self.cluster, worker, report)
            if worker.outdated and all(
                allocation.group.job.config.replicas for allocation in worker.allocations.values()
            ):
                self.world.time.after(0.1, link.machine.finish_upgrade)

    def _leave(self, link):
        if worker := self._worker(link):
            membership.disconnect(self.cluster, worker)

    def _wake(self, seconds):
        at = self.world.time.now + seconds
        if not self.busy and (self.wake_at is None or at < self.wake_at):
            self.wake_at = at
            self.world.time.after(seconds, self._turn, self.life, at)

    def _turn(self, life, at):
        if life != self.life or self.busy or at != self.wake_at:
            return
        self.busy, self.wake_at = True, None
        world, now, events = self.world, self.world.time.now - self.began, []
        if self._culprits is None:
            events, self.inbox = self.inbox, []
        else:
            self._rebuild(now)
        world.progress.note_turn(events)
        stepping.advance(self.cluster, now)
        answers = []
        for handler, on_answer, on_refusal in events:
            try:
                answers.append((on_answer, handler()))
            except TaskyardError as refusal:
                answers.append((on_refusal, refusal))
        before = world.promises.before_step(self.cluster)
        effects = stepping.step(self.cluster)
        if effects.changes == Changes():
            self._save_keys()
            self._speak(effects, answers)
            return
        world.promises.after_step(self.cluster, before, effects)
        world.time.after(world.random.uniform(0.0005, 0.005), self._commit, life, effects, answers)

    def _rebuild(self, now):
        errors, self._culprits = dict.fromkeys(self._culprits, "a made-up bug"), None
        self.world.promises.aborted.update(errors)
        connected = [worker for worker in self.cluster.ledger.workers.values() if worker.connected]
        self.cluster = internal_errors.rebuild(self.store.snapshot(), now, errors, connected)

    def _commit(self, life, effects, answers):
        world = self.world
        if life != self.life:
            return
        failed = world.chance("failed commit")
        if not failed or world.random.random() < 0.3:  # a commit that reports failure may be on disk all the same
            self.store.commit(effects.changes)
            self._save_keys()
            world.committed(effects)
        if failed:
            self.crash()
            self.start()
        else:
            self._speak(effects, answers)

    def _save_keys(self):
        self._submitted.update(self._unsaved)
        self._unsaved.clear()

    def _speak(self, effects, answers):
        for name, message in effects.messages:
            if link := self.links.get(name):
                link.send("worker", message)
        for name in effects.hang_ups:
            worker = self.cluster.ledger.workers.get(name)
            if not (worker and worker.connected) and (link := self.links.pop(name, None)):
                link.close("server")
        for on_answer, result in answers:
            if on_answer:
                on_answer(result)
        self.busy = False
        due = self.cluster.timers.next_at()
        if self.inbox or self._culprits is not None:
            self._wake(0)
        elif due is not None:
            self._wake(max(due - (self.world.time.now - self.began), 0) + 1e-6)
