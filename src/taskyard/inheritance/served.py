"""What `Client.serve` sends to the replicas of its service."""

from typing import NamedTuple


class Served(NamedTuple):
    """A function to serve. The first three fields are pickles, which must be opened in their order."""

    setup: bytes  # the client's `Setup`
    function: bytes
    context: bytes  # the function that loads it, with its arguments and keywords
    batch: int | None  # the most requests in one call; None if the function takes a single request
    batch_wait_seconds: float  # how long the first request of a batch waits for more
