"""Store jobs' code, and the files that their tasks send back.

Content lies in pieces, which are files under code/ that are named by their SHA-256. Each user has a folder of their
own, so nobody learns what another has stored. The table `piece_holders` says what needs each piece.
"""

import hashlib
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import msgpack
from msgspec.structs import replace

from taskyard.model.code import packs
from taskyard.model.code.bodies import BATCH_BYTES, MOST_IN_A_BATCH, ReturnedFile, WrittenFile, WrittenFiles
from taskyard.model.code.record import Code
from taskyard.model.command.environment import Environment
from taskyard.model.command.recipe import Recipe
from taskyard.model.errors import NotFound
from taskyard.model.text import encode_json, to_bytes
from taskyard.store import commands
from taskyard.store.database import Connection, Store, make_folder, sync_path
from taskyard.system.home import private

_ORPHAN_SECONDS = 86400  # the pieces of a very large file have no holder until the last has arrived
_FILES_IN_A_STEP = 200
_MOST_EARLIER = 100


def folder_of(store: Store, user: str) -> Path:
    """Return the folder of a user's pieces."""
    return store.folder / "code" / hashlib.sha256(to_bytes(user)).hexdigest()[:32]


def owner_of(db: Connection, job: int) -> str:
    """Return the user in whose folder a job's pieces lie."""
    return str(db.execute("SELECT user FROM jobs WHERE id = ?", (job,)).fetchone()[0])


def missing(store: Store, user: str, names: Iterable[str]) -> list[str]:
    """Return those of these pieces that the user has not stored."""
    folder = str(folder_of(store, user))
    return [name for name in names if not os.path.exists(f"{folder}/{name}")]


def write_pieces(store: Store, user: str, pieces: list[bytes]) -> None:
    """Store pieces, and sync them to disk."""
    make_folder(folder := folder_of(store, user))
    new: dict[Path, Path] = {}  # the temporary name of each piece that is not stored yet
    try:
        for piece in pieces:
            try:
                os.utime(path := folder / packs.name_of(piece))  # so that it is not taken for an orphan
            except FileNotFoundError:
                with open(new.setdefault(path, folder / f"new-{os.urandom(8).hex()}"), "wb", opener=private) as file:
                    file.write(piece)
                    file.flush()
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # which starts to write it out
        for temporary in new.values():  # only now, so that they share one commit of the file system's journal
            sync_path(temporary)
        for path in list(new):
            new.pop(path).rename(path)
    finally:
        for temporary in new.values():
            temporary.unlink(missing_ok=True)
    sync_path(folder)


def read_piece(store: Store, user: str, name: str) -> bytes:
    """Return one of a user's pieces, or raise NotFound."""
    try:
        return (folder_of(store, user) / name).read_bytes()
    except FileNotFoundError:
        raise _lacks(store, name) from None


def _lacks(store: Store, name: str) -> NotFound:
    """Return the error for a piece that is not stored."""
    remedy = "Give all servers the same --files." if store.is_shared else "Send it again."
    return NotFound(f"the server does not have the piece {name}, which is part of a job's code or files. {remedy}")


def _require(store: Store, user: str, names: Iterable[str]) -> None:
    """Raise NotFound unless the user has stored all these pieces."""
    for name in missing(store, user, names):
        raise _lacks(store, name)


def holds_for(store: Store, db: Connection, user: str, code: Code) -> dict[str, list[str]]:
    """Check that all the pieces of some code are stored, and return the packs of each snapshot that is new.

    Call it in the turn that saves the code, since pieces may be deleted between two turns.
    """
    _require(store, user, _named_by(code))
    new = [name for name in code.snapshots() if not _holds_any(db, user, name)]
    holds = {name: packs.packs_in(read_piece(store, user, name)) for name in new}
    _require(store, user, (name for names in holds.values() for name in names))
    return holds


def _named_by(code: Code) -> list[str]:
    """Return the pieces that a job holds directly: its snapshots and its uncommitted changes."""
    return code.snapshots() + ([code.project.diff] if code.project and code.project.diff else [])


def _holds_any(db: Connection, user: str, holder: str) -> bool:
    query = "SELECT 1 FROM piece_holders WHERE user = ? AND holder = ? LIMIT 1"
    return db.execute(query, (user, holder)).fetchone() is not None


def _hold(db: Connection, user: str, holder: str, names: Iterable[str]) -> None:
    rows = [(user, holder, name) for name in names]
    if rows:
        db.executemany("INSERT INTO piece_holders VALUES (?, ?, ?) ON CONFLICT DO NOTHING", rows)


def save(db: Connection, job: int, code: Code, holds: dict[str, list[str]]) -> None:
    """Keep the pieces of some code for as long as the job.

    A job also keeps those of its earlier code, which attempts that are under way may still download.
    """
    user = owner_of(db, job)
    for holder, names in (holds | {str(job): _named_by(code)}).items():
        _hold(db, user, holder, names)


