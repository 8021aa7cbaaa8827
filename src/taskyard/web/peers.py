"""Find out where a request comes from: its address and, if it is from this host, its account."""

from dataclasses import dataclass

from starlette.requests import Request

from taskyard.model.errors import Forbidden
from taskyard.system.sockets import Address, account_of_peer, parse_address


@dataclass(frozen=True, slots=True)
class Peer:
    """The other end of a connection."""

    address: Address | None  # None on the server's Unix socket, which only its own account can open
    account: int | None = None  # known only for a connection from this host


def identified_peer(request: Request) -> Peer:
    """Return the address and account that a request comes from.

    A peer on this host whose account is unknown is refused, since any other account here could pass for it.
    """
    theirs, ours = request.scope["client"], request.scope["server"]
    if not theirs:
        return Peer(None)
    address, own_address = parse_address(theirs[0]), parse_address(ours[0])
    account = account_of_peer(theirs, ours)
    if account is None and (address.is_loopback or address == own_address):
        raise Forbidden(
            "the kernel does not say which account made this connection. "
            "Use a browser or `taskyard web` on another machine."
        )
    return Peer(address, account)
