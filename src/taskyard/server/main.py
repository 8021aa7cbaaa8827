"""Put the server together, and run it until a signal ends it.

TERM and INT stop it, and let the automatic worker finish and exit. USR1 ends the server alone, for a restart.
"""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import uvloop
from msgspec.structs import replace
from starlette.applications import Starlette
from starlette.routing import WebSocketRoute
from starlette.websockets import WebSocket

from taskyard import __version__
from taskyard.model.errors import TaskyardError
from taskyard.model.protocol import SESSION_PATH, WORKER_PATH
from taskyard.server.api.pages import page_routes
from taskyard.server.api.routes import (
    calendar_routes,
    call_routes,
    cluster_routes,
    code_routes,
    future_routes,
    history_routes,
    item_routes,
    job_routes,
    machine_routes,
    notification_routes,
    prune_routes,
    report_routes,
    resubmit_routes,
    schedule_routes,
    service_routes,
    stream_routes,
    token_routes,
    use_routes,
)
from taskyard.server.api.routes.tunnel_routes import tunnel_routes
from taskyard.server.api.routing import Call, Operations, Server, no_such_route, openapi, route
from taskyard.server.auth import certificate
from taskyard.server.auth.access import Access
from taskyard.server.auth.blob_access import BlobAccess
from taskyard.server.auth.rules import Rule, let_in
from taskyard.server.automatic import AutomaticWorker
from taskyard.server.commit import housekeeping
from taskyard.server.commit.disk_guard import DiskGuard
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.failover.roster import Roster
from taskyard.server.http import http_server, tls_listener
from taskyard.server.monitoring import decisions, sampling, use_history
from taskyard.server.monitoring.monitor import Monitor
from taskyard.server.notifications.courier import Courier
from taskyard.server.pool_driver import PoolDriver
from taskyard.server.process import Process
from taskyard.server.services.address import address_routes
from taskyard.server.services.router import Router
from taskyard.server.streams.followers import FollowerPace
from taskyard.server.streams.keystrokes import KeystrokeRelay
from taskyard.server.streams.leases import Leases
from taskyard.server.streams.links import Link
from taskyard.server.streams.live_use import LiveUse
from taskyard.server.streams.machines import Machines
from taskyard.server.streams.result_holds import ResultHolds
from taskyard.server.streams.sessions import Session
from taskyard.server.streams.stdin import StdinRelay
from taskyard.server.streams.tunnels import Tunnels
from taskyard.server.timekeeper import Timekeeper
from taskyard.store import code, values
from taskyard.store.backends import ownership
from taskyard.store.backups import writing
from taskyard.store.database import NO_DRIVER, Store, make_folder
from taskyard.store.failures import diagnose
from taskyard.store.recycler import Recycler
from taskyard.system import neighbours
from taskyard.system.home import SERVERS_FILE, Home, ServerOptions, account_name, listen, lock_holder, take_lock
from taskyard.transport import blob_folder

if TYPE_CHECKING:
    from taskyard.server.failover.standby import Standby

log = logging.getLogger("taskyard")
_MANY_LINKS = 1000
_Chore = Callable[[], Awaitable[None] | None]
_ROUTE_MODULES = (
    job_routes,
    stream_routes,
    item_routes,
    prune_routes,
    call_routes,
    code_routes,
    future_routes,
    cluster_routes,
    calendar_routes,
    history_routes,
    report_routes,
    resubmit_routes,
    token_routes,
    schedule_routes,
    notification_routes,
    machine_routes,
    use_routes,
    service_routes,
)
OPERATIONS = Operations(operation for module in _ROUTE_MODULES for operation in module.operations)


@OPERATIONS.add("GET", "/openapi.json", Rule.ANY_TOKEN)
async def describe(call: Call) -> dict[str, Any]:
    """This description of the API."""
    return openapi(OPERATIONS)


