"""The states of workers and their GPUs in words, for `workers`, `top` and the web pages alike."""

from typing import Literal, NamedTuple

from taskyard.model.api import BookingView, GpuHolder, GpuView, WorkerView
from taskyard.model.records import Drain
from taskyard.model.reporting.booking_words import describe_booking
from taskyard.model.reporting.use import Use
from taskyard.model.states import WorkerState
from taskyard.model.text import natural_key, plural

_BOOKINGS_SHOWN = 3  # for each machine


class GpuState(NamedTuple):
    """Whether a GPU can be had."""

    kind: Literal["free", "held", "withdrawn", "outside", "unavailable"]
    words: str  # what to show in place of its holders; empty if they say it all


def shown_state(worker: WorkerView) -> str:
    """Return the state to display for a worker. It is "ready" only if the worker would take the caller's tasks."""
    return worker.blocked or worker.state


def notes(worker: WorkerView) -> list[str]:
    """Return the sentences to show with a worker: what its state means and what to do about it, and its problems."""
    who = "" if worker.may_manage else who_can(worker.manager)
    state = explain_state(worker.state, worker.name, worker.leaving, who, worker.drain, worker.host)
    return [note for note in (state, worker.problem) if note]


def booking_notes(workers: list[WorkerView]) -> list[str]:
    """Return a sentence for each of the next few bookings of each of these workers' machines."""
    by_machine: dict[str, dict[int, BookingView]] = {}
    for booking in (booking for worker in workers for booking in worker.bookings):
        by_machine.setdefault(booking.machine, {})[booking.id] = booking
    found = []
    for machine, by_id in by_machine.items():
        ordered = sorted(by_id.values(), key=lambda each: (each.starts_at, each.id))
        found += [f"{describe_booking(each)}." for each in ordered[:_BOOKINGS_SHOWN]]
        if later := len(ordered[_BOOKINGS_SHOWN:]):
            found.append(f"{machine} has {plural(later, 'later booking')}; `taskyard bookings` lists them.")
    return found


def who_can(manager: str | None) -> str:
    """Begin a piece of advice with who may follow it: the admins, and this user if there is one."""
    return f"its owner {manager} or an admin can" if manager else "an admin can"


def can_forget(name: str, manager: str | None) -> str:
    """Say who can declare this worker dead, and how."""
    return f"{who_can(manager)} run `taskyard forget {name}`"


def describe_drainer(drain: Drain) -> str:
    """Say who has drained a worker and why, as in "ada (new driver)"."""
    return f"{drain.by} ({drain.reason})" if drain.reason else drain.by


def explain_state(state: WorkerState, name: str, is_leaving: bool, who: str, drain: Drain | None, host: str) -> str:
    """Say what a state means for the worker with this name, and how to end it. It is empty for a ready worker.

    `who` is from `who_can`, and is empty only if the reader is known to be one of those who may manage the worker.
    """
    if is_leaving and state in (WorkerState.DRAINING, WorkerState.DRAINED):
        return "it takes no new tasks, and exits once it has none."
    is_machine = drain is not None and drain.is_machine
    command, forget = f"`taskyard resume {host if is_machine else name}`", f"`taskyard forget {name}`"
    resume, start = f"{command} gives it work again.", f"Start it again, or remove it with {forget}."
    if who:
        subject = who[0].upper() + who[1:]
        resume, start = f"{subject} give it work again with {command}.", f"{subject} remove it with {forget}."
    if drain and (who or drain.reason or drain.is_machine):
        resume = f"{'Its machine' if is_machine else 'It'} was drained by {describe_drainer(drain)}. {resume}"
    return {
        WorkerState.DRAINING: f"it finishes its tasks, and takes no new ones. {resume}",
        WorkerState.DRAINED: f"it has no tasks left, and takes no new ones. {resume}",
        WorkerState.UPGRADING: "it restarts as the installed release once its tasks have ended.",
        WorkerState.RECONNECTING: "the server has just started, and this worker has yet to attach again.",
        WorkerState.UNREACHABLE: f"it has stopped answering. If it is dead, {f'{who} run'.lstrip()} {forget}.",
        WorkerState.STOPPED: f"it has exited. {start}",
        WorkerState.DEAD: f"it was killed, and its tasks with it. {start}",
    }.get(state, "")


