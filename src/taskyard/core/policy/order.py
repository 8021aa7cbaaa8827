"""The order in which waiting tasks are tried: fair share, `fifo` or `shortest`, and the order of backfill.

Next is the queue with the least share for its weight, its user with the least share, and that user's first task. Under
`fifo` and `shortest` the users of a queue are merged by their tasks' turns, and not by their shares. `lines` says how
the waiting groups are stored, and `ageing` what becomes of those that have waited long.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heapreplace
from math import inf

from msgspec.structs import replace

from taskyard.core.policy import lines, walks
from taskyard.core.policy.lines import Family, Least, Line, least_of
from taskyard.core.policy.run_times import RunTimes
from taskyard.core.policy.walks import Account, Sieve, Walk
from taskyard.core.state.fair_share import Amounts
from taskyard.core.state.job import Job, TaskGroup, Turn
from taskyard.core.state.ledger import Ledger
from taskyard.model.configuration.settings import Settings
from taskyard.model.resources import ResourceRequest
from taskyard.model.units import WHOLE

AccountKey = tuple[bool, str, str]  # preemptible, queue, user
_UserTurn = Callable[[TaskGroup], Turn]
_Waiting = tuple[Turn, AccountKey, TaskGroup, Iterator[TaskGroup]]  # an account's next head, and the rest of them
# A user's next task counts towards their share, so that of two similar users the one who asks for less goes first. It
# counts as at most this fraction of the cluster, or small tasks could keep a large one waiting until it is overdue.
_MOST_FOR_NEXT_TASK = 0.1
_LONG_SECONDS = 3600.0  # a task that is smaller than that, and shorter than this, counts only in proportion to its time


class Order:
    """All the task groups that want a slot, kept so that they can be gone through in order."""

    def __init__(self, ledger: Ledger, settings: Settings, run_times: RunTimes) -> None:
        self._ledger, self.settings = ledger, settings
        self.run_times = run_times  # what run times are predicted from
        self._turns_are_for: tuple[str, Amounts] | None = None  # the order and the cluster's size that turns rest on
        self._outdated: set[str] = set()  # the users whose run times have changed since their turns were worked out
        self.out_of_turn = 0  # how many queued groups are preemptible, or have a priority from an admin
        self._accounts: dict[AccountKey, Account] = {}  # those with a queued group, and the emptied ones
        self._emptied: set[AccountKey] = set()  # kept until the next walk, since the present one may see them refilled
        self._places: dict[TaskGroup, tuple[Account, object, Line]] = {}  # each queued group's, with its family's key
        self._parked: dict[Line, Account] = {}  # the lines that no worker suits
        self.lines = 0  # how many there are, counting no more than a few of each family
        # By job that is not overdue, earliest first; see `ageing`.
        self.waiting_since: OrderedDict[int, float] = OrderedDict()
        self.share_turns: set[tuple[bool, str]] = set()  # the queues where the next turn goes by share, and not by age
        self.compared_at = ledger.shares.now  # when the last cycle began; `outranks` takes past use as it was then
        self.fresh: dict[TaskGroup, None] = {}  # the groups that have become heads since the last cycle

    def set_queued(self, group: TaskGroup, queued: bool) -> None:
        """Put the group into its line, or take it out."""
        if group.queued == queued:
            return
        group.queued = queued
        if group.request.preemptible or group.task_config.by_admin:
            self.out_of_turn += 1 if queued else -1
        account, key, line = self._enter(group) if queued else self._places.pop(group)
        family, groups = line.family, line.groups
        before = groups[0] if groups else None
        if queued:
            groups.add(group)
            account.additions += 1
        else:
            groups.remove(group)
        after = groups[0] if groups else None
        if before is after:
            return
        if before:
            self.fresh.pop(before, None)
        if after:
            line.least = least_of(after)
        if line not in self._parked:
            if after is None:
                family.remove(line)
            elif before is None:
                family.insert(line)
            else:
                lines.update_minima(line.parent)
            self._seat(account, family)
            if after:
                self.fresh[after] = None
        if after is None:
            self._drop(account, key, line)
            if not account.families:
                self._emptied.add(_owner(group))

    def _enter(self, group: TaskGroup) -> tuple[Account, object, Line]:
        """Record where a group is to wait, and make its account, family and line if there are none."""
        request, job, config, least = group.request, group.job, group.task_config, least_of(group)
        # The size of a next round is a job's own, and so are an estimate and the tasks that it may not preempt.
        has_estimate = job.estimate_seconds is not None
        alone = bool(request.is_unsized or has_estimate or request.replica or job.config.never_evicts)
        base = replace(request, mem_bytes=0) if request.mem_bytes else request
        key = base, bool(least[1]), config.outlasts_seconds, config.by_admin, alone and job.id, job.overdue
        account = self._accounts.get(owner := _owner(group)) or self._accounts.setdefault(owner, Account())
        family = account.families.get(key) or account.families.setdefault(key, Family(base, job, is_alone=alone))
        if (line := family.lines.get(least[:2])) is None:
            line = family.lines[least[:2]] = Line(family, least)
            self.lines += not family.is_crowded
        place = self._places[group] = account, key, line
        return place

    def _drop(self, account: Account, key: object, line: Line) -> None:
        """Forget a line that has become empty, and its family if that has no other."""
        self._parked.pop(line, None)
        self.lines -= not line.family.is_crowded
        del line.family.lines[line.least[:2]]
        if not line.family.lines:
            del account.families[key]

    def _seat(self, account: Account, family: Family) -> None:
        """Move a family that has changed to its place among the account's families."""
        old, root = account.seat_of.get(family), family.root
        if old and old[2] is root and old[1] is root.least:
            return
        if old:
            del account.seats[bisect_left(account.seats, old[:1])], account.seat_of[family]
        if root:
            seat = account.seat_of[family] = self._turn(family, root.least), root.least, root
            insort(account.seats, seat)

    def turn_of(self, group: TaskGroup) -> Turn:
        """Return the group's place among its user's groups. Lower goes first."""
        return self._turn(self._any_family_of(group), least_of(group))

    def _turn(self, family: Family, least: Least) -> Turn:
        """Return the turn of a group of this family. It rises with each field of `least`, as a search needs."""
        if self.settings.order != "shortest":
            return least[2]
        priority, job, outlasts, number = least[2]
        return priority, -1.0 if family.is_overdue else self._work(family, least), job, outlasts, number

    def _backfill_turn(self, family: Family, least: Least) -> Turn:
        """Return a group's place among its user's groups for backfill: by priority, and then by predicted run time."""
        priority, job, outlasts, number = least[2]
        return priority, self._seconds(family, least), job, outlasts, number

    def _seconds(self, family: Family, least: Least) -> float:
        """Return the predicted run time of a task of this family."""
        estimate = family.job.estimate_seconds if family.job else None
        return self.run_times.predict_from(family.user, estimate, least[1])

    def _work(self, family: Family, least: Least) -> float:
        """Return the predicted run time of a task of this family, times its size."""
        return self._seconds(family, least) * self._size(family.request, least[0])

    def _size(self, request: ResourceRequest, mem_bytes: int) -> float:
        """Return a task's largest fraction of the cluster's CPUs, memory or GPUs, in thousandths of CPUs."""
        size: float = request.cpus
        if mem_bytes or request.gpus or request.gpu_mem_bytes:
            cpus, all_mem_bytes, gpus = self._ledger.totals()
            for_gpus = (request.gpus or WHOLE * request.gpu_count) * cpus / gpus if gpus else 0
            size = max(size, mem_bytes * cpus / all_mem_bytes if all_mem_bytes else 0, for_gpus)
        return size * (request.nodes or 1)

    def learn(self, job: Job, seconds: float) -> None:
        """Record how long the job's tasks take, which under `shortest` moves its user's other jobs too."""
        self.run_times.learn(job, seconds)
        if self.settings.order == "shortest":
            self._outdated.add(job.user)

    def _refresh(self) -> None:
        """Drop the empty accounts, and work out again the turns that have gone out of date."""
        for owner in self._emptied:
            if not self._accounts[owner].families:
                del self._accounts[owner]
        self._emptied.clear()
        basis = self.settings.order, self._ledger.totals() if self.settings.order == "shortest" else (0, 0, 0)
        everyone = basis != self._turns_are_for
        if not (everyone or self._outdated):
            return
        self._turns_are_for = basis
        for (_, _, user), account in self._accounts.items():
            if everyone or user in self._outdated:
                account.seats = sorted(account.entries(self._turn))
                account.seat_of = {seat[2].family: seat for seat in account.seats}
        self._outdated.clear()

    def family_of(self, group: TaskGroup) -> Family:
        """Return the family in which a queued group waits."""
        return self._places[group][2].family

    def head_of(self, group: TaskGroup) -> TaskGroup:
        """Return the first group of this group's line, or the group itself if it is not queued."""
        return self._places[group][2].groups[0] if group.queued else group

    def park(self, head: TaskGroup) -> None:
        """Stop trying a line that no worker suits, until `unpark_all`."""
        account, _, line = self._places[head]
        self._parked[line] = account
        line.family.remove(line)
        self._seat(account, line.family)

    def is_parked(self, group: TaskGroup) -> bool:
        """Return whether a queued group's line is parked."""
        return self._places[group][2] in self._parked

    def unpark_all(self) -> None:
        """Try the parked lines again, since the workers or the settings have changed."""
        for line, account in self._parked.items():
            line.family.insert(line)
            self._seat(account, line.family)
        self._parked.clear()

    def has_head_within(self, cpus: float) -> bool:
        """Return whether the head of any line asks for at most this many CPUs."""
        return any(family.request.cpus <= cpus for account in self._accounts.values() for family in account.seat_of)

    def has_older_head(self, group: TaskGroup) -> bool:
        """Return whether another user of the group's queue has an older job next."""
        ours = _owner(group)
        others = (each for key, each in self._accounts.items() if key != ours and key[:2] == ours[:2] and each.seats)
        return any(account.seats[0][1][2][1] < group.job.id for account in others)

    def heads(self, sieve: Sieve | None = None, passed: set[TaskGroup] | None = None) -> Iterator[TaskGroup]:
        """Yield the heads of lines in order, guaranteed work first.

        The caller may start tasks meanwhile. A head that was given a slot keeps its place, and any other is added to
        `passed`. Once a head of a crowded family has been passed, the `sieve` says which of its others to yield.
        """
        self._refresh()
        walk = Walk(self._turn, sieve, set() if passed is None else passed, uses_seats=True)
        for preemptible in (False, True) if self.out_of_turn else (False,):
            yield from self._merge(walk, preemptible, self.user_turn)

    def backfill_heads(self, sieve: Sieve, passed: set[TaskGroup]) -> Iterator[TaskGroup]:
        """Yield the heads that have not been passed as `heads` does, but those that should end soonest first."""
        walk = Walk(self._backfill_turn, sieve, passed, uses_seats=False)
        yield from self._merge(walk, False, self._backfill_user_turn())
        if self.out_of_turn:
            yield from self._merge(Walk(self._turn, sieve, passed, uses_seats=True), True, self.user_turn)

    def _backfill_user_turn(self) -> _UserTurn:
        """Return the function that places a group among the users of its queue for backfill.

        Under `fair`, users who hold more than the average of those who wait come last, by share. Otherwise one user's
        short tasks could take everything for as long as some task is blocked.
        """

        def shortest(group: TaskGroup) -> Turn:
            return self._backfill_turn(self.family_of(group), least_of(group))

        if self.settings.order != "fair":
            return shortest
        shares, totals = self._ledger.shares, self._ledger.totals()
        held: dict[str, list[float]] = {}
        for owner, account in self._accounts.items():
            if account.seats and not owner[0]:
                held.setdefault(owner[1], []).append(shares.held_share(shares.of_user(*owner), totals))
        average = {queue: sum(each) / len(each) + 1e-9 for queue, each in held.items()}

        def fair(group: TaskGroup) -> Turn:
            usage = shares.of_user(*_owner(group))
            is_above = shares.held_share(usage, totals) > average.get(group.request.queue, 0)
            return -_tier(group), inf if is_above else shortest(group)[1], shares.share(usage, totals), usage.last_turn

        return fair

    def _merge(self, walk: Walk, preemptible: bool, user_turn: _UserTurn) -> Iterator[TaskGroup]:
        """Yield the heads of all guaranteed or all preemptible work, choosing queue and user anew after each start."""
        accounts = [(key, each) for key, each in self._accounts.items() if key[0] == preemptible and each.seats]
        if len(accounts) == 1:
            yield from walks.heads(accounts[0][1], walk)
            return
        waiting: dict[str, list[_Waiting]] = {}
        for owner, account in accounts:
            if group := next(rest := walks.heads(account, walk), None):
                waiting.setdefault(owner[1], []).append((user_turn(group), owner, group, rest))
        for users in waiting.values():
            heapify(users)
        queues = [(self.queue_turn(users[0][2]) if len(waiting) > 1 else (), name) for name, users in waiting.items()]
        heapify(queues)
        while queues:
            users = waiting[name := queues[0][1]]
            _, owner, group, rest = users[0]
            slots, was_by_share = group.job.slots, (preemptible, name) in self.share_turns
            if group.queued:
                yield group
            if following := next(rest, None):
                heapreplace(users, (user_turn(following), owner, following, rest))
            else:
                heappop(users)
            if not users:
                heappop(queues)
            elif group.job.slots > slots:
                if was_by_share != ((preemptible, name) in self.share_turns):
                    users[:] = sorted((user_turn(each[2]) if each[2].queued else (), *each[1:]) for each in users)
                if len(queues) > 1:
                    heapreplace(queues, (self.queue_turn(group), name))

    def queue_turn(self, group: TaskGroup, less: Amounts = (0, 0, 0)) -> Turn:
        """Return the place of the group's queue among the queues, if it held `less` fewer resources."""
        shares, queue = self._ledger.shares, group.request.queue
        usage = shares.of_queue(group.request.preemptible, queue)
        return shares.share(usage, self._ledger.totals(), less) / self.settings.queues[queue].weight, usage.last_turn

    def user_turn(self, group: TaskGroup, less: Amounts = (0, 0, 0)) -> Turn:
        """Return the place of the group among the users of its queue, if its user held `less` fewer resources."""
        if self.settings.order != "fair":
            return self.turn_of(group)
        shares, totals, request, job = self._ledger.shares, self._ledger.totals(), group.request, group.job
        usage = shares.of_user(request.preemptible, request.queue, job.user)
        age = job.id if job.overdue and (request.preemptible, request.queue) not in self.share_turns else inf
        next_task = min(self._size(request, request.mem_bytes) / (totals[0] or 1), _MOST_FOR_NEXT_TASK)
        if next_task < _MOST_FOR_NEXT_TASK:
            next_task *= min(1, self.run_times.predict(group) / _LONG_SECONDS)
        share = shares.share(usage, totals, less) + next_task / 2  # what is held makes up half of a share
        return -_tier(group), age, share, usage.last_turn, *group.rank[1:]

    def outranks(self, group: TaskGroup, other: TaskGroup, least: Least | None = None) -> bool:
        """Return whether `group` may delay `other` although that has the reservation, and may take it over.

        With `least`, it answers for a group of the same family with those values.
        """
        if group.request.preemptible or group.request.queue != other.request.queue:
            return False
        least = least or least_of(group)
        if self.settings.order != "fair":
            return self._turn(self._any_family_of(group), least) < self.turn_of(other)
        priority = -least[2][0]
        if group.job.user == other.job.user:
            return priority > other.task_config.priority
        if (tier := priority if group.task_config.by_admin else 0) != _tier(other):
            return tier > _tier(other)
        # Only past use is compared. What users hold changes as the reserved workers empty, which would undo that.
        if other.job.overdue or not least[1]:
            return False
        if self._work(self._any_family_of(group), least) >= self._work(self._any_family_of(other), least_of(other)):
            return False
        return self._past_share(group) < self._past_share(other)

    def _any_family_of(self, group: TaskGroup) -> Family:
        """Return the group's family or, if it is not queued, one that stands in for it."""
        return self.family_of(group) if group.queued else Family(group.request, group.job, is_alone=True)

    def _past_share(self, group: TaskGroup) -> float:
        """Return the recent use of the group's user when the last cycle began, so that time alone changes nothing."""
        shares = self._ledger.shares
        return shares.past_share(shares.of_user(*_owner(group)), self._ledger.totals(), self.compared_at)

    def rivals(self, group: TaskGroup, slot: Amounts) -> Iterator[TaskGroup]:
        """Yield the heads that would go before the group if it gave up a slot of this size.

        Of a crowded family it yields only the representatives.
        """
        self._refresh()
        ours, its_turn = _owner(group), self.turn_of(group)
        for owner, account in self._accounts.items():
            seats = account.seats[: bisect_left(account.seats, (its_turn,))] if owner == ours else account.seats
            heads = (head for *_, root in seats for head in root.family.representatives())
            if owner == ours:
                yield from (head for head in heads if self.turn_of(head) < its_turn)
            elif ours[0] and not owner[0]:  # all guaranteed work goes before preemptible work
                yield from heads
            elif owner[0] == ours[0]:
                turn = self.user_turn if owner[1] == ours[1] else self.queue_turn
                own_turn = turn(group, slot)
                yield from (head for head in heads if turn(head) < own_turn)


def _tier(group: TaskGroup) -> int:
    """Return the priority that counts between users, which only an admin can give."""
    return group.task_config.priority if group.task_config.by_admin else 0


def _owner(group: TaskGroup) -> AccountKey:
    """Return the key of the group's account."""
    return group.request.preemptible, group.request.queue, group.job.user
