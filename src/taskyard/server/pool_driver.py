"""Make the engines match the members that the core has saved, and tell the core what the engines say.

Each engine has one round at a time: list, stop, start. So a listing always comes after the starts before it, and a
worker that was asked for and is not in it is gone. Nothing is remembered here that a restart would need.
"""

import asyncio
import logging
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from math import inf
from typing import TypeVar

from taskyard.core.scheduler import MemberInfo, events
from taskyard.model.configuration.members import Engine, Member, Stage
from taskyard.model.configuration.pool_settings import LOCAL, NEEDS_LISTEN, Pool
from taskyard.model.errors import TaskyardError
from taskyard.pools.provider import EngineRefusal, Launch, Provider, Site, one_line
from taskyard.server.auth.access import Access
from taskyard.server.commit.loop import CommitLoop
from taskyard.system.home import Home

T = TypeVar("T")
log = logging.getLogger("taskyard")

_TICK_SECONDS = 0.5
_LOCAL_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.4, 2.0  # while something is about to change
_SLOWEST_POLL_SECONDS = 30.0  # a site's users share its controller
_LEAST_PAUSE_SECONDS = 0.1
_MOST_STARTS = 50  # in one round, so that stops and listings get their turn
_WIND_DOWN_SECONDS = 5.0


@dataclass(slots=True)
class _EngineState:
    """What the driver remembers of one engine between rounds."""

    settings: Pool  # of the pool, as `provider` was given them
    provider: Provider | None = None  # made by the first round with these settings
    round: asyncio.Task[None] | None = None  # the latest
    polled_at: float = -inf  # when the last round ended
    changed_at: float = 0.0  # when its members last changed
    unsettled: dict[str, Stage] = field(default_factory=dict)  # its members that are not attached and connected
    cleaned_up: set[str] = field(default_factory=set)  # workers that have ended and were stopped, but are still listed


