"""Decide where a new job's code comes from. Outside a project that takes a few system calls, and imports nothing."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from msgspec import msgpack
from msgspec.structs import replace

from taskyard.client.connection import Connection
from taskyard.model.api import Retry
from taskyard.model.code.record import WORK_FOLDER_VARIABLE, Code, JobCode
from taskyard.model.command.spec import JobSpec
from taskyard.model.errors import BadInput
from taskyard.model.text import from_bytes, to_bytes
from taskyard.system.git_root import find_root
from taskyard.system.home import Home, acts_as_task

if TYPE_CHECKING:
    from taskyard.client.code.capturing import Capture

T = TypeVar("T")


def capture(spec: JobSpec, home: Home) -> "Capture | None":
    """Record the code of a job that is about to be submitted. Return None if it has none to send.

    A job that a task submits from a snapshot runs that same snapshot, so its spec gets the task's own code.
    """
    if spec.code is not None or _inherit(spec, home):
        return None
    if not (spec.python or spec.snapshot or find_root(to_bytes(spec.cwd))):
        if spec.collect:
            raise BadInput("--collect is for a job from a git work tree, since no other job's files come back.")
        return None
    from taskyard.client.code import capturing

    return capturing.capture(spec, home)


def submit(spec: JobSpec, taken: "Capture | None", connection: Connection, send: Callable[[JobSpec], T]) -> T:
    """Send a job's code, and then have `send` submit the job with the record of it."""
    if taken is None:
        return send(spec)
    return taken.submit(connection, lambda code: send(replace(spec, code=code)))


def add_present_code(request: Retry, path: str, connection: Connection) -> list[str]:
    """Give a retry the present code of each job that `path` lists. Return a notice for each whose code is not here."""
    if not (jobs := connection.call("GET", path, list[JobCode])):
        return []
    from taskyard.client.code.capturing import present_code
    from taskyard.model.reporting.outcomes import first_few

    found = {each.job: present_code(each, connection) for each in jobs}
    request.code = list(filter(None, found.values()))
    absent = [job for job, code in found.items() if code is None]
    return first_few([f"job {job} keeps its stored code, since its project is not on this machine" for job in absent])


def _inherit(spec: JobSpec, home: Home) -> bool:
    """If a job is submitted from this task's work folder, make it look as if it came from the project itself."""
    if not (folder := os.environ.get(WORK_FOLDER_VARIABLE)):
        return False
    spec.base_env.pop(WORK_FOLDER_VARIABLE, None)
    tree = f"{folder}/tree"
    if not (acts_as_task(home.path) and spec.cwd.startswith(tree + "/")):
        return False
    with open(f"{folder}/code", "rb") as file:
        code = msgpack.decode(file.read(), type=Code)
    assert code.project is not None
    root, cwd = from_bytes(code.project.root), spec.cwd.removeprefix(tree)
    if not (cwd + "/").startswith(root + "/"):
        return False
    spec.cwd, spec.command = cwd, [word.replace(tree, "") for word in spec.command]
    spec.code = replace(code, project=replace(code.project, subfolder=to_bytes(cwd[len(root) + 1 :])))
    spec.base_env = {name: value.replace(tree, "") for name, value in spec.base_env.items()}
    if "PYTHONPATH" in spec.base_env:
        kept = [each for each in spec.base_env.pop("PYTHONPATH").split(":") if each != f"{folder}/site"]
        spec.base_env |= {"PYTHONPATH": ":".join(kept)} if kept else {}
    if spec.python:
        spec.python.path = [each.removeprefix(tree) for each in spec.python.path if each != f"{folder}/site"]
    return True
