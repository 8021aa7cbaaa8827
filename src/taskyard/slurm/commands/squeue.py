"""`squeue`: list jobs."""

import os
import time

from taskyard.client import BadInput, Client
from taskyard.slurm import notation, rows
from taskyard.slurm.columns import Field, Layout
from taskyard.slurm.notation import duration, host_list, moment
from taskyard.slurm.options import CLUSTER, Given, Grammar, no_more
from taskyard.slurm.rows import Row

GRAMMAR = Grammar(
    "squeue",
    "[OPTIONS]",
    summary="List the jobs that are pending or running.",
    supported="""a,all r,array M,clusters= o,format= O,Format= i,iterate= j,jobs? local l,long me n,name= w,nodelist=
        h,noheader p,partition= S,sort= start t,states= u,user= users=""",
    ignored="array-unique federation hide noconvert P,priority sibling v,verbose",
    refused={
        "A,account= L,licenses= q,qos= R,reservation=": "Filter by --user, --name or --partition.",
        "s,steps": "It keeps no record of steps; list their jobs.",
        "json yaml": "Use `taskyard ls --json`.",
    },
)
_DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_START = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"
_PRESETS = {"start": _START, "long": _LONG}
_NONE = "(null)"


def _where_or_why(row: Row) -> str:
    """Return the NODELIST(REASON) column: the job's hosts, or why it waits or has failed."""
    return f"({row.reason})" if row.state == "PENDING" or row.reason != "None" else host_list(row.hosts)


def _gres(row: Row) -> str:
    """Format the GPUs and named resources that the job asks for on each node."""
    amounts = {"gpu": row.asks.gpus, **row.asks.resources}
    return ",".join(f"gres:{name}:{amount:g}" for name, amount in amounts.items() if amount) or "N/A"


FIELDS: list[Field[Row]] = [
    Field("i jobarrayid", "JOBID", lambda row: row.id),
    Field("A jobid", "JOBID", lambda row: row.raw_id),
    Field("F arrayjobid", "ARRAY_JOB_ID", lambda row: row.job.id),
    Field("K arraytaskid", "ARRAY_TASK_ID", lambda row: row.members or "N/A"),
    Field("j name", "NAME", lambda row: row.job.name),
    Field("u username", "USER", lambda row: row.job.user),
    Field("P partition", "PARTITION", lambda row: row.job.queue),
    Field("T state", "STATE", lambda row: row.state),
    Field("t statecompact", "ST", lambda row: rows.SHORT_STATES[row.state]),
    Field("r", "REASON", lambda row: row.reason),
    # PSI/J reads this field, and fails on a reason that it does not know.
    Field("reason", "REASON", lambda row: row.reason.replace("OutOfMemory", "NonZeroExitCode")),
    Field("R reasonlist", "NODELIST(REASON)", _where_or_why),
    Field("N nodelist", "NODELIST", lambda row: host_list(row.hosts)),
    Field("B batchhost", "EXEC_HOST", lambda row: row.hosts[0] if row.hosts else "n/a"),
    Field("D numnodes", "NODES", lambda row: row.nodes),
    Field("C numcpus", "CPUS", lambda row: f"{row.cpus:g}"),
    Field("c mincpus", "MIN_CPUS", lambda row: f"{row.asks.cpus:g}"),
    Field("m minmemory", "MIN_MEMORY", lambda row: notation.size(row.asks.mem)),
    Field("b tres-per-node gres", "TRES_PER_NODE", _gres),
    Field("tres-alloc tres", "TRES_ALLOC", lambda row: row.tres),
    Field("f feature", "FEATURES", lambda row: "&".join(map("=".join, row.asks.labels.items())) or _NONE),
    Field("M timeused", "TIME", lambda row: duration(row.seconds)),
    Field("l timelimit", "TIME_LIMIT", lambda row: duration(row.asks.time)),
    Field("L timeleft", "TIME_LEFT", lambda row: duration(row.asks.time and row.asks.time - row.seconds)),
    Field("V submittime", "SUBMIT_TIME", lambda row: moment(row.job.submitted_at, "N/A")),
    Field("S starttime", "START_TIME", lambda row: moment(row.started_at, "N/A")),
    Field("e endtime", "END_TIME", lambda row: moment(row.ends_at, "N/A")),
    Field("Q p prioritylong priority", "PRIORITY", lambda row: row.asks.priority),
    Field("y nice", "NICE", lambda row: -row.asks.priority),
    Field("Z workdir", "WORK_DIR", lambda row: row.job.cwd or _NONE),
    Field("exit_code", "EXIT_CODE", lambda row: row.exit_code[0] << 8 | row.exit_code[1]),
    Field("restartcnt", "RESTART_COUNT", lambda row: row.restarts),
    Field("cluster", "CLUSTER", lambda row: CLUSTER),
    Field("a account", "ACCOUNT", lambda row: _NONE),
    Field("q qos", "QOS", lambda row: _NONE),
    Field("k comment", "COMMENT", lambda row: _NONE),
    Field("v reservation", "RESERVATION", lambda row: _NONE),
    Field("Y schednodes", "SCHEDNODES", lambda row: _NONE),
]


def squeue(words: list[str]) -> int:
    """Run `squeue` with these arguments, and return its exit status."""
    given, others = GRAMMAR.read(words)
    if given.get("jobs") == "" and others:  # the value of -j is optional, so it may stand apart
        given["jobs"] = others.pop(0)
    no_more(others)
    client = Client(revive=False)
    layout = _layout(given)
    pause_seconds = notation.count(given.get("iterate", "0"), "iterate", 0)
    while True:
        found = _rows(client, given)
        layout.sort(found, given.get("sort") or os.environ.get("SQUEUE_SORT", "P,t"))
        if "noheader" not in given and ("long" in given or pause_seconds):
            print(time.ctime())
        each = (member for row in found for member in row.one_by_one()) if "array" in given else found
        layout.print(each, head="noheader" not in given)
        if not pause_seconds:
            return 0
        print(flush=True)
        time.sleep(pause_seconds)


def _layout(given: Given) -> Layout[Row]:
    """Choose the columns from the options, the environment or the defaults."""
    preset = next((text for flag, text in _PRESETS.items() if flag in given), None)
    if text := given.get("Format") or (not (given.get("format") or preset) and os.environ.get("SQUEUE_FORMAT2")):
        return Layout(FIELDS, text, long=True)
    return Layout(FIELDS, given.get("format") or preset or os.environ.get("SQUEUE_FORMAT") or _DEFAULT, long=False)


def _rows(client: Client, given: Given) -> list[Row]:
    """Fetch the rows that the options and the SQUEUE_ variables select."""
    states = given.get("states") or os.environ.get("SQUEUE_STATES") or ("PENDING" if "start" in given else None)
    wanted = rows.Filter(
        ids=given.get("jobs") or None,
        mine="me" in given,
        users=given.get("user") or given.get("users") or os.environ.get("SQUEUE_USERS"),
        names=given.get("name") or os.environ.get("SQUEUE_NAMES"),
        partitions=given.get("partition") or os.environ.get("SQUEUE_PARTITION"),
        states=states,
        nodes=given.get("nodelist"),
    )
    since: float | None = None
    if states is not None:
        since = 0 if wanted.ids else time.time() - rows.MIN_JOB_AGE_SECONDS
    found = rows.find(client, wanted, since=since)
    ids = notation.split(wanted.ids or "")
    if not found and len(ids) == 1 and not client.tasks([notation.job_id(ids[0])[0]], index=0, since=0):
        raise BadInput("Invalid job id specified")
    return found
