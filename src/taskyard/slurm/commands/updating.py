"""`scontrol update`: change a job, a node or a partition."""

from datetime import date
from typing import Any

from taskyard.client import BadInput, Client, NotFound
from taskyard.model.text import quoted
from taskyard.slurm import nodes, notation, places, rows
from taskyard.slurm.begin_time import converted, unix_time
from taskyard.slurm.options import completed, tell, unsupported
from taskyard.slurm.outcomes import tell_problems
from taskyard.slurm.rows import Row

Settings = dict[str, str]  # by key, in small letters

_OF_A_JOB = """TimeLimit StartTime EligibleTime EndTime Partition Nice Priority ArrayTaskThrottle MinMemoryNode
    MinMemoryCPU MinTmpDiskNode Features ReqNodeList ExcNodeList"""
_OF_A_PARTITION = {"maxtime": "max_time", "defaulttime": "default_time", "defmempernode": "default_mem"}


def settings_of(arguments: list[str]) -> Settings:
    """Parse KEY=VALUE words. The first may also be two words, as in `job 12`, and `KEY+=5` is `KEY=+5`."""
    if arguments[1:] and "=" not in arguments[0] + arguments[1]:
        arguments = [f"{arguments[0]}={arguments[1]}", *arguments[2:]]
    pairs = (each.partition("=") for each in arguments)
    return {key.lower().rstrip("+-"): key[len(key.rstrip("+-")) :] + value for key, _, value in pairs}


def update(client: Client, arguments: list[str]) -> int:
    """Run `scontrol update`, and return its exit status."""
    settings = settings_of(arguments)
    if ids := settings.pop("jobid", None) or settings.pop("job", None):
        return _update_jobs(client, notation.split(ids), settings)
    if name := settings.pop("jobname", None) or settings.pop("name", None):
        return _update_jobs(client, jobs_named(client, name, settings.pop("userid", None)), settings)
    if hosts := settings.pop("nodename", None) or settings.pop("node", None):
        _update_nodes(client, hosts, settings)
    elif partition := settings.pop("partitionname", None) or settings.pop("partition", None):
        _update_partition(client, partition, settings)
    else:
        raise BadInput("nothing to update was named. Give JobId=, JobName=, NodeName= or PartitionName=.")
    return 0


def jobs_named(client: Client, name: str, user: str | None = None) -> list[str]:
    """Return the ids of the unfinished jobs that have this name, and are this user's or else the caller's."""
    if not name.strip(", "):
        raise BadInput("the job's name is empty. Give one.")
    found = rows.find(client, rows.Filter(names=name, users=user, mine=not user), since=None)
    if not found:
        raise NotFound(f"there is no unfinished job named {quoted(name)}. `squeue --me` lists yours.")
    return list(dict.fromkeys(str(row.job.id) for row in found))


def _update_jobs(client: Client, ids: list[str], settings: Settings) -> int:
    """Apply the settings to each of these jobs, and return 1 if any had a problem."""
    if not settings:
        raise BadInput("nothing to change was given. Add a setting such as TimeLimit=1:00:00.")
    keys = _OF_A_JOB.split()
    for key in settings:
        if completed(key, map(str.lower, keys)) is None:
            raise unsupported(f"an update of {quoted(key)}", f"Set one of {', '.join(keys)}.")
    status = 0
    for job in ids:
        if not (found := rows.find(client, rows.Filter(ids=job), since=0)):
            raise NotFound("Invalid job id specified")
        unfinished = [row for row in found if row.ended_at is None] or found
        changes = dict(_change(client, unfinished, key, value) for key, value in settings.items())
        result = client.update(notation.selectors(job), **changes)
        for notice in result.notices:
            tell("scontrol", notice)
        status |= tell_problems("scontrol", result)
    return status


