"""The names that a job's files get beside their own, whether a worker delivers them or a client fetches them."""

import os
from collections.abc import Iterator
from itertools import count


def names_beside(path: bytes, job: int) -> Iterator[bytes]:
    """Yield, without end, the names that a job's file may get when its own is taken: NAME.job-12, NAME.job-12.2, ..."""
    yield (first := b"%s.job-%d" % (path, job))
    for number in count(2):
        yield b"%s.%d" % (first, number)


def temporary_beside(path: bytes) -> bytes:
    """Return a new hidden name in a file's folder, under which its next content can be written."""
    return b"%s/.taskyard-%s" % (os.path.dirname(path), os.urandom(8).hex().encode())
