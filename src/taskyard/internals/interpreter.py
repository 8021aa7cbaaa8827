"""The private parts of `os`, `threading`, `random`, `multiprocessing` and `warnings` that calls rely on."""

import os
import sys
from collections.abc import Callable

# The dictionary behind `os.environ`. Comparing it takes a microsecond, where reading `os.environ` takes a hundred.
RAW_ENVIRON: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]

# The module and the name of the generator behind `random.random`.
GLOBAL_GENERATOR = "random", "_inst"


def before_threads_are_joined(action: Callable[[], object]) -> None:
    """Run `action` as the program exits, earlier than `atexit` does. Raises RuntimeError if the exit has begun."""
    import threading

    threading._register_atexit(action)  # type: ignore[attr-defined]


def stop_resource_tracker() -> None:
    """Kill this process's resource tracker, if it has one.

    The tracker deletes every shared memory segment that its process has opened, including those of other processes.
    """
    module = sys.modules.get("multiprocessing.resource_tracker")
    if module and (pid := module._resource_tracker._pid):
        import signal

        os.kill(pid, signal.SIGKILL)


def is_pipe_end(value: object) -> bool:
    """Return whether this is a `multiprocessing` connection, whose pickle holds only the number of its descriptor."""
    module = sys.modules.get("multiprocessing.connection")
    return module is not None and isinstance(value, module._ConnectionBase)


def replace_warning_filters(filters: list[object]) -> None:
    """Install these entries of `warnings.filters`, and forget which warnings have been shown."""
    import warnings

    warnings.resetwarnings()
    warnings.filters.extend(filters)  # type: ignore[attr-defined]


def drop_class_line(kind: type, attributes: dict[str, object]) -> None:
    """Remove from a copy of a class's attributes all that says on which line the class was defined."""
    attributes.pop("__firstlineno__", None)
    if attributes.pop("__classdictcell__", None):  # a named tuple's annotations reach its first namespace through this
        attributes["__annotate_func__"] = repr(kind.__annotations__)
