"""The few lines that a quick command prints, which travel with its end and are kept in the journal.

Making, reading and deleting a spool file for them would take a tenth as long as the command itself.
"""

from collections.abc import Mapping

from taskyard.model.messages.wire import STDOUT, Key
from taskyard.worker.disk.spool import SpoolReader, SpoolWriter

Brief = tuple[bytes, bytes]  # all of an attempt's stdout and stderr
_MOST_BYTES = 1024


class HoldingWriter(SpoolWriter):
    """Holds an attempt's first output in memory, until there is too much of it or `flush` is called."""

    brief: Brief | None = None  # what it holds
    _may_hold = True

    def divert(self, stream: int, descriptor: int) -> None:
        self._may_hold = False
        super().divert(stream, descriptor)

    def write(self, stream: int, data: bytes) -> str | None:
        if not self._may_hold or sum(self.sizes) + len(data) > _MOST_BYTES:
            return self.flush() or super().write(stream, data)
        out, err = self.brief or (b"", b"")
        self.brief = out, err = (out + data, err) if stream == STDOUT else (out, err + data)
        self.sizes = len(out), len(err)
        return None

    def flush(self) -> str | None:
        """Write what it holds to the spool, and hold no more. Return why the attempt must stop, if it must."""
        held, self.brief, self._may_hold = self.brief, None, False
        if held:
            self.sizes = 0, 0
            for stream, data in enumerate(held, STDOUT):
                if data and (problem := super().write(stream, data)):
                    return problem
        return None


class OutputReader(SpoolReader):
    """Reads an attempt's output from the journal if it is there, and otherwise from the spool."""

    def __init__(self, folder: str, briefs: Mapping[Key, Brief]) -> None:
        super().__init__(folder)
        self._briefs = briefs

    def read(self, key: Key, stream: int, offset: int, length: int) -> bytes:
        if brief := self._briefs.get(key):
            return brief[stream - STDOUT][offset : offset + length]
        return super().read(key, stream, offset, length)

    def extent(self, key: Key, stream: int) -> tuple[int, int]:
        if brief := self._briefs.get(key):
            return 0, len(brief[stream - STDOUT])
        return super().extent(key, stream)

    def delete(self, key: Key) -> None:
        if key not in self._briefs:
            super().delete(key)
