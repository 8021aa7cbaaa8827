"""The commands `show`, `wait` and `why`."""

import time
from collections.abc import Iterator

import click
from msgspec.structs import replace

from taskyard.cli.commands.code import print_diff
from taskyard.cli.describing import report_failures, report_remarks, why_lines
from taskyard.cli.options import check_one_format, count_or, json_option
from taskyard.cli.selecting import selects_jobs
from taskyard.cli.terminal import clock_time, notify, print_json, print_table, say, say_sentences
from taskyard.client import BadInput, Client, JobFilter
from taskyard.model.api import AttemptView, JobView, TaskView
from taskyard.model.command.spec import about
from taskyard.model.reporting import describing
from taskyard.model.reporting.describing import describe_asks, describe_counts, shown_state
from taskyard.model.reporting.outcomes import describe_pending
from taskyard.model.reporting.use_words import describe_use, use_cells
from taskyard.model.states import UNFINISHED, UNSUCCESSFUL, Cause
from taskyard.model.text import plural
from taskyard.model.units import format_duration, parse_duration


@click.command()
@selects_jobs(one=True, help={"state": "List only the tasks in this state. Without ID, select the job by it too."})
@click.option("--failed", is_flag=True, help="List only the tasks that ended without success.")
@click.option("--tasks", metavar="N|all", help="How many tasks to list; 1000 by default.")
@click.option("--env", is_flag=True, help="Also show the environment, which may hold secrets.")
@click.option("--diff", is_flag=True, help="Print only the changes that were uncommitted at the submission.")
@click.option(
    "--csv", "as_csv", is_flag=True, help="Print CSV, with a row for every task: its parameters, state and use."
)
@json_option
def show(id: JobFilter, failed: bool, tasks: str | None, env: bool, diff: bool, as_csv: bool, as_json: bool) -> None:
    """Show a job, its tasks and their attempts.

    For one task, such as 12.3, the command is shown with its placeholders filled in.
    """
    check_one_format(as_csv, as_json)
    if as_csv and (env or diff or tasks not in (None, "all")):
        raise BadInput("--csv prints a row for every task, and nothing else. Drop --tasks, --env and --diff.")
    state, *others = id.filters.state or [None]
    if others:
        raise BadInput("--state takes one state here. For all the tasks that ended without success, use --failed.")
    if id.ids:
        id.filters = replace(id.filters, state=())
    if diff:
        print_diff(str(id), as_json=as_json)
        return
    if as_csv:
        from taskyard.cli import csv_output

        csv_output.print_tasks(Client().task_pages(id, state=state, failed=failed))
        return
    most = 1000 if tasks is None else count_or("--tasks", tasks, ("all",))
    job = Client().show(id, state=state, failed=failed, env=env, tasks=None if most == "all" else most)
    if as_json:
        print_json(job)
    else:
        _print_job(job)
    if job.more_tasks:
        listed = len(job.tasks)
        notify(f"these are the first {listed:,} of {listed + job.more_tasks:,} tasks; --tasks all lists them all")


def _print_job(job: JobView) -> None:
    say(f"Job {job.id}: {job.name}")
    for label, text in _facts(job):
        say(f"  {label:10} {text}")
    if job.tasks:
        say()
        rows = [row for task in job.tasks for row in _task_rows(job, task)]
        heads = ["TASK", "ITEM", "STATE", "ATTEMPT", "WORKER", "GPUS", "TIME", "CPU", "MEMORY", "GPU USE", "EXIT"]
        print_table(heads, rows, shrink=["ITEM", "WORKER"])
    for line in [*list(dict.fromkeys(_remarks(job)))[:20], *job.usage_notes]:
        say_sentences(line)
    if job.env is not None:
        say()
        for name, value in sorted(job.env.items()):
            say(f"{name}={value}")


def _facts(job: JobView) -> Iterator[tuple[str, str]]:
    """Yield the labelled lines at the top of `show`."""
    yield "state", shown_state(job) + (f" ({describe_counts(job.counts)})" if sum(job.counts.values()) > 1 else "")
    if job.internal_error:
        yield "error", job.internal_error
    if job.reason:
        yield "waits for", f"{job.reason} (see `taskyard why {job.id}`)"
    for each in job.pending[:10]:
        yield "pending", describe_pending(each)
    if job.pruned:
        yield "pruned", "its tasks, environment and output have been deleted"
    yield from describing.spec_facts(job)
    if job.usage and (use := describe_use(job.usage, job.allocated)):
        yield "uses now", use
    for dependency in job.dependencies[:20]:
        task = "" if dependency.index is None else f".{dependency.index}"
        yield dependency.kind, f"job {dependency.job}{task} ({dependency.state}{', pruned' * dependency.pruned})"
    yield "submitted", f"{clock_time(job.submitted_at)} by {job.user}"
    if job.ended_at:
        yield "ended", clock_time(job.ended_at)


