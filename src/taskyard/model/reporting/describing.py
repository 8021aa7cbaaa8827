"""Describe jobs and attempts in words, for the command line and the web pages."""

import posixpath
import time
from collections.abc import Container, Iterator, Mapping

from taskyard.model.api import AttemptView, DependencyView, JobSummary, JobView, TermsView
from taskyard.model.code.wording import code_facts
from taskyard.model.command import grid
from taskyard.model.command.spec import JobSpec
from taskyard.model.notifications.messages import DeliveryView
from taskyard.model.states import UNFINISHED, UNSUCCESSFUL, Cause, State
from taskyard.model.text import plural
from taskyard.model.units import format_duration, format_size

_DELIVERIES_SHOWN = _NOTICES_SHOWN = 20


def describe_counts(counts: Mapping[State, int]) -> str:
    """Format the number of tasks in each state, as in "3 running, 5 waiting"."""
    return ", ".join(f"{count:,} {state}" for state, count in counts.items())


def count_in(counts: Mapping[State, int], states: Container[State]) -> int:
    """Return how many tasks are in any of these states."""
    return sum(count for state, count in counts.items() if state in states)


def done(counts: Mapping[State, int]) -> int:
    """Return how many tasks have finished, in any way."""
    return sum(counts.values()) - count_in(counts, UNFINISHED)


def shown_state(job: JobSummary) -> str:
    """Return the state to display for a job, which is "open" if it is only waiting to be given more tasks.

    The job of an executor or a context has not ended while more tasks may come, whatever became of those so far.
    """
    is_between_tasks = job.ended_at is None and UNFINISHED.isdisjoint(job.counts)
    return "open" if is_between_tasks else job.state


def outcome(attempt: AttemptView) -> str:
    """Say how an attempt ended, as in "exit status 1". It is empty if the attempt's state says it all."""
    if attempt.detail or attempt.cause is None:
        return attempt.detail
    if attempt.cause in (Cause.CANCELLED, Cause.REQUEUED):
        return ""
    if attempt.exit_code is None:  # the detail that would say more is shown only to the job's owner
        return "" if attempt.cause is Cause.EXITED else attempt.cause.replace("-", " ")
    return f"killed by {attempt.signal}" if attempt.signal else f"exit status {attempt.exit_code}"


def last_outcome(attempts: list[AttemptView], state: State) -> str:
    """Say how a task's last attempt ended, if that attempt is what put the task into this state."""
    return outcome(attempts[-1]) if attempts and attempts[-1].state is state else ""


def elapsed(job: JobSummary) -> str:
    """Format how long the job has run or, until it starts, how long it has waited."""
    if job.started_at is None and job.ended_at is not None:
        return "-"
    return format_duration(max((job.ended_at or time.time()) - (job.started_at or job.submitted_at), 0))


def describe_asks(asks: TermsView, cpus: str | None = None) -> str:
    """Describe what a task asks for in one line. `cpus` replaces the words for its CPUs."""
    parts = [
        cpus or plural(asks.cpus, "CPU"),
        asks.mem and f"{format_size(asks.mem)} of memory",
        asks.gpus and plural(asks.gpus, "GPU"),
        asks.gpu_mem and f"{format_size(asks.gpu_mem)} of GPU memory",
        *(f"{count:g} {name}" for name, count in asks.resources.items()),
        asks.time and f"at most {format_duration(asks.time)}",
        asks.priority and f"priority {asks.priority}",
        *(f"label {key}={value}" for key, value in asks.labels.items()),
        asks.tmp and f"a temporary disk of {format_size(asks.tmp)}",
        asks.on and f"on {' or '.join(asks.on)}",
        asks.avoid and f"not on {' or '.join(asks.avoid)}",
        (near := [*asks.prefer_host, *asks.prefer_rack]) and f"near {' or '.join(near)}",
        asks.preemptible and "preemptible",
    ]
    return ", ".join(part for part in parts if isinstance(part, str))


def spec_facts(job: JobView) -> Iterator[tuple[str, str]]:
    """Yield the labelled lines that describe a job's submission: its command, directory, request and options."""
    from taskyard.model.command.shell import quote

    if job.asks and not job.spec:  # another user's
        yield "each task", describe_asks(job.asks, None)
        yield "queue", job.queue
    if (spec := job.spec) and job.asks:
        command = f"bash -c {quote(spec.shell)}" if spec.shell else " ".join(map(quote, spec.command))
        if spec.python:
            yield "python", f"{spec.python.executable}, {'holding a context' if spec.python.replicas else 'for calls'}"
        elif spec.service and spec.service.python:
            yield "python", f"{spec.service.python.executable}, serving a function"
        elif job.task_command is not None:
            yield "command", job.task_command
        elif spec.script is not None:
            yield "command", f"its stored script {command}".rstrip()
        else:
            yield "command", command or "one for each task"
        if spec.python and spec.python.context:
            yield "context", f"job {spec.python.context}"
        if spec.grid:
            yield "grid", grid.describe(spec.grid)
        yield "directory", spec.cwd
        if job.code:
            yield from code_facts(job.id, job.code)
        cpus = spec.total_cpus and f"its part of {plural(spec.total_cpus, 'CPU')}"
        yield "each task", describe_asks(job.asks, cpus or None)
        yield "queue", job.queue
        rules = {
            "--batch": spec.batch,
            "--nodes": spec.nodes,
            "--replicas": spec.service and spec.service.replicas,
            "--max-running": job.max_running,
            "--max-fails": spec.max_fails,
            "--retries": spec.retries,
            "--rerun": spec.rerun != "if-dead" and spec.rerun,
            "--requirements": spec.environment
            and posixpath.normpath(f"{spec.environment.folder}/{spec.environment.file}"),
            "--setup": spec.setup,
            "--output": spec.output,
            "--error": spec.error,
            "--signal": spec.signal,
            "--key": spec.key,
            "--pin": spec.pin,
            "--every": spec.every and quote(spec.every),
        }
        if any(rules.values()):
            given = (option if value is True else f"{option} {value}" for option, value in rules.items() if value)
            yield "options", " ".join(given)
        if job.begin_at and (job.started_at is None or job.begin_at > time.time()) and job.ended_at is None:
            yield "begins", time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(job.begin_at))
        for notice in (spec.notices or [])[:_NOTICES_SHOWN]:
            yield "notice", " ".join(notice.splitlines())
    for delivery in job.notifications[-_DELIVERIES_SHOWN:]:
        yield "notify", describe_delivery(delivery)


def describe_delivery(delivery: DeliveryView) -> str:
    """Say what has become of one notification."""
    told = f"{delivery.event} to {delivery.target}: {delivery.state}"
    tries = "1 try" if delivery.tries == 1 else f"{delivery.tries} tries"
    return f"{told} after {tries}, since {delivery.error}" if delivery.error else told


def skipping_parent(job: JobView) -> DependencyView | None:
    """Return the first dependency whose outcome keeps a job's tasks from running, if there is one."""
    for each in job.dependencies:
        has_failed = each.kind in ("after", "after-each") and each.state in UNSUCCESSFUL
        if has_failed or (each.kind == "after-fail" and each.state is State.SUCCEEDED):
            return each
    return None


def is_kept_for_retries(spec: JobSpec) -> bool:
    """Return whether `retry` can run this job's tasks again.

    It cannot for an interactive job, a service, a context, or calls that need their client or a context.
    """
    python = spec.python
    if spec.pty is not None or spec.service:
        return False
    return python is None or (python.detach and not (python.context or python.replicas))
