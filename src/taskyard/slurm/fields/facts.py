"""Facts about a row that several commands show. Each is empty where it is unknown, or private to the job's owner."""

import os
import pwd
import time
from contextlib import suppress
from functools import cache

from taskyard.model.api import JobView
from taskyard.model.command import launch_placeholders
from taskyard.model.command.slurm_programs import JOB_VARIABLE, NODE_PROGRAM
from taskyard.model.reporting.listing import Submission
from taskyard.model.resources import label_choices
from taskyard.model.states import UNFINISHED, UNSTARTED, State
from taskyard.model.text import from_bytes, to_bytes
from taskyard.slurm import notation
from taskyard.slurm.job_options import KEPT
from taskyard.slurm.rows import Row

_KINDS = {ours.replace("_", "-"): theirs for theirs, ours in notation.DEPENDENCY_KINDS.items()}


def submission(row: Row) -> Submission | None:
    """Return how the row's job was submitted, or None if it is someone else's."""
    details = row.lookups.details.get(row.job.id)
    return details.submission if details else None


def variable(row: Row, name: str) -> str:
    """Return the value that the job has for one of the variables that `sbatch` or `srun` set."""
    return _filled(found.task_env.get(name, ""), row) if (found := submission(row)) else ""


def _filled(text: str, row: Row) -> str:
    """Fill in a text's launch-time placeholders. Those whose values are not known yet are left as they are."""
    values = {name: f"{{{name}}}" for name in launch_placeholders.NAMES} | {"job": str(row.job.id), "brace": "{"}
    if row.index is not None:
        values |= {"index": str(row.index), "serial": str(row.raw_id)}
    if row.hosts:
        values["host"] = row.hosts[0]
    encoded = {key.encode(): to_bytes(value) for key, value in values.items()}
    return from_bytes(launch_placeholders.filled(to_bytes(text), encoded))


def account(row: Row) -> str:
    """Return the job's --account."""
    return variable(row, "SLURM_JOB_ACCOUNT")


def qos(row: Row) -> str:
    """Return the job's --qos."""
    return variable(row, "SLURM_JOB_QOS")


def comment(row: Row) -> str:
    """Return the job's --comment."""
    return variable(row, KEPT["comment"])


def wckey(row: Row) -> str:
    """Return the job's --wckey."""
    return variable(row, KEPT["wckey"])


def tasks(row: Row) -> int:
    """Return the number of tasks in Slurm's sense, which is one for each node unless the job asked for more."""
    return _number(row, "SLURM_NTASKS") or row.nodes


def cpus_per_task(row: Row) -> int:
    """Return the job's --cpus-per-task."""
    return _number(row, "SLURM_CPUS_PER_TASK") or 1


def tasks_per_node(row: Row) -> int:
    """Return the job's --ntasks-per-node, or 0."""
    return _number(row, "SLURM_NTASKS_PER_NODE")


def _number(row: Row, name: str) -> int:
    """Return a variable's value as a number, or 0 if it is none."""
    text = variable(row, name)
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def is_batch(row: Row) -> bool:
    """Return whether the job runs a user's script. That of `salloc` only holds the resources."""
    found = submission(row)
    return bool(found and found.has_script and (JOB_VARIABLE not in found.task_env or "ENVIRONMENT" in found.task_env))


def may_requeue(row: Row) -> bool:
    """Return whether the job runs again after its worker is lost."""
    return bool((found := submission(row)) and found.reruns)


def command(row: Row) -> str:
    """Return the path of the job's script, or else its command."""
    from taskyard.slurm.variables import SOURCE_VARIABLE

    if (found := submission(row)) is None:
        return ""
    return variable(row, SOURCE_VARIABLE) if found.has_script else found.command


def script(view: JobView) -> bytes | None:
    """Return a job's script as its user wrote it, or None if it has none that the caller may read."""
    if view.spec is None or view.spec.script is None:
        return None
    return to_bytes(view.spec.script.removeprefix(f"#!{NODE_PROGRAM}\n"))


def stdin(row: Row) -> str:
    """Return the path of the job's input."""
    return os.devnull if is_batch(row) else ""


