"""Requests that get through: start the local server if there is none, and ride out its restarts."""

import os
import time
from typing import TypeVar

import msgspec

from taskyard.client import transport
from taskyard.client.transport import NoAnswer, escaped
from taskyard.home import Home, configured_server
from taskyard.model.endpoint import Endpoint, parse_endpoint
from taskyard.model.errors import Unavailable
from taskyard.model.text import decode_json, encode_json

T = TypeVar("T")

_ANSWER_SECONDS = 300.0
_OUTAGE_SECONDS = 60.0  # how long a client that was in touch waits for its server to come back
_TAKEOVER_SECONDS = 20.0
_TASK_OUTAGE_SECONDS = 5.0


class Connection:
    def __init__(self, server: str | None, home: "str | os.PathLike[str] | None", *, start: bool, revive: bool) -> None:
        configured = parse_endpoint(server) if server else configured_server(home)
        self.home = Home(home)
        self._endpoint = configured or Endpoint(socket=self.home.socket)
        self._in_task = "TASKYARD_JOB_ID" in os.environ and not server
        self._may_start = start and not configured and not self._in_task
        self._revive = revive
        self._was_reached = False

    @property
    def endpoint(self) -> Endpoint:
        """A runner outlives its jobs, and has the credential of the one that it is working for."""
        if self._in_task and (text := os.environ.get("TASKYARD_SERVER")):
            return parse_endpoint(text)
        return self._endpoint

    def call(
        self,
        method: str,
        path: str,
        kind: type[T],
        data: msgspec.Struct | None = None,
        *,
        repeatable: bool = True,
        waiting: bool = False,
        headers: str = "",
        timeout: float | None = _ANSWER_SECONDS,
    ) -> T:
        """`data` is the query of a GET and else the body. A `waiting` call never revives a stopped server."""
        body = b"" if data is None or method == "GET" else encode_json(data)
        if data is not None and method == "GET":
            path += "?" + "&".join(f"{name}={escaped(str(v))}" for name, v in msgspec.to_builtins(data).items())
        in_touch, failed_at = (waiting or not self._revive) and self._was_reached, None
        while True:
            try:
                content = transport.request(self.endpoint, method, path, body, headers, timeout)
            except NoAnswer as failure:
                if failure.sent and not repeatable:
                    raise Unavailable(
                        "the server went away in mid-request. Check the outcome with `taskyard ls`."
                    ) from None
                in_touch |= failure.sent
                failed_at = failed_at or time.monotonic()
                self._recover(failure, in_touch, time.monotonic() - failed_at)
            else:
                self._was_reached = True
                return decode_json(content, kind)

    def _recover(self, failure: NoAnswer, in_touch: bool, failing_seconds: float) -> None:
        patience = _OUTAGE_SECONDS if in_touch or self._may_start else _TASK_OUTAGE_SECONDS if self._in_task else 0
        if failing_seconds >= max(patience, _TAKEOVER_SECONDS * failure.may_pass):
            is_local = self.endpoint.socket == self.home.socket
            remedy = "Start it." if is_local else "Start it, or check TASKYARD_SERVER and your `taskyard login`."
            raise Unavailable(f"no server answers at {self.endpoint} ({failure}). {remedy}")
        if self._may_start:
            from taskyard.client import local

            local.ensure_running(self.home, unless_stopped=in_touch)
        time.sleep(min(failing_seconds / 4, 0.25))
