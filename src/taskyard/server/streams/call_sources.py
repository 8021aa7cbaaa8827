"""Check the links that a client sends with its calls, and find out how their sources have ended."""

from taskyard.model.access import Caller
from taskyard.model.call_graph import Ending, Task
from taskyard.model.calls import Append
from taskyard.model.errors import BadInput
from taskyard.model.states import State
from taskyard.pickling.results import blob_of
from taskyard.server.auth.blob_access import BlobAccess
from taskyard.server.commit.loop import CommitLoop
from taskyard.store import call_links, values
from taskyard.store.views import queries


def endings_for(loop: CommitLoop, blobs: BlobAccess, caller: Caller, append: Append) -> dict[Task, Ending]:
    """Return the endings of the sources of these calls, as far as the client or the store has them.

    Call it in a turn. It refuses links that are malformed, or that lead to another user's calls.
    """
    _check_positions(append)
    jobs, user = loop.scheduler.jobs, loop.scheduler.jobs[append.job].user
    tasks = {(job, position) for link in append.links for _, job, position in link.inputs}
    for job in {job for job, _ in tasks} - {0}:  # 0 stands for a job that the server never accepted
        if _owner(loop, job) != user:
            raise BadInput(f"job {job} is not one of {user}'s, so its futures cannot be arguments of these calls.")
    endings = {task: each for each in append.endings if (task := (each.job, each.position)) in tasks}
    if ended := [task for task in tasks if task not in endings and not jobs.may_yet_end(task)]:
        with loop.store.reading() as db:
            endings |= {(each.job, each.position): each for each in call_links.endings(db, ended)}
    for task, ending in endings.items():
        if task[0] == 0 and ending.state is State.SUCCEEDED:
            raise BadInput("a call that the server never accepted cannot have a result.")
        ending.blobs = [name] if (name := blob_of(ending.value)) else []
        if name and not (blobs.may_name(caller, [name]) and values.has_blobs(loop.store, [name])):
            endings[task] = Ending(*task, State.LOST, "its result is no longer kept")
    return endings


def _check_positions(append: Append) -> None:
    """Refuse links unless each belongs to another of the calls, in order, and names a source."""
    earliest = append.start
    for link in append.links:
        has_sources = len(link.inputs) == 1 if link.joins else bool(link.inputs)
        if not (has_sources and earliest <= link.position < append.start + len(append.items)):
            raise BadInput("the links between these calls are malformed.")
        earliest = link.position + 1


def _owner(loop: CommitLoop, job: int) -> str | None:
    """Return the user who submitted a job, or None if there is no such job."""
    if info := loop.scheduler.jobs.info(job):
        return info.user
    with loop.store.reading() as db:
        return next((each.user for each in queries.summaries(db, "WHERE id = ?", [job])), None)
