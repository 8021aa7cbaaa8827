"""The fields of `sinfo`. A line of it is a partition with some of its nodes."""

from collections.abc import Callable

from taskyard.model.api import WorkerView
from taskyard.slurm import nodes, notation
from taskyard.slurm.columns import Field, fixed
from taskyard.slurm.fields import facts
from taskyard.slurm.nodes import Partition
from taskyard.slurm.notation import MIB, NULL, duration, moment

_UNKNOWN = "Unknown"
# The fields for which Taskyard has no data, under what Slurm prints where nothing is configured.
_WITHOUT_DATA = {
    "up": "a,available=AVAIL",
    "all": "g,groups S,allocnodes",
    "1": "p,prioritytier=PRIO_TIER priority=PRIO_TIER w,weight Y,cores Z,threads",
    "0": "port",
    "no": "r,root",
    "NO": "h,oversubscribe",
    "OFF": "M,preemptmode=PREEMPT_MODE",
    "UNLIMITED": "B,maxcpuspernode=MAX_CPUS_PER_NODE",
    "1-infinite": "s,size=JOB_SIZE",
    "N/A": "V,cluster",
    NULL: "comment extra",
}


class NodeField(Field[Partition]):
    """A field that describes one node. Nodes share a line only if they agree in all such fields that are shown."""

    def __init__(self, names: str, head: str, of_node: Callable[[WorkerView], object], *, empty: str = NULL) -> None:
        """Declare the field. It shows `empty` on the line of a partition without nodes."""
        super().__init__(names, head, lambda line: self._of_nodes(line.nodes) if line.nodes else empty)
        self.of_node = of_node

    def _of_nodes(self, alike: list[WorkerView]) -> object:
        return self.of_node(alike[0])


class SizeField(NodeField):
    """A number that nodes need to agree in only under --exact. Otherwise a line shows the least, and a + for more."""

    def __init__(self, names: str, head: str, of_node: Callable[[WorkerView], float], *, unit: str = "") -> None:
        super().__init__(names, head, of_node, empty=f"0{unit}")
        self._size, self._unit = of_node, unit

    def _of_nodes(self, alike: list[WorkerView]) -> object:
        sizes = set(map(self._size, alike))
        return f"{min(sizes):.15g}{'+' * (len(sizes) > 1)}{self._unit}"


def _spread(size: Callable[[WorkerView], float], spelling: str) -> Callable[[Partition], str]:
    """Make the value of a measurement, which is a range where the line's nodes differ in it."""

    def value(line: Partition) -> str:
        sizes = sorted(map(size, line.nodes))
        return "-".join(dict.fromkeys(format(each, spelling) for each in sizes[:1] + sizes[-1:])) or "N/A"

    return value


def _tally(line: Partition, size: Callable[[WorkerView], float], used: Callable[[WorkerView], float]) -> str:
    """Format a resource of the line's nodes as allocated/idle/other/total."""
    total, busy = sum(map(size, line.nodes)), sum(map(used, line.nodes))
    idle = sum(size(each) - used(each) for each in line.nodes if nodes.is_in_service(each))
    return "/".join(f"{number:g}" for number in (busy, idle, total - busy - idle, total))


def _node_tally(line: Partition) -> str:
    """Format the number of the line's nodes as allocated/idle/other/total."""
    return _tally(line, lambda node: 1, lambda node: node.cpus_used > 0)


def _drained_at(node: WorkerView) -> str:
    """Format when the node was drained."""
    return moment(node.drain.at if node.drain else None, _UNKNOWN)


def _drainer_with_uid(node: WorkerView) -> str:
    """Name the user who has drained the node."""
    return f"{node.drain.by}({facts.identity(node.drain.by)[0]})" if node.drain else _UNKNOWN


def _reservation(node: WorkerView) -> str:
    """Name the reservation that has the node now."""
    return nodes.reservation_name(booked) if (booked := nodes.booking(node)) else ""


FIELDS: list[Field[Partition]] = [
    Field("P partition", "PARTITION", lambda line: line.name + "*" * line.is_default),
    Field("R partitionname", "PARTITION", lambda line: line.name),
    Field("l time", "TIMELIMIT", lambda line: duration(line.queue.max_time).replace("UNLIMITED", "infinite")),
    Field("L defaulttime", "DEFAULTTIME", lambda line: duration(line.queue.default_time).replace("UNLIMITED", "n/a")),
    Field("I priorityjobfactor", "PRIO_JOB_FACTOR", lambda line: f"{line.queue.weight:g}"),
    Field("D nodes", "NODES", lambda line: len(line.nodes)),
    Field("N nodelist", "NODELIST", lambda line: notation.host_list(node.host for node in line.nodes)),
    Field("F nodeaiot", "NODES(A/I/O/T)", _node_tally),
    Field("A nodeai", "NODES(A/I)", lambda line: _node_tally(line).rsplit("/", 2)[0]),
    Field("C cpusstate", "CPUS(A/I/O/T)", lambda line: _tally(line, lambda n: n.cpus, lambda n: n.cpus_used)),
    Field("e freemem", "FREE_MEM", _spread(nodes.free_megabytes, "d")),
    Field("O cpusload", "CPU_LOAD", _spread(nodes.load, ".2f")),
    SizeField("c cpus", "CPUS", lambda node: node.cpus),
    SizeField("X sockets", "SOCKETS", lambda node: node.cpus),
    SizeField("z socketcorethread", "S:C:T", lambda node: node.cpus, unit=":1:1"),
    SizeField("m memory", "MEMORY", lambda node: node.mem // MIB),
    SizeField("d disk", "TMP_DISK", lambda node: (node.tmp or 0) // MIB),
    NodeField("n nodehost", "HOSTNAMES", lambda node: node.host, empty=""),
    NodeField("o nodeaddr", "NODE_ADDR", lambda node: node.host, empty=""),
    NodeField("T statelong", "STATE", lambda node: nodes.state(node)[0], empty="n/a"),
    NodeField("t statecompact", "STATE", lambda node: nodes.state(node)[1], empty="n/a"),
    NodeField("statecomplete", "STATECOMPLETE", lambda node: "+".join(nodes.state_and_flags(node)), empty="n/a"),
    NodeField("allocmem", "ALLOCMEM", lambda node: node.mem_used // MIB, empty="0"),
    NodeField("G gres", "GRES", nodes.gres),
    NodeField("gresused", "GRES_USED", nodes.gres_used),
    NodeField("f features", "AVAIL_FEATURES", nodes.features),
    NodeField("b features_act", "ACTIVE_FEATURES", nodes.features),
    NodeField("v version", "VERSION", lambda node: node.version or "N/A", empty="N/A"),
    NodeField("E reason", "REASON", lambda node: nodes.reason(node) or "none", empty="none"),
    NodeField("H timestamp", "TIMESTAMP", _drained_at, empty=_UNKNOWN),
    NodeField("u user", "USER", lambda node: node.drain.by if node.drain else _UNKNOWN, empty=_UNKNOWN),
    NodeField("U userlong", "USER", _drainer_with_uid, empty=_UNKNOWN),
    NodeField("i reservation", "RESERVATION", _reservation, empty=""),
    *fixed(_WITHOUT_DATA),
]
