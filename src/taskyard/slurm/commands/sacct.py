"""`sacct`: list jobs, including finished ones."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta

from taskyard.client import BadInput, Client
from taskyard.model.text import printable, quoted
from taskyard.slurm import notation, rows
from taskyard.slurm.notation import duration, moment
from taskyard.slurm.options import CLUSTER, Given, Grammar, listed, no_more, notify, unsupported
from taskyard.slurm.rows import Row

GRAMMAR = Grammar(
    "sacct",
    "[OPTIONS]",
    summary="List jobs, including finished ones. By default, these are your jobs since midnight.",
    supported="""L,allclusters X,allocations a,allusers b,brief M,clusters= delimiter= E,endtime= o,format= fields=
        e,helpformat j,jobs= local l,long name= noconvert N,nodelist= n,noheader p,parsable P,parsable2 r,partition=
        S,starttime= s,state= u,user= uid= units=""",
    ignored="c,completion federation use-local-uid v,verbose whole-hetjob?",
    refused={
        """A,accounts= x,associations= C,constraints= F,flags= g,group= gid= I,ncpus= i,nnodes= q,qos= R,reason=
        K,timelimit-max= k,timelimit-min= W,wckeys=""": "Filter by --jobs, --user, --name, --partition or --state.",
        "B,batch-script": "Use `scontrol write batch_script`.",
        "D,duplicates env-vars f,file= json T,truncate yaml": "`taskyard show` has every attempt, and --json.",
    },
)
_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_LONG = "JobID,JobIDRaw,JobName,Partition,MaxRSS,AllocCPUS,Elapsed,TotalCPU,State,ExitCode,ReqMem,ReqTRES,AllocTRES"
_PRESETS = {"brief": "JobID,State,ExitCode", "long": _LONG}
_ISO_FORMATS = "%Y-%m-%dT%H:%M:%S", "%Y-%m-%dT%H:%M", "%Y-%m-%d", "%Y-%m-%d-%H:%M"
_US_FORMATS = "%m/%d/%y", "%m/%d/%y-%H:%M", "%m%d%y"
_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}


class _Bytes(int):
    """A size, which --units converts."""


def _cpus(row: Row) -> str:
    """Format the row's number of CPUs."""
    return f"{row.cpus:g}"


def _cpu_time(row: Row) -> int:
    """Return the CPU-seconds that were allocated: the run time times the number of CPUs."""
    return int(row.seconds * row.cpus)


def _total_cpu(row: Row) -> str:
    """Format the CPU time that was used, with milliseconds if it is under an hour."""
    seconds = (row.attempt and row.attempt.cpu_seconds) or 0
    if 0 < seconds < 3600:
        return f"{int(seconds // 60):02}:{int(seconds % 60):02}.{int(seconds % 1 * 1000):03}"
    return _clock(seconds)


def _clock(seconds: float | None) -> str:
    """Format a duration as [DAYS-]HH:MM:SS."""
    return duration(seconds, hours=True)


def _raw_id(row: Row) -> int:
    """Return the row's JobIDRaw.

    In Slurm an array's last member has the id of the whole. Snakemake finds its arrays only by that.
    """
    return row.job.id if row.indexes and row.index == row.job.last_index else row.raw_id


def _exit_code(row: Row) -> str:
    """Format the row's exit as STATUS:SIGNAL."""
    return ":".join(map(str, row.exit_code))


