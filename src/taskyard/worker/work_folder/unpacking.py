"""Build the folders that hold a job's code. This runs in a keeper's child, as the task's account."""

import marshal
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby

from taskyard.model.code import packs
from taskyard.model.code.bodies import Pieces
from taskyard.model.code.packs import Kind, PackedFile
from taskyard.model.code.record import Code, Project
from taskyard.model.errors import TaskyardError
from taskyard.model.text import from_bytes, printable
from taskyard.transport import pieces
from taskyard.worker.preparation.cache import Cache
from taskyard.worker.work_folder import layout, links
from taskyard.worker.work_folder.layout import Known, Ledger
from taskyard.worker.work_folder.owner_api import OwnerApi

_KEPT_BYTES = 512 * 1024 * 1024  # of downloaded pieces
_PIECES = Cache("pieces", _KEPT_BYTES, max_entries=1)  # only its folder is used; pieces are plain files
with open(os.path.join(os.path.dirname(__file__), "sitecustomize.py"), "rb") as _file:
    _SITE_MODULE = _file.read()  # now, since the account may not be able to read it


def _pieces(names: list[str]) -> list[bytes]:
    """Return these pieces, downloading only those that this account has not used lately."""
    _PIECES.create()
    found = {}
    for name in names:
        with suppress(FileNotFoundError), open(_PIECES.path(name), "rb") as file:
            if packs.name_of(piece := file.read()) == name:
                found[name] = piece
                os.utime(file.fileno())
    if wanted := [name for name in dict.fromkeys(names) if name not in found]:
        api = OwnerApi(os.environ["TASKYARD_SERVER"], _PIECES.path(".."))
        ask = partial(api.call, "POST", f"/jobs/{os.environ['TASKYARD_JOB_ID']}/pieces", Pieces)
        for name, piece in zip(wanted, pieces.download(wanted, ask), strict=True):
            found[name] = piece
            with open(_PIECES.path(name), "wb") as file:  # whoever reads it meanwhile finds the wrong checksum
                file.write(piece)
        _trim_pieces()
    return [found[name] for name in names]


def _trim_pieces() -> None:
    """Delete the least recently used pieces, down to the bound."""
    with suppress(FileNotFoundError):  # another process is doing the same
        kept_bytes = 0
        for entry in sorted(os.scandir(_PIECES.path("")), key=lambda each: -each.stat().st_mtime):
            if (kept_bytes := kept_bytes + entry.stat().st_blocks * 512) > _KEPT_BYTES:
                os.unlink(entry.path)


def _files_of(snapshot: str) -> Iterator[PackedFile]:
    """Yield the files of a snapshot, each with its parts joined."""
    (whole,) = _pieces([snapshot])
    parts = (file for pack in _pieces(packs.packs_in(whole)) for file in packs.files_in(pack))
    for path, group in groupby(parts, key=lambda file: file.path):
        same = list(group)
        yield PackedFile(path, same[0].kind, b"".join(part.content for part in same))


def build_modules(snapshot: str, folder: str) -> None:
    """Write a program's modules in the form that `inheritance/frozen.py` reads."""
    index = {}
    with open(f"{folder}/sources", "wb") as sources:
        for file in _files_of(snapshot):
            index[os.fsdecode(b"/" + file.path)] = sources.tell(), len(file.content)
            sources.write(file.content)
    with open(f"{folder}/index", "wb") as written:
        marshal.dump(index, written)


