"""Connect to a server: at its socket, or over TLS at the first of its addresses that answers."""

import socket

from taskyard.model.messages.endpoint import Endpoint
from taskyard.system.home import connect


def dial(endpoint: Endpoint) -> socket.socket:
    """Return a blocking socket that is connected to the server."""
    if endpoint.socket:
        return connect(endpoint.socket)
    from taskyard.transport import tls  # ssl would slow every local command

    return tls.connect(endpoint)


def pass_over(endpoint: Endpoint) -> None:
    """Make the next connection begin at another address, because the server that answered last is a standby."""
    if endpoint.addresses:
        from taskyard.transport import tls

        tls.pass_over(endpoint)


def cause_of(error: BaseException) -> str:
    """Return a few words that say why a connection failed."""
    return getattr(error, "strerror", None) or str(error) or "timed out"
