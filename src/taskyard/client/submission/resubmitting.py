"""Apply changed options to the submission of an earlier job."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from taskyard.client.submission.project import DEPENDENCIES as DEPENDENCIES
from taskyard.client.submission.specs import Text, job_spec, unset_names
from taskyard.model.api import Submission
from taskyard.model.command.columns import key_of, names_in
from taskyard.model.command.spec import ITEM_SOURCES, JobSpec
from taskyard.model.errors import BadInput
from taskyard.model.text import quoted, to_bytes
from taskyard.system.git_root import find_root

_SPREAD = ("nodes", "total_cpus", "parts")
# The old job's fields that go back to their defaults when one of some options is given, since they would contradict it.
_REPLACED: list[tuple[tuple[str, ...], tuple[str, ...]]] = [
    (("shell", "script", "commands"), ("command", "shell", "script", "commands")),
    (ITEM_SOURCES, (*ITEM_SOURCES, *_SPREAD)),
    (("table", "grid", "commands"), ("batch", "placeholder")),
    (("nodes",), ("total_cpus", "parts", "max_running")),
    (("total_cpus",), ("nodes", "cpus")),
    ((*DEPENDENCIES, "every"), DEPENDENCIES),
]


def revised(
    old: Submission, command: "Iterable[Text] | None", options: Mapping[str, Any], *, same_code: bool
) -> tuple[JobSpec, list[str]]:
    """Return the old job's specification with these changes, and notices of what the new job does not take over."""
    given = {name: value for name, value in options.items() if value is not None and name != "defaults"}
    given["unset_env"] = unset_names(given)
    new = job_spec(command, {"cwd": old.spec.cwd} | given)
    cleared = {name for causes, names in _REPLACED if given.keys() & causes for name in names}
    if new.command:  # for a script, these are its new arguments
        cleared |= {"shell", "commands"}
    if given.get("gpus") == 0:
        cleared.add("gpu_mem")  # which would still ask for a GPU
    changed = (given.keys() & set(JobSpec.__struct_fields__)) - {"env", "task_env"}
    changed |= {"process"} | ({"command"} if new.command else set())
    changed |= {"timezone"} if "every" in given else set()
    defaults = JobSpec()
    fields = {name: getattr(defaults, name) for name in cleared} | {name: getattr(new, name) for name in changed}
    spec = replace(old.spec, **fields)
    spec.cwd_given |= "cwd" in given
    if "grid" in given and old.spec.grid and not (new.command or new.shell or new.script):
        spec.grid = old.spec.grid | (new.grid or {})  # the command still needs the other parameters
    if not (new.command or new.shell or new.script):
        _check_placeholders(old, spec)
    _change_variables(spec, new, given)
    notices = _choose_code(spec, new, given, same_code=same_code)
    if old.had_notifications and "notify" not in given:
        notices.append(f"the --notify options of job {old.id} are not copied; only your default target applies")
    return spec, notices


def _check_placeholders(old: Submission, spec: JobSpec) -> None:
    """Refuse a new source of items that leaves a placeholder of the old command unfilled."""
    was, now = (each.table.columns if each.table else list(each.grid or ()) for each in (old.spec, spec))
    words = [*spec.command, spec.shell or ""]
    if spec.verbatim or bool(was) == bool(now):
        return  # a name that matches no column of a new table or grid is refused like any other
    if was:
        keys = set(map(key_of, was))
        unfilled = min((f"{{{name}}}" for name in names_in(words) if key_of(name) in keys), default=None)
    else:
        from taskyard.model.command.placeholders import placeholder_in

        unfilled = placeholder_in(" ".join(words).replace("{index}", ""), old.spec)
    if unfilled:
        raise BadInput(
            f"the command of job {old.id} has {quoted(unfilled)}, which the new items do not fill in."
            " Give a new command too."
        )


def _change_variables(spec: JobSpec, new: JobSpec, given: Mapping[str, Any]) -> None:
    """Keep the old job's variables, and apply `--env`, `--task-env`, `--unset-env` and `--clean-env` to them."""

    def kept(variables: dict[str, str]) -> dict[str, str]:
        return {name: value for name, value in variables.items() if name not in given["unset_env"]}

    spec.base_env = {} if given.get("clean_env") else kept(spec.base_env)
    spec.env, spec.task_env = kept(spec.env) | new.env, kept(spec.task_env) | new.task_env


def _choose_code(spec: JobSpec, new: JobSpec, given: Mapping[str, Any], *, same_code: bool) -> list[str]:
    """Choose the new job's code and requirements, and return any notice about that.

    It takes them as they are now, unless `same_code` is set or the project is not on this machine.
    """
    project = spec.code.project if spec.code else None
    is_here = os.path.isdir(spec.cwd) and (project is None or bool(find_root(to_bytes(spec.cwd))))
    takes_present = bool(given.keys() & {"cwd", "snapshot"}) or (is_here and not same_code)
    if "requirements" in given:
        spec.environment = new.environment
    elif takes_present and (wanted := spec.environment):
        from taskyard.client.submission.requirements import read_environment

        spec.environment = read_environment(os.path.normpath(f"{spec.cwd}/{wanted.folder}/{wanted.file}"), spec.cwd, "")
    if takes_present:
        spec.code = None  # so that it is recorded anew
    elif project and not same_code:
        return ["the new job keeps the stored code, since its project is not on this machine"]
    return []
