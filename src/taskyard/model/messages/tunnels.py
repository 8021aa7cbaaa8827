"""The messages that open a tunnel, which is a byte stream between a client and a running task.

The client opens a WebSocket to the server and sends a request. The server tells the task's worker, which opens a
WebSocket of its own, so that a worker needs no open port. Each side sends one message of those here and gets a
`Verdict`. All that follows is the tunnel's data.
"""

from typing import Annotated

import msgspec

from taskyard.model.errors import TaskyardError, error_for
from taskyard.model.messages.guests import Exec
from taskyard.model.protocol import API

CLIENT_PATH = f"{API}/tunnel"
WORKER_END_PATH = f"{API}/tunnel-end"
MAX_MESSAGE_BYTES = 1024 * 1024


class Port(msgspec.Struct, tag=True, frozen=True):
    """A target: a TCP port on the loopback interface of the task's worker."""

    number: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 0  # 0 is the port that a service's replica was given


Target = Port | Exec  # what a tunnel leads to on the worker


class ToTask(msgspec.Struct, tag=True):
    """From a client: open a tunnel to a running task."""

    id: str  # a task, or a job that has one running task
    target: Target


class ToService(msgspec.Struct, tag=True):
    """From a client: open a tunnel to a service, whose replicas then share the requests that it carries."""

    name: str  # NAME for the caller's own, or OWNER/NAME


class Verdict(msgspec.Struct):
    """Whether a tunnel is open and, if it is not, why."""

    error: str = ""
    http_status: int = 200  # tells the kind of error

    @classmethod
    def refusing(cls, error: TaskyardError) -> "Verdict":
        """Return the verdict that carries this error to the other side."""
        return cls(str(error), error.http_status)

    def check(self) -> None:
        """Raise the error that the verdict carries, if it has one."""
        if self.error:
            raise error_for(self.http_status, self.error)


class WorkerEnd(msgspec.Struct):
    """From a worker: this connection is the end of the tunnel that `wire.OpenTunnel` asked for."""

    ticket: str
    verdict: Verdict


Request = ToTask | ToService
