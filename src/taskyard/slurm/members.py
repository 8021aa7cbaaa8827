"""Find the member of an array that has a numeric id, such as the one in its SLURM_JOB_ID."""

from functools import cache

from taskyard.client import Client


@cache
def find(number: int) -> tuple[int, list[range]] | None:
    """Return the job and the index of the member with this id, as `notation.job_id` does, or None if none has it."""
    for job in Client(revive=False).tasks(serial=number, index=0, since=0):
        if job.serials:
            index = job.serials.index_of(number)
            return job.id, [range(index, index + 1)]
    return None
