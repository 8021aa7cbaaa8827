"""What a worker has yet to tell the server, kept until the server says that it is committed."""

from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from taskyard.model.messages.wire import STDERR, STDOUT, Ended, Key, Output, Report, Started
from taskyard.model.states import Cause
from taskyard.worker.agent.local_queue import Returned

_PIECE_BYTES = 1024 * 1024
_REPORT_BYTES = 4 * _PIECE_BYTES
_WINDOW_BYTES = 2 * _REPORT_BYTES  # of output and values that are sent and not acknowledged
_MOST_ENDS = 5000  # in one report


class Spool(Protocol):
    """What the outbox needs of a `SpoolReader`."""

    def read(self, key: Key, stream: int, offset: int, length: int) -> bytes: ...
    def extent(self, key: Key, stream: int) -> tuple[int, int]: ...
    def release(self, key: Key, stream: int, start: int, stop: int) -> None: ...
    def delete(self, key: Key) -> None: ...


@dataclass(slots=True)
class _Stream:
    """How far one stream of an attempt's output has come, in bytes: saved <= sent <= size."""

    saved: int = 0  # committed by the server
    sent: int = 0  # put into reports on this link
    size: int = 0  # written to the spool


@dataclass(slots=True)
class _Sent:
    """A report that the server has not acknowledged."""

    number: int
    ends: list[Key] = field(default_factory=list)  # the attempts whose ends it carries
    pieces: list[tuple[Key, int, int]] = field(default_factory=list)  # of output: attempt, stream, and end offset
    size: int = 0  # bytes of output and values


class Outbox:
    """Collects starts, output, ends and returned attempts, and makes reports of a bounded size from them."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self.ends: dict[Key, Ended] = {}  # those that the server has not committed
        self.held_back: set[Key] = set()  # of those, the ones whose large value the server does not have yet
        self.awaiting_files: set[Key] = set()  # and the ones whose files are still being delivered
        self._streams: dict[Key, dict[int, _Stream]] = {}  # only of attempts that have written
        self._skipped: set[Key] = set()  # the attempts of whose output the server wants no more
        self.reset()

    def reset(self) -> None:
        """Prepare for a new link, on which all that is unacknowledged is sent again.

        The link's Hello takes the place of the starts and the returned attempts.
        """
        self.started: list[Started] = []  # for the next report
        self.returned: Returned = []  # the attempts to hand back unstarted, in the next report
        self.behind = False  # the last report could not carry all that there was
        self._number = 0  # of the last report
        self._unacknowledged_bytes = 0
        self._sent: deque[_Sent] = deque()  # oldest first
        # The attempts with output or an end to send, in the order of their turns.
        self._unsent: dict[Key, None] = dict.fromkeys([*self._streams, *self.ends])
        for streams in self._streams.values():
            for stream in streams.values():
                stream.sent = stream.saved

    def wrote(self, key: Key, sizes: tuple[int, int]) -> None:
        """Note how many bytes of stdout and stderr an attempt now has in the spool."""
        if sizes != (0, 0) and key not in self._skipped:
            streams = self._streams.setdefault(key, {STDOUT: _Stream(), STDERR: _Stream()})
            streams[STDOUT].size, streams[STDERR].size = sizes
            self._unsent[key] = None

    def skip_output(self, keys: list[Key]) -> None:
        """Send no more output of these attempts. Their ends are still reported."""
        for key in keys:
            if streams := self._streams.get(key):
                self._skipped.add(key)
                for stream in streams.values():
                    stream.size = stream.sent

    def ended(self, end: Ended) -> None:
        """Queue an attempt's end, which is reported after the last of its output."""
        self.wrote(end.key, end.output_bytes)
        self.ends[end.key] = end
        self._unsent[end.key] = None

    def let_go(self, key: Key) -> None:
        """Allow an end to be reported, now that its large value has been uploaded."""
        self.held_back.discard(key)
        if key in self.ends:
            self._unsent[key] = None

    def files_delivered(self, key: Key) -> None:
        """Allow an end to be reported, now that its attempt's files are where they belong."""
        self.awaiting_files.discard(key)
        if key in self.ends:
            self._unsent[key] = None

    def recovered(self, end: Ended) -> None:
        """Queue an end from an earlier agent, which may have sent some of the output and freed it."""
        self.ended(end)
        for number, stream in self._streams.get(end.key, {}).items():
            stream.saved = stream.sent = self._spool.extent(end.key, number)[0]

    @property
    def has_news(self) -> bool:
        """Whether there is something to report that may be sent now."""
        return bool(self.started or self.returned or (self._unsent and self._unacknowledged_bytes < _WINDOW_BYTES))

    def take_report(self) -> Report:
        """Build the next report, with as much as the limits on its size and on unacknowledged bytes allow."""
        self._number += 1
        report = Report(self._number, started=self.started, returned=self.returned)
        sent = _Sent(self._number)
        self.started, self.returned = [], []
        budget = min(_REPORT_BYTES, _WINDOW_BYTES - self._unacknowledged_bytes)
        value_bytes = 0
        for key in list(self._unsent):
            if len(sent.ends) >= _MOST_ENDS or value_bytes >= _REPORT_BYTES:
                break
            if key in self._streams and sent.size >= budget:
                continue
            del self._unsent[key]
            if key in self._streams and not self._add_output(report, sent, key):
                self._unsent[key] = None
            elif key in self.ends and key not in self.held_back and key not in self.awaiting_files:
                report.ended.append(self.ends[key])
                sent.ends.append(key)
                value_bytes += sum(map(len, self.ends[key].values))
        sent.size += value_bytes
        self.behind = bool(self._unsent)
        self._sent.append(sent)
        self._unacknowledged_bytes += sent.size
        return report

    def _add_output(self, report: Report, sent: _Sent, key: Key) -> bool:
        """Add the next piece of each of an attempt's streams to a report. Return whether all its output is now sent."""
        streams = self._streams[key]
        for number, stream in streams.items():
            if stream.sent >= stream.size:
                continue
            data = self._spool.read(key, number, stream.sent, min(stream.size - stream.sent, _PIECE_BYTES))
            if not data:  # someone has deleted the file
                stream.size = stream.sent
                if end := self.ends.get(key):
                    end.detail = end.detail or "part of its output was deleted from its worker's spool"
                continue
            report.output.append(Output(key, number, stream.sent, data))
            stream.sent += len(data)
            sent.pieces.append((key, number, stream.sent))
            sent.size += len(data)
        return all(stream.sent >= stream.size for stream in streams.values())

    def acknowledge(self, number: int) -> list[Key]:
        """Free what the reports up to this number carried. Return the attempts whose ends are now committed."""
        done = []
        while self._sent and self._sent[0].number <= number:
            sent = self._sent.popleft()
            self._unacknowledged_bytes -= sent.size
            for key, stream_number, offset in sent.pieces:
                stream = self._streams[key][stream_number]
                self._spool.release(key, stream_number, stream.saved, offset)
                stream.saved = offset
            for key in sent.ends:
                self._skipped.discard(key)
                was_cut_short = self.ends.pop(key).cause is not Cause.EXITED  # and so may have left an empty file
                if self._streams.pop(key, None) or was_cut_short:
                    self._spool.delete(key)
            done += sent.ends
        return done

    @property
    def all_acknowledged(self) -> bool:
        """Whether the server has acknowledged every report on this link."""
        return not self._sent
