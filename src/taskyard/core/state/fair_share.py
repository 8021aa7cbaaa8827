"""Fair share: how much of the cluster each queue, and each user in it, holds and has lately held.

`policy.order` ranks by these shares. Preemptible work has accounts of its own: it counts against no cap, and never
costs its owner a turn for guaranteed work.
"""

from collections.abc import Sequence

from taskyard.model.records import RecentUse
from taskyard.model.resources import ResourceRequest

Amounts = tuple[int, int, int]  # thousandths of CPUs, bytes of memory, thousandths of GPUs
CPUS, MEMORY, GPUS = range(3)
_NEGLIGIBLE = 1e-3


class Usage:
    """What one queue, or one user in a queue, holds now and has held lately."""

    __slots__ = ("at", "held", "last_turn", "recent", "share", "slots")

    def __init__(self, now: float) -> None:
        self.held = [0, 0, 0]  # CPUs, memory and GPUs, in the units of `Amounts`
        self.slots = 0  # how many slots hold that
        self.recent = [0.0, 0.0, 0.0]  # `held`, averaged with the half-life up to the time `at`
        self.at = now
        self.share: tuple[object, float] = None, 0.0  # a cache: what the share was last worked out from, and its value
        self.last_turn = 0  # breaks ties in favour of whoever was served longest ago


class Shares:
    """The usage of every queue and user."""

    def __init__(self, now: float, half_life_seconds: float, saved: list[RecentUse]) -> None:
        self.now, self.half_life_seconds = now, half_life_seconds
        self.queues: dict[tuple[bool, str], Usage] = {}  # by whether it is preemptible, and queue
        self.users: dict[tuple[bool, str, str], Usage] = {}  # by whether it is preemptible, queue and user
        self._turns = 0  # counts the charges, which gives each a number
        for each in saved:
            of_queue = self.of_queue(each.preemptible, each.queue)
            for usage in (of_queue, self.of_user(each.preemptible, each.queue, each.user)):
                usage.recent = [before + more for before, more in zip(usage.recent, each.amounts, strict=True)]

    def of_queue(self, preemptible: bool, queue: str) -> Usage:
        """Return a queue's usage by preemptible or by guaranteed tasks, which begins at zero."""
        return self.queues.get((preemptible, queue)) or self.queues.setdefault((preemptible, queue), Usage(self.now))

    def of_user(self, preemptible: bool, queue: str, user: str) -> Usage:
        """Return a user's usage in one queue by preemptible or by guaranteed tasks, which begins at zero."""
        key = preemptible, queue, user
        return self.users.get(key) or self.users.setdefault(key, Usage(self.now))

    def charge(self, request: ResourceRequest, user: str, gpus: int, slots: int) -> None:
        """Charge slots to a user and their queue or, with a negative number, release them."""
        self._turns += 1
        of_queue = self.of_queue(request.preemptible, request.queue)
        for usage in (of_queue, self.of_user(request.preemptible, request.queue, user)):
            if usage.at != self.now:
                usage.recent, usage.at = self._recent(usage), self.now
            held = usage.held
            held[CPUS] += request.cpus * slots
            held[MEMORY] += request.mem_bytes * slots
            held[GPUS] += gpus * slots
            usage.slots += slots
            if slots > 0:
                usage.last_turn = self._turns

    def _recent(self, usage: Usage, at: float | None = None) -> list[float]:
        """Return the moving average of what is held, brought up to this time or else to the present."""
        kept = 0.5 ** (((self.now if at is None else max(at, usage.at)) - usage.at) / self.half_life_seconds)
        (cpus, mem, gpus), (had_cpus, had_mem, had_gpus) = usage.held, usage.recent  # a loop takes thrice as long
        return [cpus + (had_cpus - cpus) * kept, mem + (had_mem - mem) * kept, gpus + (had_gpus - gpus) * kept]

    def share(self, usage: Usage, totals: Amounts, less: Amounts = (0, 0, 0)) -> float:
        """Return the dominant share: the largest fraction of any one resource, with now and lately counting alike.

        `totals` is the size of the cluster. `less` is left out of what is held now.
        """
        basis = self.now, self.half_life_seconds, totals, less, *usage.held
        if usage.share[0] != basis:
            held, recent, largest = usage.held, self._recent(usage), 0.0
            for resource in (CPUS, MEMORY, GPUS):
                if total := totals[resource]:
                    part = (held[resource] - less[resource] + recent[resource]) / (2 * total)
                    largest = part if part > largest else largest
            usage.share = basis, largest
        return usage.share[1]

    def held_share(self, usage: Usage, totals: Amounts) -> float:
        """Return the largest fraction of any one resource that is held now."""
        return _dominant(usage.held, totals)

    def past_share(self, usage: Usage, totals: Amounts, at: float) -> float:
        """Return the largest fraction of any one resource that had been held lately at this time."""
        return _dominant(self._recent(usage, at), totals)

    def records(self) -> list[RecentUse]:
        """Return each user's recent use in the form in which it is stored."""
        found = (RecentUse(*key, tuple(self._recent(usage))) for key, usage in self.users.items())
        return [record for record in found if max(record.amounts) > _NEGLIGIBLE]


def _dominant(amounts: Sequence[float], totals: Amounts) -> float:
    """Return the largest fraction that these amounts are of any of the cluster's resources."""
    return max([amount / total for amount, total in zip(amounts, totals, strict=True) if total], default=0.0)
