"""Tokens, and who a request comes from."""

from enum import StrEnum

import msgspec

from taskyard.model.api import Request


class Role(StrEnum):
    ADMIN = "admin"
    USER = "user"
    WORKER = "worker"


class Caller(msgspec.Struct, frozen=True, kw_only=True):
    user: str
    role: Role
    token: str = ""  # the digest of its secret; empty on the socket. A task has the one behind its job
    job: int | None = None  # whose task it is
    may_share: bool = False  # an admin has allowed its workers to run other users' tasks
    pool: str = ""
    worker: str = ""  # the only name that a pool's worker may take

    @property
    def is_admin(self) -> bool:
        return self.role is Role.ADMIN

    def owns(self, user: str) -> bool:
        """Whether it may read and steer what is that user's."""
        return self.is_admin or (self.role is Role.USER and self.user == user)


class Token(msgspec.Struct, frozen=True, omit_defaults=True):
    """As it is stored, with no secret in it."""

    name: str
    caller: Caller
    created_at: float
    key: str = ""  # the digest of the key of the pool's worker that used it first


class NewToken(Request):
    name: str
    role: Role = Role.USER
    user: str | None = None  # by default, the name


class TokenView(msgspec.Struct, kw_only=True):
    name: str
    user: str
    role: Role
    may_share: bool  # its workers may run other users' tasks
    created_at: float


class CreatedToken(TokenView, kw_only=True):
    join: str


class Identity(msgspec.Struct, kw_only=True):
    user: str
    role: Role
    job: int | None  # for a task's credential
    addresses: list[str]
