"""The settings that `taskyard config` changes. Each is declared once, with its reader, default and meaning.

Throughout, `chosen` holds the values that users have set, by key, in the form in which they are saved.
"""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from taskyard.model.configuration import readers
from taskyard.model.configuration.pool_settings import POOL_SETTINGS, Pool, check_pool, lacking
from taskyard.model.configuration.readers import Setting
from taskyard.model.configuration.readers import Value as Value
from taskyard.model.errors import BadInput
from taskyard.model.job_config import DEFAULT_QUEUE
from taskyard.model.limits import MAX_AMOUNT
from taskyard.model.text import quoted
from taskyard.model.units import parse_duration, parse_size, thousandths


class Queue(msgspec.Struct, frozen=True, kw_only=True):
    """The parsed settings of one queue. `QUEUE_SETTINGS` describes each field.

    CPUs, GPUs and the weight are in thousandths, memory is in bytes and durations are in seconds.
    """

    weight: int
    labels: tuple[tuple[str, str], ...]
    users: list[str]
    placement: str | None
    max_cpus: int | None
    max_gpus: int | None
    max_gpus_per_user: int | None
    default_mem: int | None
    default_time: float | None
    max_time: float | None
    idle_gpu_after: float | None


class Backlog(msgspec.Struct, frozen=True, kw_only=True):
    """The parsed `backlog.*` settings, which limit how many tasks are queued on a worker ahead of time."""

    metric: str  # wait or length
    sigma: float  # the limit is the mean of all workers plus this many standard deviations
    min: int  # bounds the limit, as does `max`: milliseconds under `wait`, attempts under `length`
    max: int
    top_k: int  # shortest-backlog picks at random among this many workers


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """All settings, parsed and with defaults filled in. `SETTINGS` describes each field.

    Sizes are in bytes and durations in seconds.
    """

    placement: str
    gpu_placement: str
    order: str
    backfill: bool
    max_tasks_per_worker: int | None
    max_memory_percent: int
    min_free_disk: int
    gpu_busy_above: int
    exclude_workers: list[str]
    unreachable_after: float
    lost_after: float
    kill_grace: float
    booking_lead: float
    keep_finished: float | None
    sharing: str
    share_half_life: float
    notify_allowed: list[str]
    backlog: Backlog
    queues: dict[str, Queue]
    total_weight: int  # the sum of the queues' weights, in thousandths
    pools: dict[str, Pool]


def _cap(text: str) -> int:
    """Parse a queue's cap into thousandths. Unlike a request, it may be zero."""
    return thousandths(number) if (number := readers.number(text)) else 0


def _timeout(text: str) -> float:
    """Parse how long a worker may be silent, in seconds."""
    if (seconds := parse_duration(text)) < 0.5:
        raise BadInput(f"{quoted(text)} is too short for a worker to answer in. Give 500ms or more.")
    return seconds


def _depth(text: str) -> int:
    """Parse a bound on backlogs: a count, or a duration in milliseconds.

    Which of the two forms is right depends on the metric, so `in_force` checks that.
    """
    return int(readers.number(text)) if text.isdecimal() else round(parse_duration(text) * 1000)


def _allowed_targets(text: str) -> list[str]:
    """Parse the entries of `notify_allowed`."""
    from taskyard.model.notifications.targets import read_allowed

    return read_allowed(text)


_PLACEMENT = readers.choice("least-load", "round-robin", "most-free", "shortest-backlog", "pack")
_DURATION = readers.positive(parse_duration)
_LENGTH_DEFAULTS: dict[str, Value] = {"backlog.min": 5, "backlog.max": 15}

