"""The commands `ls`, `show`, `logs`, `wait` and `why`."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from taskyard.cli.commands.code import print_diff
from taskyard.cli.describing import report_failures, report_remarks, task_title, why_lines
from taskyard.cli.job_table import print_jobs
from taskyard.cli.options import json_option
from taskyard.cli.selecting import selects_jobs
from taskyard.cli.terminal import clock_time, notify, print_json, print_table, say, say_sentences
from taskyard.client import BadInput, Client, Job, JobFilter, TaskyardError
from taskyard.model.api import AttemptView, JobView, OutputQuery, TaskView
from taskyard.model.command.spec import about
from taskyard.model.reporting import describing
from taskyard.model.reporting.describing import describe_asks, describe_counts, shown_state
from taskyard.model.reporting.outcomes import describe_pending
from taskyard.model.reporting.output_files import describe_files
from taskyard.model.reporting.use_words import describe_use, use_cells
from taskyard.model.states import UNFINISHED, UNSUCCESSFUL, Cause
from taskyard.model.text import plural, quoted
from taskyard.model.units import format_duration, parse_duration

if TYPE_CHECKING:
    from taskyard.cli.foreground.progress import Display


_LS_HELP = {
    "name": "List every job with this name, which may have wildcards, as in 'train-*'.",
    "user": "List only this user's jobs.",
    "state": "List every job in this state, such as failed.",
    "queue": "List only the jobs in this queue.",
}


@click.command()
@selects_jobs(required=False, help=_LS_HELP)
@click.option("--all", "-a", "everything", is_flag=True, help="List every job that has not been pruned.")
@json_option
def ls(ids: JobFilter | None, everything: bool, as_json: bool) -> None:
    """List unfinished and recent jobs."""
    jobs = Client().jobs(ids, all=everything)
    if as_json:
        print_json(jobs)
    elif jobs:
        print_jobs(jobs)
    else:
        notify("no job matches" if ids else "there are no jobs yet; try `taskyard run -- echo hello`")


def _count_or(option: str, text: str, words: tuple[str, ...]) -> Any:
    """Parse an option's value, which is a whole number or one of `words`."""
    if text in words:
        return text
    if not (text.isascii() and text.isdecimal() and len(text) < 18):
        raise BadInput(f"{option}: {quoted(text)} is not valid. Give {' or '.join(['a whole number', *words])}.")
    return int(text)


@click.command()
@selects_jobs(one=True, help={"state": "List only the tasks in this state. Without ID, select the job by it too."})
@click.option("--failed", is_flag=True, help="List only the tasks that ended without success.")
@click.option("--tasks", default="1000", metavar="N|all", help="How many tasks to list; 1000 by default.")
@click.option("--env", is_flag=True, help="Also show the environment, which may hold secrets.")
@click.option("--diff", is_flag=True, help="Print only the changes that were uncommitted at the submission.")
@json_option
def show(id: JobFilter, failed: bool, tasks: str, env: bool, diff: bool, as_json: bool) -> None:
    """Show a job, its tasks and their attempts."""
    state, *others = id.filters.state or [None]
    if others:
        raise BadInput("--state takes one state here. For all the tasks that ended without success, use --failed.")
    if id.ids:
        id.filters = replace(id.filters, state=())
    if diff:
        print_diff(str(id), as_json=as_json)
        return
    most = _count_or("--tasks", tasks, ("all",))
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
    if job.usage:
        yield "uses now", describe_use(job.usage, job.allocated)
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
        if task.asks and (task.state in UNFINISHED or (job.spec and job.spec.parts)):
            yield f"{job.id}.{task.index} asks for {describe_asks(task.asks)}"


@click.command()
@selects_jobs(one=True)
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the job has finished.")
@click.option("--stderr", is_flag=True, help="Print only the job's stderr, and print it to stdout.")
@click.option("--tail", metavar="N", help="Print only the last N lines of each task.")
@click.option("--failed", is_flag=True, help="Print only the tasks that ended without success, each under a heading.")
@click.option("--attempt", default="latest", metavar="N|all", help="Which attempt to print; the latest by default.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each piece, with its data in base64.")
def logs(id: Any, follow: bool, stderr: bool, tail: str | None, failed: bool, attempt: str, as_json: bool) -> None:
    """Print a job's output.

    The job's stdout goes to stdout and its stderr to stderr, byte for byte. Tasks are printed in index order. With
    --follow, output is printed as it is written.
    """
    from taskyard.cli.foreground.progress import Display

    if follow and failed:
        raise BadInput("--failed is for tasks that have ended. Drop --follow, or use `taskyard wait` first.")
    query = OutputQuery(
        order="written" if follow else "task",
        stream="stderr" if stderr else "both",
        attempt=_count_or("--attempt", attempt, ("all", "latest")),
        tail=None if tail is None else _count_or("--tail", tail, ()),
        wait=30 if follow else 0,
    )
    client = Client(revive=False)
    id = str(client.job(id)) if id.filters else str(id)
    task_by_task = failed or (tail is not None and not follow)
    job = client.show(id, failed=failed, tasks=None if task_by_task else 1)
    if job.spec and (job.spec.output or job.spec.error):
        _report_files(client, job, query.attempt, is_one_task="." in id or sum(job.counts.values()) == 1)
    if failed and not job.tasks and not job.pruned:
        notify(f"no task of {id} has ended without success")
    elif job.started_at is None and job.state in UNFINISHED:
        notify(f"job {job.id} has not started; `taskyard why {job.id}` says why")
    elif not failed and job.tasks and job.tasks[0].attempts and job.tasks[0].attempts[-1].cause is Cause.LAUNCH_FAILED:
        notify(task_title(job.id, job.tasks[0]))
    display = Display(client, bar=False)
    if follow and query.attempt == "latest" and tail is None and not as_json:
        _follow_latest(client.job(id), query, display, single=sum(job.counts.values()) == 1)
        return
    tasks = job.tasks if task_by_task and not job.pruned else [None]
    for task in tasks:
        if task and failed and not as_json:
            say(f"==> {task_title(job.id, task)} <==")
        if task and not task.attempts:
            continue
        last = b"\n"
        for page in client.output(f"{job.id}.{task.index}" if task else id, query, follow=follow):
            if as_json:
                for piece in page.pieces:
                    print_json(piece)
            else:
                display.write(page.pieces, all_to_stdout=stderr)
            last = next((p.data for p in reversed(page.pieces) if stderr or p.stream == "stdout"), last)
        if failed and not as_json and not last.endswith(b"\n"):
            say()


def _report_files(client: Client, job: JobView, number: int | str, *, is_one_task: bool) -> None:
    """Say which files the output goes to. For one task, those are the files of the attempt with this number."""
    task = job.tasks[0] if is_one_task and job.tasks else None
    attempts = [each for each in (task.attempts if task else ()) if isinstance(number, str) or each.number == number]
    known = client.workers() if attempts else []
    for sentence in describe_files(job, task.index if task else None, attempts[-1] if attempts else None, known):
        notify(sentence)


def _follow_latest(job: Job, query: OutputQuery, display: "Display", *, single: bool) -> None:
    """Print output as it comes. Raise an error at the end if stdout also holds an earlier attempt's output."""
    from taskyard.cli.foreground.transcript import Transcript

    transcript = Transcript(job, query, display, single=single or job.index is not None)
    for _ in transcript.follow():
        pass
    if transcript.mixed:
        raise TaskyardError(transcript.complaint())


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
    """Explain why a job is waiting, and what would let it start."""
    answer = Client().why(id)
    if as_json:
        print_json(answer)
        return
    for line in why_lines(answer):
        say_sentences(line)
