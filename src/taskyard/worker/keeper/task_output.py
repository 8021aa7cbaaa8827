"""The stdout and stderr of one attempt: open its pipes or terminal, and write what comes to the spool or to files."""

import math
import os
import select
import stat
import time
from functools import partial

from taskyard.model.command.recipe import Window
from taskyard.model.messages.wire import STDERR, STDOUT
from taskyard.system import pipes
from taskyard.worker.disk.brief_output import HoldingWriter
from taskyard.worker.keeper.launcher import Launcher
from taskyard.worker.keeper.messages import Launch
from taskyard.worker.keeper.output_files import SharedFile
from taskyard.worker.keeper.terminal import open_terminal

NOTIFY_SECONDS = 0.02
_ECHO_SECONDS = 0.001
# A read of 128K or more has the C library map and unmap memory, which is slow for a line. So only a flood gets one.
_READ_BYTES, _FLOOD_READ_BYTES = 64 * 1024, 256 * 1024
_FLOOD_BYTES = 8 * 1024 * 1024  # after this much output, its pipe is enlarged
_MOST_DRAINING_READS = 64  # a process outside the tree may hold the pipe too, and write for ever


class TaskOutput:
    """Catches one attempt's output. Each method that writes returns the problem if the disk cannot take it."""

    def __init__(self, launch: Launch, launcher: Launcher, poller: "select.poll", spool: str) -> None:
        self.launch = launch
        self.launcher = launcher
        self.poller = poller
        self.writer = HoldingWriter(spool, launch.key, launch.min_free_disk_bytes)
        if launch.is_runner:
            self.writer.flush()
        self.streams: dict[int, int] = {}  # STDOUT or STDERR, by the reading end of each pipe
        self.caught_bytes = 0  # since a pipe was last enlarged
        self.read_bytes = _READ_BYTES  # the most to read at once
        self.shared_files: dict[int, SharedFile] = {}  # by stream
        # To close at the end. Writing ends stay open too, so only data wakes the keeper.
        self.descriptors: list[int] = []
        self.terminal: int | None = None  # our side of the pseudo-terminal, under --pty
        self.is_merged = False  # stdout and stderr go to one terminal, or both to the file of --output
        self.notify_seconds = NOTIFY_SECONDS  # how long output may wait before the agent is told
        self.notify_at = math.inf  # when to tell the agent of new output, by the monotonic clock

    def open(self) -> tuple[int, int]:
        """Return the descriptors for the task's stdout and stderr, which are the same if both go to one place."""
        recipe = self.launcher.recipe
        if recipe.pty:
            return self._open_terminal(recipe.pty)
        self.is_merged = recipe.output is not None and recipe.error in (None, recipe.output)
        stdout = self._open_stream(recipe.output, STDOUT)
        return stdout, stdout if self.is_merged else self._open_stream(recipe.error, STDERR)

    def _open_stream(self, path: bytes | None, stream: int) -> int:
        """Return the descriptor for a stream of the task that goes to `path`, or to the spool if that is None."""
        if path is not None:
            file, shared = self.launcher.open_file(path, self.launch)
            if not stat.S_ISREG(os.fstat(file).st_mode):
                # A named pipe or a device, on which the task may block and the keeper must not.
                self.descriptors.append(file)
                os.set_blocking(file, True)
                return file
            self.writer.divert(stream, file)
            if shared:
                self.shared_files[stream] = shared
        return self._watch(os.pipe(), stream)

    def _open_terminal(self, window: Window) -> tuple[int, int]:
        """Open a pseudo-terminal of this size, and return the task's side as both its stdout and its stderr."""
        self.terminal, theirs = open_terminal(window)
        self.is_merged, self.notify_seconds = True, _ECHO_SECONDS
        return self._watch((self.terminal, theirs), STDOUT), theirs

    def _watch(self, ends: tuple[int, int], stream: int) -> int:
        """Watch the reading end of a pipe or terminal for output of this stream, and return the writing end."""
        reading, writing = ends
        self.descriptors += reading, writing
        self.streams[reading] = stream
        self.poller.register(reading, select.POLLIN)
        return writing

    def catch(self, descriptor: int) -> str | None:
        """Read once from a pipe or terminal of the task, and write what came."""
        try:
            stream, data = self.streams[descriptor], os.read(descriptor, self.read_bytes)
        except BlockingIOError:  # Ctrl-C discards what a terminal had yet to show
            return None
        self.caught_bytes += len(data)
        if len(data) == _READ_BYTES:
            self.read_bytes = _FLOOD_READ_BYTES
        if self.caught_bytes >= _FLOOD_BYTES and self.terminal is None:
            self.caught_bytes = 0
            pipes.enlarge(descriptor, _FLOOD_READ_BYTES)
        return self.write(stream, self.shared_files[stream].whole_lines(data) if stream in self.shared_files else data)

    def write(self, stream: int, data: bytes) -> str | None:
        """Write output to the spool or the user's file."""
        if not data:
            return None
        if file := self.shared_files.get(stream):
            problem = file.append(data, partial(self.writer.write, stream))
        else:
            problem = self.writer.write(stream, data)
        self.notify_at = min(self.notify_at, time.monotonic() + self.notify_seconds)
        return problem

    def warn(self, text: str) -> str | None:
        """Add a line to the task's stderr, unless that goes to a device or a named pipe."""
        stream, ending = STDOUT if self.is_merged else STDERR, "\n" if self.terminal is None else "\r\n"
        if stream not in self.streams.values():
            return None
        return self.write(stream, f"taskyard: {text}{ending}".encode())

    def drain(self) -> str | None:
        """Write out what the task left in its pipes, once all its processes have ended."""
        problem = None
        for _ in range(_MOST_DRAINING_READS):
            if not (readable := [descriptor for descriptor, _ in self.poller.poll(0) if descriptor in self.streams]):
                break
            for descriptor in readable:
                problem = self.catch(descriptor) or problem
        for stream, file in self.shared_files.items():
            problem = self.write(stream, file.rest()) or problem
        return problem

    def close(self) -> None:
        """Close the spool, the user's files, and the pipes or the terminal."""
        self.writer.close()
        for descriptor in self.descriptors:
            os.close(descriptor)
