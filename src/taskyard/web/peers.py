"""Find out where a request comes from: its address and, if it is from this host, its account."""

import socket
import struct
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.requests import Request

from taskyard.model.errors import Forbidden

# From linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST, _ESTABLISHED, _ALL = 4, 20, 1, 1, 0xFFFFFFFF
_ANSWER = struct.Struct("=4xH10xxB62xI")  # type of message, state of the socket, its owner

Address = IPv4Address | IPv6Address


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
    address, own_address = _address(theirs[0]), _address(ours[0])
    account = _owner_of_socket(address, theirs[1], own_address, ours[1])
    if account is None and (address.is_loopback or address == own_address):
        raise Forbidden(
            "the kernel does not say which account made this connection. "
            "Use a browser or `taskyard web` on another machine."
        )
    return Peer(address, account)


def _address(text: str) -> Address:
    """Parse an IP address.

    An IPv4 address that a listener on [::] sees as mapped gets the IPv4 form, as in the kernel.
    """
    address = ip_address(text)
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def _owner_of_socket(address: Address, port: int, to_address: Address, to_port: int) -> int | None:
    """Ask the kernel for the user id that owns one end of a TCP connection.

    Return None if that end is on another host, has closed or cannot be seen.
    """
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    ends = struct.pack("!HH16s16s", port, to_port, address.packed, to_address.packed)
    query = struct.pack("=BBxxI36sIII", family, socket.IPPROTO_TCP, _ALL, ends, 0, _ALL, _ALL)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(struct.pack("=IHH8x", 16 + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST) + query)
            answer = kernel.recv(4096)
    except OSError:  # a sandbox may lack this interface; visitors from this host are then refused with that reason
        return None
    kind, state, owner = _ANSWER.unpack_from(answer.ljust(_ANSWER.size, b"\0"))
    return int(owner) if (kind, state) == (_SOCK_DIAG_BY_FAMILY, _ESTABLISHED) else None
