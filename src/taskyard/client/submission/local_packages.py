"""Identify the packages that requirements install from local paths, so that a change builds a new environment."""

import hashlib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from taskyard.system import git

_METADATA = ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt")  # where a package lists what it needs
_BUILD_PRODUCTS = re.compile(rb"^(build|dist)/|(^|/)(__pycache__|[^/]*\.egg-info|\.[^/]*)/")
_PATH_LINE = re.compile(
    r"""^[ \t]*(?P<editable>-e[ \t]*|--editable[ \t=]+)?(?:[\w.\[\],-]+[ \t]*@[ \t]*)?["']?"""
    r"""(?P<url>file:(?://)?)?(?P<path>[^-#\s][^\[;#"'\r\n]*)""",
    re.MULTILINE,
)


def local_digest(folder: str, texts: Mapping[str, str]) -> str:
    """Return a digest of the local packages that these files of `folder` name, or nothing if there are none.

    An editable package is imported from the job's code, so only its place and its metadata count.
    """
    states: list[object] = []
    for path, is_editable in sorted(set(_local_paths(texts))):
        full = Path(folder, path)
        if is_editable:
            states += [os.path.abspath(full), *(_content(full / name) for name in _METADATA)]
        else:
            states += map(_stamp, _files_in(os.fsencode(full)))
    return hashlib.sha256(ascii(states).encode()).hexdigest() if states else ""


def _local_paths(texts: Mapping[str, str]) -> Iterator[tuple[str, bool]]:
    """Yield the path of each local package that may be installed, and whether it is editable."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # uv says what is wrong with such a file
        if "uv.lock" in texts:  # it lists what its editable packages need, and those are not installed
            for kind_and_path in re.findall(r"(?m)^source = \{ (?:directory|path) = .*", texts["uv.lock"]):
                yield from ((path, False) for path in tomllib.loads(kind_and_path)["source"].values())
        elif "pyproject.toml" in texts:
            project = tomllib.loads(texts["pyproject.toml"])
            yield from _paths_in_list("\n".join(project.get("project", {}).get("dependencies", [])))
            for sources in project["tool"]["uv"]["sources"].values():
                for source in sources if isinstance(sources, list) else [sources]:
                    if "path" in source:
                        yield source["path"], bool(source.get("editable"))
        else:
            yield from _paths_in_list("\n".join(text for name, text in texts.items() if name != "uv.toml"))


def _paths_in_list(text: str) -> Iterator[tuple[str, bool]]:
    """Yield the local packages of a requirements file. A bare word is a name, even if a folder has that name."""
    for line in _PATH_LINE.finditer(text):
        path = unquote(line["path"].strip()) if line["url"] else line["path"].strip()
        is_path = line["editable"] or line["url"] or path.startswith(".") or "/" in path
        if "://" not in path and (is_path or path.endswith((".whl", ".tar.gz", ".zip"))):
            yield path, bool(line["editable"])


def _files_in(path: bytes) -> list[bytes]:
    """Return the files of a package's folder, without those that git ignores or a build writes.

    If `path` is an archive and not a folder, return just that.
    """
    if not os.path.isdir(path):
        return [path]
    names: list[bytes] = []
    with suppress(git.GitFailed), git.Git(path, "ls-files", "-coz", "--exclude-standard") as listing:
        names = listing.output().split(b"\0")[:-1]
    if not names:  # it is ignored, or in no work tree
        names = [os.path.relpath(top + b"/" + name, path) for top, _, files in os.walk(path) for name in files]
    return sorted(path + b"/" + name for name in names if not _BUILD_PRODUCTS.search(name))


def _stamp(path: bytes) -> tuple[bytes, int, int] | None:
    with suppress(OSError, ValueError):
        return path, (status := os.stat(path)).st_size, status.st_mtime_ns
    return None


def _content(path: Path) -> bytes | None:
    with suppress(OSError, ValueError):
        return path.read_bytes()
    return None
