"""Start and stop uvicorn on the server's Unix socket."""

import asyncio
import socket

import uvicorn
from starlette.types import ASGIApp

from taskyard.internals import uvicorn as uvicorn_internals
from taskyard.server.http.tls_listener import GuardedProtocol

_HANG_UP_SECONDS = 2  # how long requests in progress may hold up the end of the server
_CANCEL_SECONDS = 10  # for one that carries on although its client was hung up on
_MOST_TURNS = 20  # of the event loop, for which a stop waits for handshakes


async def start(app: ASGIApp, listener: socket.socket) -> uvicorn.Server:
    """Begin to serve an application on the socket, and return the running HTTP server."""
    config = uvicorn_internals.bare_config(
        app,
        http=GuardedProtocol,
        ws="websockets-sansio",  # for the handshake alone: see `Channel`
        ws_ping_interval=None,  # workers send heartbeats of their own
        ws_per_message_deflate=False,
        date_header=False,
        timeout_graceful_shutdown=_CANCEL_SECONDS,
    )
    return await uvicorn_internals.start(config, listener.dup())


async def stop(http: uvicorn.Server, *, at_once: bool = False) -> None:
    """Stop serving, after a moment for the requests in progress. The socket stays open for whatever serves it next."""
    # Let open WebSocket handshakes finish. uvicorn would answer them itself, and then fail on the application's answer.
    for _ in range(_MOST_TURNS):
        if not uvicorn_internals.has_open_handshake(http):
            break
        await asyncio.sleep(0)
    timer = asyncio.get_running_loop().call_later(0 if at_once else _HANG_UP_SECONDS, hang_up, http)
    await http.shutdown()
    timer.cancel()
    hang_up(http)


def hang_up(http: uvicorn.Server, *, on_requests: bool = True) -> None:
    """Cut all connections, or only the WebSockets.

    Clients and workers then try again, as after a crash. Left to uvicorn, they would get a 500.
    """
    uvicorn_internals.abort_connections(http, only_websockets=not on_requests)
