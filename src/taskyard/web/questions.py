"""Describe what an action would do, for the confirmations that the pages and `top` ask for."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from taskyard.model.api import JobView, ShowQuery, TaskView, WorkerView
from taskyard.model.reporting import describing, worker_words
from taskyard.model.states import STARTED, UNFINISHED, UNSTARTED, UNSUCCESSFUL, State, WorkerState
from taskyard.model.text import plural
from taskyard.web.calling import Api

_WORKERS_NAMED = 3


class Question(NamedTuple):
    """What to tell a visitor who is about to act."""

    sentences: list[str]
    is_possible: bool = True  # otherwise there is nothing to confirm
    see_job: int | None = None  # the job to act on instead


class Subject(NamedTuple):
    """The job or task that a question is about."""

    name: str  # its id, such as 12 or 12.3
    job: JobView
    task: TaskView | None
    counts: Mapping[State, int]  # of its tasks, by state


async def subject(api: Api, name: str) -> Subject:
    """Look up a job or task. The result has its numeric id, since `last` may change before the user confirms."""
    job = await api.get(f"/jobs/{name}", JobView, ShowQuery(limit=1))
    if "." in name and job.tasks:
        return Subject(f"{job.id}.{job.tasks[0].index}", job, job.tasks[0], {job.tasks[0].state: 1})
    return Subject(str(job.id), job, None, job.counts)


async def about_job(api: Api, action: str, about: Subject) -> Question:
    """Say what a cancel, a retry, a hold, a pause or a release would do to a job or task."""
    if action == "cancel":
        return _about_cancel(
            about.job, about.counts, await _on_absent_workers(api, about), is_task=about.task is not None
        )
    if action == "retry":
        return _about_retry(about.job, about.counts, is_task=about.task is not None)
    if action == "pause":
        return _about_pause(about.counts)
    return _about_hold(about.counts) if action == "hold" else _about_release(about.counts)


async def _on_absent_workers(api: Api, about: Subject) -> Counter[str]:
    """Count the running tasks of a job or task on each worker that is not attached."""
    workers = await api.get("/workers", list[WorkerView]) if State.RUNNING in about.counts else []
    if not (absent := {each.name for each in workers if not each.state.is_attached}):
        return Counter()
    running = await api.get(f"/jobs/{about.name}", JobView, ShowQuery(state=State.RUNNING, limit=10_000))
    return Counter(each.worker for task in running.tasks for each in task.attempts[-1:] if each.worker in absent)


def _about_cancel(job: JobView, counts: Mapping[State, int], silent: Counter[str], *, is_task: bool) -> Question:
    """Say what a cancel of tasks with these counts would do. `silent` counts those that run on absent workers."""
    if not (unfinished := describing.count_in(counts, UNFINISHED)):
        return Question(["No task is left to cancel."], is_possible=False)
    python = job.spec.python if job.spec else None
    noun = "task" if python is None else "replica" if python.replicas else "call"
    stopped = describing.count_in(counts, STARTED) - silent.total()
    sentences = []
    if cancelled := unfinished - silent.total():
        running = f", and stops the processes of {stopped:,} running" if stopped > 0 else ""
        sentences.append(f"This cancels {plural(cancelled, noun)}{running}.")
    for worker, count in silent.most_common(_WORKERS_NAMED):
        sentences.append(
            f"Worker {worker} does not answer, so {plural(count, noun)} there cannot be stopped now."
            " The cancel stays pending until it answers, and the work may go on meanwhile."
        )
    if len(silent) > _WORKERS_NAMED:
        sentences.append(f"The same holds for {plural(len(silent) - _WORKERS_NAMED, 'other worker')}.")
    if job.spec and job.spec.service:
        sentences.append("The service replaces the replica." if is_task else "That stops the service.")
    elif python and python.replicas:
        sentences.append("The context is loaded again if a call needs it.")
    elif job.spec and describing.is_kept_for_retries(job.spec):
        sentences.append("Output is kept, and you can retry later.")
    elif job.spec:
        sentences.append(f"A cancelled {noun} of this job cannot be retried.")
    if python and not python.replicas:
        sentences.append("The program that submitted the calls is not stopped, and may submit more.")
    return Question(sentences)


def _about_retry(job: JobView, counts: Mapping[State, int], *, is_task: bool) -> Question:
    """Say what a retry of tasks with these counts would do."""
    if job.spec and not describing.is_kept_for_retries(job.spec):
        return Question(["This job cannot be retried. Run the command or program that submitted it again."], False)
    skipped = counts.get(State.SKIPPED, 0)
    failed = describing.count_in(counts, UNSUCCESSFUL) - skipped
    parent = describing.skipping_parent(job)
    if failed:
        sentences = [f"This retries the {plural(failed, 'task')} that did not succeed."]
        if parent and (skipped or parent.kind != "after-each"):
            sentences.append(f"What depends on job {parent.job} stays skipped, since that job ended as {parent.state}.")
        else:
            sentences.append("Whatever was skipped as a result waits to run again too.")
        return Question(sentences)
    if not skipped:
        return Question(["No task has failed, so there is nothing to retry."], is_possible=False)
    if parent and parent.kind == "after-fail":
        return Question([f"It runs only if job {parent.job} fails, and that job succeeded."], is_possible=False)
    cause = f", since job {parent.job} ended as {parent.state}" if parent else ""
    sentences = [f"A retry would leave it skipped{cause}.", "Retry what failed, and it follows."]
    return Question(sentences, False, parent.job if parent else job.id if is_task else None)


def _about_hold(counts: Mapping[State, int]) -> Question:
    """Say what a hold of tasks with these counts would do."""
    if not (waiting := counts.get(State.WAITING)):
        return Question(["No task is waiting, and only a waiting task can be held."], is_possible=False)
    kept = f"This keeps {plural(waiting, 'waiting task')} from starting until you release the job."
    return Question([kept, *["Running tasks carry on."] * (State.RUNNING in counts)])


def _about_release(counts: Mapping[State, int]) -> Question:
    """Say what a release of tasks with these counts would do."""
    sentences = []
    if held := counts.get(State.HELD):
        sentences.append(f"This lifts the hold on {plural(held, 'task')}.")
    if paused := counts.get(State.PAUSED):
        sentences.append(f"This lets {plural(paused, 'paused task')} go on.")
    return Question(sentences) if sentences else Question(["No task is held or paused."], is_possible=False)


def _about_pause(counts: Mapping[State, int]) -> Question:
    """Say what a pause of tasks with these counts would do."""
    if not (running := counts.get(State.RUNNING)):
        return Question(["No task is running, and only a running task can be paused."], is_possible=False)
    frozen = f"This freezes {plural(running, 'running task')} until you release the job."
    return Question([frozen, "A paused task keeps its resources, and its time limit keeps running."])


def may_spare_running(counts: Mapping[State, int]) -> bool:
    """Return whether a cancel could be limited to the tasks that have not started, and leave others."""
    return not STARTED.isdisjoint(counts) and not UNSTARTED.isdisjoint(counts)


def about_worker(action: str, worker: WorkerView) -> Question:
    """Say what a drain, a resume or a forget would do to a worker."""
    if action != worker_words.action_for(worker):
        state = f"It is {worker_words.shown_state(worker)}, so there is nothing to {action}."
        return Question([state, *worker_words.notes(worker)], is_possible=False)
    if action == "drain":
        finishes = f"finishes its {plural(worker.running, 'running task')}, and " if worker.running else ""
        return Question([f"It {finishes}takes no new work{'' if worker.pool else ' until it is resumed'}."])
    if action == "resume" and worker.drain and worker.drain.is_machine:
        return Question([f"All of machine {worker.host} is drained, so its other workers may be given work again too."])
    if action == "resume":
        return Question(["It may be given work again."])
    if worker.state is WorkerState.UNREACHABLE:
        warning = "Make sure first that its processes have ended, or a task may run twice at once."
        return Question(["This declares it dead, so its tasks run again as their --rerun allows.", warning])
    return Question(["This removes it from the list. It comes back if it is started again."])
