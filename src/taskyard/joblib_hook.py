"""Make the backend `taskyard` known to joblib, whichever of the two is imported first, without importing joblib."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_MODULE = "joblib.parallel"


def install() -> None:
    if _MODULE in sys.modules:
        _register(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _Finder())


def _register(parallel: ModuleType) -> None:
    """Not among joblib's lazy EXTERNAL_BACKENDS, since `Parallel(backend=...)` does not look there."""
    parallel.register_parallel_backend("taskyard", _backend)


def _backend(**options: Any) -> object:
    return import_module("taskyard.client.joblib_backend").Backend(**options)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register(module)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
