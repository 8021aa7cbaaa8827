"""Make a keeper take on its submitter's priorities, limits and groups, which its tasks then inherit at no cost.

Most of these changes cannot be undone, so the agent reuses a keeper only for submitters with the same state.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from taskyard.model.process_state import UNLIMITED, Limit, ProcessState, attainable
from taskyard.system import process_state
from taskyard.worker.options import say

T = TypeVar("T")

# Under a lower limit than these the keeper itself might fail, so such a limit is set in each task's process instead.
_LEAST_FOR_A_KEEPER = dict.fromkeys(("as", "cpu", "data", "fsize", "nproc"), UNLIMITED) | {"nofile": 64, "stack": 2**20}


def adopt(wanted: ProcessState, *, switches_account: bool) -> list[Limit]:
    """Give this process as much of the wanted state as it may have. Return the limits left to set in each task."""
    own = process_state.current()
    target = attainable(wanted, replace(own, privileges=()) if switches_account else own)
    for_tasks = []
    for limit, present in zip(target.limits, own.limits, strict=True):
        if limit.soft < min(present.soft, _LEAST_FOR_A_KEEPER.get(limit.name, 0)):
            for_tasks.append(limit)
        else:
            _change(f"limit on {limit.name}", present, limit, process_state.set_limit)
    _change("nice value", own.nice, target.nice, lambda nice: os.setpriority(os.PRIO_PROCESS, 0, nice))
    _change("policy", own.policy, target.policy, lambda policy: os.sched_setscheduler(0, policy, os.sched_param(0)))
    _change("I/O priority", own.io_priority, target.io_priority, process_state.set_io_priority)
    _change("groups", own.groups, target.groups, os.setgroups)
    _change("group", own.gid, target.gid, lambda gid: os.setresgid(gid, gid, gid))
    if target.oom_score_adj != own.oom_score_adj:
        # systemd sets a floor under a user's services, and nothing says what it is. The value is only a hint.
        with suppress(PermissionError, FileNotFoundError):
            process_state.set_oom_score_adj(target.oom_score_adj)
    return for_tasks


def _change(what: str, present: T, wanted: T, apply: Callable[[T], None]) -> None:
    """Apply one setting if it differs, and log a refusal.

    A sandbox may refuse what Linux allows. The task runs all the same.
    """
    if wanted != present:
        try:
            apply(wanted)
        except (OSError, ValueError) as error:
            say(f"cannot give a task its submitter's {what}: {error}")
