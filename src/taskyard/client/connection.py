"""Send requests reliably: start the local server if there is none, and retry while a server restarts."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec

from taskyard.model import api
from taskyard.model.errors import TaskyardError, TooLarge, Unavailable
from taskyard.model.limits import MAX_BODY_BYTES
from taskyard.model.messages.endpoint import Endpoint, parse_endpoint
from taskyard.model.text import decode_json, encode_json
from taskyard.model.units import format_size
from taskyard.system.home import Home, acts_as_task, configured_server
from taskyard.transport import http_client
from taskyard.transport.discovery import Locator
from taskyard.transport.http_client import NoAnswer, escaped

T = TypeVar("T")

_ANSWER_SECONDS = 300.0
_OUTAGE_SECONDS = 60.0  # how long a client that was in touch waits for its server to come back
_BACK_SECONDS = 10.0  # a server that held a wait for this long was back, so its next absence is a new outage
_TAKEOVER_SECONDS = 15.0
_QUICK_TAKEOVER_SECONDS = 2.0  # from a leader that has died; but its addresses may all be one server's
_TASK_OUTAGE_SECONDS = 5.0


class Connection:
    """Finds a client's server, and retries requests until it answers. It keeps no socket open."""

    def __init__(self, server: str | None, home: "str | os.PathLike[str] | None", *, start: bool, revive: bool) -> None:
        configured = parse_endpoint(server) if server else configured_server(home)
        self.home = Home(home)
        self._locator = Locator(configured or Endpoint(socket=self.home.socket), self.home.path)
        self._in_task = acts_as_task(home) and not server  # this process is a task, and uses the server that runs it
        self._may_start = start and not configured and not self._in_task
        self._revive = revive  # a server that was stopped after it had answered may be started again
        self._was_reached = False

    @property
    def locator(self) -> Locator:
        """The `Locator` that tracks the server's addresses.

        Inside a task it follows TASKYARD_SERVER, since a runner outlives its jobs and has the credential of the present
        one.
        """
        if self._in_task and (text := os.environ.get("TASKYARD_SERVER")):
            given = parse_endpoint(text)
            self._locator = self._locator if given == self._locator.given else Locator(given, self.home.path)
        return self._locator

    @property
    def endpoint(self) -> Endpoint:
        return self.locator.now

    def call(
        self,
        method: str,
        path: str,
        kind: type[T],
        data: msgspec.Struct | bytes | None = None,
        *,
        repeatable: bool = True,
        waiting: bool = False,
        headers: str = "",
        timeout: float | None = _ANSWER_SECONDS,
    ) -> T:
        """Send a request, retrying while the server is away, and decode the answer as `kind`.

        `data` is the query of a GET, and otherwise the body, which is sent as it is if it is bytes. A request that is
        not `repeatable` is never sent twice. A `waiting` request never restarts a server that was stopped.
        """
        if isinstance(data, bytes):
            body = data
        elif data is None or method == "GET":
            body, path = b"", _with_query(path, data)
        elif len(body := encode_json(data)) > MAX_BODY_BYTES:
            limit = format_size(MAX_BODY_BYTES)
            raise TooLarge(f"the request is past the limit of {limit}. Split it into several jobs.")

        def send(locator: Locator) -> bytes:
            return http_client.request(locator.refresh(), method, path, body, headers, timeout, locator.learn)

        return decode_json(self._until_answered(send, repeatable=repeatable, waiting=waiting), kind)

    def begin(self, path: str, query: msgspec.Struct) -> http_client.Answer:
        """Send a `waiting` GET as `call` does, and return its answer before the body has been read."""

        def send(locator: Locator) -> http_client.Answer:
            target = _with_query(path, query)
            return http_client.begin(locator.refresh(), "GET", target, b"", "", _ANSWER_SECONDS, locator.learn)

        return self._until_answered(send, repeatable=True, waiting=True)

    def _until_answered(self, send: Callable[[Locator], T], *, repeatable: bool, waiting: bool) -> T:
        """Call `send` until it gets an answer, or until the server has been away for too long."""
        in_touch = (waiting or not self._revive) and self._was_reached  # the server was there, and has gone away
        failed_at = None
        while True:
            began = time.monotonic()
            try:
                answer = send(self.locator)
            except NoAnswer as failure:
                if failure.sent and not repeatable:
                    raise Unavailable(
                        "the server went away in mid-request. Check the outcome with `taskyard ls`."
                    ) from None
                in_touch |= failure.sent
                now = time.monotonic()
                was_back = waiting and failure.sent and now - began > _BACK_SECONDS
                failed_at = now if failed_at is None or was_back else failed_at
                self._recover(failure, in_touch, now - failed_at)
            else:
                self._was_reached = True
                return answer

    def _recover(self, failure: NoAnswer, in_touch: bool, failing_seconds: float) -> None:
        """Prepare for the next try, starting the local server if allowed. Raise `Unavailable` once time is up."""
        if failing_seconds >= self._patience_seconds(failure, in_touch):
            raise Unavailable(self._standby_problem() or self._no_answer(failure))
        if self._may_start:
            from taskyard.client.daemon import local

            local.ensure_running(self.home, unless_stopped=in_touch)
        time.sleep(min(failing_seconds / 4, 0.25))

    def _patience_seconds(self, failure: NoAnswer, in_touch: bool) -> float:
        """Return how long to keep retrying after this failure."""
        if not in_touch and (failure.may_pass or self.locator.has_standby):
            return _TAKEOVER_SECONDS
        if in_touch or self._may_start:
            return _OUTAGE_SECONDS
        return _TASK_OUTAGE_SECONDS if self._in_task else _QUICK_TAKEOVER_SECONDS * (len(self.endpoint.addresses) > 1)

    def _standby_problem(self) -> str | None:
        """Return why the local server cannot serve, if it is a standby, and otherwise None."""
        if not (given := self.locator.given).socket:
            return None
        with suppress(NoAnswer, TaskyardError):
            status = decode_json(http_client.request(given, "GET", "/server", timeout=2), api.ServerStatus)
            if not status.leader:
                return f"the server stands by: {status.problem or 'its leader does not answer. Check --listen there.'}"
        return None

    def _no_answer(self, failure: NoAnswer) -> str:
        """Return the error message for a server that cannot be reached."""
        is_local = self.locator.given.socket == self.home.socket
        remedy = "Start it." if is_local else "Start it, or check TASKYARD_SERVER and your `taskyard login`."
        return f"no server answers at {self.endpoint} ({failure}). {remedy}"


def _with_query(path: str, query: msgspec.Struct | None) -> str:
    """Return a path with the fields of `query` as its query string."""
    if query is None:
        return path
    return path + "?" + "&".join(f"{name}={escaped(str(v))}" for name, v in msgspec.to_builtins(query).items())
