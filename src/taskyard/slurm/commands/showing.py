"""`scontrol show`: describe jobs, nodes, partitions, host lists and the configuration."""

import os
import time
from collections.abc import Iterable, Iterator

from taskyard.client import BadInput, Client, NotFound
from taskyard.model.api import JobView, WorkerView
from taskyard.model.command import launch_placeholders
from taskyard.model.states import Rerun
from taskyard.model.text import from_bytes, printable, quoted, to_bytes
from taskyard.slurm import nodes, notation, rows
from taskyard.slurm.nodes import Partition
from taskyard.slurm.notation import MIB, duration, moment
from taskyard.slurm.options import CLUSTER, VERSION, no_more, unsupported
from taskyard.slurm.rows import Row
from taskyard.slurm.variables import SOURCE_VARIABLE

_KINDS = {ours.replace("_", "-"): theirs for theirs, ours in notation.DEPENDENCY_KINDS.items()}
_CONFIGURATION = {
    "ClusterName": CLUSTER,
    "MaxArraySize": notation.MAX_ARRAY_SIZE,
    "MinJobAge": f"{rows.MIN_JOB_AGE_SECONDS} sec",
    "MpiDefault": "none",
    "SLURM_VERSION": VERSION,
}


def show(client: Client, arguments: list[str], *, one_line: bool) -> None:
    """Print what the arguments of `scontrol show` ask for."""
    first, equals, value = arguments[0].partition("=")
    what = first.lower()
    name, *more = ([value] if equals else []) + arguments[1:] or [""]
    no_more(more)
    if what in ("hostname", "hostnames"):
        if not (text := name or os.environ.get("SLURM_JOB_NODELIST")):
            raise BadInput("there is no list of hosts outside a job. Give one, like node[1-4].")
        print("\n".join(map(printable, notation.hosts(text))))
    elif what in ("hostlist", "hostlistsorted"):
        hosts = notation.hosts(name)
        print(printable(notation.host_list(sorted(hosts) if what == "hostlistsorted" else hosts)))
    elif what in ("config", "configuration"):
        print("\n".join(f"{key:23} = {setting}" for key, setting in _CONFIGURATION.items()))
    elif what in ("job", "jobs", "jobid"):
        _print(_jobs(client, name), one_line)
    elif what in ("node", "nodes", "nodename"):
        _print(_nodes(nodes.partitions(client), notation.hosts(name)), one_line)
    elif what in ("part", "partition", "partitions", "partitionname"):
        if not (found := [each for each in nodes.partitions(client) if name in ("", each.name)]):
            raise NotFound(f"Partition {quoted(name)} not found. `sinfo` lists them.")
        _print(map(_partition, found), one_line)
    else:
        raise unsupported(f"scontrol show {quoted(first)}", "Show a job, node, partition, config or hostnames.")


def _print(records: Iterable[Iterable[str]], one_line: bool) -> None:
    """Print records as indented blocks, or each on one line."""
    for record in records:
        lines = map(printable, record)
        print(" ".join(lines) if one_line else "\n   ".join(lines) + "\n")


def _jobs(client: Client, ids: str) -> Iterator[Iterator[str]]:
    """Return a record for each of these jobs or, without ids, for each unfinished or recent job."""
    since = 0 if ids else time.time() - rows.MIN_JOB_AGE_SECONDS
    found = rows.find(client, rows.Filter(ids=ids or None), since=since)
    if not found and ids:
        raise NotFound("Invalid job id specified")
    if not found:
        print("No jobs in the system")
    views = {job: client.show(job, tasks=0) for job in {row.job.id for row in found}}
    return (_job(row, views[row.job.id]) for row in found)