def _change(client: Client, found: list[Row], key: str, value: str) -> tuple[str, Any]:
    """Convert one of Slurm's settings for a job, whose rows are given, into an option of `update` and its value."""
    match completed(key, _OF_A_JOB.lower().split()):
        case "timelimit":
            return "time", f"{_time_limit_seconds(client, found, value):.3f}s"
        case "starttime" | "eligibletime":
            if all(row.state != "PENDING" for row in found):
                raise BadInput("Job is no longer pending execution. Use `scontrol requeuehold` first.")
            return "begin", converted(value, date.today(), "StartTime")
        case "endtime":
            if len(found) > 1 or found[0].started_at is None:
                raise BadInput("EndTime is for one job or member that runs. Set a TimeLimit.")
            return "time", f"{max(round(unix_time(value, 'EndTime') - found[0].started_at), 1)}s"
        case "partition":
            return "queue", value
        case "nice":
            return "priority", -notation.count(value or "100", "Nice", -(10**9))
        case "priority":
            return "priority", notation.count(value, "Priority")
        case "arraytaskthrottle":
            return "max_running", notation.count(value, "ArrayTaskThrottle", 0) or notation.MAX_ARRAY_SIZE
        case "minmemorynode":
            return "mem", f"{notation.megabytes(value, 'MinMemoryNode')}M"
        case "minmemorycpu":
            return "mem", f"{round(notation.megabytes(value, 'MinMemoryCPU') * found[0].asks.cpus)}M"
        case "mintmpdisknode":
            return "tmp", f"{notation.megabytes(value, 'MinTmpDiskNode')}M"
        case "features":
            return "labels", places.labels_for(client.workers(), value, found[0].nodes)
        case "reqnodelist":
            return "on", places.named(client.workers(), value, "ReqNodeList")
        case _:
            return "avoid", places.named(client.workers(), value, "ExcNodeList")


def _time_limit_seconds(client: Client, found: list[Row], value: str) -> float:
    """Return the time limit that a value such as `90`, `+30` or `UNLIMITED` gives to a job with these rows."""
    if not value.startswith(("+", "-")):
        if minutes := notation.minutes(value, "TimeLimit"):
            return 60 * minutes
        longest = (queue.max_time for queue in client.queues() if queue.name == found[0].job.queue)
        return next(longest, None) or 60 * notation.YEAR_MINUTES
    limits = {row.asks.time for row in found}
    if len(limits) > 1 or (limit := limits.pop()) is None:
        raise BadInput("the job has no single time limit to add to or take from. Give the whole limit.")
    limit += int(f"{value[0]}60") * (notation.minutes(value[1:], "TimeLimit") or 0)
    if limit <= 0:
        raise BadInput(f"TimeLimit: {quoted(value)} leaves no time. Take less, or use scancel.")
    return limit


def _update_nodes(client: Client, hosts: str, settings: Settings) -> None:
    """Drain these nodes, or put them back in service."""
    state = settings.pop("state", "").lower()
    reason = settings.pop("reason", "").strip("'\"")
    if settings or state not in ("drain", "resume", "undrain", "idle"):
        raise unsupported("this update of a node", "Set State=DRAIN with a Reason=, or State=RESUME.")
    workers = client.workers()
    named = places.named(workers, hosts, "NodeName")
    for host in dict.fromkeys(worker.host for worker in workers if worker.name in named):
        if state == "drain":
            client.drain_machine(host, reason=reason)
        else:
            client.resume_machine(host)


def _update_partition(client: Client, name: str, settings: Settings) -> None:
    """Change the settings of the queue that stands for a partition."""
    if not settings or settings.keys() - _OF_A_PARTITION.keys():
        raise unsupported("this update of a partition", "Set MaxTime, DefaultTime or DefMemPerNode.")
    nodes.partition_named(client, name)  # or the change would make a new queue
    changes = {}
    for key, value in settings.items():
        is_size = key == "defmempernode"
        amount = notation.megabytes(value, "DefMemPerNode") if is_size else notation.minutes(value, key.title())
        changes[f"queues.{name}.{_OF_A_PARTITION[key]}"] = f"{amount}{'M' if is_size else 'm'}" if amount else None
    client.config(changes)
