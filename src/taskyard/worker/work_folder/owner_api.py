"""Requests that a worker makes for a job's owner, with the credential of that job's tasks."""

import time
from typing import TypeVar

import msgspec

from taskyard.model.errors import Unauthorized, Unavailable
from taskyard.model.messages.endpoint import parse_endpoint
from taskyard.model.text import decode_json, encode_json
from taskyard.transport import http_client
from taskyard.transport.discovery import Locator

T = TypeVar("T")
_ANSWER_SECONDS = 120.0
_PAUSE_SECONDS = 0.5


class OwnerApi:
    """The server, as a task reaches it."""

    def __init__(self, server: str, home: str) -> None:
        """`server` is a task's TASKYARD_SERVER, and `home` a folder in which to keep the addresses of standbys."""
        self._locator = Locator(parse_endpoint(server), home)

    def call(self, method: str, path: str, kind: type[T], body: msgspec.Struct) -> T:
        """Send a request that is safe to repeat, for as long as the server is away, and decode its answer."""
        locator, content = self._locator, encode_json(body)
        while True:
            try:
                answer = http_client.request(
                    locator.refresh(), method, path, content, "", _ANSWER_SECONDS, locator.learn
                )
                return decode_json(answer, kind)
            except (http_client.NoAnswer, Unavailable):
                time.sleep(_PAUSE_SECONDS)
            except Unauthorized:  # the server's advice is for a user who holds the credential, and not for a worker
                raise Unauthorized("its credential ended because the job is over or its token was revoked") from None