# Each field's default width, which is negative for left alignment, and how to get its value. An abbreviated name
# means the first field that begins with it.
FIELDS: dict[str, tuple[int, Callable[[Row], object]]] = {
    "Account": (10, lambda row: ""),
    "AllocCPUS": (10, _cpus),
    "AllocNodes": (10, lambda row: row.nodes),
    "AllocTRES": (10, lambda row: row.tres if row.started_at else ""),
    "Cluster": (10, lambda row: CLUSTER),
    "Comment": (14, lambda row: ""),
    "CPUTime": (10, lambda row: _clock(_cpu_time(row))),
    "CPUTimeRAW": (10, _cpu_time),
    "DerivedExitCode": (15, _exit_code),
    "Elapsed": (10, lambda row: _clock(row.seconds)),
    "ElapsedRaw": (10, lambda row: row.seconds),
    "End": (19, lambda row: moment(row.ended_at, "Unknown")),
    "ExitCode": (8, _exit_code),
    "JobID": (-12, lambda row: row.id),
    "JobIDRaw": (-12, _raw_id),
    "JobName": (10, lambda row: row.job.name),
    "MaxRSS": (10, lambda row: _Bytes(row.attempt.peak_memory) if row.attempt and row.attempt.peak_memory else ""),
    "MaxVMSize": (10, lambda row: ""),
    "NCPUS": (10, _cpus),
    "NNodes": (8, lambda row: row.nodes),
    "NodeList": (15, lambda row: notation.host_list(row.hosts) or "None assigned"),
    "NTasks": (8, lambda row: ""),
    "Partition": (10, lambda row: row.job.queue),
    "Priority": (10, lambda row: row.asks.priority),
    "QOS": (10, lambda row: ""),
    "Reason": (22, lambda row: row.reason),
    "ReqCPUS": (8, _cpus),
    "ReqMem": (10, lambda row: _Bytes(row.asks.mem) if row.asks.mem else "0"),
    "ReqNodes": (8, lambda row: row.nodes),
    "ReqTRES": (10, lambda row: row.tres),
    "Start": (19, lambda row: moment(row.started_at, "Unknown")),
    "State": (10, lambda row: "RUNNING" if row.state == "COMPLETING" else row.state),
    "Submit": (19, lambda row: moment(row.job.submitted_at, "Unknown")),
    "Timelimit": (10, lambda row: _clock(row.asks.time)),
    "TimelimitRaw": (12, lambda row: -int(-row.asks.time // 60) if row.asks.time else "UNLIMITED"),
    "TotalCPU": (10, _total_cpu),
    "User": (9, lambda row: row.job.user),
    "WorkDir": (20, lambda row: row.job.cwd or ""),
}


def sacct(words: list[str]) -> int:
    """Run `sacct` with these arguments, and return its exit status."""
    if "|" in words:  # Snakemake passes a pipeline that no shell has seen
        notify("sacct", "ignoring the | and what follows it, which is for a shell")
        words = words[: words.index("|")]
    given, others = GRAMMAR.read(words, lists=("jobs", "format", "name", "state", "user", "partition"))
    no_more(others)
    if "helpformat" in given:
        print("\n".join(FIELDS))
        return 0
    preset = next((fields for flag, fields in _PRESETS.items() if flag in given), None)
    chosen = given.get("format") or given.get("fields") or preset or os.environ.get("SACCT_FORMAT") or _DEFAULT
    columns = [column for part in listed(chosen) for column in _columns(part)]
    if (unit := given.get("units", "").upper()) not in ("", *"KMGTP"):
        raise BadInput(f"--units: {quoted(unit)} is not a unit. Give K, M, G, T or P.")
    found = _rows(given)
    parsable = given.keys() & {"parsable", "parsable2"}

    def line(cells: list[str]) -> str:
        if parsable:
            return given.get("delimiter", "|").join([*cells, *[""] * ("parsable2" not in given)])
        return "".join(_fit_to_width(cell, width) + " " for cell, (_, width) in zip(cells, columns, strict=True))

    if "noheader" not in given:
        print(line([name if parsable else name[: abs(width)] for name, width in columns]))
        if not parsable:
            print(line(["-" * abs(width) for _, width in columns]))
    for row in found:
        print(line([_text(FIELDS[name][1](row), unit) for name, _ in columns]))
    return 0


def _columns(part: str) -> list[tuple[str, int]]:
    """Parse one entry of --format, such as `JobName%20` or `all`, into the names and widths of its fields."""
    start, _, width = part.partition("%")
    names = list(FIELDS) if start.lower() == "all" else [n for n in FIELDS if n.lower().startswith(start.lower())][:1]
    if not start or not names or not re.fullmatch(r"(-?[1-9][0-9]{0,3})?", width):
        raise unsupported(f"the field {quoted(part)}", "`sacct --helpformat` lists the fields.")
    return [(name, int(width or FIELDS[name][0])) for name in names]


def _text(value: object, unit: str) -> str:
    """Format a field's value, converting a size to the unit of --units."""
    if not isinstance(value, _Bytes):
        return printable(str(value))
    if unit:
        return f"{value / 1024 ** ('KMGTP'.index(unit) + 1):.2f}".removesuffix(".00") + unit
    return f"{value // 1024}K" if value % notation.MIB else notation.size(value)


def _fit_to_width(text: str, width: int) -> str:
    """Pad the text to the width, or cut it and end it with +. A negative width aligns it to the left."""
    if len(text) > abs(width):
        return text[: abs(width) - 1] + "+"
    return text.rjust(width).ljust(-width)


def _rows(given: Given) -> list[Row]:
    """Fetch the rows that the options select. By default those are the caller's jobs since midnight."""
    ids = None
    if "jobs" in given:  # of steps there is no record, and a job's own row has the figures of its `batch` step
        named = (each.removesuffix(".batch") for each in notation.split(given["jobs"]))
        ids = ",".join(each for each in named if not re.fullmatch(r".*\.(?:[0-9]+|extern)", each))
    users = given.get("user") or given.get("uid")
    wanted = rows.Filter(
        ids=ids,
        mine=not (users or ids is not None or "allusers" in given),
        users=users,
        names=given.get("name"),
        partitions=given.get("partition"),
        states=given.get("state"),
        nodes=given.get("nodelist"),
    )
    if "starttime" in given:
        since = _parse_time(given["starttime"], "starttime")
    else:
        since = 0 if ids else _parse_time("today", "")
    until = _parse_time(given["endtime"], "endtime") if "endtime" in given else float("inf")
    found = rows.find(Client(), wanted, since=since)
    # The server's clock may be ahead of this one.
    return found if given.get("endtime") == "now" else [row for row in found if row.job.submitted_at <= until]


def _parse_time(text: str, option: str) -> float:
    """Parse a point in time as Slurm writes it, such as `14:00` or `now-2days`, into Unix seconds."""
    today = datetime.combine(datetime.now(), datetime.min.time())
    days = {"today": 0, "midnight": 0, "yesterday": -1, "tomorrow": 1}
    if text.lower() in days:
        return (today + timedelta(days=days[text.lower()])).timestamp()
    if match := re.fullmatch(r"now(?:([-+][0-9]{1,9})([a-z]*))?", text.lower()):
        for unit, seconds in _SECONDS.items():
            if unit.startswith(match[2] or ""):
                return time.time() + int(match[1] or 0) * seconds
    # A time alone is today's, and a day alone is this year's.
    for written in (text, f"{today:%Y-%m-%d}T{text}", f"{text}/{today:%y}", f"{text}{today:%y}"):
        for spelling in _ISO_FORMATS + _US_FORMATS:
            with suppress(ValueError):
                if len(written) == 6 or spelling != "%m%d%y":
                    return datetime.strptime(written, spelling).timestamp()
    raise BadInput(f"--{option}: {quoted(text)} is not a time. Write it like 2027-01-31T14:00, 14:00 or now-2days.")
