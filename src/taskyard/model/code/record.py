"""The record of a job's code, which the submitter makes and the job's workers act on."""

from typing import Annotated

import msgspec

from taskyard.model.command.environment import Environment
from taskyard.model.command.python_spec import BlobName
from taskyard.model.resources import Finite

Version = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]  # identifies the content of a project's source files
Path = Annotated[bytes, msgspec.Meta(max_length=4096)]
Source = tuple[Version, bool]  # what an attempt started on, and whether that was a snapshot

MOST_UNTRACKED_SOURCES = 200
MOST_MODULE_FOLDERS = 200
WORK_FOLDER_VARIABLE = "TASKYARD_WORK_FOLDER"  # the folder that holds a task's copy of its project
# For a runner, in lines: the folder of its stored modules, when they were taken, and folders to add to `sys.path`.
MODULES_VARIABLE = "TASKYARD_MODULES"


class Project(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The git work tree that a job was submitted from, as it was then."""

    root: Path  # its top folder, on the submitter's machine
    subfolder: Path = b""  # the job's directory, relative to `root`
    commit: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{40,64}$")] | None = None  # None before the first commit
    dirty: bool = False  # it had uncommitted changes, or untracked files that git does not ignore
    version: Version
    # The untracked files that count towards `version`, as all tracked ones do.
    untracked_sources: Annotated[list[Path], msgspec.Meta(max_length=MOST_UNTRACKED_SOURCES)] = []
    diff: BlobName | None = None  # the piece that holds the uncommitted changes
    snapshot: BlobName | None = None  # None if none was asked for, or if it was large and no worker needed it
    is_pinned: bool = False  # --snapshot: every worker runs the snapshot
    travels: bool = False  # a worker without the submitter's files runs the snapshot


class Code(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """What a job knows of its code. The pieces that it names must have been sent to `PUT /pieces`."""

    taken_at: Finite = 0.0  # by the submitter's clock
    project: Project | None = None  # None outside a git work tree
    modules: BlobName | None = None  # for Python calls: a snapshot of the program's own modules, by their full paths
    # The folders from which those are imported.
    module_path: Annotated[list[Path], msgspec.Meta(max_length=MOST_MODULE_FOLDERS)] = []

    def snapshots(self) -> list[str]:
        """Return the names of the snapshots that it refers to."""
        return list(filter(None, [self.project.snapshot if self.project else None, self.modules]))


class JobCode(msgspec.Struct, forbid_unknown_fields=True):
    """The code of one job."""

    job: Annotated[int, msgspec.Meta(ge=1, le=2**62)]
    code: Code
    environment: Environment | None = None  # of its --requirements; the server leaves out the files


class VersionView(msgspec.Struct, kw_only=True):
    """One version of the source, and the tasks that have started on it."""

    version: str
    as_submitted: bool  # it is the version that the job has recorded
    tasks: str  # their indexes, such as 0-4,7; cut short with ... if there are very many
    count: int  # of those tasks


class CodeView(msgspec.Struct, kw_only=True):
    """The code of a job that was submitted from a git work tree."""

    root: str  # the top folder of that tree
    commit: str | None  # None before the first commit
    dirty: bool  # there were uncommitted changes
    snapshot: bool  # it was submitted with --snapshot, or some attempt has run a snapshot
    versions: int  # how many versions of the source its attempts have started on
    by_version: list[VersionView]  # the first 100 of those, in the order in which they were met
    files: int  # how many files its tasks have sent back


def is_inside(path: bytes) -> bool:
    """Return whether a path is a plain relative one, which names something below the folder that it starts from."""
    return b"\0" not in path and {b"", b".", b".."}.isdisjoint(path.split(b"/"))