def stdout(row: Row) -> str:
    """Return the path of the job's output."""
    return _path(row, found.output) if (found := submission(row)) else ""


def stderr(row: Row) -> str:
    """Return the path of the job's errors."""
    return _path(row, found.error or found.output) if (found := submission(row)) else ""


def _path(row: Row, pattern: str | None) -> str:
    """Return the full path of an output file."""
    if not pattern:
        return ""
    return os.devnull if pattern == "none" else os.path.join(row.job.cwd or "", _filled(pattern, row))


def dependencies(row: Row) -> str:
    """Format the dependencies that keep the row from starting, or that have kept it."""
    if row.group.state not in (*UNSTARTED, State.SKIPPED) or not (details := row.lookups.details.get(row.job.id)):
        return ""
    found = []
    for each in details.dependencies:
        is_open = each.state in (UNSTARTED if each.kind == "after-start" else UNFINISHED)
        has_succeeded = each.state is State.SUCCEEDED
        is_met = each.kind in ("after-any", "after-start") or has_succeeded != (each.kind == "after-fail")
        if is_open or not is_met:
            member = "" if each.index is None else f"_{each.index}"
            found.append(f"{_KINDS[each.kind]}:{each.job}{member}({'unfulfilled' if is_open else 'failed'})")
    return ",".join(found)


def eligible_at(row: Row) -> float | None:
    """Return when the row could first have started, or None while that depends on a release or on another job."""
    at = details.eligible_at if (details := row.lookups.details.get(row.job.id)) else None
    return None if at and row.group.state is State.HELD and at <= max(time.time(), row.job.submitted_at) else at


def waited_seconds(row: Row, since: float | None) -> int:
    """Return for how long the row has waited after this time."""
    return 0 if since is None else max(int((row.started_at or row.ended_at or time.time()) - since), 0)


def starts_at(row: Row) -> float | None:
    """Return when the row started, or else when it is expected to."""
    if row.group.state not in UNSTARTED:
        return row.started_at
    if row.group.state is State.WAITING and (expected := row.lookups.expected_starts.get(row.job.id)):
        return expected
    return at if (at := eligible_at(row)) and at > time.time() else None


def ends_at(row: Row) -> float | None:
    """Return when the row ended, or else when it is expected to reach its time limit."""
    if row.ended_at or not row.asks.time:
        return row.ended_at
    return start + row.asks.time if (start := starts_at(row)) else None


def features(row: Row) -> str:
    """Format the labels that the row asks for as a constraint, in the words of its --constraint if it has one."""
    if not (labels := row.asks.labels):
        return ""
    typed = variable(row, "SLURM_JOB_CONSTRAINTS")
    if typed and (found := submission(row)) and found.labels == labels:
        return typed
    choices = (["&".join(map("=".join, each)) for each in label_choices(*label)] for label in labels.items())
    return _joined("&", [_joined("|", each) for each in choices])


def _joined(operator: str, parts: list[str]) -> str:
    """Join the parts of a constraint, with parentheses around those that have the other operator."""
    other = "|" if operator == "&" else "&"
    return operator.join(f"({part})" if other in part and len(parts) > 1 else part for part in parts)


def gres(row: Row) -> str:
    """Format the GPUs and named resources that the row asks for on each node."""
    amounts = {"gpu": row.asks.gpus, **row.asks.resources}
    return ",".join(f"gres:{name}:{amount:g}" for name, amount in amounts.items() if amount)


def hosts_of(row: Row, workers: list[str]) -> str:
    """Format the hosts of these workers as a host list."""
    return notation.host_list(sorted({row.lookups.hosts.get(name, name) for name in workers}))


@cache
def identity(user: str) -> tuple[str, str, str]:
    """Return the user id, the group id and the group's name of this machine's account of that name."""
    import grp

    uid = gid = group = ""
    with suppress(KeyError, ValueError):
        entry = pwd.getpwnam(user)
        uid, gid = str(entry.pw_uid), str(entry.pw_gid)
        group = grp.getgrgid(entry.pw_gid).gr_name
    return uid, gid, group
