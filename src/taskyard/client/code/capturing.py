"""Record the code of a job that is about to be submitted or retried, and send the server what it lacks of it."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from taskyard.client.code import projects
from taskyard.client.code.projects import ProjectState
from taskyard.client.code.snapshots import FilesChanged, Snapshot
from taskyard.client.connection import Connection
from taskyard.model.code import packs
from taskyard.model.code.bodies import MissingPieces, PieceNames, batches
from taskyard.model.code.record import Code, JobCode, Project
from taskyard.model.command.spec import JobSpec
from taskyard.model.errors import BadInput, NotFound, TaskyardError, TooLarge
from taskyard.model.text import from_bytes, printable, to_bytes
from taskyard.system import git
from taskyard.system.git_root import find_root
from taskyard.system.home import Home

if TYPE_CHECKING:
    from taskyard.client.code.modules import Modules

T = TypeVar("T")
_TRIES = 3


class Capture:
    """A job's code as it was at one moment. Making it needs no server."""

    def __init__(self, cwd: bytes, home: Home, *, pinned: bool, travels: bool) -> None:
        self._cwd, self._home, self._pinned, self._travels = cwd, home, pinned, travels or pinned
        self._take_modules: Callable[[ProjectState | None], Modules] | None = None  # for a job of Python calls
        self.modules: Modules | None = None
        self._state: ProjectState | None = None  # None outside a git work tree
        self._snapshot: Snapshot | None = None
        self.taken_at = 0.0  # in Unix seconds
        self.may_have_work_folder = False  # known once it is sent: some worker may run its snapshot

    def take(self, take_modules: "Callable[[ProjectState | None], Modules] | None" = None) -> "Capture":
        """Read the project, and with `take_modules` the program's modules too. Return this capture."""
        self.taken_at, self._state, self._snapshot = time.time(), None, None
        self._take_modules = take_modules or self._take_modules
        try:
            if (root := find_root(self._cwd)) is None or not os.path.isdir(self._cwd):
                raise git.GitFailed(f"{printable(from_bytes(self._cwd))} is not in one, other than a home folder")
            self._state = projects.state_of(root, self._home, insist=self._pinned)
        except git.GitFailed as error:
            if self._pinned:
                raise BadInput(f"--snapshot takes the files of a git work tree, and {error}.") from None
        if self._state and self._pinned:
            self._snapshot = self._state.snapshot("or leave out --snapshot")
        elif self._state and self._travels and self._state.is_small:
            with suppress(BadInput):  # for a file that cannot be read, which matters only if a worker needs it
                self._snapshot = self._state.snapshot("")
        self.modules = self._take_modules(self._state) if self._take_modules else None
        return self

    def submit(self, connection: Connection, request: Callable[[Code | None], T]) -> T:
        """Send the pieces that the server lacks, and then make the `request` that names them.

        That is done again if a file was edited before it was read, or if a piece was pruned before it was named.
        """
        for _ in range(_TRIES - 1):
            try:
                return request(self.send(connection))
            except FilesChanged:
                self._take_again()
            except NotFound:
                if not self._pieces():
                    raise
        return request(self.send(connection))

    def _take_again(self) -> None:
        from taskyard.client.code import modules

        projects.forget()
        modules.forget()
        self.take()

    def send(self, connection: Connection) -> Code | None:
        """Send the pieces that the server lacks, and return the record that names them. None if there is no code."""
        state, snapshot = self._state, self._snapshot
        if not (state or (self.modules and self.modules.snapshot)):
            return None
        answer = connection.call("POST", "/pieces/missing", MissingPieces, PieceNames(list(self._pieces())))
        if state and self._travels and not snapshot and answer.needs_snapshots:
            self._snapshot = state.snapshot("or use --no-snapshot, so that workers without your files get none")
            return self.send(connection)
        try:
            self._upload(connection, answer.names)
        except TooLarge:  # the server's disk is nearly full, which must not stop a job that runs in place
            if self._pinned or answer.needs_snapshots or not snapshot:
                raise
            self._snapshot = None
            return self.send(connection)
        for each in self._snapshots():
            each.save_memo()
        if state and snapshot and not state.is_small:
            snapshot.drop_content()
        self.may_have_work_folder = bool(snapshot) and (answer.needs_snapshots or self._pinned)
        return self._record()

    def resend(self, connection: Connection) -> None:
        """Send the pieces that the server no longer has, as after a failover to a server with other files.

        If that cannot be done, the tasks that need a missing piece fail and say so, and the others are not held up.
        """
        with suppress(TaskyardError):
            if names := list(self._pieces()):
                answer = connection.call("POST", "/pieces/missing", MissingPieces, PieceNames(names), waiting=True)
                self._upload(connection, answer.names)

    def checksums(self) -> bytes:
        """Return what tells a context's replica whether its modules differ from this job's."""
        from taskyard.inheritance.frozen import checksums

        try:
            return checksums(self.taken_at, self.modules.sources()) if self.modules else b""
        except FilesChanged:
            self._take_again()
            return self.checksums()

    def _snapshots(self) -> Iterator[Snapshot]:
        return filter(None, [self._snapshot, self.modules.snapshot if self.modules else None])

    def _pieces(self) -> dict[str, Snapshot | bytes]:
        """Return, by name, each piece or the snapshot that has it."""
        pieces: dict[str, Snapshot | bytes] = {name: each for each in self._snapshots() for name in each.names()}
        if self._state and self._state.patch:
            pieces[packs.name_of(self._state.patch)] = self._state.patch
        return pieces

    def _upload(self, connection: Connection, names: list[str]) -> None:
        found = self._pieces() if names else {}
        content = (source if isinstance(source := found[name], bytes) else source.piece(name) for name in names)
        for batch in batches(content):
            connection.call("PUT", "/pieces", type(None), batch)

    def _record(self) -> Code:
        modules = self.modules.snapshot if self.modules else None
        return Code(
            taken_at=self.taken_at,
            project=self._project(self._state) if self._state else None,
            modules=modules.name if modules else None,
            module_path=self.modules.path if self.modules and modules else [],
        )

    def _project(self, state: ProjectState) -> Project:
        """Describe the project. Its top folder is named as the job's directory names it, links and all."""
        root = state.tree.root
        subfolder = os.path.realpath(self._cwd)[len(root) + 1 :]
        named = os.path.normpath(self._cwd).removesuffix(b"/" + subfolder)
        return Project(
            root=named if os.path.realpath(named) == root else root,
            subfolder=subfolder,
            commit=state.tree.commit,
            dirty=state.is_dirty,
            version=state.version,
            untracked_sources=state.sources,
            diff=packs.name_of(state.patch) if state.patch else None,
            snapshot=self._snapshot.name if self._snapshot else None,
            is_pinned=self._pinned,
            travels=self._travels,
        )


