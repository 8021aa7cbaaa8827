"""Answer a request with a range of a blob's bytes."""

import os
import weakref
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from starlette.responses import Response, StreamingResponse

from taskyard.model import api
from taskyard.pickling import recycling
from taskyard.server.commit.loop import CommitLoop

HOP_BYTES = 1024 * 1024  # read or written in each trip to a thread, which costs more than a small value's bytes
_MEDIA_TYPE = "application/octet-stream"


class BlobQuery(api.Request):
    """Which bytes of a blob are wanted."""

    start: api.Count = 0  # the first
    stop: api.Count = 2**62  # the one after the last


class _OpenFile:
    """A file that is closed when nothing refers to it, since a response that is cut off is simply dropped."""

    def __init__(self, path: Path) -> None:
        self._descriptor = recycling.open_segment(path)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def read(self, start: int, stop: int) -> bytes:
        """Return the next piece of a range."""
        return os.pread(self._descriptor, min(stop - start, HOP_BYTES), start)


async def file_range(loop: CommitLoop, path: Path, start: int, stop: int) -> Response:
    """Return a response with those bytes of the range that the file has."""
    file = _OpenFile(path)
    stop = min(stop, file.size)
    start = min(start, stop)
    if stop - start <= HOP_BYTES:
        return Response(await loop.in_thread(partial(file.read, start, stop)), media_type=_MEDIA_TYPE)

    async def pieces() -> AsyncIterator[bytes]:
        for offset in range(start, stop, HOP_BYTES):
            yield await loop.in_thread(partial(file.read, offset, stop))

    return StreamingResponse(pieces(), headers={"Content-Length": str(stop - start)}, media_type=_MEDIA_TYPE)
