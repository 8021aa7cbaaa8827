"""Describe a work tree's uncommitted changes: which untracked files are source, and a patch of all that differs."""

import os
import re
import stat
from contextlib import suppress

from taskyard.model.code.record import MOST_UNTRACKED_SOURCES
from taskyard.model.text import from_bytes, printable
from taskyard.model.units import format_size
from taskyard.system.git import Git, WorkTree

MAX_DIFF_BYTES = 1024 * 1024  # of the patch; the rest is left out
# Untracked files of other kinds are mostly what tasks have written, which is no new version of the source.
_SOURCE_SUFFIXES = frozenset(
    b"py pyx sh bash r jl m lua pl rb js ts go rs java scala c cc cpp cu h hpp cuh f f90 sql smk nf stan"
    b" yaml yml toml cfg ini gin".split()
)
_MOST_NEW_FILES = 200  # whose content goes into the patch
_NEW_FILE_BYTES = 64 * 1024  # the most for one that is not source
_MOST_NAMED = 50
# The part of a patch for a binary file, which has no hunk. With one, `git apply` refuses the whole patch.
_BINARY_PART = rb"(?m)^diff --git (.*)\n(?:(?:old|new|deleted|index) .*\n)+Binary files .*\n"


def untracked_sources(tree: WorkTree) -> list[bytes]:
    """Return the untracked files that are programs or configuration. If there are many, those nearest the top."""
    found = [path for path in tree.untracked if path.rpartition(b".")[2].lower() in _SOURCE_SUFFIXES]
    return sorted(found, key=lambda path: (path.count(b"/"), path))[:MOST_UNTRACKED_SOURCES]


def start_diff(tree: WorkTree) -> Git:
    """Start the git command that prints the changes to tracked files, whatever the user's settings for `git diff`."""
    large_as_binary = "-c", f"core.bigFileThreshold={MAX_DIFF_BYTES}"
    return Git(tree.root, *large_as_binary, "diff-index", "--patch", "--submodule=diff", tree.commit or "HEAD", "--")


def patch_of(tree: WorkTree, tracked_changes: bytes, sources: list[bytes]) -> bytes:
    """Return the changes to tracked files, followed by the untracked files. Lines at the top say what is left out."""
    notes, parts = [], [tracked_changes]
    if len(tracked_changes) > MAX_DIFF_BYTES:
        parts = [tracked_changes[: tracked_changes.rfind(b"\ndiff --git ", 0, MAX_DIFF_BYTES) + 1]]
        notes.append(f"# The changes are past the limit of {format_size(MAX_DIFF_BYTES)}, so later files are left out.")
    if binary := re.findall(_BINARY_PART, parts[0]):
        parts = [re.sub(_BINARY_PART, b"", parts[0])]
        names = (printable(from_bytes(both[: len(both) // 2].replace(b"a/", b"", 1))) for both in binary[:_MOST_NAMED])
        notes += [f"# Binary or large, and not shown: {name}" for name in names]
        if len(binary) > _MOST_NAMED:
            notes.append(f"# {len(binary) - _MOST_NAMED:,} more such files have changed.")
    new = list(dict.fromkeys([*sources, *([] if tree.commit else tree.tracked), *tree.untracked]))
    left, left_out = MAX_DIFF_BYTES - len(parts[0]), []
    for path in new[:_MOST_NEW_FILES]:
        if part := _new_file(tree.root, path, left if path in sources else min(left, _NEW_FILE_BYTES)):
            parts.append(part)
            left -= len(part)
        else:
            left_out.append(path)
    left_out += new[_MOST_NEW_FILES:]
    notes += [f"# Untracked, and not shown: {printable(from_bytes(path))}" for path in left_out[:_MOST_NAMED]]
    if len(left_out) > _MOST_NAMED:
        notes.append(f"# {len(left_out) - _MOST_NAMED:,} more untracked files are not shown.")
    return "".join(f"{note}\n" for note in notes).encode() + b"".join(parts)


def _new_file(root: bytes, path: bytes, most_bytes: int) -> bytes | None:
    """Return the patch that creates a text file. None if it is too large or binary, or if git would quote its name."""
    with suppress(OSError):
        status = os.lstat(root + b"/" + path)
        is_plain_name = from_bytes(path).isprintable() and b'"' not in path and b"\\" not in path
        if not (stat.S_ISREG(status.st_mode) and status.st_size <= most_bytes and is_plain_name):
            return None
        with open(root + b"/" + path, "rb") as file:
            content = file.read(most_bytes)
        if b"\0" in content:
            return None
        mode = b"100755" if status.st_mode & 0o100 else b"100644"
        patch = b"diff --git a/%s b/%s\nnew file mode %s\n" % (path, path, mode)
        if content:
            lines = content.removesuffix(b"\n").split(b"\n")
            patch += b"--- /dev/null\n+++ b/%s%s\n@@ -0,0 +1,%d @@\n" % (path, b"\t" * (b" " in path), len(lines))
            patch += b"".join(b"+%s\n" % line for line in lines)
            patch += b"" if content.endswith(b"\n") else b"\\ No newline at end of file\n"
        return patch
    return None