class PoolDriver:
    """Starts and stops the pools' workers through their providers, as the scheduler has decided."""

    def __init__(self, loop: CommitLoop, access: Access, home: Home) -> None:
        self._loop, self._access, self._home = loop, access, home
        self._engines: dict[Engine, _EngineState] = {}
        self._winding_down = False  # the server is stopping, so no worker may start
        self._logged: dict[str, tuple[str, float]] = {}  # each pool's last error that is in the log, and its time
        self._here = f"{socket.gethostname()}:{home.path}"  # names this server in the members that it starts

    async def run(self) -> None:
        """Drive the pools until cancelled. That leaves the workers as they are, for the next server to find."""
        try:
            while True:
                self._loop.pools_changed.clear()
                try:
                    self._log_errors()
                    self._begin_rounds()
                    await self._revoke_unused_tokens()
                except TaskyardError as error:  # nothing can be saved just now
                    log.warning("pools: %s", error)
                except Exception:
                    log.exception("the driver of pools met an internal error")
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._loop.pools_changed.wait(), _TICK_SECONDS if self._engines else None)
                await asyncio.sleep(_LEAST_PAUSE_SECONDS)
        finally:
            for state in self._engines.values():
                if state.round:
                    state.round.cancel()

    async def wind_down(self) -> None:
        """Stop the pools' idle workers for `server stop`, and wait a few seconds for that. `run` must be running."""
        if not self._loop.scheduler.pools.members():
            return
        self._winding_down = True
        with suppress(TimeoutError, TaskyardError):
            async with asyncio.timeout(_WIND_DOWN_SECONDS):
                await self._loop.handle(events.StopUnusedMembers())
                while self._loop.scheduler.pools.is_any_stopping():
                    await asyncio.sleep(_LEAST_PAUSE_SECONDS)

    def _begin_rounds(self) -> None:
        """Begin a round with each engine that needs one, and forget the engines that have no pool or member left."""
        scheduler = self._loop.scheduler
        settings: dict[Engine, Pool] = {}
        unsettled: dict[Engine, dict[str, Stage]] = {}
        for name, member in scheduler.pools.members().items():
            settings[member.engine] = member.settings
            if not (member.stage is Stage.ATTACHED and scheduler.workers.is_connected(name)):
                unsettled.setdefault(member.engine, {})[name] = member.stage
        settings |= {Engine.of(name, pool): pool for name, pool in scheduler.settings.pools.items() if not pool.missing}
        for engine, state in list(self._engines.items()):
            if engine not in settings and not _is_in_a_round(state):
                del self._engines[engine]
        for engine, pool in settings.items():
            state = self._engines.setdefault(engine, _EngineState(pool))
            if not _is_in_a_round(state):
                self._begin_round_if_due(engine, state, pool, unsettled.get(engine, {}))

    def _begin_round_if_due(self, engine: Engine, state: _EngineState, pool: Pool, unsettled: dict[str, Stage]) -> None:
        """Begin a round with an engine if there is something to start or stop, or if it is time to poll."""
        now = time.monotonic()
        if state.settings != pool:
            state.settings = pool
            state.provider = None
            state.polled_at = -inf
        stopping = (name for name, stage in unsettled.items() if stage is Stage.STOPPING)
        must_stop = any(state.unsettled.get(name) is not Stage.STOPPING for name in stopping)
        must_start = Stage.WANTED in unsettled.values() and not self._winding_down
        if unsettled != state.unsettled:
            state.unsettled = unsettled
            state.changed_at = now
        if must_start or must_stop or now >= state.polled_at + _poll_seconds(state, now):
            state.round = asyncio.create_task(self._take_round(engine, state))

    async def _revoke_unused_tokens(self) -> None:
        """Revoke the tokens of the workers that are no longer members of a pool."""
        if orphans := self._access.admitted().keys() - self._loop.scheduler.pools.members().keys():
            await self._loop.apply(lambda: None)  # so that their release is on disk
            await self._access.dismiss_workers(orphans - self._loop.scheduler.pools.members().keys())

    def _log_errors(self) -> None:
        """Log the new errors of the pools' workers. A round logs its own, also for an engine that the pool has left."""
        errors = self._loop.scheduler.pools.errors()
        for pool, (error, at) in errors.items():
            if (error, at) != self._logged.get(pool):
                log.warning("pool %s: %s", pool, error)
        self._logged = errors

    async def _take_round(self, engine: Engine, state: _EngineState) -> None:
        """Take one round with an engine: list its workers, stop some, and start others. Errors are logged."""
        loop = self._loop
        try:
            try:
                provider = state.provider = state.provider or await _in_thread(partial(self._provider, engine, state))
                await self._list_and_stop(engine, state, provider)
                await self._start(engine, state, provider)
            except EngineRefusal as refusal:
                log.warning("pool %s: %s", engine.pool, refusal)
                await loop.handle(events.PoolFailed(engine, str(refusal), unanswered=True))
        except TaskyardError as error:  # nothing can be saved just now
            log.warning("pool %s: %s", engine.pool, error)
        except Exception:
            log.exception("pool %s met an internal error", engine.pool)
        finally:
            state.polled_at = time.monotonic()

    def _provider(self, engine: Engine, state: _EngineState) -> Provider:
        """Import and construct the provider that talks to an engine."""
        site = Site(store=self._loop.store.id[:16], pool=engine.pool, folder=self._home.file("pools", engine.pool))
        name = engine.provider or ""
        try:
            kind = getattr(import_module(f"taskyard.pools.{name}"), name.capitalize())
        except ImportError as error:
            raise EngineRefusal(
                f"{error}. Run `pip install 'taskyard[{name}]'` where the server is installed."
            ) from None
        provider: Provider = kind(site, state.settings, self._home) if name == LOCAL else kind(site, state.settings)
        return provider

    async def _list_and_stop(self, engine: Engine, state: _EngineState, provider: Provider) -> None:
        """Give the scheduler an engine's listing, and stop the workers that it no longer wants or does not know."""
        loop = self._loop
        sightings = await _in_thread(provider.workers)
        pending = {each.name: each.words for each in sightings if each.state == "pending"}
        running = {each.name for each in sightings if each.state == "running"}
        ended = {each.name: each.words for each in sightings if each.state == "ended"}
        lost = {each.name: each.words for each in sightings if each.state == "lost"}

        def take_in() -> tuple[dict[str, bool], list[str]]:
            members = loop.scheduler.pools.members()
            strays = [each.name for each in sightings if each.name not in members]
            unseen = {name for name, each in self._foreign(engine).items() if each.stage is not Stage.STOPPING}
            addresses = [] if engine.provider == LOCAL else self._access.addresses()
            event = events.PoolListed(engine, pending, running | (unseen - ended.keys()), ended, lost, addresses)
            return loop.scheduler.handle(event), strays

        to_stop, strays = await loop.apply(take_in)
        if foreign := self._foreign(engine).keys() & to_stop.keys():
            await self._access.dismiss_workers(foreign)  # a worker whose token is refused exits
        gone = ended.keys() | lost.keys()
        state.cleaned_up &= gone
        over, refusals = [], []
        for name in [*to_stop, *(name for name in strays if name not in state.cleaned_up)]:
            try:
                await _in_thread(partial(provider.stop, name))
            except EngineRefusal as refusal:  # it must not keep the others running
                refusals.append(refusal)
                continue
            if to_stop.get(name, name in gone):
                over.append(name)
        state.cleaned_up.update(over)
        if over:
            await loop.handle(events.MembersGone(over))
        if refusals:
            raise refusals[0]

    def _foreign(self, engine: Engine) -> dict[str, MemberInfo]:
        """Return the local workers that an earlier leader started. No listing here can tell whether they live."""
        if engine.provider != LOCAL:
            return {}
        scheduler = self._loop.scheduler
        return {
            name: member
            for name, member in scheduler.pools.members().items()
            if member.engine == engine and name in scheduler.workers and member.asked_by != self._here
        }

    async def _start(self, engine: Engine, state: _EngineState, provider: Provider) -> None:
        """Make a token for each member that the scheduler wants, and start them until one fails."""
        loop = self._loop

        def wanted() -> list[str]:
            is_outdated = loop.scheduler.settings.pools.get(engine.pool) != state.settings  # and so is `provider`
            if is_outdated or self._winding_down:
                return []
            return loop.scheduler.pools.wanted(engine.pool)[:_MOST_STARTS]

        names = await loop.apply(wanted)
        if not names:
            return
        pool, is_local = state.settings, engine.provider == LOCAL
        if not is_local and not self._access.addresses():
            await loop.handle(events.PoolFailed(engine, one_line(NEEDS_LISTEN)))
            return
        joins = await self._access.admit_workers(
            names, pool=engine.pool, shared=pool.shared, user=pool.owner, at_socket=is_local
        )
        for name, join in zip(names, joins, strict=True):
            if not await self._start_one(provider, name, join):
                break

    async def _start_one(self, provider: Provider, name: str, join: str) -> bool:
        """Save that a member is being started, and then ask its engine for it. Return whether that worked."""
        member = None if self._winding_down else await self._loop.handle(events.StartMember(name, self._here))
        if member is None:
            return False
        log.info("pool %s is starting worker %s", member.pool, name)
        try:
            await _in_thread(partial(provider.start, _launch(member, join)))
        except EngineRefusal as refusal:
            await self._loop.handle(events.MemberRefused(name, str(refusal)))
            return False
        return True


