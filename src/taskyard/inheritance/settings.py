"""The process-wide settings of the interpreter and of common libraries, which a script may change before its calls."""

import contextvars
import os
import pickle
import sys
import threading
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from taskyard.internals import interpreter
from taskyard.pickling import dumps

_Filter = tuple[str, object, tuple[str, str], object, int]  # an entry of `warnings.filters`, with its category's name

# All runners of one client hash strings alike, as the forked workers of a process pool do.
HASH_SEED = str(int.from_bytes(os.urandom(4)) or 1)


class InterpreterSettings(NamedTuple):
    """The settings of the client's interpreter that a runner takes over."""

    hash_seed: str
    recursion_limit: int
    most_int_digits: int
    locale: str | None  # None unless the script has set one
    warning_filters: list[_Filter]


def interpreter_flags() -> list[str]:
    """Return the options of this interpreter that change what a program does."""
    flags = sys.flags
    wanted = {
        "-" + "O" * min(flags.optimize, 2): flags.optimize,
        "-" + "b" * min(flags.bytes_warning, 2): flags.bytes_warning,
        "-B": sys.dont_write_bytecode,
        "-Xdev": flags.dev_mode,
        "-Xutf8": flags.utf8_mode,
    }
    return [flag for flag, is_set in wanted.items() if is_set]


def capture_interpreter() -> InterpreterSettings:
    """Read this interpreter's settings, in the client."""
    import locale

    categories = locale.LC_COLLATE, locale.LC_MONETARY, locale.LC_NUMERIC, locale.LC_TIME
    has_locale = any(locale.setlocale(category) != "C" for category in categories)
    filters: list[_Filter] = [
        (action, message, (category.__module__, category.__name__), module, line)
        for action, message, category, module, line in warnings.filters
        if isinstance(category, type)
    ]
    return InterpreterSettings(
        HASH_SEED,
        sys.getrecursionlimit(),
        sys.get_int_max_str_digits(),
        locale.setlocale(locale.LC_ALL) if has_locale else None,
        filters,
    )


def adopt_interpreter(settings: InterpreterSettings) -> None:
    """Take over all but the warning filters, which must wait until the call's modules have been imported."""
    if os.environ.get("PYTHONHASHSEED") == settings.hash_seed:  # it has done its work, and the client does not have it
        del os.environ["PYTHONHASHSEED"]
    sys.setrecursionlimit(settings.recursion_limit)
    sys.set_int_max_str_digits(settings.most_int_digits)
    if settings.locale:
        import locale

        try:
            locale.setlocale(locale.LC_ALL, settings.locale)
        except locale.Error as error:
            error.add_note(f"The script has set the locale {settings.locale}, which this worker lacks.")
            raise


class _CategoryByName(type):
    """Stands for a category of warnings in a filter, so that the runner need not import the category's module."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return any((base.__module__, base.__name__) == (cls.__module__, cls.__name__) for base in subclass.__mro__)


def adopt_warning_filters(settings: InterpreterSettings) -> None:
    """Replace the runner's warning filters by the client's."""
    interpreter.replace_warning_filters(
        [
            (action, message, _CategoryByName(name, (Warning,), {"__module__": home}), module, line)
            for action, message, (home, name), module, line in settings.warning_filters
        ]
    )


def _pandas_options(pandas: Any) -> dict[str, object]:
    from taskyard.internals.pandas import changed_options

    return changed_options()


def _set_pandas_options(pandas: Any, options: dict[str, object]) -> None:
    for name, value in options.items():
        pandas.set_option(name, value)


def _set_numpy_options(numpy: Any, options: tuple[dict[str, Any], dict[str, Any]]) -> None:
    errors, printing = options
    numpy.seterr(**errors)
    numpy.set_printoptions(**printing)


def _set_start_method(multiprocessing: Any, method: str | None) -> None:
    multiprocessing.current_process().name = "TaskyardRunner"  # scripts tell a worker by its not being MainProcess
    if method:
        multiprocessing.set_start_method(method, force=True)


def _set_manager_key(managers: Any, key: bytes) -> None:
    sys.modules["multiprocessing"].current_process().authkey = key


# By module: how to read its settings, and how to restore them.
_LIBRARIES: dict[str, tuple[Callable[[Any], object], Callable[[Any, Any], object]]] = {
    "csv": (lambda csv: csv.field_size_limit(), lambda csv, limit: csv.field_size_limit(limit)),
    "decimal": (lambda decimal: decimal.getcontext(), lambda decimal, context: decimal.setcontext(context)),
    "multiprocessing": (lambda module: module.get_start_method(allow_none=True), _set_start_method),
    "multiprocessing.managers": (
        lambda managers: bytes(sys.modules["multiprocessing"].current_process().authkey),
        _set_manager_key,
    ),
    "numpy": (lambda numpy: (numpy.geterr(), numpy.get_printoptions()), _set_numpy_options),
    "pandas": (_pandas_options, _set_pandas_options),
    "sklearn": (lambda sklearn: sklearn.get_config(), lambda sklearn, config: sklearn.set_config(**config)),
    "socket": (lambda socket: socket.getdefaulttimeout(), lambda socket, seconds: socket.setdefaulttimeout(seconds)),
}


def capture_libraries() -> dict[str, bytes]:
    """Return the pickled settings of those libraries that the client has imported."""
    modules = {name: module for name in _LIBRARIES if (module := sys.modules.get(name)) and _is_imported(module)}
    return {name: dumps(_LIBRARIES[name][0](module)) for name, module in modules.items()}


def changed_settings() -> dict[str, object]:
    """Return the settings that can change what a call computes, of those libraries in which the program has set some.

    Apart from pandas, they keep their settings for each thread, so a new thread sees the defaults.
    """
    names = ("decimal", "numpy", "pandas", "sklearn")
    modules = {name: module for name in names if (module := sys.modules.get(name)) and _is_imported(module)}

    def read(found: dict[str, object]) -> dict[str, object]:
        found.update({name: _LIBRARIES[name][0](module) for name, module in modules.items()})
        if context := getattr(modules.get("decimal"), "getcontext", None):  # its flags only record what has happened
            found["decimal"] = context().prec, context().rounding, context().Emin, context().Emax
        return found

    defaults: dict[str, object] = {}
    thread = threading.Thread(target=contextvars.Context().run, args=(read, defaults))
    thread.start()
    thread.join()
    defaults["pandas"] = {}
    return {name: value for name, value in read({}).items() if value != defaults.get(name)}


def _is_imported(module: ModuleType) -> bool:
    """Return whether this is a real module, and not a mock or one that loads lazily."""
    return type(module) is ModuleType and module.__spec__ is not None


def adopt_library(module: ModuleType, content: bytes) -> None:
    """Apply the client's pickled settings to a library that the runner has imported."""
    _LIBRARIES[module.__name__][1](module, pickle.loads(content))
