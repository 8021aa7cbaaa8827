"""The command `logs`."""

import time
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

import click
from msgspec.structs import asdict, replace

from taskyard.cli.describing import outcome_title, task_title
from taskyard.cli.foreground.progress import Display
from taskyard.cli.foreground.tagging import Tagger
from taskyard.cli.options import count_or
from taskyard.cli.selecting import selects_jobs
from taskyard.cli.terminal import notify, print_json, say
from taskyard.client import BadInput, Client, Job, JobFilter, TaskyardError
from taskyard.model.addressing.selectors import parse_selection, split
from taskyard.model.api import JobView, OutputPage, OutputQuery, Piece
from taskyard.model.reporting.output_files import describe_files
from taskyard.model.states import UNFINISHED, Cause, State
from taskyard.model.text import plural, printable

# The pause between two looks at several jobs. It is a tenth of the time since the last output, within these limits.
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 2.0


@dataclass(frozen=True)
class _Request:
    """What the options ask for."""

    query: OutputQuery
    follow: bool
    failed: bool
    tag: bool
    as_json: bool
    is_several: bool  # it is for several jobs or tasks


@click.command()
@selects_jobs()
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the jobs have finished.")
@click.option("--tag", is_flag=True, help="Start each line with its task's item and a tab.")
@click.option("--stderr", is_flag=True, help="Print only the job's stderr, and print it to stdout.")
@click.option("--tail", metavar="N", help="Print only the last N lines of each task.")
@click.option("--failed", is_flag=True, help="Print only the tasks that ended without success, each under a heading.")
@click.option("--attempt", default="latest", metavar="N|all", help="Which attempt to print; the latest by default.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each piece, with its data in base64.")
def logs(
    ids: JobFilter, follow: bool, tag: bool, stderr: bool, tail: str | None, failed: bool, attempt: str, as_json: bool
) -> None:
    """Print the output of jobs.

    A job's stdout goes to stdout and its stderr to stderr, byte for byte. Tasks are printed in index order, and
    several jobs each under a heading. With --follow, output is printed as it is written, and the lines of several jobs
    start with their task's id.
    """
    if follow and failed:
        raise BadInput("--failed is for tasks that have ended. Drop --follow, or use `taskyard wait` first.")
    query = OutputQuery(
        order="written" if follow else "task",
        stream="stderr" if stderr else "both",
        attempt=count_or("--attempt", attempt, ("all", "latest")),
        tail=None if tail is None else count_or("--tail", tail, ()),
        each_task=tail is not None and not follow,
        failed=failed,
        items=tag,
    )
    client = Client(revive=False)
    selectors, filters = parse_selection(str(ids))
    if not filters and len(selectors) == 1 and (isinstance(selectors[0].jobs, int) or selectors[0].jobs == "last"):
        _print_job(client, str(ids).strip(", "), _Request(query, follow, failed, tag, as_json, is_several=False))
        return
    jobs = _selected(client, ids)
    request = _Request(query, follow, failed, tag, as_json, is_several=len(jobs) > 1)
    if not jobs:
        notify("none of those jobs has output to show; `taskyard ls --all` lists the jobs")
    elif follow and request.is_several:
        _follow_several(client, jobs, request)
    else:
        for job in jobs:
            _print_job(client, str(job), request)


def _selected(client: Client, ids: JobFilter) -> list[Job]:
    """Return the selected jobs that have not been pruned. Of a job that is named only by its tasks, return those."""
    parts = [part for text in ids.ids for part in split(text)]
    of_tasks = [part for part in parts if "." in part and "=" not in part]
    rest = [part for part in parts if part not in of_tasks]
    filters = [*ids.filters.selectors(), *(part for part in rest if "=" in part)]
    whole = set()
    if not of_tasks or any("=" not in part for part in rest):
        whole = {job.id for job in client.selected(",".join([*rest, *ids.filters.selectors()])) if not job.pruned}
    tasks = {task for part in of_tasks if (task := client.job(",".join([part, *filters]))).id not in whole}
    return sorted([*tasks, *(Job(client, job) for job in whole)], key=lambda job: (job.id, job.index or 0))


def _print_job(client: Client, id: str, request: _Request) -> None:
    """Print the output of one job or task."""
    query, failed = request.query, request.failed
    job = client.show(id, failed=failed, tasks=1)
    has_headings = not (request.as_json or request.tag)
    if request.is_several and has_headings and not failed:
        say(f"==> {id} ({job.name}) <==")
    _explain(client, id, job, request)
    tagger = Tagger(job.id, interleaved=request.follow, with_id=request.is_several) if request.tag else None
    display = Display(client, bar=False, tagger=tagger)
    if request.follow and query.attempt == "latest" and query.tail is None and not request.as_json:
        _follow_latest(client.job(id), query, display, single=sum(job.counts.values()) == 1)
        return
    last = b"\n"  # the latest bytes on stdout
    for page in client.output(id, query, follow=request.follow):
        pieces = _with_headings(job.id, page, last, query) if failed and has_headings else page.pieces
        _print_pieces(job.id, pieces, display, request)
        last = next((p.data for p in reversed(pieces) if query.stream == "stderr" or p.stream == "stdout"), last)
    display.end_lines(all_to_stdout=query.stream == "stderr")
    if (failed or request.is_several) and has_headings and not last.endswith(b"\n"):
        say()
    if failed and has_headings and (skipped := job.counts.get(State.SKIPPED)):
        notify(f"job {job.id} has {plural(skipped, 'skipped task')}; only those with output are shown")


