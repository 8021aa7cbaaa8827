"""Access control: roles, tokens, and the identity of the caller behind a request."""

from enum import StrEnum

import msgspec

from taskyard.model.api import Request


class Role(StrEnum):
    """What a token allows."""

    ADMIN = "admin"  # may read and manage everything
    USER = "user"  # may submit jobs, and manage the user's own
    WORKER = "worker"  # may attach workers


class Caller(msgspec.Struct, frozen=True, kw_only=True):
    """The authenticated sender of a request."""

    user: str
    role: Role
    # The digest of the token's secret; empty on the Unix socket. A task has that of its job's submitter.
    token: str = ""
    job: int | None = None  # the id of the job, if the caller is one of its tasks
    may_share: bool = False  # an admin has allowed the caller's workers to run other users' tasks
    pool: str = ""  # the name of the pool, if the caller is one of its workers
    worker: str = ""  # the only name that the worker of a pool or of a machine may take

    @property
    def is_machine(self) -> bool:
        """Whether the caller is the worker of a machine that was added over SSH."""
        return bool(self.worker and not self.pool)

    @property
    def is_admin(self) -> bool:
        return self.role is Role.ADMIN

    def owns(self, user: str) -> bool:
        """Return whether the caller may read and manage that user's jobs and workers."""
        return self.is_admin or (self.role is Role.USER and self.user == user)


class Token(msgspec.Struct, frozen=True, omit_defaults=True):
    """A token as it is stored, without its secret."""

    name: str
    caller: Caller  # the identity that it grants
    created_at: float  # Unix seconds
    key: str = ""  # for a pool's token: the digest of the key of the worker that used it first, to which it is bound


class NewToken(Request):
    """A request to create a token."""

    name: str
    role: Role = Role.USER
    user: str | None = None  # the user that it acts for; by default the same as `name`


class TokenView(msgspec.Struct, kw_only=True):
    """A token as the API lists it."""

    name: str
    user: str
    role: Role
    may_share: bool  # its workers may run other users' tasks
    created_at: float


class CreatedToken(TokenView, kw_only=True):
    """A token that has just been created. This is the only time that its secret is shown."""

    join: str  # the join string: the secret, the server's addresses and its certificate's fingerprint


class Identity(msgspec.Struct, kw_only=True):
    """Who the server takes the caller for."""

    user: str
    role: Role
    job: int | None  # the id of the job, if the caller used a task's credential
    addresses: list[str]  # HOST:PORT at which the server can be reached
