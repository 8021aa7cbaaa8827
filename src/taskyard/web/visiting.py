"""A logged-in visitor, and one request of that visitor's."""

from dataclasses import dataclass, field

from starlette.requests import Request

from taskyard.web.calling import Api


@dataclass(slots=True)
class Login:
    """Who a visitor is."""

    user: str
    is_admin: bool
    token: str = ""  # empty under `taskyard web`, which holds the credentials itself
    notices: list[str] = field(default_factory=list)  # for the next page that is loaded


@dataclass(slots=True)
class Visit(Api):
    """One request for a page, with the visitor's login. It calls the API as that visitor."""

    request: Request
    login: Login

    def owns(self, user: str) -> bool:
        """Return whether the visitor is this user or an admin. It only hides what the API would refuse anyway."""
        return self.login.is_admin or self.login.user == user
