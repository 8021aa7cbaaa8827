"""Work that the server does of its own accord, outside the scheduler."""

import ctypes
import logging
import time
from functools import partial

from taskyard.model.errors import Unavailable
from taskyard.model.text import plural
from taskyard.server.commit.loop import CommitLoop
from taskyard.store import pruning

log = logging.getLogger("taskyard")
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it, and needs it


async def prune(loop: CommitLoop, ended_before: float | None) -> int:
    """Delete the jobs that ended before this time, and count them. With None, only finish an earlier prune."""
    store, pruned = loop.store, 0
    if not await loop.query(lambda db: pruning.has_work(db, ended_before)):
        return 0
    while True:
        await _sweep(loop)
        if ended_before is None:
            break
        mark = partial(store.with_spare, partial(pruning.mark, store, ended_before))
        marked = await loop.between_turns(mark)
        if not marked:
            break
        pruned += marked
    log.info("pruned %s", plural(pruned, "job"))
    return pruned


async def prune_jobs(loop: CommitLoop, jobs: list[int]) -> list[int]:
    """Delete these jobs, and return those that were deleted. A job that is open or already pruned is left alone."""
    store, pruned = loop.store, []
    for first in range(0, len(jobs), pruning.JOBS_IN_A_STEP):
        mark = partial(pruning.mark_jobs, store, jobs[first : first + pruning.JOBS_IN_A_STEP])
        pruned += await loop.between_turns(partial(store.with_spare, mark))
        await _sweep(loop)
    log.info("pruned %s", plural(len(pruned), "job"))
    return pruned


async def _sweep(loop: CommitLoop) -> None:
    """Delete the data of the jobs that are marked as pruned, in small steps between turns."""
    step = partial(loop.store.with_spare, partial(pruning.sweep, loop.store))
    while await loop.between_turns(step):
        pass


async def tend_store(loop: CommitLoop) -> None:
    """Check that the store's files are in place, renew its spare disk space, and prune jobs past `keep_finished`."""
    try:
        await loop.between_turns(loop.store.check_files)
    except Unavailable as refusal:  # `server status` and the health check must not wait for a commit to show it
        if loop.problem != str(refusal):
            log.error("%s", refusal)
        loop.problem = str(refusal)
        return
    await loop.between_turns(loop.store.renew_spare)
    keep_seconds = loop.scheduler.settings.keep_finished
    await prune(loop, None if keep_seconds is None else time.time() - keep_seconds)


async def tend_recycled_files(loop: CommitLoop) -> None:
    """Delete the recycled files that no writer has taken in time, or all of them if the disk is getting low."""
    if (recycler := loop.store.recycler) and recycler.needs_tending(loop.scheduler.settings.min_free_disk):
        await loop.in_thread(recycler.tend)


async def give_back_memory(loop: CommitLoop) -> None:
    """Return freed memory to the system.

    glibc keeps the pages that were freed in the middle of its heaps, so a server would stay at its largest.
    """
    if _malloc_trim:
        await loop.in_thread(partial(_malloc_trim, 0))
