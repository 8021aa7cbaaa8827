"""Open a WebSocket on an event loop, at the server's socket or at the first of its addresses that answers."""

import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from websockets.asyncio.client import ClientConnection, connect, unix_connect
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.protocol import Side

from taskyard.model.api import Problem
from taskyard.model.errors import Forbidden, Unauthorized
from taskyard.model.messages import wire
from taskyard.model.messages.endpoint import Endpoint
from taskyard.model.text import decode_json
from taskyard.system import home
from taskyard.transport import tls
from taskyard.transport.channel import Channel

_SETTINGS: dict[str, Any] = {"ping_interval": None, "compression": None, "proxy": None}


class _Pinned(ClientConnection):
    """A WebSocket connection that checks the server's certificate before it sends its token."""

    def __init__(self, endpoint: Endpoint, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._endpoint = endpoint

    async def handshake(self, *arguments: Any, **keywords: Any) -> None:
        tls.check_pin(self._endpoint, self.transport.get_extra_info("ssl_object").getpeercert(binary_form=True))
        await super().handshake(*arguments, **keywords)


async def open_channel(endpoint: Endpoint, path: str, take: Callable[[bytes], None]) -> tuple[Channel, str]:
    """Connect to the server, and return the channel with the address that answered, which is empty for a socket.

    `take` gets each message. Raises Unauthorized for a bad token, and OSError for any other failure.
    """
    if endpoint.socket:
        try:
            link = await _at_socket(endpoint, path)
        except (OSError, WebSocketException) as error:
            raise _explained(error) from None
        return Channel(link.transport, Side.CLIENT, wire.MAX_ORDER_BYTES, take), ""
    search = tls.Search(endpoint)
    for address, seconds in search:
        try:
            link = await _over_tls(endpoint, path, address, seconds)
        except (OSError, WebSocketException) as error:
            search.failures[address] = _explained(error)
        else:
            search.found(address)
            return Channel(link.transport, Side.CLIENT, wire.MAX_ORDER_BYTES, take), address
    raise search.failure()


def _explained(error: OSError | WebSocketException) -> OSError:
    """Turn a failure to connect into an OSError with a short cause. Raises Unauthorized if the token was refused."""
    if isinstance(error, InvalidStatus):
        if error.response.status_code in (Unauthorized.http_status, Forbidden.http_status):
            raise Unauthorized(decode_json(bytes(error.response.body), Problem).error)
        return ConnectionError(f"it answered with status {error.response.status_code}")
    if isinstance(error, ssl.SSLCertVerificationError):
        return tls.WrongCertificate()
    return error if isinstance(error, OSError) else ConnectionError("it hung up")


async def _at_socket(endpoint: Endpoint, path: str) -> ClientConnection:
    """Open the WebSocket at the server's Unix socket."""
    link, uri = home.connect(endpoint.socket), f"ws://taskyard{path}"
    return await unix_connect(sock=link, uri=uri, additional_headers=endpoint.headers(), **_SETTINGS)


async def _over_tls(endpoint: Endpoint, path: str, address: str, seconds: float) -> ClientConnection:
    """Open the WebSocket at one address. If the pin does not match, try the system's authorities where allowed."""
    uri = f"wss://{address}{path}"
    attempt = partial(connect, uri, additional_headers=endpoint.headers(), open_timeout=seconds, **_SETTINGS)
    pinned: Any = partial(_Pinned, endpoint)
    try:
        link = await attempt(ssl=tls.context(pinned=True), create_connection=pinned)
    except tls.WrongCertificate:
        if not endpoint.authorities:
            raise
        link = await attempt(ssl=tls.context(pinned=False))
    with suppress(OSError):
        if opened := link.transport.get_extra_info("socket"):  # it may have closed already
            tls.tune(opened)
    return link
