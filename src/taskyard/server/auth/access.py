"""Who is let in: tokens, the credentials of tasks, and the connections that each has open."""

import asyncio
import hashlib
import hmac
import logging
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from weakref import WeakSet

from msgspec.structs import replace
from starlette.requests import HTTPConnection

from taskyard.core.scheduler import events
from taskyard.model.access import Caller, NewToken, Role, Rotation, Token
from taskyard.model.errors import NotFound, TaskyardError, Unauthorized, Unavailable
from taskyard.model.messages.endpoint import KEY_HEADER, Endpoint
from taskyard.model.protocol import IDLE_PARAMETER
from taskyard.model.resources import check_name
from taskyard.model.text import quoted
from taskyard.server.auth.certificate import Certificate
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.http.tls_listener import Visit
from taskyard.store import tokens
from taskyard.store.backends import servers
from taskyard.store.database import Store, fact, set_fact

log = logging.getLogger("taskyard")
_TENDED_A_SECOND = 1000  # of the open connections, so those of a large cluster are checked more rarely
_SECRET_BYTES = 24
_NEW_TOKEN = "An admin can make a join string with `taskyard token create`."


class _Secret(NamedTuple):
    """What a connection was let in with, as digests."""

    digest: str
    key: str  # empty unless it is a worker's connection


