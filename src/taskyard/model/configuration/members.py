"""A pool's worker, from the moment that it is wanted until its engine has nothing left of it."""

from enum import StrEnum
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from taskyard.model.configuration.pool_settings import Pool


class Stage(StrEnum):
    WANTED = "wanted"  # the engine has not heard of it
    ASKED = "asked"  # saved before the engine is asked, so from here on the engine may have it
    ATTACHED = "attached"
    STOPPING = "stopping"


class Engine(NamedTuple):
    """Where a pool's workers are to be found. One listing shows all that are there."""

    pool: str
    provider: str | None
    address: str | None
    namespace: str | None

    @classmethod
    def of(cls, name: str, pool: Pool) -> "Engine":
        return cls(name, pool.provider, pool.address, pool.namespace)


class Member(msgspec.Struct):
    name: str  # of the worker; never used for another
    pool: str
    settings: Pool  # as they were when it was wanted, so that it is found after the pool has changed or gone
    stage: Stage = Stage.WANTED
    asked_by: str = ""  # the host and folder of that server

    @property
    def engine(self) -> Engine:
        return Engine.of(self.pool, self.settings)


def starts_alike(old: Pool, new: Pool | None) -> bool:
    """Whether a worker that was started under the old settings is what the new ones would start."""
    return new is not None and replace(old, min=new.min, max=new.max, idle_timeout=new.idle_timeout) == new
