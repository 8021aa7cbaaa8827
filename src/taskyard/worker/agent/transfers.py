"""A worker's large values: those that it fetches for calls, and results on their way to the server."""

import asyncio
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from taskyard.model.endpoint import Endpoint
from taskyard.model.errors import TaskyardError, Unauthorized, Unavailable
from taskyard.transport import blobs
from taskyard.transport.discovery import Locator
from taskyard.worker.options import WorkerOptions

log = logging.getLogger("taskyard")
_KEEP_SECONDS = 600.0
_KEEP_BYTES = 1024**3
_PAUSE_SECONDS = 0.5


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
        self._fetching: dict[str, asyncio.Task[None]] = {}  # the downloads in progress, by path
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def server(self) -> Endpoint:
        """The endpoint of whichever server now leads."""
        return self.locator.now

    def has(self, cache: str, names: Iterable[str]) -> bool:
        """Return whether all these blobs are in the folder `cache`, and note that they have been used."""
        now = time.monotonic()
        for name in names:
            if (path := f"{cache}/{name}") not in self._used_at:
                return False
            self._used_at[path] = now
        return True

    def fetch(self, cache: str, names: list[str], then: Callable[[str | None], None]) -> None:
        """Download the missing blobs in the background. Then call `then` with None, or with why that failed."""

        async def all_of_them() -> None:
            try:
                for name in names:
                    if (path := f"{cache}/{name}") not in self._used_at and path not in self._fetching:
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
        """Upload a large result in the background, and then call `then`, even if that failed."""

        def upload() -> None:
            # After a reboot the file may be gone. The client is then told that the value is.
            with suppress(FileNotFoundError), open(os.path.join(self._results, name), "rb") as file:
                blobs.upload(self.server, name, file)

        async def run() -> None:
            try:
                await _until_the_server_answers(upload)
            except (TaskyardError, OSError) as error:  # the call's end must still be reported, and then fails
                log.warning("could not send the result of a call to the server: %s", error)
            then()

        self._keep(asyncio.create_task(run()))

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
        deadline = time.monotonic() - (5 if everything else _KEEP_SECONDS)
        kept_bytes = 0
        spare = [path for path in self._used_at if os.path.basename(path) not in needed]
        for path in sorted(spare, key=self._used_at.__getitem__, reverse=True):
            if self._used_at[path] >= deadline and kept_bytes < _KEEP_BYTES:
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
