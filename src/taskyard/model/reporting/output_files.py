"""Say which files a job's output goes to, for `logs` and the web pages."""

import posixpath
from collections.abc import Mapping

from taskyard.model.api import AttemptView, JobView
from taskyard.model.command import launch_placeholders
from taskyard.model.text import from_bytes, to_bytes


def describe_files(job: JobView, index: int | None, attempt: AttemptView | None, hosts: Mapping[str, str]) -> list[str]:
    """Return a sentence for each stream of a job, or of one of its tasks, that Taskyard does not keep.

    `hosts` has the host of each known worker. A placeholder whose value is not known stays in the path.
    """
    if (spec := job.spec) is None:
        return []
    values = {"job": str(job.id)} | ({} if index is None else {"index": str(index)})
    if attempt:
        restarts = str(attempt.number - 1) if attempt.number > 1 else ""
        values |= {"restarts": restarts, "worker": attempt.worker, "cpus": f"{attempt.cpus:g}"}
        values["gpus"] = ",".join(attempt.gpus)
        if host := hosts.get(attempt.worker):
            values |= dict.fromkeys(["host"] if spec.nodes else ["host", "hosts"], host)
    place = f" on {values.get('host', attempt.worker)}" if attempt else ""
    streams = {"stdout" if spec.error else "output": spec.output, "stderr": spec.error}
    return [
        f"its {stream} is discarded"
        if pattern == "none"
        else f"its {stream} goes to `{posixpath.join(spec.cwd, _filled(pattern, values))}`{place}"
        for stream, pattern in streams.items()
        if pattern
    ]


def _filled(pattern: str, values: Mapping[str, str]) -> str:
    """Fill in those of a path's placeholders that have a value."""
    known = {name: f"{{{name}}}" for name in launch_placeholders.NAMES} | {"brace": "{", **values}
    encoded = {name.encode(): to_bytes(value) for name, value in known.items()}
    return from_bytes(launch_placeholders.filled(to_bytes(pattern), encoded))