def build_tree(code: Code, project: Project, folder: str, *, shared_files: bool) -> None:
    """Unpack a project's snapshot into a work folder."""
    if project.snapshot is None:
        raise TaskyardError(
            "the project was too large to be stored without need, and no worker needed it when the job was submitted."
            " Submit the job again, or run `taskyard retry`"
        )
    if shared_files and not os.path.isdir(project.root):
        raise TaskyardError(
            f"{printable(from_bytes(project.root))} does not exist here. If the worker does not have your files,"
            " start it with --no-shared-files"
        )
    tree, ledger = layout.tree_of(folder), Ledger(os.urandom(8).hex(), {}, set())
    make_folder = partial(_make_folder, tree, ledger.folders)
    make_folder(os.path.join(project.root, project.subfolder).rstrip(b"/"))
    targets = {}
    for file in _files_of(project.snapshot):
        path = project.root + b"/" + file.path
        make_folder(path.rpartition(b"/")[0])
        if file.kind is Kind.LINK:
            targets[path] = file.content
        else:
            ledger.files[path] = _write(tree + path, file)
    own = {*ledger.files, *targets, *(each for each in ledger.folders if len(each) >= len(project.root))}
    for path, target in targets.items():  # last, so that no file is written through one
        is_inward = os.path.normpath(target) in own  # a full path, which would lead to the real, edited file
        with suppress(FileExistsError):
            os.symlink(os.path.relpath(target, os.path.dirname(path)) if is_inward else target, tree + path)
            ledger.files[path] = Known(layout.mark_of(os.lstat(tree + path)), zlib.crc32(target))
    _finish(code, project, folder, ledger, shared_files=shared_files)


def _make_folder(tree: bytes, made: set[bytes], path: bytes) -> None:
    """Create a folder of the tree with its parents, and add them to `made`. The tree's own top is the empty path."""
    if path not in made:
        if path:
            _make_folder(tree, made, path.rpartition(b"/")[0])
        os.mkdir(tree + path)
        made.add(path)


def _write(path: bytes, file: PackedFile) -> Known:
    """Create one file of a snapshot, and return what the ledger is to have of it."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if file.kind is Kind.EXECUTABLE else 0o666)
    try:  # with no file object, which would double the time for a small file
        written = 0
        while written < len(file.content):
            written += os.write(descriptor, file.content[written:])
        return Known(layout.mark_of(os.fstat(descriptor)), zlib.crc32(file.content))
    finally:
        os.close(descriptor)


def copy_tree(code: Code, project: Project, base: str, folder: str, *, shared_files: bool) -> None:
    """Fill a work folder from one in which --setup has run.

    Large files that the setup has made are linked and not copied, since they may be whole data sets.
    """
    source, tree, before = layout.tree_of(base), layout.tree_of(folder), layout.read_ledger(base)
    ledger = Ledger(os.urandom(8).hex(), {}, set())
    waiting = [b""]
    while waiting:
        _make_folder(tree, ledger.folders, parent := waiting.pop())
        for entry in list(os.scandir(source + parent)):
            path = parent + b"/" + entry.name
            if entry.is_dir(follow_symlinks=False):
                waiting.append(path)
                continue
            if entry.is_symlink() and os.readlink(entry.path) == path:
                continue
            if path not in before.files and entry.is_file(follow_symlinks=False) and entry.stat().st_size > 2**20:
                os.link(entry.path, tree + path)
            elif entry.is_symlink() or entry.is_file():
                shutil.copy2(entry.path, tree + path, follow_symlinks=False)
            else:
                continue
            checksum = before.files[path].checksum if path in before.files else None
            ledger.files[path] = Known(layout.mark_of(os.lstat(tree + path)), checksum)
    _finish(code, project, folder, ledger, shared_files=shared_files)


def _finish(code: Code, project: Project, folder: str, ledger: Ledger, *, shared_files: bool) -> None:
    """Write a work folder's own files, and link the real directory's other entries into its tree."""
    os.mkdir(f"{folder}/site")
    with open(f"{folder}/site/sitecustomize.py", "wb") as file:
        file.write(_SITE_MODULE)
    with open(f"{folder}/site/root", "wb") as file:
        file.write(project.root)
    layout.write(folder, "code", code)
    layout.write(folder, "ledger", ledger)
    layout.write(folder, "folders", sorted(ledger.folders))
    if shared_files:
        links.Links(folder, project.root).refresh()
