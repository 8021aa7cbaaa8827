"""Read what a page's address asks for."""

from typing import TypeVar
from urllib.parse import quote

import msgspec
from starlette.requests import Request

from taskyard.model.addressing.selectors import parse_selectors
from taskyard.model.errors import BadInput, NotFound
from taskyard.model.text import quoted

T = TypeVar("T")


def parse_query(request: Request, kind: type[T]) -> T:
    """Convert the address's query to the struct `kind`.

    Empty fields, which forms send, and unknown fields, which chat programs add, are ignored.
    """
    try:
        return msgspec.convert({name: text for name, text in request.query_params.items() if text}, kind, strict=False)
    except msgspec.ValidationError as error:
        name = str(error).rpartition("`$.")[2].rstrip("`")
        wrong = f"{name} cannot be {quoted(request.query_params.get(name, ''))}"
        raise BadInput(f"in this address, {wrong}. Correct it, or go back.") from None


def job_or_task(request: Request) -> str:
    """Return the job or task id in the address. It is checked, since it becomes part of an API path."""
    first, *others = parse_selectors(request.path_params["id"])
    if others or not (isinstance(first.jobs, int) or first.jobs == "last"):
        raise NotFound("a page is about one job or one task. Name it like 12 or 12.3.")
    return str(first.jobs) if first.index is None else f"{first.jobs}.{first.index}"


def own_address(text: str) -> str:
    """Turn a path and query that a visitor has sent into an address that cannot lead to another site."""
    path, mark, query = text.partition("?")
    return f"/{quote(path.lstrip('/'))}{mark}{quote(query, safe='=&%+')}"
