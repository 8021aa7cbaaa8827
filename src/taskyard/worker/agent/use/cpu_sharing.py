"""Keep each task's CPUs from its neighbours, by telling the keepers which cores their tasks may use."""

import os
from collections import Counter
from contextlib import suppress
from functools import lru_cache

import msgspec

from taskyard.model.messages.wire import Ended, Key
from taskyard.model.messages.wire_use import CpuDemand, Neighbours
from taskyard.model.units import WHOLE
from taskyard.worker.agent.keepers import Keepers
from taskyard.worker.agent.local_queue import LocalAttempt
from taskyard.worker.agent.use import cores
from taskyard.worker.agent.use.meter import is_over
from taskyard.worker.agent.worker_state import WorkerState
from taskyard.worker.host import tree
from taskyard.worker.keeper.messages import GiveWay, SetCores

_LEAST_SECONDS = 0.05  # of a command whose CPU time says something about the next ones of its job


class _Pinning(msgspec.Struct):
    """The one field of a `Recipe` that matters here."""

    pin: bool = False


@lru_cache(maxsize=8)
def _is_pinned(recipe: bytes) -> bool:
    return msgspec.msgpack.decode(recipe, type=_Pinning).pin


class CpuSharing:
    """Confines greedy and pinned tasks. While there are none, it sends nothing and a launch costs no more."""

    def __init__(self, state: WorkerState, keepers: Keepers) -> None:
        self._state, self._keepers = state, keepers
        self._cores = tuple(sorted(os.sched_getaffinity(0)))
        self._pins = cores.Pins(self._cores)
        self._awake: dict[Key, int] = {}  # the CPUs of each measured task that is awake, by the key that its keeper has
        self._greedy_allocations: set[int] = set()  # their commands count as greedy from the start
        self._counted: set[int] = set()  # the allocations that had a command running when cores were last worked out
        self._given: dict[Key, tuple[int, ...]] = {}  # the cores of each task that may not use all
        self._moved: set[Key] = set()  # those whose cores have changed since the last review
        self._bound: tuple[int, ...] = ()  # the cores to which calm tasks have bound themselves
        self._usual: tuple[int, ...] = ()  # the cores of a task that is neither greedy nor pinned; empty for all
        self.neighbours = Neighbours()  # what the server last said of the other workers on these cores
        self.demand = CpuDemand()  # what to tell them

    def is_pinned(self, key: Key) -> bool:
        return key in self._pins.by_task

    def cores_at_launch(self, attempt: LocalAttempt) -> tuple[int, ...]:
        """Return the cores on which a command or a replica starts. Empty means all."""
        assign, key = attempt.assign, attempt.key
        if _is_pinned(assign.recipe):
            self._pins.take(key, assign.cpus, self._state.journal.header.store_id or "")
        elif assign.allocation not in self._greedy_allocations:
            if self.demand.greedy and assign.allocation not in self._counted:
                self.apply()  # so that it has its cores from its first moment
            if self._usual:
                self._given[key] = self._usual
            return self._usual
        self.apply()
        return self._given.get(key, ())

    def note_end(self, end: Ended) -> None:
        """Free an attempt's cores, and learn from a command that was too short to be measured while it ran."""
        attempt = self._state.local_queue.running.get(end.key)
        if (
            attempt
            and end.seconds > _LEAST_SECONDS
            and is_over((end.cpu_seconds or 0) / end.seconds, attempt.assign.cpus)
        ):
            self._greedy_allocations.add(attempt.assign.allocation)
        self._given.pop(end.key, None)
        self._moved.discard(end.key)
        if end.key in self._pins.by_task:
            self._pins.release(end.key)

    def review(self, awake: dict[Key, int]) -> None:
        """Take in which measured tasks are awake, with their CPUs, and confine those that are greedy."""
        state, self._awake = self._state, awake
        running = state.local_queue.running
        self._greedy_allocations &= {attempt.assign.allocation for attempt in running.values()}
        for key, cpus in awake.items():
            meter = state.meters[key]
            if not meter.is_greedy and (is_over(meter.cpus or 0, cpus) or meter.runnable > -(-cpus // WHOLE)):
                meter.is_greedy = True
                self._keepers.send(key, GiveWay(key))
            if (given := self._given.get(key)) and (meter.cpus or 0) > len(given) + 0.2:
                self._moved.add(key)  # it has widened its own affinity, or was just confined
        for key in self._moved:  # once more, for a process that was being forked and could not yet be seen
            self._keepers.send(key, SetCores(key, self._given.get(key, ())))
        self._moved.clear()
        self._bound = self._bound_cores() if self._is_any_greedy() else ()
        self.apply()

    def _is_any_greedy(self) -> bool:
        here = self.demand.greedy or any(self._state.meters[key].is_greedy for key in self._awake)
        return bool(here or self.neighbours.demand.greedy)

    def _bound_cores(self) -> tuple[int, ...]:
        """Return the cores that calm tasks cannot leave, since they have bound themselves as `mpirun` does."""
        bound: set[int] = set()
        for key, cpus in self._awake.items():
            if not (meter := self._state.meters[key]).is_greedy:
                allowed = set(self._given.get(key, self._cores))
                for thread in (thread for pid in meter.pids for thread in tree.threads(pid)):
                    with suppress(OSError):  # it has ended
                        if (own := os.sched_getaffinity(thread)) < allowed and len(own) <= -(-cpus // WHOLE):
                            bound |= own
        return tuple(sorted(bound))

    def apply(self) -> None:
        """Work out the cores of every task, and tell the keepers of those for which they have changed."""
        greedy, calm = self._claims()
        pinned, others = self._pins.taken(), self.neighbours
        self.demand = CpuDemand(calm, sum(greedy.values()), pinned, self._bound)
        taken = {*pinned, *others.demand.pinned}
        free = tuple(core for core in self._cores if core not in taken) or self._cores
        self._usual = free if free != self._cores else ()
        # The weights of cgroups share the CPUs among this worker's tasks, but not with those of other accounts.
        has_weights = self._state.offer.cpu_control == "cgroup" and not (others.demand.calm or others.demand.greedy)
        in_order = sorted(free, key={*self._bound, *others.demand.bound}.__contains__)  # the last are for calm tasks
        wanted = ({} if has_weights else cores.lay_out(in_order, greedy, calm, others)) | self._pins.by_task
        commands = (key for key, each in self._state.local_queue.running.items() if each.assign.kind == "command")
        given = {}
        for key in {*self._state.meters, *commands} if self._usual else {*wanted, *self._given}:
            allowed = wanted.get(key, free)
            if allowed != self._cores:
                given[key] = allowed
            if given.get(key) != self._given.get(key):
                self._keepers.send(key, SetCores(key, given.get(key, ())))
                self._moved.add(key)
        self._given = given
        self._counted = {each.assign.allocation for each in self._state.local_queue.running.values()}

    def _claims(self) -> tuple[dict[Key, int], int]:
        """Return the CPUs of each greedy task, and the calm ones' sum. Sleeping and pinned ones do not count."""
        state, greedy, calm = self._state, {}, 0
        unmeasured: Counter[int] = Counter()
        for key, attempt in state.local_queue.running.items():
            assign, meter = attempt.assign, state.meters.get(key)
            if assign.kind != "command" or key in self._pins.by_task:
                continue
            if meter is None or meter.cpus is None:
                unmeasured[assign.allocation] += 1
                if unmeasured[assign.allocation] > assign.slots:  # it is lined up behind another
                    continue
            elif key not in self._awake:
                continue
            if assign.allocation in self._greedy_allocations or (meter and meter.is_greedy):
                greedy[key] = assign.cpus
            else:
                calm += assign.cpus
        for key, cpus in self._awake.items():
            own = state.local_queue.running.get(key)
            if key in state.meters and not (own and own.assign.kind == "command"):
                if state.meters[key].is_greedy:
                    greedy[key] = cpus
                else:
                    calm += cpus
        return greedy, calm
