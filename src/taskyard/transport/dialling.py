"""Connect to a server: at its socket, or over TLS at the first of its addresses that answers."""

import socket

from taskyard.model.endpoint import Endpoint
from taskyard.system.home import connect


def dial(endpoint: Endpoint) -> socket.socket:
    if endpoint.socket:
        return connect(endpoint.socket)
    from taskyard.transport import tls  # ssl would slow every local command

    return tls.connect(endpoint)


def pass_over(endpoint: Endpoint) -> None:
    """The server that answered last stands by, so begin with another next time."""
    if endpoint.addresses:
        from taskyard.transport import tls

        tls.pass_over(endpoint)


def cause_of(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error) or "timed out"
