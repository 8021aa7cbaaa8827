"""The API for jobs with so many lines or rows that they travel in pages."""

from functools import partial

from taskyard.model import api
from taskyard.model.command.items import ItemsQuery
from taskyard.model.command.paging import PartReader
from taskyard.model.command.spec import JobSpec
from taskyard.model.errors import BadInput
from taskyard.server.api.routes import job_routes
from taskyard.server.api.routing import Call, Operations, Upload
from taskyard.server.auth.rules import Rule
from taskyard.store import commands
from taskyard.store.database import Connection
from taskyard.store.views import selection

_ANSWER_BYTES = 2 * 1024 * 1024
operations = Operations()


@operations.add("GET", "/jobs/{id}/items", Rule.JOB_OWNER)
async def item_pages(call: Call, id: str, query: ItemsQuery) -> list[bytes]:
    """The next pages of a job's lines or rows, as `POST /paged/jobs` takes them. The list is empty after the last.

    With `batch`, an item is the lines of one task, joined by NUL.
    """

    def read(db: Connection) -> list[bytes]:
        job, _ = selection.resolve_one(db, id, call.user)
        pages = commands.item_pages(db, job, query.page, _ANSWER_BYTES)
        selection.check_not_pruned(db, job)  # afterwards, or the pages of a job that is being pruned might end early
        return pages

    return await call.loop.query(read)


@operations.add("POST", "/paged/jobs", Rule.USER)
async def submit_paged(call: Call, upload: Upload) -> api.Submitted:
    """Submit a job as `POST /jobs` does, with its lines or rows in pages, which take far less memory than JSON.

    The body is a series of parts, each behind its length in four bytes, big-endian. The first is the body of
    `POST /jobs`, with an empty list as `each`, `commands` or the rows of `table`. Each other part is a MessagePack
    array of 256 binary items, or of fewer if it is the last. The cells of a row are joined by NUL.
    """
    return await job_routes.submit(call, await _read_spec(call, upload))


@operations.add("POST", "/paged/estimate", Rule.USER)
async def estimate_paged(call: Call, upload: Upload) -> api.Estimate:
    """Do as `POST /estimate`, with the body of `POST /paged/jobs`."""
    return await job_routes.estimate(call, await _read_spec(call, upload))


async def _read_spec(call: Call, upload: Upload) -> JobSpec:
    """Decode a body in parts, off the event loop, and refuse it as soon as it is wrong or past a limit."""
    reader = PartReader()
    async for piece in upload.pieces:
        call.body_bytes += len(piece)
        await call.loop.in_thread(partial(reader.feed, piece))
    if (spec := reader.spec()).every is not None:
        raise BadInput("a schedule keeps its items as JSON. Send it to `POST /jobs`.")
    return spec
