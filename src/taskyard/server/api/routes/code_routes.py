"""The API for jobs' code: the pieces of snapshots, uncommitted changes, and the files that come back."""

from functools import partial

from taskyard.model.code.bodies import (
    BATCH_BYTES,
    MOST_IN_A_BATCH,
    Diff,
    FilesPage,
    FilesQuery,
    MissingPieces,
    PieceNames,
    Pieces,
    WrittenFiles,
)
from taskyard.model.code.record import Code, JobCode, Project, is_inside
from taskyard.model.errors import BadInput, NotFound, TooLarge
from taskyard.model.states import UNSUCCESSFUL
from taskyard.server.api.routing import Call, Operations
from taskyard.server.auth.rules import Rule
from taskyard.server.commit.loop import cannot_save
from taskyard.store import code, commands, space
from taskyard.store.database import Connection
from taskyard.store.views import queries, selection

operations = Operations()
_PROVIDERS_WITHOUT_FILES = ("kubernetes", "ray")
_LAST_BYTES = 8 * 1024 * 1024  # of the disk, which are left for the database
_SMALL_BYTES = 64 * 1024  # as much as a submission may write to the database


@operations.add("POST", "/pieces/missing", Rule.USER)
async def missing_pieces(call: Call, body: PieceNames) -> MissingPieces:
    """Which of these pieces you have yet to send. A piece is part of a snapshot or a file, named by its SHA-256."""
    names = await call.loop.in_thread(partial(code.missing, call.loop.store, call.user, body.names))
    pools = call.scheduler.settings.pools.values()
    has_such_pool = any(pool.provider in _PROVIDERS_WITHOUT_FILES for pool in pools)
    return MissingPieces(names, has_such_pool or call.scheduler.workers.any_lacks_files())


@operations.add("PUT", "/pieces", Rule.USER)
async def put_pieces(call: Call, body: Pieces) -> None:
    """Store pieces. One that no job names within a day is deleted."""
    _check_space(call, always_bytes=_SMALL_BYTES)

    def write() -> None:
        try:
            code.write_pieces(call.loop.store, call.user, body.pieces)
        except OSError as error:
            raise cannot_save(error) from None

    await call.loop.in_thread(write)


def _check_space(call: Call, *, always_bytes: int = 0) -> None:
    """Raise TooLarge if the server's disk is below its reserve, and this body would take much of what is left."""
    left = space.free_bytes(call.loop.store.folder) - call.body_bytes
    is_large = call.body_bytes > max((left - _LAST_BYTES) // 8, always_bytes)
    if is_large and space.is_below_reserve(left, call.scheduler.settings.min_free_disk):
        raise TooLarge(f"{space.would_fill('a snapshot or a file', left)}. Free some disk there, or prune old jobs.")


@operations.add("POST", "/jobs/{id}/pieces", Rule.JOB_OWNER)
async def read_pieces(call: Call, id: str, body: PieceNames) -> Pieces:
    """Pieces that the job's owner has stored. If they come to over 8 MiB, the answer has only the first ones."""

    def read(db: Connection) -> Pieces:
        user = code.owner_of(db, selection.resolve_one(db, id, call.user)[0])
        pieces, size = [], 0
        for name in body.names[:MOST_IN_A_BATCH]:
            pieces.append(code.read_piece(call.loop.store, user, name))
            if (size := size + len(pieces[-1])) >= BATCH_BYTES:
                break
        return Pieces(pieces)

    return await call.loop.query(read)


def _project_of(db: Connection, call: Call, id: str) -> tuple[int, Code, Project]:
    """Return the job that a selector names, with its code and project. Raise NotFound if it has none."""
    job = selection.resolve_unpruned(db, id, call.user)
    found = commands.spec_of_job(db, job).code
    if not (found and found.project):
        raise NotFound(f"job {job} was not submitted from a git work tree, so it has no record of code or files.")
    return job, found, found.project


@operations.add("GET", "/jobs/{id}/diff", Rule.JOB_OWNER)
async def read_diff(call: Call, id: str) -> Diff:
    """The changes that were not committed when the job was submitted."""

    def read(db: Connection) -> Diff:
        job, _, project = _project_of(db, call, id)
        return Diff(code.read_piece(call.loop.store, code.owner_of(db, job), project.diff) if project.diff else b"")

    return await call.loop.query(read)


@operations.add("GET", "/jobs/{ids}/code", Rule.JOB_OWNER)
async def code_to_retry(call: Call, ids: str) -> list[JobCode]:
    """The code of those of your own jobs in which a retry of these ids would run tasks again."""

    def read(db: Connection) -> list[JobCode]:
        found = []
        for job, spans in (call.jobs or selection.resolve(db, ids, call.user)).items():
            summary = queries.summary(db, job)
            if summary.user != call.user or summary.pruned or UNSUCCESSFUL.isdisjoint(summary.counts):
                continue
            spec = commands.spec_of_job(db, job)
            if spec.code and not UNSUCCESSFUL.isdisjoint(queries.progress(db, {job: spans}).counts):
                found.append(JobCode(job, spec.code, spec.environment))
        return found

    return await call.loop.query(read)


@operations.add("POST", "/jobs/{id}/files", Rule.JOB_OWNER)
async def add_files(call: Call, id: str, body: WrittenFiles) -> None:
    """Keep files that the job's tasks have written. Workers without the submitter's files call this."""
    job, _, _ = await call.loop.query(lambda db: _project_of(db, call, id))
    if not all(is_inside(file.path) for file in body.files):
        raise BadInput("a file's path leads out of the project. Give it relative to the project's top folder.")
    _check_space(call)
    await call.loop.between_turns(partial(code.add_files, call.loop.store, job, body))


@operations.add("GET", "/jobs/{id}/files", Rule.JOB_OWNER)
async def list_files(call: Call, id: str, query: FilesQuery) -> FilesPage:
    """A page of the files that the job's tasks have sent back. For the next, pass the last `number` as `before`."""

    def read(db: Connection) -> FilesPage:
        job, found, project = _project_of(db, call, id)
        return FilesPage(code.files_before(db, job, query.before), project.root, found.taken_at)

    return await call.loop.query(read)
