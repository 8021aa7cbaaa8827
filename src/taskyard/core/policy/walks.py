"""Go through the heads of one user's lines in order, without looking at more of them than the caller asks for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from heapq import heapify, heappop, heappush, heapreplace

from taskyard.core.policy.lines import Family, Fork, Least, Line, Node
from taskyard.core.state.job import TaskGroup, Turn

Entry = tuple[Turn, Least, Node]  # the earliest turn that a group below the node can have, and what that rests on
Test = Callable[[Least], bool]  # False if no group with at least these values could start
Sieve = Callable[[TaskGroup], Test]  # gives the test for the rest of a family, once this head has been passed


class Account:
    """The lines of one user in one queue. Their preemptible work has an account of its own."""

    __slots__ = ("additions", "families", "seat_of", "seats")

    def __init__(self) -> None:
        self.families: dict[object, Family] = {}  # by all that their groups have in common
        self.seats: list[Entry] = []  # the roots of the families that are not wholly parked, in order
        self.seat_of: dict[Family, Entry] = {}  # the same, by family
        self.additions = 0  # counts the groups that have been queued, so that a walk notices them

    def entries(self, turn: Callable[[Family, Least], Turn]) -> list[Entry]:
        """Return the seats, unsorted, with their turns worked out by this function."""
        return [(turn(root.family, least), least, root) for _, least, root in self.seats]


@dataclass(slots=True)
class Walk:
    """The rules and the progress of one pass through all accounts."""

    turn: Callable[[Family, Least], Turn]  # orders an account's groups, and must rise with each field of `Least`
    sieve: Sieve | None  # None to have all heads
    passed: set[TaskGroup]  # the heads that were yielded and did not start
    uses_seats: bool  # whether the accounts' seats are in the order of `turn`


def heads(account: Account, walk: Walk) -> Iterator[TaskGroup]:
    """Yield the account's heads, by a best-first search. After a head has been given a slot, its line comes again."""
    turn, passed = walk.turn, walk.passed
    tests: dict[Family, Test] = {}
    heap: list[Entry] = []
    additions = -1
    while heap or additions != account.additions:
        if additions != account.additions:
            additions, heap = account.additions, account.seats.copy() if walk.uses_seats else account.entries(turn)
            if not walk.uses_seats:  # a sorted list is a heap already
                heapify(heap)
            continue
        _, least, node = heap[0]
        family = node.family
        if (isinstance(node, Line) and not node.is_in_tree) or (family in tests and not tests[family](node.least)):
            heappop(heap)
        elif least is not node.least:
            heapreplace(heap, (turn(family, node.least), node.least, node))
        elif isinstance(node, Fork):
            first, second = node.children
            heapreplace(heap, (turn(family, first.least), first.least, first))
            heappush(heap, (turn(family, second.least), second.least, second))
        else:
            assert isinstance(node, Line)
            head = node.groups[0]
            if head not in passed:
                slots = head.job.slots
                yield head
                if head.job.slots > slots or not head.queued:
                    continue
                passed.add(head)
            heappop(heap)
            if walk.sieve and family.is_crowded:
                tests[family] = walk.sieve(head)
