"""Notice a program that speaks only PMIx, such as one built with Open MPI.

Without a PMIx server, each of its tasks would run as a world of its own and succeed. So the tasks are told of a server
on the loopback address. It serves nothing, and only shows that a task has come to it.
"""

import os
import selectors
import socket
from contextlib import suppress
from functools import partial

from taskyard.slurm.job_steps.mpi.exchange import Broken

_URI_VERSIONS = ("2", "21", "3", "4", "41")  # each release of PMIx reads the variables up to its own
_MOST_CALLERS = 64
_COMPLAINT = (
    "this program's MPI library speaks only PMIx, as Open MPI does, so srun cannot join its tasks into one world.\n"
    "Start it with mpirun in the job's script. To run its tasks apart from each other, give srun --mpi=none."
)


class PmixDecoy:
    """A listener that raises Broken, from a callback in the selector, when one of the step's tasks greets it."""

    def __init__(self, selector: selectors.BaseSelector) -> None:
        self._selector = selector
        # A client's greeting names its namespace. Others on this machine cannot know it, so they cannot stop the step.
        self._namespace = f"taskyard-{os.urandom(12).hex()}"
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)
        self._callers: dict[socket.socket, bytes] = {}  # each with the end of what it has sent, oldest first
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def variables(self, rank: int) -> dict[str, str]:
        """Return the variables that lead a task's PMIx client here."""
        uri = f"srun.0;tcp4://127.0.0.1:{self._listener.getsockname()[1]}"
        uris = {f"PMIX_SERVER_URI{version}": uri for version in _URI_VERSIONS}
        return uris | {"PMIX_NAMESPACE": self._namespace, "PMIX_RANK": str(rank)}

    def close(self) -> None:
        """Stop listening, and hang up on every caller."""
        for each in (self._listener, *self._callers):
            each.close()

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            caller, _ = self._listener.accept()
            self._callers[caller] = b""
            self._selector.register(caller, selectors.EVENT_READ, partial(self._read, caller))
        if len(self._callers) > _MOST_CALLERS:
            self._drop(next(iter(self._callers)))

    def _read(self, caller: socket.socket) -> None:
        """Look for the namespace in what a caller sends. A task gets no answer, so it waits until it is stopped."""
        if caller not in self._callers:
            return
        data = b""
        with suppress(ConnectionError):
            data = caller.recv(4096)
        if self._namespace.encode() in (seen := self._callers[caller] + data):
            raise Broken(_COMPLAINT)
        self._callers[caller] = seen[-len(self._namespace) :]
        if not data:
            self._drop(caller)

    def _drop(self, caller: socket.socket) -> None:
        del self._callers[caller]
        self._selector.unregister(caller)
        caller.close()
