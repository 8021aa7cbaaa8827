"""The API for workers, settings and the server itself."""

import os
import time
from functools import partial
from pathlib import Path

from taskyard import __version__
from taskyard.core.scheduler import events
from taskyard.model import api
from taskyard.model.command.spec import process_bytes
from taskyard.model.configuration import pool_settings, settings
from taskyard.model.errors import BadInput
from taskyard.model.text import quoted
from taskyard.server.api.routing import Call, Operations
from taskyard.server.auth import visibility
from taskyard.server.auth.rules import Rule
from taskyard.server.monitoring import use_views
from taskyard.store.backups import writing

operations = Operations()


@operations.add("GET", "/workers", Rule.USER)
async def list_workers(call: Call) -> list[api.WorkerView]:
    """The workers, their resources, and who holds each GPU."""
    views = call.scheduler.workers.views(call.user)
    use_views.add_to_workers(call.server.use, views)
    visibility.mark_workers(call.caller, views)
    return views


@operations.add("DELETE", "/workers/{name}", Rule.WORKER_OWNER)
async def forget(call: Call, name: str) -> None:
    """Remove a worker that is not attached. Its attempts are declared dead, and its resources are freed."""
    await call.loop.handle(events.ForgetWorker(name, call.caller))


@operations.add("GET", "/pools", Rule.USER)
async def list_pools(call: Call) -> list[api.PoolView]:
    """The pools, their sizes, and the last error of each."""
    return call.scheduler.pools.views(time.time())


@operations.add("GET", "/queues", Rule.USER)
async def list_queues(call: Call) -> list[api.QueueView]:
    """The queues, their shares, and what each of their users holds."""
    return call.scheduler.usage.queue_views(call.server.monitor.job_counts)


@operations.add("GET", "/settings", Rule.ADMIN)
async def read_settings(call: Call) -> dict[str, settings.Value]:
    """Every setting, with its value."""
    return settings.with_defaults(call.scheduler.chosen_settings())


@operations.add("PATCH", "/settings", Rule.ADMIN)
async def change_settings(call: Call, body: api.SettingsChange) -> dict[str, settings.Value]:
    """Change settings, all or none. A null restores the default."""
    if not call.server.access.addresses():
        pool_settings.refuse_remote(body.values)

    def change() -> None:
        owners = settings.first_owners(call.scheduler.chosen_settings(), body.values, call.user)
        call.scheduler.handle(events.ChangeSettings(body.values | owners, time.time()))

    await call.loop.apply(change)
    return await read_settings(call)


@operations.add("POST", "/server/backup", Rule.ADMIN)
async def backup(call: Call, body: api.Backup) -> api.BackupMade | None:
    """Copy the database to a new file on the server's host or, with `everything`, all state to a new folder."""
    if not process_bytes(body.path).startswith(b"/") or not body.path.isprintable():
        raise BadInput(f"{quoted(body.path)} is not a full path in printable characters. Give one.")
    if body.everything:
        return await call.loop.in_thread(partial(writing.write, call.loop.store, call.server.options, Path(body.path)))
    await call.loop.in_thread(partial(call.loop.store.backup, body.path))
    return None


@operations.add("GET", "/server/disk", Rule.ADMIN)
async def disk_use(call: Call) -> api.DiskUse:
    """The disk space that the store takes, and what is free."""
    return await call.loop.in_thread(call.server.monitor.disk_meter.measure)


@operations.add("GET", "/server", Rule.ANY_TOKEN)
async def status(call: Call) -> api.ServerStatus:
    """The server's process and health."""
    return own_status(call.server.socket, call.loop.problem, leader=True, ready=call.server.is_ready())


def own_status(path: str, problem: str | None, *, leader: bool, ready: bool) -> api.ServerStatus:
    """Return the status of the server that runs in this process, and whose socket is at `path`."""
    return api.ServerStatus(
        running=True, pid=os.getpid(), leader=leader, version=__version__, socket=path, ready=ready, problem=problem
    )
