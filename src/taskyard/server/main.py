"""Put the server together, and run it until a signal ends it.

TERM and INT stop it, and let the automatic worker finish and exit. USR1 ends the server alone, for a restart.
"""

import asyncio
import gc
import logging
import os
import signal
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
import uvloop
from msgspec.structs import replace
from starlette.applications import Starlette
from starlette.routing import WebSocketRoute
from starlette.websockets import WebSocket

from taskyard import __version__
from taskyard.home import Home, ServerOptions, account_name, is_still_at, lock_holder, short_address, take_lock
from taskyard.model.errors import TaskyardError
from taskyard.model.protocol import SESSION_PATH, WORKER_PATH
from taskyard.model.wire import MAX_REPORT_BYTES
from taskyard.server import (
    call_routes,
    certificate,
    chores,
    cluster_routes,
    decisions,
    history,
    job_routes,
    listening,
    pages,
    report_routes,
    routing,
    token_routes,
)
from taskyard.server.access import Access
from taskyard.server.automatic import AutomaticWorker
from taskyard.server.blob_access import BlobAccess
from taskyard.server.keystrokes import KeystrokeRelay
from taskyard.server.links import Link
from taskyard.server.loop import CommitLoop
from taskyard.server.monitor import Monitor
from taskyard.server.routing import Call, Operations, Server
from taskyard.server.rules import Rule, let_in
from taskyard.server.sessions import Leases, Session
from taskyard.server.stdin import StdinRelay
from taskyard.store import values
from taskyard.store.database import Store
from taskyard.store.sqlite import SqliteStore

log = logging.getLogger("taskyard")
_HANG_UP_SECONDS = 2  # how long requests in progress may hold up the end of the server
OPERATIONS = Operations(
    [
        *job_routes.operations,
        *call_routes.operations,
        *cluster_routes.operations,
        *report_routes.operations,
        *token_routes.operations,
    ]
)


@OPERATIONS.add("GET", "/openapi.json", Rule.ANY_TOKEN)
async def describe(call: Call) -> dict[str, Any]:
    """This description of the API."""
    return routing.openapi(OPERATIONS)


def serve(home: Home, options: ServerOptions, on_listening: Callable[[], None] = lambda: None) -> None:
    os.umask(0o077)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.raiseExceptions = False  # the log may be on the disk that is full
    home.create()
    if (lock := take_lock(home.server_lock)) is None:
        pid = lock_holder(home.server_lock)
        raise TaskyardError(f"a server is already running in {home.path} (pid {pid}). See `taskyard server status`.")
    with closing(SqliteStore(home.store)) as store, _listening(home) as listener, listening.bind(options) as tcp:
        home.remember(replace(options, listen=tcp.bound if tcp else None))
        Path(home.stopped_marker).unlink(missing_ok=True)
        uvloop.run(_serve(home, lock, options, store, listener, tcp, on_listening))


@contextmanager
def _listening(home: Home) -> Iterator[socket.socket]:
    """Bound here and not by uvicorn, which would let anyone open the socket."""
    Path(home.socket).unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        with short_address(home.socket) as address:
            listener.bind(address)
        os.chmod(home.socket, 0o600)
        listener.listen(4096)
        yield listener


def application(server: Server, *, with_pages: bool = True) -> Starlette:
    async def link(websocket: WebSocket) -> None:
        if caller := await let_in(server.access, Rule.ATTACHER, websocket):
            await Link(server, websocket, caller).serve()

    async def session(websocket: WebSocket) -> None:
        if caller := await let_in(server.access, Rule.USER, websocket):
            await Session(server.loop, server.leases, server.blobs, websocket, caller).serve()

    routes = [routing.route(server, operation) for operation in OPERATIONS]
    app = Starlette(
        routes=[
            *routes,
            WebSocketRoute(WORKER_PATH, link),
            WebSocketRoute(SESSION_PATH, session),
            *pages.routes(server, routes, with_pages),
        ],
        exception_handlers={404: routing.no_such_route, 405: routing.no_such_route},
    )
    app.router.redirect_slashes = False
    return app


