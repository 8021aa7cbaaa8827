"""Serial numbers, which tell a task from those of all other jobs and still fit in 31 bits.

A job that uses the placeholder `{serial}` gets one for each of its tasks when it is submitted. They serve as the ids of
the members of Slurm's arrays.
"""

import msgspec

from taskyard.model.addressing.indexes import parse_indexes

# They lie far above the ids of jobs. Programs derive ports from an id's last four digits, so those differ at first too.
SERIALS = range(100_005_000, 1_000_000_000)


class Serials(msgspec.Struct, frozen=True):
    """The serial numbers of one job's tasks, which rise by one from each task to the next."""

    first: int
    indexes: str  # of the job's tasks, written as for --array

    def of(self, index: int) -> int:
        """Return the serial number of the task with this index, which the job must have."""
        position = parse_indexes(self.indexes).position(index)
        assert position is not None
        return self.first + position

    def index_of(self, serial: int) -> int:
        """Return the index of the task with this serial number, which must be one of the job's."""
        return parse_indexes(self.indexes).index(serial - self.first)
