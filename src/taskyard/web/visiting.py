"""A logged-in visitor, and how pages call the API on that visitor's behalf."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import urlencode

import msgspec
from starlette.requests import Request

from taskyard.model.text import decode_json, encode_json

T = TypeVar("T")
Send = Callable[[str, str, bytes], Awaitable[bytes]]  # method, target and body; a refusal is raised


@dataclass(slots=True)
class Login:
    """Who a visitor is."""

    user: str
    is_admin: bool
    token: str = ""  # none where `taskyard web` holds the credentials
    notices: list[str] = field(default_factory=list)  # for the next page that is loaded


@dataclass(slots=True)
class Visit:
    """One request for a page, with the visitor's login and a function that calls the API as that visitor."""

    request: Request
    login: Login
    send: Send

    async def get(self, path: str, kind: type[T], query: msgspec.Struct | None = None) -> T:
        """Send a GET to the API, and decode the answer as `kind`."""
        target = path if query is None else f"{path}?{urlencode(msgspec.to_builtins(query))}"
        return decode_json(await self.send("GET", target, b""), kind)

    async def post(self, path: str, kind: type[T], body: msgspec.Struct | None = None) -> T:
        """Send a POST to the API, and decode the answer as `kind`."""
        return decode_json(await self.send("POST", path, b"" if body is None else encode_json(body)), kind)

    def owns(self, user: str) -> bool:
        """Return whether the visitor is this user or an admin. It only hides what the API would refuse anyway."""
        return self.login.is_admin or self.login.user == user
