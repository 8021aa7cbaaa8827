"""Find the versions of the installed packages that some code uses, and of all that those require."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

_IMPORTED = re.compile(rb"\b(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))")
_PROJECT_NAME = re.compile(r"[\w.-]+")
_NO_PACKAGES = sys.stdlib_module_names | {"taskyard", "__main__"}
_folders_seen: list[tuple[str, int]] = []  # the folders of `sys.path` with their times, as of `notice_changes`


def versions(modules: Iterable[str]) -> list[str]:
    """Return the sorted names and versions of the packages behind these modules, with those of their requirements."""
    tops = {module.partition(".")[0] for module in modules} - _NO_PACKAGES
    return sorted(set().union(*map(_versions_behind, tops)))


def imported_by(source: bytes) -> set[str]:
    """Return the top-level names that the import statements of some source may import. It may return too many."""
    found = (word for pair in _IMPORTED.findall(source) for word in b",".join(pair).split(b","))
    return {name[0].decode() for word in found if (name := re.search(rb"\w+", word))}


def notice_changes() -> None:
    """Forget what is known of the packages if any may have been installed since, as from a notebook."""
    folders = []
    for folder in sys.path:
        with suppress(OSError):
            if folder.endswith(("site-packages", "dist-packages")):
                folders.append((folder, os.stat(folder).st_mtime_ns))
    if folders != _folders_seen:
        _folders_seen[:] = folders
        _providers.cache_clear()
        _versions_behind.cache_clear()


@cache
def _providers() -> dict[str, list[str]]:
    """Return the packages that provide each top-level module."""
    from importlib.metadata import packages_distributions

    return dict(packages_distributions())


@cache
def _versions_behind(top: str) -> frozenset[str]:
    """Return the names and versions of the packages that provide a top-level module, and of all that they require."""
    from importlib.metadata import PackageNotFoundError, distribution

    found, seen, names = set(), {"taskyard"}, list(_providers().get(top, ()))
    while names:
        if (name := names.pop()) and name.lower() not in seen:
            seen.add(name.lower())
            with suppress(PackageNotFoundError):  # it is required only on another platform
                package = distribution(name)
                found.add(f"{package.name} {package.version}")
                required = (each for each in package.requires or () if "extra" not in each.partition(";")[2])
                names += [match[0] for each in required if (match := _PROJECT_NAME.match(each))]
    return frozenset(found)
