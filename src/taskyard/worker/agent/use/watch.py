"""The agent's periodic look at its tasks, which feeds the reports of use and both kinds of protection."""

import asyncio
import os
import time
from collections.abc import Iterator

from msgspec.structs import replace

from taskyard.model.messages.wire import Ended, Key
from taskyard.model.messages.wire_use import CpuDemand, Figures, Neighbours, Sample, UseReport
from taskyard.model.states import Cause
from taskyard.worker.agent.keepers import Keepers
from taskyard.worker.agent.local_queue import LocalAttempt
from taskyard.worker.agent.runner_pool import RunnerPool
from taskyard.worker.agent.use.cpu_sharing import CpuSharing
from taskyard.worker.agent.use.memory_guard import MemoryGuard
from taskyard.worker.agent.use.meter import Meter
from taskyard.worker.agent.worker_state import WorkerState
from taskyard.worker.host import delegation, tree
from taskyard.worker.keeper.messages import Launch, Launched, Measure, Stop

_LOOK_SECONDS = 0.5
_LOOK_SECONDS_WITH_A_LIMIT = 0.1  # where --mem is enforced by sampling
_BUDGET = 0.008  # of a core; with many processes, the looks are spaced out to keep to it
_REPORT_SECONDS = 2.0
_SWEEP_SECONDS = 30.0


def report_seconds(heartbeat_seconds: float) -> float:
    """Return the least time between routine reports of use. In a large cluster they are as rare as heartbeats."""
    return max(_REPORT_SECONDS, heartbeat_seconds) - _LOOK_SECONDS / 2


