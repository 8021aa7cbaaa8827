"""Carry what is typed under `run --pty` to its task.

Keys may be passwords, so they are never written down: the sender keeps each piece until the task's keeper has taken it.
"""

from dataclasses import dataclass
from functools import partial
from math import inf

from taskyard.core.scheduler import events
from taskyard.model import api
from taskyard.model.command.recipe import Window
from taskyard.model.messages import wire
from taskyard.server.commit.inbox import Peer
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.commit.notifier import Topic, deadline_in
from taskyard.server.streams.stdin import SENDER_GONE_SECONDS
from taskyard.store import commands


@dataclass(slots=True)
class _Terminal:
    """The state of the input between one `run --pty` and its task."""

    heard_at: float  # when the sender last called; infinite while a detachable job has none
    sender: str = ""  # the name of the one that may type, for a detachable job
    taken: int = 0  # the offset up to which the keeper has the input
    chunk: api.InputChunk | None = None  # the sender's latest
    key: wire.Key | None = None  # of the attempt that last asked for input
    link: Peer | None = None  # to that attempt's worker
    is_asking: bool = False  # its request has not been answered
    window_sent: Window | None = None  # the size that was last sent on that link


class KeystrokeRelay:
    """Passes keys and window sizes from clients to the workers of their tasks."""

    def __init__(self, loop: CommitLoop) -> None:
        self._loop = loop
        self._terminals: dict[int, _Terminal] = {}  # by job

    def expect(self, job: int) -> _Terminal:
        """Return a job's terminal, and start the time within which its sender must be heard if it is new."""
        return self._terminals.setdefault(job, _Terminal(self._loop.clock.now()))

    def has_sender(self, job: int) -> bool:
        """Whether somebody's terminal is attached to this job."""
        return job in self._terminals and self._terminals[job].heard_at != inf

    async def receive(self, job: int, chunk: api.InputChunk) -> api.InputReceipt:
        """Pass on a piece of input, and wait a few seconds for the task's keeper to take it."""
        loop, terminal = self._loop, self.expect(job)
        if terminal.sender not in ("", chunk.sender) and not chunk.takes_over:
            return api.InputReceipt(chunk.offset, wanted=False, replaced=True)
        terminal.sender, terminal.heard_at = chunk.sender, loop.clock.now()
        terminal.chunk = chunk
        deadline = deadline_in(5)
        with loop.notifier.watching(job, Topic.INPUT | Topic.FINISHED) as taken:
            self._pass_on(terminal)
            while chunk.data and terminal.taken < chunk.offset + len(chunk.data) and loop.is_unfinished(job):
                if not await loop.notifier.wait(taken, deadline):
                    break
        return api.InputReceipt(
            max(terminal.taken, chunk.offset), loop.is_unfinished(job), listening=terminal.is_asking
        )

    def want(self, job: int, want: wire.WantInput, link: Peer) -> None:
        """Take a keeper's request for more input, which also confirms what it has taken so far."""
        terminal = self.expect(job)
        if link is not terminal.link:
            terminal.window_sent = None
        terminal.key, terminal.link = want.key, link
        terminal.taken = want.offset
        terminal.is_asking = True
        self._pass_on(terminal)
        self._loop.notifier.publish(job, Topic.INPUT)

    def _pass_on(self, terminal: _Terminal) -> None:
        """Send the worker the window's size if that has changed, and the waiting input if its keeper has asked."""
        if not (terminal.chunk and terminal.key and terminal.link):
            return
        if (window := terminal.chunk.window) and window != terminal.window_sent:
            terminal.window_sent = window
            terminal.link.send(wire.Resize(terminal.key, window.rows, window.columns))
        if terminal.is_asking and terminal.chunk.data and terminal.chunk.offset == terminal.taken:
            terminal.is_asking = False
            terminal.link.send(wire.Input(terminal.key, terminal.taken, terminal.chunk.data))

    async def tend(self) -> None:
        """Forget the terminals of finished jobs, and cancel the jobs whose sender has gone.

        A task ends with its terminal, also when `run` was killed and could not say so, unless it is detachable.
        """
        for job, terminal in list(self._terminals.items()):
            if not self._loop.is_unfinished(job):
                del self._terminals[job]
            elif self._loop.clock.now() - terminal.heard_at > SENDER_GONE_SECONDS:
                if not (await self._loop.query(partial(commands.spec_of_job, job=job))).detachable:
                    await self._loop.handle(events.Cancel({job: None}, api.Cancel()))
                terminal.heard_at = inf
