"""The contexts that this process holds. Their replicas end when it does, unless they were deployed to outlast it."""

import atexit
import os
import time
from functools import partial

from taskyard.client.calls.session import Session
from taskyard.client.calls.streams import Stream

_PARTING_SECONDS = 2.0
_held: dict[tuple[Session, int], Stream] = {}


def hold(session: Session, context: int, *, pins: bool = False) -> None:
    """Take a lease on the context with this job id. With `pins`, its deployment also ends with this process."""
    new = Stream(lambda: context, lambda results: None, partial(_forget, session, context))
    stream = _held.setdefault((session, context), new)
    with session.changed:
        if pins and not stream.pins:
            stream.pins, stream.is_attached = True, False
    session.open(stream)


def _forget(session: Session, context: int, error: BaseException | None) -> None:
    del _held[session, context]


@atexit.register
def _let_go_at_exit() -> None:
    """Give up this process's leases, and wait briefly for the server to confirm it."""
    own = [(session, stream) for (session, _), stream in list(_held.items()) if session.pid == os.getpid()]
    for session, stream in own:
        session.close(stream)
    deadline = time.monotonic() + _PARTING_SECONDS
    for _, stream in own:
        stream.ended.wait(deadline - time.monotonic())
