"""Make Python import a project from its snapshot, where an editable install points to the project's real directory.

A copy of this file is first on each task's PYTHONPATH. It runs under the task's own interpreter, so it uses only the
standard library, and syntax that old releases know.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any


class _Snapshot:
    """The project's real directory, and its copy in the work folder."""

    def __init__(self, site: str) -> None:
        with open(os.path.join(site, "root"), "rb") as file:
            root = os.fsdecode(file.read())
        self._copy = os.path.join(os.path.dirname(site), "tree") + root
        self._root = os.path.realpath(root)

    def in_snapshot(self, path: str) -> str:
        """Return the snapshot's own copy of a file or folder, or the path itself if it has none."""
        real = os.path.realpath(path)
        if os.path.isabs(path) and (real + "/").startswith(self._root + "/"):
            copy = self._copy + real[len(self._root) :]
            if os.path.exists(copy) and os.path.realpath(copy) != real:
                return copy
        return path

    def install(self) -> None:
        """Point `sys.path` to the snapshot, and stand in for the finders that installers have added."""
        sys.path[:] = map(self.in_snapshot, sys.path)
        for at, finder in enumerate(sys.meta_path):
            if not finder.__module__.startswith(("_frozen_importlib", "_distutils_hack", "_virtualenv")):
                sys.meta_path[at] = _Redirected(finder, self)


class _Redirected:
    """An installer's finder, whose modules come from the snapshot."""

    def __init__(self, finder: "Any", snapshot: _Snapshot) -> None:
        self._finder, self._snapshot = finder, snapshot

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._finder, name)

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        find = getattr(self._finder, "find_spec", None)
        spec: Any = find(name, path, target) if find else None
        if spec and spec.has_location and self._snapshot.in_snapshot(spec.origin) != spec.origin:
            from importlib.util import spec_from_file_location

            return spec_from_file_location(name, self._snapshot.in_snapshot(spec.origin))
        return spec  # type: ignore[no-any-return]


def _run_shadowed(site: str) -> None:
    """Run the `sitecustomize` that this one hides, if there is one."""
    from importlib.machinery import PathFinder

    spec = PathFinder.find_spec("sitecustomize", [each for each in sys.path if each != site])
    if spec and spec.loader:
        module = type(sys)("sitecustomize")
        module.__file__ = spec.origin
        spec.loader.exec_module(module)
        sys.modules["sitecustomize"] = module


if __name__ == "sitecustomize":
    _site = os.path.dirname(__file__)
    _Snapshot(_site).install()
    _run_shadowed(_site)
