"""What `run` does once its job is submitted: forward input, show output, and work out the exit status."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from taskyard.cli.commands.code import fetch_after_run
from taskyard.cli.describing import describe_cancel, report_failures, report_remarks
from taskyard.cli.foreground.forwarding import Forwarder
from taskyard.cli.foreground.pacing import Pacer
from taskyard.cli.foreground.peeking import standard_input
from taskyard.cli.foreground.progress import Display
from taskyard.cli.foreground.tagging import Tagger
from taskyard.cli.foreground.transcript import Transcript
from taskyard.cli.terminal import notify
from taskyard.client import Job, TaskyardError
from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.api import OutputQuery, Progress
from taskyard.model.command.spec import JobSpec, indexes_of, item_source
from taskyard.model.reporting.describing import last_outcome
from taskyard.model.states import Cause, State

_RESEND_SECONDS = 0.05  # a signal that comes just before the main thread blocks does not wake it


def _is_single(spec: JobSpec) -> bool:
    """Return whether the job has exactly one task."""
    return parse_indexes(indexes_of(spec)).size == 1


def has_input_for(spec: JobSpec) -> bool:
    """Return whether `run` should forward its standard input to the job.

    It never does for a list of tasks, which must behave the same when it happens to have one entry.
    """
    if item_source(spec):
        return False
    return _is_single(spec) and standard_input() is not None


def _takes_input(job: Job, spec: JobSpec) -> bool:
    """Return whether a submitted job takes input. With --key, it may be an earlier one that takes none."""
    stored = spec if spec.key is None or not spec.stdin else job.show().spec
    return stored is not None and stored.stdin


class _Interrupts:
    """Counts presses of Ctrl-C, and raises `KeyboardInterrupt` from the second on.

    Raising at the first, in the middle of a request, could lose the job's id or print some output twice.
    """

    def __init__(self) -> None:
        self.count = 0
        self.passed_on = False  # the server has been asked to cancel
        self.pacer = Pacer()  # woken by a press
        self._handled = SimpleQueue[None]()  # gets an entry for each signal with which `has_come` checks
        signal.signal(signal.SIGINT, self._handle)
        signal.signal(signal.SIGURG, lambda *_: self._handled.put(None))

    def has_come(self) -> bool:
        """Return whether Ctrl-C has been pressed, even if its handler has yet to run. This is for other threads.

        It waits until the main thread has handled a later signal, since handlers run in the order of their numbers.
        """
        self._handled = SimpleQueue()
        while True:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
            with suppress(Empty):
                self._handled.get(timeout=_RESEND_SECONDS)
                return self.count > 0

    def _handle(self, number: int, frame: object) -> None:
        self.count += 1
        if self.count > 1:
            raise KeyboardInterrupt
        self.pacer.wake()


def submit_and_follow(spec: JobSpec, submit: Callable[[JobSpec], Job], *, keep_order: bool, tag: bool = False) -> int:
    """Submit a job, print its output until it ends, and return the exit status. Ctrl-C cancels the job."""
    interrupts = _Interrupts()
    job = submit(spec)
    source = standard_input() if _takes_input(job, spec) else None
    forwarder = Forwarder(job, source, interrupts.pacer.wake, interrupts.has_come) if source else None
    try:
        progress, transcript = _follow(job, spec, interrupts, forwarder, keep_order=keep_order, tag=tag)
    except BrokenPipeError:  # as in `run -- yes | head`, which must end
        if (result := job.cancel()).changed or result.pending:
            notify(f"nothing reads the output any more; {describe_cancel(job.id, result)}")
        raise
    except OSError as error:
        raise TaskyardError(
            f"cannot pass on the output: {error.strerror}. Job {job} goes on; see `taskyard logs {job}`."
        ) from None
    except KeyboardInterrupt:
        if not interrupts.passed_on:  # two came in quick succession
            _cancel(job, interrupts)
        raise
    if forwarder:
        forwarder.settle()
    if interrupts.count:
        notify(f"cancelled job {job}" if State.CANCELLED in progress.counts else f"job {job} had already finished")
        raise KeyboardInterrupt
    report_remarks(job.client, progress)
    has_its_files = not progress.with_files or fetch_after_run(job)
    if transcript.mixed:
        notify(transcript.complaint())
    if progress.counts.keys() == {State.SUCCEEDED}:
        return 0 if has_its_files and not transcript.mixed else 1
    if _is_single(spec):
        return status_of_task(job)
    report_failures(job.client, job.id)
    return 1


def _follow(
    job: Job, spec: JobSpec, interrupts: _Interrupts, forwarder: Forwarder | None, *, keep_order: bool, tag: bool
) -> tuple[Progress, Transcript]:
    """Print the job's output and progress until it has finished. Return its final progress and the transcript."""
    single = _is_single(spec)
    if single:
        query = OutputQuery(order="written", attempt="all", wait=0.25)
    else:
        is_live = keep_order and os.isatty(1)  # only a terminal can be shown an attempt that may yet be replaced
        query = OutputQuery(order="task" if keep_order else "ended", whole=not is_live, wait=0.25)
    expects_reruns = spec.retries > 0 and (single or spec.nodes is not None)
    query.items, query.seen = tag, ""
    with Display(job.client, bar=not single, tagger=Tagger(job.id, interleaved=False) if tag else None) as display:
        if any("can ever fit" in notice for notice in job.notices):
            display.told = {reason.code for reason in job.client.why(job, forecast=False).reasons}
            notify(f"waiting anyway; Ctrl-C cancels job {job}")
        transcript = Transcript(job, query, display, single=single, expects_reruns=expects_reruns)
        for page in transcript.follow(interrupts.pacer):
            display.update(page.progress)
            if forwarder and forwarder.problem and not page.progress.finished:
                notify(describe_cancel(job.id, job.cancel()))
                raise TaskyardError(forwarder.problem)
            if interrupts.count and not interrupts.passed_on:
                display.pass_echo()
                if not _cancel(job, interrupts):
                    notify("waiting for its tasks to stop; press Ctrl-C again to stop waiting")
    return page.progress, transcript


def _cancel(job: Job, interrupts: _Interrupts) -> bool:
    """Cancel the job after Ctrl-C, and return whether its tasks have already stopped."""
    result = job.cancel()
    interrupts.passed_on = True
    if any(not pending.stopping for pending in result.pending):
        notify(describe_cancel(job.id, result))
    return result.finished


def status_of_task(job: Job) -> int:
    """Return the exit status for a single task that did not succeed. Say why, unless it simply exited."""
    task = (view := job.show()).tasks[0]
    last = task.attempts[-1] if task.attempts else None
    if last is None or last.cause is not Cause.EXITED or last.signal or last.detail or last.state is not task.state:
        told = view.internal_error or last_outcome(task.attempts, task.state)
        notify(f"job {job} {task.state}" + (f": {told}" if told else ""))
    return task.exit_code or 1