SETTINGS = {
    "placement": Setting(
        "least-load",
        _PLACEMENT,
        "How to choose among the workers on which a task fits:"
        " least-load, round-robin, most-free, shortest-backlog or pack.",
    ),
    "gpu_placement": Setting("pack", _PLACEMENT, "Like placement, but for tasks that ask for GPUs."),
    "order": Setting(
        "fair",
        readers.choice("fair", "fifo", "shortest"),
        "The order within a queue: fair (fair share between users), fifo,"
        " or shortest (by predicted run time and size).",
    ),
    "backfill": Setting(
        True, readers.switch, "Whether a task may use reserved resources if it cannot delay the reserved task."
    ),
    "max_tasks_per_worker": Setting(
        None, readers.integer(MAX_AMOUNT), "A worker that has this many tasks gets no new ones."
    ),
    "max_memory_percent": Setting(
        85, readers.integer(100), "A worker whose machine uses this percentage of its memory gets no new tasks."
    ),
    "min_free_disk": Setting(
        "256M", parse_size, "A worker with less free disk space than this gets no new tasks.", readers.as_written
    ),
    "gpu_busy_above": Setting(
        "1G",
        parse_size,
        "A GPU on which other programs use more memory than this is not allocated.",
        readers.as_written,
    ),
    "exclude_workers": Setting(
        [], readers.names("worker"), "The names of workers that get no new tasks, separated by commas."
    ),
    "unreachable_after": Setting(
        "15s", _timeout, "A worker that is silent for this long gets no new tasks.", readers.as_written
    ),
    "lost_after": Setting(
        "5m", _timeout, "When a worker is silent for this long, its attempts count as lost.", readers.as_written
    ),
    "kill_grace": Setting(
        "10s", parse_duration, "The time between SIGTERM and SIGKILL when a task is stopped.", readers.as_written
    ),
    "booking_lead": Setting(
        "1d",
        parse_duration,
        "For this long before a booking, other users' tasks with no time limit do not start on what it keeps.",
        readers.as_written,
    ),
    "keep_finished": Setting(
        None, parse_duration, "Finished jobs are pruned after this long; none keeps them.", readers.as_written
    ),
    "sharing": Setting(
        "borrow",
        readers.choice("borrow", "strict"),
        "How queues share: borrow lets one use another's idle capacity; strict splits each worker's CPUs by weight.",
    ),
    "share_half_life": Setting(
        "1d", _DURATION, "The half-life of past usage in fair share: usage this old counts half.", readers.as_written
    ),
    "notify_allowed": Setting(
        [],
        _allowed_targets,
        "The starts of the URLs that users other than the server's owner may notify, separated by commas.",
    ),
    "backlog.metric": Setting(
        "wait",
        readers.choice("wait", "length"),
        "How a worker's backlog is measured: wait (expected time) or length (number of tasks).",
    ),
    "backlog.sigma": Setting(
        1.0,
        readers.number,
        "The backlog limit is the mean of all workers' backlogs plus this many standard deviations.",
    ),
    "backlog.min": Setting(
        "10ms",
        _depth,
        "The lower bound of the backlog limit. With the metric length, the default is 5.",
        readers.as_written,
    ),
    "backlog.max": Setting(
        "100ms",
        _depth,
        "The upper bound of the backlog limit. With the metric length, the default is 15.",
        readers.as_written,
    ),
    "backlog.top_k": Setting(
        10, readers.integer(1000), "The placement shortest-backlog picks at random among this many of the best workers."
    ),
}

QUEUE_SETTINGS = {
    "weight": Setting(
        1,
        lambda text: thousandths(readers.number(text)),
        "The queue's share of the cluster, relative to the weights of the other queues.",
        readers.as_amount,
    ),
    "labels": Setting(
        [],
        readers.labels,
        "The queue's jobs run only on workers with these labels, as KEY=VALUE pairs separated by commas.",
        readers.as_labels,
    ),
    "users": Setting([], readers.names("user"), "The users who may submit to the queue; none means everyone."),
    "placement": Setting(None, _PLACEMENT, "Overrides both placement and gpu_placement for the queue's tasks."),
    "max_cpus": Setting(None, _cap, "The most CPUs that the queue may use at once.", readers.as_amount),
    "max_gpus": Setting(None, _cap, "The most GPUs that the queue may use at once.", readers.as_amount),
    "max_gpus_per_user": Setting(
        None, _cap, "The most GPUs that one user may use in the queue at once.", readers.as_amount
    ),
    "default_mem": Setting(
        None, readers.positive(parse_size), "The memory request of a job that gives no --mem.", readers.as_written
    ),
    "default_time": Setting(
        None,
        _DURATION,
        "The time limit of a job that gives no --time. If it is not set, max_time is used.",
        readers.as_written,
    ),
    "max_time": Setting(None, _DURATION, "The longest time limit that a job may ask for.", readers.as_written),
    "idle_gpu_after": Setting(
        None,
        _DURATION,
        "A task whose GPUs are all idle for this long is warned, and later preempted if another task waits for them.",
        readers.as_written,
    ),
}


