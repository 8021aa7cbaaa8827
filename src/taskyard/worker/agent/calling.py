"""The agent's work on Python calls: hand them to runners in batches, and turn what comes back into ends of attempts."""

import asyncio
import time
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING

import psutil
from msgspec.structs import replace

from taskyard.model import wire
from taskyard.model.states import Cause
from taskyard.model.units import WHOLE
from taskyard.model.wire import STDERR, Assign, Ended, Key
from taskyard.system import presence
from taskyard.worker.agent import runners
from taskyard.worker.agent.connection import server_for_tasks
from taskyard.worker.agent.keepers import has_hung_up
from taskyard.worker.agent.local_queue import LocalAttempt
from taskyard.worker.agent.runners import Batch, Runner
from taskyard.worker.disk import batches, spool
from taskyard.worker.disk.journal import Start
from taskyard.worker.keeper.messages import Stop

if TYPE_CHECKING:
    from taskyard.worker.agent.task_manager import TaskManager

_BATCH_SECONDS = 0.005  # what a batch is expected to take
_DEADLINE_SECONDS = 0.04
_FOLLOW_SECONDS = 0.1
_IDLE_SECONDS = 30.0
_SHORT_IDLE_SECONDS = 1.0  # once its client has gone, or where its memory on a GPU would keep others out
_MOST_IDLE_FOR_A_CPU = 2
_PARTING_SECONDS = 5.0
_KILLING_SECONDS = 1.0  # the last part of that time, for runners that have not exited by themselves


