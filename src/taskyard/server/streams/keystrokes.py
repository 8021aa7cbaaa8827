"""Carry what is typed under `run --pty` to its task.

Keys may be passwords, so they are never written down: the sender keeps each piece until the task's keeper has taken it.
"""

from dataclasses import dataclass

from taskyard.core.scheduler import events
from taskyard.model import api, wire
from taskyard.model.command.recipe import Window
from taskyard.server.commit.inbox import Peer
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.commit.notifier import Topic, deadline_in
from taskyard.server.streams.stdin import SENDER_GONE_SECONDS


@dataclass(slots=True)
class _Session:
    heard_at: float
    taken: int = 0  # the offset up to which the keeper has the input
    chunk: api.InputChunk | None = None
    key: wire.Key | None = None
    link: Peer | None = None
    is_asking: bool = False
    window_sent: Window | None = None


class KeystrokeRelay:
    def __init__(self, loop: CommitLoop) -> None:
        self._loop = loop
        self._sessions: dict[int, _Session] = {}

    def expect(self, job: int) -> _Session:
        return self._sessions.setdefault(job, _Session(self._loop.clock.now()))

    async def receive(self, job: int, chunk: api.InputChunk) -> api.InputReceipt:
        loop, session, deadline = self._loop, self.expect(job), deadline_in(5)
        session.heard_at, session.chunk = loop.clock.now(), chunk
        with loop.notifier.watching(job, Topic.INPUT | Topic.FINISHED) as taken:
            self._pass_on(session)
            while chunk.data and session.taken < chunk.offset + len(chunk.data) and loop.is_unfinished(job):
                if not await loop.notifier.wait(taken, deadline):
                    break
        return api.InputReceipt(max(session.taken, chunk.offset), loop.is_unfinished(job))

    def want(self, job: int, want: wire.WantInput, link: Peer) -> None:
        session = self.expect(job)
        if link is not session.link:
            session.window_sent = None
        session.key, session.link, session.taken, session.is_asking = want.key, link, want.offset, True
        self._pass_on(session)
        self._loop.notifier.publish(job, Topic.INPUT)

    def _pass_on(self, session: _Session) -> None:
        if not (session.chunk and session.key and session.link):
            return
        if (window := session.chunk.window) and window != session.window_sent:
            session.window_sent = window
            session.link.send(wire.Resize(session.key, window.rows, window.columns))
        if session.is_asking and session.chunk.data and session.chunk.offset == session.taken:
            session.is_asking = False
            session.link.send(wire.Input(session.key, session.taken, session.chunk.data))

    async def tend(self) -> None:
        """A task ends with its terminal, also when `run` was killed and could not say so."""
        for job, session in list(self._sessions.items()):
            if self._loop.clock.now() - session.heard_at > SENDER_GONE_SECONDS:
                await self._loop.handle(events.Cancel({job: None}, api.Cancel()))
            elif self._loop.is_unfinished(job):
                continue
            del self._sessions[job]
