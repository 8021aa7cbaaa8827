"""Put a whole backup in place of a store, while no server runs.

The backup is first copied beside the store and checked. Only then is the store moved aside, and nothing of it is
deleted. A store in PostgreSQL is restored as a SQLite file, which then moves into an empty database as it would for
`server start --store`.
"""

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from taskyard.model.access import Token
from taskyard.model.errors import BadInput, TaskyardError
from taskyard.model.records import Counters
from taskyard.store import tokens
from taskyard.store.backends import ownership
from taskyard.store.backends.sqlite import DATABASE_NAME, SqliteStore
from taskyard.store.backups import manifest
from taskyard.store.backups.manifest import OPTIONS_NAME, Manifest
from taskyard.store.database import Connection, DatabaseError, StoreFailure, fact, make_folder, set_fact, sync_path
from taskyard.system.home import Home, ServerOptions

ID_GAP = 1_000_000  # job ids that are skipped when nothing says how many were given out after the backup
_STAGING = "restoring"
# What a store's folder may hold, with the database first. `spare` stays, so that a restore which is cut short leaves
# a folder that the server refuses, and does not take for a new one.
_PARTS = (DATABASE_NAME, f"{DATABASE_NAME}-wal", "last-commit", ownership.ID_FILE, "terms", *ownership.FILE_FOLDERS)


@dataclass(frozen=True)
class _Summary:
    """What a restore needs to know of a store."""

    id: str | None
    cluster: bytes | None  # equal for all copies of one store: the key that signs tasks' credentials
    counters: Counters
    tokens: dict[str, Token]  # those that admins made, by name

    @classmethod
    def of(cls, db: Connection) -> "_Summary":
        named = {token.name: token for token in tokens.load(db) if not token.caller.worker}
        counters = fact(db, "counters", Counters) or Counters()
        return cls(fact(db, "store_id", str), fact(db, "task key", bytes), counters, named)


@dataclass(frozen=True, kw_only=True)
class Restored:
    """The outcome of a restore."""

    manifest: Manifest
    options: ServerOptions  # that the server now remembers
    jobs: int
    running_jobs: list[int]  # whose tasks were running when the backup was made
    next_job: int
    knows_the_rest: bool  # the replaced store was a later state of the backup's, and could be read
    returning_tokens: list[str]  # revoked or rotated since the backup; all of its tokens unless `knows_the_rest`
    lost_tokens: list[str]  # made since the backup
    set_aside: list[Path]  # the folders that now hold the replaced store


def check(backup: Path) -> Manifest:
    """Read a whole backup, and raise BadInput unless every file is as it was written."""
    listing = manifest.read(backup)
    for name in listing.files:
        _check_file(backup, listing, name, None)
    return listing


def _check_file(backup: Path, listing: Manifest, name: str, copy_to: Path | None) -> None:
    """Compare one file with the manifest, and copy it meanwhile if a place is given."""
    if not (backup / name).is_file():
        raise manifest.damaged(backup, f"{name} is missing")
    with open(backup / name, "rb") as source, manifest.create_file(copy_to) if copy_to else nullcontext() as copy:
        found, listed = manifest.measure(source, copy), listing.files[name]
    if found != listed:
        raise manifest.damaged(backup, f"{name} {'is cut short' if found.size < listed.size else 'has been altered'}")


def restore(backup: Path, home: Home, options: ServerOptions, next_job: int | None = None) -> Restored:
    """Replace the home's store with a backup. The caller must hold the server's lock.

    `options` say where the store is to be. Those of them that have their default are taken from the backup.
    """
    listing = manifest.read(backup)
    own, files = Path(home.store), Path(options.files or home.store)
    if any(backup.resolve().is_relative_to(each.resolve() / p) for each in (own, files) for p in (*_PARTS, _STAGING)):
        raise BadInput(f"{backup} is inside the store that it would replace. Move it elsewhere first.")
    before = home.options()
    if options.store:
        _check_empty(options.store)
    with ExitStack() as stack:
        staged_own = stack.enter_context(_staging(own))
        staged_files = staged_own if _is_same(own, files) else stack.enter_context(_staging(files))
        for name in listing.files:
            place = staged_own if name in (DATABASE_NAME, OPTIONS_NAME) else staged_files
            _check_file(backup, listing, name, place / name)
        options = _merged(options, msgspec.json.decode((staged_own / OPTIONS_NAME).read_bytes(), type=ServerOptions))

        with closing(SqliteStore(staged_own)) as store, store.writing() as db:  # which also migrates and checks it
            saved, replaced = _Summary.of(db), _read_store(own, before.store)
            later = replaced if replaced and replaced.cluster == saved.cluster else None
            next_job = _next_job(saved, later, Path(before.files or own), next_job)
            set_fact(db, "counters", replace(saved.counters, job=next_job - 1))
            set_fact(db, "store_id", uuid.uuid4().hex)  # or workers would confuse two restores of one backup
            if later:  # so that the folders of its standbys are accepted
                set_fact(db, "copied from", later.id)
            (jobs,) = db.execute("SELECT count(*) FROM jobs WHERE pruned = 0").fetchone()
            under_way = "SELECT id FROM jobs WHERE open = 1 AND state IN ('running', 'paused') ORDER BY id"
            running = db.execute(under_way).fetchall()

        for folder in (staged_own, staged_files):
            manifest.sync_all(folder)
        (own / "spare").touch(0o600)
        set_aside = [aside for folder in (own, files) if (aside := _set_aside(folder))]
        for name in ownership.FILE_FOLDERS:
            if (staged_files / name).exists():
                (staged_files / name).rename(files / name)
        sync_path(files)
        for path in sorted(staged_own.glob(f"{DATABASE_NAME}*"), reverse=True):  # a full disk leaves its log too
            path.rename(own / path.name)
        sync_path(own)
    home.remember(options)
    if options.store:
        _move_into_postgresql(options.store, own, files)

    now = later.tokens if later else {}
    return Restored(
        manifest=listing,
        options=options,
        jobs=jobs,
        running_jobs=[job for (job,) in running],
        next_job=next_job,
        knows_the_rest=later is not None,
        returning_tokens=sorted(n for n, old in saved.tokens.items() if n not in now or now[n].digests != old.digests),
        lost_tokens=sorted(now.keys() - saved.tokens.keys()),
        set_aside=set_aside,
    )


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """Yield an empty folder inside this one, from which files can be renamed into place. It is removed afterwards."""
    shutil.rmtree(staged := folder / _STAGING, ignore_errors=True)  # from a restore that was killed
    make_folder(staged)
    try:
        yield staged
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _is_same(folder: Path, other: Path) -> bool:
    return other.exists() and folder.samefile(other)