def serve(home: Home, options: ServerOptions, on_listening: Callable[[], None] = lambda: None) -> None:
    """Run the server in this process until a signal ends it. Raise TaskyardError if it cannot start."""
    os.umask(0o077)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.raiseExceptions = False  # the log may be on the disk that is full
    home.create()
    if (lock := take_lock(home.server_lock)) is None:
        pid = lock_holder(home.server_lock)
        raise TaskyardError(f"a server is already running in {home.path} (pid {pid}). See `taskyard server status`.")
    with tls_listener.bind(options) as tcp:  # to find out early that it can. Only a leader keeps listening
        options = replace(options, listen=tcp.bound if tcp else None)
    with ExitStack() as stack:
        store: Store | None
        if options.store:
            try:
                from taskyard.server.failover.standby import Standby
            except ImportError:
                raise TaskyardError(NO_DRIVER) from None
            standby = stack.enter_context(closing(Standby(home, options, tcp)))
            store = standby.first_try(patient=options.systemd)  # at boot, the database may start later
        else:
            standby, store = None, ownership.open_sqlite(Path(home.store))
            Path(home.file(SERVERS_FILE)).unlink(missing_ok=True)
        listener = stack.enter_context(listen(home.socket))  # if uvicorn bound it, anyone could open it
        stack.enter_context(neighbours.announced("server", is_shared=tcp is not None))
        home.remember(options)
        Path(home.stopped_marker).unlink(missing_ok=True)
        process = Process(home, lock, options, listener, AutomaticWorker(home, options), on_listening)
        uvloop.run(_lead_or_stand_by(process, standby, store))
    gc.freeze()  # Python would otherwise take seconds to free what a large cluster leaves, and hold the lock meanwhile


def application(server: Server, *, with_pages: bool = True) -> Starlette:
    """Return the ASGI application with all routes: the API, the WebSockets, and the pages."""

    async def link(websocket: WebSocket) -> None:
        if caller := await let_in(server.access, Rule.ATTACHER, websocket):
            await Link(server.loop, server.access, server.disk, server.use, server.relay, websocket, caller).serve()
        else:
            await server.access.forget_revoked_worker(websocket)

    async def session(websocket: WebSocket) -> None:
        if caller := await let_in(server.access, Rule.USER, websocket):
            await Session(server.loop, server.leases, server.blobs, websocket, caller).serve()

    routes = [route(server, operation) for operation in OPERATIONS]
    web_sockets = [WebSocketRoute(WORKER_PATH, link), WebSocketRoute(SESSION_PATH, session)]
    all_routes = [
        *address_routes(server.access, server.router),
        *routes,
        *web_sockets,
        *tunnel_routes(server),
        *page_routes(server, routes, with_pages),
    ]
    app = Starlette(routes=all_routes, exception_handlers={404: no_such_route, 405: no_such_route})
    app.router.redirect_slashes = False
    return app


async def _lead_or_stand_by(process: Process, standby: "Standby | None", store: Store | None) -> None:
    """Lead and stand by, in turn. With SQLite there is one term as leader, which lasts as long as the process."""
    process.begin()
    while not process.ending.done():
        if store:
            stepping_down = standby.stepping_down() if standby else nullcontext()
            with closing(store), stepping_down:
                await _lead(process, store, standby.roster if standby else None)
            store = None
        elif standby:
            http = await http_server.start(standby, process.listener)
            process.on_listening()
            store = await standby.take_over(process)
            await http_server.stop(http, at_once=True)
    process.end()
    log.info("stopped")


async def _lead(process: Process, store: Store, roster: Roster | None) -> None:
    """Serve one term as leader, and cancel every task that the term has started when it ends."""
    earlier = asyncio.all_tasks()
    try:
        with tls_listener.bind(process.options) as tcp:
            await _serve_term(process, store, roster, tcp)
    finally:
        for task in asyncio.all_tasks() - earlier:
            task.cancel()
        if store.recycler:
            store.recycler.close()
        gc.unfreeze()


