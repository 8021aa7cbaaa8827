"""What `run` does once its job is submitted: forward input, show output, and work out the exit status."""

import os
import select
import signal
import stat
import threading
from collections.abc import Callable
from contextlib import suppress

from taskyard.cli.describing import report_failures
from taskyard.cli.progress import Display
from taskyard.cli.terminal import notify
from taskyard.client import Job, TaskyardError
from taskyard.model.api import InputChunk, OutputQuery, Progress
from taskyard.model.describing import outcome
from taskyard.model.indexes import parse_indexes
from taskyard.model.limits import MAX_INPUT_BYTES
from taskyard.model.spec import JobSpec, indexes_of
from taskyard.model.states import Cause, State

STILL_HERE_SECONDS = 5.0  # between requests with no input, or the server would take the sender for gone


def _is_single(spec: JobSpec) -> bool:
    return parse_indexes(indexes_of(spec)).size == 1


def has_input_for(spec: JobSpec) -> bool:
    """Not for a list of tasks, which must behave the same when it happens to have one entry."""
    if any(tasks is not None for tasks in (spec.array, spec.each, spec.table, spec.commands)):
        return False
    with suppress(OSError):
        mode = os.fstat(0).st_mode
        return _is_single(spec) and (stat.S_ISFIFO(mode) or stat.S_ISREG(mode) or stat.S_ISSOCK(mode))
    return False


class _Interrupts:
    """The first Ctrl-C is only counted: in mid-request it would lose the job's id, or print some output twice."""

    count = 0
    passed_on = False  # the server has been asked to cancel

    def handle(self, number: int, frame: object) -> None:
        self.count += 1
        if self.count > 1:
            raise KeyboardInterrupt


def submit_and_follow(spec: JobSpec, submit: Callable[[JobSpec], Job], *, keep_order: bool) -> int:
    interrupts = _Interrupts()
    signal.signal(signal.SIGINT, interrupts.handle)
    job = submit(spec)
    if spec.stdin:
        threading.Thread(target=_forward_input, args=[job], daemon=True).start()
    single = _is_single(spec)
    try:
        progress = _follow(job, single, keep_order, interrupts)
    except BrokenPipeError:  # as in `run -- yes | head`, which must end
        if job.cancel().changed:
            notify(f"cancelled job {job}, since nothing reads its output any more")
        raise
    except OSError as error:
        raise TaskyardError(
            f"cannot pass on the output: {error.strerror}. Job {job} goes on; see `taskyard logs {job}`."
        ) from None
    except KeyboardInterrupt:
        if not interrupts.passed_on:  # two came in quick succession
            _cancel(job, interrupts)
        raise
    if interrupts.count:
        notify(f"cancelled job {job}" if State.CANCELLED in progress.counts else f"job {job} had already finished")
        raise KeyboardInterrupt
    if progress.counts.keys() == {State.SUCCEEDED}:
        return 0
    if single:
        return status_of_task(job)
    report_failures(job.client, job.id)
    return 1


def _follow(job: Job, single: bool, keep_order: bool, interrupts: _Interrupts) -> Progress:
    query = OutputQuery(
        order="written" if single else "task" if keep_order else "ended", finished_first=True, attempt="all", wait=0.25
    )
    with Display(job.client, bar=not single) as display:
        if any("can ever fit" in notice for notice in job.notices):
            display.told = {reason.code for reason in job.why().reasons}
            notify(f"waiting all the same; Ctrl-C cancels job {job}")
        for page in job.client.output(job, query, follow=True):
            display.write(page.pieces)
            display.update(page.progress)
            if interrupts.count and not interrupts.passed_on:
                display.pass_echo()
                if not _cancel(job, interrupts):
                    notify("waiting for its tasks to stop; a second Ctrl-C leaves them to it")
    return page.progress


def _cancel(job: Job, interrupts: _Interrupts) -> bool:
    """Whether its tasks have stopped."""
    finished = job.cancel().finished
    interrupts.passed_on = True
    return finished


def status_of_task(job: Job) -> int:
    task = job.show().tasks[0]
    last = task.attempts[-1] if task.attempts else None
    if last is None or last.cause is not Cause.EXITED or last.signal or last.state is not task.state:
        told = outcome(last) if last and last.state is task.state else ""
        notify(f"job {job} {task.state}" + (f": {told}" if told else ""))
    return task.exit_code or 1


def _forward_input(job: Job) -> None:
    chunk = InputChunk(offset=0)
    with suppress(TaskyardError):  # the main thread meets the same error, and reports it
        while True:
            if not chunk.data and select.select([0], [], [], STILL_HERE_SECONDS)[0]:
                chunk.data, chunk.end = _read_what_is_there()
            receipt = job.client.send_input(job, chunk)
            if receipt.offset >= chunk.offset + len(chunk.data):
                if chunk.end:
                    return
                chunk = InputChunk(offset=chunk.offset + len(chunk.data))
            if not receipt.wanted:
                return


def _read_what_is_there() -> tuple[bytes, bool]:
    data = b""
    while len(data) < MAX_INPUT_BYTES and select.select([0], [], [], 0.002)[0]:
        if not (more := os.read(0, MAX_INPUT_BYTES - len(data))):
            return data, True
        data += more
        if len(more) < 4096:  # the writer is in no hurry, and may be waiting for an answer
            break
    return data, False
