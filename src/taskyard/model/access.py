"""Access control: roles, tokens, and the identity of the caller behind a request."""

from enum import StrEnum

import msgspec

from taskyard.model.api import Request, WorkerView


class Role(StrEnum):
    """What a token allows."""

    ADMIN = "admin"  # may read and manage everything
    USER = "user"  # may submit jobs, and manage the user's own
    WORKER = "worker"  # may attach workers


class Caller(msgspec.Struct, frozen=True, kw_only=True):
    """The authenticated sender of a request."""

    user: str
    role: Role
    # Identifies the token, by the digest of its first secret. It is empty on the Unix socket. For a task, it identifies
    # the token with which the task's job was submitted.
    token: str = ""
    job: int | None = None  # the id of the job, if the caller is one of its tasks
    may_share: bool = False  # an admin has allowed the caller's workers to run other users' tasks
    pool: str = ""  # the name of the pool, if the caller is one of its workers
    worker: str = ""  # the only name that the worker of a pool or of a machine may take
    key: str = ""  # the digest of the key that a worker has sent with the request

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


class Rotation(msgspec.Struct, frozen=True):
    """The secrets of a token that has been rotated, and what the earlier ones may still do."""

    digests: tuple[str, ...]  # of all its secrets, oldest first
    worker_keys: frozenset[str]  # the key digests of the workers that may go on using an earlier secret
    at: float  # when it was last rotated, in Unix seconds
    grace_ends_at: float  # until then, the last secret but one works as before


class Token(msgspec.Struct, frozen=True, omit_defaults=True):
    """A token as it is stored, without its secret."""

    name: str
    caller: Caller  # the identity that it grants
    created_at: float  # Unix seconds
    key: str = ""  # for a pool's token: the digest of the key of the worker that used it first, to which it is bound
    rotation: Rotation | None = None

    @property
    def digests(self) -> tuple[str, ...]:
        """The digests of all the secrets that it has had. The last is that of the current one."""
        return self.rotation.digests if self.rotation else (self.caller.token,)

    def role_for(self, digest: str, key: str, now: float) -> Role | None:
        """Return the role that one of its secrets grants, or None if that secret no longer grants any.

        `key` is the digest of the sender's key if the sender is a worker, and otherwise empty.
        """
        if self.rotation is None or digest == self.digests[-1]:
            return self.caller.role
        if key:
            return Role.WORKER if key in self.rotation.worker_keys else None
        return self.caller.role if digest == self.digests[-2] and now < self.rotation.grace_ends_at else None


class NewToken(Request):
    """A request to create a token."""

    name: str
    role: Role = Role.USER
    user: str | None = None  # the user that it acts for; by default the same as `name`


class RotateToken(Request):
    """A request to give a token a new secret."""

    grace: str | None = None  # a duration such as 1h, for which the old secret keeps working


class TokenView(msgspec.Struct, kw_only=True):
    """A token as the API lists it."""

    name: str
    user: str
    role: Role
    may_share: bool  # its workers may run other users' tasks
    created_at: float
    rotated_at: float | None = None


class TokenUse(msgspec.Struct, kw_only=True):
    """What depends on a token."""

    workers: list[WorkerView]  # that last attached with it
    jobs: list[int]  # the unfinished jobs that were submitted with it
    attended_jobs: list[int]  # those of them that end when the program that submitted them loses the server


class CreatedToken(TokenView, kw_only=True):
    """A token that has just been created or rotated. This is the only time that its secret is shown."""

    join: str  # the join string: the secret, the server's addresses and its certificate's fingerprint


class Identity(msgspec.Struct, kw_only=True):
    """Who the server takes the caller for."""

    user: str
    role: Role
    job: int | None  # the id of the job, if the caller used a task's credential
    addresses: list[str]  # HOST:PORT at which the server can be reached
    token: str | None = None  # the name of the caller's token, if the caller used one
    workers: list[str] = []  # the names of the workers that last attached with that token
