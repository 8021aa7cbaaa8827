"""The private parts of `concurrent.futures` and of the locks that it uses."""

import concurrent.futures
import threading
from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, TypeVar

T = TypeVar("T")


class Condition(threading.Condition):
    """A condition whose `with` takes the raw lock.

    The standard methods are Python code, and a Ctrl-C inside them would leave the lock held.
    """

    if not TYPE_CHECKING:
        __enter__ = property(attrgetter("_lock.__enter__"))
        __exit__ = property(attrgetter("_lock.__exit__"))


def new_event() -> threading.Event:
    """Make an event whose lock a Ctrl-C cannot leave held."""
    event = threading.Event()
    event._cond.__class__ = Condition  # type: ignore[attr-defined]
    return event


def protect_lock(future: concurrent.futures.Future[T]) -> None:
    """Keep a Ctrl-C from leaving the future's lock held."""
    future._condition.__class__ = Condition


class FutureWithDispatch(concurrent.futures.Future[T]):
    """A future that can choose the thread on which its done-callbacks run."""

    def _dispatch_callbacks(self, run_all: Callable[[], None]) -> None:
        run_all()

    def _get_snapshot(self) -> tuple[bool, bool, T | None, BaseException | None]:
        # From Python 3.15 on, asyncio reads a future through this. The original would bypass a subclass's `result`.
        if not (is_done := self.done()) or self.cancelled():
            return is_done, is_done, None, None
        error = self.exception()
        return True, False, self.result() if error is None else None, error

    def _invoke_callbacks(self) -> None:
        # The future is done by now, so the list is final: `add_done_callback` calls a later callback itself.
        if self._done_callbacks:  # type: ignore[attr-defined]
            self._dispatch_callbacks(super()._invoke_callbacks)  # type: ignore[misc]
