"""The bodies for the server's settings, backups and status."""

import msgspec

from taskyard.model.api.base import Request
from taskyard.model.configuration.settings import Value


class SettingsChange(Request):
    """A request to change settings."""

    values: dict[str, Value]  # null restores a default


class Backup(Request):
    """A request to copy the database to a new SQLite file, or everything to a new folder."""

    path: str  # on the server's machine
    everything: bool = False


class BackupMade(msgspec.Struct, kw_only=True):
    """What a backup of everything holds."""

    jobs: int
    size: int  # in bytes
    missing_files: int  # how many files the store itself had lost, wholly or in part


class DiskUse(msgspec.Struct, kw_only=True):
    """The bytes that the server's store takes, and those that are free on the disk of its files."""

    database: int
    output: int  # with piped input that has not been read yet
    values: int  # the large arguments and results of Python calls
    code: int  # snapshots, and the files that came back from other machines
    free: int

    @property
    def total(self) -> int:
        return self.database + self.output + self.values + self.code


class ServerStatus(msgspec.Struct, kw_only=True):
    """Whether the server runs, and if so where and in what condition."""

    running: bool
    pid: int | None = None
    leader: bool = False  # false for a standby
    version: str | None = None
    socket: str | None = None
    ready: bool = False  # its automatic worker, if it keeps one, has attached
    problem: str | None = None
    disk: DiskUse | None = None  # `server status` fills it in for an admin
