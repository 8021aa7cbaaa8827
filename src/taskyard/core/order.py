"""Who is next. Lots that can run in the same places stand in one line, and only the head of each line is tried."""

from collections.abc import Iterator
from operator import attrgetter

from sortedcontainers import SortedDict, SortedKeyList

from taskyard.core.job import Lot, Rank
from taskyard.model.resources import Shape

FIRST: Rank = (-(2**63), 0, 0)
LineKey = tuple[Shape, float | None]  # a time limit decides what may be backfilled


class Order:
    def __init__(self) -> None:
        self._lines: dict[LineKey, SortedKeyList[Lot, Rank]] = {}
        self._heads: SortedDict[Rank, Lot] = SortedDict()  # of the lines that are not parked
        self._parked: dict[LineKey, None] = {}  # no worker suits these
        self.revisit_from: Rank | None = None  # the next pass can learn nothing from the heads before this

    def __len__(self) -> int:
        return len(self._lines)

    def set_queued(self, lot: Lot, queued: bool) -> None:
        if lot.queued == queued:
            return
        lot.queued = queued
        key = _key(lot)
        line = self._lines.get(key)
        if line is None:
            line = self._lines[key] = SortedKeyList(key=attrgetter("rank"))
        elif key not in self._parked:
            del self._heads[line[0].rank]
        if queued:
            line.add(lot)
        else:
            line.remove(lot)
        if not line:
            del self._lines[key]
            self._parked.pop(key, None)
        elif key not in self._parked:
            self._heads[line[0].rank] = line[0]
        self.revisit(lot.rank)

    def revisit(self, rank: Rank = FIRST) -> None:
        self.revisit_from = rank if self.revisit_from is None else min(rank, self.revisit_from)

    def head_from(self, rank: Rank, *, inclusive: bool) -> Lot | None:
        at = self._heads.bisect_left(rank) if inclusive else self._heads.bisect_right(rank)
        return self._heads.peekitem(at)[1] if at < len(self._heads) else None

    def head_of(self, lot: Lot) -> Lot:
        return self._lines[_key(lot)][0] if lot.queued else lot

    def heads_before(self, rank: Rank | None) -> Iterator[Lot]:
        return (self._heads[key] for key in self._heads.irange(maximum=rank, inclusive=(True, False)))

    def park(self, head: Lot) -> None:
        self._parked[_key(head)] = None
        del self._heads[head.rank]

    def unpark_all(self) -> None:
        for key in self._parked:
            head = self._lines[key][0]
            self._heads[head.rank] = head
        self._parked.clear()
        self.revisit()


def _key(lot: Lot) -> LineKey:
    return lot.terms.shape, lot.terms.time_limit_seconds
