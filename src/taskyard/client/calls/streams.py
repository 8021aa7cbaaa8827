"""What a session knows of one job: the calls that are still to be sent or saved, and what it owes the server."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import msgpack

from taskyard.client.calls import linking
from taskyard.client.calls.echo import Echo
from taskyard.client.calls.packing import CallInputs, Needs
from taskyard.internals.futures import new_event
from taskyard.model import calls as wire

_APPEND_BYTES = 4 * 1024 * 1024
_LINK_BYTES = 64
_ACKNOWLEDGE_SECONDS = 0.05
_ACKNOWLEDGE_LARGE_SECONDS = 0.004  # a segment that was just freed is the cheapest place for the next
_FILL_SECONDS, _FILL_STEP_SECONDS, _FILL_FROM_BYTES = 0.008, 0.001, 128 * 1024


@dataclass(slots=True)
class Chunk:
    """Consecutive pickled calls that are sent in one message. `start` is the first one's position in the job."""

    start: int
    items: list[bytes] = field(default_factory=list)
    needs: Needs = field(default_factory=Needs)
    size_bytes: int = 0
    was_sent: bool = False  # on a link that broke; the server may have it
    linked: dict[int, CallInputs] = field(default_factory=dict)  # what ties calls to other calls, by position

    def add_links(self, first: int, items: list[bytes], linked: dict[int, CallInputs], code: str) -> None:
        """Record the ties of some of these calls, given by their rank, which are about to be added at `first`.

        `code` stands for the modules that they will import. A key that was made for others must not be stored.
        """
        for rank, call in linked.items():
            if call.code != code:
                call.resume_key = b""
            call.item, self.linked[first + rank] = items[rank], call
            self.size_bytes += _LINK_BYTES * len(call.sources or ())

    def encode(self, job: int) -> bytes:
        """Encode the message that adds these calls to a job."""
        append = wire.Append(job, self.start, self.items)
        if self.linked:
            linking.link(append, self.linked, self.needs)
        append.blobs, append.lasting = [*self.needs.blobs], [*self.needs.lasting]
        return msgpack.encode(append)


class Stream:
    """The state of sending one job's calls and receiving its results. The session's lock guards all of it.

    `create` submits the job and returns its id. The session's threads call it, `on_results` and `on_end`.
    """

    def __init__(
        self,
        create: Callable[[], int],
        on_results: Callable[[wire.Results], None],
        on_end: Callable[[BaseException | None], None],
    ) -> None:
        self.create, self.on_results, self.on_end = create, on_results, on_end
        self.job: int | None = None  # None until the job has been submitted
        self._taken = 0  # the size, whenever `unsent` is empty
        self.unsent: deque[Chunk] = deque()
        self.in_flight: Chunk | None = None  # sent, and not yet acknowledged
        self.kept_by_server: set[str] = set()  # blobs that need no second upload
        self.delivered = 0  # the id of the latest results that are still to be acknowledged; 0 if there are none
        self.acknowledged_at = 0.0  # when the server was last told of `delivered`
        self.acknowledge_seconds = _ACKNOWLEDGE_SECONDS  # the least time between two acknowledgements
        self.released: list[int] = []  # the outcomes that have lost their futures, which the server has yet to hear
        self.is_attached = False  # the server has been asked for its results on the present link
        self.wants_close = self.close_sent = False  # closing was asked for here, and has been passed on
        self.is_over = False  # it has left the session, and cannot be opened again
        self.error: BaseException | None = None  # why it ended, unless it was closed normally
        self.refusal: BaseException | None = None  # the error, if it kept calls from the server's disk
        self.pins = False  # the job is a context, whose deployment ends with this process
        self.resend_code: Callable[[], None] | None = None  # gives the server what it lacks of the job's code
        self.echo: Echo | None = None  # set if what the calls print is to show in this process
        self.ended = new_event()  # the session's thread sets it

    @property
    def size(self) -> int:
        """The number of calls so far. Reading it needs no lock.

        It is counted from the calls themselves, so that no interrupt can put the two out of step.
        """
        try:
            last = self.unsent[-1]
        except IndexError:
            return self._taken
        return last.start + len(last.items)

    def take_chunk(self) -> Chunk:
        """Remove and return the oldest unsent chunk."""
        if len(self.unsent) == 1:
            self._taken = self.size
        return self.unsent.popleft()

    def drop_unsent(self) -> None:
        """Discard the calls that have not been sent. They still count in `size`."""
        self._taken = self.size
        self.unsent.clear()

    def open_chunk(self) -> Chunk:
        """Return the chunk to add calls to, starting a new one if the last is full or has been sent."""
        last = self.unsent[-1] if self.unsent else None
        if (
            last is None
            or last.was_sent
            or len(last.items) >= wire.MOST_APPENDED_CALLS
            or last.size_bytes >= _APPEND_BYTES
        ):
            self.unsent.append(last := Chunk(self.size))
        return last

    @property
    def is_saved(self) -> bool:
        """Whether the server has acknowledged every call."""
        return not self.unsent and self.in_flight is None

    @property
    def has_work(self) -> bool:
        """Whether it has anything to send, other than an acknowledgement."""
        may_append = bool(self.unsent) and self.in_flight is None
        may_close = self.wants_close and self.is_saved and not self.close_sent
        return not self.is_attached or may_append or may_close or bool(self.released)

    def note_segment(self) -> None:
        """Acknowledge results sooner from now on, since that frees segments."""
        self.acknowledge_seconds = _ACKNOWLEDGE_LARGE_SECONDS

    def let_chunk_fill(self) -> None:
        """Wait a moment while calls with large arguments keep coming, since each chunk costs a commit and a file.

        Call it without the session's lock.
        """
        deadline, size = time.monotonic() + _FILL_SECONDS, 0
        with suppress(IndexError):  # another thread has dropped the unsent calls
            while self.in_flight is None and len(self.unsent) == 1 and time.monotonic() < deadline:
                chunk = self.unsent[0]
                if len(chunk.items) <= max(size, 1) or chunk.size_bytes < _FILL_FROM_BYTES:
                    return
                size = len(chunk.items)
                time.sleep(_FILL_STEP_SECONDS)
