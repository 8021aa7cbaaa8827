"""Classify an error that came up while using the store, and word it for users."""

import errno
import sqlite3
from dataclasses import dataclass

from taskyard.model.errors import StandingBy, Unavailable
from taskyard.store.database import DatabaseError, DatabaseLost, StoreDamaged

RESTORE = "Restore a backup, or move the store's folder away to start afresh."
_FREE_DISK = "Free some disk, and try again. `taskyard prune` still works."
_CHECK_ACCESS = "Check that the store's folder is mounted, and that the server may write there."
_CHECK_DISK = "Check the health, the mount and the quota of the disk that holds the store."
_CHECK_MEMORY = "Free some memory on the server's machine."
_CHECK_CONNECTION = "Check that PostgreSQL runs and has a connection to spare, and check --store."
_CHECK_POSTGRESQL = "PostgreSQL's log has the details."

_BY_ERRNO = {
    errno.ENOSPC: _FREE_DISK,
    errno.EDQUOT: _FREE_DISK,
    errno.EMFILE: "Start the server with a higher limit on open files (`ulimit -n`).",
    errno.ENFILE: "Raise the machine's limit on open files (fs.file-max).",
    errno.EFBIG: "Start the server with a higher limit on file size (`ulimit -f`).",
    errno.ENOMEM: _CHECK_MEMORY,
    errno.EIO: _CHECK_DISK,
}
# SQLite's other result codes, and PostgreSQL's other states, mean that a statement or its data is wrong.
_BY_SQLITE_CODE = {
    sqlite3.SQLITE_FULL: _FREE_DISK,
    sqlite3.SQLITE_IOERR: _CHECK_DISK,
    sqlite3.SQLITE_PROTOCOL: _CHECK_DISK,
    sqlite3.SQLITE_NOLFS: _CHECK_DISK,
    sqlite3.SQLITE_BUSY: "Stop the other program that has the database open.",
    sqlite3.SQLITE_CANTOPEN: "Check that the server may write to the store's folder, and its limit on open files.",
    sqlite3.SQLITE_PERM: _CHECK_ACCESS,
    sqlite3.SQLITE_READONLY: _CHECK_ACCESS,
    sqlite3.SQLITE_NOMEM: _CHECK_MEMORY,
    sqlite3.SQLITE_CORRUPT: RESTORE,
    sqlite3.SQLITE_NOTADB: RESTORE,
}
_BY_SQLSTATE = {  # a whole state, or its class
    "53100": "Free some disk on PostgreSQL's machine.",
    "53300": "Raise the connection limit of the role, the database or PostgreSQL itself.",
    "25006": "The database is read-only. Make it writable, or name the primary in --store.",
    "42501": "Give --store a role that owns it.",
    "XX001": "The database is damaged. Restore a backup.",
    "XX002": "An index of the database is damaged. Run REINDEX, or restore a backup.",
    **dict.fromkeys(("08", "40", "53", "55", "57", "58", "72", "F0", "XX"), _CHECK_POSTGRESQL),
}


@dataclass(frozen=True)
class Diagnosis:
    """What went wrong, and what a user can do about it."""

    cause: str
    remedy: str
    # The same work would fail again. Otherwise the disk or the database is at fault, and no job is.
    is_bug: bool = False
    is_disconnected: bool = False  # the connection to PostgreSQL is lost, so this server no longer leads

    def refusal(self, action: str = "save anything") -> Unavailable:
        """Return the error to give a client. `action` completes the sentence "the server cannot ..."."""
        if self.is_disconnected:
            return StandingBy(f"the server has lost its connection to the database: {self.cause}.")
        if self.is_bug:
            return Unavailable(f"the server met an internal error ({self.cause}). Its log has the details.")
        return Unavailable(f"the server cannot {action}: {self.cause}.\n{self.remedy}")


def diagnose(error: BaseException) -> Diagnosis:
    """Classify any exception as a fault of the disk or the database, which can pass, or as a bug."""
    match error:
        case DatabaseLost():
            return Diagnosis(str(error), _CHECK_CONNECTION, is_disconnected=True)
        case StoreDamaged():
            return Diagnosis(str(error), error.remedy)
        case OSError():
            place = f" ({error.filename})" if error.filename else ""
            return Diagnosis(f"{error.strerror or error}{place}", _BY_ERRNO.get(error.errno or 0, _CHECK_ACCESS))
        case sqlite3.Error():
            code = getattr(error, "sqlite_errorcode", 0)  # absent when Python's module itself objects
            remedy = _BY_SQLITE_CODE.get(code & 0xFF)
            cause = f"its database is damaged ({error})" if remedy == RESTORE else str(error)
        case DatabaseError():
            remedy, cause = _BY_SQLSTATE.get(error.sqlstate) or _BY_SQLSTATE.get(error.sqlstate[:2]), str(error)
        case _:
            remedy, cause = None, ""
    if remedy:
        return Diagnosis(cause, remedy)
    # The message of a bug may quote a job's data, so only the log gets it.
    return Diagnosis(type(error).__name__, "This is a bug in Taskyard. Please report it.", is_bug=True)
