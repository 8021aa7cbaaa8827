"""A process that delivers some messages to one target. It reads an `Order`, and writes an `Outcome` for each message.

For an ordinary user's target it checks every connection as it is made. So neither a redirect nor a name that changes
its address can lead it into the server's own network.
"""

import base64
import ipaddress
import logging
import os
import socket
import sys
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http.client import HTTPException
from typing import Any
from urllib.parse import unquote

import msgspec

from taskyard import __version__
from taskyard.model.notifications import targets
from taskyard.model.notifications.messages import Message
from taskyard.model.notifications.targets import Reach
from taskyard.model.states import State
from taskyard.server.notifications.orders import Order, Outcome

_TIMEOUT_SECONDS = 15.0
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_PRIVATE = Outcome("it leads to a private address that notify_allowed does not name", is_final=True, holds_for_all=True)


class Guard:
    """An audit hook that lets this process connect only to public addresses, and to the host that an admin named."""

    def __init__(self, reach: Reach) -> None:
        self._named: set[tuple[Any, ...]] = set()  # each address of that host, with each of its ports
        self.has_refused = False
        if reach.host:
            with suppress(OSError, UnicodeError):  # then sending fails in the same way, and says so
                addresses = {found[4][0] for found in socket.getaddrinfo(reach.host, None)}
                self._named = {(address, port) for address in addresses for port in reach.ports}

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("socket.connect", "socket.sendto", "socket.sendmsg") and not self.allows(arguments[1]):
            self.has_refused = True
            raise PermissionError("that address is private")

    def allows(self, address: object) -> bool:
        """Whether a socket may reach this address. None is that of a socket which is already connected."""
        if not isinstance(address, tuple):
            return address is None
        try:
            return address[:2] in self._named or _is_public(ipaddress.ip_address(address[0]))
        except ValueError:  # a name, which the system would look up after this check
            return False


def _is_public(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    """Whether an address is on the internet, and is not one of this machine's own."""
    if isinstance(address, ipaddress.IPv6Address):
        embedded = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or embedded or address
    if not address.is_global or address.is_multicast:
        return False
    import psutil

    own = (each.address for interface in psutil.net_if_addrs().values() for each in interface)
    return str(address) not in own


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Makes a redirect an error. Following one would drop the message, or take it to a target that nobody named."""

    def redirect_request(self, *arguments: object) -> None:
        return None


def _post(target: str, message: str) -> Outcome:
    """Send a message to a webhook as JSON. A user and password in the URL become basic authentication."""
    headers = {"Content-Type": "application/json", "User-Agent": f"taskyard/{__version__}"}
    if (url := targets.split(target)) and url.userinfo:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote(url.userinfo).encode()).decode()}"
        target = target.replace(f"{url.userinfo}@", "", 1)
    request = urllib.request.Request(target, message.encode(), headers)
    try:
        urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        return Outcome(f"it answered with HTTP status {error.code}")
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error) if isinstance(error, urllib.error.URLError) else error
        words = cause.strerror if isinstance(cause, OSError) and cause.strerror else type(cause).__name__
        return Outcome(f"it cannot be reached: {words}", holds_for_all=True)
    return Outcome()


def _with_apprise(target: str, message: str) -> Outcome:
    """Send a message's text through Apprise."""
    import apprise

    services = apprise.Apprise()
    if (service := apprise.Apprise.instantiate(target)) is None or not services.add(service):
        return Outcome("Apprise does not accept its URL", is_final=True, holds_for_all=True)
    told = msgspec.json.decode(message, type=Message)
    kinds = {State.RUNNING: apprise.NotifyType.INFO, State.SUCCEEDED: apprise.NotifyType.SUCCESS}
    title = f"Taskyard job {told.job}: {told.state}"
    kind = kinds.get(told.state, apprise.NotifyType.FAILURE)
    if services.notify(told.text, title, kind, body_format=apprise.NotifyFormat.TEXT):
        return Outcome()
    return Outcome(f"Apprise could not deliver it to {service.service_name}", holds_for_all=True)


def _confine(order: Order) -> Guard | None:
    """Install the guard, unless the target is trusted or is a webhook whose host an admin has named.

    A guarded process uses no proxy, since the guard would then see only the proxy's address.
    """
    if order.reach is None or (order.reach.host and targets.is_webhook(order.target)):
        return None
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ["NETRC"] = os.devnull  # or the passwords of the server's owner would be sent along
    guard = Guard(order.reach)
    sys.addaudithook(guard)
    return guard


def main() -> None:
    """Carry out the order on the standard input."""
    logging.disable()  # Apprise's log quotes URLs
    results, sys.stdout = sys.stdout.buffer, sys.stderr
    try:
        order = msgspec.json.decode(sys.stdin.buffer.read(), type=Order)
    except msgspec.DecodeError:  # the server died before it had written all of it
        return
    guard = _confine(order)
    send: Callable[[str], Outcome] = partial(_post if targets.is_webhook(order.target) else _with_apprise, order.target)
    for message in order.messages:
        outcome = send(message)
        if outcome.error and guard and guard.has_refused:
            outcome = _PRIVATE
        try:
            os.write(results.fileno(), msgspec.json.encode(outcome) + b"\n")
        except BrokenPipeError:  # the server has died, and its successor sends the rest
            return
        if outcome.holds_for_all:
            return
