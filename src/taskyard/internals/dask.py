"""The private attribute from which Dask learns how many calls to give an executor at once."""

from abc import ABC, abstractmethod


class SizedForDask(ABC):
    """A base class that gives an executor the `_max_workers` attribute that Dask reads."""

    @abstractmethod
    def _calls_at_once(self) -> int: ...

    @property
    def _max_workers(self) -> int:
        return self._calls_at_once()
