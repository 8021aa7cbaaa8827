"""Hand Python calls to runners in batches, and turn their results into the ends of attempts."""

import asyncio
import time
from collections.abc import Callable
from itertools import islice

from msgspec.structs import replace

from taskyard.model.messages import wire
from taskyard.model.messages.wire import STDERR, Ended, Key
from taskyard.model.states import Cause
from taskyard.worker.agent import runners
from taskyard.worker.agent.call_blobs import CallBlobs
from taskyard.worker.agent.connection import server_for_tasks
from taskyard.worker.agent.local_queue import LocalAttempt
from taskyard.worker.agent.runner_pool import RunnerPool
from taskyard.worker.agent.runners import Batch, Runner
from taskyard.worker.agent.transfers import Piece
from taskyard.worker.agent.worker_state import WorkerState
from taskyard.worker.disk import batches, spool
from taskyard.worker.disk.journal import Start
from taskyard.worker.keeper.messages import Stop

_BATCH_SECONDS = 0.005  # what a batch is expected to take
_DEADLINE_SECONDS = 0.04  # a runner begins no call of a batch later than this
_PREFETCHED_STRETCHES = 3  # whose blobs are downloaded while earlier calls run
_FOLLOW_SECONDS = 0.1  # between two checks of a long call


class CallDispatcher:
    """Sends the calls of the local queue to runners, and follows each batch until every call's fate is known."""

    def __init__(self, state: WorkerState, runners: RunnerPool, start_allocation: Callable[[int], object]) -> None:
        """`start_allocation` is called for a waiting allocation, of any kind, whenever it may be able to start."""
        self._state = state
        self._runners = runners
        self._start_allocation = start_allocation
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[int, None] = {}  # the allocations that wait for a runner to become free or exit, in order
        self._fetching: set[int] = set()  # the allocations whose blobs are being downloaded
        self._blobs = CallBlobs()
        self._by_call: dict[Key, Runner] = {}  # the runner of each batch, by the batch's first call

    async def listen(self) -> asyncio.AbstractServer:
        """Open the socket to which runners connect."""
        return await runners.listen(self._state.options.file(), self._on_hello, self._on_free)

    def dispatch(self, allocation: int) -> None:
        """Send batches of an allocation's calls to runners, until it runs out of calls, free slots or idle runners."""
        state = self._state
        self._waiting.pop(allocation, None)
        while waiting := state.local_queue.waiting_for_a_start(allocation):
            head, slots, backlog = waiting
            assign = head.assign
            if not (supplied := self._supplied(allocation, head)):
                return
            if (runner := self._runners.find_or_start(head, min(slots, backlog))) is None:
                self._waiting[allocation] = None
                return
            by_time = int(_BATCH_SECONDS / max(assign.estimate_seconds or _BATCH_SECONDS, 1e-9))
            even_share = -(-backlog // assign.slots)  # rounded up
            # Shares would halve down to single calls, and each batch costs more than many quick calls do.
            least = min(by_time // 2, -(-backlog // slots))
            most = max(min(by_time, max(even_share, least), runner.calls_left, supplied), 1)
            self._send(runner, state.local_queue.take_batch(allocation, most))

    def wait_for_runners(self, allocation: int) -> None:
        """Have an allocation started again once a runner has become free or has exited."""
        self._waiting[allocation] = None

    def retry_waiting(self) -> None:
        """Try again to start each allocation that was waiting for a runner."""
        for allocation in list(self._waiting):
            del self._waiting[allocation]
            self._start_allocation(allocation)

    def _supplied(self, allocation: int, head: LocalAttempt) -> int:
        """Return how many calls from `head` on have their blobs here, and download those of the next few."""
        state = self._state
        cache = state.account_dirs[head.uid].blobs
        if state.transfers.has_all(cache, head.assign.blobs):
            return len(head.assign.items)
        stretches = self._blobs.stretches_of(state.local_queue.backlog_of(allocation))
        (count, pieces), *following = islice(stretches, 1 + _PREFETCHED_STRETCHES)
        if not state.transfers.has(cache, pieces):
            self._fetch(allocation, cache, pieces)
            count = 0
        for _, later in following:
            state.transfers.prefetch(cache, later)
        return count

    def _fetch(self, allocation: int, cache: str, pieces: list[Piece]) -> None:
        """Download the blobs that a call needs, and then dispatch its allocation, or fail it if they cannot be had."""
        state = self._state

        def then(problem: str | None) -> None:
            self._fetching.remove(allocation)
            if problem:
                state.fail_allocation(allocation, problem)
            else:
                self.dispatch(allocation)

        if allocation not in self._fetching:
            self._fetching.add(allocation)
            state.transfers.fetch_pieces(cache, pieces, then)

    def _on_hello(self, key: Key, transport: asyncio.WriteTransport) -> Runner | None:
        """Accept a runner's connection, and tell a replica what to load. Return the runner, or None to refuse."""
        if (runner := self._runners.by_key.get(key)) is None or not runner.accepts(transport):
            return None

        def load(problem: str | None) -> None:
            if problem:
                self._runners.stop(runner, Cause.LAUNCH_FAILED, problem, 0)
            else:
                runner.send(runner.assign.blobs[0])

        runner.transport = transport
        if runner.is_replica:
            self._state.transfers.fetch(runner.account_dir.blobs, runner.assign.blobs, load)
        else:
            runner.send("")
        return runner

    def _on_free(self, runner: Runner) -> None:
        """Handle a runner's word that it has started up or finished a batch, and give it more work or retire it."""
        if self._runners.by_key.get(runner.key) is not runner:
            return
        if runner.batch:
            self._finish_batch(runner, runner.batch, None)
        elif runner.is_replica and not runner.is_ready:
            self._state.announce(runner.key)
        if runner.is_stale:
            self._runners.retire(runner, "a module that it had imported has changed")
        elif runner.calls_left <= 0:
            self._runners.retire(runner)
        runner.is_ready, runner.idle_since = True, time.monotonic()
        self.retry_waiting()

    def _send(self, runner: Runner, calls: list[LocalAttempt]) -> None:
        """Journal a batch of calls, send it to an idle runner, and set a timer for its deadline."""
        state = self._state
        head = calls[0]
        assign = head.assign
        batch = Batch(calls, time.time(), time.monotonic())
        batch.offset = runner.results.end()
        state.journal.note_start(Start(head.key, batch.started_at, count=len(calls), runner=runner.key))
        if not state.write_journal(calls):
            return
        runner.batch = batch
        self._by_call[head.key] = runner
        items = assign.items[head.rank : head.rank + len(calls)]
        server = server_for_tasks(state.transfers.server, assign.credential)
        setup = checksums = b""
        if runner.job != assign.job:
            python = runners.python_of(assign)
            runner.job, setup, runner.results.syncs = assign.job, python.setup, assign.is_detached
            checksums = python.checksums
        deadline = batch.began + _DEADLINE_SECONDS
        runner.send((assign.job, server, setup, checksums, assign.number, *head.key, items, deadline))
        batch.timer = self._loop.call_later(_DEADLINE_SECONDS + 0.002, self._split_batch, runner, batch)

    def _read_ends(self, runner: Runner, batch: Batch) -> list[Ended]:
        """Return the ends of the calls of this batch that the runner has recorded so far."""
        times = batch.started_at, batch.started_at + time.monotonic() - batch.began
        return runner.results.read_ends(batch.calls[0].key, len(batch.calls), times, batch.offset)

    def _split_batch(self, runner: Runner, batch: Batch) -> None:
        """Cut an overdue batch down to its running call: report those before it, and hand back those after it.

        Past the deadline, only the call after the last recorded one can still be running.
        """
        if time.monotonic() <= batch.began + _DEADLINE_SECONDS:
            batch.timer = self._loop.call_later(0.002, self._split_batch, runner, batch)
            return
        ends = self._read_ends(runner, batch)
        done = sum(end.count for end in ends)
        if done == len(batch.calls):
            return  # the runner is about to say that it is free
        runner.calls_run += done
        state = self._state
        first, running = batch.calls[0].key, batch.calls[done]
        state.local_queue.rename(first, running)
        del self._by_call[first]
        self._by_call[running.key] = runner
        state.journal.note_start(Start(running.key, batch.started_at, runner=runner.key))
        state.end_calls(ends, batch.calls[done + 1 :])
        batch.calls = [running]
        if done:
            batch.began = time.monotonic()
        batch.timer = self._loop.call_later(0.005, self._follow_call, runner, batch, False)

    def _follow_call(self, runner: Runner, batch: Batch, announced: bool) -> None:
        """Check on a long call, and again periodically: announce it, send its output, and enforce its limits."""
        state = self._state
        (attempt,) = batch.calls
        if not announced:
            state.announce(attempt.key, batch.began)
            if meter := state.meters.get(runner.key):
                meter.begin_call()
        batches.keep_output(runner.account_dir, runner.key, attempt.key)
        sizes = state.spool.sizes(attempt.key)
        state.outbox.wrote(attempt.key, sizes)
        state.on_news(0)
        if problem := spool.disk_problem(state.spool.folder, sum(sizes), state.limits.min_free_disk_bytes):
            self._runners.stop(runner, Cause.DISK_FULL, problem, 0)
        if (limit := attempt.time_limit_seconds) and time.monotonic() > batch.began + limit:
            detail = f"it reached its time limit of {limit:g}s"
            self._runners.stop(runner, Cause.TIME_LIMIT, detail, state.limits.grace_seconds)
        batch.timer = self._loop.call_later(_FOLLOW_SECONDS, self._follow_call, runner, batch, True)

    def _finish_batch(self, runner: Runner, batch: Batch, death: Ended | None) -> None:
        """Report a batch's results, free its slot, and hand back the calls that never began.

        If the runner has died, `death` is its end, and the call after the last recorded one died with it.
        """
        state = self._state
        head = batch.calls[0]
        if batch.timer:
            batch.timer.cancel()
        ends = self._read_ends(runner, batch)
        done = sum(end.count for end in ends)
        if death and done < len(batch.calls):
            ends.append(self._end_of_killed_call(runner, batch.calls[done].key, batch, death))
            done += 1
        if head.key in state.began and ends and (meter := state.meters.get(runner.key)):
            meter.end_call(ends[-1])
        if head.key in state.paused:  # the call ended just as it was paused, and its runner must go on to others
            state.paused.remove(head.key)
            self._runners.send_signal(runner, wire.SetPaused(head.key, False))
        runner.batch = None
        runner.calls_run += done
        del self._by_call[head.key]
        state.local_queue.finish(head.key)
        if not done:
            state.journal.note_start(Start(head.key, batch.started_at, count=0))
        state.transfers.keep_results(runner.account_dir.blobs, ends)
        state.end_calls(ends, batch.calls[done:])
        runner.results.release_segments()
        state.transfers.drop_links_soon(state.local_queue.blobs)
        self._waiting[head.assign.allocation] = None

    def _end_of_killed_call(self, runner: Runner, key: Key, batch: Batch, death: Ended) -> Ended:
        """Make the end of the call that was running when its runner died, from the runner's own end."""
        state = self._state
        batches.keep_output(runner.account_dir, runner.key, key)
        return replace(
            death,
            key=key,
            started_at=batch.started_at,
            exit_code=death.exit_code or 1,
            detail=death.detail
            or (f"it ended its Python process {_how_it_ended(death)}" if death.cause is Cause.EXITED else ""),
            cause=Cause.DIED if death.cause is Cause.RETIRED else death.cause,
            seconds=time.monotonic() - batch.began,
            cpu_seconds=None,
            output_bytes=state.spool.sizes(key),
        )

    def tell(self, key: Key, message: Stop | wire.Signal | wire.SetTimeLimit | wire.SetPaused) -> bool:
        """Apply an order to a running call, or a stop to an idle replica.

        Return False if it is for a keeper to handle.
        """
        if (runner := self._by_call.get(key)) is None:
            if isinstance(message, Stop) and (replica := self._runners.by_key.get(key)):
                if replica.is_ready and replica.batch is None and message.grace_seconds:
                    self._runners.retire(replica, message.detail, message.cause)
                    return True
                replica.is_stopping = True
            return False
        if isinstance(message, wire.SetTimeLimit):
            return True  # `_follow_call` finds the new limit in the local queue
        if isinstance(message, wire.Signal | wire.SetPaused):
            self._runners.send_signal(runner, message)
        elif runner.batch and (len(runner.batch.calls) == 1 or message.cause is Cause.DIED):
            self._runners.stop(runner, message.cause, message.detail, message.grace_seconds)
        return True  # in a longer batch, the server asks again if the call turns out to be a long one

    def runner_exited(self, runner: Runner, end: Ended) -> None:
        """Clean up after a runner whose process tree has ended, and finish the batch that it had."""
        state = self._state
        self._runners.remove(runner, end)
        if runner.batch:
            self._finish_batch(runner, runner.batch, end)
        if not runner.is_ready and end.cause not in (Cause.RETIRED, Cause.DIED, Cause.CANCELLED):
            self._explain_failed_start(runner, end)
        runner.results.close()
        batches.delete_files(runner.account_dir, runner.key)
        if not runner.is_replica:
            state.journal.drop(runner.key)
            state.spool.delete(runner.key)
            state.load_is_stale = True

    def _explain_failed_start(self, runner: Runner, end: Ended) -> None:
        """Put the reason why a runner never became ready into `end`, and fail the calls that waited for it."""
        state = self._state
        if recorded := runner.results.read_ends(batches.LOAD, 1, (0, 0)):
            end.detail, end.values, end.blobs = recorded[0].detail, recorded[0].values, recorded[0].blobs
        said = state.spool.read(runner.key, STDERR, max(end.output_bytes[1] - 300, 0), 300).decode(errors="replace")
        if runner.is_replica and runner.transport:
            end.detail = end.detail or f"its Python process ended {_how_it_ended(end)} while it loaded"
        last_words = said.strip().rpartition("\n")[2] or f"it ended {_how_it_ended(end)}"
        end.detail = end.detail or f"Python did not start on worker {state.offer.name}: {last_words}"
        end.exit_code = end.exit_code or 1
        if runner.is_replica:
            return
        for allocation in list(self._waiting):
            if (waiting := state.local_queue.waiting_for_a_start(allocation)) and runner.suits(waiting[0]):
                state.fail_allocation(allocation, end.detail)

    @property
    def has_batches_in_doubt(self) -> bool:
        """Whether some calls are in a batch of which it is not yet known how far it has come."""
        current = (runner.batch for runner in self._runners.by_key.values())
        return any(batch and batch.calls[0].key not in self._state.began for batch in current)


def _how_it_ended(end: Ended) -> str:
    """Return words such as "by signal 9" or "with status 1"."""
    return f"by signal {end.signal}" if end.signal else f"with status {end.exit_code}"
