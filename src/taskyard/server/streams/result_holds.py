"""Free the large results that are kept for futures, once their client has let go of them or has gone.

Such a result outlasts its job, so that `result()` works after an executor has shut down.
"""

from functools import partial

from taskyard.model.call_graph import UNSEEN_HOLDER_SECONDS
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.streams.leases import client_of
from taskyard.store import values
from taskyard.store.database import Connection
from taskyard.system import presence


class ResultHolds:
    """Tracks the clients for which the store holds results. Time counts only while the server is up."""

    def __init__(self, loop: CommitLoop) -> None:
        self._loop = loop
        self._clients: dict[int, str] = {}  # the name of the client of each job with held results
        self._heard_at: dict[int, float] = {}  # when that client last spoke of the job, on the loop's clock

    async def release(self, job: int, starts: list[int] | None) -> None:
        """Free the results of the outcomes that begin at these positions or, with None, all of the job's."""
        if job in self._heard_at:
            self._heard_at[job] = self._loop.clock.now()
        if starts != []:
            await self._loop.apply(lambda: self._loop.batch.values.released.append((job, starts)))

    async def tend(self) -> None:
        """Free the results of the clients that have ended, or that cannot be seen and have long been silent."""
        self._clients = await self._loop.query(partial(_clients_of_holds, known=self._clients))
        now = self._loop.clock.now()
        self._heard_at = {job: self._heard_at.get(job, now) for job in self._clients}
        is_alive = {client: presence.is_alive(client) for client in set(self._clients.values())}
        for job, client in self._clients.items():
            is_overdue = is_alive[client] is None and now - self._heard_at[job] > UNSEEN_HOLDER_SECONDS
            if is_alive[client] is False or is_overdue:
                await self.release(job, None)


def _clients_of_holds(db: Connection, known: dict[int, str]) -> dict[int, str]:
    """Return the client of each job that has held results. Those in `known` are not read again."""
    return {job: known.get(job) or client_of(db, job) for job in values.jobs_with_held_results(db)}
