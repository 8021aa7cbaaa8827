"""Send and fetch the specs of jobs that have lines or rows, which travel in pages if they are many."""

from collections.abc import Iterator

from taskyard.client.connection import Connection
from taskyard.model import api
from taskyard.model.command import paging
from taskyard.model.command.items import PAGE_ITEMS, Items, ItemsQuery, SubmissionQuery, decode_page
from taskyard.model.command.spec import JobSpec, listed_items


def request_for(path: str, spec: JobSpec) -> tuple[str, JobSpec | bytes]:
    """Return the path and the body with which to send a spec to the route at `path`, or to its twin for pages."""
    if spec.every is not None or len(listed_items(spec) or ()) <= PAGE_ITEMS:  # a schedule keeps its spec as JSON
        return path, paging.with_plain_list(spec)
    return f"/paged{path}", paging.encode_in_parts(spec)


def submission(connection: Connection, path: str) -> api.Submission:
    """Fetch the submission at this path, and then its lines or rows."""
    found = connection.call("GET", path, api.Submission, SubmissionQuery(items=False))
    if listed_items(spec := found.spec) is None:
        return found
    items = (item for page in _pages(connection, found.id) for item in decode_page(page))
    if spec.batch:
        items = (line for item in items for line in item.split(b"\0"))
    found.spec = paging.with_items(spec, Items(items, cells=paging.cells_in_an_item(spec)))
    return found


def _pages(connection: Connection, job: int) -> Iterator[bytes]:
    """Yield the stored pages of a job's items."""
    query = ItemsQuery()
    while pages := connection.call("GET", f"/jobs/{job}/items", list[bytes], query):
        yield from pages
        query.page += len(pages)
