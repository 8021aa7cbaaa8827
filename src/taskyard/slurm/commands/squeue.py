"""`squeue`: list jobs."""

import os
import time

from taskyard.client import BadInput, Client
from taskyard.slurm import notation, rows
from taskyard.slurm.columns import Layout, print_repeatedly
from taskyard.slurm.fields import facts
from taskyard.slurm.fields.of_squeue import FIELDS, STEP_FIELDS
from taskyard.slurm.options import Given, Grammar, listed, no_more
from taskyard.slurm.rows import Row

GRAMMAR = Grammar(
    "squeue",
    "[OPTIONS]",
    summary="List the jobs that are pending or running.",
    supported="""A,account= a,all r,array M,clusters= expand-patterns o,format= O,Format= helpformat helpFormat
        helpstate i,iterate= j,jobs? L,licenses= local l,long me n,name= w,nodelist= h,noheader notme only-job-state
        p,partition= q,qos= R,reservation= S,sort= start t,states= s,steps? u,user= users=""",
    ignored="array-unique federation hide noconvert P,priority sibling v,verbose",
    refused={"json? yaml?": "Use `taskyard ls --json`."},
)
_DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_PRESETS = {
    "only-job-state": "%.18i %.2t",
    "steps": "%.15i %.8j %.9P %.8u %.9M %N",
    "start": "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R",
    "long": "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R",
}
_VARIABLES = {
    "name": "SQUEUE_NAMES",
    "user": "SQUEUE_USERS",
    **{
        name: f"SQUEUE_{name.upper()}"
        for name in ("account", "array", "licenses", "partition", "qos", "sort", "states")
    },
}


def squeue(words: list[str]) -> int:
    """Run `squeue` with these arguments, and return its exit status."""
    given, others = GRAMMAR.read(words)
    for name in ("jobs", "steps"):
        if given.get(name) == "" and others:  # its value is optional, so it may stand apart
            given[name] = others.pop(0)
    no_more(others)
    if "users" in given:
        given["user"] = given["users"]
    given = {name: os.environ[variable] for name, variable in _VARIABLES.items() if os.environ.get(variable)} | given
    layout = _layout(given)
    if given.keys() & {"helpformat", "helpFormat", "helpstate"}:
        print("\n".join(rows.SHORT_STATES if "helpstate" in given else layout.names(long="helpFormat" in given)))
        return 0
    client = Client(revive=False)

    def fetch() -> list[Row]:
        found = _rows(client, given)
        layout.sort(found, given.get("sort") or ("S" if "start" in given else "P,t,-p"))
        return found

    print_repeatedly(layout, fetch, given, expand=Row.one_by_one if "array" in given else None)
    return 0


def _layout(given: Given) -> Layout[Row]:
    """Choose the columns from the options, the environment or the defaults."""
    fields = STEP_FIELDS if "steps" in given else FIELDS
    preset = next((text for flag, text in _PRESETS.items() if flag in given), None)
    if text := given.get("Format") or (not (given.get("format") or preset) and os.environ.get("SQUEUE_FORMAT2")):
        return Layout(fields, text, long=True)
    return Layout(fields, given.get("format") or preset or os.environ.get("SQUEUE_FORMAT") or _DEFAULT, long=False)


def _rows(client: Client, given: Given) -> list[Row]:
    """Fetch the rows that the options select."""
    states = given.get("states") or ("PENDING" if "start" in given else None)
    steps = ",".join(each.partition(".")[0] for each in notation.split(given.get("steps", "")))
    wanted = rows.Filter(
        ids=given.get("jobs") or steps or None,
        mine="me" in given,
        users=given.get("user"),
        names=given.get("name"),
        partitions=given.get("partition"),
        states="RUNNING,SUSPENDED" if "steps" in given else states,
        nodes=given.get("nodelist"),
    )
    remembered_since = time.time() - rows.MIN_JOB_AGE_SECONDS
    found = rows.find(client, wanted, since=None if states is None else remembered_since)
    ids = notation.split(wanted.ids or "")
    if not found and len(ids) == 1 and not client.tasks([notation.job_id(ids[0])[0]], index=0, since=remembered_since):
        raise BadInput("Invalid job id specified")
    for option, fact in (("account", facts.account), ("qos", facts.qos)):
        if values := listed(given.get(option, "").lower()):
            found = [row for row in found if fact(row).lower() in values]
    if "notme" in given:
        me = client.identity().user
        found = [row for row in found if row.job.user != me]
    return [] if given.get("licenses") or given.get("reservation") else found
