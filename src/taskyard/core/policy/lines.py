"""Lines of waiting task groups, kept so that many different memory sizes and time limits cost little.

One user's groups with the same request and time limit stand in one line, and only its head is tried. Lines that differ
only in memory or in time limit form a family, and are the leaves of a binary tree in which similar lines are
neighbours. Each node knows the least memory, time limit and rank below it. A search can therefore take the lines in any
order that rises with those three, and can skip a whole subtree of which even the least could not start.
"""

import struct
from operator import attrgetter

from sortedcontainers import SortedKeyList

from taskyard.core.state.job import Job, Rank, TaskGroup
from taskyard.model.resources import ResourceRequest

Least = tuple[int, float, Rank]  # bytes of memory, the time limit in seconds or 0 for none, and a rank
FEW_LINES = 8  # up to this many lines of a family are simply all tried
_RANK = attrgetter("rank")
_DOUBLE = struct.Struct(">d")


def least_of(group: TaskGroup) -> Least:
    """Return the memory, time limit and rank of one group."""
    return group.request.mem_bytes, group.task_config.time_limit_seconds or 0.0, group.rank


class Node:
    """A part of a family's tree, which is either a `Line` or a `Fork`."""

    __slots__ = ("code", "family", "least", "parent")

    def __init__(self, family: "Family", least: Least, code: int) -> None:
        self.family = family
        self.least = least  # the three minima of the groups below it, which need not come from the same group
        self.code = code  # the `_code` of a line that is, or once was, below it
        self.parent: Fork | None = None


class Fork(Node):
    """A node whose two subtrees first differ in one bit of their codes."""

    __slots__ = ("bit", "children")

    def __init__(self, bit: int, first: Node, second: Node) -> None:
        super().__init__(first.family, _lesser(first.least, second.least), first.code)
        self.bit = bit
        self.children = [second, first] if first.code >> bit & 1 else [first, second]  # by the value of that bit
        first.parent = second.parent = self


class Line(Node):
    """The groups that are alike in all but their rank."""

    __slots__ = ("groups", "is_in_tree")

    def __init__(self, family: "Family", least: Least) -> None:
        super().__init__(family, least, _code(least[0], least[1]))
        self.groups: SortedKeyList[TaskGroup, Rank] = SortedKeyList(key=_RANK)
        self.is_in_tree = False  # it is not while it is parked, or once it is empty


class Family:
    """The lines of one user that differ only in memory and in time limit."""

    __slots__ = ("is_overdue", "job", "lines", "request", "root", "user")

    def __init__(self, request: ResourceRequest, job: Job, *, is_alone: bool) -> None:
        self.request = request  # what its groups ask for, apart from memory
        self.user = job.user
        self.job = job if is_alone else None  # the job, if the family is only for that
        self.is_overdue = job.overdue
        self.lines: dict[tuple[int, float], Line] = {}  # by memory and time limit, with the parked ones
        self.root: Node | None = None  # None while all its lines are parked

    @property
    def is_crowded(self) -> bool:
        """Whether it has too many lines to try them all in each cycle."""
        return len(self.lines) > FEW_LINES

    def insert(self, line: Line) -> None:
        """Put a line into the tree."""
        line.is_in_tree, line.parent = True, None
        if (node := self.root) is None:
            self.root = line
            return
        while (bit := (node.code ^ line.code).bit_length() - 1) <= (node.bit if isinstance(node, Fork) else -2):
            assert isinstance(node, Fork)
            node = node.children[line.code >> node.bit & 1]
        above = node.parent
        self._replace(above, node, Fork(bit, node, line))
        update_minima(above)

    def remove(self, line: Line) -> None:
        """Take a line out of the tree. Its fork keeps its children, so that a search which has reached it can go on."""
        line.is_in_tree = False
        if (fork := line.parent) is None:
            self.root = None
            return
        self._replace(fork.parent, fork, fork.children[fork.children[0] is line])
        update_minima(fork.parent)

    def _replace(self, parent: Fork | None, old: Node, new: Node) -> None:
        """Put a node in the place of one of this parent's children, or of the root."""
        new.parent = parent
        if parent is None:
            self.root = new
        else:
            parent.children[parent.children[1] is old] = new

    def representatives(self) -> list[TaskGroup]:
        """Return its heads or, if it is crowded, just those with the least memory, time limit and rank."""
        if self.root is None or not self.is_crowded:
            return [line.groups[0] for line in self.lines.values() if line.is_in_tree]
        return list(dict.fromkeys(_line_with_least(self.root, field).groups[0] for field in range(3)))


def update_minima(fork: Fork | None) -> None:
    """Work out the minima of this fork and of those above it again, after a change below it."""
    while fork and (least := _lesser(fork.children[0].least, fork.children[1].least)) != fork.least:
        fork.least, fork = least, fork.parent


def _lesser(a: Least, b: Least) -> Least:
    return a[0] if a[0] < b[0] else b[0], a[1] if a[1] < b[1] else b[1], a[2] if a[2] < b[2] else b[2]


def _line_with_least(node: Node, field: int) -> Line:
    """Return the line below this node from which one field of its `least` comes."""
    while isinstance(node, Fork):
        node = node.children[node.children[0].least[field] != node.least[field]]
    assert isinstance(node, Line)
    return node


def _code(mem_bytes: int, limit_seconds: float) -> int:
    """Return a number that is unique to the two values, and whose leading bits are alike for similar values.

    It interleaves their bits as floating-point numbers (a Z-order curve), so it divides both on a logarithmic scale.
    Reading binary digits in base 4 is what spreads them out.
    """
    mem, limit = (int(f"{int.from_bytes(_DOUBLE.pack(each)):b}", 4) for each in (mem_bytes, limit_seconds))
    return (mem << 1 | limit) << 8 | mem_bytes & 255  # the last byte tells apart sizes that a float cannot
