"""The bodies of the HTTP API, which are also what `--json` prints.

Points in time are Unix seconds, durations are seconds, and memory is in bytes. CPUs and GPUs are plain numbers here,
and not the thousandths that the core uses.
"""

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
else:

    def __getattr__(name: str) -> object:
        # The subjects are loaded in order of how often they are needed, so that the usual commands start sooner.
        for subject in ("base", "jobs", "streams", "control", "forecasts", "cluster", "calls", "server"):
            if (found := vars(import_module(f"{__name__}.{subject}")).get(name)) is not None:
                globals()[name] = found
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
