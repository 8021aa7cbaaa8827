"""A pool's members. A member is a worker, from when the pool wants it until its engine has nothing left of it."""

from enum import StrEnum
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from taskyard.model.configuration.pool_settings import Pool


class Stage(StrEnum):
    """How far a pool's member has got between being wanted and being gone."""

    WANTED = "wanted"  # the engine has not heard of it
    ASKED = "asked"  # saved before the engine is asked, so from here on the engine may have it
    ATTACHED = "attached"  # its worker has connected to the server
    STOPPING = "stopping"  # it is to be removed from the engine


class Engine(NamedTuple):
    """The place where a pool's workers run, such as a Ray cluster or a Kubernetes namespace.

    One listing of an engine shows all of the pool's workers there.
    """

    pool: str
    provider: str | None
    address: str | None
    namespace: str | None

    @classmethod
    def of(cls, name: str, pool: Pool) -> "Engine":
        """Return the engine that the named pool uses under these settings."""
        return cls(name, pool.provider, pool.address, pool.namespace)


class Member(msgspec.Struct):
    """The stored record of one worker of a pool."""

    name: str  # of the worker; never used for another
    pool: str
    settings: Pool  # as they were when it was wanted, so that it is found after the pool has changed or gone
    stage: Stage = Stage.WANTED
    asked_by: str = ""  # the host and folder of the server that asked the engine for it

    @property
    def engine(self) -> Engine:
        return Engine.of(self.pool, self.settings)


def starts_alike(old: Pool, new: Pool | None) -> bool:
    """Return whether a worker that was started under the old settings is what the new ones would start."""
    return new is not None and replace(old, min=new.min, max=new.max, idle_timeout=new.idle_timeout) == new