async def _serve(
    home: Home,
    lock: int,
    options: ServerOptions,
    store: Store,
    listener: socket.socket,
    tcp: listening.Listener | None,
    on_listening: Callable[[], None],
) -> None:
    ending: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        asyncio.get_running_loop().add_signal_handler(number, ending.put_nowait, number)
    worker = AutomaticWorker(home, options)
    worker.tend() if options.worker else worker.dismiss()
    loop = CommitLoop(store)
    shown = certificate.settle(store, options, tcp.addresses) if tcp else None
    server = Server(
        loop,
        StdinRelay(loop),
        KeystrokeRelay(loop),
        Leases(loop),
        Access(loop, account_name(), home.socket, shown, tcp.addresses if tcp else []),
        BlobAccess(loop),
        Monitor(loop),
        account_name(),
        home.socket,
        lambda: worker.is_ready(loop.yard),
    )
    config = uvicorn.Config(
        application(server, with_pages=tcp is not None),
        http=listening.GuardedProtocol,
        ws="websockets-sansio",
        ws_max_size=MAX_REPORT_BYTES,
        ws_ping_interval=None,  # workers send heartbeats of their own
        ws_per_message_deflate=False,
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_graceful_shutdown=_HANG_UP_SECONDS + 1,
    )
    config.load()
    http = uvicorn.Server(config)
    http.lifespan = config.lifespan_class(config)
    await http.startup([listener])  # and not `serve`, which takes the signals and wakes ten times a second
    if tcp and shown:
        await listening.serve_tls(http, tcp, certificate.context_for(shown))
        log.info("listening on %s, with the certificate %s", tcp.bound, shown.fingerprint)
    gc.freeze()

    async def keep_house() -> None:
        _exit_if_displaced(home, lock)
        worker.tend()
        server.access.tend()
        server.monitor.decisions.each_second(loop.yard)
        decisions.rotate(home.server_log)
        await server.stdin.tend()
        await server.keystrokes.tend()
        await server.leases.tend()

    running = asyncio.create_task(loop.run())
    running.add_done_callback(lambda _: ending.put_nowait(0))
    background = [
        asyncio.create_task(_every(600.0, server.blobs.tend)),
        asyncio.create_task(_every(1.0, keep_house)),
        asyncio.create_task(_every(history.SAMPLE_SECONDS, server.monitor.sampler.tend)),
        asyncio.create_task(_every(5.0, partial(chores.tend_store, loop))),
        asyncio.create_task(_every(600.0, partial(loop.between_turns, partial(values.delete_orphans, store)))),
    ]
    log.info("Taskyard %s is listening on %s (pid %d)", __version__, home.socket, os.getpid())
    on_listening()

    reason = await ending.get()
    _exit_if_displaced(home, lock)
    if reason in (signal.SIGTERM, signal.SIGINT):
        with suppress(OSError):
            Path(home.stopped_marker).touch()
        worker.dismiss()
    for task in background:
        task.cancel()
    loop.news.close()
    asyncio.get_running_loop().call_later(_HANG_UP_SECONDS, _hang_up, http)
    await http.shutdown([listener])
    if running.done():
        running.result()
    await loop.close(running)
    log.info("stopped")


def _exit_if_displaced(home: Home, lock: int) -> None:
    """With no tidying up, since whatever is at those paths belongs to another server."""
    if not is_still_at(lock, home.server_lock):
        log.error("%s was deleted", home.path)
        os._exit(0)


def _hang_up(http: uvicorn.Server) -> None:
    """Clients and workers then try again, as after a crash. Left to uvicorn, they would get a 500."""
    for connection in list(http.server_state.connections):
        connection.transport.abort()


async def _every(seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            await chore()
        except (TaskyardError, OSError) as error:
            log.warning("%s", error)
