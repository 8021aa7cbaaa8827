"""The client's methods for services."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from taskyard.client.requests.control import ControlRequests
from taskyard.client.requests.jobs import JobRequests
from taskyard.client.requests.streams import StreamRequests
from taskyard.client.submission.specs import CallOptions, Options, Text, job_spec, to_struct, with_defaults
from taskyard.model.command.service import ServiceSpec, split_name
from taskyard.model.errors import NotFound, TaskyardError

if TYPE_CHECKING:
    import socket

    from taskyard.model.messages import tunnels
    from taskyard.model.reporting.services import ServiceView

_POLL_SECONDS = 0.05
_SILENT_SECONDS = 30.0  # a longer wait for a service is explained, once
_SHOWN_OUTPUT_BYTES = 2000


def service_spec(options: dict[str, Any]) -> ServiceSpec:
    """Take the options that are particular to a service out of `options`, and return them as a `ServiceSpec`."""
    fields = {name: options.pop(name) for name in ServiceSpec.__struct_fields__ if name in options}
    if isinstance(fields.get("replicas"), int):
        fields["replicas"] = str(fields["replicas"])
    if isinstance(fields.get("users"), str):
        fields["users"] = [fields["users"]]
    return to_struct(fields, ServiceSpec)


def _awaited(job: int, states: Iterable[str]) -> str:
    """Say what a service's job is waiting for, given the states of its replicas."""
    if "starting" in states:
        return f"A replica does not answer yet at $PORT, or at its --health path. See `taskyard logs {job}`."
    return f"A replica has yet to start. See `taskyard why {job}`."


class ServiceRequests(JobRequests, ControlRequests, StreamRequests):
    """The part of `Client` that starts, lists and stops services."""

    def start_service(
        self,
        name: str,
        command: Iterable[Text] | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
        **options: Any,
    ) -> ServiceView:
        """Keep a command running as a service, in place of any service of yours with this name.

        The options are those of `taskyard service start`, with `_` for `-`. With `wait`, return only when the service
        is ready. If a replica fails meanwhile, `TaskyardError` is raised, and the new job is stopped unless one of its
        replicas has been ready. Raise `TimeoutError` after `timeout` seconds.
        """
        service = service_spec(options)
        options = with_defaults(
            options | {"name": name, "service": service}, CallOptions if service.python else Options
        )
        submitted = self.create_job(job_spec(command, options))
        for notice in submitted.notices:
            print(f"taskyard: {notice}", file=sys.stderr)
        return self.wait_for_service(name, submitted.id, timeout) if wait else self.service(name)

    def serve(
        self,
        function: Callable[[Any, Any], Any],
        context: object,
        *,
        name: str,
        batch: int | None = None,
        batch_wait: str = "5ms",
        wait: bool = True,
        timeout: float | None = None,
        **options: Any,
    ) -> ServiceView:
        """Start a service that answers JSON requests with `function(loaded context, request)`.

        ```python
        client.serve(predict, model("mini"), name="predict", replicas="0-4", users=["bob"])
        ```

        Each replica loads the context once, and holds the memory and GPUs that the context asks for. The service
        outlives this program. With `batch`, the function takes a list of up to that many requests, and returns a list
        of their answers. A replica waits up to `batch_wait` for a batch to fill.

        The other arguments are those of `start_service`. `replicas` is by default from 1 to the context's
        `max_replicas`. A request is sent to another replica if its own dies, unless `resend` is false.
        """
        from taskyard.client.calls import serving

        fields = serving.service_options(function, context, batch, batch_wait, options)
        return self.start_service(name, wait=wait, timeout=timeout, **fields)

    def services(self) -> list[ServiceView]:
        """List every user's services."""
        from taskyard.model.reporting.services import ServiceView

        return self._call("GET", "/services", list[ServiceView])

    def service(self, name: str) -> ServiceView:
        """Look up a service of yours by its name, or another user's as `"OWNER/NAME"`."""
        owner, name = split_name(name, self.identity().user)
        similar = [each for each in self.services() if each.name == name]
        if found := next((each for each in similar if each.user == owner), None):
            return found
        hints = (f"Did you mean {each.user}/{name}?" for each in similar if each.may_use)
        raise NotFound(f"{owner} has no service {name}. {next(hints, '`taskyard service ls` lists the services.')}")

    def stop_service(self, name: str) -> list[int]:
        """Stop a service, and return the ids of its jobs. Use `wait` on those to see its replicas exit."""
        from taskyard.model.reporting.services import StoppedService, StopService

        return self._call("POST", "/services/stop", StoppedService, StopService(name), repeatable=False).jobs

    def forward(self, listener: socket.socket, request: tunnels.Request, report: Callable[[str], None]) -> None:
        """Carry this account's connections to `listener` through tunnels, until the process is interrupted."""
        import uvloop

        from taskyard.client.requests.forwarding import Forwarder

        uvloop.run(Forwarder(self._connection, request, report).run(listener))

    def wait_for_service(self, name: str, job: int, timeout: float | None = None) -> ServiceView:
        """Wait until this job has taken a service's name over and is ready. See `start_service` for the errors."""
        began, user, has_told = time.monotonic(), self.identity().user, False
        while True:
            view = next((each for each in self.services() if (each.user, each.name) == (user, name)), None)
            if view and view.id > job:
                raise TaskyardError(f"job {view.id} is replacing job {job} as service {name}, or has done so.")
            if view is None or view.id < job:
                problem = view.problem if view and view.problem else f"job {job} has ended"
                raise TaskyardError(f"service {name} did not start: {problem}{self._last_output(job)}")
            own = [each.state for each in view.replicas if each.task.startswith(f"{job}.")]
            is_alone = own.count("ready") == sum(each.state == "ready" for each in view.replicas)  # no old one serves
            if view.state == "idle" or (own.count("ready") >= max(view.min_replicas, 1) and is_alone):
                return view
            if view.problem:
                if not view.has_taken_over:  # or else it may be serving, and what it replaced may be gone
                    self.cancel(job)
                outcome = "goes on, but is not fully ready" if view.has_taken_over else "did not start"
                raise TaskyardError(f"service {name} {outcome}: {view.problem}{self._last_output(job)}")
            waited, cause = time.monotonic() - began, _awaited(job, own)
            if waited > _SILENT_SECONDS and not has_told:
                print(f"taskyard: service {name} is not ready yet. {cause}", file=sys.stderr)
                has_told = True
            if timeout is not None and waited > timeout:
                raise TimeoutError(f"service {name} is not ready after {timeout} seconds. {cause}")
            time.sleep(_POLL_SECONDS)

    def _last_output(self, job: int) -> str:
        """Return the end of what a job has written to stderr, on lines of its own."""
        from taskyard.model.api import OutputQuery

        tail = b""
        for page in self.output(job, OutputQuery(stream="stderr")):
            tail = (tail + b"".join(piece.data for piece in page.pieces))[-_SHOWN_OUTPUT_BYTES:]
        return f"\n{tail.decode(errors='replace')}".rstrip()