def action_for(worker: WorkerView) -> Literal["drain", "resume", "forget"] | None:
    """Return the one request that would change a worker's state, if there is one."""
    if not worker.state.is_attached:
        return None if worker.state is WorkerState.RECONNECTING else "forget"
    if worker.leaving:
        return None
    return "drain" if worker.state is WorkerState.READY else "resume"


def describe_drain(worker: WorkerView) -> str:
    """Say what `drain` has done, given the worker as it is afterwards."""
    left = f"{plural(worker.running, 'task')} to finish" if worker.running else f"it is {worker.state}"
    return f"{worker.name} takes no new work; {left}"


def describe_resume(worker: WorkerView) -> str:
    """Say what `resume` has done, given the worker as it is afterwards."""
    state = f"only for the tasks of {worker.user}" if worker.blocked == "private" else shown_state(worker)
    return "; ".join([f"{worker.name} is {state}", *notes(worker)])


def gpu_state(gpu: GpuView) -> GpuState:
    """Say whether a GPU can be had. It is free only if its worker would take the caller's tasks."""
    if gpu.fault:
        return GpuState("withdrawn", "withdrawn")
    if gpu.holders:
        return GpuState("held", "")
    if gpu.outside_use:
        return GpuState("outside", "an outside program")
    return GpuState("unavailable", gpu.unavailable) if gpu.unavailable else GpuState("free", "free")


def machine_gpus(workers: list[WorkerView]) -> list[GpuView]:
    """Return each GPU of a machine once, as the worker that is most able to hand it out sees it."""
    found: dict[str, GpuView] = {}
    for worker in best_first(workers):
        for gpu in worker.gpus:
            found.setdefault(gpu.uuid, gpu)
    return sorted(found.values(), key=lambda gpu: natural_key(gpu.id))


def best_first(workers: list[WorkerView]) -> list[WorkerView]:
    """Order a machine's workers: first those that would take the caller's tasks, and last those that are away."""
    return sorted(workers, key=lambda each: (shown_state(each) != WorkerState.READY, not each.state.is_attached))


def describe_holder(holder: GpuHolder) -> str:
    """Name a job that holds a GPU, as in "job 12 (ada, 50%)"."""
    return f"job {holder.job} ({holder.user}{'' if holder.share == 1 else f', {describe_share(holder.share)}'})"


def describe_share(share: float) -> str:
    """Format a part of a GPU, which is exact to a thousandth, as in "12.5%"."""
    return f"{100 * share:.4g}%"


def describe_total(gpu: GpuView) -> str:
    """Say how much of a GPU is held, if several jobs share it. It is empty otherwise."""
    if len(gpu.holders) < 2:
        return ""
    return f"{describe_share(sum(holder.share for holder in gpu.holders))} held by {plural(len(gpu.holders), 'job')}"


def describe_gpu(gpu: GpuView) -> str:
    """Say in one line who holds a GPU, with the total first, or else why nobody does."""
    total, parts = describe_total(gpu), [gpu_state(gpu).words, *map(describe_holder, gpu.holders)]
    return (total and f"{total}: ") + ", ".join(filter(None, parts))


def machine_use(workers: list[WorkerView]) -> Use:
    """Return the CPUs and memory that the tasks of a machine's workers use together, as far as they are measured."""
    uses = [each.usage for each in workers if each.usage]
    if not uses:
        return Use()
    return Use(sum(each.cpus or 0 for each in uses), sum(each.mem_bytes or 0 for each in uses))
