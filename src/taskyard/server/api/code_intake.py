"""Take a job's code in, with its submission or in place of the code that it had. All this runs in the loop's turn."""

from taskyard.core.scheduler import ControlResult, events
from taskyard.model.code.record import Code, JobCode, is_inside
from taskyard.model.errors import BadInput, Forbidden, TaskyardError
from taskyard.model.states import State
from taskyard.server.commit.loop import CommitLoop
from taskyard.store import code as stored_code
from taskyard.store import commands
from taskyard.store.database import Connection
from taskyard.store.saving import NewCode
from taskyard.store.views import queries


def checked(loop: CommitLoop, db: Connection, user: str, code: Code) -> NewCode:
    """Return the code ready to be saved. Raise an error if it is malformed, or if one of its pieces is missing."""
    project = code.project
    paths = [*code.module_path, *([project.root] if project else [])]
    relative = [*project.untracked_sources, *filter(None, [project.subfolder])] if project else []
    if not (all(path[:1] == b"/" and is_inside(path[1:]) for path in paths) and all(map(is_inside, relative))):
        raise BadInput("a path in the job's code is not in its plainest form. Submit it with Taskyard's client.")
    return NewCode(code, stored_code.holds_for(loop.store, db, user, code))


def renew_context(loop: CommitLoop, db: Connection, job: int, new: NewCode) -> None:
    """Have a context's later replicas load this code, if it is more recent than the code that the context has."""
    if unsaved := loop.batch.new_code.get(job):
        old: Code | None = unsaved.code
    else:
        is_saved = all(each.id != job for each in loop.batch.new_jobs)
        old = commands.spec_of_job(db, job).code if is_saved else None
    if old is None or old.taken_at < new.code.taken_at:
        new.replaces = True
        loop.batch.new_code[job] = new


def retry(loop: CommitLoop, event: events.Retry, jobs: set[int]) -> ControlResult:
    """Retry tasks, and give their jobs the code that came with the request. `jobs` are those that it selects."""
    with loop.store.reading() as db:
        replacements = {each.job: _replacement(loop, db, each, event.user, jobs) for each in event.request.code}
    result = loop.scheduler.handle(event)
    if result.changed:
        loop.batch.new_code |= {job: new for job, new in replacements.items() if new}
    return result


def _replacement(loop: CommitLoop, db: Connection, given: JobCode, user: str, jobs: set[int]) -> NewCode | None:
    """Check a retried job's new code. Return None if the job is to keep the code that it has."""
    if given.job not in jobs or stored_code.owner_of(db, given.job) != user:
        raise Forbidden(f"job {given.job} is not one of your own in this retry, so its code cannot be replaced.")
    summary = queries.summary(db, given.job)
    if summary.pruned or (old := commands.spec_of_job(db, given.job).code) is None:
        return None
    is_frozen = old.modules or (old.project and old.project.is_pinned)
    if is_frozen and not summary.counts.keys().isdisjoint({State.WAITING, State.HELD}):
        if _version(old) == _version(given.code):
            return None
        raise TaskyardError(
            f"job {given.job} has waiting tasks that must run the code as it was submitted, and that code has changed."
            " Retry once they have started, or add --same-code."
        )
    new = checked(loop, db, user, given.code)
    new.replaces, new.environment = True, given.environment
    return new


def _version(code: Code) -> str | None:
    """Return what identifies the source of some code."""
    return code.project.version if code.project else code.modules
