"""The states of workers and their GPUs in words, for `workers`, `top` and the web pages alike."""

from typing import Literal, NamedTuple

from taskyard.model.api import GpuHolder, GpuView, WorkerView
from taskyard.model.reporting.use import Use
from taskyard.model.states import WorkerState
from taskyard.model.text import natural_key, plural


class GpuState(NamedTuple):
    """Whether a GPU can be had."""

    kind: Literal["free", "held", "withdrawn", "outside", "unavailable"]
    words: str  # what to show in place of its holders; empty if they say it all


def shown_state(worker: WorkerView) -> str:
    """Return the state to display for a worker. It is "ready" only if the worker would take the caller's tasks."""
    return worker.blocked or worker.state


def notes(worker: WorkerView) -> list[str]:
    """Return the sentences to show with a worker: what its state means and what to do about it, and its problems."""
    return [note for note in (explain_state(worker.state, worker.name, worker.leaving), worker.problem) if note]


def explain_state(state: WorkerState, name: str, is_leaving: bool) -> str:
    """Say what a state means for the worker with this name, and how to end it. It is empty for a ready worker."""
    resume = f"`taskyard resume {name}` gives it work again."
    start = f"Start it again, or remove it with `taskyard forget {name}`."
    if is_leaving and state in (WorkerState.DRAINING, WorkerState.DRAINED):
        return "it takes no new tasks, and exits once it has none."
    return {
        WorkerState.DRAINING: f"it finishes its tasks, and takes no new ones. {resume}",
        WorkerState.DRAINED: f"it has no tasks left, and takes no new ones. {resume}",
        WorkerState.UPGRADING: "it restarts as the installed release once its tasks have ended.",
        WorkerState.RECONNECTING: "the server has just started, and this worker has yet to attach again.",
        WorkerState.UNREACHABLE: f"it has stopped answering. If it is dead, run `taskyard forget {name}`.",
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
