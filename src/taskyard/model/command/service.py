"""What makes a job a service: the part of its specification, and the rules that the core gets from that."""

import re
from typing import Literal

import msgspec

from taskyard.model.command.python_spec import PythonSpec
from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.limits import MAX_AMOUNT, MAX_REPLICAS, MAX_SCRIPT_BYTES
from taskyard.model.resources import check_name
from taskyard.model.text import quoted
from taskyard.model.units import format_size, parse_duration

Balance = Literal["least-load", "round-robin"]
EVERYONE = "all"  # in `users`
PORT_PLACEHOLDER = "{port}"
# The fields of a job's specification that say what its tasks are, or when they run again. A service decides that.
NOT_FOR_SERVICES = (
    *("commands", "array", "each", "table", "grid", "batch", "nodes", "parts", "total_cpus", "python", "pty", "stdin"),
    *("max_running", "retries", "rerun", "after_each", "hold", "every", "overlap"),
)


class ServiceSpec(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The part of a submission that makes it a service. Most fields are the options of `taskyard service start`."""

    replicas: str = "1"  # a number, or a range such as 0-4
    per_replica: float = 2  # the requests in flight for which one replica is run
    keep: str = "5m"  # how long a replica stays after it was last needed
    health: str | None = None  # a path that answers with a status below 400 while a replica is ready
    balance: Balance = "least-load"
    users: list[str] = []  # who may use it besides its owner; `all` is every user
    resend: bool = False  # any request may be sent again if its replica dies, even one that is not idempotent
    python: PythonSpec | None = None  # for `Client.serve`: the interpreter that runs `function`
    function: bytes = b""  # for `Client.serve`: a pickle of what to serve, in place of a command


class ServiceRules(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The part of a job's config that only a service has."""

    name: str  # with its owner, it identifies the service across replacements
    min_replicas: int = 1
    max_replicas: int = 1
    per_replica: float = 2  # `ServiceSpec` explains the fields from here to `resend`
    keep_seconds: float = 300
    health: str = ""
    balance: Balance = "least-load"
    users: tuple[str, ...] = ()
    resend: bool = False
    has_taken_over: bool = False  # a replica has been ready or none was needed, so it no longer falls back

    def is_shared_with(self, user: str) -> bool:
        """Whether this user may send it requests without being its owner."""
        return user in self.users or EVERYONE in self.users


def rules_of(service: ServiceSpec, name: str | None) -> ServiceRules:
    """Validate a service's specification, and convert it to its rules."""
    least, most = parse_replicas(service.replicas)
    if not 0 < service.per_replica <= MAX_AMOUNT:
        raise BadInput(f"--per-replica: {service.per_replica:g} is out of range. Give more than 0, such as 2.")
    if service.health is not None and not re.fullmatch(r"/[!-~]{0,1000}", service.health):
        raise BadInput(f"--health: {quoted(service.health)} is not a path. Write it like /healthz, in ASCII.")
    if bool(service.function) != bool(service.python):
        raise BadInput("a service's `function` and `python` go together. Give both, or a command.")
    if len(service.function) > MAX_SCRIPT_BYTES:
        raise TooLarge(
            f"the function and its context's arguments are past the limit of {format_size(MAX_SCRIPT_BYTES)}."
            " Let the context load large data from a file."
        )
    try:
        keep_seconds = parse_duration(service.keep)
    except BadInput as error:
        raise BadInput(f"--keep: {error}") from None
    return ServiceRules(
        name=check_service_name(name or ""),
        min_replicas=least,
        max_replicas=most,
        per_replica=service.per_replica,
        keep_seconds=keep_seconds,
        health=service.health or "",
        balance=service.balance,
        users=tuple(sorted({check_name(user, "user") for user in service.users})),
        resend=service.resend,
    )


def parse_replicas(text: str) -> tuple[int, int]:
    """Parse `--replicas` into the least and the most."""
    if found := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text):
        least, most = int(found[1]), int(found[2] or found[1])
        if least <= most and 1 <= most <= MAX_REPLICAS:
            return least, most
    raise BadInput(
        f"--replicas: {quoted(text)} is not valid. Give a number from 1 to {MAX_REPLICAS:,}, or a range such as 0-4."
    )


def check_service_name(name: str) -> str:
    """Return a service's name, or raise BadInput. It is part of an address, and must not look like a job's id."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]{0,62}", name) or name in ("all", "last"):
        raise BadInput(
            f"{quoted(name)} cannot name a service. Begin with a letter, use up to 63 letters, digits and _ . -,"
            " and avoid `all` and `last`."
        )
    return name


def split_name(text: str, user: str) -> tuple[str, str]:
    """Parse OWNER/NAME, or NAME for a service of `user`, into the owner and the name."""
    owner, slash, name = text.rpartition("/")
    return check_name(owner, "user") if slash else user, check_service_name(name)
