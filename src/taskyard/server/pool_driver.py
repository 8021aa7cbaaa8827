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

from taskyard.core.autoscale import scaling
from taskyard.model.configuration.members import Engine, Member, Stage
from taskyard.model.configuration.pool_settings import LOCAL, NEEDS_LISTEN, Pool
from taskyard.model.errors import TaskyardError
from taskyard.pools.provider import EngineRefusal, Launch, Provider, Site, one_line
from taskyard.server.api.routing import Server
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
class _Post:
    """The driver's dealings with one engine."""

    settings: Pool
    provider: Provider | None = None
    round: asyncio.Task[None] | None = None
    polled_at: float = -inf
    stirred_at: float = 0.0  # when its members last changed
    unsettled: dict[str, Stage] = field(default_factory=dict)
    has_orders: bool = False  # a member is newly wanted or stopping
    tidied: set[str] = field(default_factory=set)  # ended, dealt with, and still listed


class PoolDriver:
    def __init__(self, server: Server, home: Home) -> None:
        self._loop, self._access, self._home = server.loop, server.access, home
        self._posts: dict[Engine, _Post] = {}
        self._winding_down = False
        self._logged_at: dict[str, float] = {}  # the time of each pool's last error that is in the log
        self._here = f"{socket.gethostname()}:{home.path}"

    async def run(self) -> None:
        """Cancelling it leaves the workers as they are, for the next server to find."""
        try:
            while True:
                self._loop.pools_changed.clear()
                try:
                    await self._tend()
                except TaskyardError as error:  # nothing can be saved just now
                    log.warning("pools: %s", error)
                except Exception:
                    log.exception("the driver of pools met an internal error")
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._loop.pools_changed.wait(), _TICK_SECONDS if self._posts else None)
                await asyncio.sleep(_LEAST_PAUSE_SECONDS)
        finally:
            for post in self._posts.values():
                if post.round:
                    post.round.cancel()

    async def wind_down(self) -> None:
        """For `server stop`, while `run` still runs: workers with nothing to do need not wait for the server."""
        if not self._loop.cluster.pools.members:
            return
        self._winding_down = True
        with suppress(TimeoutError, TaskyardError):
            async with asyncio.timeout(_WIND_DOWN_SECONDS):
                await self._loop.apply(lambda: scaling.stop_unused(self._loop.cluster))
                while any(pool_state.stopping for pool_state in self._loop.cluster.pools.pool_states.values()):
                    await asyncio.sleep(_LEAST_PAUSE_SECONDS)

    async def _tend(self) -> None:
        cluster, now = self._loop.cluster, time.monotonic()
        self._log_errors()
        settings: dict[Engine, Pool] = {}
        unsettled: dict[Engine, dict[str, Stage]] = {}
        for name, member in cluster.pools.members.items():
            settings[member.engine] = member.settings
            if not (
                member.stage is Stage.ATTACHED and (worker := cluster.ledger.workers.get(name)) and worker.connected
            ):
                unsettled.setdefault(member.engine, {})[name] = member.stage
        settings |= {Engine.of(name, pool): pool for name, pool in cluster.settings.pools.items() if not pool.missing}
        for engine, post in list(self._posts.items()):
            if engine not in settings and not _is_in_a_round(post):
                del self._posts[engine]
        for engine, pool in settings.items():
            post = self._posts.setdefault(engine, _Post(pool))
            if _is_in_a_round(post):
                continue
            if post.settings != pool:
                post.settings, post.provider, post.polled_at = pool, None, -inf
            if (stages := unsettled.get(engine, {})) != post.unsettled:
                post.has_orders |= any(
                    s is Stage.STOPPING and post.unsettled.get(n) is not s for n, s in stages.items()
                )
                post.unsettled, post.stirred_at = stages, now
            is_wanting = Stage.WANTED in stages.values() and not self._winding_down
            if is_wanting or post.has_orders or now >= post.polled_at + _poll_seconds(post, now):
                post.has_orders, post.round = False, asyncio.create_task(self._take_round(engine, post))
        if orphans := [name for name in self._access.admitted() if name not in cluster.pools.members]:
            await self._loop.apply(lambda: None)  # so that their release is on disk
            await self._access.dismiss_workers(
                [name for name in orphans if name not in self._loop.cluster.pools.members]
            )

    def _log_errors(self) -> None:
        """Those of workers. A round logs its own, also for an engine that the pool has left."""
        failing = [each for each in self._loop.cluster.pools.pool_states.values() if each.error]
        for pool_state in failing:
            if not pool_state.unanswered and pool_state.error_at != self._logged_at.get(pool_state.name):
                log.warning("pool %s: %s", pool_state.name, pool_state.error)
        self._logged_at = {pool_state.name: pool_state.error_at for pool_state in failing}

    async def _take_round(self, engine: Engine, post: _Post) -> None:
        loop = self._loop
        try:
            try:
                provider = post.provider = post.provider or await _in_thread(partial(self._provider, engine, post))
                await self._list_and_stop(engine, post, provider)
                await self._start(engine, post, provider)
            except EngineRefusal as refusal:
                words = str(refusal)
                log.warning("pool %s: %s", engine.pool, words)
                await loop.apply(lambda: scaling.failed(loop.cluster, engine, words, unanswered=True))
        except TaskyardError as error:  # nothing can be saved just now
            log.warning("pool %s: %s", engine.pool, error)
        except Exception:
            log.exception("pool %s met an internal error", engine.pool)
        finally:
            post.polled_at = time.monotonic()

    def _provider(self, engine: Engine, post: _Post) -> Provider:
        site = Site(store=self._loop.store.id[:16], pool=engine.pool, folder=self._home.file("pools", engine.pool))
        name = engine.provider or ""
        try:
            kind = getattr(import_module(f"taskyard.pools.{name}"), name.capitalize())
        except ImportError as error:
            raise EngineRefusal(
                f"{error}. Run `pip install 'taskyard[{name}]'` where the server is installed."
            ) from None
        provider: Provider = kind(site, post.settings, self._home) if name == LOCAL else kind(site, post.settings)
        return provider

    async def _list_and_stop(self, engine: Engine, post: _Post, provider: Provider) -> None:
        loop, sightings = self._loop, await _in_thread(provider.workers)
        pending = {each.name: each.words for each in sightings if each.state == "pending"}
        running = {each.name for each in sightings if each.state == "running"}
        ended = {each.name: each.words for each in sightings if each.state == "ended"}
        lost = {each.name: each.words for each in sightings if each.state == "lost"}

        def take_in() -> tuple[dict[str, bool], list[str]]:
            strays = [each.name for each in sightings if each.name not in loop.cluster.pools.members]
            unseen = {each.name for each in self._foreign(engine) if each.stage is not Stage.STOPPING} - ended.keys()
            addresses = [] if engine.provider == LOCAL else self._access.addresses()
            return scaling.listed(loop.cluster, engine, pending, running | unseen, ended, addresses, lost), strays

        to_stop, strays = await loop.apply(take_in)
        if foreign := [each.name for each in self._foreign(engine) if each.name in to_stop]:
            await self._access.dismiss_workers(foreign)  # a worker whose token is refused exits
        post.tidied &= (gone := ended.keys() | lost.keys())
        over, refusals = [], []
        for name in [*to_stop, *(name for name in strays if name not in post.tidied)]:
            try:
                await _in_thread(partial(provider.stop, name))
            except EngineRefusal as refusal:  # it must not keep the others running
                refusals.append(refusal)
                continue
            if to_stop.get(name, name in gone):
                over.append(name)
        post.tidied.update(over)

        def release() -> None:
            for name in over:
                scaling.release(loop.cluster, name)

        if over:
            await loop.apply(release)
        if refusals:
            raise refusals[0]

    def _foreign(self, engine: Engine) -> list[Member]:
        """Local workers of the leader before a failover. No listing here can tell whether they live."""
        cluster = self._loop.cluster
        members = cluster.pools.members.values() if engine.provider == LOCAL else ()
        attached = (each for each in members if each.engine == engine and each.name in cluster.ledger.workers)
        return [each for each in attached if each.asked_by != self._here]

    async def _start(self, engine: Engine, post: _Post, provider: Provider) -> None:
        loop = self._loop

        def wanted() -> list[Member]:
            pool_state = loop.cluster.pools.pool_states.get(engine.pool)
            members = (
                (pool_state.members[name] for name in pool_state.starting)
                if pool_state and not self._winding_down
                else ()
            )
            is_current = loop.cluster.settings.pools.get(engine.pool) == post.settings  # or else `provider` is outdated
            return [each for each in members if is_current and each.stage is Stage.WANTED][:_MOST_STARTS]

        if not (members := await loop.apply(wanted)):
            return
        names, pool, is_local = [member.name for member in members], post.settings, engine.provider == LOCAL
        if not is_local and not self._access.addresses():
            await loop.apply(lambda: scaling.failed(loop.cluster, engine, one_line(NEEDS_LISTEN)))
            return
        joins = await self._access.admit_workers(
            names, pool=engine.pool, shared=pool.shared, user=pool.owner, at_socket=is_local
        )
        for name, join in zip(names, joins, strict=True):
            if not await self._start_one(provider, name, join):
                break

    async def _start_one(self, provider: Provider, name: str, join: str) -> bool:
        loop = self._loop
        if (
            self._winding_down
            or (member := await loop.apply(lambda: scaling.ask(loop.cluster, name, self._here))) is None
        ):
            return False
        log.info("pool %s is starting worker %s", member.pool, name)
        try:
            await _in_thread(partial(provider.start, _launch(member, join)))
        except EngineRefusal as refusal:
            words = str(refusal)
            await loop.apply(lambda: scaling.refused(loop.cluster, name, words))
            return False
        return True


def _is_in_a_round(post: _Post) -> bool:
    return post.round is not None and not post.round.done()


def _poll_seconds(post: _Post, now: float) -> float:
    """Quick after a change, and ever slower while nothing comes of it, as in a long queue."""
    if not post.unsettled:
        return _SLOWEST_POLL_SECONDS
    quickest = _LOCAL_POLL_SECONDS if post.settings.provider == LOCAL else _REMOTE_POLL_SECONDS
    return min(max(quickest, (now - post.stirred_at) / 10), _SLOWEST_POLL_SECONDS)


def _launch(member: Member, join: str) -> Launch:
    pool = member.settings
    arguments = ["--pooled", *(f"--label={key}={value}" for key, value in pool.labels)]
    if pool.time and pool.provider != "slurm":  # there only the allocation knows how much of it is left
        arguments.append(f"--lifetime={pool.time:.3f}s")
    return Launch(
        name=member.name, join=join, cpus=pool.cpus, mem_bytes=pool.mem, gpus=pool.gpus, arguments=tuple(arguments)
    )


async def _in_thread(call: Callable[[], T]) -> T:
    """On a daemon thread, since an engine that hangs must hold up neither a query nor the server's exit."""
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