class Access:
    """Keeps the tokens, tells who a request comes from, and cuts the connections of a token that is revoked."""

    def __init__(
        self, loop: CommitLoop, owner: str, socket: str, certificate: Certificate | None, addresses: list[str]
    ) -> None:
        self._loop, self.owner, self._socket = loop, owner, socket
        # What a join string says of the certificate; None if the server has no TCP listener.
        self._pin = certificate and Endpoint(fingerprint=certificate.fingerprint, authorities=not certificate.self_made)
        self._as_owner = Caller(user=owner, role=Role.ADMIN, may_share=True)  # whoever uses the socket
        self.own_addresses = addresses
        self.other_addresses: Callable[[], list[str]] = list  # of the standbys
        self._task_key = _task_key(loop.store)
        with loop.store.reading() as db:
            self._by_name = {token.name: token for token in tokens.load(db)}
        self._by_digest = {digest: token for token in self._by_name.values() for digest in token.digests}
        # The open connections, by token, by job and by secret.
        self._visits: defaultdict[str | int | _Secret, WeakSet[Visit]] = defaultdict(WeakSet)
        self._tend_at = 0.0  # when they may next be gone through, by the monotonic clock
        self._changing = asyncio.Lock()  # held while tokens are added or removed

    def addresses(self) -> list[str]:
        """List the TCP addresses of this server and its standbys."""
        return list(dict.fromkeys([*self.own_addresses, *self.other_addresses()])) if self._pin else []

    def join_string(self, secret: str, *, at_socket: bool = False) -> str:
        """Return the string that tells a client or worker where the server is, with this secret as its token."""
        if at_socket or not self._pin:
            return Endpoint(socket=self._socket, token=secret).text()
        return replace(self._pin, addresses=tuple(self.addresses()), token=secret).text()

    async def identify(self, request: HTTPConnection, secret: str | None = None) -> Caller:
        """Return who sent a request, or raise Unauthorized. Its connection is cut when its token is revoked."""
        visit: Visit = request.state.visit
        if secret is None and (header := request.headers.get("authorization")) is not None:
            scheme, _, secret = header.partition(" ")
            secret = secret.strip() if scheme.lower() == "bearer" else ""
        if secret is None:
            if not visit.is_local:
                raise Unauthorized(f"this request has no token. {_NEW_TOKEN}")
            return self._as_owner
        caller = self._identify_task(secret) if "." in secret else await self._identify_token(secret, request)
        visit.admit()
        self._visits[caller.token].add(visit)
        self._visits[caller.job or _Secret(_digest(secret), caller.key)].add(visit)
        return caller

    async def _identify_token(self, secret: str, request: HTTPConnection) -> Caller:
        """Return the holder of a token. A pool worker's token is bound to the first key that it is used with."""
        digest, key = _digest(secret), request.headers.get(KEY_HEADER, "")
        token = self._by_digest.get(digest)
        if token and token.caller.pool and not token.key and key:
            async with self._changing:
                if (token := self._by_digest.get(digest)) and not token.key:
                    await self._change([token.name], [replace(token, key=_digest(key))])
            token = self._by_digest.get(digest)
        if token is None and self._loop.store.is_shared and digest in await self._loop.query(servers.addresses):
            return self._as_owner  # at the home of one of the database's servers
        if token is None:
            raise Unauthorized(f"the server does not know this token, or it was revoked. {_NEW_TOKEN}")
        if token.caller.pool and token.key != _digest(key):
            raise Unauthorized(f"this join string is for one worker of pool {token.caller.pool}, and no other use.")
        key = key and _digest(key)
        if (role := token.role_for(digest, key, time.time())) is None:
            raise Unauthorized(
                f"token {token.name} was rotated, so this join string no longer works. Ask an admin for the new one."
            )
        return replace(token.caller, role=role, key=key)

    def task_credential(self, job: int, revivals: int) -> str:
        """Return the credential for a job's tasks. It is signed and not stored, so a job pays nothing for it."""
        signed = f"{job}.{revivals}"
        return f"{signed}.{hmac.digest(self._task_key, signed.encode(), 'sha256')[:_SECRET_BYTES].hex()}"

    def _identify_task(self, secret: str) -> Caller:
        """Return the job that a task's credential belongs to as a caller, if that job has not finished."""
        found = re.fullmatch(r"([0-9]{1,18})\.([0-9]{1,18})\.[0-9a-f]+", secret)
        job, revivals = map(int, found.groups()) if found else (0, 0)
        if not (found and hmac.compare_digest(secret, self.task_credential(job, revivals))):
            raise Unauthorized(f"the server does not know this token. {_NEW_TOKEN}")
        info = self._loop.scheduler.jobs[job] if self._loop.is_unfinished(job) else None
        if info is None or info.revivals != revivals:
            raise Unauthorized(f"this credential ended with job {job}. Unset TASKYARD_SERVER to use your own.")
        if self.is_revoked(info.token):
            raise Unauthorized(f"job {job} was submitted with a token that has been revoked. Submit it again.")
        return Caller(user=info.user, role=Role.USER, token=info.token, job=job)

    def is_revoked(self, digest: str) -> bool:
        """Whether the token with this digest is gone. The empty digest is that of the socket, and never is."""
        return bool(digest) and digest not in self._by_digest

    def tend(self) -> None:
        """Cut the connections of the tasks whose job has finished, and those whose secret has run out of grace."""
        if time.monotonic() < self._tend_at:
            return
        self._tend_at = time.monotonic() + len(self._visits) / _TENDED_A_SECOND
        for job in [key for key in self._visits if isinstance(key, int) and not self._loop.is_unfinished(key)]:
            self._hang_up(job)
        self._cut_off_replaced_secrets()

    def _cut_off_replaced_secrets(self, sparing: Visit | None = None) -> None:
        """Cut the connections that were let in with a secret which no longer works, except `sparing`."""
        now = time.time()
        for secret in [key for key in self._visits if isinstance(key, _Secret)]:
            token = self._by_digest.get(secret.digest)
            if not self._visits[secret] or (token and token.role_for(*secret, now) is None):
                self._hang_up(secret, sparing)

    def _hang_up(self, key: str | int | _Secret, sparing: Visit | None = None) -> None:
        """Cut the connections that were let in by this token, as this job or with this secret, except `sparing`."""
        for visit in list(self._visits.pop(key, ())):
            if visit is not sparing:
                visit.hang_up()

    def tokens(self) -> list[Token]:
        """List the tokens that admins made, which leaves out those of the workers of pools and machines."""
        return [token for _, token in sorted(self._by_name.items()) if not token.caller.worker]

    def named(self, name: str) -> Token:
        """Return the token with this name, or raise NotFound."""
        if name not in self._by_name:
            raise NotFound(f"there is no token named {quoted(name)}. `taskyard token ls` lists them.")
        return self._by_name[name]

    def name_of(self, caller: Caller) -> str | None:
        """Return the name of the caller's token, or None for a task and for the server's owner."""
        token = self._by_digest.get(caller.token)
        return token.name if token and not caller.job else None

    def _check_listening(self) -> None:
        """Refuse to make a join string for a server that has no address."""
        if not self._pin:
            raise TaskyardError(
                "the server listens only on its owner's socket, so a token would be of no use.\n"
                "Run `taskyard server restart --listen HOST:PORT` first."
            )

    async def create(self, request: NewToken) -> tuple[Token, str]:
        """Make and save a token, and return it with its join string, which can never be had again."""
        name = check_name(request.name, "token")
        user = name if request.user is None else check_name(request.user, "user")
        self._check_listening()
        for_a_machine = request.role is Role.WORKER and request.user in (None, self.owner)
        caller = Caller(user=user, role=request.role, may_share=for_a_machine or request.role is Role.ADMIN)
        token, secret = _new_token(name, caller)
        async with self._changing:
            if name in self._by_name:
                raise TaskyardError(
                    f"there is already a token named {name}. Choose another name, or use `taskyard token rotate`."
                )
            await self._change([], [token])
        log.info("made token %s (%s, role %s)", name, user, request.role)
        return token, self.join_string(secret)

    async def rotate(self, name: str, grace_seconds: float, sparing: Visit) -> tuple[Token, str]:
        """Give a token a new secret, and return it with its new join string.

        The token keeps its identity, so its jobs, their tasks' credentials and its schedules are not affected. Its
        present workers may keep the old secret. Other connections with that secret are cut, except `sparing`.
        """
        self._check_listening()
        secret = secrets.token_hex(_SECRET_BYTES)

        def save() -> Token:  # while no turn runs, so no worker joins between the listing and the change
            old, now = self.named(name), time.time()
            keys = frozenset(each.key for each in self._loop.scheduler.workers.with_token(old.caller.token).values())
            new = replace(old, rotation=Rotation((*old.digests, _digest(secret)), keys, now, now + grace_seconds))
            tokens.change(self._loop.store, [name], [new])
            return new

        async def carry_out() -> Token:
            async with self._changing:
                self._remember(new := await self._loop.between_turns(save))
                self._cut_off_replaced_secrets(sparing)
            log.info("rotated token %s", name)
            return new

        return await asyncio.shield(carry_out()), self.join_string(secret)

    async def revoke(self, name: str, sparing: Visit | None = None) -> None:
        """Delete a token, forget its idle workers, and cut its connections, except `sparing`, which gets the answer."""
        async with self._changing:
            token = self.named(name)
            await self._change([name], [], sparing)
        log.info("revoked token %s", name)

        def forget_idle_workers() -> None:
            scheduler = self._loop.scheduler
            for worker in filter(scheduler.workers.is_idle, scheduler.workers.with_token(token.caller.token)):
                if scheduler.workers.is_connected(worker):
                    scheduler.handle(events.WorkerDisconnected(worker))
                scheduler.handle(events.ForgetWorker(worker))

        await self._loop.apply(forget_idle_workers)

    async def forget_revoked_worker(self, request: HTTPConnection) -> None:
        """Forget the worker that sent this refused request, if its token is revoked and it says that it runs nothing.

        Only that shows that its tasks are over, so that their resources can be freed and they can run elsewhere. The
        worker's key proves who it is.
        """
        if IDLE_PARAMETER not in request.query_params or not (key := request.headers.get(KEY_HEADER)):
            return

        def revoked() -> list[str]:
            workers = self._loop.scheduler.workers
            found = workers.with_key(_digest(key)).items()
            return [name for name, each in found if self.is_revoked(each.token) and not workers.is_connected(name)]

        def forget() -> None:
            for name in revoked():
                self._loop.scheduler.handle(events.ForgetWorker(name))

        if revoked():  # a stranger must not cost a turn
            with suppress(Unavailable):  # `taskyard forget` does the same later
                await self._loop.apply(forget)

    async def admit_workers(
        self, names: Iterable[str], *, pool: str, shared: bool, user: str | None = None, at_socket: bool = False
    ) -> list[str]:
        """Make a token for each of a pool's new workers, and return their join strings.

        Each admits that name alone, and after its first use only the worker that used it.
        """
        caller = Caller(user=user or self.owner, role=Role.WORKER, may_share=shared, pool=pool)
        made = [_new_token(_pool_token_name(name), replace(caller, worker=name)) for name in names]
        async with self._changing:
            await self._change([token.name for token, _ in made], [token for token, _ in made])
        return [self.join_string(secret, at_socket=at_socket) for _, secret in made]

    async def dismiss_workers(self, names: Iterable[str]) -> None:
        """Revoke the tokens of these pool workers."""
        async with self._changing:
            if known := self._by_name.keys() & map(_pool_token_name, names):
                await self._change(known, [])

    async def admit_machine(self, name: str, user: str, shared: bool) -> str:
        """Replace the token of the worker on a machine that was added over SSH, and return its secret."""
        caller = Caller(user=user, role=Role.WORKER, may_share=shared, worker=name)
        token, secret = _new_token(_machine_token_name(name), caller)
        async with self._changing:
            await self._change([token.name], [token])
        return secret

    def is_machines_token(self, name: str, digest: str) -> bool:
        """Whether this is the digest of the token of a machine's worker."""
        return digest in self._by_digest and self._by_digest[digest].name == _machine_token_name(name)

    async def dismiss_machine(self, name: str) -> None:
        """Revoke the token of a machine's worker."""
        async with self._changing:
            await self._change([_machine_token_name(name)], [])

    def admitted(self) -> dict[str, str]:
        """Return the pool of each worker that has a token of its own."""
        return {token.caller.worker: token.caller.pool for token in self._by_name.values() if token.caller.pool}

    def is_kept_for_a_pool(self, worker: str) -> bool:
        """Whether this name belongs to a pool's worker, so that no other may take it."""
        return _pool_token_name(worker) in self._by_name

    async def _change(self, removed: Collection[str], added: list[Token], sparing: Visit | None = None) -> None:
        """Remove and add tokens, in the store and then in memory. The caller must hold `_changing`.

        Memory follows the store even if whoever asked has gone meanwhile.
        """

        async def carry_out() -> None:
            await self._loop.between_turns(partial(tokens.change, self._loop.store, removed, added))
            for old in [self._by_name.pop(name) for name in removed if name in self._by_name]:
                for digest in old.digests:
                    del self._by_digest[digest]
                self._hang_up(old.caller.token, sparing)
            for token in added:
                self._remember(token)

        await asyncio.shield(carry_out())

    def _remember(self, token: Token) -> None:
        """Add a saved token to memory, in place of its earlier version."""
        self._by_name[token.name] = token
        self._by_digest |= dict.fromkeys(token.digests, token)


def _pool_token_name(worker: str) -> str:
    """Return the name of a pool worker's token."""
    return f"pool/{worker}"  # no name that an admin can give has a slash


def _machine_token_name(machine: str) -> str:
    """Return the name of the token of a machine's worker."""
    return f"machine/{machine}"


def _digest(secret: str) -> str:
    """Hash a secret for storing. It is random and long, so it needs neither salt nor stretching."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _new_token(name: str, caller: Caller) -> tuple[Token, str]:
    """Return a new token for this caller, and its secret."""
    secret = secrets.token_hex(_SECRET_BYTES)
    return Token(name, replace(caller, token=_digest(secret)), time.time()), secret


def _task_key(store: Store) -> bytes:
    """Return the key that signs tasks' credentials, making and saving it on first use."""
    with store.reading() as db:
        key = fact(db, "task key", bytes)
    if key is None:
        key = secrets.token_bytes(32)
        with store.writing() as db:
            set_fact(db, "task key", key)
    return key
