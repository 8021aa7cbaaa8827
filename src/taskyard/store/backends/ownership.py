"""Track which store a folder's files belong to, so that changing --store or --files neither hides nor mixes data.

A folder that a PostgreSQL store has used holds a file with that store's id. Throughout, `home` is the store folder in a
server's home, and `files` is the folder of --files.
"""

import shlex
import uuid
from collections.abc import Collection
from contextlib import closing
from pathlib import Path

from taskyard.model.errors import BadInput
from taskyard.store.backends.sqlite import DATABASE_NAME, SqliteStore
from taskyard.store.database import make_folder, sync_path

ID_FILE = "postgresql"
FILE_FOLDERS = ("output", "blobs", "code", "input")


def open_sqlite(home: Path) -> SqliteStore:
    """Open the home's SQLite store. Refuse to start an empty one if its jobs are in PostgreSQL."""
    if (home / ID_FILE).exists() and not (home / DATABASE_NAME).exists():
        raise BadInput(
            "this home's jobs are in PostgreSQL, and SQLite would start with none. Give --store its URL.\n"
            f"To bring them here, first run `taskyard server backup {shlex.quote(str(home / DATABASE_NAME))}`."
        )
    store = SqliteStore(home)
    (home / ID_FILE).unlink(missing_ok=True)
    return store


def has_sqlite(home: Path) -> bool:
    """Return whether the home's store folder holds a SQLite database."""
    return (home / DATABASE_NAME).exists()


def check_no_jobs_in_sqlite(home: Path, database: str) -> None:
    """Refuse to use an existing PostgreSQL store if that would hide jobs in the home's SQLite store."""
    if not has_sqlite(home):
        return
    with closing(SqliteStore(home)) as store, store.reading() as db:
        if db.execute("SELECT 1 FROM jobs").fetchone():
            raise BadInput(
                f"{store.path} holds jobs, and {database} holds another store. The two cannot be merged.\n"
                "Name an empty database to move these jobs into it, or set TASKYARD_HOME to a new folder."
            )


def check_folders(home: Path, files: Path, ids: Collection[str | None], database: str) -> None:
    """Refuse folders that belong to a store with none of these ids, or a --files that would hide the home's files."""
    for folder, remedy in ((home, "set TASKYARD_HOME to a new folder"), (files, "give --files another folder")):
        if (folder / ID_FILE).exists() and (folder / ID_FILE).read_text() not in ids:
            raise BadInput(
                f"{folder} belongs to another store than the one in {database}.\nCheck --store, or {remedy}."
            )
    if not (files.exists() and home.exists() and files.samefile(home)):
        for left in (home / name for name in FILE_FOLDERS if any(path.is_file() for path in (home / name).rglob("*"))):
            source, target = shlex.quote(str(left)), shlex.quote(str(files))
            move = f"mkdir -p {target} && cp -a {source} {target} && rm -r {source}"
            raise BadInput(f"--files would hide what is in {left}. Move that first:\n{move}")


def mark_folders(home: Path, files: Path, store_id: str) -> None:
    """Record the store's id in both folders, and set aside the home's SQLite database if there is one."""
    for folder in (home, files):
        make_folder(folder)
        if not (folder / ID_FILE).exists() or (folder / ID_FILE).read_text() != store_id:
            new = folder / f"{ID_FILE}.{uuid.uuid4().hex}"  # another server may be doing the same
            new.write_text(store_id)
            sync_path(new)
            new.replace(folder / ID_FILE)
    if has_sqlite(home):
        (home / DATABASE_NAME).replace(home / f"{DATABASE_NAME}.old")
        (home / "spare").unlink(missing_ok=True)
    sync_path(home)
