"""Bookings and drains of whole machines, in every tenth seed. It has its own source of chance."""

from collections import Counter
from random import Random

from taskyard.core.scheduler import events
from taskyard.model.access import Caller, Role
from taskyard.model.messages import wire
from taskyard.model.timing.calendar import NewBooking

_ADMIN, _ANN = Caller(user="root", role=Role.ADMIN), Caller(user="ann", role=Role.USER)
_LEAD_SECONDS = 2
_CLOCK_SLACK_SECONDS = 0.3  # the core ignores a smaller drift between its clock and the wall clock


class Calendar:
    """Books and drains machines, and checks that no task is sent where it must not run."""

    def __init__(self, world):
        self.world, self.random = world, Random(f"calendar {world.seed}")
        self.is_on = world.seed % 10 == 4
        self.seen = Counter()  # what the checks have met

    def begin(self, seconds):
        if not self.is_on:
            return
        for action, count in ((self._book, 6), (self._cancel, 1), (self._drain, 2)):
            for _ in range(count):
                self.world.time.after(self.random.uniform(0.5, seconds), action)

    def _book(self):
        world, random = self.world, self.random
        offer = random.choice(world.machines).offer
        gpus = (random.choice(offer.gpus).id,) if offer.gpus and random.random() < 0.6 else ()
        request = NewBooking(machine=offer.host, until="", user=random.choice([None, "ann", "bob"]), gpus=gpus)
        delay, length = random.choice([0, 1, 4, 9]), random.uniform(0.5, 6)

        def book():
            now = world.wall_clock.now()
            world.server.scheduler.handle(events.Book(request, (now + delay, now + delay + length), "root", now))

        world.server.send(events.ChangeSettings({"booking_lead": f"{_LEAD_SECONDS}s"}))
        world.server.request(book)

    def _cancel(self):
        self.world.server.send(events.CancelBooking(self.random.randint(1, 4), self.random.choice([_ADMIN, _ANN])))

    def _drain(self):
        world, host = self.world, self.random.choice(self.world.machines).offer.host
        world.server.send(events.AskDraining(host, True, _ADMIN, is_machine=True))
        world.time.after(0.2, world.server.send, events.AskDraining(host, False, _ANN, is_machine=True))
        world.time.after(self.random.uniform(0.5, 3), self.resume, host)

    def resume(self, host):
        if self.is_on:
            self.world.server.send(events.AskDraining(host, False, _ADMIN, is_machine=True))

    def check(self, cluster, effects):
        """Check a step's assignments. Only a call on borrowed CPUs, with its replica, may go to a closed machine."""
        if not self.is_on:
            return
        assigns = [message for _, message in effects.messages if isinstance(message, wire.Assign)]
        for_loans = {each.replica[0] for each in assigns if each.borrowed and each.replica}
        for message in assigns:
            if not (message.borrowed or message.id in for_loans):
                allocation = cluster.ledger.assignments[message.id].allocation
                assert allocation.worker.offer.host not in cluster.ledger.calendar.drains, "a drained machine got work"
                for booking in cluster.ledger.calendar.bookings.values():
                    if booking.machine == allocation.worker.offer.host and booking.user != allocation.job.user:
                        self._check_against(cluster, allocation, booking)

    def _check_against(self, cluster, allocation, booking):
        holder = cluster.ledger.assignments[allocation.replica[0]].allocation if allocation.replica else allocation
        if booking.gpus and not {uuid for _, uuid in booking.gpus} & dict(holder.gpus).keys():
            return
        can_leave = allocation.group.request.preemptible or allocation.job.kind.is_long_running
        seconds = 0 if can_leave else allocation.group.task_config.time_limit_seconds or cluster.settings.booking_lead
        ends_at = self.world.wall_clock.now() + seconds
        assert ends_at < booking.starts_at + _CLOCK_SLACK_SECONDS, f"job {allocation.job.id} runs into a booking"
        self.seen["started before a booking"] += 1
