"""What a server has for as long as its process lives, whether it leads or stands by."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from taskyard.server.automatic import AutomaticWorker
from taskyard.system.home import Home, ServerOptions, is_still_at

log = logging.getLogger("taskyard")


@dataclass(slots=True)
class Process:
    """The server's process: its socket, its lock, its automatic worker, and the signal that ends it."""

    home: Home  # its state folder
    lock: int  # the descriptor by which it holds that folder's lock
    options: ServerOptions
    listener: socket.socket  # the Unix socket
    worker: AutomaticWorker
    on_listening: Callable[[], None]  # called whenever it begins to answer requests
    ending: "asyncio.Future[int]" = field(init=False)  # the signal that ends it
    _has_ended: bool = False  # `end` has done its work

    def begin(self) -> None:
        """Begin to handle signals, once the event loop runs."""
        loop = asyncio.get_running_loop()
        self.ending = loop.create_future()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            loop.add_signal_handler(number, self._on_signal, number)
        if not self.options.worker:  # one that is wanted starts only once the settings are known
            self.worker.dismiss()

    def _on_signal(self, number: int) -> None:
        """Record the first signal that asks the server to end."""
        if not self.ending.done():
            self.ending.set_result(number)

    @property
    def is_stopping(self) -> bool:
        """Whether the server was told to stop for good, and not only to restart."""
        return self.ending.done() and self.ending.result() != signal.SIGUSR1

    def tend(self) -> None:
        """Look after the automatic worker, and exit if the state folder has been deleted."""
        self._exit_if_displaced()
        self.worker.tend()

    def end(self) -> None:
        """If the server was told to stop, leave the marker that says so and dismiss the automatic worker."""
        self._exit_if_displaced()
        if self.is_stopping and not self._has_ended:
            self._has_ended = True
            with suppress(OSError):
                Path(self.home.stopped_marker).touch()
            self.worker.dismiss()

    def _exit_if_displaced(self) -> None:
        """Exit at once if the lock file is no longer this server's.

        Nothing is tidied up, since whatever is at those paths belongs to another server.
        """
        if not is_still_at(self.lock, self.home.server_lock):
            log.error("%s was deleted", self.home.path)
            os._exit(0)
