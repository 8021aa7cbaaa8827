"""`sacct`: list jobs, including finished ones."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from math import inf

from msgspec.structs import replace

from taskyard.client import BadInput, Client
from taskyard.model.reporting.listing import TaskGroup
from taskyard.model.states import UNFINISHED
from taskyard.model.text import printable, quoted
from taskyard.slurm import notation, rows
from taskyard.slurm.begin_time import unix_time
from taskyard.slurm.fields import facts, of_sacct
from taskyard.slurm.fields.accounting_table import Table, print_names
from taskyard.slurm.options import Given, Grammar, listed, no_more, notify
from taskyard.slurm.rows import Row

GRAMMAR = Grammar(
    "sacct",
    "[OPTIONS]",
    summary="List jobs, including finished ones. By default, these are your jobs since midnight.",
    supported="""A,accounts= L,allclusters X,allocations a,allusers array x,associations= B,batch-script b,brief
        M,clusters= C,constraints= delimiter= D,duplicates E,endtime= env-vars expand-patterns F,flags= o,format=
        fields= gid= g,group= e,helpformat helpstate j,jobs= local l,long name= I,ncpus= i,nnodes= noconvert N,nodelist=
        n,noheader p,parsable P,parsable2 r,partition= q,qos= R,reason= S,starttime= s,state= K,timelimit-max=
        k,timelimit-min= T,truncate u,user= uid= units= W,wckeys=""",
    ignored="c,completion federation use-local-uid v,verbose whole-hetjob?",
    refused={"f,file=": "Drop the option.", "json? yaml?": "Use `taskyard show --json`."},
)
_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_PRESETS = {
    "brief": "JobID,State,ExitCode",
    "long": f"""JobID,JobIDRaw,JobName,Partition,{of_sacct.MEMORY_AND_CPU},AllocCPUS,Elapsed,State,ExitCode,
        {of_sacct.FREQUENCIES},ReqMem,{of_sacct.ENERGY_AND_DISK},ReqTRES,AllocTRES,{of_sacct.TRES_IN},
        TRESUsageOutMax,TRESUsageOutMaxNode,TRESUsageOutMaxTask,TRESUsageOutAve,TRESUsageOutTot""",
}
# For each option that lists values: the values that a row has. No job has an association or flags.
_LISTS: dict[str, Callable[[Row], tuple[str, ...]]] = {
    "accounts": lambda row: (facts.account(row),),
    "qos": lambda row: (facts.qos(row),),
    "wckeys": lambda row: (facts.wckey(row),),
    "reason": lambda row: (row.reason,),
    **dict.fromkeys(("group", "gid"), lambda row: facts.identity(row.job.user)[1:]),
    **dict.fromkeys(("associations", "flags"), lambda row: ()),
}


def sacct(words: list[str]) -> int:
    """Run `sacct` with these arguments, and return its exit status."""
    if "|" in words:  # Snakemake passes a pipeline that no shell has seen
        notify("sacct", "ignoring the | and what follows it, which is for a shell")
        words = words[: words.index("|")]
    given, others = GRAMMAR.read(words, lists=("jobs", "format", "name", "state", "user", "partition", *_LISTS))
    no_more(others)
    if given.keys() & {"helpformat", "helpstate"}:
        print_names(rows.SHORT_STATES if "helpstate" in given else of_sacct.SACCT_FIELDS)
        return 0
    preset = next((fields for flag, fields in _PRESETS.items() if flag in given), None)
    chosen = given.get("format") or given.get("fields") or preset or os.environ.get("SACCT_FORMAT") or _DEFAULT
    table = Table("sacct", of_sacct.SACCT_FIELDS, chosen, given)
    if (texts := given.keys() & {"batch-script", "env-vars"}) and "jobs" not in given:
        raise BadInput(f"--{min(texts)} needs --jobs. Name a job.")
    found = _rows(client := Client(), given)
    if texts:
        for job in dict.fromkeys(row.job.id for row in found):
            _print_submission(client, job, given)
    else:
        each = (member for row in found for member in row.one_by_one()) if "array" in given else found
        table.print(map(of_sacct.record_of, each))
    return 0


def _rows(client: Client, given: Given) -> list[Row]:
    """Fetch the rows that the options select. By default those are the caller's jobs since midnight."""
    ids = None
    if "jobs" in given:  # steps are not recorded, and a job's own row has the figures of its `batch` step
        named = (each.removesuffix(".batch") for each in notation.split(given["jobs"]))
        ids = ",".join(each for each in named if not re.fullmatch(r".*\.(?:[0-9]+|extern)", each))
    users = given.get("user") or given.get("uid")
    wanted = rows.Filter(
        ids=ids,
        mine=not (users or ids is not None or "allusers" in given),
        users=users,
        names=given.get("name"),
        partitions=given.get("partition"),
        nodes=given.get("nodelist"),
    )
    since = 0 if ids and "starttime" not in given else unix_time(given.get("starttime", "today"), "starttime")
    # For `now`, the server's clock may be ahead of this one.
    until = inf if given.get("endtime", "now") == "now" else unix_time(given["endtime"], "endtime")
    tests, states = list(_tests(given)), rows.state_names(given.get("state"))
    found = [row for row in rows.find(client, wanted, since=since) if row.job.submitted_at <= until]
    if "duplicates" in given:
        found = [each for row in found for each in (*_earlier(client, row), row) if (each.ended_at or inf) >= since]
    if states and given.keys() & {"starttime", "endtime"}:
        found = [row for row in found if states & _states_between(row, since, until)]
    elif states:
        found = [row for row in found if states & {row.state, of_sacct.state(row)}]
    found = [row for row in found if all(test(row) for test in tests)]
    return [_truncated(row, since, until) for row in found] if "truncate" in given else found


