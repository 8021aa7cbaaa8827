"""Make the backend `taskyard` known to joblib, whichever of the two is imported first, without importing joblib."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from taskyard.hooks.import_hooks import after_import

_MODULE = "joblib.parallel"


def install() -> None:
    """Register the backend now if joblib has been imported, and otherwise as soon as it is."""
    if _MODULE in sys.modules:
        _register(sys.modules[_MODULE])
    else:
        after_import({_MODULE}, _register)


def _register(parallel: ModuleType) -> None:
    """Register the backend directly. `Parallel(backend=...)` does not look among joblib's lazy EXTERNAL_BACKENDS."""
    parallel.register_parallel_backend("taskyard", _backend)


def _backend(**options: Any) -> object:
    return import_module("taskyard.client.calls.joblib_backend").Backend(**options)
