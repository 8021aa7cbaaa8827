"""Pools, as the API shows them."""

import time

from taskyard.core.fleet import Fleet
from taskyard.core.yard import Yard
from taskyard.model import api
from taskyard.model.units import amount


def pools(yard: Yard) -> list[api.PoolView]:
    return [_view(yard, fleet) for _, fleet in sorted(yard.pools.fleets.items())]


def _view(yard: Yard, fleet: Fleet) -> api.PoolView:
    pool, to_wall = fleet.settings or next(iter(fleet.members.values())).settings, time.time() - yard.now
    return api.PoolView(
        name=fleet.name,
        provider=pool.provider,
        owner=pool.owner,
        shared=pool.shared,
        cpus=amount(pool.cpus),
        mem=pool.mem,
        gpus=pool.gpus,
        min=pool.min if fleet.settings else 0,
        max=pool.max if fleet.settings else 0,
        target=fleet.target,
        starting=len(fleet.starting),
        busy=len(fleet.busy),
        idle=len(fleet.idle),
        stopping=len(fleet.stopping),
        workers=list(fleet.members),
        waiting_for=(fleet.delay or None) if fleet.starting else None,
        last_error=fleet.error or None,
        last_error_at=fleet.error_at + to_wall if fleet.error else None,
        next_try=fleet.next_try + to_wall if fleet.next_try > yard.now else None,
        missing=pool.missing,
        removed=fleet.settings is None,
    )
