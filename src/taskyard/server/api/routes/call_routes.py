"""The API for what Python calls need beside their WebSocket: large values, results and contexts."""

import asyncio
import filecmp
import hashlib
import os
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

from starlette.responses import Response

from taskyard.core.scheduler import events
from taskyard.model import api
from taskyard.model.access import Role
from taskyard.model.blob_names import is_segment, must_sync
from taskyard.model.calls import RunnersOf
from taskyard.model.command.python_spec import check_blob_name
from taskyard.model.errors import BadInput, Forbidden, NotFound, TooLarge
from taskyard.server.api.file_ranges import HOP_BYTES, BlobQuery, file_range
from taskyard.server.api.routing import Call, Operations, Upload
from taskyard.server.auth.blob_access import is_result
from taskyard.server.auth.rules import Rule
from taskyard.server.commit.loop import cannot_save
from taskyard.server.commit.notifier import Topic, deadline_in
from taskyard.server.streams.links import Link
from taskyard.store import commands, loading, values
from taskyard.store.database import Connection, make_folder, sync_path
from taskyard.store.views import selection

operations = Operations()


@operations.add("PUT", "/blobs/{blob}", Rule.ANY_TOKEN)
async def put_blob(call: Call, blob: str, upload: Upload) -> None:
    """Store a large value. One that no call or result names within an hour is deleted.

    Its name is its SHA-256, unless it is a result or a segment of arguments. Workers' tokens can store only results.
    """
    loop, path = call.loop, values.blob_path(call.loop.store, check_blob_name(blob))
    if call.caller.role is Role.WORKER and not is_result(blob):
        raise Forbidden("a worker's token can store only results. Use a user's.")
    must_prove = not (call.caller.is_admin or is_result(blob))
    digest = hashlib.sha256() if must_prove and not is_segment(blob) else None
    try:
        if not path.parent.is_dir():
            await loop.in_thread(partial(make_folder, path.parent))
        with tempfile.NamedTemporaryFile(dir=path.parent) as file:
            unwritten, size = bytearray(), 0
            async for piece in upload.pieces:
                unwritten += piece
                size += len(piece)
                if digest:
                    digest.update(piece)
                if len(unwritten) > HOP_BYTES:
                    call.server.disk.check_value(blob, size, len(unwritten))
                    await loop.in_thread(partial(file.write, unwritten))
                    unwritten = bytearray()
            if digest and digest.hexdigest() != blob:
                raise BadInput("the value's name is not the SHA-256 of its content. Name it so.")
            call.server.disk.check_value(blob, size, len(unwritten))
            is_new = await loop.in_thread(partial(_publish, file, unwritten, path))
            if must_prove and not (is_new or digest or await loop.in_thread(partial(_are_equal, file.name, path))):
                raise BadInput("another value has that name. Choose a new one.")
    except TooLarge:
        async for _ in upload.pieces:  # the sender reads the answer only once it has sent everything
            pass
        raise
    except OSError as error:
        raise cannot_save(error) from None
    if must_prove:
        call.server.blobs.note(call.user, blob)


def _publish(file: IO[bytes], rest: bytearray, path: Path) -> bool:
    """Write the rest of an uploaded value, and sync it if its name says so. Return whether that name was free."""
    file.write(rest)
    file.flush()
    is_new, is_synced = False, must_sync(path.name)
    if is_synced:
        os.fsync(file.fileno())
    with suppress(FileExistsError):
        os.link(file.name, path)
        is_new = True
    if is_synced:
        sync_path(path.parent)
    return is_new


def _are_equal(uploaded: str, path: Path) -> bool:
    """Return whether an upload has the content of the blob whose name it claims."""
    return filecmp.cmp(uploaded, path, shallow=False)


@operations.add("GET", "/blobs/{blob}", Rule.ANY_TOKEN)
async def get_blob(call: Call, blob: str, query: BlobQuery) -> Response:
    """A large value: for a user, one of their own; for a worker, one that its attempts need.

    With `start` or `stop`, only the bytes in that range.
    """
    path = values.blob_path(call.loop.store, check_blob_name(blob))
    if not (await call.server.blobs.may_read(call.caller, blob) and path.exists()):
        unshared = ""
        if call.loop.store.is_shared:
            unshared = " Or an earlier leader has it: give all servers the same --files."
        ending = "and so is not kept" if must_sync(blob) else "or lost in a power cut"
        raise NotFound(f"there is no value {blob}. It was delivered or pruned, {ending}.{unshared}")
    if call.request.method == "HEAD":
        return Response()
    return await file_range(call.loop, path, query.start, query.stop)


@operations.add("GET", "/jobs/{id}/results", Rule.JOB_OWNER)
async def read_results(call: Call, id: str, query: api.ResultsQuery) -> api.ResultsPage:
    """The results of a job of detached calls, as they came.

    Pass the last one's id as `after`. With `wait`, an empty page comes only when the job has finished, or after that
    many seconds.
    """
    loop, deadline = call.loop, deadline_in(query.wait)
    job, _ = await loop.query(lambda db: selection.resolve_one(db, id, call.user))

    def read(db: Connection) -> api.ResultsPage:
        selection.check_not_pruned(db, job)
        config = loading.config(db, job)
        if not (config.replicas or (config.calls and config.calls.detach)):
            raise BadInput(f"job {job} keeps no results. Only the calls of Executor(detach=True) do.")
        (ended_at,) = db.execute("SELECT ended_at FROM jobs WHERE id = ?", (job,)).fetchone()
        return api.ResultsPage(values.results_after(db, job, query.after), finished=ended_at is not None)

    with loop.notifier.watching(job, Topic.RESULTS | Topic.FINISHED) as change:
        while True:
            page = await loop.query(read)
            if page.results or page.finished or not await loop.notifier.wait(change, deadline):
                return page


@operations.add("GET", "/contexts", Rule.USER)
async def list_contexts(call: Call) -> list[api.ContextView]:
    """The contexts, and which workers hold them."""
    return call.scheduler.jobs.context_views(call.caller)


@operations.add("POST", "/contexts/{id}/deploy", Rule.JOB_OWNER)
async def deploy(call: Call, id: str, body: api.Deploy) -> api.ContextView:
    """Pin this many replicas of a context, which is named by its job. 0 lets them go."""
    job, _ = await call.loop.query(lambda db: selection.resolve_one(db, id, call.user))

    def pin() -> api.ContextView:
        call.scheduler.handle(events.Deploy(job, body.replicas, body.detach))
        return call.scheduler.jobs.context_view(job, call.caller)

    view = await call.loop.apply(pin)
    call.server.leases.expect(job, pins=True)
    if not body.replicas:
        call.server.leases.expect(job)
    return view


@operations.add("POST", "/jobs/{id}/retire-runners", Rule.JOB_OWNER)
async def retire_runners(call: Call, id: str, body: RunnersOf) -> None:
    """End the idle runners of the executor that submitted this job. The answer comes once they have exited."""

    def find(db: Connection) -> tuple[str, set[str]]:
        job = selection.resolve_unpruned(db, id, call.user)
        python = commands.spec_of_job(db, job).python
        if not (python and python.executor):
            raise BadInput(f"job {job} does not belong to an executor with runners of its own.")
        query = "SELECT DISTINCT worker FROM attempts WHERE job = ?"
        return python.executor, {worker for each in body.jobs for (worker,) in db.execute(query, (each,)).fetchall()}

    group, workers = await call.loop.query(find)
    links = [link for name in workers if isinstance(link := call.loop.links.get(name), Link)]
    await asyncio.gather(*(link.retire_runners(group) for link in links))
