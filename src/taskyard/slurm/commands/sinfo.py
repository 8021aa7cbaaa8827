"""`sinfo`: list partitions and nodes."""

import os
from collections.abc import Callable

from taskyard.client import BadInput, Client
from taskyard.model.api import WorkerView
from taskyard.model.text import quoted
from taskyard.slurm import nodes, notation
from taskyard.slurm.columns import Layout, print_repeatedly
from taskyard.slurm.fields.of_sinfo import FIELDS, NodeField, SizeField
from taskyard.slurm.nodes import Partition
from taskyard.slurm.options import Given, Grammar, listed, no_more

GRAMMAR = Grammar(
    "sinfo",
    "[OPTIONS]",
    summary="List partitions and nodes, which are Taskyard's queues and its workers' hosts.",
    supported="""a,all M,clusters= d,dead e,exact o,format= O,Format= helpformat helpFormat helpstate i,iterate=
        R,list-reasons local l,long N,Node n,nodes= h,noheader p,partition= T,reservation r,responding S,sort=
        t,states= s,summarize""",
    ignored="federation F,future hide noconvert v,verbose",
    refused={"json? yaml?": "Use `taskyard workers --json`."},
)
_PRESETS = {
    "summarize": "%#P %.5a %.10l %.16F %N",
    "Node long": "%#N %.6D %.#P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
    "Node": "%#N %.6D %.#P %6t",
    "list-reasons long": "%20E %12U %19H %6t %N",
    "list-reasons": "%20E %9u %19H %N",
    "long": "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
    "": "%#P %.5a %.10l %.6D %.6t %N",
}
_STATES = """all alloc allocated blocked cloud comp completing down drain drained draining drng fail future futr
    idle maint mix mixed no_respond not_responding npc perfctrs planned power_down powered_down powering_down
    powering_up reboot reboot_issued reboot_requested reserved resv unk unknown"""
_FLAGS = {"not_responding": "no_respond", "maintenance": "maint", "reserved": "resv"}  # with their names in --states
# The order of the lines of one partition.
_STATE_ORDER = ("down*", "drng", "drain", "mix$", "alloc$", "maint", "resv", "mix", "alloc", "idle")


def sinfo(words: list[str]) -> int:
    """Run `sinfo` with these arguments, and return its exit status."""
    given, others = GRAMMAR.read(words)
    no_more(others)
    for name in ("partition", "sort"):
        if value := os.environ.get(f"SINFO_{name.upper()}"):
            given.setdefault(name, value)
    flags = next(flags for flags in _PRESETS if given.keys() >= set(flags.split()))
    text = given.get("format") or (not flags and os.environ.get("SINFO_FORMAT")) or _PRESETS[flags]
    layout = Layout(FIELDS, given.get("Format") or text, long=bool(given.get("Format")))
    if given.keys() & {"helpformat", "helpFormat", "helpstate"}:
        print("\n".join(_STATES.split() if "helpstate" in given else layout.names(long="helpFormat" in given)))
        return 0
    is_wanted, client = _node_filter(given), Client()
    if "reservation" in given:
        from taskyard.slurm.commands import reserving

        reserving.print_table(client, head="noheader" not in given)
        return 0
    print_repeatedly(layout, lambda: _lines(nodes.partitions(client), layout, is_wanted, given), given)
    return 0


def _lines(
    partitions: list[Partition], layout: Layout[Partition], is_wanted: Callable[[WorkerView], bool], given: Given
) -> list[Partition]:
    """Group the nodes into lines. Partitions share a line if the columns do not tell them apart."""
    fields = [column.field for column in layout.columns]
    of_nodes = [each for each in fields if isinstance(each, NodeField)]
    dividing = [each for each in of_nodes if "exact" in given or not isinstance(each, SizeField)]
    of_queues = [each for each in fields if each not in of_nodes]
    lists_empty_ones = "Node" not in given and any(each.head == "PARTITION" for each in fields)
    lines: dict[object, tuple[Partition, dict[str, WorkerView]]] = {}
    for partition in partitions:
        if partition.name not in (listed(given.get("partition")) or [partition.name]):
            continue
        bare = Partition(partition.name, partition.queue, [])
        likeness = partition.name if "Node" in given else tuple(field.value(bare) for field in of_queues)
        wanted = sorted(filter(is_wanted, partition.nodes), key=lambda node: _STATE_ORDER.index(nodes.state(node)[1]))
        for node in wanted:
            its_own = node.host if "Node" in given else tuple(field.of_node(node) for field in dividing)
            lines.setdefault((likeness, its_own), (bare, {}))[1][node.host] = node
        if lists_empty_ones and not wanted:
            lines[likeness] = bare, {}
    found = [Partition(bare.name, bare.queue, nodes.in_order(by_host)) for bare, by_host in lines.values()]
    layout.sort(found, given.get("sort", "N,R" if "Node" in given else ""))
    return found


def _node_filter(given: Given) -> Callable[[WorkerView], bool]:
    """Return a test of whether a node passes --responding, --dead, --states, --list-reasons and --nodes."""
    text = given.get("states", "down,drain" if "list-reasons" in given else "all").lower()
    states, hosts = set(listed(text.replace("&", ","))) or {"all"}, set(notation.hosts(given.get("nodes", "")))
    if unknown := states - set(_STATES.split()):
        raise BadInput(
            f"{quoted(min(unknown))} is not a node's state. Give one such as idle, mixed, allocated, drain or down."
        )

    def is_wanted(node: WorkerView) -> bool:
        names = {"all", *(name.rstrip("*$") for name in nodes.state(node)), *nodes.state_and_flags(node)}
        names |= {short for long, short in _FLAGS.items() if long in names}
        return (
            ("dead" if node.state.is_attached else "responding") not in given
            and (states <= names if "&" in text else not names.isdisjoint(states))
            and ("nodes" not in given or node.host in hosts)
            and ("list-reasons" not in given or not nodes.is_in_service(node))
        )

    return is_wanted
