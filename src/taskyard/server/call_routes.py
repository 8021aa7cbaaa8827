"""The API for what Python calls need beside their WebSocket: large values, results and contexts."""

import os
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from starlette.responses import FileResponse, Response

from taskyard.core import contexts
from taskyard.model import api
from taskyard.model.calls import check_blob_name
from taskyard.model.errors import BadInput, NotFound
from taskyard.server import views
from taskyard.server.loop import cannot_save
from taskyard.server.news import Topic, deadline_in
from taskyard.server.routing import Call, Operations, Upload
from taskyard.store import loading, selection, values
from taskyard.store.database import Connection, make_folder, sync_path

operations = Operations()


@operations.add("PUT", "/blobs/{blob}")
async def put_blob(call: Call, blob: str, upload: Upload) -> None:
    """Store a large value. One that no call or result names within an hour is deleted."""
    loop, path = call.loop, values.blob_path(call.loop.store, check_blob_name(blob))
    try:
        await loop.in_thread(partial(make_folder, path.parent))
        with tempfile.NamedTemporaryFile(dir=path.parent) as file:
            async for piece in upload.pieces:
                await loop.in_thread(partial(file.write, piece))
            await loop.in_thread(file.flush)
            await loop.in_thread(partial(_publish, Path(file.name), path))
    except OSError as error:
        raise cannot_save(error) from None


def _publish(written: Path, path: Path) -> None:
    sync_path(written)
    with suppress(FileExistsError):
        os.link(written, path)
    sync_path(path.parent)


@operations.add("GET", "/blobs/{blob}")
async def get_blob(call: Call, blob: str) -> Response:
    """A large value."""
    path = values.blob_path(call.loop.store, check_blob_name(blob))
    if not path.exists():
        raise NotFound(f"there is no value {blob}. It was delivered or pruned, and so is not kept.")
    return FileResponse(path, media_type="application/octet-stream")


@operations.add("GET", "/jobs/{id}/results")
async def read_results(call: Call, id: str, query: api.ResultsQuery) -> api.ResultsPage:
    """The results of a job of detached calls, as they came.

    Pass the last one's id as `after`. With `wait`, an empty page comes only when the job has finished, or after that
    many seconds.
    """
    loop, deadline = call.loop, deadline_in(query.wait)
    job, _ = await loop.query(lambda db: selection.resolve_one(db, id, call.user))

    def read(db: Connection) -> api.ResultsPage:
        selection.check_not_pruned(db, job)
        plan = loading.plan(db, job)
        if not (plan.replicas or (plan.calls and plan.calls.detach)):
            raise BadInput(f"job {job} keeps no results. Only the calls of Executor(detach=True) do.")
        (ended_at,) = db.execute("SELECT ended_at FROM jobs WHERE id = ?", (job,)).fetchone()
        return api.ResultsPage(values.results_after(db, job, query.after), finished=ended_at is not None)

    with loop.news.watching(job, Topic.RESULTS | Topic.FINISHED) as change:
        while True:
            page = await loop.query(read)
            if page.results or page.finished or not await loop.news.wait(change, deadline):
                return page


@operations.add("GET", "/contexts")
async def list_contexts(call: Call) -> list[api.ContextView]:
    """The contexts, and which workers hold them."""
    return [views.context_view(call.loop.yard, context) for context in call.loop.yard.contexts.values()]


@operations.add("POST", "/contexts/{id}/deploy")
async def deploy(call: Call, id: str, body: api.Deploy) -> api.ContextView:
    """Pin this many replicas of a context, which is named by its job. 0 lets them go."""
    job, _ = await call.loop.query(lambda db: selection.resolve_one(db, id, call.user))

    def pin() -> api.ContextView:
        if (context := call.loop.yard.contexts.get(job)) is None:
            raise NotFound(f"job {job} is no open context. `taskyard contexts` lists them.")
        if body.replicas > (most := contexts.rules(context).max_replicas or body.replicas):
            raise BadInput(f"{body.replicas} replicas are past the context's max_replicas of {most}. Ask for fewer.")
        contexts.deploy(call.loop.yard, context, body.replicas, detach=body.detach)
        return views.context_view(call.loop.yard, context)

    view = await call.loop.apply(pin)
    call.server.leases.expect(job)
    return view
