"""The order in which waiting tasks are tried: fair share, `fifo` or `shortest`.

Next is the queue with the least share for its weight, its user with the least share, and that user's first task. Under
`fifo` and `shortest` the users of a queue are merged by their tasks' turns, and not by their shares.

One user's task groups that can run in the same places stand in one line, and only the head of each line is tried.
"""

from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heapreplace
from operator import attrgetter

from sortedcontainers import SortedKeyList

from taskyard.core.policy.run_times import RunTimes
from taskyard.core.state.fair_share import Amounts
from taskyard.core.state.job import Job, Rank, TaskGroup, Turn
from taskyard.core.state.ledger import Ledger
from taskyard.model.configuration.settings import Settings
from taskyard.model.resources import ResourceRequest
from taskyard.model.units import WHOLE

AccountKey = tuple[bool, str, str]  # preemptible, queue, user
# The request; the time limit and the least run time, which decide what may be backfilled; the job, if it must have a
# line of its own; and whether it is overdue.
LineKey = tuple[ResourceRequest, float | None, float, int, bool]
_TURN = attrgetter("turn")


class _Account:
    """The lines of one user in one queue. Their preemptible work has an account of its own."""

    __slots__ = ("heads", "lines")

    def __init__(self) -> None:
        self.lines: dict[LineKey, SortedKeyList[TaskGroup, Rank]] = {}  # each in order of rank
        self.heads: list[TaskGroup] = []  # of the lines that are not parked, by their turns

    def head_from(self, turn: Turn, *, inclusive: bool) -> TaskGroup | None:
        """Return the first head after this turn or, with `inclusive`, at it."""
        at = (bisect_left if inclusive else bisect_right)(self.heads, turn, key=_TURN)
        return self.heads[at] if at < len(self.heads) else None

    def unseat(self, head: TaskGroup) -> None:
        """Remove a group from the heads."""
        del self.heads[bisect_left(self.heads, head.turn, key=_TURN)]


