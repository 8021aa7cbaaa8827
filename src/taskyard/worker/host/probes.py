"""Make calls into a driver that may never return, without holding up the agent."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_HUNG_SECONDS = 5.0


class Probe(Generic[T]):
    """A call that is made in a thread of its own, at most once at a time, and whose last answer is kept."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._call = call
        self._thread: threading.Thread | None = None
        self._started_at = 0.0
        self._error = ""
        self.value: T | None = None  # from the last call that succeeded

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def fault(self) -> str:
        """Why the last answer cannot be trusted. It is empty while all is well."""
        if self.is_running and time.monotonic() - self._started_at >= _HUNG_SECONDS:
            return "it does not answer"
        return self._error

    def start(self) -> threading.Thread:
        """Make the call in a new thread, and return that thread."""
        # An executor's thread would keep the process from exiting while its call is blocked.
        self._thread, self._started_at = threading.Thread(target=self._run, daemon=True), time.monotonic()
        self._thread.start()
        return self._thread

    def _run(self) -> None:
        """Make the call, and keep its answer or its error."""
        try:
            self.value, self._error = self._call(), ""
        except Exception as error:  # whatever it is, `workers` shows it, and the device is not used
            self._error = str(error) or type(error).__name__


def run(probes: Iterable[Probe[Any]], deadline: float) -> None:
    """Start the probes that are not running yet, and wait for those until `deadline` on the monotonic clock."""
    for thread in [probe.start() for probe in probes if not probe.is_running]:
        thread.join(max(deadline - time.monotonic(), 0))
