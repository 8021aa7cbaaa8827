"""Jobs with `--total-cpus`: a number of whole CPUs is dealt over the job's parts, in rounds, as workers have them free.

A part's request has `is_unsized` until its round. It then gets a request of its own size, and is an ordinary task.
"""

from msgspec.structs import replace

from taskyard.core.kinds.array import ArrayKind
from taskyard.core.policy import filters, queues
from taskyard.core.scheduling import assigning, preemption
from taskyard.core.scheduling.decision import Decision
from taskyard.core.state.job import TaskGroup
from taskyard.core.state.overlay import LedgerOverlay
from taskyard.core.state.workers import Place, Worker
from taskyard.model.command.spec import Ask
from taskyard.model.errors import BadInput
from taskyard.model.reasons import Code, Reason
from taskyard.model.resources import ResourceRequest
from taskyard.model.text import plural
from taskyard.model.units import WHOLE


def deal(cpus: int, free: list[int]) -> list[int] | None:
    """Deal CPUs to workers one at a time in turn, passing those that are full. Return None if they cannot take all."""
    if sum(free) < cpus:
        return None
    level = 0  # each worker gets this many, or all that it has free
    full = 0  # what the workers below that level take in all
    for at, least in enumerate(sorted(free)):
        level = min(least, (cpus - full) // (len(free) - at))
        if level < least:
            break
        full += least
    shares = [min(level, most) for most in free]
    for at in [at for at, most in enumerate(free) if most > level][: cpus - sum(shares)]:
        shares[at] += 1
    return shares


def _sized(request: ResourceRequest, cpus: int) -> ResourceRequest:
    """Return the request of a part that has been dealt this many whole CPUs."""
    return replace(request, cpus=cpus * WHOLE, is_unsized=False)


class TotalCpusKind(ArrayKind):
    """A job whose parts share a total number of CPUs."""

    allows_backlog = False
    advice_for_fewer_cpus = "Submit it again with more --parts"

    def _left(self) -> tuple[int, int]:
        """Return how many CPUs are yet to be dealt, and how many parts are yet to get theirs."""
        job = self.job
        cpus, parts = job.config.total_cpus or 0, 0
        for start, stop, status in job.tasks.runs(0, job.tasks.size):
            request = job.config.task_configs[status.task_config_index].request
            if request.is_unsized:
                parts += stop - start
            else:
                cpus -= (stop - start) * request.cpus // WHOLE
        return cpus, parts

    def task_request(self, request: ResourceRequest) -> ResourceRequest:
        """Return the least with which a group can go on. For unsized parts, that is a round with a single part."""
        if not request.is_unsized:
            return request
        cpus, parts = self._left()
        return _sized(request, cpus // max(parts, 1))

    def place(self, decision: Decision, group: TaskGroup) -> list[Place]:
        """Start a round of parts. If free CPUs cannot cover one, preempt tasks to make space for a single part."""
        cluster = self.cluster
        if not group.request.is_unsized:
            return super().place(decision, group)
        if not cluster.candidates(group.request).has_any():
            return []
        if dealt := self._plan_round(decision, group):
            for request, place in dealt:
                assigning.start(cluster, self._size_next(group, request), [place])
            return [place for _, place in dealt]
        request = self.task_request(group.request)
        if not cluster.ledger.preemptible_slots or queues.cap_in_the_way(cluster, request, self.job.user):
            return []
        clearings = decision.cheapest_preemption(group, request)
        return preemption.start_or_evict(cluster, self._size_next(group, request), clearings) if clearings else []

    def _plan_round(self, decision: Decision, group: TaskGroup) -> list[tuple[ResourceRequest, Place]]:
        """Return the size and the place of each part of the next round, or nothing while that cannot be covered."""
        cluster, job, request = self.cluster, self.job, group.request
        cpus, parts = self._left()
        most = min(group.ready.count, (job.config.max_running or parts + job.slots) - job.slots)
        refused: set[Worker] = set()
        while places := self._freest_places(request, most, refused):
            round_cpus = cpus * len(places) // parts
            free = [filters.free_cpus(place.worker, request, cluster.settings) // WHOLE for place in places]
            shares = deal(round_cpus, free)
            gpus = sum(share for place in places for _, share in place.gpus)
            never_fits = shares is None and round_cpus > sum(self._size_of(place.worker, request) for place in places)
            if never_fits or queues.cap_passed(cluster, request, job.user, round_cpus * WHOLE, gpus):
                most = len(places) - 1  # waiting would not help this round, and a smaller one may go
                continue
            if shares is None:
                break
            dealt = [(_sized(request, share), place) for share, place in zip(shares, places, strict=True)]
            vetoed = {place.worker for part, place in dealt if not decision.allows(group, part, [place])}
            if not vetoed:
                return dealt
            refused |= vetoed
        return []

    def _size_of(self, worker: Worker, request: ResourceRequest) -> int:
        """Return how many whole CPUs the request's queue could have on the worker if it were idle."""
        return (filters.split_cpus(worker, request, self.cluster.settings) or worker.offer.cpus) // WHOLE

    def _freest_places(self, request: ResourceRequest, most: int, refused: set[Worker]) -> list[Place]:
        """Return places on up to `most` workers with the most free CPUs, no two of which offer the same CPUs."""
        overlay = LedgerOverlay(self.cluster.ledger, self.cluster.settings)
        places: dict[object, Place] = {}  # by capacity

        def accept(worker: Worker) -> bool:
            if worker in refused or worker.capacity in places or (place := overlay.place(worker, request)) is None:
                return False
            overlay.charge(request, place, +1)
            places[worker.capacity] = place
            return True

        self.cluster.candidates(request).first(most, accept)
        return list(places.values())

    def _size_next(self, group: TaskGroup, request: ResourceRequest) -> TaskGroup:
        """Give the next part its CPUs, which it keeps if it runs again. Return the group that it is then in."""
        job, position = self.job, group.ready.first()[0]
        sized = _sized(group.task_config.request, request.cpus // WHOLE)
        number = job.number_of(replace(group.task_config, request=sized))
        old = job.tasks.at(position)
        self.cluster.put(job, position, position + 1, old, replace(old, task_config_index=number))
        return job.group(number)

    def check_update(self, ask: Ask) -> None:
        """Refuse a change of CPUs, since those come from the total."""
        if ask.cpus is not None:
            job_id = self.job.id
            raise BadInput(f"the CPUs of job {job_id} come from its --total-cpus. Submit it again to change them.")

    def explain_free_workers(self, request: ResourceRequest, free: int, ever: int) -> Reason:
        """Say that the free CPUs are too few for a round, if the group's parts are unsized."""
        if not request.is_unsized:
            return super().explain_free_workers(request, free, ever)
        cpus, parts = self._left()
        message = f"{plural(cpus, 'CPU')} are left for {plural(parts, 'part')}, and the free ones cannot cover a round"
        return Reason(Code.BUSY, message, free, "Wait for running tasks to end.")
