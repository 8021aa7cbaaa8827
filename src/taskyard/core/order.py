"""Who is next: the queue with the least share for its weight, its user with the least share, that user's first task.

Lots that can run in the same places stand in one line, and only the head of each line is tried.
"""

from collections.abc import Iterator
from heapq import heapify, heappop, heapreplace
from operator import attrgetter

from sortedcontainers import SortedDict, SortedKeyList

from taskyard.core.job import Lot, Rank
from taskyard.core.ledger import Ledger
from taskyard.core.shares import Amounts
from taskyard.model.resources import Shape
from taskyard.model.settings import Settings

AccountKey = tuple[bool, str, str]  # preemptible, queue, user
LineKey = tuple[Shape, float | None, int]  # how long it takes decides what may be backfilled
Turn = tuple[float, ...]  # lower goes first


class _Account:
    __slots__ = ("heads", "lines")

    def __init__(self) -> None:
        self.lines: dict[LineKey, SortedKeyList[Lot, Rank]] = {}
        self.heads: SortedDict[Rank, Lot] = SortedDict()  # of the lines that are not parked

    def head_from(self, rank: Rank, *, inclusive: bool) -> Lot | None:
        at = self.heads.bisect_left(rank) if inclusive else self.heads.bisect_right(rank)
        return self.heads.peekitem(at)[1] if at < len(self.heads) else None


class Order:
    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self._ledger, self.settings = ledger, settings
        self._accounts: dict[AccountKey, _Account] = {}
        self._parked: dict[tuple[AccountKey, LineKey], None] = {}  # no worker suits these
        self.lines = 0
        self.fresh: dict[Lot, None] = {}  # became heads since the last pass

    def set_queued(self, lot: Lot, queued: bool) -> None:
        if lot.queued == queued:
            return
        lot.queued = queued
        owner, key = _keys(lot)
        account = self._accounts.get(owner) or self._accounts.setdefault(owner, _Account())
        if key not in account.lines:
            account.lines[key] = SortedKeyList(key=attrgetter("rank"))
            self.lines += 1
        line, parked = account.lines[key], (owner, key) in self._parked
        before = line[0] if line else None
        line.add(lot) if queued else line.remove(lot)
        after = line[0] if line else None
        if before is not after and not parked:
            if before:
                del account.heads[before.rank]
                self.fresh.pop(before, None)
            if after:
                account.heads[after.rank], self.fresh[after] = after, None
        if not line:
            del account.lines[key]
            self._parked.pop((owner, key), None)
            self.lines -= 1
        if not account.lines:
            del self._accounts[owner]

    def head_of(self, lot: Lot) -> Lot:
        owner, key = _keys(lot)
        return self._accounts[owner].lines[key][0] if lot.queued else lot

    def park(self, head: Lot) -> None:
        owner, key = _keys(head)
        self._parked[owner, key] = None
        del self._accounts[owner].heads[head.rank]

    def unpark_all(self) -> None:
        for owner, key in self._parked:
            head = self._accounts[owner].lines[key][0]
            self._accounts[owner].heads[head.rank] = head
        self._parked.clear()

    def heads(self) -> Iterator[Lot]:
        """In order, firm work first. A head whose turn charged a slot keeps its place; any other is passed."""
        for preemptible in (False, True):
            accounts = [(key, each) for key, each in self._accounts.items() if key[0] == preemptible and each.heads]
            firsts = [(key, account.heads.peekitem(0)[1]) for key, account in accounts]
            yield from self._alone(*firsts[0]) if len(firsts) == 1 else self._in_turns(firsts)

    def _alone(self, owner: AccountKey, lot: Lot | None) -> Iterator[Lot]:
        while lot:
            slots = lot.job.slots
            yield lot
            lot = self._next(owner, lot, started=lot.job.slots > slots)

    def _in_turns(self, firsts: list[tuple[AccountKey, Lot]]) -> Iterator[Lot]:
        waiting: dict[str, list[tuple[Turn, AccountKey, Lot]]] = {}
        for owner, lot in firsts:
            waiting.setdefault(owner[1], []).append((self.user_turn(lot), owner, lot))
        for users in waiting.values():
            heapify(users)
        queues = [(self.queue_turn(users[0][2]), name) for name, users in waiting.items()]
        heapify(queues)
        while queues:
            users = waiting[queues[0][1]]
            _, owner, lot = users[0]
            slots = lot.job.slots
            yield lot
            if following := self._next(owner, lot, started=lot.job.slots > slots):
                heapreplace(users, (self.user_turn(following), owner, following))
            else:
                heappop(users)
            if not users:
                heappop(queues)
            elif lot.job.slots > slots:
                heapreplace(queues, (self.queue_turn(lot), owner[1]))

    def _next(self, owner: AccountKey, lot: Lot, *, started: bool) -> Lot | None:
        return self._accounts[owner].head_from(lot.rank, inclusive=started) if owner in self._accounts else None

    def queue_turn(self, lot: Lot, less: Amounts = (0, 0, 0)) -> Turn:
        shares, queue = self._ledger.shares, lot.shape.queue
        usage = shares.of_queue(lot.shape.preemptible, queue)
        return shares.share(usage, self._ledger.totals(), less) / self.settings.queues[queue].weight, usage.last_turn

    def user_turn(self, lot: Lot, less: Amounts = (0, 0, 0)) -> Turn:
        if self.settings.order == "fifo":
            return lot.rank
        shares = self._ledger.shares
        usage = shares.of_user(lot.shape.preemptible, lot.shape.queue, lot.job.plan.user)
        return -_tier(lot), shares.share(usage, self._ledger.totals(), less), usage.last_turn, *lot.rank[1:]

    def outranks(self, lot: Lot, other: Lot) -> bool:
        """Whether `lot` goes before `other` whatever the shares are, which is what may displace a reservation."""
        if lot.shape.preemptible or lot.shape.queue != other.shape.queue:
            return False
        if self.settings.order == "fifo":
            return lot.rank < other.rank
        same_user = lot.job.plan.user == other.job.plan.user
        return lot.terms.priority > other.terms.priority if same_user else _tier(lot) > _tier(other)

    def rivals(self, lot: Lot, slot: Amounts) -> Iterator[Lot]:
        """The heads that would go before `lot` if it gave up a slot of this size."""
        ours = _keys(lot)[0]
        for owner, account in self._accounts.items():
            if owner == ours:
                yield from map(account.heads.__getitem__, account.heads.irange(None, lot.rank, (True, False)))
            elif owner[0] != ours[0]:
                yield from account.heads.values() if ours[0] else ()
            else:
                turn = self.user_turn if owner[1] == ours[1] else self.queue_turn
                own_turn = turn(lot, slot)
                yield from (head for head in account.heads.values() if turn(head) < own_turn)


def _tier(lot: Lot) -> int:
    return lot.terms.priority if lot.terms.by_admin else 0


def _keys(lot: Lot) -> tuple[AccountKey, LineKey]:
    shape = lot.shape
    limit = lot.terms.time_limit_seconds
    # The size of a next round is a job's own, and so is an estimate.
    alone = shape.undealt or (limit is None and lot.job.estimate_seconds is not None)
    return (shape.preemptible, shape.queue, lot.job.plan.user), (shape, limit, lot.job.id if alone else 0)
