"""Put a job's submission together again from what is stored of it, for `resubmit`."""

from msgspec.structs import replace

from taskyard.model import api
from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.command.spec import JobSpec, Table
from taskyard.model.errors import TaskyardError
from taskyard.model.job_config import JobConfig
from taskyard.model.text import from_bytes
from taskyard.model.timing.schedules import DUE_VARIABLE
from taskyard.store import commands, loading
from taskyard.store.database import Connection
from taskyard.store.views import queries


def submission_of(db: Connection, job: int, *, with_items: bool) -> api.Submission:
    """Return a specification that submits the job again, with the request that it has now.

    It leaves out what belongs to one submission only: the key, the hold, the times, notifications and notices.
    """
    config, spec, recipe = loading.config(db, job), commands.spec_of_job(db, job), commands.recipe_of_job(db, job)
    _check_repeatable(config, spec)
    given = set(recipe.given_variables)
    spec.base_env = {from_bytes(name): from_bytes(value) for name, value in recipe.env if name not in given}
    spec.env = {from_bytes(name): from_bytes(value) for name, value in recipe.env if name in given}
    spec.task_env.pop(DUE_VARIABLE, None)
    spec.environment, spec.stdin = recipe.environment, spec.detachable
    if spec.notices:
        spec.notices = []  # and not None, so that the server stores the new job's own
    if with_items:
        _add_items(db, config, spec)
    _add_dependencies(db, job, spec)
    if config.shown_config_index:
        _add_updated_request(config, spec)
    spec.queue, spec.max_running = config.queue, config.max_running
    once = replace(spec, key=None, hold=False, begin=None, every=None, timezone=None, overlap=False, notify_on=[])
    return api.Submission(job, once, had_notifications=config.notifies)


def _check_repeatable(config: JobConfig, spec: JobSpec) -> None:
    """Raise an error if what is stored of a job is not enough to run it again."""
    if spec.service:
        raise TaskyardError(f"job {config.id} is a service. To start it again, use `taskyard service start`.")
    if spec.python:
        raise TaskyardError(f"job {config.id} belongs to a Python program. Run that program again.")
    if config.sent_input and not spec.detachable:
        raise TaskyardError(f"job {config.id} was sent input, which is not kept. Run the command again.")


def _add_items(db: Connection, config: JobConfig, spec: JobSpec) -> None:
    """Put the stored lines or rows back into a specification."""
    if spec.each is None and spec.commands is None and spec.table is None:
        return
    items = commands.items_at(db, config.id, range(parse_indexes(config.indexes).size))
    if spec.table is not None:
        spec.table = Table(spec.table.columns, [from_bytes(item).split("\0") for item in items])
    elif spec.each is not None:
        spec.each = [line for item in items for line in from_bytes(item).split("\0")]
    else:
        spec.commands = list(map(from_bytes, items))


def _add_dependencies(db: Connection, job: int, spec: JobSpec) -> None:
    """Name the job's parents by their ids, since a name or `last` may by now mean another job."""
    ids: dict[str, list[str]] = {}
    for each in queries.dependencies(db, job):
        ids.setdefault(each.kind, []).append(str(each.job) if each.index is None else f"{each.job}.{each.index}")
    spec.after, spec.after_any = ids.get("after", []), ids.get("after-any", [])
    spec.after_fail, spec.after_start = ids.get("after-fail", []), ids.get("after-start", [])
    spec.after_each = next(iter(ids.get("after-each", ())), None)


def _add_updated_request(config: JobConfig, spec: JobSpec) -> None:
    """Replace the submitted request by the one that `update` or `retry` has since given the whole job."""
    asks = queries.task_config_view(config.task_configs[config.shown_config_index])
    spec.cpus = None if spec.total_cpus else asks.cpus
    spec.mem, spec.gpu_mem, spec.tmp = (f"{size}B" if size else None for size in (asks.mem, asks.gpu_mem, asks.tmp))
    spec.time = f"{asks.time:f}s" if asks.time else None
    for name in ("gpus", "resources", "priority", "labels", "on", "avoid", "prefer_host", "prefer_rack"):
        setattr(spec, name, getattr(asks, name) or None)
