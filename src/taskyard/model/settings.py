"""The settings that `taskyard config` changes. Each is declared once, with its reader, default and meaning."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from taskyard.model.errors import BadInput
from taskyard.model.limits import MAX_AMOUNT
from taskyard.model.resources import check_name
from taskyard.model.text import quoted
from taskyard.model.units import parse_duration, parse_size

Value = str | int | float | bool | list[str] | None  # a setting as it is written and shown


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Sizes are in bytes and durations in seconds."""

    placement: str
    max_tasks_per_worker: int | None
    max_memory_percent: int
    min_free_disk: int
    gpu_busy_above: int
    exclude_workers: list[str]
    unreachable_after: float
    lost_after: float
    kill_grace: float
    keep_finished: float | None


class Setting(msgspec.Struct, frozen=True):
    default: Value
    read: Callable[[str], Any]
    meaning: str
    keeps_unit: bool = False  # shown as it was written, not as the number that it stands for


def _choice(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text not in choices:
            raise BadInput(f"{quoted(text)} is not valid. The values are: {', '.join(choices)}.")
        return text

    return read


def _integer(highest: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isdecimal() and len(text) < 12 and 1 <= int(text) <= highest):
            raise BadInput(f"{quoted(text)} is not valid. Give a whole number from 1 to {highest:,}.")
        return int(text)

    return read


def _timeout(text: str) -> float:
    if (seconds := parse_duration(text)) < 0.5:
        raise BadInput(f"{quoted(text)} is too short for a worker to answer in. Give 500ms or more.")
    return seconds


def _worker_names(text: str) -> list[str]:
    return [] if text == "none" else [check_name(name, "worker") for name in text.replace(",", " ").split()]


SETTINGS = {
    "placement": Setting("least-load", _choice("least-load"), "How a worker is chosen among those that have room."),
    "max_tasks_per_worker": Setting(None, _integer(MAX_AMOUNT), "A worker with this many tasks takes nothing new."),
    "max_memory_percent": Setting(
        85, _integer(100), "A worker whose machine uses this much of its memory takes nothing new."
    ),
    "min_free_disk": Setting("256M", parse_size, "A worker with less free disk than this takes nothing new.", True),
    "gpu_busy_above": Setting(
        "1G", parse_size, "A GPU on which other programs use more memory than this is not handed out.", True
    ),
    "exclude_workers": Setting([], _worker_names, "Names of workers that take nothing new, joined by commas."),
    "unreachable_after": Setting("15s", _timeout, "A worker that is silent for this long gets no new work.", True),
    "lost_after": Setting("5m", _timeout, "The attempts of a worker that is silent for this long are lost.", True),
    "kill_grace": Setting("10s", parse_duration, "The time between TERM and KILL when a task is stopped.", True),
    "keep_finished": Setting(None, parse_duration, "Finished jobs are pruned after this long; none keeps them.", True),
}


def check_key(key: str) -> Setting:
    if key not in SETTINGS:
        from difflib import get_close_matches

        close = get_close_matches(key[:100], SETTINGS, n=1)
        remedy = f"Did you mean {close[0]}?" if close else "`taskyard config` lists them."
        raise BadInput(f"there is no setting {quoted(key)}. {remedy}")
    return SETTINGS[key]


def changed(chosen: Mapping[str, Value], changes: Mapping[str, Value]) -> dict[str, Value]:
    """The chosen values after `changes`, in which None restores a default. One bad change refuses them all."""
    result = dict(chosen)
    for key, value in changes.items():
        setting = check_key(key)
        if value is None or (setting.default is None and _text(value).lower() in ("none", "forever", "for ever")):
            result.pop(key, None)
            continue
        try:
            understood = setting.read(_text(value))
        except BadInput as error:
            raise BadInput(f"{key}: {error}") from None
        result[key] = _text(value) if setting.keeps_unit else understood
    return result


def with_defaults(chosen: Mapping[str, Value]) -> dict[str, Value]:
    return {key: chosen.get(key, setting.default) for key, setting in SETTINGS.items()}


def in_force(chosen: Mapping[str, Value]) -> Settings:
    values: dict[str, Any] = {
        key: None if value is None else SETTINGS[key].read(_text(value)) for key, value in with_defaults(chosen).items()
    }
    return Settings(**values)


def _text(value: Value) -> str:
    return ",".join(value) if isinstance(value, list) else str(value).strip()
