"""Decide where a new job's code comes from. Outside a project, this costs only a few system calls."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from msgspec import msgpack
from msgspec.structs import replace

from taskyard.client.connection import Connection
from taskyard.model.code.record import WORK_FOLDER_VARIABLE, Code, JobCode
from taskyard.model.command.python_spec import PythonSpec
from taskyard.model.command.spec import JobSpec
from taskyard.model.errors import BadInput
from taskyard.model.text import to_bytes
from taskyard.system.git_root import find_root
from taskyard.system.home import Home, acts_as_task

if TYPE_CHECKING:
    from taskyard.client.code.capturing import Capture
    from taskyard.model.api import Retry

T = TypeVar("T")


def capture(spec: JobSpec, home: Home) -> Capture | None:
    """Record the code of a job that is about to be submitted. Return None if it has none to send.

    A job that a task submits from a snapshot runs that same snapshot, so its spec gets the task's own code.
    """
    if spec.code is not None or _inherit(spec, home):
        return None
    if not (_python_of(spec) or spec.snapshot or find_root(to_bytes(spec.cwd))):
        if spec.collect:
            raise BadInput("--collect is for a job from a git work tree, since no other job's files come back.")
        return None
    from taskyard.client.code import capturing

    return capturing.capture(spec, home, with_modules=_python_of(spec) is not None)


def _python_of(spec: JobSpec) -> PythonSpec | None:
    """Return the interpreter of a job that runs this program's functions: as calls, a context or a service."""
    return spec.python or (spec.service.python if spec.service else None)


def submit(spec: JobSpec, taken: Capture | None, connection: Connection, send: Callable[[JobSpec], T]) -> T:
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
    """Give a job the code of the task that submits it, if this process has no other. Return whether it did."""
    if folder := os.environ.get(WORK_FOLDER_VARIABLE):
        _leave_work_folder(spec, folder, may_inherit=acts_as_task(home.path))
    frozen = sys.modules.get("taskyard.inheritance.frozen")
    if spec.code is None and _python_of(spec) and frozen and frozen.installed and acts_as_task(home.path):
        name, path = frozen.installed
        spec.code = Code(modules=name, module_path=list(map(os.fsencode, path)))
    return spec.code is not None


def _leave_work_folder(spec: JobSpec, folder: str, *, may_inherit: bool) -> None:
    """Make a job from a task's work folder look as if it came from the project, since that folder will be deleted."""
    tree, site = f"{folder}/tree", f"{folder}/site"
    spec.base_env = {name: value.replace(tree, "") for name, value in spec.base_env.items()}
    spec.base_env.pop(WORK_FOLDER_VARIABLE, None)
    if kept := [each for each in spec.base_env.pop("PYTHONPATH", site).split(":") if each != site]:
        spec.base_env["PYTHONPATH"] = ":".join(kept)
    if python := _python_of(spec):
        python.path = [each.removeprefix(tree) for each in python.path if each != site]
    if not spec.cwd.startswith(tree + "/"):
        return
    spec.cwd, spec.command = spec.cwd.removeprefix(tree), [word.replace(tree, "") for word in spec.command]
    with open(f"{folder}/code", "rb") as file:
        code = msgpack.decode(file.read(), type=Code)
    project, cwd = code.project, to_bytes(spec.cwd)
    if may_inherit and spec.snapshot is not False and project and (cwd + b"/").startswith(project.root + b"/"):
        spec.code = replace(code, project=replace(project, subfolder=cwd[len(project.root) + 1 :]))