async def _serve_term(process: Process, store: Store, roster: Roster | None, tcp: tls_listener.Listener | None) -> None:
    """Start the commit loop, the routes and the periodic chores, and stop them on a signal or on losing the lead."""
    home, options, worker = process.home, process.options, process.worker
    loop = CommitLoop(store)
    with suppress(OSError):  # on a full disk, the first upload tries again
        make_folder(store.folder / "blobs")
    writing.remove_leftovers(store)
    blob_folder.announce(home.socket, str(store.folder.absolute() / "blobs"))
    if not store.is_shared:  # leases say nothing about the readers on other machines
        store.recycler = Recycler(store.folder, loop.scheduler.settings.min_free_disk)
    worker.is_barred = bool(loop.scheduler.settings.pools)
    worker.tend()
    own_certificate = certificate.settle(store, options, tcp.addresses) if tcp else None
    access = Access(loop, account_name(), home.socket, own_certificate, tcp.addresses if tcp else [])
    use = LiveUse(loop)
    server = Server(
        loop,
        StdinRelay(loop),
        KeystrokeRelay(loop),
        FollowerPace(loop),
        tunnels := Tunnels(loop),
        Router(loop, tunnels),
        Leases(loop),
        ResultHolds(loop),
        access,
        Machines(loop, access, home.path),
        BlobAccess(loop),
        DiskGuard(loop),
        use,
        Monitor(loop, use),
        options,
        home.socket,
        lambda: worker.is_ready(loop.scheduler),
    )
    if roster:
        roster.begin_term(store)
        server.access.other_addresses = lambda: roster.others
    http = await http_server.start(application(server, with_pages=tcp is not None), process.listener)
    server.machines.start(http)
    if roster:
        gc.collect()  # or what is left of its last term would be kept for good
    gc.freeze()

    def follow_cluster() -> None:
        """Adjust the automatic worker to the pools, and garbage collection to the number of workers."""
        worker.is_barred = bool(loop.scheduler.settings.pools)
        # Each link keeps objects of its own in flight, which frequent collections would walk again and again.
        # Those of a large cluster grow old sooner, so that no collection of young objects takes long.
        gc.set_threshold(700 + 20 * len(loop.links), 1 if len(loop.links) > _MANY_LINKS else 10)

    each_second: list[_Chore] = [
        follow_cluster,
        process.tend,
        server.access.tend,
        lambda: server.monitor.decisions.each_second(loop.scheduler),
        partial(decisions.rotate, home.server_log),
        server.stdin.tend,
        server.keystrokes.tend,
        server.leases.tend,
        server.router.tend,
        server.monitor.forecaster.tend,
    ]
    running = asyncio.create_task(loop.run())
    pools = PoolDriver(loop, server.access, home)
    background = [
        asyncio.create_task(pools.run()),
        asyncio.create_task(_every(0.01, Timekeeper(loop, server.access).tend)),  # each waits until it has work
        asyncio.create_task(_every(0.05, Courier(loop).tend)),
        asyncio.create_task(server.router.run()),
        asyncio.create_task(_every(600.0, server.blobs.tend)),
        asyncio.create_task(_every(1.0, *each_second)),
        asyncio.create_task(_every(1.0, partial(housekeeping.tend_recycled_files, loop))),
        asyncio.create_task(_every(sampling.SAMPLE_SECONDS, server.monitor.sampler.tend)),
        asyncio.create_task(_every(use_history.RECORD_SECONDS, server.monitor.use_recorder.tend)),
        asyncio.create_task(_every(5.0, partial(housekeeping.tend_store, loop), server.result_holds.tend)),
        asyncio.create_task(_every(10.0, partial(housekeeping.give_back_memory, loop))),
        asyncio.create_task(_every(600.0, partial(loop.between_turns, partial(values.delete_orphans, store)))),
        asyncio.create_task(_every(3600.0, partial(loop.between_turns, partial(code.delete_orphans, store)))),
    ]
    if tcp and own_certificate:
        tls_context = certificate.context_for(own_certificate)
        background.append(asyncio.create_task(tls_listener.serve_tls(http, tcp, tls_context)))
        log.info("listening on %s, with the certificate %s", tcp.bound, own_certificate.fingerprint)
    if roster:
        background.append(asyncio.create_task(_every(0.5, partial(roster.tend, loop, http))))
        log.info("leading, with epoch %d", store.epoch)
    log.info("Taskyard %s is listening on %s (pid %d)", __version__, home.socket, os.getpid())
    process.on_listening()

    lost = asyncio.wrap_future(store.lost)
    ends: list[asyncio.Future[Any]] = [process.ending, running, lost]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    process.end()
    if process.is_stopping and not server.access.other_addresses():
        await pools.wind_down()
    for task in background:
        task.cancel()
    server.machines.stop()
    if not (lost.done() or running.done()):
        await server.monitor.use_recorder.save_all()
    loop.notifier.close()
    if tcp:
        tcp.socket.close()
    await http_server.stop(http, at_once=lost.done())
    if running.done():
        running.result()
    await loop.close(running)
    store.check_leading()


async def _every(seconds: float, *chores: _Chore) -> None:
    """Do these chores again and again. One that fails is logged, and affects neither the others nor its next run."""
    has_failed = False
    while True:
        await asyncio.sleep(max(seconds, 1.0) if has_failed else seconds)
        has_failed = False
        for chore in chores:
            try:
                if awaitable := chore():
                    await awaitable
            except TaskyardError as error:
                has_failed = True
                log.warning("%s", error)
            except Exception as error:
                has_failed, diagnosis = True, diagnose(error)
                log.error("housekeeping failed: %s", diagnosis.cause, exc_info=error if diagnosis.is_bug else None)
