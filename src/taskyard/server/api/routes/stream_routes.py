"""The API for the output and the input of tasks."""

import asyncio
from collections.abc import Callable
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from taskyard.model import api
from taskyard.model.command.spec import JobSpec
from taskyard.model.errors import BadInput, TaskyardError, TooLarge
from taskyard.model.limits import MAX_INPUT_BYTES
from taskyard.model.messages import output_frames
from taskyard.server.api.routing import Call, Operations
from taskyard.server.auth.rules import Rule
from taskyard.server.commit.notifier import Topic, deadline_in
from taskyard.store import commands, output
from taskyard.store.database import Connection
from taskyard.store.views import output_pages, selection
from taskyard.store.views.output_pages import LocatedPage

_MOST_WRITES = 4  # for the data of one page; more pieces than this are joined first
_Read = Callable[[list[output.Chunk]], list[bytes]]
operations = Operations()


@operations.add("GET", "/jobs/{id}/output", Rule.JOB_OWNER)
async def read_output(call: Call, id: str, query: api.OutputQuery) -> api.OutputPage:
    """A page of output.

    Pass its `cursor` to get the next. `order` is by `task`, as it was `written`, or whole attempts as they `ended`.
    With `wait`, an empty page comes only when the job has finished, or after that many seconds. If the tasks' counts
    are still as in `seen`, such as `running=2,waiting=5`, it comes only once they change, or after two minutes.
    """
    pages, first_data, _ = await _next_pages(call, id, query, most_pages=1)
    for piece, data in zip(pages[0].page.pieces, first_data, strict=True):
        piece.data = data
    return pages[0].page


@operations.add("GET", "/jobs/{id}/output/frames", Rule.JOB_OWNER)
async def read_output_frames(call: Call, id: str, query: api.OutputQuery) -> Response:
    """The next pages of output, up to `pages` of them, in a binary form that is many times faster.

    Each page is the length of its head in four bytes, high byte first, then the head in JSON, and then the data of its
    pieces. The head has the `page` without its pieces, and their `indexes`, `attempts`, `streams`, `sizes` and `items`.
    The page's `failures` are in the head too, each as an array of its fields.
    """
    return _Frames(call, *await _next_pages(call, id, query, query.pages))


async def _next_pages(
    call: Call, id: str, query: api.OutputQuery, most_pages: int
) -> tuple[list[LocatedPage], list[bytes], _Read]:
    """Wait as the query asks. Return the next pages, the data of the first, and a function that reads the others'."""
    if (query.failed or query.each_task) and query.order != "task":
        raise BadInput("`failed` and `each_task` go through the tasks in turn. Leave `order` out.")
    loop, deadline, idle_deadline = call.loop, deadline_in(query.wait), deadline_in(api.IDLE_SECONDS)
    job, span = await loop.query(lambda db: selection.resolve_one(db, id, call.user))
    read = partial(output.read, loop.store, job)

    def look(db: Connection) -> tuple[list[LocatedPage], list[bytes]]:
        pages = output_pages.locate(loop.store, db, job, span, query, most_pages)
        return pages, read(pages[0].chunks)

    await call.server.followers.wait(job, query.cursor, deadline)
    with (
        loop.notifier.watching(job, Topic.OUTPUT | (Topic.CHANGED if span else Topic.FINISHED)) as output_or_end,
        loop.notifier.watching(job, Topic.OUTPUT | Topic.CHANGED) as any_change,
    ):
        while True:
            output_or_end.clear()
            any_change.clear()
            pages, data = await loop.query(look)
            page = pages[0].page
            if page.pieces or page.failures or page.progress.finished or not query.wait:
                break
            if query.seen == page.progress.summary():
                if not await loop.notifier.wait(any_change, idle_deadline) or deadline_in(0) >= idle_deadline:
                    break
            elif not await loop.notifier.wait(output_or_end, deadline):
                break
            query.cursor = page.cursor
    if query.wait:
        call.server.followers.note_answer(job, pages[-1].page)
    return pages, data, read


class _Frames(Response):
    """A response with some pages of output, each of which is read from the disk only when the last has been sent."""

    def __init__(self, call: Call, pages: list[LocatedPage], first_data: list[bytes], read: _Read) -> None:
        self._call, self._pages, self._chunks, self._read = call, pages, first_data, read
        sizes = [[chunk.length for chunk in each.chunks] for each in pages]
        self._heads = list(map(output_frames.encode_head, (each.page for each in pages), sizes))
        length = sum(map(len, self._heads)) + sum(map(sum, sizes))
        super().__init__(headers={"Content-Length": str(length)}, media_type="application/octet-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = self._call.request.state.visit
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for number, (head, located) in enumerate(zip(self._heads, self._pages, strict=True)):
            if number:
                try:
                    self._chunks = await self._call.loop.in_thread(partial(self._read, located.chunks))
                except TaskyardError:  # the client asks again from this page on, and is then told what is wrong
                    visit.hang_up()
            if visit.transport.is_closing():
                await asyncio.sleep(0)  # until uvicorn knows too, or it would log an unfinished response
                return
            parts = [head, *self._chunks]
            for body in parts if len(parts) <= _MOST_WRITES else [b"".join(parts)]:
                await send({"type": "http.response.body", "body": body, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


@operations.add("POST", "/jobs/{id}/input", Rule.JOB_OWNER)
async def send_input(call: Call, id: str, body: api.InputChunk) -> api.InputReceipt:
    """Send up to 1 MiB of input to a job that was submitted with `stdin`.

    Until the end has been sent, never let 30 seconds pass without a request, with no data if there is none. A request
    that waits for the task to `read` more counts for as long as it is open.
    """
    if len(body.data) > MAX_INPUT_BYTES:
        raise TooLarge("the piece of input is past the limit of 1M. Send it in several.")
    job, is_typed = await _job_with_input(call, id)
    if is_typed:
        return await call.server.keystrokes.receive(job, body)
    return await call.server.stdin.receive(job, body, call.request.state.visit.transport)


async def _job_with_input(call: Call, id: str) -> tuple[int, bool]:
    """Return the job that a selector names, and whether its input is typed. Raise BadInput if it takes none."""
    if (known := call.server.stdin.open_job(id)) is not None:
        return known, False

    def look(db: Connection) -> tuple[int, JobSpec]:
        job, _ = selection.resolve_one(db, id, call.user)
        selection.check_not_pruned(db, job)
        return job, commands.spec_of_job(db, job)

    job, spec = await call.loop.query(look)
    if not spec.stdin:
        raise BadInput(f"job {job} takes no input. Submit it with `stdin` set to true.")
    return job, spec.pty is not None
