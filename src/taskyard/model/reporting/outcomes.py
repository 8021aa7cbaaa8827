"""Describe what a request to change jobs did, for the command line, Slurm's commands and the pages."""

from __future__ import annotations

from typing import TYPE_CHECKING

from taskyard.model.text import plural

if TYPE_CHECKING:
    from taskyard.model.api import ControlReply, Pending

_MOST_SENTENCES = 5
# For each action: the verb once it is done, and the verb while workers are still stopping tasks.
_VERBS = {
    "cancel": ("cancelled", "cancelling"),
    "hold": ("held", "held"),
    "pause": ("paused", "paused"),
    "release": ("released", "released"),
    "requeue": ("requeued", "requeueing"),
    "retry": ("retrying", "retrying"),
    "signal": ("signalled", "signalled"),
    "update": ("updated", "updated"),
}


def headline(action: str, result: ControlReply) -> str:
    """Summarize the result of an action in a few words, such as "cancelled 3 tasks"."""
    done, under_way = _VERBS[action]
    awaited = [each for each in result.pending if each.action == action]
    stopping = sum(each.tasks for each in awaited if each.stopping)
    unanswered = sum(each.tasks for each in awaited if not each.stopping)
    parts = []
    if result.changed:
        parts.append(f"{under_way if stopping else done} {plural(result.changed, 'task')}")
    elif stopping:
        parts.append(f"already {under_way} {plural(stopping, 'task')}")
    if unanswered:
        parts.append(f"the {action} of {plural(unanswered, 'task')} is pending")
    if parts:
        return "; ".join(parts)
    if not result.changed_jobs:
        return f"nothing to {action}"
    return f"the {action} is pending" if result.pending else f"{done} {plural(result.changed_jobs, 'job')}"


def describe_pending(pending: Pending) -> str:
    """Say what a worker has yet to do, and what that means for the tasks meanwhile."""
    tasks = f"{plural(pending.tasks, 'task')} of job {pending.job}"
    if pending.stopping:
        return f"worker {pending.worker} is still stopping {tasks}."
    meanwhile = "The work may have started, and may still be running"
    if pending.action == "update":
        meanwhile = "The old values apply until it does"
    return f"the {pending.action} of {tasks} is pending, because worker {pending.worker} does not answer. {meanwhile}."


def first_few(sentences: list[str]) -> list[str]:
    """Shorten a list that may have a sentence for each of thousands of jobs."""
    if len(sentences) <= _MOST_SENTENCES + 1:
        return sentences
    return [*sentences[:_MOST_SENTENCES], f"{len(sentences) - _MOST_SENTENCES:,} more messages are not shown"]