def _with_headings(job: int, page: OutputPage, last: bytes, query: OutputQuery) -> list[Piece]:
    """Return a page's pieces with a heading before each failed task's. `last` is what stdout ends in so far.

    A heading is a piece of attempt 0, and always begins a line. Skipped tasks get one only if they have output, since
    thousands of them would hide the failures that caused them.
    """
    with_output = {piece.index for piece in page.pieces}
    stream: Literal["stdout", "stderr"] = "stderr" if query.stream == "stderr" else "stdout"
    headings = [
        Piece(each.index, 0, stream, f"==> {printable(outcome_title(job, each))} <==\n".encode())
        for each in page.failures
        if each.state is not State.SKIPPED or each.index in with_output
    ]
    pieces = sorted(headings + page.pieces, key=attrgetter("index"))
    for piece in pieces:
        if piece.stream == stream and piece.data:
            if not piece.attempt and not last.endswith(b"\n"):
                piece.data = b"\n" + piece.data
            last = piece.data
    return pieces


def _print_pieces(job: int, pieces: list[Piece], display: Display, request: _Request) -> None:
    """Print pieces as they are, or as JSON. The objects of several jobs also name their job."""
    if not request.as_json:
        display.write(pieces, all_to_stdout=request.query.stream == "stderr")
        return
    for piece in pieces:
        print_json({"job": job} | asdict(piece) if request.is_several else piece)


def _explain(client: Client, id: str, job: JobView, request: _Request) -> None:
    """Say why there may be no output: it goes to files, or the job has not started, or could not be launched."""
    if job.spec and (job.spec.output or job.spec.error):
        _report_files(client, job, request.query.attempt, is_one_task="." in id or sum(job.counts.values()) == 1)
    last = job.tasks[0].attempts[-1] if job.tasks and job.tasks[0].attempts else None
    if request.failed and not job.tasks and not job.pruned:
        notify(f"no task of {id} has ended without success")
    elif job.started_at is None and job.state in UNFINISHED:
        notify(f"job {job.id} has not started; `taskyard why {job.id}` says why")
    elif not request.failed and last and last.cause is Cause.LAUNCH_FAILED:
        notify(task_title(job.id, job.tasks[0]))


def _report_files(client: Client, job: JobView, number: int | str, *, is_one_task: bool) -> None:
    """Say which files the output goes to. For one task, those are the files of the attempt with this number."""
    task = job.tasks[0] if is_one_task and job.tasks else None
    attempts = [each for each in (task.attempts if task else ()) if isinstance(number, str) or each.number == number]
    known = client.workers() if attempts else []
    for sentence in describe_files(job, task.index if task else None, attempts[-1] if attempts else None, known):
        notify(sentence)


def _follow_latest(job: Job, query: OutputQuery, display: Display, *, single: bool) -> None:
    """Print output as it comes. Raise an error at the end if stdout also holds an earlier attempt's output."""
    from taskyard.cli.foreground.transcript import Transcript

    transcript = Transcript(job, query, display, single=single or job.index is not None)
    for _ in transcript.follow():
        pass
    if transcript.mixed:
        raise TaskyardError(transcript.complaint())


def _follow_several(client: Client, jobs: list[Job], request: _Request) -> None:
    """Print the output of several jobs as it comes, in whole lines that name their task, until all have finished."""
    queries = {job: replace(request.query, pages=1) for job in jobs}
    displays = {job: Display(client, bar=False, tagger=Tagger(job.id, interleaved=True, with_id=True)) for job in jobs}
    printed_at = time.monotonic()
    while queries:
        began, has_more = time.monotonic(), False
        # One request tells which jobs have yet to start, so that a long queue of them costs no more.
        unstarted = {job.id for job in client.jobs() if job.started_at is None and job.ended_at is None}
        for job, query in [(job, query) for job, query in queries.items() if job.id not in unstarted]:
            page = next(client.output(job, query))
            _print_pieces(job.id, page.pieces, displays[job], request)
            query.cursor, has_more = page.cursor, has_more or page.more
            if page.pieces:
                printed_at = began
            if page.progress.finished and not page.more:
                displays[job].end_lines(all_to_stdout=query.stream == "stderr")
                del queries[job]
        if queries and not has_more:
            pause = min(max((began - printed_at) / 10, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
            time.sleep(max(pause, time.monotonic() - began))