def _is_in_a_round(state: _EngineState) -> bool:
    """Whether a round with this engine is still running."""
    return state.round is not None and not state.round.done()


def _poll_seconds(state: _EngineState, now: float) -> float:
    """Return how long to wait between an engine's listings.

    That is short after a change, and ever longer while nothing comes of it, as in a long queue.
    """
    if not state.unsettled:
        return _SLOWEST_POLL_SECONDS
    quickest = _LOCAL_POLL_SECONDS if state.settings.provider == LOCAL else _REMOTE_POLL_SECONDS
    return min(max(quickest, (now - state.changed_at) / 10), _SLOWEST_POLL_SECONDS)


def _launch(member: Member, join: str) -> Launch:
    """Describe the worker that a provider is to start for a member."""
    pool = member.settings
    arguments = ["--pooled", *(f"--label={key}={value}" for key, value in pool.labels)]
    if pool.time and pool.provider != "slurm":  # there only the allocation knows how much of it is left
        arguments.append(f"--lifetime={pool.time:.3f}s")
    return Launch(
        name=member.name, join=join, cpus=pool.cpus, mem_bytes=pool.mem, gpus=pool.gpus, arguments=tuple(arguments)
    )


async def _in_thread(call: Callable[[], T]) -> T:
    """Call a provider on a daemon thread, and turn any error into an EngineRefusal.

    An engine that hangs must hold up neither a query nor the server's exit.
    """
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(call())
        except EngineRefusal as refusal:
            result.set_exception(refusal)
        except Exception as error:
            log.exception("a provider failed")
            result.set_exception(EngineRefusal(f"{type(error).__name__}: {error}"))

    threading.Thread(target=run, name="provider", daemon=True).start()
    return await asyncio.wrap_future(result)
