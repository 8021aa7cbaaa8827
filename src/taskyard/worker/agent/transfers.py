"""A worker's large values: those that it fetches for calls, and results on their way to the server.

On the server's machine, segments pass between the two as hard links. Elsewhere they are streamed.
"""

import asyncio
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from taskyard.model import blob_names
from taskyard.model.errors import TaskyardError, Unauthorized, Unavailable
from taskyard.model.messages.endpoint import Endpoint
from taskyard.model.messages.wire import Ended
from taskyard.pickling import recycling, results
from taskyard.pickling.stored import ALONE_BYTES
from taskyard.transport import blob_folder, blobs
from taskyard.transport.discovery import Locator
from taskyard.worker.options import WorkerOptions

T = TypeVar("T")
log = logging.getLogger("taskyard")
_KEEP_SECONDS = 600.0
_KEEP_SEGMENT_SECONDS = 10.0  # a segment is seldom needed again, unless that is soon
_KEEP_BYTES = 1024**3
_KEEP_LINK_SECONDS = 0.004
_PAUSE_SECONDS = 0.5
_PREFETCH_MARGIN = 8  # times the size of a piece must stay free, for other downloads and for results


class Piece(NamedTuple):
    """A blob, or the part of a segment that some calls need."""

    name: str
    span: tuple[int, int] | None = None  # its first byte, and the one after its last. None for the whole


@dataclass(slots=True)
class _Cached:
    """A file in a cache. It has holes where a segment was downloaded only in part."""

    used_at: float  # by the monotonic clock
    size: int = 0  # in bytes, without the holes
    spans: set[tuple[int, int] | None] = field(default_factory=set)  # of the pieces that it holds


