"""Call the HTTP API from asynchronous code, as the pages and `top` do."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import urlencode

import msgspec

from taskyard.model.text import decode_json, encode_json

T = TypeVar("T")
Send = Callable[[str, str, bytes], Awaitable[bytes]]  # method, target and body; a refusal is raised


@dataclass(slots=True)
class Api:
    """The API, with the rights of whoever `send` acts for."""

    send: Send

    async def get(self, path: str, kind: type[T], query: msgspec.Struct | None = None) -> T:
        """Send a GET, and decode the answer as `kind`."""
        target = path if query is None else f"{path}?{urlencode(msgspec.to_builtins(query))}"
        return decode_json(await self.send("GET", target, b""), kind)

    async def post(self, path: str, kind: type[T], body: msgspec.Struct | None = None) -> T:
        """Send a POST, and decode the answer as `kind`."""
        return decode_json(await self.send("POST", path, b"" if body is None else encode_json(body)), kind)