def _task_rows(job: JobView, task: TaskView) -> Iterator[list[object]]:
    """Yield a table row for each attempt of a task, and one more if the task's state differs from the last's."""
    name, item = f"{job.id}.{task.index}", "" if task.item in (None, str(task.index)) else task.item
    for attempt in task.attempts:
        number = attempt.number if len(task.attempts) > 1 or attempt.state is not task.state else ""
        state = attempt.cause if attempt.cause in (Cause.EVICTED, Cause.REQUEUED) else attempt.state
        yield [name, item, state, number, *_attempt_cells(attempt)]
    if not task.attempts or task.attempts[-1].state is not task.state:
        yield [name, item, task.state, *[""] * 8]


def _attempt_cells(attempt: AttemptView) -> list[object]:
    """Return the cells from WORKER to EXIT for one attempt."""
    seconds = (attempt.ended_at or time.time()) - attempt.started_at if attempt.started_at else None
    return [
        attempt.worker,
        ",".join(attempt.gpus),
        "" if seconds is None else format_duration(max(seconds, 0)),
        *use_cells(attempt),
        attempt.signal or ("" if attempt.exit_code is None else attempt.exit_code),
    ]


def _remarks(job: JobView) -> Iterator[str]:
    """Yield the lines below the table of `show`: details of attempts, and tasks with a request of their own."""
    for task in job.tasks:
        for attempt in task.attempts:
            if attempt.detail:
                number = f", attempt {attempt.number}" if len(task.attempts) > 1 else ""
                yield f"{job.id}.{task.index}{number}: {describing.outcome(attempt)}"
        if task.detail:
            yield f"{job.id}.{task.index} did not run, because {task.detail}"
        if task.asks and (task.state in UNFINISHED or (job.spec and job.spec.parts)):
            yield f"{job.id}.{task.index} asks for {describe_asks(task.asks)}"


@click.command()
@selects_jobs()
@click.option("--timeout", metavar="DURATION", help="Stop waiting after this long. The jobs keep running.")
@json_option
def wait(ids: JobFilter, timeout: str | None, as_json: bool) -> int:
    """Wait for jobs to finish; exit 0 only if all succeeded."""
    with about("--timeout"):
        seconds = None if timeout is None else parse_duration(timeout)
    return wait_for(Client(revive=False), ids, seconds, as_json)


def wait_for(client: Client, ids: JobFilter, seconds: float | None, as_json: bool) -> int:
    """Wait for jobs with a progress bar, report their failures, and return the exit status."""
    from taskyard.cli.foreground.progress import Display

    with Display(client, bar=True) as display:
        progress = client.wait(ids, seconds, display.update)
    if as_json:
        print_json(progress)
    report_remarks(client, progress)
    for job in progress.with_files[:5]:
        notify(f"job {job} wrote files on other machines; `taskyard fetch {job}` brings them here")
    if not progress.finished:
        notify(f"gave up after {format_duration(seconds or 0)}: {describe_counts(progress.counts)}")
    elif UNSUCCESSFUL.isdisjoint(progress.counts):
        return 0
    elif "." in "".join(ids.ids):
        notify(f"the tasks named: {describe_counts(progress.counts)}; see `taskyard show {progress.jobs[0]}`")
    elif len(progress.jobs) == 1:
        report_failures(client, progress.jobs[0])
    else:
        jobs = plural(len(progress.jobs), "job")
        notify(f"the tasks of {jobs}: {describe_counts(progress.counts)}; see `taskyard ls`")
    return 1


@click.command()
@selects_jobs(one=True)
@json_option
def why(id: JobFilter, as_json: bool) -> None:
    """Explain why a job is waiting, and when it is expected to start."""
    answer = Client().why(id)
    if as_json:
        print_json(answer)
        return
    for line in why_lines(answer):
        say_sentences(line)
