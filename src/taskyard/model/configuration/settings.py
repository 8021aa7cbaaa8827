"""The settings that `taskyard config` changes. Each is declared once, with its reader, default and meaning."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from taskyard.model.configuration import readers
from taskyard.model.configuration.pool_settings import POOL_SETTINGS, Pool, check_pool, lacking
from taskyard.model.configuration.readers import Setting
from taskyard.model.configuration.readers import Value as Value
from taskyard.model.errors import BadInput
from taskyard.model.limits import MAX_AMOUNT
from taskyard.model.text import quoted
from taskyard.model.units import parse_duration, parse_size, thousandths

DEFAULT_QUEUE = "default"


class Queue(msgspec.Struct, frozen=True, kw_only=True):
    """Amounts and the weight are in thousandths."""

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


class Backlog(msgspec.Struct, frozen=True, kw_only=True):
    metric: str
    sigma: float
    min: int  # milliseconds under `wait`, attempts under `length`
    max: int
    top_k: int


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Sizes are in bytes and durations in seconds."""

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
    keep_finished: float | None
    sharing: str
    share_half_life: float
    backlog: Backlog
    queues: dict[str, Queue]
    total_weight: int
    pools: dict[str, Pool]


def _cap(text: str) -> int:
    return thousandths(number) if (number := readers.number(text)) else 0


def _timeout(text: str) -> float:
    if (seconds := parse_duration(text)) < 0.5:
        raise BadInput(f"{quoted(text)} is too short for a worker to answer in. Give 500ms or more.")
    return seconds


def _depth(text: str) -> int:
    """Which of the two forms is right depends on the metric, so `in_force` checks that."""
    return int(readers.number(text)) if text.isdecimal() else round(parse_duration(text) * 1000)


_PLACEMENT = readers.choice("least-load", "round-robin", "most-free", "shortest-backlog", "pack")
_DURATION = readers.positive(parse_duration)
_LENGTH_DEFAULTS: dict[str, Value] = {"backlog.min": 5, "backlog.max": 15}

SETTINGS = {
    "placement": Setting(
        "least-load",
        _PLACEMENT,
        "How a worker is chosen among those with room: least-load, round-robin, most-free, shortest-backlog or pack.",
    ),
    "gpu_placement": Setting("pack", _PLACEMENT, "The same, for tasks that ask for GPUs."),
    "order": Setting(
        "fair",
        readers.choice("fair", "fifo", "shortest"),
        "Who is next inside a queue: fair between users, fifo, or shortest by predicted run time and size.",
    ),
    "backfill": Setting(
        True, readers.switch, "Whether tasks may start in reserved room when they cannot delay its task."
    ),
    "max_tasks_per_worker": Setting(
        None, readers.integer(MAX_AMOUNT), "A worker with this many tasks takes nothing new."
    ),
    "max_memory_percent": Setting(
        85, readers.integer(100), "A worker whose machine uses this much of its memory takes nothing new."
    ),
    "min_free_disk": Setting(
        "256M", parse_size, "A worker with less free disk than this takes nothing new.", readers.as_written
    ),
    "gpu_busy_above": Setting(
        "1G",
        parse_size,
        "A GPU on which other programs use more memory than this is not handed out.",
        readers.as_written,
    ),
    "exclude_workers": Setting(
        [], readers.names("worker"), "Names of workers that take nothing new, joined by commas."
    ),
    "unreachable_after": Setting(
        "15s", _timeout, "A worker that is silent for this long gets no new work.", readers.as_written
    ),
    "lost_after": Setting(
        "5m", _timeout, "The attempts of a worker that is silent for this long are lost.", readers.as_written
    ),
    "kill_grace": Setting(
        "10s", parse_duration, "The time between TERM and KILL when a task is stopped.", readers.as_written
    ),
    "keep_finished": Setting(
        None, parse_duration, "Finished jobs are pruned after this long; none keeps them.", readers.as_written
    ),
    "sharing": Setting(
        "borrow",
        readers.choice("borrow", "strict"),
        "borrow lends idle room between queues; strict splits every worker's CPUs by weight.",
    ),
    "share_half_life": Setting(
        "1h", _DURATION, "After this long, past use counts half in a share.", readers.as_written
    ),
    "backlog.metric": Setting(
        "wait", readers.choice("wait", "length"), "What measures a backlog: its expected wait, or its length."
    ),
    "backlog.sigma": Setting(1.0, readers.number, "The limit is the workers' mean plus this many standard deviations."),
    "backlog.min": Setting(
        "10ms", _depth, "The lowest that the limit falls; by default 5 under length.", readers.as_written
    ),
    "backlog.max": Setting(
        "100ms", _depth, "The highest that it rises; by default 15 under length.", readers.as_written
    ),
    "backlog.top_k": Setting(
        10, readers.integer(1000), "shortest-backlog picks at random among this many of the best."
    ),
}