class Order:
    """All the task groups that want a slot, kept so that they can be gone through in order."""

    def __init__(self, ledger: Ledger, settings: Settings, run_times: RunTimes) -> None:
        self._ledger, self.settings = ledger, settings
        self.run_times = run_times  # what `shortest` predicts from
        self._turns_are_for: tuple[str, Amounts] | None = None  # the order and the cluster's size that turns rest on
        self._outdated: set[str] = set()  # the users whose run times have changed since their turns were worked out
        self.out_of_turn = 0  # how many queued groups are preemptible, or have a priority from an admin
        self._accounts: dict[AccountKey, _Account] = {}  # only those with a queued group
        self._parked: dict[tuple[AccountKey, LineKey], None] = {}  # the lines that no worker suits
        self.lines = 0  # how many there are
        # By job that is not overdue, earliest first; see `ageing`.
        self.waiting_since: OrderedDict[int, float] = OrderedDict()
        self.fresh: dict[TaskGroup, None] = {}  # the groups that have become heads since the last cycle

    def set_queued(self, group: TaskGroup, queued: bool) -> None:
        """Put the group into its line, or take it out."""
        if group.queued == queued:
            return
        group.queued = queued
        if group.request.preemptible or group.task_config.by_admin:
            self.out_of_turn += 1 if queued else -1
        owner, key = _keys(group)
        account = self._accounts.get(owner) or self._accounts.setdefault(owner, _Account())
        if key not in account.lines:
            account.lines[key] = SortedKeyList(key=attrgetter("rank"))
            self.lines += 1
        line, parked = account.lines[key], (owner, key) in self._parked
        before = line[0] if line else None
        if queued:
            line.add(group)
        else:
            line.remove(group)
        after = line[0] if line else None
        if before is not after and not parked:
            if before:
                account.unseat(before)
                self.fresh.pop(before, None)
            if after:
                self._seat(account, after)
                self.fresh[after] = None
        if not line:
            del account.lines[key]
            self._parked.pop((owner, key), None)
            self.lines -= 1
        if not account.lines:
            del self._accounts[owner]

    def _seat(self, account: _Account, head: TaskGroup) -> None:
        """Add a group to the account's heads, at its turn."""
        head.turn = self.turn_of(head)
        insort(account.heads, head, key=_TURN)

    def turn_of(self, group: TaskGroup) -> Turn:
        """Return the group's place among its user's groups. Lower goes first.

        Within a line it rises with the rank, since those groups are alike in size and in predicted time.
        """
        if self.settings.order != "shortest":
            return group.rank
        cost = -1.0 if group.job.overdue else self.run_times.predict(group) * self._size(group.request)
        priority, job, outlasts, number = group.rank
        return priority, cost, job, outlasts, number

    def _size(self, request: ResourceRequest) -> float:
        """Return the request's largest fraction of the cluster's CPUs, memory or GPUs, in thousandths of CPUs."""
        size: float = request.cpus
        if request.mem_bytes or request.gpu_count:
            cpus, mem_bytes, gpus = self._ledger.totals()
            for_gpus = (request.gpus or WHOLE * request.gpu_count) * cpus / gpus if gpus else 0
            size = max(size, request.mem_bytes * cpus / mem_bytes if mem_bytes else 0, for_gpus)
        return size * (request.nodes or 1)

    def learn(self, job: Job, seconds: float) -> None:
        """Record how long the job's tasks take, which under `shortest` moves its user's other jobs too."""
        self.run_times.learn(job, seconds)
        if self.settings.order == "shortest":
            self._outdated.add(job.user)

    def _refresh(self) -> None:
        """Work out again the turns that have gone out of date."""
        basis = self.settings.order, self._ledger.totals() if self.settings.order == "shortest" else (0, 0, 0)
        everyone = basis != self._turns_are_for
        if not (everyone or self._outdated):
            return
        self._turns_are_for = basis
        for (_, _, user), account in self._accounts.items():
            if everyone or user in self._outdated:
                for head in account.heads:
                    head.turn = self.turn_of(head)
                account.heads.sort(key=_TURN)
        self._outdated.clear()

    def head_of(self, group: TaskGroup) -> TaskGroup:
        """Return the first group of this group's line, or the group itself if it is not queued."""
        owner, key = _keys(group)
        return self._accounts[owner].lines[key][0] if group.queued else group

    def park(self, head: TaskGroup) -> None:
        """Stop trying a line that no worker suits, until `unpark_all`."""
        owner, key = _keys(head)
        self._parked[owner, key] = None
        self._accounts[owner].unseat(head)

    def unpark_all(self) -> None:
        """Try the parked lines again, since the workers or the settings have changed."""
        for owner, key in self._parked:
            self._seat(self._accounts[owner], self._accounts[owner].lines[key][0])
        self._parked.clear()

    def has_head_within(self, cpus: float) -> bool:
        """Return whether the head of any line asks for at most this many CPUs."""
        return any(head.request.cpus <= cpus for account in self._accounts.values() for head in account.heads)

    def heads(self) -> Iterator[TaskGroup]:
        """Yield the heads of lines in order, guaranteed work first.

        The caller may start tasks meanwhile. A head that was given a slot keeps its place, and any other is passed.
        """
        self._refresh()
        classes = (False, True) if self.out_of_turn else (False,)
        for preemptible in classes:
            accounts = [(key, each) for key, each in self._accounts.items() if key[0] == preemptible and each.heads]
            firsts = [(key, account.heads[0]) for key, account in accounts]
            if len(firsts) == 1:
                yield from self._alone(*firsts[0])
            else:
                yield from self._in_turns(firsts)

    def _alone(self, owner: AccountKey, group: TaskGroup | None) -> Iterator[TaskGroup]:
        """Yield the heads of the only account that has any, beginning with this group."""
        while group:
            slots, turn = group.job.slots, group.turn
            yield group
            group = self._next(owner, turn, started=group.job.slots > slots)

    def _in_turns(self, firsts: list[tuple[AccountKey, TaskGroup]]) -> Iterator[TaskGroup]:
        """Yield the heads of several accounts, choosing the queue and the user anew after each start."""
        waiting: dict[str, list[tuple[Turn, AccountKey, TaskGroup]]] = {}
        user_turn: Callable[[TaskGroup], Turn] = self.user_turn if self.settings.order == "fair" else _TURN
        for owner, group in firsts:
            waiting.setdefault(owner[1], []).append((user_turn(group), owner, group))
        for users in waiting.values():
            heapify(users)
        queues = [(self.queue_turn(users[0][2]) if len(waiting) > 1 else (), name) for name, users in waiting.items()]
        heapify(queues)
        while queues:
            users = waiting[queues[0][1]]
            _, owner, group = users[0]
            slots, turn = group.job.slots, group.turn
            yield group
            if following := self._next(owner, turn, started=group.job.slots > slots):
                heapreplace(users, (user_turn(following), owner, following))
            else:
                heappop(users)
            if not users:
                heappop(queues)
            elif group.job.slots > slots and len(queues) > 1:
                heapreplace(queues, (self.queue_turn(group), owner[1]))

    def _next(self, owner: AccountKey, turn: Turn, *, started: bool) -> TaskGroup | None:
        """Return the account's head that follows this turn. After a start, that may be the same one again."""
        return self._accounts[owner].head_from(turn, inclusive=started) if owner in self._accounts else None

    def queue_turn(self, group: TaskGroup, less: Amounts = (0, 0, 0)) -> Turn:
        """Return the place of the group's queue among the queues, if it held `less` fewer resources."""
        shares, queue = self._ledger.shares, group.request.queue
        usage = shares.of_queue(group.request.preemptible, queue)
        return shares.share(usage, self._ledger.totals(), less) / self.settings.queues[queue].weight, usage.last_turn

    def user_turn(self, group: TaskGroup, less: Amounts = (0, 0, 0)) -> Turn:
        """Return the place of the group among the users of its queue, if its user held `less` fewer resources."""
        if self.settings.order != "fair":
            return self.turn_of(group)
        shares = self._ledger.shares
        usage = shares.of_user(group.request.preemptible, group.request.queue, group.job.user)
        return -_tier(group), shares.share(usage, self._ledger.totals(), less), usage.last_turn, *group.rank[1:]

    def outranks(self, group: TaskGroup, other: TaskGroup) -> bool:
        """Return whether `group` goes before `other` whatever the shares are. Only that displaces a reservation."""
        if group.request.preemptible or group.request.queue != other.request.queue:
            return False
        if self.settings.order != "fair":
            return self.turn_of(group) < self.turn_of(other)
        same_user = group.job.user == other.job.user
        return group.task_config.priority > other.task_config.priority if same_user else _tier(group) > _tier(other)

    def rivals(self, group: TaskGroup, slot: Amounts) -> Iterator[TaskGroup]:
        """Yield the heads that would go before the group if it gave up a slot of this size."""
        self._refresh()
        ours, its_turn = _keys(group)[0], self.turn_of(group)
        for owner, account in self._accounts.items():
            if owner == ours:
                yield from account.heads[: bisect_left(account.heads, its_turn, key=_TURN)]
            elif ours[0] and not owner[0]:  # all guaranteed work goes before preemptible work
                yield from account.heads
            elif owner[0] == ours[0]:
                turn = self.user_turn if owner[1] == ours[1] else self.queue_turn
                own_turn = turn(group, slot)
                yield from (head for head in account.heads if turn(head) < own_turn)


def _tier(group: TaskGroup) -> int:
    """Return the priority that counts between users, which only an admin can give."""
    return group.task_config.priority if group.task_config.by_admin else 0


def _keys(group: TaskGroup) -> tuple[AccountKey, LineKey]:
    """Return the keys of the group's account and of its line."""
    request, job = group.request, group.job
    # The size of a next round is a job's own, and so are an estimate and the tasks that it may not preempt.
    alone = request.is_unsized or job.estimate_seconds is not None or request.replica or job.config.never_evicts
    config = group.task_config
    line = request, config.time_limit_seconds, config.outlasts_seconds, job.id if alone else 0, job.overdue
    return (request.preemptible, request.queue, job.user), line
