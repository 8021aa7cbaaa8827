"""Jobs, attempts and reasons in words."""

from collections import Counter

from taskyard.cli.terminal import clock_time, notify
from taskyard.client import Client
from taskyard.model.api import Progress, Steered, TaskView, Why
from taskyard.model.reporting.describing import describe_counts, outcome
from taskyard.model.reporting.outcomes import headline
from taskyard.model.states import UNFINISHED, UNSUCCESSFUL, Cause, State
from taskyard.model.text import plural
from taskyard.model.units import format_duration

_FAILURES_NAMED = 5
_MORE = {Cause.MEMORY_LIMIT: " --mem SIZE", Cause.TIME_LIMIT: " --time DURATION"}


def task_title(job: int, task: TaskView) -> str:
    item = f" ({task.item[:200]})" if task.item not in (None, str(task.index)) and task.item else ""
    told = outcome(task.attempts[-1]) if task.attempts and task.attempts[-1].state is task.state else ""
    return f"{job}.{task.index}{item} {task.state}" + (f": {told}" if told else "")


def report_failures(client: Client, job: int) -> None:
    view = client.show(job, failed=True, tasks=1000)
    if view.pruned:
        notify(f"job {job} {view.state}, and has been pruned")
        return
    tasks = [task for task in view.tasks if task.attempts and task.state is not State.CANCELLED]
    lines = [
        f"job {job}: {describe_counts(view.counts)}",
        *(f"  {task_title(job, t)}" for t in tasks[:_FAILURES_NAMED]),
    ]
    lines += [f"  {view.internal_error}"] if view.internal_error else []
    if tasks:
        causes = {task.attempts[-1].cause for task in tasks}
        retry = f"taskyard retry {job}" + "".join(option for cause, option in _MORE.items() if cause in causes)
        lines.append(f"`taskyard logs {job} --failed` shows what went wrong, and `{retry}` tries again.")
    for need in view.dependencies if State.SKIPPED in view.counts else ():
        if need.kind in ("after", "after-each") and need.state in UNSUCCESSFUL:
            cause = f"Tasks were skipped for job {need.job}, which ended as {need.state}"
            lines.append(f"{cause}. `taskyard retry {need.job}` tries it again.")
            break
    notify("\n".join(lines))


def report_remarks(client: Client, progress: Progress) -> None:
    """Tell what the states of finished tasks do not: a worker that only failed, and leftover processes."""
    for worker, count in Counter(progress.failing_workers).most_common(_FAILURES_NAMED):
        notify(f"{plural(count, 'attempt')} failed on worker {worker}, and the tasks that succeeded ran elsewhere")
    for job, index in progress.remarked[:_FAILURES_NAMED]:
        for task in client.show(f"{job}.{index}").tasks:
            if task.state is State.SUCCEEDED and task.attempts and task.attempts[-1].detail:
                notify(task_title(job, task))
    for job, _ in progress.remarked[_FAILURES_NAMED:][:1]:
        notify(f"there are more such tasks; see `taskyard show {job}`")


def describe_cancel(job: int, steered: Steered) -> str:
    """Say how far the cancel of a job has come, in words that are also true when its worker does not answer."""
    if any(not pending.stopping for pending in steered.pending):
        return "\n".join([headline("cancel", steered), *steered.notices])
    return f"cancelled job {job}" if steered.changed or steered.pending else f"job {job} had already finished"


def why_lines(why: Why) -> list[str]:
    if not why.waiting:
        return [f"Job {why.id} is not waiting: it {'is' if why.state in UNFINISHED else 'ended as'} {why.state}."]
    if why.waiting == 1 and why.state is not State.RUNNING:
        head = f"Job {why.id} has waited {format_duration(round(why.waited))}. It needs {why.needs} on one worker."
    else:
        head = f"Job {why.id} has {plural(why.waiting, 'task')} waiting. Each needs {why.needs}."
    lines = [head]
    for reason in why.reasons:
        lines += [f"  {reason.message}", *([f"    {reason.remedy}"] if reason.remedy else [])]
    if why.expected_start is not None:
        lines.append(f"Expected start: {clock_time(why.expected_start)}, {why.expected_because}.")
    return lines
