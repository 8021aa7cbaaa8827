"""Send the keepers of quick commands their next attempts in advance, so that they need not wait for the agent.

The server counts a successor as started, unless it is handed back.
"""

import time

from taskyard.model.messages.wire import Ended, Key
from taskyard.model.states import Cause
from taskyard.worker.agent.keepers import Keepers
from taskyard.worker.agent.local_queue import LocalAttempt, as_returned
from taskyard.worker.agent.use.watch import UseWatch
from taskyard.worker.agent.worker_state import WorkerState
from taskyard.worker.disk.journal import Start
from taskyard.worker.keeper.messages import Launch

_QUICK_SECONDS = 0.005  # after a command this short, its keeper is given successors
_LEAST_SECONDS = 0.0001  # a coarse clock may say that it took no time
_STOCK_SECONDS = 0.012  # for how long those are expected to last
_MOST_SUCCESSORS = 16  # of one keeper
_SHORTEST_GATHERING_SECONDS = 0.001  # the event loop's timers count milliseconds


class Successors:
    """Lines successors up after quick commands, and records what becomes of them."""

    def __init__(self, state: WorkerState, keepers: Keepers, use: UseWatch) -> None:
        self._state, self._keepers, self._use = state, keepers, use
        self._wanting: Key | None = None  # the running attempt that has followed a quick one
        self._quick_seconds = 0.0  # how long that one took
        self._has_promoted = False  # so the journal has lines to write

    def note_end(self, end: Ended, following: LocalAttempt | None) -> None:
        """Note a command's end and the attempt that has taken its slot, which gets successors if it was quick."""
        is_quick = end.cause is Cause.EXITED and end.seconds < _QUICK_SECONDS
        self._wanting = following.key if following and is_quick else None
        self._quick_seconds = max(end.seconds, _LEAST_SECONDS)

    def promote(self, key: Key) -> LocalAttempt | None:
        """Record the start of the successor of an attempt that has ended, and return it if there is one."""
        if successor := self._state.local_queue.successor_of(key):
            self._state.journal.note_start(Start(successor.key, time.time(), uid=successor.uid))
            self._state.began[successor.key] = time.monotonic()
            self._has_promoted = True
        return successor

    def unread_seconds(self, successor: LocalAttempt | None) -> float:
        """Return for how long the end of the attempt before this successor may have lain unread."""
        return self._keepers.unread_seconds(successor.key) if successor else 0.0

    def line_up(self) -> None:
        """Write the ends that a keeper has just reported to the journal, and top up its successors."""
        state = self._state
        key, self._wanting = self._wanting, None
        if self._has_promoted:
            self._has_promoted = False
            state.write_journal([])
        if key is None or state.journal.is_overgrown or self._use.cpus.is_pinned(key):
            return
        if (keeper := self._keepers.open_to_successors(key)) is None:
            return
        # The cores of greedy tasks are worked out anew for each launch.
        most = 1 if self._use.cpus.demand.greedy else min(_STOCK_SECONDS // self._quick_seconds, _MOST_SUCCESSORS)
        last = keeper.successors[-1] if keeper.successors else key
        launches, at, now = list[Launch](), time.time(), time.monotonic()
        while len(keeper.successors) + len(launches) < most and (attempt := state.local_queue.take_successor(last)):
            last = attempt.key
            state.journal.expect(Start(last, at, uid=attempt.uid))
            state.began[last] = now
            launches.append(self._use.launch_for(attempt))
        self._keepers.line_up(keeper, launches)
        if state.local_queue.running[key].assign.halts_on_failure:  # the other slots must hear of a failure at once
            return
        if (seconds := len(keeper.successors) * self._quick_seconds / 2) >= _SHORTEST_GATHERING_SECONDS:
            keeper.let_messages_gather(seconds)

    def withdraw_unwanted(self) -> None:
        """Ask the keepers to decline the successors that were recalled, or whose job is halted."""
        self._keepers.withdraw(self._state.local_queue.unwanted_successors())

    def take_back(self, attempts: list[LocalAttempt]) -> None:
        """Undo the starts of successors that never began, and hand those that were recalled back to the server."""
        state = self._state
        for attempt in attempts:
            state.journal.note_start(Start(attempt.key, 0, count=0))
            del state.began[attempt.key]
        if recalled := [attempt for attempt in attempts if attempt.is_asked_back]:
            state.outbox.returned += as_returned(recalled)
            state.on_news(0)
