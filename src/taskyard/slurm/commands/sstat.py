"""`sstat`: show what running jobs use."""

from taskyard.client import BadInput, Client
from taskyard.model.limits import MAX_SPREAD
from taskyard.model.reporting.use import RunningQuery, RunningTask, Use
from taskyard.slurm import notation, rows
from taskyard.slurm.fields import of_sacct
from taskyard.slurm.fields.accounting_table import Table, print_names
from taskyard.slurm.fields.of_sacct import NodeUse, Record
from taskyard.slurm.options import Grammar, no_more, tell
from taskyard.slurm.rows import Row

GRAMMAR = Grammar(
    "sstat",
    "[OPTIONS] --jobs=ID[,ID...]",
    summary="Show the CPU time, memory and GPU use of running jobs.",
    supported="a,allsteps o,format= fields= e,helpformat j,jobs= n,noheader p,parsable P,parsable2 i,pidformat",
    ignored="noconvert v,verbose",
    refused={},
)
_DEFAULT = f"""JobID,{of_sacct.MEMORY_AND_CPU},{of_sacct.FREQUENCIES},{of_sacct.ENERGY_AND_DISK},{of_sacct.TRES_IN},
    {of_sacct.TRES_OUT}"""


def sstat(words: list[str]) -> int:
    """Run `sstat` with these arguments, and return its exit status. As in Slurm, it is 0 if a job does not run."""
    given, others = GRAMMAR.read(words, lists=("jobs", "format"))
    if "helpformat" in given:
        print_names(of_sacct.SSTAT_FIELDS)
        return 0
    if "jobs" not in given and others:
        given["jobs"] = others.pop(0)
    no_more(others)
    preset = "JobID,Nodelist,Pids" if "pidformat" in given else _DEFAULT
    table = Table("sstat", of_sacct.SSTAT_FIELDS, given.get("format") or given.get("fields") or preset, given)
    # A job is measured as a whole, so each of its steps stands for it.
    ids = dict.fromkeys(each.partition(".")[0] for each in notation.split(given.get("jobs", "")))
    if not ids:
        raise BadInput("no job was given. Name one, as in `sstat -j 12`.")
    client, records = Client(revive=False), []
    for each in ids:
        found = rows.find(client, rows.Filter(ids=each, states="RUNNING,COMPLETING,SUSPENDED"), since=None)
        if not found:
            tell("sstat", f"error: no steps running for job {each}. `sacct -j {each}` has the use of a finished job.")
        records += live_records(client, found)
    table.print(records)
    return 0


def live_records(client: Client, found: list[Row]) -> list[Record]:
    """Return these running rows of one job, each with its latest measurements."""
    if not found:
        return []
    running = client.running(RunningQuery(job=found[0].job.id, limit=MAX_SPREAD)).tasks
    by_index = {task.index: task for task in running}
    records = []
    for row in found:
        tasks = [(each.host, by_index[index]) for each in row.parts if (index := each.indexes[0][0]) in by_index]
        peaks = [_node_use(host, task, task.so_far) for host, task in tasks]
        records.append(Record(row, peaks, [_node_use(host, task, task.usage) for host, task in tasks]))
    return records


def _node_use(host: str, task: RunningTask, use: Use | None) -> NodeUse:
    """Return a task's CPU time so far, with the other figures of `use`."""
    use, mean_cpus = use or Use(), task.so_far.cpus if task.so_far else None
    cpu_seconds = None if mean_cpus is None else mean_cpus * task.seconds
    return of_sacct.node_use(host, cpu_seconds, use.mem_bytes, use.gpu_percent, use.gpu_mem_bytes)
