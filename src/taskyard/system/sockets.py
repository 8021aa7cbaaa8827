"""What the kernel knows and allows of sockets: which account owns one, and how many a process may have."""

import resource
import socket
import struct
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any

# From linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST, _ALL = 4, 20, 1, 0xFFFFFFFF
_ESTABLISHED, _HALF_CLOSED, _LISTENING = 1, (4, 5), 10
_ANSWER = struct.Struct("=4xH10xxB62xII")  # type of message, state of the socket, its owner, its inode

Address = IPv4Address | IPv6Address
SocketName = tuple[Any, ...]  # a host and a port, as `getsockname` gives them


def parse_address(text: str) -> Address:
    """Parse an IP address.

    An IPv4 address that a listener on [::] sees as mapped gets the IPv4 form, as in the kernel.
    """
    address = ip_address(text)
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def account_of_peer(theirs: SocketName, ours: SocketName) -> int | None:
    """Return the user id that owns the far end of a connection.

    Return None if that end is on another host, has closed or cannot be seen.
    """
    state, owner, inode = _look_up(parse_address(theirs[0]), theirs[1], parse_address(ours[0]), ours[1])
    # A socket that no process holds any more has no inode, and may be shown as root's.
    return owner if state == _ESTABLISHED or (state in _HALF_CLOSED and inode) else None


def account_of_listener(host: str, port: int) -> int | None:
    """Return the user id that listens at this address, or None if there is none or it cannot be seen."""
    address = parse_address(host)
    state, owner, _ = _look_up(address, port, type(address)(0), 0)
    return owner if state == _LISTENING else None


def _look_up(address: Address, port: int, to_address: Address, to_port: int) -> tuple[int, int, int]:
    """Return the state, the owner and the inode of one socket. The state is 0 if the kernel does not say."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    ends = struct.pack("!HH16s16s", port, to_port, address.packed, to_address.packed)
    query = struct.pack("=BBxxI36sIII", family, socket.IPPROTO_TCP, _ALL, ends, 0, _ALL, _ALL)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(struct.pack("=IHH8x", 16 + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST) + query)
            answer = kernel.recv(4096)
    except OSError:  # a sandbox may lack this interface
        return 0, 0, 0
    kind, state, owner, inode = _ANSWER.unpack_from(answer.ljust(_ANSWER.size, b"\0"))
    return (state, owner, inode) if kind == _SOCK_DIAG_BY_FAMILY else (0, 0, 0)


def allow_many_connections() -> int:
    """Raise this process's limit on open files as far as it may go, and return it. The usual limit is 1,024."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return most_files
