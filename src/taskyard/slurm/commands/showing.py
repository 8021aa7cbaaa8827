"""`scontrol show`: describe jobs, nodes, partitions, reservations, host lists and the configuration."""

import os
import time
from collections.abc import Iterable, Iterator

from taskyard.client import BadInput, Client, NotFound
from taskyard.model.errors import TooLarge
from taskyard.model.text import natural_key, printable, quoted
from taskyard.slurm import nodes, notation, rows
from taskyard.slurm.commands import reserving
from taskyard.slurm.fields import records
from taskyard.slurm.nodes import Partition
from taskyard.slurm.options import CLUSTER, VERSION, Given, completed, no_more, unsupported

_CONFIGURATION = {
    "ClusterName": CLUSTER,
    "GresTypes": "gpu",
    "MaxArraySize": notation.MAX_ARRAY_SIZE,
    "MinJobAge": f"{rows.MIN_JOB_AGE_SECONDS} sec",
    "MpiDefault": "pmi2",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CPU_MEMORY",
    "SLURM_VERSION": VERSION,
}
# What Taskyard has none of, with the answer of a Slurm that has none either.
_ABSENT = {
    "licenses": "No licenses configured in Slurm.\n",
    **dict.fromkeys(("assoc_mgr", "burstbuffer", "daemons", "federation", "frontend", "topology"), ""),
}
_ENTITIES = (
    *("jobs", "jobid", "nodes", "nodename", "partitions", "partitionname", "reservations", "reservationname"),
    *("steps", "configuration", "aliases"),
)
_HOST_LISTS = ("hostnames", "hostlist", "hostlistsorted")
_LONGEST_FILE = notation.MIB


def show(client: Client, arguments: list[str], given: Given) -> None:
    """Print what the arguments of `scontrol show` ask for."""
    first, equals, value = arguments[0].partition("=")
    name, *more = ([value] if equals else []) + arguments[1:] or [""]
    no_more(more)
    match what := completed(first, [*_ENTITIES, *_HOST_LISTS, *_ABSENT]):
        case "hostnames" | "hostlist" | "hostlistsorted":
            print(_hosts(what, name))
        case "configuration":
            print(f"Configuration data as of {notation.moment(time.time(), '')}")
            print("\n".join(f"{key:23} = {setting}" for key, setting in _CONFIGURATION.items()))
        case "jobs" | "jobid":
            _print((records.job(row, details="details" in given) for row in _jobs(client, name)), given)
        case "steps":
            running = rows.Filter(ids=name.partition(".")[0] or None, states="RUNNING,SUSPENDED")
            _print(map(records.step, rows.find(client, running, since=None)), given)
        case "nodes" | "nodename":
            _print(_nodes(nodes.partitions(client), notation.hosts(name)), given)
        case "partitions" | "partitionname":
            found = [nodes.partition_named(client, name)] if name else nodes.partitions(client)
            _print(map(records.partition, found), given)
        case "reservations" | "reservationname":
            if not (reservations := reserving.reservations(client, name)):
                print(reserving.NONE)
            _print(map(reserving.record, reservations), given)
        case "aliases":  # a node has the name of its host
            print(*{printable(each.host) for each in client.workers() if each.host == (name or os.uname().nodename)})
        case _ if what in _ABSENT:
            print(_ABSENT[what], end="")
        case _:
            raise unsupported(f"scontrol show {quoted(first)}", "Show a job, node, partition, config or hostnames.")


def _hosts(what: str, text: str) -> str:
    """Expand a host list for `hostnames`, or else compress a list of hosts, which may be in a file."""
    if what == "hostnames":
        if not (text := text or os.environ.get("SLURM_JOB_NODELIST", "")):
            raise BadInput("there is no list of hosts outside a job. Give one, like node[1-4].")
        return "\n".join(map(printable, notation.hosts(text)))
    if text.startswith("/"):
        from taskyard.cli.items.itemfiles import read_script

        if len(text := read_script(text)) > _LONGEST_FILE:
            raise TooLarge("the file of hosts is past the limit of 1M. Name fewer.")
    hosts = notation.hosts(text)
    return printable(notation.host_list(sorted(hosts, key=natural_key) if what == "hostlistsorted" else hosts))


def _print(found: Iterable[Iterable[str]], given: Given) -> None:
    """Print records as indented blocks or, under --oneliner, each on one line."""
    for record in found:
        lines = map(printable, record)
        print(" ".join(lines) if "oneliner" in given else "\n   ".join(lines) + "\n")


def _jobs(client: Client, ids: str) -> list[rows.Row]:
    """Return the rows of these jobs or, without ids, of each unfinished or recent job."""
    found = rows.find(client, rows.Filter(ids=ids or None), since=time.time() - rows.MIN_JOB_AGE_SECONDS)
    if not found and ids:
        raise NotFound("Invalid job id specified")
    if not found:
        print("No jobs in the system")
    return found


def _nodes(partitions: list[Partition], names: list[str]) -> Iterator[Iterator[str]]:
    """Yield a record for each of the named nodes, or for all if none is named."""
    by_host = {node.host: node for partition in reversed(partitions) for node in partition.nodes}
    if unknown := set(names) - by_host.keys():
        raise NotFound(f"Node {quoted(min(unknown))} not found. `sinfo -N` lists them.")
    hosts_by_partition = {each.name: {node.host for node in each.nodes} for each in partitions}
    for node in [by_host[name] for name in names] or nodes.in_order(by_host):
        yield records.node(node, [name for name, hosts in hosts_by_partition.items() if node.host in hosts])
