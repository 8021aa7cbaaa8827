"""Queries about pools and their members."""

from typing import NamedTuple

from taskyard.core.autoscale.pool_state import PoolState
from taskyard.core.state.cluster import ClusterState
from taskyard.model import api
from taskyard.model.configuration.members import Engine, Stage
from taskyard.model.configuration.pool_settings import Pool
from taskyard.model.units import amount


class MemberInfo(NamedTuple):
    """A pool's worker, from when it is wanted until its engine has nothing left of it."""

    engine: Engine
    settings: Pool  # as they were when it was wanted
    stage: Stage
    asked_by: str  # the host and folder of the server that started it


class PoolViews:
    """Answers questions about pools."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster

    def members(self) -> dict[str, MemberInfo]:
        """Return the members of all pools, by the names of their workers."""
        members = self._cluster.pools.members.values()
        return {each.name: MemberInfo(each.engine, each.settings, each.stage, each.asked_by) for each in members}

    def wanted(self, pool: str) -> list[str]:
        """List the members of a pool that its engine has yet to be asked for, oldest first."""
        state = self._cluster.pools.pool_states.get(pool)
        return [name for name in state.starting if state.members[name].stage is Stage.WANTED] if state else []

    def is_any_stopping(self) -> bool:
        """Whether some pool is waiting for a member to stop."""
        return any(state.stopping for state in self._cluster.pools.pool_states.values())

    def errors(self) -> dict[str, tuple[str, float]]:
        """Return each pool's last error and its time, unless it is only that the engine did not answer."""
        states = self._cluster.pools.pool_states.values()
        return {each.name: (each.error, each.error_at) for each in states if each.error and not each.unanswered}

    def views(self, wall_now: float) -> list[api.PoolView]:
        """Describe every pool for the API, in the order of their names."""
        return [self._view(state, wall_now) for _, state in sorted(self._cluster.pools.pool_states.items())]

    def _view(self, state: PoolState, wall_now: float) -> api.PoolView:
        """Describe one pool, with its times converted from the scheduler's clock to Unix times."""
        pool = state.settings or next(iter(state.members.values())).settings  # a removed pool lasts as long as they do
        to_wall = wall_now - self._cluster.now
        return api.PoolView(
            name=state.name,
            provider=pool.provider,
            owner=pool.owner,
            shared=pool.shared,
            cpus=amount(pool.cpus),
            mem=pool.mem,
            gpus=pool.gpus,
            min=pool.min if state.settings else 0,
            max=pool.max if state.settings else 0,
            target=state.target,
            starting=len(state.starting),
            busy=len(state.busy),
            idle=len(state.idle),
            stopping=len(state.stopping),
            workers=list(state.members),
            waiting_for=(state.delay or None) if state.starting else None,
            last_error=state.error or None,
            last_error_at=state.error_at + to_wall if state.error else None,
            next_try=state.next_try + to_wall if state.next_try > self._cluster.now else None,
            missing=pool.missing,
            removed=state.settings is None,
        )
