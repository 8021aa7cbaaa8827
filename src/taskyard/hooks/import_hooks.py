"""Act on a module as soon as it has been imported, without importing it."""

import sys
from collections.abc import Callable, Container
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(names: Container[str], act: Callable[[ModuleType], None]) -> None:
    """From now on, call `act` with each of these modules once its code has run.

    If one of them imports another, both wait until the outer import has finished.
    """
    sys.meta_path.insert(0, _Finder(names, act))


class _Finder:
    """An entry of `sys.meta_path` that wraps the loaders of the watched modules."""

    def __init__(self, names: Container[str], act: Callable[[ModuleType], None]) -> None:
        self._names, self._act = names, act
        self._depth = 0
        self._loaded: list[ModuleType] = []

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def execute(self, loader: Any, module: ModuleType) -> None:
        """Run a module's code. Once the outermost watched import has finished, act on all that were loaded."""
        self._depth += 1
        try:
            loader.exec_module(module)
            self._loaded.append(module)
        finally:
            self._depth -= 1
            while self._loaded and not self._depth:
                self._act(self._loaded.pop(0))


class _Loader:
    """Stands in for a module's loader until the module's code runs."""

    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__:
            module.__loader__ = module.__spec__.loader = self._loader
        self._finder.execute(self._loader, module)
