"""The targets of notifications, and which of them the setting `notify_allowed` lets ordinary users name.

A target is a webhook's URL, `mailto:ADDRESS`, or a URL for Apprise. It may hold a password or a token, so no message
here quotes one.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.limits import MAX_TARGET_LENGTH, MAX_TARGETS
from taskyard.model.text import quoted

NONE = "none"  # in place of targets or events: no notification, whatever the user's default is
EVENTS = ("start", "end", "fail")
_WEB_PORTS = {"http": 80, "https": 443}
_USUAL_PORTS = (25, 80, 443, 465, 587)
_ADDRESS = r"mailto:[A-Za-z0-9_][A-Za-z0-9_.+-]*(@[A-Za-z0-9][A-Za-z0-9.-]*)?"
_URL = r"([A-Za-z][A-Za-z0-9+.-]*)://(?:([^/?]*)@)?(\[[0-9A-Fa-f:.]+\]|[^/?]*?)(?::([0-9]{1,5}))?(/[^?]*)?(?:\?(.*))?"


class Url(NamedTuple):
    """The parts of a target, or of an entry of `notify_allowed`. For some services, `host` is really a token."""

    scheme: str
    userinfo: str
    host: str
    port: int | None
    path: str
    query: str


class Reach(NamedTuple):
    """Where the delivery of an ordinary user's notification may connect: to public addresses, and to these."""

    host: str = ""  # that an admin has named, and that may therefore be in the server's own network
    ports: tuple[int, ...] = ()  # of that host


def split(target: str) -> Url | None:
    """Split a URL into its parts, or return None if it is none."""
    if (match := re.fullmatch(_URL, target)) is None:
        return None
    scheme, userinfo, host, port, path, query = (part or "" for part in match.groups())
    scheme = scheme.lower()
    return Url(scheme, userinfo, host.lower(), int(port) if port else _WEB_PORTS.get(scheme), path, query)


def is_webhook(target: str) -> bool:
    """Whether the target gets JSON by HTTP."""
    return target.lower().startswith(("http://", "https://"))


def is_mail_address(target: str) -> bool:
    """Whether the target is `mailto:ADDRESS`, which goes through the mail server that an admin has set up."""
    return re.fullmatch(_ADDRESS, target) is not None


def check_targets(targets: list[str]) -> None:
    """Raise BadInput unless these are well-formed targets, or the one word `none`."""
    if len(targets) > MAX_TARGETS or any(len(target) > MAX_TARGET_LENGTH for target in targets):
        raise TooLarge(
            f"that is past the limit of {MAX_TARGETS} targets of {MAX_TARGET_LENGTH:,} characters each. "
            "Give fewer or shorter ones."
        )
    if targets == [NONE]:
        return
    for target in targets:
        if not target.isprintable() or " " in target:
            raise BadInput("a target has a space or a control character. Write those as in %20.")
        url = split(target)
        if not (url or is_mail_address(target)):
            raise BadInput("a target is not a URL. Write it like https://HOST/PATH, mailto:ADDRESS or ntfy://TOPIC.")
        if url and is_webhook(target):
            has_host = re.fullmatch(r"[a-z0-9_][a-z0-9_.-]*|\[.*\]", url.host) and 0 < (url.port or 0) < 2**16
            if not has_host or not target.isascii() or "#" in target or "\\" in target:
                raise BadInput(
                    "a webhook's URL is not valid. It needs a host, a valid port, and only ASCII without # or \\."
                )


def check_events(events: list[str]) -> None:
    """Raise BadInput unless these are names of events, or the one word `none`."""
    if events == [NONE]:
        return
    for event in events:
        if event not in EVENTS:
            raise BadInput(f"{quoted(event)} is not an event. Give some of {', '.join(EVENTS)}; or {NONE} alone.")


def label(target: str) -> str:
    """Name a target without its secrets. Only a webhook's host and a mail address are shown."""
    if (url := split(target)) is None:
        return target
    return f"{url.scheme}://{url.host}/…" if is_webhook(target) else f"{url.scheme}://…"


def read_allowed(text: str) -> list[str]:
    """Parse the setting `notify_allowed` into its entries."""
    entries = [] if text == NONE else text.replace(",", " ").split()
    for entry in entries:
        url = split(entry)
        if url is None or url.userinfo or not re.fullmatch(r"\*?|(\*\.)?[a-z0-9_.-]+|\[.*\]", url.host):
            raise BadInput(
                f"{quoted(entry)} is not the start of a URL. Write it like https://hooks.example.org/, https://* or"
                " slack://."
            )
    return entries


def reach_of(target: str, allowed: Iterable[str]) -> Reach | None:
    """Return where an ordinary user's target may connect, or None if no entry of `notify_allowed` admits it."""
    if (url := split(target)) is None:
        return None
    entries = [entry for entry in map(split, allowed) if entry and _admits(entry, url, is_webhook(target))]
    if any(entry.host == url.host for entry in entries):
        return Reach(url.host.strip("[]"), (url.port,) if url.port else _USUAL_PORTS)
    return Reach() if entries else None


def _admits(entry: Url, url: Url, is_web: bool) -> bool:
    """Whether an entry of `notify_allowed` covers a target.

    Apprise's options can name other servers and local files, so a target for it has exactly the entry's options.
    """
    is_any_host = entry.host in ("", "*")
    has_host = is_any_host or entry.host == url.host or (entry.host[:2] == "*." and url.host.endswith(entry.host[1:]))
    has_port = entry.port == url.port or (is_any_host and entry.port is None)
    folder = entry.path.rstrip("/")
    leaves_folder = re.search(r"(?i)(\.|%2e){2}|%2f|%5c", url.path)
    has_path = not folder or (f"{url.path}/".startswith(f"{folder}/") and not leaves_folder)
    has_query = url.query == entry.query or (is_web and not entry.query)
    return entry.scheme == url.scheme and has_host and has_port and has_path and has_query
