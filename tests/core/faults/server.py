"""The commit loop on virtual time, around the real scheduler."""

from functools import partial

from msgspec.structs import replace

from taskyard.core.scheduler import Scheduler, events
from taskyard.model.errors import TaskyardError
from taskyard.model.messages import wire
from taskyard.model.records import Changes
from taskyard.model.states import WorkerState
from tests.core import driving


class Server:
    """Plays the server: it turns messages and requests into events, commits each turn, and can crash."""

    def __init__(self, world, store):
        self.world, self.store = world, store
        self.up = False
        self.incarnation = 0
        self.links = {}
        self.open_links = []
        self.depths = {}  # by job: how many tasks there are above it
        self._submitted, self._unsaved = {}, {}  # jobs, by the key of their request

    @property
    def cluster(self):
        """The scheduler's state, which the checks read. Only events may change it."""
        return self.scheduler._cluster

    def start(self):
        if not self.up:
            self.up, self.inbox, self.busy, self.wake_at = True, [], False, None
            self.began, self._unsaved, self._culprits = self.world.time.now, {}, None
            self.scheduler = Scheduler(self.store.snapshot(), 0.0, loader=driving.loader(self.store))
            self._wake(0)

    def crash(self):
        self.up, self.incarnation, self.links = False, self.incarnation + 1, {}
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

    def send(self, event, on_answer=None):
        """Give the scheduler an event in the next turn."""
        self.request(lambda: self.scheduler.handle(event), on_answer)

    def submit(self, key, options, submitter=None):
        """Take a job in, during a turn. Requests with the same key make one job."""
        if (job := self.job_of(key)) is None:
            event = driving.submission(self.scheduler.jobs, self.store, submitter=submitter, **options)
            job, is_new = self.scheduler.handle(event)
            self._unsaved[key] = job
            if is_new:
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

    def _is_attached(self, link):
        name = link.machine.offer.name
        return self.scheduler.workers.is_connected(name) and self.links.get(name) is link

    def _join(self, link, hello):
        name, machine = hello.offer.name, link.machine
        if link.open_at["server"] and machine.link is link:  # a socket that was closed delivers nothing more
            hello = replace(hello, life_left_seconds=machine.life_left_seconds())
            self.scheduler.handle(
                events.WorkerHello(hello, wire.Welcome("store"), machine.ownership, machine.is_outdated)
            )
            earlier, self.links[name] = self.links.get(name), link
            if earlier:
                earlier.close("server")

    def _report(self, link, report):
        name, workers = link.machine.offer.name, self.scheduler.workers
        if self._is_attached(link):
            is_outdated = workers[name].state is WorkerState.UPGRADING
            self.scheduler.handle(events.AcknowledgeReports(name, report.number))
            self.scheduler.handle(events.WorkerReport(name, report))
            if is_outdated and not (name in workers and workers.has_tasks(name)):
                self.world.time.after(0.1, link.machine.finish_upgrade)

    def _leave(self, link):
        if self._is_attached(link):
            self.scheduler.handle(events.WorkerDisconnected(link.machine.offer.name))

    def _wake(self, seconds):
        at = self.world.time.now + seconds
        if not self.busy and (self.wake_at is None or at < self.wake_at):
            self.wake_at = at
            self.world.time.after(seconds, self._turn, self.incarnation, at)

    def _turn(self, incarnation, at):
        if incarnation != self.incarnation or self.busy or at != self.wake_at:
            return
        self.busy, self.wake_at = True, None
        world, now, actions = self.world, self.world.time.now - self.began, []
        if self._culprits is None:
            actions, self.inbox = self.inbox, []
        else:
            self._rebuild(now)
        world.progress.note_turn(actions)
        self.scheduler.advance(now)
        world.wall_clock.report_to(self.scheduler)
        answers = []
        for handler, on_answer, on_refusal in actions:
            try:
                answers.append((on_answer, handler()))
            except TaskyardError as refusal:
                answers.append((on_refusal, refusal))
        before = world.promises.before_step(self.cluster)
        effects = self.scheduler.step()
        world.idle_gpus.check(self.cluster, effects)
        world.calendar.check(self.cluster, effects)
        if effects.changes == Changes():
            self._save_keys()
            self._announce(effects, answers)
            return
        world.promises.after_step(self.cluster, before, effects)
        world.time.after(world.random.uniform(0.0005, 0.005), self._commit, incarnation, effects, answers)

    def _rebuild(self, now):
        errors, self._culprits = dict.fromkeys(self._culprits, "a made-up bug"), None
        self.world.promises.aborted.update(errors)
        self.scheduler = Scheduler(
            self.store.snapshot(),
            now,
            loader=driving.loader(self.store),
            failed_jobs=errors,
            previous=self.scheduler,
            connected=[offer.name for offer in self.scheduler.workers.connected_offers()],
        )

    def _commit(self, incarnation, effects, answers):
        world = self.world
        if incarnation != self.incarnation:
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
            self._announce(effects, answers)

    def _save_keys(self):
        self._submitted.update(self._unsaved)
        self._unsaved.clear()

    def _announce(self, effects, answers):
        for name, message in effects.messages:
            if link := self.links.get(name):
                link.send("worker", message)
        for name in effects.hang_ups:
            if not self.scheduler.workers.is_connected(name) and (link := self.links.pop(name, None)):
                link.close("server")
        for on_answer, result in answers:
            if on_answer:
                on_answer(result)
        self.busy = False
        due = self.scheduler.next_timer_at()
        if self.inbox or self._culprits is not None:
            self._wake(0)
        elif due is not None:
            self._wake(max(due - (self.world.time.now - self.began), 0) + 1e-6)
        if (seconds := self.world.wall_clock.seconds_until_needed(self.scheduler)) is not None:
            self._wake(seconds)
