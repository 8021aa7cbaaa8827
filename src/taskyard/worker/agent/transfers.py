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

from taskyard.model import blob_names
from taskyard.model.endpoint import Endpoint
from taskyard.model.errors import TaskyardError, Unauthorized, Unavailable
from taskyard.model.wire import Assign, Ended
from taskyard.pickling import results
from taskyard.pickling.stored import ALONE_BYTES
from taskyard.transport import blob_folder, blobs
from taskyard.transport.discovery import Locator
from taskyard.worker.options import WorkerOptions

log = logging.getLogger("taskyard")
_KEEP_SECONDS = 600.0
_KEEP_SEGMENT_SECONDS = 10.0  # a segment is seldom needed again, unless that is soon
_KEEP_BYTES = 1024**3
_KEEP_LINK_SECONDS = 0.02
_PAUSE_SECONDS = 0.5


def drop_unused_segments(assign: Assign) -> None:
    """Remove from an assignment's blobs those segments that only the calls which were submitted with it need."""
    if sum(map(blob_names.is_argument_segment, assign.blobs)) > 1:
        used = blob_names.argument_segments_in(assign.items)
        assign.blobs = [name for name in assign.blobs if name in used or not blob_names.is_argument_segment(name)]


class Transfers:
    """Downloads blobs into a cache and uploads large results, in threads, and retries while the server is away."""

    def __init__(self, options: WorkerOptions, server: Endpoint, results_to_keep: set[str]) -> None:
        self.locator = Locator(server, options.home)  # tracks the addresses of the server and its standbys
        self._cache, self._results = options.file("blobs"), options.file("results")
        shutil.rmtree(self._cache, ignore_errors=True)
        for folder in (self._cache, self._results):
            os.makedirs(folder, exist_ok=True)
        self.delete_results(set(os.listdir(self._results)) - results_to_keep)
        # Each cached blob's last use, by path, since each account has its own cache.
        self._used_at: dict[str, float] = {}
        self._sizes: dict[str, int] = {}  # in bytes, by path
        self._linked: dict[str, str] = {}  # by path, the name of each blob that is a link to the server's file
        self._dropping: asyncio.TimerHandle | None = None  # the timer for deleting the links that nothing needs
        self._fetching: dict[str, asyncio.Task[None]] = {}  # the downloads in progress, by path
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def server(self) -> Endpoint:
        """The endpoint of whichever server now leads."""
        return self.locator.now

    def has(self, cache: str, names: Iterable[str]) -> bool:
        """Return whether all these blobs are in the folder `cache`, after linking those that need no download.

        It also notes that they have been used.
        """
        now = time.monotonic()
        for name in names:
            if (path := f"{cache}/{name}") in self._used_at:
                self._used_at[path] = now
            elif path not in self._linked and not self._link(cache, name):
                return False
        return True

    def _link(self, cache: str, name: str) -> bool:
        """Link one of the server's segments into a cache, and return whether that was possible."""
        path = f"{cache}/{name}"
        if not blob_names.is_segment(name) or path in self._fetching or not (folder := blob_folder.find(self.server)):
            return False
        try:
            if cache != self._cache:
                os.chmod(f"{folder}/{name}", 0o644)  # for whoever can reach the account's folder
            os.link(f"{folder}/{name}", path)
        except OSError:
            return False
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
                    self._used_at[path], self._sizes[path] = time.monotonic(), os.stat(path).st_size

    def _shares_a_disk(self) -> bool:
        """Return whether this worker can link the server's blobs."""
        with suppress(OSError):
            if folder := blob_folder.find(self.server):
                return os.stat(folder).st_dev == os.stat(self._results).st_dev
        return False

    def fetch(self, cache: str, names: list[str], then: Callable[[str | None], None]) -> None:
        """Download the missing blobs in the background. Then call `then` with None, or with why that failed."""

        async def all_of_them() -> None:
            try:
                for name in names:
                    if (path := f"{cache}/{name}") not in self._fetching and not self.has(cache, [name]):
                        self._fetching[path] = asyncio.create_task(self._fetch(name, path))
                    if path in self._fetching:
                        await self._fetching[path]
            except (TaskyardError, OSError) as error:
                then(f"a value that it needs cannot be had: {error}")
            else:
                then(None)

        self._keep(asyncio.create_task(all_of_them()))

    async def _fetch(self, name: str, path: str) -> None:
        """Download one blob to `path`, and leave no file if that fails."""

        def download() -> None:
            with open(path, "wb") as file:
                os.fchmod(file.fileno(), 0o644)  # for whoever can reach its folder
                blobs.download(self.server, name, file)
                self._sizes[path] = file.tell()

        try:
            await _until_the_server_answers(download)
            self._used_at[path] = time.monotonic()
        except (TaskyardError, OSError):
            with suppress(FileNotFoundError):
                os.unlink(path)
            raise
        finally:
            del self._fetching[path]

    def send(self, name: str, then: Callable[[], None]) -> None:
        """Give the server a large result, in the background if that takes time. Then call `then`, even on failure."""
        if not blob_names.must_sync(name) and self._hand_over(name):
            then()
            return

        def upload() -> None:
            # After a reboot the file may be gone. The client is then told that the value is.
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
        spare = [path for path in self._used_at if os.path.basename(path) not in needed]
        for path in sorted(spare, key=self._used_at.__getitem__, reverse=True):
            patience = _KEEP_SEGMENT_SECONDS if blob_names.is_segment(os.path.basename(path)) else _KEEP_SECONDS
            if self._used_at[path] >= now - (5 if everything else patience) and kept_bytes < _KEEP_BYTES:
                kept_bytes += self._sizes[path]
                continue
            del self._used_at[path], self._sizes[path]
            with suppress(FileNotFoundError):
                os.unlink(path)


async def _until_the_server_answers(transfer: Callable[[], None]) -> None:
    """Run a transfer in a thread, again and again while the server is unavailable."""
    while True:
        with suppress(Unavailable, Unauthorized):  # for the latter, the agent ends the worker
            return await asyncio.to_thread(transfer)
        await asyncio.sleep(_PAUSE_SECONDS)