def _job(row: Row, view: JobView) -> Iterator[str]:
    """Yield the lines of one job's record."""
    job, spec, asks = row.job, view.spec, row.asks
    array = f" ArrayJobId={job.id} ArrayTaskId={row.members}" if row.indexes else ""
    dependencies = (
        f"{_KINDS[each.kind]}:{each.job}" + ("" if each.index is None else f"_{each.index}")
        for each in view.dependencies
    )
    yield f"JobId={row.raw_id}{array} JobName={job.name}"
    yield f"UserId={job.user} Priority={asks.priority} Partition={job.queue}"
    yield f"JobState={row.state} Reason={row.reason} Dependency={','.join(dependencies) or '(null)'}"
    yield f"Restarts={row.restarts} ExitCode={row.exit_code[0]}:{row.exit_code[1]}"
    yield f"RunTime={duration(row.seconds, hours=True)} TimeLimit={duration(asks.time, hours=True)}"
    yield f"SubmitTime={moment(job.submitted_at, '')}"
    yield f"StartTime={moment(row.started_at, 'Unknown')} EndTime={moment(row.ends_at, 'Unknown')}"
    yield f"NodeList={notation.host_list(row.hosts)}"
    yield from (f"BatchHost={host}" for host in row.hosts[:1])
    yield f"NumNodes={row.nodes} NumCPUs={row.cpus:g} MinMemoryNode={notation.size(asks.mem)}"
    yield f"TRES={row.tres}"
    if spec is None:  # it is someone else's
        return
    variables = spec.task_env
    yield f"NumTasks={variables.get('SLURM_NTASKS', 1)} CPUs/Task={variables.get('SLURM_CPUS_PER_TASK', 1)}"
    yield f"Requeue={int(spec.rerun is not Rerun.NEVER)} BatchFlag={int(spec.script is not None)}"
    command = spec.shell or " ".join(spec.command) if spec.script is None else ""
    yield f"Command={command or _filled(variables.get(SOURCE_VARIABLE, '(null)'), row)}"
    yield f"WorkDir={spec.cwd}"
    for key, path in (("StdErr", spec.error or spec.output), ("StdOut", spec.output)):
        if path:
            yield f"{key}={os.path.join(spec.cwd, '/dev/null' if path == 'none' else _filled(path, row))}"
    if row.attempt and row.attempt.detail:
        yield f"Comment={row.attempt.detail}"


def _filled(text: str, row: Row) -> str:
    """Fill in a text's launch-time placeholders. Those whose values are not known yet are left as they are."""
    values = {name: f"{{{name}}}" for name in launch_placeholders.NAMES} | {"job": str(row.job.id), "brace": "{"}
    if row.index is not None:
        values |= {"index": str(row.index), "serial": str(row.raw_id)}
    if row.hosts:
        values["host"] = row.hosts[0]
    encoded = {key.encode(): to_bytes(value) for key, value in values.items()}
    return from_bytes(launch_placeholders.filled(to_bytes(text), encoded))


def _nodes(partitions: list[Partition], names: list[str]) -> Iterator[Iterator[str]]:
    """Yield a record for each of the named nodes, or for all if none is named."""
    by_host = {node.host: node for partition in reversed(partitions) for node in partition.nodes}
    for name in set(names) - by_host.keys():
        raise NotFound(f"Node {quoted(name)} not found. `sinfo -N` lists them.")
    for host in names or sorted(by_host):
        yield _node(by_host[host], [each.name for each in partitions if any(n.host == host for n in each.nodes)])


def _node(node: WorkerView, partitions: list[str]) -> Iterator[str]:
    """Yield the lines of one node's record."""
    yield f"NodeName={node.host}"
    yield f"CPUAlloc={node.cpus_used:g} CPUTot={node.cpus:g}"
    yield f"AvailableFeatures={nodes.features(node)}"
    yield f"Gres={nodes.gres(node)}"
    yield f"RealMemory={node.mem // MIB} AllocMem={node.mem_used // MIB}"
    yield f"State={nodes.state(node)[0].upper()}"
    yield f"Partitions={','.join(partitions)}"


def _partition(partition: Partition) -> Iterator[str]:
    """Yield the lines of one partition's record."""
    queue, members = partition.queue, partition.nodes
    cpus, gpus = sum(node.cpus for node in members), sum(len(node.gpus) for node in members)
    default_time = duration(queue.default_time, hours=True) if queue.default_time else "NONE"
    yield f"PartitionName={partition.name}"
    yield f"Default={'YES' if partition.is_default else 'NO'} DefaultTime={default_time}"
    yield f"MaxTime={duration(queue.max_time, hours=True)}"
    yield f"Nodes={notation.host_list(node.host for node in members) or '(null)'}"
    yield f"State=UP TotalCPUs={cpus:g} TotalNodes={len(members)}"
    yield f"DefMemPerNode={queue.default_mem // MIB if queue.default_mem else 'UNLIMITED'}"
    mem = notation.size(sum(node.mem for node in members))
    yield f"TRES=cpu={cpus:g},mem={mem},node={len(members)}" + (f",gres/gpu={gpus}" if gpus else "")