class Transfers:
    """Downloads blobs into a cache and uploads large results, in threads, and retries while the server is away."""

    def __init__(self, options: WorkerOptions, server: Endpoint, results_to_keep: set[str]) -> None:
        self.locator = Locator(server, options.home)  # tracks the addresses of the server and its standbys
        self._cache, self._results = options.file("blobs"), options.file("results")
        shutil.rmtree(self._cache, ignore_errors=True)
        for folder in (self._cache, self._results):
            os.makedirs(folder, exist_ok=True)
        blob_folder.point(options.file(recycling.FOLDER), blob_folder.recycled_folder(server))  # for its own runners
        self.delete_results(set(os.listdir(self._results)) - results_to_keep)
        self._cached: dict[str, _Cached] = {}  # by path, since each account has its own cache
        self._linked: dict[str, str] = {}  # by path, the name of each blob that is a link to the server's file
        self._dropping: asyncio.TimerHandle | None = None  # the timer for deleting the links that nothing needs
        self._fetching: dict[tuple[str, Piece], asyncio.Task[str | None]] = {}  # the downloads, by cache and piece
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def server(self) -> Endpoint:
        """The endpoint of whichever server now leads."""
        return self.locator.now

    def has_all(self, cache: str, names: list[str]) -> bool:
        """Return whether all these whole blobs are in the folder `cache`, as `has` does for pieces."""
        return self.has(cache, [(name, None) for name in names])

    def has(self, cache: str, pieces: Iterable[tuple[str, tuple[int, int] | None]]) -> bool:
        """Return whether all these pieces are in the folder `cache`, after linking those that need no download.

        It also notes that they have been used.
        """
        now = time.monotonic()
        for name, span in pieces:
            if cached := self._cached.get(path := f"{cache}/{name}"):
                cached.used_at = now
                if span not in cached.spans:
                    return False
            elif path not in self._linked and not self._link(cache, name):
                return False
        return True

    def _link(self, cache: str, name: str) -> bool:
        """Link one of the server's segments into a cache, and return whether that was possible."""
        path = f"{cache}/{name}"
        if not blob_names.is_segment(name) or not blob_folder.find(self.server):
            return False
        if (descriptor := blob_folder.open_blob(self.server, name)) is None:
            return False
        try:
            if cache != self._cache:
                os.fchmod(descriptor, 0o644)  # for whoever can reach the account's folder. It is then never recycled
            os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor, follow_symlinks=True)
        except OSError:
            return False
        finally:
            os.close(descriptor)
        self._linked[path] = name
        return True

    def drop_links_soon(self, needed: Callable[[], set[str]]) -> None:
        """In a moment, delete the links to blobs that are not `needed` then. They would keep the disk space in use."""

        def drop() -> None:
            self._dropping = None
            self._drop_links(needed())

        if self._linked and self._dropping is None:
            self._dropping = asyncio.get_running_loop().call_later(_KEEP_LINK_SECONDS, drop)

    def _drop_links(self, needed: set[str]) -> None:
        for path in [path for path, name in self._linked.items() if name not in needed]:
            del self._linked[path]
            with suppress(FileNotFoundError):
                os.unlink(path)

    def keep_results(self, cache: str, ends: list[Ended]) -> None:
        """Put large results into their account's cache, so that a call which takes one here need not download it."""
        for end in ends:
            size = results.stored_bytes(end.values[0]) if end.blobs else 0
            if size >= ALONE_BYTES and not self._shares_a_disk():
                with suppress(OSError):
                    os.link(f"{self._results}/{end.blobs[0]}", path := f"{cache}/{end.blobs[0]}")
                    self._cached[path] = _Cached(time.monotonic(), size, {None})

    def _shares_a_disk(self) -> bool:
        """Return whether this worker can link the server's blobs."""
        with suppress(OSError):
            if folder := blob_folder.find(self.server):
                return os.stat(folder).st_dev == os.stat(self._results).st_dev
        return False

    def fetch(self, cache: str, names: list[str], then: Callable[[str | None], None]) -> None:
        """Download these whole blobs in the background, as `fetch_pieces` does for pieces."""
        self.fetch_pieces(cache, list(map(Piece, names)), then)

    def fetch_pieces(self, cache: str, pieces: list[Piece], then: Callable[[str | None], None]) -> None:
        """Download the missing pieces in the background. Then call `then` with None, or with why that failed."""

        async def all_of_them() -> None:
            for piece in pieces:
                if (download := self._download(cache, piece)) and (problem := await download):
                    then(f"a value that it needs cannot be had: {problem}")
                    return
            then(None)

        self._keep(asyncio.create_task(all_of_them()))

    def prefetch(self, cache: str, pieces: list[Piece]) -> None:
        """Begin to download the pieces that will be needed soon, unless they could fill the disk."""
        if missing := [each for each in pieces if (cache, each) not in self._fetching and not self.has(cache, [each])]:
            size = sum(each.span[1] - each.span[0] for each in missing if each.span)
            if blob_folder.has_space(cache, _PREFETCH_MARGIN * size, size):
                self.fetch_pieces(cache, missing, lambda problem: None)  # it shows again when the piece is needed

    def _download(self, cache: str, piece: Piece) -> asyncio.Task[str | None] | None:
        """Return the download of a piece, beginning it if need be, or None if the piece is there."""
        if (cache, piece) not in self._fetching and not self.has(cache, [piece]):
            cached = self._cached.setdefault(f"{cache}/{piece.name}", _Cached(time.monotonic()))
            self._fetching[cache, piece] = asyncio.create_task(self._fetch(cache, piece, cached))
        return self._fetching.get((cache, piece))

    async def _fetch(self, cache: str, piece: Piece, cached: _Cached) -> str | None:
        """Download one piece into its file. Return the error if that fails, and leave no file that holds nothing."""
        path, start = f"{cache}/{piece.name}", piece.span[0] if piece.span else 0

        def download() -> int:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                os.fchmod(file.fileno(), 0o644)  # for whoever can reach its folder
                file.seek(start)
                blobs.download(self.server, piece.name, file, piece.span)
                return file.tell() - start

        try:
            size = await _until_the_server_answers(download)
        except (TaskyardError, OSError) as error:
            if not cached.spans and sum((at, each.name) == (cache, piece.name) for at, each in self._fetching) == 1:
                self._evict(path)
            return str(error)
        finally:
            del self._fetching[cache, piece]
        cached.spans.add(piece.span)
        cached.size += size
        cached.used_at = time.monotonic()
        return None

    def _evict(self, path: str) -> None:
        del self._cached[path]
        with suppress(OSError):
            os.unlink(path)

    def send(self, name: str, then: Callable[[], None]) -> None:
        """Give the server a large result, in the background if that takes time. Then call `then`, even on failure."""
        if not blob_names.must_sync(name) and self._hand_over(name):
            then()
            return

        def upload() -> None:
            # After a reboot the file may be gone. The client is then told that the value is lost.
            if not self._hand_over(name):
                with suppress(FileNotFoundError), open(os.path.join(self._results, name), "rb") as file:
                    blobs.put(self.server, name, blobs.Body.of_file(file.fileno()))

        async def run() -> None:
            try:
                await _until_the_server_answers(upload)
            except (TaskyardError, OSError) as error:  # the call's end must still be reported, and then fails
                log.warning("could not send the result of a call to the server: %s", error)
            then()

        self._keep(asyncio.create_task(run()))

    def _hand_over(self, name: str) -> bool:
        """Link a result into the server's folder, and return whether that was possible.

        A file of another account is not linked, since that account could go on writing to it.
        """
        if not (folder := blob_folder.find(self.server)):
            return False
        with suppress(OSError), open(f"{self._results}/{name}", "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            may_link = status.st_uid == os.geteuid() and blob_folder.has_space(folder, status.st_size, 0)
            return may_link and blob_folder.add(folder, name, file.fileno())
        return False

    def _keep(self, task: asyncio.Task[None]) -> None:
        """Hold a reference to a background task until it is done, since the event loop does not."""
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def delete_results(self, names: Iterable[str]) -> None:
        """Delete the files of these large results."""
        for name in names:
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(self._results, name))

    def empty_cache(self) -> None:
        """Delete all blobs that were downloaded for the worker's own account."""
        shutil.rmtree(self._cache, ignore_errors=True)

    def tidy(self, needed: set[str], *, everything: bool) -> None:
        """Evict cached blobs that are not `needed`, keeping the most recently used for a while and within a size.

        With `everything`, only those that were used in the last few seconds are kept.
        """
        self._drop_links(needed)
        now, kept_bytes = time.monotonic(), 0
        needed = needed | {piece.name for _, piece in self._fetching}
        spare = [(path, each) for path, each in self._cached.items() if os.path.basename(path) not in needed]
        for path, cached in sorted(spare, key=lambda pair: -pair[1].used_at):
            patience = _KEEP_SEGMENT_SECONDS if blob_names.is_segment(os.path.basename(path)) else _KEEP_SECONDS
            if cached.used_at >= now - (5 if everything else patience) and kept_bytes < _KEEP_BYTES:
                kept_bytes += cached.size
            else:
                self._evict(path)


async def _until_the_server_answers(transfer: Callable[[], T]) -> T:
    """Run a transfer in a thread, again and again while the server is unavailable."""
    while True:
        with suppress(Unavailable, Unauthorized):  # for the latter, the agent ends the worker
            return await asyncio.to_thread(transfer)
        await asyncio.sleep(_PAUSE_SECONDS)
