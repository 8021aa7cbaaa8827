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
    home: Home
    lock: int
    options: ServerOptions
    listener: socket.socket
    worker: AutomaticWorker
    on_listening: Callable[[], None]
    ending: "asyncio.Future[int]" = field(init=False)  # the signal that ends it
    _has_ended: bool = False

    def begin(self) -> None:
        loop = asyncio.get_running_loop()
        self.ending = loop.create_future()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            loop.add_signal_handler(number, self._hear, number)
        if not self.options.worker:  # one that is wanted starts only once the settings are known
            self.worker.dismiss()

    def _hear(self, number: int) -> None:
        if not self.ending.done():
            self.ending.set_result(number)

    @property
    def is_stopping(self) -> bool:
        """For good, and not for a restart."""
        return self.ending.done() and self.ending.result() != signal.SIGUSR1

    def tend(self) -> None:
        self._exit_if_displaced()
        self.worker.tend()

    def end(self) -> None:
        """Do what a stop asks for, if one has come."""
        self._exit_if_displaced()
        if self.is_stopping and not self._has_ended:
            self._has_ended = True
            with suppress(OSError):
                Path(self.home.stopped_marker).touch()
            self.worker.dismiss()

    def _exit_if_displaced(self) -> None:
        """With no tidying up, since whatever is at those paths belongs to another server."""
        if not is_still_at(self.lock, self.home.server_lock):
            log.error("%s was deleted", self.home.path)
            os._exit(0)
