"""Start the runners that Python calls need, keep them for reuse, and retire them when they are idle or in the way."""

import asyncio
import time
from itertools import count

from msgspec.structs import replace

from taskyard.model.messages import wire
from taskyard.model.messages.wire import Assign, Ended, Key
from taskyard.model.states import Cause
from taskyard.model.units import WHOLE
from taskyard.system import presence
from taskyard.worker.agent.keepers import Keepers, has_hung_up
from taskyard.worker.agent.local_queue import LocalAttempt
from taskyard.worker.agent.runners import Runner
from taskyard.worker.agent.worker_state import WorkerState
from taskyard.worker.disk.journal import Start
from taskyard.worker.host import tree
from taskyard.worker.keeper.messages import Stop

_IDLE_SECONDS = 30.0  # for which an idle runner is kept
_SHORT_IDLE_SECONDS = 1.0  # once its client has gone, or where its memory on a GPU would keep others out
_MOST_IDLE_FOR_A_CPU = 2
_PARTING_SECONDS = 5.0  # for runners to exit when the agent does
_KILLING_SECONDS = 1.0  # the last part of that time, for runners that have not exited by themselves


class RunnerPool:
    """The live runners of this worker, replicas included. It decides which exist, but gives them no calls."""

    def __init__(self, state: WorkerState, keepers: Keepers) -> None:
        self._state = state
        self._keepers = keepers
        self._loop = asyncio.get_running_loop()
        self.by_key: dict[Key, Runner] = {}  # each from its launch until its process tree has ended
        self._serials = count(time.time_ns() // 1000)  # the journal may still name an earlier agent's runners
        self._leaving_groups: set[str] = set()  # the executors whose runners the server waits to see gone

    def find_or_start(self, call: LocalAttempt, wanted: int) -> Runner | None:
        """Return an idle runner for this call. If there is none, start up to `wanted`, and return None.

        A call that needs a replica can run only there. If that replica has gone, its allocation's backlog is handed
        back.
        """
        state = self._state
        assign = call.assign
        if assign.replica:
            runner = self.by_key.get(assign.replica)
            if runner is None and assign.replica not in state.local_queue.running:
                state.give_up_backlog(assign.allocation)
            return runner if runner and runner.is_free and not has_hung_up(runner.transport) else None
        suited = [each for each in self.by_key.values() if not each.is_stopping and each.suits(call)]
        for runner in sorted(suited, key=lambda each: -each.idle_since):
            if runner.is_free and not has_hung_up(runner.transport):
                return runner
        starting = sum(not each.is_ready for each in suited)
        affordable = max(self._keepers.spare_runners(), 0 if self.by_key else 1)
        if not self.make_space(assign):
            return None
        for _ in range(min(wanted - starting, affordable)):
            key = 0, next(self._serials)
            self.by_key[key] = Runner(key, assign, call.account, state.account_dirs[call.uid])
            state.journal.note_start(Start(key, time.time(), uid=call.uid))
            state.journal.write()
            self._keepers.launch(state.launch_for(LocalAttempt(key, assign, 0, call.account)))
        return None

    def make_space(self, assign: Assign) -> bool:
        """Retire idle runners that hold memory or GPUs which this assignment needs.

        Return False until they are gone.
        """
        if not (self.by_key and (assign.mem_bytes or assign.gpus)):
            return True
        spare = [each for each in self.by_key.values() if each.batch is None and each.is_ready and not each.is_replica]
        in_the_way = [each for each in spare if set(each.assign.gpus) & set(assign.gpus)]
        running = self._state.local_queue.running.values()
        granted = sum(attempt.assign.mem_bytes for attempt in running) + assign.mem_bytes
        if assign.mem_bytes and granted + sum(map(_memory_of, spare)) > self._state.offer.mem_bytes:
            in_the_way = spare
        for runner in in_the_way:
            self.retire(runner)
        return not in_the_way

    def adopt(self, attempt: LocalAttempt) -> None:
        """Add a replica that has just been launched. It is both a runner and an attempt of its own."""
        account_dir = self._state.account_dirs[attempt.uid]
        self.by_key[attempt.key] = Runner(attempt.key, attempt.assign, attempt.account, account_dir)

    def send_signal(self, runner: Runner, message: wire.Signal | wire.SetPaused) -> None:
        """Have a runner's keeper deliver a signal or a pause that is meant for the call that it is running."""
        self._keepers.send(runner.key, replace(message, key=runner.key))

    def stop(self, runner: Runner, cause: Cause, detail: str, grace_seconds: float) -> None:
        """Have a runner's keeper stop it. One that is already stopping is told again only to kill it at once."""
        if not runner.is_stopping or not grace_seconds:
            runner.is_stopping = True
            self._keepers.send(runner.key, Stop(runner.key, cause, detail, grace_seconds))

    def retire(self, runner: Runner, detail: str = "", cause: Cause = Cause.RETIRED) -> None:
        """Let an idle runner exit normally, so that it flushes its files. It is killed after the grace time."""
        if runner.is_stopping:
            return
        if not (runner.is_ready and runner.transport):
            self.stop(runner, cause, detail, 0)
            return
        runner.is_stopping, runner.retirement = True, (cause, detail)
        runner.transport.close()
        self._loop.call_later(self._state.limits.grace_seconds, self._kill_if_left, runner.key, cause, detail)

    def _kill_if_left(self, key: Key, cause: Cause, detail: str) -> None:
        """Kill a runner that was asked to exit, if it is still there."""
        if runner := self.by_key.get(key):
            self.stop(runner, cause, detail, 0)

    def retire_group(self, group: str) -> None:
        """Retire the runners of an executor that has shut down. The server hears once they have exited."""
        for runner in self.by_key.values():
            if runner.python.executor == group and runner.batch is None and not runner.is_replica:
                self.retire(runner)
        self._leaving_groups.add(group)
        self._report_groups_gone()

    def _report_groups_gone(self) -> None:
        """Tell the server of each executor that has shut down and whose retired runners have all exited."""
        left = {runner.python.executor for runner in self.by_key.values() if runner.retirement}
        for group in self._leaving_groups - left:
            self._leaving_groups.remove(group)
            self._state.reply(wire.RunnersRetired(group))

    def retire_idle(self, *, everyone: bool = False) -> None:
        """Retire the runners that have idled for too long, or with `everyone` all idle ones. Evict unused blobs."""
        state = self._state
        idle = [each for each in self.by_key.values() if each.batch is None and not each.is_stopping]
        spare = sorted((each for each in idle if each.is_ready and not each.is_replica), key=lambda r: -r.idle_since)
        most = _MOST_IDLE_FOR_A_CPU * -(-state.offer.cpus // WHOLE)
        due = [runner for rank, runner in enumerate(spare) if _has_idled_enough(runner, is_surplus=rank >= most)]
        leaving = idle if everyone else due
        for runner in leaving:
            self.retire(runner, "its worker left" if everyone else "")
        for runner in idle:
            if runner.key in state.preparing and not (
                runner.is_replica or any(map(runner.suits, state.local_queue.heads()))
            ):
                self.retire(runner)  # the calls that it was being prepared for have gone
        state.transfers.tidy(state.local_queue.blobs(), everything=not self.by_key)

    def remove(self, runner: Runner, end: Ended) -> None:
        """Forget a runner that has exited. If it was asked to exit, the reason for that is put into `end`."""
        del self.by_key[runner.key]
        if runner.retirement and end.cause is Cause.EXITED:
            end.cause, end.detail = runner.retirement
        if self._leaving_groups:
            self._report_groups_gone()

    async def close(self) -> None:
        """End all runners and delete their files, before the agent exits."""
        state = self._state
        deadline = time.monotonic() + _PARTING_SECONDS
        self.retire_idle(everyone=True)
        while self.by_key and time.monotonic() < deadline:
            if time.monotonic() > deadline - _KILLING_SECONDS:
                for key in self.by_key:
                    self._kill_if_left(key, Cause.RETIRED, "its worker left")
            await asyncio.sleep(0.005)
        state.transfers.empty_cache()
        if not state.journal.starts:
            state.account_dirs.remove()


def _has_idled_enough(runner: Runner, *, is_surplus: bool) -> bool:
    """Return whether an idle runner is due to retire, which is sooner if it is surplus, orphaned or holds a GPU."""
    is_orphan = presence.is_alive(runner.python.session) is False
    patience = _SHORT_IDLE_SECONDS if is_surplus or is_orphan or runner.assign.gpus else _IDLE_SECONDS
    return time.monotonic() - runner.idle_since > patience


def _memory_of(runner: Runner) -> int:
    """Return a runner's memory in bytes, or 0 if that is unknown."""
    return tree.private_bytes(runner.pid) if runner.pid else 0
