"""Fetch the data about listed jobs that only some fields need. Each part is fetched once, on first use."""

from functools import cached_property

from taskyard.client import Client
from taskyard.model.reporting.listing import JobDetails, JobTasks
from taskyard.model.states import State

_NO_TASK = 2**62  # an index that no job has, to list jobs without their tasks


class Lookups:
    """The further data about the jobs of one listing."""

    def __init__(self, client: Client, jobs: list[JobTasks]) -> None:
        self._client, self._jobs = client, jobs

    @cached_property
    def details(self) -> dict[int, JobDetails]:
        """How each job was submitted, by id. A job that has been pruned meanwhile is missing."""
        found = self._client.tasks([job.id for job in self._jobs], index=_NO_TASK, since=0, details=True)
        return {job.id: job.details for job in found if job.details}

    @cached_property
    def expected_starts(self) -> dict[int, float | None]:
        """When the next waiting task of each job is expected to start, by id."""
        waiting = [job.id for job in self._jobs if State.WAITING in job.counts]
        return {job.id: job.expected_start for job in self._client.tasks(waiting, index=_NO_TASK, forecast=True)}

    @cached_property
    def hosts(self) -> dict[str, str]:
        """The host of each worker, by its name."""
        return {worker.name: worker.host for worker in self._client.workers()}