def replace_in_command(db: Connection, job: int, code: Code, environment: Environment | None) -> None:
    """Have a job's later attempts run this code, and in this environment if one is given."""
    (encoded,) = db.execute("SELECT recipe FROM commands WHERE job = ?", (job,)).fetchone()
    spec, recipe = commands.spec_of_job(db, job), msgpack.decode(encoded, type=Recipe)
    spec.code = recipe.code = code
    if environment:
        spec.environment, recipe.environment = replace(environment, files=b""), environment
    row = encode_json(spec).decode(), msgpack.encode(recipe), job
    db.execute("UPDATE commands SET spec = ?, recipe = ? WHERE job = ?", row)


def add_files(store: Store, job: int, written: WrittenFiles) -> None:
    """Keep the files that a job's tasks have written, each in place of its last version from the same work folder."""
    with store.writing() as db:
        user, unneeded = owner_of(db, job), []
        if db.execute("SELECT pruned FROM jobs WHERE id = ?", (job,)).fetchone()[0]:
            raise NotFound(f"job {job} has been pruned.")
        _require(store, user, (name for file in written.files for name in file.pieces))
        (number,) = db.execute("SELECT coalesce(max(number), 0) FROM job_files WHERE job = ?", (job,)).fetchone()
        for file in written.files:
            kept = "job = ? AND path = ? AND folder = ? AND record IS NOT NULL"
            for (old,) in db.execute(
                f"SELECT number FROM job_files INDEXED BY job_files_by_path WHERE {kept}",
                (job, file.path, written.folder),
            ).fetchall():
                db.execute("UPDATE job_files SET record = NULL WHERE job = ? AND number = ?", (job, old))
                unneeded += _let_go(db, user, f"{job}/{old}")
            if file.digest:
                number += 1
                row = job, number, file.path, written.folder, file.digest, msgpack.encode(file)
                db.execute("INSERT INTO job_files VALUES (?, ?, ?, ?, ?, ?)", row)
                _hold(db, user, f"{job}/{number}", file.pieces)
        unneeded = _unheld(db, user, unneeded)
    _delete(store, user, unneeded)


def files_before(db: Connection, job: int, before: int) -> list[ReturnedFile]:
    """Return one page of a job's files, the latest first."""
    query = "SELECT number, record FROM job_files WHERE job = ? AND number < ? AND record IS NOT NULL"
    page, size = [], 0
    for number, record in db.execute(f"{query} ORDER BY number DESC LIMIT {MOST_IN_A_BATCH}", (job, before)).fetchall():
        file = msgpack.decode(record, type=WrittenFile)
        earlier = db.execute(
            "SELECT digest FROM job_files INDEXED BY job_files_by_path WHERE job = ? AND path = ? AND number < ?"
            f" ORDER BY number DESC LIMIT {_MOST_EARLIER}",
            (job, file.path, number),
        ).fetchall()
        page.append(ReturnedFile(number, file, [digest for (digest,) in earlier]))
        if (size := size + len(record)) >= BATCH_BYTES:
            break
    return page


def discard(store: Store, db: Connection, job: int) -> bool:
    """Delete some of a pruned job's files, or the last of them and its code. Return whether nothing is left."""
    user = owner_of(db, job)
    query = f"SELECT number FROM job_files WHERE job = ? ORDER BY number LIMIT {_FILES_IN_A_STEP}"
    numbers = [number for (number,) in db.execute(query, (job,)).fetchall()]
    names = [name for number in numbers for name in _let_go(db, user, f"{job}/{number}")]
    if numbers:
        db.execute("DELETE FROM job_files WHERE job = ? AND number <= ?", (job, numbers[-1]))
    if is_done := len(numbers) < _FILES_IN_A_STEP:
        names += _let_go(db, user, str(job))
    while names := _unheld(db, user, names):
        _delete(store, user, names)
        names = [pack for name in names for pack in _let_go(db, user, name)]
    return is_done


def _let_go(db: Connection, user: str, holder: str) -> list[str]:
    """Drop a holder, and return the pieces that it held."""
    return [name for (name,) in db.delete("name", "piece_holders WHERE user = ? AND holder = ?", (user, holder))]


def _unheld(db: Connection, user: str, names: Iterable[str]) -> list[str]:
    """Return those of these pieces that nothing holds."""
    query = "SELECT 1 FROM piece_holders INDEXED BY piece_holders_by_name WHERE user = ? AND name = ? LIMIT 1"
    return [name for name in set(names) if not db.execute(query, (user, name)).fetchone()]


def _delete(store: Store, user: str, names: list[str]) -> None:
    for name in names:
        store.delete_file(folder_of(store, user) / name)


def delete_orphans(store: Store) -> None:
    """Delete old pieces that nothing holds, such as those of a submission that was then refused."""
    if not (folders := list(store.folder.glob("code/*"))):
        return
    with store.reading() as db:
        users = {folder_of(store, user): user for (user,) in db.execute("SELECT DISTINCT user FROM jobs").fetchall()}
        for folder in folders:
            query = "SELECT DISTINCT name FROM piece_holders WHERE user = ?"
            held = {name for (name,) in db.execute(query, (users.get(folder, ""),)).fetchall()}
            for name in set(os.listdir(folder)) - held:
                with suppress(FileNotFoundError):  # the temporary file of an upload that has just ended
                    if (folder / name).stat().st_mtime < time.time() - _ORPHAN_SECONDS:
                        store.delete_file(folder / name)
