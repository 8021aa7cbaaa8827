"""Find the code that calls may import from the project, although a job's stored modules leave it out.

That is compiled modules, folders with no `__init__.py` that only a call imports, and the script if a module imports it.
"""

import ast
import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec, resolve_name
from pathlib import Path

from taskyard.inheritance import sources
from taskyard.pickling import pickler
from taskyard.pickling.basics import is_installed, own_modules

_COMPILED = (*EXTENSION_SUFFIXES, ".pyc")


def digests() -> list[bytes]:
    """Return a hash of each such file, in an order that is the same in each run."""
    by_modules = {
        name
        for module, path in pickler.users_modules().items()
        for name in _imports_in(sources.read(path), sys.modules[module].__package__)
    }
    by_script = {name for source in sources.script_source() for name in _imports_in(source, None)}
    files = {path for path in own_modules().values() if path.endswith(_COMPILED)}
    for top in {name.partition(".")[0] for name in by_modules | by_script} - {"taskyard", "__main__"}:
        files.update(map(os.path.realpath, _files_of(top)))
    script = sys.modules["__main__"]
    if isinstance(path := getattr(script, "__file__", None), str):
        files.discard(os.path.realpath(path))
        if (script.__spec__.name if script.__spec__ else Path(path).stem) in by_modules:
            files.add(path)
    return [_digest_of(file) for file in sorted(set(map(os.path.realpath, files)))]


@lru_cache(maxsize=1024)
def _imports_in(source: str, package: str | None) -> frozenset[str]:
    """Return the full names that the import statements of some source may import, also inside functions."""
    names: set[str] = set()
    for node in ast.walk(sources.parse(source)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # it is relative, and there is no such package
                module = resolve_name("." * node.level + (node.module or ""), package)
                names.update([module, *(f"{module}.{alias.name}" for alias in node.names)])
    return frozenset(names)


def _files_of(top: str) -> Iterator[str]:
    """Yield the code files of a top-level package or compiled module that is not installed. This imports nothing."""
    try:
        spec = find_spec(top)
    except (ImportError, ValueError):  # such as a mock in `sys.modules`
        return
    if spec and spec.origin and spec.origin.endswith(_COMPILED) and not is_installed(spec.origin):
        yield spec.origin
    for location in (spec and spec.submodule_search_locations) or ():
        if is_installed(location):
            continue
        for folder, inner, names in os.walk(location):
            inner[:] = [name for name in inner if name.isidentifier() and name != "__pycache__"]
            yield from (f"{folder}/{name}" for name in names if name.endswith((".py", *_COMPILED)))


def _digest_of(path: str) -> bytes:
    """Hash a file. One that cannot be read cannot be imported either."""
    with suppress(OSError), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
    return b""
