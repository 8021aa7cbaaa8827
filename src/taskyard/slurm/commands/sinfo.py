"""`sinfo`: list partitions and nodes."""

import os
import time
from collections.abc import Callable

from taskyard.client import Client
from taskyard.model.api import WorkerView
from taskyard.slurm import nodes, notation
from taskyard.slurm.columns import Field, Layout
from taskyard.slurm.nodes import Partition
from taskyard.slurm.options import Given, Grammar, listed, no_more

GRAMMAR = Grammar(
    "sinfo",
    "[OPTIONS]",
    summary="List partitions and nodes, which are Taskyard's queues and its workers' hosts.",
    supported="""a,all M,clusters= d,dead e,exact o,format= O,Format= local l,long N,Node n,nodes= h,noheader
        p,partition= r,responding S,sort= t,states= s,summarize""",
    ignored="federation hide noconvert v,verbose",
    refused={
        "i,iterate=": "Use `watch sinfo`.",
        "R,list-reasons json yaml": "Use `taskyard workers`.",
        "T,reservation": "It has no reservations to list.",
    },
)
_PRESETS = {
    "summarize": "%#P %.5a %.10l %.16F %N",
    "Node long": "%#N %.6D %#P %.11T %4c %.6m %.8f %20E",
    "Node": "%#N %.6D %#P %6t",
    "long": "%#P %.5a %.10l %.6D %.11T %N",
    "": "%#P %.5a %.10l %.6D %.6t %N",
}


def _node_field(names: str, head: str, value: Callable[[WorkerView], object]) -> Field[Partition]:
    """Declare a field that describes one node. Nodes share a line only if they agree in all such fields shown."""
    field: Field[Partition] = Field(names, head, lambda line: value(line.nodes[0]) if line.nodes else "n/a")
    _NODE_FIELDS[field] = value
    return field


def _tally(line: Partition, size: Callable[[WorkerView], float], used: Callable[[WorkerView], float]) -> str:
    """Format a resource of the line's nodes as allocated/idle/other/total."""
    total, busy = sum(map(size, line.nodes)), sum(map(used, line.nodes))
    idle = sum(size(each) - used(each) for each in line.nodes if nodes.takes_work(each))
    return "/".join(f"{number:g}" for number in (busy, idle, total - busy - idle, total))


def _node_tally(line: Partition) -> str:
    """Format the number of the line's nodes as allocated/idle/other/total."""
    return _tally(line, lambda node: 1, lambda node: node.cpus_used > 0)


def _free_megabytes(node: WorkerView) -> int:
    return int(node.mem * (1 - (node.memory_percent or 0) / 100)) // notation.MIB


_NODE_FIELDS: dict[Field[Partition], Callable[[WorkerView], object]] = {}
FIELDS: list[Field[Partition]] = [
    Field("P partition", "PARTITION", lambda line: line.name + "*" * line.is_default),
    Field("R partitionname", "PARTITION", lambda line: line.name),
    Field("a available", "AVAIL", lambda line: "up"),
    Field("l time", "TIMELIMIT", lambda line: notation.duration(line.queue.max_time).replace("UNLIMITED", "infinite")),
    Field(
        "L defaulttime",
        "DEFAULTTIME",
        lambda line: notation.duration(line.queue.default_time).replace("UNLIMITED", "n/a"),
    ),
    Field("D nodes", "NODES", lambda line: len(line.nodes)),
    Field("N nodelist", "NODELIST", lambda line: notation.host_list(node.host for node in line.nodes)),
    Field("F nodeaiot", "NODES(A/I/O/T)", _node_tally),
    Field("A nodeai", "NODES(A/I)", lambda line: _node_tally(line).rsplit("/", 2)[0]),
    Field("C cpusstate", "CPUS(A/I/O/T)", lambda line: _tally(line, lambda n: n.cpus, lambda n: n.cpus_used)),
    _node_field("n nodehost", "HOSTNAMES", lambda node: node.host),
    _node_field("T statelong", "STATE", lambda node: nodes.state(node)[0]),
    _node_field("t statecompact", "STATE", lambda node: nodes.state(node)[1]),
    _node_field("c cpus", "CPUS", lambda node: f"{node.cpus:g}"),
    _node_field("m memory", "MEMORY", lambda node: node.mem // notation.MIB),
    _node_field("e freemem", "FREE_MEM", _free_megabytes),
    _node_field("allocmem", "ALLOCMEM", lambda node: node.mem_used // notation.MIB),
    _node_field("G gres", "GRES", nodes.gres),
    _node_field("gresused", "GRES_USED", lambda node: f"gpu:{sum(bool(gpu.holders) for gpu in node.gpus)}"),
    _node_field("f features", "AVAIL_FEATURES", nodes.features),
    _node_field("b features_act", "ACTIVE_FEATURES", nodes.features),
    _node_field("E reason", "REASON", lambda node: node.problem or "none"),
]


def sinfo(words: list[str]) -> int:
    """Run `sinfo` with these arguments, and return its exit status."""
    given, others = GRAMMAR.read(words)
    no_more(others)
    flags = next(flags for flags in _PRESETS if given.keys() >= set(flags.split()))
    text = given.get("format") or (not flags and os.environ.get("SINFO_FORMAT")) or _PRESETS[flags]
    layout = Layout(FIELDS, given.get("Format") or text, long=bool(given.get("Format")))
    node_fields = [_NODE_FIELDS[column.field] for column in layout.columns if column.field in _NODE_FIELDS]
    lines = []
    for partition in nodes.partitions(Client()):
        if partition.name not in (listed(given.get("partition")) or [partition.name]):
            continue
        alike: dict[object, list[WorkerView]] = {}
        for node in filter(lambda node: _is_wanted(node, given), partition.nodes):
            likeness = node.host if "Node" in given else tuple(value(node) for value in node_fields)
            alike.setdefault(likeness, []).append(node)
        groups = list(alike.values()) or ([] if "Node" in given else [[]])
        lines += [Partition(partition.name, partition.queue, group) for group in groups]
    layout.sort(lines, given.get("sort", "N" if "Node" in given else ""))
    if "long" in given and "noheader" not in given:
        print(time.ctime())
    layout.print(lines, head="noheader" not in given)
    return 0


def _is_wanted(node: WorkerView, given: Given) -> bool:
    """Return whether the node passes --responding, --dead, --states and --nodes."""
    silent, states = not node.state.is_attached, listed(given.get("states", "").lower())
    names = {name.rstrip("*") for name in nodes.state(node)} | {"all"}
    return (
        ("responding" if silent else "dead") not in given
        and (not states or not names.isdisjoint(states))
        and ("nodes" not in given or node.host in notation.hosts(given["nodes"]))
    )