def check_key(key: str) -> Setting:
    """Return the declaration of the setting with this key, or raise BadInput if there is none."""
    if key in SETTINGS:
        return SETTINGS[key]
    family, _, rest = key.partition(".")
    name, _, field = rest.partition(".")
    if family == "queues" and rest:
        if not re.fullmatch(r"\w[\w-]{0,63}", name):
            raise BadInput(f"{quoted(name)} cannot name a queue. Use up to 64 letters, digits, _ and -.")
        return _setting_of("queue", key, field, QUEUE_SETTINGS, example="weight")
    if family == "pools" and rest:
        # It is part of the names of Pods and jobs, whose rules are the strictest.
        if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?", name):
            raise BadInput(f"{quoted(name)} cannot name a pool. Use up to 32 small letters, digits and -.")
        return _setting_of("pool", key, field, POOL_SETTINGS, example="max")
    from difflib import get_close_matches

    close = get_close_matches(key[:100], SETTINGS, n=1)
    remedy = f"Did you mean {close[0]}?" if close else "`taskyard config` lists them."
    raise BadInput(f"there is no setting {quoted(key)}. {remedy}")


def _setting_of(noun: str, key: str, field: str, settings: Mapping[str, Setting], *, example: str) -> Setting:
    """Return the setting of a queue or pool that the key's last part names, or raise BadInput."""
    if not field:
        raise BadInput(f"{key} is a whole {noun}. Name one of its settings, such as {key}.{example}.")
    if field not in settings:
        raise BadInput(f"a {noun} has no setting {quoted(field)}. It has: {', '.join(settings)}.")
    return settings[field]


def read_changes(changes: Mapping[str, Value]) -> dict[str, Value]:
    """Validate each change by itself, and return them all in the form that is saved.

    None restores a default, or removes a queue or pool.
    """
    result: dict[str, Value] = {}
    for key, value in changes.items():
        setting = check_key(f"{key}.labels" if value is None and is_whole(key) else key)
        text = setting.join(value or ["none"]) if isinstance(value, list) else _text(value)
        if value is None or (setting.default is None and text.lower() in ("none", "forever", "for ever")):
            result[key] = None
            continue
        try:
            result[key] = setting.show(text, setting.read(text))
        except BadInput as error:
            raise BadInput(f"{key}: {error}") from None
    return result


def is_whole(key: str) -> bool:
    """Return whether the key names a whole queue or pool, and not one of its settings."""
    return key.startswith(("queues.", "pools.")) and key.count(".") == 1


def changed(chosen: Mapping[str, Value], changes: Mapping[str, Value]) -> dict[str, Value]:
    """Return the chosen values with the changes applied. One bad change refuses them all.

    A queue lasts until it is removed, even if all of its settings are unset.
    """
    result = dict(chosen)
    for key, value in read_changes(changes).items():
        if value is None:
            result = {each: kept for each, kept in result.items() if each != key and not each.startswith(f"{key}.")}
        else:
            result[key] = value
        if key.startswith("queues.") and not is_whole(key):
            result.setdefault(f"{key.rpartition('.')[0]}.weight", QUEUE_SETTINGS["weight"].default)
    for name, pool in in_force(result).pools.items():
        # A request with several of a pool's settings must complete that pool. After a single setting, more may follow.
        if pool.missing and sum(key.startswith(f"pools.{name}.") and not key.endswith(".owner") for key in changes) > 1:
            raise BadInput(f"{lacking(name, pool)}. Add that.")
    return result