def _merged(own: ServerOptions, saved: ServerOptions) -> ServerOptions:
    """Fill in the options that a home has not chosen with those of the backup."""
    options = replace(
        own,
        worker=own.worker and saved.worker,
        listen=own.listen or saved.listen,
        advertise=own.advertise or saved.advertise,
    )
    # Without its files, the server uses the copy of the certificate that is in the database.
    if (
        own.tls_cert is None
        and saved.tls_cert
        and all(map(os.path.isfile, filter(None, (saved.tls_cert, saved.tls_key))))
    ):
        return replace(options, tls_cert=saved.tls_cert, tls_key=saved.tls_key)
    return options


def _next_job(saved: _Summary, later: _Summary | None, files: Path, chosen: int | None) -> int:
    """Return the id for the next job, which must be none that anyone has seen."""
    last = max(saved.counters.job, later.counters.job if later else 0)
    if chosen is not None and chosen <= last:
        raise BadInput(f"--next-id: the ids up to {last} have been used. Give a higher one. Nothing was changed.")
    if chosen or later:
        return chosen or last + 1
    # The output of a store whose database is damaged still shows roughly how far the ids had come.
    thousands = [int(path.name) for path in files.glob("output/*") if path.name.isdecimal()]
    return max(last, 1000 * max(thousands, default=0)) + ID_GAP + 1


def _read_store(own: Path, url: str | None) -> _Summary | None:
    """Summarise the store that is to be replaced. Return None if there is none, or if it cannot be read."""
    if url:
        return _read_postgresql(url)
    if ownership.has_sqlite(own):
        unless_damaged = suppress(TaskyardError, msgspec.DecodeError, *StoreFailure)
        with unless_damaged, closing(SqliteStore(own)) as store, store.reading() as db:
            return _Summary.of(db)
    return None


def _set_aside(folder: Path) -> Path | None:
    """Move what a store has in this folder into a new folder inside it. Return that, or None if there was nothing."""
    if not (found := [name for name in _PARTS if os.path.lexists(folder / name)]):
        return None
    aside = Path(tempfile.mkdtemp(prefix=time.strftime("replaced-%Y-%m-%d-"), dir=folder))
    for name in found:
        (folder / name).rename(aside / name)
    return aside


def _check_empty(url: str) -> None:
    """Refuse a PostgreSQL database that holds a store, since a restore deletes nothing."""
    from taskyard.store.backends import election
    from taskyard.store.backends.driver import Database

    database = Database(url)
    try:
        with closing(database.connect()) as db:
            is_empty = not election.has_store(db)
    except DatabaseError as error:
        raise TaskyardError(f"{database.explain(error)} To restore into SQLite, add --store sqlite.") from None
    if not is_empty:
        raise BadInput(
            f"the database {database} already holds a store, and a restore deletes nothing.\n"
            "Give --store the URL of an empty database, or give --store sqlite."
        )


def _read_postgresql(url: str) -> _Summary | None:
    """Summarise a store in PostgreSQL if it can be read. Refuse to go on while some server leads it."""
    from taskyard.store.backends import election
    from taskyard.store.backends.driver import Database

    with suppress(DatabaseError), closing((database := Database(url)).connect()) as db:
        if election.has_leader(db):
            raise TaskyardError(f"another server is using {database}. Stop every server first. Nothing was changed.")
        return _Summary.of(db)
    return None


def _move_into_postgresql(url: str, own: Path, files: Path) -> None:
    """Move the restored SQLite file into the empty database, before any other server can begin a new store there."""
    from taskyard.store.backends.election import Candidate

    with closing(Candidate(url, own, files)) as candidate:
        try:
            store = candidate.try_to_lead()
        except DatabaseError as error:
            raise TaskyardError(f"{candidate.database.explain(error)} Then run `taskyard server start`.") from None
    if store is None:
        raise TaskyardError(f"another server has begun to use {candidate.database}. Stop it, and restore again.")
    store.close()
