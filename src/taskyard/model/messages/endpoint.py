"""Endpoints: a server's address, with what client and server need to authenticate each other.

A join string is an endpoint written as text.
"""

import posixpath
import re
from functools import lru_cache

import msgspec

from taskyard.model.errors import BadInput
from taskyard.model.protocol import PROTOCOL, PROTOCOL_HEADER
from taskyard.model.text import quoted

KEY_HEADER = "taskyard-worker-key"
_JOIN = r"taskyard://([\w.-]+)@([^/\s]+)/([0-9a-f]{64})(\+ca)?"
_ADDRESS = r"(?:\[([0-9A-Fa-f:.]+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)):([0-9]{1,5})"


class Endpoint(msgspec.Struct, frozen=True, kw_only=True):
    """How to reach a server, by its Unix socket or over TLS. It prints without its secrets."""

    socket: str = ""  # the path of the Unix socket; if it is empty, `addresses` are used
    addresses: tuple[str, ...] = ()  # HOST:PORT, of the server and its standbys
    fingerprint: str = ""  # the SHA-256 of their certificate
    authorities: bool = False  # also accept a certificate that this machine's certificate authorities vouch for
    token: str = ""  # the secret to present
    key: str = ""  # a worker's own secret, to which a pool's token is bound

    def __str__(self) -> str:
        return self.socket or ", ".join(self.addresses)

    def __repr__(self) -> str:
        return f"<Endpoint {self}>"

    def text(self) -> str:
        """Return the endpoint as text that `parse_endpoint` reads. It includes the token."""
        if self.socket:
            return f"unix:{self.socket}#{self.token}" if self.token else f"unix:{self.socket}"
        return f"taskyard://{self.token}@{','.join(self.addresses)}/{self.fingerprint}{'+ca' * self.authorities}"

    def headers(self) -> dict[str, str]:
        """Return the HTTP headers that name the protocol and authenticate the caller."""
        given = {"Authorization": self.token and f"Bearer {self.token}", KEY_HEADER: self.key}
        return {PROTOCOL_HEADER: str(PROTOCOL)} | {name: value for name, value in given.items() if value}


@lru_cache(maxsize=16)
def parse_endpoint(text: str) -> Endpoint:
    """Parse a join string or the path of a socket. Errors never repeat the text, which may hold a token."""
    if (path := text.removeprefix("unix:")).startswith("/"):
        token = found[1] if "#" in path and (found := re.search(r"#([0-9a-f.]{48,})\Z", path)) else ""
        path = path.removesuffix(f"#{token}") if token else path
        return Endpoint(socket=posixpath.normpath("/" + path.lstrip("/")), token=token)
    if not (found := re.fullmatch(_JOIN, text.strip().lstrip("\ufeff"), re.ASCII)):
        raise BadInput(
            "that is not a server address. Give the whole join string that `taskyard token create` printed,"
            " or the full path of a socket, as unix:/PATH."
        )
    addresses = tuple(found[2].split(","))
    for address in addresses:
        split_address(address)
    return Endpoint(addresses=addresses, fingerprint=found[3], authorities=bool(found[4]), token=found[1])


def split_address(address: str) -> tuple[str, int]:
    """Parse HOST:PORT, in which an IPv6 address has brackets."""
    if not (found := re.fullmatch(_ADDRESS, address, re.ASCII)) or int(found[3]) > 65535:
        raise BadInput(f"{quoted(address)} is not HOST:PORT. Write it like box:7477, 0.0.0.0:7477 or [::1]:7477.")
    return found[1] or found[2], int(found[3])


def join_address(host: str, port: int) -> str:
    """Format HOST:PORT, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
