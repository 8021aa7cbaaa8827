"""Wait for the server's next answer without polling, and still wake for timers, signals and other threads."""

import threading
import time
from collections.abc import Callable, Iterator
from math import inf
from queue import Empty, SimpleQueue

from msgspec.structs import replace

from taskyard.model.api import OutputPage


class Pacer:
    """Fetches pages of output on a thread. It asks for each when the last has been used, so none is out of date."""

    def __init__(self) -> None:
        self._arrivals: SimpleQueue[OutputPage | Exception | None] = SimpleQueue()  # None only wakes the reader

    def wake(self) -> None:
        """Make `follow` yield a page at once. Any thread may call this, and so may a signal's handler."""
        self._arrivals.put(None)

    def follow(self, pages: Iterator[OutputPage], due_at: Callable[[], float]) -> Iterator[OutputPage]:
        """Yield the pages. After a `wake`, or at the monotonic time that `due_at` gives, repeat the last as empty."""
        may_fetch = threading.Semaphore(1)
        threading.Thread(target=self._fetch, args=(pages, may_fetch), daemon=True).start()
        last = None
        while True:
            seconds = due_at() - time.monotonic() if last else inf
            try:
                arrival = self._arrivals.get(timeout=None if seconds == inf else max(seconds, 0))
            except Empty:
                arrival = None
            if isinstance(arrival, StopIteration):
                return
            if isinstance(arrival, Exception):
                raise arrival
            if arrival:
                last = replace(arrival, pieces=[])
            if page := arrival or last:
                yield page
            if arrival:
                may_fetch.release()

    def _fetch(self, pages: Iterator[OutputPage], may_fetch: threading.Semaphore) -> None:
        """Queue each page, and at last the exception that ends them."""
        try:
            while may_fetch.acquire():
                self._arrivals.put(next(pages))
        except Exception as error:
            self._arrivals.put(error)
