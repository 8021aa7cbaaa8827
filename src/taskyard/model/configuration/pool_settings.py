"""The settings of a pool: `pools.NAME.*`."""

import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from taskyard.model.configuration import readers
from taskyard.model.configuration.readers import Setting, Value
from taskyard.model.errors import BadInput
from taskyard.model.limits import MAX_POOL_WORKER_GPUS, MAX_POOL_WORKERS
from taskyard.model.resources import check_name
from taskyard.model.text import quoted
from taskyard.model.units import parse_duration, parse_size, thousandths

LOCAL = "local"
PROVIDER_FIELDS = {
    LOCAL: (),
    "ray": ("address", "runtime_env"),
    "slurm": ("partition", "account", "sbatch_args"),
    "kubernetes": ("namespace", "image", "pod_template"),
}
TABLE_FIELDS = ("runtime_env", "pod_template")  # tables in a TOML file, and JSON everywhere else
NEEDS_LISTEN = (
    "its workers could not reach this server.\nGive it an address: `taskyard server restart --listen HOST:PORT`."
)
_SHORTEST_LIFETIME_SECONDS = 1.0


class Pool(msgspec.Struct, frozen=True, kw_only=True):
    """The parsed settings of one pool. `POOL_SETTINGS` describes each field.

    CPUs are in thousandths, GPUs are whole, memory is in bytes and durations are in seconds.
    """

    provider: str | None = None
    min: int = 0
    max: int | None = None
    cpus: int = 1000
    mem: int | None = None
    gpus: int = 0
    labels: tuple[tuple[str, str], ...] = ()
    idle_timeout: float = 60.0
    retain: bool = True
    shared: bool = False
    owner: str | None = None
    time: float | None = None
    address: str | None = None
    runtime_env: dict[str, Any] | None = None
    partition: str | None = None
    account: str | None = None
    sbatch_args: tuple[str, ...] | None = None
    namespace: str | None = None
    image: str | None = None
    pod_template: dict[str, Any] | None = None

    @property
    def missing(self) -> list[str]:
        """The names of the required settings that are not set. Until there are none, the pool starts nothing.

        An incomplete pool is allowed so that its settings can be set one at a time, in any order.
        """
        lacks = {
            "provider": self.provider is None,
            "max": self.max is None,
            "address": self.provider == "ray" and not self.address,
            "image": self.provider == "kubernetes" and not (self.image or self.pod_template),
        }
        return [field for field, is_lacking in lacks.items() if is_lacking]


def _matching(pattern: str, remedy: str) -> Callable[[str], str]:
    """Make a reader that accepts only text that matches the pattern."""

    def read(text: str) -> str:
        if not (text.isprintable() and re.fullmatch(pattern, text)):
            raise BadInput(f"{quoted(text)} is not valid. {remedy}")
        return text

    return read


def _table(text: str) -> dict[str, Any]:
    """Parse a JSON object."""
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        remedy = "Write it in braces, or as a table in a file for `taskyard config apply`."
        raise BadInput(f"{quoted(text)} is not a JSON object. {remedy}") from None


def _arguments(text: str) -> tuple[str, ...]:
    """Split a list of command-line options as a shell would."""
    try:
        words = tuple(shlex.split(text))
    except ValueError:
        words = ()
    if not (text.isprintable() and words and words[0].startswith("-")):
        raise BadInput(f"{quoted(text)} is not a list of options. Write it as in a shell: '--qos=low --exclusive'.")
    return words


def _lifetime(text: str) -> float:
    """Parse a worker's lifetime into seconds, refusing one that is too short to start in."""
    if (seconds := parse_duration(text)) < _SHORTEST_LIFETIME_SECONDS:
        raise BadInput(f"{quoted(text)} is too short for a worker to start in. Give more, such as 4h.")
    return seconds


_SLURM_NAME = _matching(r"\w[\w@.,+-]{0,199}", "Give a name as Slurm lists it.")

