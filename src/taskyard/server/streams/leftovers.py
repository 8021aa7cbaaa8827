"""Delete the segments that a client has sent, and that no call has come to hold.

A client that is still there loses nothing by this, since it keeps each segment until its calls are saved.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

from taskyard.model import blob_names
from taskyard.server.commit.loop import CommitLoop


def offer(loop: CommitLoop, names: Iterable[str]) -> None:
    """Have the next turn delete those of these blobs that are segments of arguments, and that nothing holds."""
    if segments := list(filter(blob_names.is_argument_segment, names)):
        loop.post_without_waking(lambda: loop.batch.values.offered.extend(segments))


def delete_segments_of(loop: CommitLoop, client: str) -> None:
    """Offer all segments of the client process with this name."""
    prefixes = tuple(blob_names.arguments_prefix(client, is_synced=is_synced) for is_synced in (False, True))
    with suppress(OSError):
        offer(loop, [name for name in os.listdir(loop.store.folder / "blobs") if name.startswith(prefixes)])
