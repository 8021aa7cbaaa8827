"""The undocumented parts of uvicorn: its HTTP protocol's callbacks, its start-up and its list of connections."""

import asyncio
import socket
from typing import Any, Self

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class HookedProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with a hook ahead of each of its steps."""

    @classmethod
    def for_server(cls, http: uvicorn.Server) -> Self:
        """Make the protocol for a connection that was accepted elsewhere. The connection then belongs to `http`."""
        return cls(http.config, http.server_state, {})

    def request_state(self, transport: asyncio.Transport) -> dict[str, Any]:
        """Return what each request of this new connection finds in its `state`."""
        return {}

    def after_head(self) -> None:
        """Called when a request's headers have arrived."""

    def after_request(self) -> None:
        """Called when a request's body has arrived."""

    def after_response(self) -> None:
        """Called when a response has been sent."""

    def before_upgrade(self) -> None:
        """Called before the connection becomes a WebSocket."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = self.request_state(transport)

    def on_headers_complete(self) -> None:
        self.after_head()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self.after_request()
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self.after_response()
        super().on_response_complete()

    def handle_websocket_upgrade(self) -> None:
        self.before_upgrade()
        super().handle_websocket_upgrade()


def bare_config(app: Any, **settings: Any) -> uvicorn.Config:
    """Return a configuration with these settings, under which uvicorn logs only errors and adds no `Server` header."""
    return uvicorn.Config(
        app,
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,  # or a header could name another peer
        server_header=False,
        **settings,
    )


async def start(config: uvicorn.Config, listener: socket.socket) -> uvicorn.Server:
    """Start serving without `Server.serve`, which takes over the signals and wakes ten times a second."""
    config.load()
    http = uvicorn.Server(config)
    http.lifespan = config.lifespan_class(config)
    await http.startup([listener])
    return http


def abort_connections(http: uvicorn.Server, *, only_websockets: bool = False) -> None:
    """Drop the server's open connections at once, or only its WebSockets."""
    for connection in list(http.server_state.connections):
        if not (only_websockets and isinstance(connection, HttpToolsProtocol)):
            connection.transport.abort()


def has_open_handshake(http: uvicorn.Server) -> bool:
    """Return whether the application has yet to answer a request for a WebSocket."""
    return any(not getattr(each, "handshake_complete", True) for each in http.server_state.connections)
