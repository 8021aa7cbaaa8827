"""Say which files a job's output goes to, for `logs` and the web pages."""

import posixpath
from collections.abc import Iterable, Mapping

from taskyard.model.api import AttemptView, JobView, WorkerView
from taskyard.model.command import launch_placeholders
from taskyard.model.command.spec import JobSpec
from taskyard.model.text import from_bytes, to_bytes


def describe_files(
    job: JobView, index: int | None, attempt: AttemptView | None, workers: Iterable[WorkerView]
) -> list[str]:
    """Return a sentence for each stream of a job, or of one of its tasks, that Taskyard does not keep.

    A placeholder whose value is not known stays in the path.
    """
    if (spec := job.spec) is None:
        return []
    worker = next((each for each in workers if attempt and each.name == attempt.worker), None)
    values = {"job": str(job.id)} | ({} if index is None else {"index": str(index)})
    if job.serials and index is not None:
        values["serial"] = str(job.serials.of(index))
    if attempt:
        restarts = str(attempt.number - 1) if attempt.number > 1 else ""
        values |= {"restarts": restarts, "worker": attempt.worker, "cpus": f"{attempt.cpus:g}"}
        values["gpus"] = ",".join(attempt.gpus)
    if worker:
        values |= dict.fromkeys(["host"] if spec.nodes else ["host", "hosts"], worker.host)
    host = f" on {values.get('host', attempt.worker)}" if attempt else ""
    streams = {"stdout" if spec.error else "output": spec.output, "stderr": spec.error}
    return [
        f"its {stream} is discarded"
        if pattern == "none"
        else f"its {stream} goes to {_place(job, spec, _filled(pattern, values), worker)}{host}"
        for stream, pattern in streams.items()
        if pattern
    ]


def _place(job: JobView, spec: JobSpec, path: str, worker: WorkerView | None) -> str:
    """Say where a path leads on a worker. One without the submitter's files has its own directory, or a snapshot."""
    whole = posixpath.join(spec.cwd, path)
    if worker is None or worker.directory is None:
        return f"`{whole}`"
    if job.code and job.code.snapshot and whole.startswith(f"{job.code.root}/"):
        return f"`{whole.removeprefix(f'{job.code.root}/')}` in its copy of the project"
    return f"`{whole if spec.cwd_given else posixpath.join(worker.directory, path)}`"


def _filled(pattern: str, values: Mapping[str, str]) -> str:
    """Fill in those of a path's placeholders that have a value."""
    known = {name: f"{{{name}}}" for name in launch_placeholders.NAMES} | {"brace": "{", **values}
    encoded = {name.encode(): to_bytes(value) for name, value in known.items()}
    return from_bytes(launch_placeholders.filled(to_bytes(pattern), encoded))