POOL_SETTINGS = {
    "provider": Setting(
        None,
        readers.choice(*PROVIDER_FIELDS),
        "What starts the pool's workers: local, ray, slurm or kubernetes. Required.",
    ),
    "min": Setting(
        0,
        readers.integer(MAX_POOL_WORKERS, lowest=0),
        "The number of workers that the pool keeps even when there is no work.",
    ),
    "max": Setting(
        None, readers.integer(MAX_POOL_WORKERS, lowest=0), "The most workers that the pool may have at once. Required."
    ),
    "cpus": Setting(
        1, lambda text: thousandths(readers.number(text)), "The number of CPUs of each worker.", readers.as_amount
    ),
    "mem": Setting(
        None,
        readers.positive(parse_size),
        "The memory of each worker; none means that the worker detects it.",
        readers.as_written,
    ),
    "gpus": Setting(0, readers.integer(MAX_POOL_WORKER_GPUS, lowest=0), "The number of GPUs of each worker."),
    "labels": Setting(
        [], readers.labels, "The labels of each worker, as KEY=VALUE pairs separated by commas.", readers.as_labels
    ),
    "idle_timeout": Setting(
        "60s", parse_duration, "A worker is stopped after it has been idle for this long.", readers.as_written
    ),
    "retain": Setting(True, readers.switch, "Whether workers are reused. If false, each task gets a new worker."),
    "shared": Setting(False, readers.switch, "Whether the workers run all users' tasks, and not only the owner's."),
    "owner": Setting(
        None,
        lambda text: check_name(text, "user"),
        "The user who owns the pool's workers; by default, whoever created the pool.",
    ),
    "time": Setting(
        None,
        _lifetime,
        "The lifetime of each worker. For slurm, this is the allocation's time limit.",
        readers.as_written,
    ),
    "address": Setting(
        None,
        _matching(r"https?://[^\s/?#@]{1,300}(/[^\s?#]{0,300})?", "Give the dashboard's URL, like http://head:8265."),
        "For ray: the URL of the dashboard. Required.",
    ),
    "runtime_env": Setting(None, _table, "For ray: the runtime environment of each job, as JSON.", readers.as_written),
    "partition": Setting(None, _SLURM_NAME, "For slurm: the partition to submit workers to."),
    "account": Setting(None, _SLURM_NAME, "For slurm: the account that is charged."),
    "sbatch_args": Setting(
        None, _arguments, "For slurm: extra options for sbatch, quoted as in a shell.", readers.as_written, shlex.join
    ),
    "namespace": Setting(
        None,
        _matching(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "Use up to 63 small letters, digits and -."),
        "For kubernetes: the namespace of the Pods.",
    ),
    "image": Setting(
        None,
        _matching(r"\w\S{0,499}", "Name an image, such as registry.example/taskyard:1."),
        "For kubernetes: an image that has Taskyard. Required, unless pod_template names one.",
    ),
    "pod_template": Setting(
        None, _table, "For kubernetes: the template for each worker's Pod, as JSON.", readers.as_written
    ),
}


def check_pool(name: str, pool: Pool) -> None:
    """Raise BadInput if the pool's settings contradict each other."""
    if pool.max is not None and pool.min > pool.max:
        raise BadInput(f"the min of pool {name} ({pool.min}) would be above its max ({pool.max}). Change the other.")
    for provider, fields in PROVIDER_FIELDS.items():
        for field in fields:
            if pool.provider not in (None, provider) and getattr(pool, field) is not None:
                raise BadInput(
                    f"pools.{name}.{field} is for {provider}, and the provider would be {pool.provider}. Unset it."
                )


def refuse_remote(changes: Mapping[str, Value]) -> None:
    """Raise BadInput if a change chooses a remote provider. Call it when the server listens only on its socket."""
    for key, value in changes.items():
        found, provider = re.fullmatch(r"pools\.([a-z0-9-]+)\.provider", key), str(value).strip()
        if found and provider in PROVIDER_FIELDS and provider != LOCAL:
            raise BadInput(f"pool {found[1]} cannot use {provider}, since {NEEDS_LISTEN}")


def lacking(name: str, pool: Pool) -> str:
    """Return a message that names the required settings which the pool does not have."""
    return f"pool {name} starts nothing until it has {' and '.join(f'pools.{name}.{each}' for each in pool.missing)}"
