"""Convert the options of `sbatch` or `srun` into a Taskyard job."""

import re
from typing import Any

from taskyard.client import BadInput, Client, Job
from taskyard.client.submission import surroundings
from taskyard.client.submission.specs import job_spec
from taskyard.model.command.launch_placeholders import literal
from taskyard.model.command.spec import JobSpec, about
from taskyard.model.job_config import DEFAULT_QUEUE
from taskyard.model.signals import signal_number
from taskyard.model.text import quoted
from taskyard.slurm import notation, places, variables
from taskyard.slurm.job_options import KEPT
from taskyard.slurm.notation import DEPENDENCY_KINDS
from taskyard.slurm.options import Given, listed, notify, tell, unsupported
from taskyard.slurm.sizes import Size

_DEFAULT_NICE = 100
_DEFAULT_LEAD_SECONDS = 60


def spec_of(client: Client, given: Given, size: Size, name: str, command: list[str]) -> JobSpec:
    """Build a job's specification from the options that `sbatch` and `srun` share, except its output files."""
    minutes = notation.minutes(given.get("time", "0"))
    options: dict[str, Any] = {
        "name": name,
        "verbatim": True,
        "cwd": given.get("chdir"),
        "clean_env": True,
        "hold": "hold" in given,
        "begin": _begin(given.get("begin")),
        "time": minutes and f"{minutes}m",
        "priority": _priority(given),
        "tmp": f"{notation.megabytes(given['tmp'], 'tmp')}M" if "tmp" in given else None,
        "gpus": size.gpus or None,
        "resources": size.resources or None,
        **_signal(given.get("signal")),
        **_dependencies(client, given.get("dependency", ""), name),
        **places.choose(client, given, size),  # which may enlarge `size`
        "mem": f"{size.mem_megabytes}M" if size.mem_megabytes else None,
        "cpus": size.cpus,
        "nodes": size.nodes if size.nodes > 1 else None,
        "queue": (queue := _queue(client, listed(given.get("partition")))),
    }
    spec = job_spec(command, options)
    spec.base_env, spec.env = variables.exported(given.get("export", "ALL"), surroundings.environment())
    if "export" in given:
        spec.env["SLURM_EXPORT_ENV"] = given["export"]
    spec.task_env = variables.of_job(given, size, name, queue)
    spec.task_env |= {variable: literal(given[option]) for option, variable in KEPT.items() if given.get(option)}
    return spec


def send_to_files(spec: JobSpec, given: Given, default: str | None) -> None:
    """Set the job's output files from --output, --error and --open-mode.

    Call it once the job's variables are complete, since the names are made from them.
    """
    for option, pattern in (("output", given.get("output", default)), ("error", given.get("error"))):
        if pattern is not None:
            path = (
                "none" if pattern.lower() == "none" else variables.file_name(pattern, spec.task_env, placeholders=True)
            )
            setattr(spec, option, surroundings.output_path(path))
    appends = variables.appends(given.get("open-mode"))
    spec.truncate = not appends and (spec.output or spec.error) is not None


def submit(client: Client, spec: JobSpec, command: str, given: Given, notices: list[str]) -> Job:
    """Submit the job. These notices and the server's are printed on a terminal, and kept for `taskyard show`."""
    spec.notices = notices
    job = client.submit_spec(spec)
    if "quiet" not in given:
        notify(command, *notices, *job.notices)
    return job


def only_test(client: Client, spec: JobSpec, command: str) -> int:
    """Carry out --test-only: validate the job and say when it would start, without submitting it.

    The answer has Slurm's form, which tools parse, although the job has no id and the forecast names no nodes.
    """
    estimate = client.estimate_spec(spec)
    start, cpus = notation.moment(estimate.expected_start, "Unknown"), (spec.cpus or 1) * (spec.nodes or 1)
    tell(command, f"Job 0 to start at {start} using {cpus:g} processors on nodes (null) in partition {spec.queue}")
    because = [] if estimate.expected_start else [estimate.expected_because]
    notify(command, *estimate.notices, *filter(None, because), "nothing was submitted")
    return 0


def _queue(client: Client, names: list[str]) -> str:
    """Choose the queue from --partition. Of several, it is the first that exists."""
    known = {queue.name for queue in client.queues()} if len(names) > 1 else set()
    return next((name for name in names if name in known), names[0] if names else DEFAULT_QUEUE)


def _begin(text: str | None) -> str | None:
    """Convert --begin, if it is given."""
    if text is None:
        return None
    from datetime import date

    from taskyard.slurm.begin_time import converted

    return converted(text, date.today())


def _priority(given: Given) -> int | None:
    """Convert --priority or --nice into a priority. Return None if neither is given."""
    if "priority" in given:
        return notation.count(given["priority"], "priority")
    if "nice" in given:
        return -notation.count(given["nice"] or str(_DEFAULT_NICE), "nice", least=-(10**9))
    return None


def _signal(text: str | None) -> dict[str, Any]:
    """Convert Slurm's --signal, such as `B:USR1@90`, into the options `signal` and `signal_to`."""
    if text is None:
        return {}
    match = re.fullmatch(r"(?:([RB]{1,2}):)?(\w+)(?:@([0-9]{1,9}))?", text, re.IGNORECASE)
    with about("--signal"):
        if match is None:
            raise BadInput(f"{quoted(text)} is not a signal and a time. Write it like USR1@90 or B:USR1@90.")
        signal_number(match[2])
    whom = "first" if "B" in (match[1] or "").upper() else "marked"
    return {"signal": f"{match[2]}@{match[3] or _DEFAULT_LEAD_SECONDS}s", "signal_to": whom}


def _dependencies(client: Client, text: str, name: str) -> dict[str, list[str]]:
    """Convert --dependency into options such as `after`, each with its selectors. `name` is for `singleton`."""
    for symbol, what in (("?", "any one of several dependencies"), ("+", "a delay after a dependency")):
        if symbol in text:
            raise unsupported(f"{what} (the {symbol} in --dependency)", "Drop it.")
    found: dict[str, list[str]] = {}
    kind = "afterany"
    for part in notation.split(text):
        ids = part.split(":")
        if part == "singleton":
            found.setdefault("after_any", []).extend(str(job.id) for job in client.tasks(mine=True, name=name))
            continue
        if not part[0].isdigit():
            kind = ids.pop(0)
        if kind not in DEPENDENCY_KINDS or not ids:
            raise BadInput(
                f"--dependency: {quoted(part)} is not known. Give {', '.join(DEPENDENCY_KINDS)} and :ID; or singleton."
            )
        with about("--dependency"):
            tasks = [task for each in ids for task in notation.selectors(each)]
            found.setdefault(DEPENDENCY_KINDS[kind], []).extend(tasks)
    return found