def _queue_names(chosen: Mapping[str, Value]) -> list[str]:
    return sorted({DEFAULT_QUEUE, *(key.split(".")[1] for key in chosen if key.startswith("queues."))})


def pool_names(chosen: Mapping[str, Value]) -> list[str]:
    """Return the names of the pools that have any setting, sorted."""
    return sorted({key.split(".")[1] for key in chosen if key.startswith("pools.")})


def first_owners(chosen: Mapping[str, Value], changes: Mapping[str, Value], user: str) -> dict[str, Value]:
    """Return the further changes that make `user` the owner of each pool that would have none."""
    pools = in_force(changed(chosen, changes)).pools
    return {f"pools.{name}.owner": user for name, pool in pools.items() if pool.owner is None}


def default_of(key: str, chosen: Mapping[str, Value]) -> Value:
    """Return a setting's default. Those of backlog.min and backlog.max depend on the chosen metric."""
    by_length = chosen.get("backlog.metric") == "length"
    return _LENGTH_DEFAULTS[key] if by_length and key in _LENGTH_DEFAULTS else check_key(key).default


def with_defaults(chosen: Mapping[str, Value]) -> dict[str, Value]:
    """Return the chosen values, plus the defaults of every general setting and of each queue's weight."""
    values = {key: default_of(key, chosen) for key in SETTINGS}
    for name in _queue_names(chosen):
        keys = (f"queues.{name}.{field}" for field in QUEUE_SETTINGS)
        values |= {key: check_key(key).default for key in keys if key in chosen or key.endswith(".weight")}
    return values | dict(chosen)


def in_force(chosen: Mapping[str, Value]) -> Settings:
    """Parse the chosen values and the defaults into `Settings`. Raise BadInput if they contradict each other."""
    values = with_defaults(chosen)

    def read(prefix: str, names: Mapping[str, Setting]) -> dict[str, Any]:
        found = ((name, setting, values.get(prefix + name, setting.default)) for name, setting in names.items())
        return {name: None if value is None else setting.read(_text(value)) for name, setting, value in found}

    general = read("", SETTINGS)
    backlog = Backlog(**{field: general.pop(f"backlog.{field}") for field in Backlog.__struct_fields__})
    queues = {name: Queue(**read(f"queues.{name}.", QUEUE_SETTINGS)) for name in _queue_names(chosen)}
    for key in ("backlog.min", "backlog.max"):
        if _text(values[key]).isdecimal() != (backlog.metric == "length"):
            kind = "a count, such as 5" if backlog.metric == "length" else "a duration, such as 10ms"
            raise BadInput(f"{key} is {values[key]}, and the metric {backlog.metric} needs {kind}. Set or unset it.")
    if backlog.min > backlog.max:
        raise BadInput(f"backlog.min ({values['backlog.min']}) would be above backlog.max. Raise that first.")
    for name, queue in queues.items():
        if queue.max_time and (queue.default_time or 0) > queue.max_time:
            raise BadInput(f"the default_time of queue {name} would be above its max_time. Change the other first.")
    pools = {name: Pool(**read(f"pools.{name}.", POOL_SETTINGS)) for name in pool_names(chosen)}
    for name, pool in pools.items():
        check_pool(name, pool)
    total_weight = sum(queue.weight for queue in queues.values())
    return Settings(**general, backlog=backlog, queues=queues, total_weight=total_weight, pools=pools)


def setting_text(value: Value) -> str:
    """Format a value as a user would type it."""
    if isinstance(value, list):
        return ",".join(value) or "none"
    if value is None:
        return "none"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _text(value: Value) -> str:
    """Convert a saved value into the text that its reader takes."""
    return ",".join(value) if isinstance(value, list) else str(value).strip()
