"""Pools, as the API shows them."""

import time

from taskyard.core.autoscale.pool_state import PoolState
from taskyard.core.state.cluster import ClusterState
from taskyard.model import api
from taskyard.model.units import amount


def pools(cluster: ClusterState) -> list[api.PoolView]:
    return [_view(cluster, pool_state) for _, pool_state in sorted(cluster.pools.pool_states.items())]


def _view(cluster: ClusterState, pool_state: PoolState) -> api.PoolView:
    pool, to_wall = pool_state.settings or next(iter(pool_state.members.values())).settings, time.time() - cluster.now
    return api.PoolView(
        name=pool_state.name,
        provider=pool.provider,
        owner=pool.owner,
        shared=pool.shared,
        cpus=amount(pool.cpus),
        mem=pool.mem,
        gpus=pool.gpus,
        min=pool.min if pool_state.settings else 0,
        max=pool.max if pool_state.settings else 0,
        target=pool_state.target,
        starting=len(pool_state.starting),
        busy=len(pool_state.busy),
        idle=len(pool_state.idle),
        stopping=len(pool_state.stopping),
        workers=list(pool_state.members),
        waiting_for=(pool_state.delay or None) if pool_state.starting else None,
        last_error=pool_state.error or None,
        last_error_at=pool_state.error_at + to_wall if pool_state.error else None,
        next_try=pool_state.next_try + to_wall if pool_state.next_try > cluster.now else None,
        missing=pool.missing,
        removed=pool_state.settings is None,
    )