class Calling:
    def __init__(self, manager: "TaskManager") -> None:
        self._manager, self._loop = manager, asyncio.get_running_loop()
        self.runners: dict[Key, Runner] = {}
        self._serials = count(time.time_ns() // 1000)  # the journal may still name an earlier agent's runners
        self._allocations: dict[int, None] = {}  # those that wait for a runner to come free, or to go
        self._fetching: set[int] = set()
        self._by_call: dict[Key, Runner] = {}
        self._leaving_groups: set[str] = set()

    async def listen(self) -> asyncio.AbstractServer:
        return await runners.listen(self._manager.options.file(), self._on_hello, self._on_free)

    def pump(self, allocation: int) -> None:
        """Start what can be started of the lane's calls."""
        manager = self._manager
        self._allocations.pop(allocation, None)
        while waiting := manager.local_queue.waiting_for_a_start(allocation):
            head, slots, backlog = waiting
            assign = head.assign
            if not manager.transfers.has(manager.account_dirs[head.uid].blobs, assign.blobs):
                self._fetch(allocation, head)
                return
            if (runner := self._free_runner(head, min(slots, backlog))) is None:
                self._allocations[allocation] = None
                return
            by_time = int(_BATCH_SECONDS / max(assign.estimate_seconds or _BATCH_SECONDS, 1e-9))
            most = max(min(by_time, -(-backlog // assign.slots), runner.calls_left), 1)
            self._send(runner, manager.local_queue.take_batch(allocation, most))

    def _fetch(self, allocation: int, call: LocalAttempt) -> None:
        def then(problem: str | None) -> None:
            self._fetching.remove(allocation)
            self._manager.fail_allocation(allocation, problem) if problem else self.pump(allocation)

        if allocation not in self._fetching:
            self._fetching.add(allocation)
            self._manager.transfers.fetch(self._manager.account_dirs[call.uid].blobs, call.assign.blobs, then)

    def _free_runner(self, call: LocalAttempt, wanted: int) -> Runner | None:
        assign = call.assign
        if assign.replica:
            runner = self.runners.get(assign.replica)
            if runner is None and assign.replica not in self._manager.local_queue.running:
                self._manager.give_up_backlog(assign.allocation)
            return runner if runner and runner.is_free and not has_hung_up(runner.transport) else None
        suited = [each for each in self.runners.values() if not each.is_stopping and each.suits(call)]
        for runner in sorted(suited, key=lambda each: -each.idle_since):
            if runner.is_free and not has_hung_up(runner.transport):
                return runner
        starting = sum(not each.is_ready for each in suited)
        affordable = max(self._manager.keepers.spare_runners(), 0 if self.runners else 1)
        for _ in range(min(wanted - starting, affordable) if self.make_space(assign) else 0):
            key = 0, next(self._serials)
            self.runners[key] = Runner(key, assign, call.account, self._manager.account_dirs[call.uid])
            self._manager.journal.note_start(Start(key, time.time(), uid=call.uid))
            self._manager.journal.write()
            self._manager.keepers.launch(self._manager.launch_for(LocalAttempt(key, assign, 0, call.account)))
        return None

    def make_space(self, assign: Assign) -> bool:
        """End the idle runners that hold what a new process was granted. False until they have gone."""
        if not (self.runners and (assign.mem_bytes or assign.gpus)):
            return True
        spare = [each for each in self.runners.values() if each.batch is None and each.is_ready and not each.is_replica]
        in_the_way = [each for each in spare if set(each.assign.gpus) & set(assign.gpus)]
        granted = (
            sum(attempt.assign.mem_bytes for attempt in self._manager.local_queue.running.values()) + assign.mem_bytes
        )
        if assign.mem_bytes and granted + sum(map(_memory_of, spare)) > self._manager.offer.mem_bytes:
            in_the_way = spare
        for runner in in_the_way:
            self._retire(runner)
            self._allocations[assign.allocation] = None
        return not in_the_way

    def adopt(self, attempt: LocalAttempt) -> None:
        """A replica, which is an attempt like a command, has been launched."""
        self.runners[attempt.key] = Runner(
            attempt.key, attempt.assign, attempt.account, self._manager.account_dirs[attempt.uid]
        )

    def _on_hello(self, key: Key, transport: asyncio.WriteTransport) -> Runner | None:
        if (runner := self.runners.get(key)) is None or not runner.accepts(transport):
            return None

        def load(problem: str | None) -> None:
            self._end(runner, Cause.LAUNCH_FAILED, problem, 0) if problem else runner.send(runner.assign.blobs[0])

        runner.transport = transport
        if runner.is_replica:
            self._manager.transfers.fetch(runner.account_dir.blobs, runner.assign.blobs, load)
        else:
            runner.send("")
        return runner

    def _on_free(self, runner: Runner) -> None:
        if self.runners.get(runner.key) is not runner:
            return
        if runner.batch:
            self._settle(runner, runner.batch, None)
        elif runner.is_replica and not runner.is_ready:
            self._manager.announce(runner.key)
        if runner.is_stale:
            self._retire(runner, "a module that it had imported has changed")
        elif runner.calls_left <= 0:
            self._retire(runner)
        runner.is_ready, runner.idle_since = True, time.monotonic()
        self.pump_all()

    def pump_all(self) -> None:
        for allocation in list(self._allocations):
            del self._allocations[allocation]
            self._manager.start(allocation)

    def _send(self, runner: Runner, calls: list[LocalAttempt]) -> None:
        manager, head = self._manager, calls[0]
        assign, batch = head.assign, Batch(calls, time.time(), time.monotonic())
        batch.offset = runner.results.end()
        manager.journal.note_start(Start(head.key, batch.started_at, count=len(calls), runner=runner.key))
        if not manager.write_journal(calls):
            return
        runner.batch, self._by_call[head.key] = batch, runner
        items = assign.items[head.rank : head.rank + len(calls)]
        server = server_for_tasks(self._manager.transfers.server, assign.credential)
        setup = b"" if runner.job == assign.job else runners.python_of(assign).setup
        runner.job = assign.job
        runner.send((assign.job, server, setup, assign.number, *head.key, items, batch.began + _DEADLINE_SECONDS))
        batch.timer = self._loop.call_later(_DEADLINE_SECONDS + 0.002, self._split, runner, batch)

    def _ends(self, runner: Runner, batch: Batch) -> list[Ended]:
        times = batch.started_at, batch.started_at + time.monotonic() - batch.began
        return runner.results.read_ends(batch.calls[0].key, len(batch.calls), times, batch.offset)

    def _split(self, runner: Runner, batch: Batch) -> None:
        """Past the deadline, only the call after the last that was recorded can still be running."""
        if time.monotonic() <= batch.began + _DEADLINE_SECONDS:
            batch.timer = self._loop.call_later(0.002, self._split, runner, batch)
            return
        ends = self._ends(runner, batch)
        done = sum(end.count for end in ends)
        if done == len(batch.calls):
            return  # its dot is on the way
        runner.calls_run += done
        manager, first, running = self._manager, batch.calls[0].key, batch.calls[done]
        manager.local_queue.rename(first, running)
        del self._by_call[first]
        self._by_call[running.key] = runner
        manager.journal.note_start(Start(running.key, batch.started_at, runner=runner.key))
        manager.end_calls(ends, batch.calls[done + 1 :])
        batch.calls, batch.began = [running], time.monotonic() if done else batch.began
        batch.timer = self._loop.call_later(0.005, self._follow, runner, batch, False)

    def _follow(self, runner: Runner, batch: Batch, announced: bool) -> None:
        """A long call is announced, has its output shipped as it comes, and is held to its time limit."""
        manager, (attempt,) = self._manager, batch.calls
        if not announced:
            manager.announce(attempt.key, batch.began)
        batches.keep_output(runner.account_dir, runner.key, attempt.key)
        sizes = manager.spool.sizes(attempt.key)
        manager.outbox.wrote(attempt.key, sizes)
        manager.on_news(0)
        if problem := spool.disk_problem(manager.spool.folder, sum(sizes), manager.limits.min_free_disk_bytes):
            self._end(runner, Cause.DISK_FULL, problem, 0)
        if (limit := attempt.time_limit_seconds) and time.monotonic() > batch.began + limit:
            self._end(
                runner, Cause.TIME_LIMIT, f"it reached its time limit of {limit:g}s", manager.limits.grace_seconds
            )
        batch.timer = self._loop.call_later(_FOLLOW_SECONDS, self._follow, runner, batch, True)

    def _settle(self, runner: Runner, batch: Batch, death: Ended | None) -> None:
        """The batch is over. If the runner has died, the call after the last that was recorded died with it."""
        manager, head = self._manager, batch.calls[0]
        if batch.timer:
            batch.timer.cancel()
        ends = self._ends(runner, batch)
        done = sum(end.count for end in ends)
        if death and done < len(batch.calls):
            ends.append(self._death_of(runner, batch.calls[done].key, batch, death))
            done += 1
        runner.batch = None
        runner.calls_run += done
        del self._by_call[head.key]
        manager.local_queue.finish(head.key)
        if not done:
            manager.journal.note_start(Start(head.key, batch.started_at, count=0))
        manager.end_calls(ends, batch.calls[done:])
        self._allocations[head.assign.allocation] = None

    def _death_of(self, runner: Runner, key: Key, batch: Batch, death: Ended) -> Ended:
        manager = self._manager
        batches.keep_output(runner.account_dir, runner.key, key)
        return replace(
            death,
            key=key,
            started_at=batch.started_at,
            exit_code=death.exit_code or 1,
            detail=death.detail
            or (f"it ended its Python process {_how(death)}" if death.cause is Cause.EXITED else ""),
            cause=Cause.DIED if death.cause is Cause.RETIRED else death.cause,
            seconds=time.monotonic() - batch.began,
            cpu_seconds=None,
            output_bytes=manager.spool.sizes(key),
        )

    def tell(self, key: Key, message: Stop | wire.Signal | wire.SetTimeLimit) -> bool:
        """Pass an order for a call on to its runner. False if `key` is no call."""
        if (runner := self._by_call.get(key)) is None:
            if isinstance(message, Stop) and (replica := self.runners.get(key)):
                if replica.is_ready and replica.batch is None and message.grace_seconds:
                    self._retire(replica, message.detail, message.cause)
                    return True
                replica.is_stopping = True
            return False
        if isinstance(message, wire.SetTimeLimit):
            return True  # `_follow` finds the new limit in the holdings
        if isinstance(message, wire.Signal):
            self._manager.keepers.send(runner.key, replace(message, key=runner.key))
        elif runner.batch and (len(runner.batch.calls) == 1 or message.cause is Cause.DIED):
            self._end(runner, message.cause, message.detail, message.grace_seconds)
        return True  # in a longer batch, the server asks again if the call turns out to be a long one

    def _end(self, runner: Runner, cause: Cause, detail: str, grace_seconds: float) -> None:
        if not runner.is_stopping or not grace_seconds:
            runner.is_stopping = True
            self._manager.keepers.send(runner.key, Stop(runner.key, cause, detail, grace_seconds))

    def _retire(self, runner: Runner, detail: str = "", cause: Cause = Cause.RETIRED) -> None:
        """Let an idle runner exit normally, so that it flushes its files. It is killed after the grace time."""
        if runner.is_stopping:
            return
        if not (runner.is_ready and runner.transport):
            self._end(runner, cause, detail, 0)
            return
        runner.is_stopping, runner.retirement = True, (cause, detail)
        runner.transport.close()
        self._loop.call_later(self._manager.limits.grace_seconds, self._kill_if_left, runner.key, cause, detail)

    def _kill_if_left(self, key: Key, cause: Cause, detail: str) -> None:
        if runner := self.runners.get(key):
            self._end(runner, cause, detail, 0)

    def retire_group(self, group: str) -> None:
        """Retire the runners of an executor that has shut down. The server hears once they have exited."""
        for runner in self.runners.values():
            if runner.python.executor == group and runner.batch is None and not runner.is_replica:
                self._retire(runner)
        self._leaving_groups.add(group)
        self._report_groups_gone()

    def _report_groups_gone(self) -> None:
        left = {runner.python.executor for runner in self.runners.values() if runner.retirement}
        for group in self._leaving_groups - left:
            self._leaving_groups.remove(group)
            self._manager.reply(wire.RunnersRetired(group))

    def bury(self, runner: Runner, end: Ended) -> None:
        """Its process tree has ended."""
        manager = self._manager
        del self.runners[runner.key]
        if runner.retirement and end.cause is Cause.EXITED:
            end.cause, end.detail = runner.retirement
        if self._leaving_groups:
            self._report_groups_gone()
        if runner.batch:
            self._settle(runner, runner.batch, end)
        if not runner.is_ready and end.cause not in (Cause.RETIRED, Cause.DIED, Cause.CANCELLED):
            self._explain_failed_start(runner, end)
        runner.results.close()
        batches.delete_files(runner.account_dir, runner.key)
        if not runner.is_replica:
            manager.journal.drop(runner.key)
            manager.spool.delete(runner.key)
            manager.load_is_stale = True

    def _explain_failed_start(self, runner: Runner, end: Ended) -> None:
        manager = self._manager
        if recorded := runner.results.read_ends(batches.LOAD, 1, (0, 0)):
            end.detail, end.values, end.blobs = recorded[0].detail, recorded[0].values, recorded[0].blobs
        said = manager.spool.read(runner.key, STDERR, max(end.output_bytes[1] - 300, 0), 300).decode(errors="replace")
        if runner.is_replica and runner.transport:
            end.detail = end.detail or f"its Python process ended {_how(end)} while it loaded"
        last_words = said.strip().rpartition("\n")[2] or f"it ended {_how(end)}"
        end.detail = end.detail or f"Python did not start on worker {manager.offer.name}: {last_words}"
        end.exit_code = end.exit_code or 1
        for allocation in [] if runner.is_replica else list(self._allocations):
            if (waiting := manager.local_queue.waiting_for_a_start(allocation)) and runner.suits(waiting[0]):
                manager.fail_allocation(allocation, end.detail)

    def retire_idle(self, *, everyone: bool = False) -> None:
        idle = [each for each in self.runners.values() if each.batch is None and not each.is_stopping]
        spare = sorted((each for each in idle if each.is_ready and not each.is_replica), key=lambda r: -r.idle_since)
        most = _MOST_IDLE_FOR_A_CPU * -(-self._manager.offer.cpus // WHOLE)
        due = [runner for rank, runner in enumerate(spare) if _has_idled_enough(runner, is_surplus=rank >= most)]
        for runner in idle if everyone else due:
            self._retire(runner, "its worker left" if everyone else "")
        self._manager.transfers.tidy(self._manager.local_queue.blobs(), everything=not self.runners)

    async def close(self) -> None:
        """End the runners while there is an agent to clear up after them."""
        deadline = time.monotonic() + _PARTING_SECONDS
        self.retire_idle(everyone=True)
        while self.runners and time.monotonic() < deadline:
            if time.monotonic() > deadline - _KILLING_SECONDS:
                for key in self.runners:
                    self._kill_if_left(key, Cause.RETIRED, "its worker left")
            await asyncio.sleep(0.005)
        self._manager.transfers.empty_cache()
        if not self._manager.journal.starts:
            self._manager.account_dirs.remove()

    @property
    def has_batches_in_doubt(self) -> bool:
        """Whether it is not yet known, of some calls, whether they have started."""
        return any(
            runner.batch and not self._manager.is_announced(runner.batch.calls[0].key)
            for runner in self.runners.values()
        )


def _how(end: Ended) -> str:
    return f"by signal {end.signal}" if end.signal else f"with status {end.exit_code}"


def _has_idled_enough(runner: Runner, *, is_surplus: bool) -> bool:
    is_orphan = presence.is_alive(runner.python.session) is False
    patience = _SHORT_IDLE_SECONDS if is_surplus or is_orphan or runner.assign.gpus else _IDLE_SECONDS
    return time.monotonic() - runner.idle_since > patience


def _memory_of(runner: Runner) -> int:
    with suppress(psutil.Error):
        return int(psutil.Process(runner.pid).memory_info().rss) if runner.pid else 0
    return 0
