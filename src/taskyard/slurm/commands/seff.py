"""`seff`: compare what a job has used with what it asked for."""

from collections.abc import Iterator

from taskyard.client import BadInput, Client, NotFound
from taskyard.model.text import printable, quoted
from taskyard.slurm import rows
from taskyard.slurm.commands.sstat import live_records
from taskyard.slurm.fields import facts, of_sacct
from taskyard.slurm.fields.of_sacct import Record
from taskyard.slurm.notation import clock
from taskyard.slurm.options import CLUSTER, Grammar, no_more

GRAMMAR = Grammar(
    "seff",
    "ID",
    summary="Show how much of its CPUs and memory a job has used. For an array, name a member, as in 12_3.",
    supported="",
    ignored="d,debug",
    refused={},
)


def seff(words: list[str]) -> int:
    """Run `seff` with these arguments, and return its exit status."""
    _, others = GRAMMAR.read(words)
    if not others:
        raise BadInput("no job was given. Name one, as in `seff 12`.")
    no_more(others[1:])
    found = rows.find(client := Client(), rows.Filter(ids=others[0]), since=0)
    if not found:
        raise NotFound(f"Job {quoted(others[0])} not found. `sacct` lists your jobs.")
    row = max(found, key=lambda row: row.indexes[-1][-1] if row.indexes else 0)  # the last member has the array's id
    is_running = row.started_at is not None and row.ended_at is None
    record = live_records(client, [row])[0] if is_running else of_sacct.record_of(row)
    print("\n".join(map(printable, _lines(record))))
    return 0


def _lines(record: Record) -> Iterator[str]:
    """Yield the lines of the report, under the labels that Slurm's has."""
    row = record.row
    yield f"Job ID: {row.raw_id}"
    if row.indexes:
        yield f"Array Job ID: {row.id}"
    yield f"Cluster: {CLUSTER}"
    yield f"User/Group: {row.job.user}/{facts.identity(row.job.user)[2]}"
    yield f"State: {of_sacct.state(row)}" + (f" (exit code {row.exit_code[0]})" if row.ended_at else "")
    if row.cpus == 1:
        yield "Cores: 1"
    else:
        yield f"Nodes: {row.nodes}"
        yield f"Cores per node: {row.asks.cpus:g}"
    if row.started_at is None:
        yield "Efficiency not available for jobs that have not started."
        return
    used, allocated = of_sacct.total(record, "cpu"), row.exact_seconds * row.cpus
    yield f"CPU Utilized: {clock(used)}"
    yield f"CPU Efficiency: {_percent(used, allocated)} of {clock(allocated)} core-walltime"
    yield f"Job Wall-clock time: {clock(row.seconds)}"
    peak, limit = of_sacct.total(record, "mem"), (row.asks.mem or 0) * row.nodes
    yield f"Memory Utilized: {_size(peak)}" + " (estimated maximum)" * (row.nodes > 1)
    yield f"Memory Efficiency: {_percent(peak, limit)} of {_size(limit)}" + " (it has no --mem)" * (not limit)
    if loads := [node.amounts["gres/gpuutil"] for node in record.nodes if "gres/gpuutil" in node.amounts]:
        yield f"GPU Efficiency: {_percent(sum(loads), 100 * len(loads))} of {row.asks.gpus * row.nodes:g} GPUs"
        yield f"GPU Memory Utilized: {_size(of_sacct.total(record, 'gres/gpumem'))}"
    if row.ended_at is None:
        yield "The job has not ended, so these are its figures so far."


def _percent(part: float, whole: float) -> str:
    return f"{100 * part / whole if whole else 0:.2f}%"


def _size(size_bytes: float) -> str:
    """Format a size in megabytes, or in the largest unit above that of which it has at least one."""
    power = next((power for power in (4, 3) if size_bytes >= 1024**power), 2)
    return f"{size_bytes / 1024**power:.2f} {' KMGT'[power]}B"