def _tests(given: Given) -> Iterator[Callable[[Row], bool]]:
    """Yield a test of a row for each of the filters that the server does not apply."""

    def among(option: str) -> Callable[[Row], bool]:
        values = set(listed(given[option].lower()))
        return lambda row: not values.isdisjoint(map(str.lower, _LISTS[option](row)))

    yield from (among(option) for option in _LISTS if given.get(option))
    if features := set(listed(given.get("constraints"))):
        yield lambda row: features <= set(re.split(r"[][()&|,=]", facts.features(row)))
    if "ncpus" in given:
        cpus = _bounds(given["ncpus"], "ncpus")
        yield lambda row: cpus[0] <= row.cpus <= cpus[1]
    if "nnodes" in given:
        nodes = _bounds(given["nnodes"], "nnodes")
        yield lambda row: nodes[0] <= row.nodes <= nodes[1]
    if "timelimit-min" in given:
        least = notation.minutes(given["timelimit-min"], "timelimit-min") or inf
        most = notation.minutes(given.get("timelimit-max", given["timelimit-min"]), "timelimit-max") or inf
        yield lambda row: least * 60 <= (row.asks.time or inf) <= most * 60


def _bounds(text: str, option: str) -> tuple[int, int]:
    """Parse a number, or a range such as `2-8`, into its least and its greatest value."""
    if not (span := notation.span(text)):
        raise BadInput(f"--{option}: {quoted(text)} is not a number or a range. Write it like 4 or 2-8.")
    return span[0], span[-1]


def _states_between(row: Row, since: float, until: float) -> set[str]:
    """Return the states that a row had at some time in this period, which overlaps its lifetime."""
    states = {"PENDING"} if (row.started_at or inf) >= since else set()
    if row.started_at and row.started_at <= until:
        states.add("RUNNING")
    return states | {of_sacct.state(row)} if (row.ended_at or time.time()) <= until else states


def _earlier(client: Client, row: Row) -> Iterator[Row]:
    """Yield a row for each attempt before the present one. Of a job on several nodes, they are its first node's."""
    if not row.restarts or not row.group.indexes:
        return
    for member in row.one_by_one():
        index = row.group.indexes[0][0] if member.index is None else member.index
        for task in client.show(f"{row.job.id}.{index}").tasks:
            for attempt in task.attempts[: row.restarts]:
                host = row.lookups.hosts.get(attempt.worker, attempt.worker)
                group = TaskGroup(indexes=[], state=attempt.state, attempts=attempt.number, attempt=attempt, host=host)
                yield replace(member, job=replace(row.job, groups=[group]), group=group, hosts=[host], is_earlier=True)


def _truncated(row: Row, since: float, until: float) -> Row:
    """Return the row with its start and its end moved into this period."""
    if row.attempt is None or row.started_at is None:
        return row
    start, end = min(max(row.started_at, since), until), min(row.ended_at or inf, until)
    is_open = row.group.state in UNFINISHED and end > time.time()
    attempt = replace(row.attempt, started_at=start, ended_at=None if is_open else end)
    return replace(row, group=replace(row.group, attempt=attempt))


def _print_submission(client: Client, job: int, given: Given) -> None:
    """Print a job's script or its environment, for --batch-script or --env-vars."""
    is_script = "batch-script" in given
    view = client.show(job, tasks=0, env=not is_script)
    if "noheader" not in given:
        print(f"{'Batch Script' if is_script else 'Environment used'} for {job}\n{'-' * 80}", flush=True)
    if is_script:
        sys.stdout.buffer.write(facts.script(view) or b"NONE\n")
    else:
        print("\n".join(printable(f"{name}={value}") for name, value in (view.env or {}).items()) or "NONE")
