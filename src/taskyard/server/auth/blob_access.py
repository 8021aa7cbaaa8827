"""Whose large values are whose. Equal values share a file, so knowing a value's name must not be enough to get it.

Nobody can plant other bytes under a name that someone will use. A function is named by the SHA-256 of its content,
which is checked. The names of segments and results cannot be guessed, and no argument has a name like a result's.
"""

import time
from collections.abc import Iterable

from taskyard.model.access import Caller, Role
from taskyard.model.blob_names import RESULT_PREFIX, is_segment
from taskyard.server.commit.loop import CommitLoop
from taskyard.store.database import Connection

_REMEMBER_SECONDS = 3600.0
_REMEMBER_SEGMENT_SECONDS = 60.0  # there are many, and each is named in a call as soon as it is sent


def is_result(name: str) -> bool:
    """Whether a blob's name is that of a call's result, and not of an argument."""
    return name.startswith(RESULT_PREFIX)


class BlobAccess:
    """Decides who may read a large value, or name it in a call."""

    def __init__(self, loop: CommitLoop) -> None:
        self._loop = loop
        self._had_at: dict[tuple[str, str], float] = {}  # by user and name. After a restart, clients send theirs again

    def note(self, user: str, name: str) -> None:
        """Remember that a user has shown that they have a value's content."""
        self._had_at[user, name] = time.monotonic()

    def may_name(self, caller: Caller, names: Iterable[str]) -> bool:
        """Whether the caller may use these values in calls, having sent or used each. Call it in the loop's turn."""
        if caller.is_admin:
            return True
        for name in names:
            if (caller.user, name) not in self._had_at:
                with self._loop.store.reading() as db:
                    if not _is_held_by(db, caller.user, name):
                        return False
                self.note(caller.user, name)
        return True

    async def may_read(self, caller: Caller, name: str) -> bool:
        """Whether the caller may download a value: a user their own, and a worker one that its attempts need."""
        if caller.role is Role.WORKER:
            jobs = await self._loop.query(lambda db: _jobs_that_need(db, name))
            owners = (each for job in jobs for each in self._loop.scheduler.jobs.workers(job).values())
            return any(owner.token == caller.token for owner in owners)
        if caller.is_admin or (caller.user, name) in self._had_at:
            return True
        return await self._loop.query(lambda db: _is_held_by(db, caller.user, name))

    async def tend(self) -> None:
        """Forget the old uploads."""
        now = time.monotonic()
        self._had_at = {
            (user, name): at
            for (user, name), at in self._had_at.items()
            if now - at < (_REMEMBER_SEGMENT_SECONDS if is_segment(name) else _REMEMBER_SECONDS)
        }


def _is_held_by(db: Connection, user: str, name: str) -> bool:
    """Whether any job of this user refers to the value. A hold for futures has the job's id negated."""
    query = "SELECT 1 FROM blob_holders JOIN jobs ON id = abs(job) WHERE blob_holders.name = ? AND user = ? LIMIT 1"
    return db.execute(query, (name, user)).fetchone() is not None


def _jobs_that_need(db: Connection, name: str) -> list[int]:
    """List the jobs that need a value to run. Holders below -1 are results, and do not count."""
    rows = db.execute("SELECT DISTINCT job FROM blob_holders WHERE name = ? AND holder >= -1", (name,))
    return [job for (job,) in rows]
