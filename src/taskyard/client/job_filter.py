"""`taskyard.JobFilter`, which selects jobs by name, user, state or queue."""

from collections.abc import Iterable
from typing import TypeAlias, TypeVar

from taskyard.model.addressing.selectors import Filters
from taskyard.model.errors import BadInput

T = TypeVar("T")
Values: TypeAlias = str | Iterable[str] | None


class JobFilter:
    """Selects jobs as the options `--name`, `--user`, `--state` and `--queue` do. Pass it wherever ids are expected.

    ```python
    client.cancel(taskyard.JobFilter(name="train-*", state="waiting"))
    ```

    Each filter takes one value or a list, and a job must have one of the values of every filter that is given. A name
    may have the shell's wildcards. Only your own jobs are selected, unless `user` names somebody else, or is `"*"` for
    everyone. With `ids`, such as `"12-20"` or `"last"`, the filters choose among those jobs.
    """

    def __init__(
        self,
        ids: object = None,
        *,
        name: Values = None,
        user: Values = None,
        state: Values = None,
        queue: Values = None,
    ) -> None:
        given = {"name": name, "user": user, "state": state, "queue": queue}
        self.filters = Filters(**{key: _values(key, values) for key, values in given.items() if values is not None})
        self.ids = [] if ids is None else flatten(ids)
        if ids is not None and not (self.ids and all(each.strip(", \t\n") for each in self.ids)):
            raise BadInput("an id is empty. Write it like 12, 12.3, 12-20 or last, or leave it out.")
        if not (self.ids or self.filters):
            raise BadInput("no job was named. Give ids, or a name, user, state or queue.")

    def __str__(self) -> str:
        return ",".join([*self.ids, *self.filters.selectors()])

    def __repr__(self) -> str:
        return f"<taskyard.JobFilter {self}>"


def _values(key: str, values: str | Iterable[str]) -> tuple[str, ...]:
    """Return a filter's values. An empty list becomes an empty value, which is refused, and so selects no job."""
    if not isinstance(values, Iterable):
        raise BadInput(f"{key} takes a string or a list of strings.")
    return (str(values),) if isinstance(values, str) else tuple(map(str, values)) or ("",)


def flatten(ids: object) -> list[str]:
    """Flatten an id, or nested lists of ids, into a list of strings."""
    if isinstance(ids, Iterable) and not isinstance(ids, str):
        return [text for each in ids for text in flatten(each)]
    if ids is None:  # which would otherwise be taken for a job's name
        raise BadInput("None names no job or task. Give an id such as 12, or a Job.")
    return [str(ids)]


def selector(ids: object) -> str:
    """Join ids, or write a `JobFilter`, as the comma-separated text that the API takes."""
    parts = flatten(ids)
    if len(parts) > 1 and any("=" in part for part in parts):
        raise BadInput("a filter cannot share a list with ids or with another filter. Use JobFilter(ids, name=...).")
    return ",".join(parts)


def unfinished(ids: T) -> T | str:
    """Narrow a filter that has no ids and no state to unfinished jobs, for a request that affects no others."""
    if isinstance(ids, JobFilter) and not (ids.ids or ids.filters.state):
        return f"all,{ids}"
    return ids