QUEUE_SETTINGS = {
    "weight": Setting(
        1,
        lambda text: thousandths(readers.number(text)),
        "Its share of the cluster, against the other queues'.",
        readers.as_amount,
    ),
    "labels": Setting(
        [],
        readers.labels,
        "Its jobs run only on workers with these labels, as K=V joined by commas.",
        readers.as_labels,
    ),
    "users": Setting([], readers.names("user"), "Only these may submit to it; none means everyone."),
    "placement": Setting(None, _PLACEMENT, "In place of both placement and gpu_placement."),
    "max_cpus": Setting(None, _cap, "The most CPUs that it holds at once.", readers.as_amount),
    "max_gpus": Setting(None, _cap, "The most GPUs that it holds at once.", readers.as_amount),
    "max_gpus_per_user": Setting(None, _cap, "The most GPUs that one user holds in it at once.", readers.as_amount),
    "default_mem": Setting(None, readers.positive(parse_size), "For a job that gives no --mem.", readers.as_written),
    "default_time": Setting(
        None, _DURATION, "For a job that gives no --time; else max_time stands in.", readers.as_written
    ),
    "max_time": Setting(None, _DURATION, "A longer --time is refused.", readers.as_written),
}


def check_key(key: str) -> Setting:
    if key in SETTINGS:
        return SETTINGS[key]
    family, _, rest = key.partition(".")
    name, _, field = rest.partition(".")
    if family == "queues" and rest:
        if not re.fullmatch(r"\w[\w-]{0,63}", name):
            raise BadInput(f"{quoted(name)} cannot name a queue. Use up to 64 letters, digits, _ and -.")
        if not field:
            raise BadInput(f"{key} is a whole queue. Name one of its settings, such as {key}.weight.")
        if field not in QUEUE_SETTINGS:
            raise BadInput(f"a queue has no setting {quoted(field)}. It has: {', '.join(QUEUE_SETTINGS)}.")
        return QUEUE_SETTINGS[field]
    if family == "pools" and rest:
        # It is part of the names of Pods and jobs, whose rules are the strictest.
        if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?", name):
            raise BadInput(f"{quoted(name)} cannot name a pool. Use up to 32 small letters, digits and -.")
        if not field:
            raise BadInput(f"{key} is a whole pool. Name one of its settings, such as {key}.max.")
        if field not in POOL_SETTINGS:
            raise BadInput(f"a pool has no setting {quoted(field)}. It has: {', '.join(POOL_SETTINGS)}.")
        return POOL_SETTINGS[field]
    from difflib import get_close_matches

    close = get_close_matches(key[:100], SETTINGS, n=1)
    remedy = f"Did you mean {close[0]}?" if close else "`taskyard config` lists them."
    raise BadInput(f"there is no setting {quoted(key)}. {remedy}")


def read_changes(changes: Mapping[str, Value]) -> dict[str, Value]:
    """Each change by itself, in the form that is saved. None restores a default, or removes a queue or pool."""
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
    """Whether it names a queue or a pool, and not one setting."""
    return key.startswith(("queues.", "pools.")) and key.count(".") == 1


def changed(chosen: Mapping[str, Value], changes: Mapping[str, Value]) -> dict[str, Value]:
    """The chosen values after `changes`. One bad change refuses them all. A queue lasts until it is removed."""
    result = dict(chosen)
    for key, value in read_changes(changes).items():
        if value is None:
            result = {each: kept for each, kept in result.items() if each != key and not each.startswith(f"{key}.")}
        else:
            result[key] = value
        if key.startswith("queues.") and not is_whole(key):
            result.setdefault(f"{key.rpartition('.')[0]}.weight", QUEUE_SETTINGS["weight"].default)
    for name, pool in in_force(result).pools.items():
        # Several settings at once describe a pool. One alone may be the first of several.
        if pool.missing and sum(key.startswith(f"pools.{name}.") and key[-6:] != ".owner" for key in changes) > 1:
            raise BadInput(f"{lacking(name, pool)}. Add that.")
    return result


def _queue_names(chosen: Mapping[str, Value]) -> list[str]:
    return sorted({DEFAULT_QUEUE, *(key.split(".")[1] for key in chosen if key.startswith("queues."))})


def pool_names(chosen: Mapping[str, Value]) -> list[str]:
    return sorted({key.split(".")[1] for key in chosen if key.startswith("pools.")})


def first_owners(chosen: Mapping[str, Value], changes: Mapping[str, Value], user: str) -> dict[str, Value]:
    """The further changes that give `user` each pool which would have no owner."""
    pools = in_force(changed(chosen, changes)).pools
    return {f"pools.{name}.owner": user for name, pool in pools.items() if pool.owner is None}


def default_of(key: str, chosen: Mapping[str, Value]) -> Value:
    by_length = chosen.get("backlog.metric") == "length"
    return _LENGTH_DEFAULTS[key] if by_length and key in _LENGTH_DEFAULTS else check_key(key).default


def with_defaults(chosen: Mapping[str, Value]) -> dict[str, Value]:
    """Every general setting, each queue's weight, and whatever else was set."""
    values = {key: default_of(key, chosen) for key in SETTINGS}
    for name in _queue_names(chosen):
        keys = (f"queues.{name}.{field}" for field in QUEUE_SETTINGS)
        values |= {key: check_key(key).default for key in keys if key in chosen or key.endswith(".weight")}
    return values | dict(chosen)


def in_force(chosen: Mapping[str, Value]) -> Settings:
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
    """As it is typed."""
    if isinstance(value, list):
        return ",".join(value) or "none"
    return "none" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _text(value: Value) -> str:
    return ",".join(value) if isinstance(value, list) else str(value).strip()
