"""The bodies of the HTTP API, which are also what `--json` prints.

Points in time are Unix seconds, durations are seconds, and memory is in bytes. CPUs and GPUs are plain numbers here,
and not the thousandths that the core uses.
"""

from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from taskyard.model.api.base import *  # noqa: F403
    from taskyard.model.api.calls import *  # noqa: F403
    from taskyard.model.api.cluster import *  # noqa: F403
    from taskyard.model.api.control import *  # noqa: F403
    from taskyard.model.api.forecasts import *  # noqa: F403
    from taskyard.model.api.jobs import *  # noqa: F403
    from taskyard.model.api.server import *  # noqa: F403
    from taskyard.model.api.streams import *  # noqa: F403
    from taskyard.model.api.submitting import *  # noqa: F403
else:
    # The modules are searched in this order, and loaded only until a name is found, so that commands start sooner.
    _SUBJECTS = ("base", "submitting", "jobs", "streams", "control", "forecasts", "cluster", "calls", "server")

    def _namespaces() -> Iterator[dict[str, object]]:
        return (vars(import_module(f"{__name__}.{subject}")) for subject in _SUBJECTS)

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return __dir__()
        for namespace in _namespaces():
            if name in namespace:
                globals()[name] = namespace[name]
                return namespace[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({name for namespace in _namespaces() for name in namespace if name[0].isupper()})