class UseWatch:
    """Scans the tasks that have lasted more than a moment. It has no timer while the worker runs nothing."""

    def __init__(self, state: WorkerState, keepers: Keepers, runners: RunnerPool) -> None:
        self._state, self._keepers, self._runners = state, keepers, runners
        self._loop = asyncio.get_running_loop()
        self.cpus = CpuSharing(state, keepers)
        self._guard = MemoryGuard(state.meters, state.hardware.memory_left, self._stop_for_memory)
        self._is_looking = self._is_guarding = False  # whether each timer is set
        self._last_calls: dict[Key, LocalAttempt] = {}  # the first call of each busy runner's latest batch
        core_mask = f"{sum(1 << core for core in os.sched_getaffinity(0)):x}"
        self._report = UseReport(tree.boot_id(), core_mask, CpuDemand(), [])  # the last that was sent
        self._reported_at = self._swept_at = 0.0  # by the monotonic clock

    def launch_for(self, attempt: LocalAttempt) -> Launch:
        """Build the message that starts a command or a replica, with the cores that it may use."""
        launch = self._state.launch_for(attempt)
        launch.cores = self.cpus.cores_at_launch(attempt)
        if not self._is_looking:
            self._look_in(_LOOK_SECONDS)
        return launch

    def begin(self, key: Key, launched: Launched) -> None:
        """Begin to measure a command, a replica or a runner."""
        state, runner = self._state, self._runners.by_key.get(key)
        assign = runner.assign if runner else state.local_queue.running[key].assign
        state.meters[key] = Meter(launched, assign.mem_bytes, is_replica=assign.kind == "replica")
        if not self._is_looking:
            self._look_in(_LOOK_SECONDS)
        if not self._is_guarding:
            self._is_guarding = True
            self._loop.call_soon(self._check_memory)

    def end(self, end: Ended) -> None:
        """Stop measuring a process tree that has ended, and add the use of its GPUs to its end."""
        if meter := self._state.meters.pop(end.key, None):
            meter.add_gpu_use(end)
        self.cpus.note_end(end)

    def hear(self, neighbours: Neighbours) -> None:
        """Record what the other workers on these cores need now, and move this worker's tasks out of their way."""
        self.cpus.neighbours = neighbours
        self.cpus.apply()

    def _look_in(self, seconds: float) -> None:
        self._is_looking = True
        self._loop.call_later(seconds, self._look)

    def _look(self) -> None:
        """Scan every task, act on what has changed, and set the time of the next look."""
        state, now, began = self._state, time.monotonic(), time.thread_time()
        for key, meter in state.meters.items():
            meter.scan(time.monotonic())
            if meter.take_memory_change():
                self._keepers.send(key, Measure(key))
        self._note_calls(now)
        self.cpus.review(dict(self._awake(now)))
        cost_seconds = time.thread_time() - began
        is_busy = bool(state.meters or state.local_queue.running)
        is_awaited = self.cpus.neighbours.count or not self._report.samples
        is_news = self.cpus.demand != self._report.demand and is_awaited
        if now - self._reported_at >= report_seconds(state.limits.heartbeat_seconds) or is_news or not is_busy:
            self._send_report(now)
        if state.options.cgroup and now - self._swept_at > _SWEEP_SECONDS:
            self._swept_at = now
            delegation.remove_unused(state.options.cgroup)
        self._is_looking = False
        if is_busy:
            is_sampled = state.offer.memory_control == "sampling" and any(m.limit_bytes for m in state.meters.values())
            self._look_in(max(_LOOK_SECONDS_WITH_A_LIMIT if is_sampled else _LOOK_SECONDS, cost_seconds / _BUDGET))

    def _note_calls(self, now: float) -> None:
        """Note what each runner is working on. One that is between two batches still counts for the last."""
        calls = {}
        for key, runner in self._runners.by_key.items():
            if runner.batch:
                calls[key] = runner.batch.calls[0]
            elif key in self._last_calls and now - runner.idle_since < _LOOK_SECONDS:
                calls[key] = self._last_calls[key]
        self._last_calls = calls

    def _awake(self, now: float) -> Iterator[tuple[Key, int]]:
        """Yield the key and the allocated CPUs of each measured task that has lately wanted a CPU."""
        running = self._state.local_queue.running
        for key, meter in self._state.meters.items():
            if meter.is_awake(now) and (attempt := self._last_calls.get(key) or running.get(key)):
                yield key, attempt.assign.cpus

    def _send_report(self, now: float) -> None:
        """Queue the latest samples for the server, in place of any that have not been sent."""
        state, last = self._state, self._report
        excesses = ((meter.now.mem_bytes or 0) - meter.limit_bytes for meter in state.meters.values())
        excess_bytes = (self._guard.excess_bytes or max([0, *excesses])) if state.meters else 0
        self._report = replace(
            last, demand=self.cpus.demand, samples=list(self._samples(now)), excess_bytes=excess_bytes
        )
        self._reported_at = now
        if self._report.samples or self._report != last:
            state.unsent_messages = [each for each in state.unsent_messages if each is not last]
            state.reply(self._report)

    def _samples(self, now: float) -> Iterator[Sample]:
        """Yield the samples of all measured tasks. A replica is charged its memory and GPUs, and its call the CPUs."""
        state, readings = self._state, None
        for key, meter in state.meters.items():
            own, call = state.local_queue.running.get(key), self._last_calls.get(key)
            if (attempt := own or call) is None:
                continue
            if gpus := attempt.assign.gpus:
                readings = state.hardware.gpus.readings() if readings is None else readings
                meter.gpus.add(gpus, readings, now)
            figures, so_far = meter.now, meter.so_far
            if own and call:
                yield Sample(call.key, call.assign.job, Figures(figures.cpus), Figures(so_far.cpus))
                figures = replace(figures, cpus=0)
            yield Sample(attempt.key, attempt.assign.job, figures, so_far, meter.gpus.idle_seconds)

    def _check_memory(self) -> None:
        """Run the memory guard, again and again while any task is measured."""
        self._is_guarding = bool(self._state.meters)
        if self._is_guarding:
            seconds = self._guard.check(self.cpus.neighbours)
            excess_bytes, reported = self._guard.excess_bytes, self._report.excess_bytes
            if excess_bytes and self.cpus.neighbours.count and abs(excess_bytes - reported) > reported / 10:
                self._send_report(time.monotonic())
            self._loop.call_later(seconds, self._check_memory)

    def _stop_for_memory(self, key: Key, detail: str) -> None:
        if runner := self._runners.by_key.get(key):
            self._runners.stop(runner, Cause.OUT_OF_MEMORY, detail, 0)
        else:
            self._keepers.send(key, Stop(key, Cause.OUT_OF_MEMORY, detail, 0))