def capture(spec: JobSpec, home: Home, *, with_modules: bool) -> Capture:
    """Record the code of a job that is about to be submitted."""
    travels = spec.snapshot is None and not spec.cwd_given
    taken = Capture(to_bytes(spec.cwd), home, pinned=bool(spec.snapshot), travels=travels)
    if not with_modules or spec.snapshot is False:
        return taken.take()
    from taskyard.client.code import modules

    return taken.take(lambda project: modules.of_program(project, home))


def present_code(job: JobCode, connection: Connection) -> JobCode | None:
    """Record a job's code and requirements anew, from the same place and in the same way, and send it.

    Return None if that place is not on this machine.
    """
    home, old, project, environment = connection.home, job.code, job.code.project, None
    cwd = os.path.join(project.root, project.subfolder) if project else b"/"
    if not (os.path.isdir(cwd) and find_root(cwd) if project else any(map(os.path.isdir, old.module_path))):
        return None
    taken = Capture(cwd, home, pinned=bool(project and project.is_pinned), travels=bool(project and project.travels))
    if old.modules:
        from taskyard.client.code.modules import Modules

        taken.take(lambda state: Modules(old.module_path, set(), state, home))
    else:
        taken.take()
    if project and (wanted := job.environment):
        from taskyard.client.submission.requirements import read_environment

        file = os.path.normpath(os.path.join(os.fsdecode(cwd), wanted.folder, wanted.file))
        environment = read_environment(file, os.fsdecode(cwd), wanted.python if old.modules else "")
    return taken.submit(connection, lambda code: JobCode(job.job, code, environment) if code else None)
