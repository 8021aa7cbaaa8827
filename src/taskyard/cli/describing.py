"""Describe jobs, tasks and the reasons why they wait, for a terminal."""

from __future__ import annotations

import os
import time
from collections import Counter
from typing import TYPE_CHECKING

from taskyard.cli.terminal import clock_time, notify
from taskyard.client import Client
from taskyard.model.api import TaskOutcome
from taskyard.model.code.wording import mix_warning
from taskyard.model.reasons import Code
from taskyard.model.reporting.describing import describe_counts, last_outcome, skipping_parent
from taskyard.model.reporting.outcomes import headline
from taskyard.model.states import STARTED, UNFINISHED, UNSUCCESSFUL, Cause, State
from taskyard.model.text import plural
from taskyard.model.units import format_duration
from taskyard.system.home import acts_as_task

if TYPE_CHECKING:
    from taskyard.model.api import ControlReply, Forecast, Progress, TaskView, Why

_FAILURES_NAMED = 5
_RETRY_OPTIONS = {Cause.MEMORY_LIMIT: " --mem SIZE", Cause.TIME_LIMIT: " --time DURATION"}
_CAUSED_BY_RUNNING_TASKS = frozenset({Code.BUSY, Code.TASK_LIMIT, Code.QUOTA, Code.RESERVED})


def task_title(job: int, task: TaskView) -> str:
    """Return one line with a task's id, item and state, and how its last attempt ended."""
    return outcome_title(job, TaskOutcome(task.index, task.item, task.state, last_outcome(task.attempts, task.state)))


def outcome_title(job: int, task: TaskOutcome) -> str:
    """Return the line of `task_title` for a task of which only the outcome is known."""
    item = f" ({task.item[:200]})" if task.item and task.item != str(task.index) else ""
    return f"{job}.{task.index}{item} {task.state}" + (f": {task.outcome}" if task.outcome else "")


def report_failures(client: Client, job: int) -> None:
    """Print a job's first failed tasks to stderr, with the commands that show their logs and retry them."""
    view = client.show(job, failed=True, tasks=1000)
    if view.pruned:
        notify(f"job {job} {view.state}, and has been pruned")
        return
    tasks = [task for task in view.tasks if task.attempts and task.state is not State.CANCELLED]
    lines = [f"job {job}: {describe_counts(view.counts)}"]
    lines += [f"  {task_title(job, task)}" for task in tasks[:_FAILURES_NAMED]]
    if view.internal_error:
        lines.append(f"  {view.internal_error}")
    if tasks:
        causes = {task.attempts[-1].cause for task in tasks}
        retry = f"taskyard retry {job}" + "".join(option for cause, option in _RETRY_OPTIONS.items() if cause in causes)
        again = "" if view.spec and view.spec.stdin else f", and `{retry}` tries again"  # input is not kept
        lines.append(f"`taskyard logs {job} --failed` shows what went wrong{again}.")
    if State.SKIPPED in view.counts and (parent := skipping_parent(view)) and parent.state in UNSUCCESSFUL:
        cause = f"Tasks were skipped because of job {parent.job}, which ended as {parent.state}"
        lines.append(f"{cause}. `taskyard retry {parent.job}` tries it again.")
    notify("\n".join(lines))


def report_remarks(client: Client, progress: Progress) -> None:
    """Print warnings that task states do not show: mixed code, workers where all failed, leftover processes."""
    for worker, count in Counter(progress.failing_workers).most_common(_FAILURES_NAMED):
        notify(f"{plural(count, 'attempt')} failed on worker {worker}, and the tasks that succeeded ran elsewhere")
    for job in progress.mixed_code:
        if code := client.show(job, tasks=0).code:
            notify(mix_warning(job, code))
    for job, index in progress.remarked[:_FAILURES_NAMED]:
        for task in client.show(f"{job}.{index}").tasks:
            if task.state is State.SUCCEEDED and task.attempts and task.attempts[-1].detail:
                notify(task_title(job, task))
    if len(progress.remarked) > _FAILURES_NAMED:
        job, _ = progress.remarked[_FAILURES_NAMED]
        notify(f"there are more such tasks; see `taskyard show {job}`")


def describe_cancel(job: int, result: ControlReply) -> str:
    """Return a message that says whether a job is cancelled, or its cancellation waits for a silent worker."""
    if any(not pending.stopping for pending in result.pending):
        return "\n".join([headline("cancel", result), *result.notices])
    return f"cancelled job {job}" if result.changed or result.pending else f"job {job} had already finished"


def why_lines(why: Why) -> list[str]:
    """Format the answer of `taskyard why` as lines of text."""
    if not why.waiting:
        head = f"Job {why.id} is not waiting: it {'is' if why.state in UNFINISHED else 'ended as'} {why.state}."
        if why.state is State.PAUSED:
            head += f" It goes on once its owner or an admin runs `taskyard release {why.id}`."
        return [head, *forecast_lines(why, why.id)]
    if why.waiting == 1 and why.state not in STARTED:
        head = f"Job {why.id} has waited {format_duration(round(why.waited))}. It needs {why.needs} on one worker."
    else:
        head = f"Job {why.id} has {plural(why.waiting, 'task')} waiting. Each needs {why.needs}."
    lines = [head]
    for reason in why.reasons:
        lines += [f"  {reason.message}", *([f"    {reason.remedy}"] if reason.remedy else [])]
    return lines + _deadlock_warning(why) + forecast_lines(why, why.id)


def _deadlock_warning(why: Why) -> list[str]:
    """If this command runs in a task, warn that the job may be waiting for the resources of that very task."""
    if not acts_as_task() or _CAUSED_BY_RUNNING_TASKS.isdisjoint(reason.code for reason in why.reasons):
        return []
    if (outer := os.environ["TASKYARD_JOB_ID"]) == str(why.id):
        return []
    return [
        f"This command runs inside job {outer}, which keeps its resources while it waits. If job {why.id} needs those,"
        " neither will ever end.",
        "  Run the inner command directly, or use `taskyard submit` and do not wait for it.",
    ]


def forecast_lines(forecast: Forecast, job: int | None) -> list[str]:
    """Format a job's forecast as lines of text. `job` is None if the job has not been submitted."""
    from taskyard.model.reporting.waiting_forecasts import sentences

    return sentences(forecast, job, time.time(), clock_time)
