"""Give jobs that run a snapshot a work folder, and hold back each attempt's end until its files are delivered.

Attempts that end close together share one delivery, so that short tasks are not slowed down.
"""

import asyncio
import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
from msgspec import msgpack
from msgspec.structs import replace

from taskyard.model.command.recipe import Recipe
from taskyard.model.messages.wire import Assign, Ended
from taskyard.model.states import Cause
from taskyard.system.home import private
from taskyard.worker.agent.local_queue import LocalAttempt, LocalQueue
from taskyard.worker.host.accounts import Account
from taskyard.worker.options import WorkerOptions, python_command
from taskyard.worker.work_folder.messages import Charge, Deliver, Delivered

log = logging.getLogger("taskyard")
_PAUSE_FACTOR = 5  # while tasks run, a folder is left alone for this many times as long as its last scan took
_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.01, 0.5
_FOLLOW_SECONDS = 2.0  # how soon a running task's files appear in the real directory
_IDLE_SECONDS = 15.0  # for which a collector is kept; keepers let go of its folder before that
_MOST_RECIPES = 256
_SAVED = tuple[Charge, Deliver]


@dataclass(slots=True, eq=False)
class _Folder:
    """A work folder that is in use."""

    charge: Charge
    request: Deliver  # for the job that has used it last
    ends: list[tuple[Ended, Deliver]] = field(default_factory=list)  # those that wait for the next delivery
    woken: asyncio.Event = field(default_factory=asyncio.Event)  # set when an end comes, or the worker is to exit
    process: asyncio.subprocess.Process | None = None  # its collector
    task: asyncio.Task[None] | None = None  # which talks to that


class Collectors:
    """The work folders of this worker, each with the process that delivers its files."""

    def __init__(
        self, options: WorkerOptions, queue: Callable[[], LocalQueue], let_go: Callable[[Ended], None]
    ) -> None:
        """`queue` returns the worker's present local queue, and `let_go` allows an end to be reported."""
        self._options, self._queue, self._let_go = options, queue, let_go
        self._saved = options.file("collectors")  # has a file for each folder in use, for the agent after a crash
        # By job and attempt number: the recipe as it came, and the two answers of `_adapted`.
        self._recipes: dict[tuple[int, int], tuple[bytes, bytes, Charge | None]] = {}
        self._folders: dict[str, _Folder] = {}  # by key
        self._assignments: dict[int, tuple[_Folder, Deliver]] = {}  # for each one whose attempts have a folder
        self._recovering: set[_Folder] = set()  # an earlier agent's folders, until their files are delivered
        self._recovered_ends: list[Ended] = []  # that agent's ends, which wait for all of those
        self._is_closing = False

    def accept(self, assign: Assign, account: Account | None, store_id: str, server: Callable[[], bytes]) -> None:
        """Decide whether an assignment runs in a work folder, and put that into its recipe."""
        known = self._recipes.get((assign.job, assign.number))
        if known is None or known[0] != assign.recipe:
            if len(self._recipes) >= _MOST_RECIPES:
                self._recipes.clear()
            known = assign.recipe, *self._adapted(assign, account, store_id)
            self._recipes[assign.job, assign.number] = known
        _, assign.recipe, charge = known
        if assign.replica and assign.replica[0] in self._assignments:  # its calls run in their replica's folder
            charge = self._assignments[assign.replica[0]][0].charge
        elif assign.replica or charge is None:
            if self._assignments:
                self._assignments.pop(assign.id, None)  # the ids begin again if the server's store is replaced
            return
        request = Deliver(assign.job, server())
        folder = self._folders.get(charge.key)
        if folder is None or folder.request != request:
            with suppress(OSError):
                os.makedirs(self._saved, exist_ok=True)
                with open(f"{self._saved}/{charge.key}", "wb", opener=private) as file:
                    file.write(msgpack.encode((charge, request)))
        folder = folder or self._open(charge, request)
        folder.request = request
        self._assignments[assign.id] = folder, request

    def _adapted(self, assign: Assign, account: Account | None, store_id: str) -> tuple[bytes, Charge | None]:
        """Return an assignment's recipe for this worker, and what its collector must know if it has a work folder.

        Runners are shared by equal recipes, so one for calls keeps no more of its code than they depend on.
        """
        recipe, shared_files = msgpack.decode(assign.recipe, type=Recipe), self._options.shared_files
        if (code := recipe.code) is None:
            return assign.recipe, None
        project = code.project
        has_folder = project and (project.is_pinned or (project.travels and not shared_files))
        if assign.kind == "call":
            recipe.code = code = replace(code, taken_at=0.0)
        if recipe.python and not has_folder:
            recipe.code = replace(code, project=None) if code.modules else None
        if not (project and has_folder):
            return msgpack.encode(recipe), None
        # A rerun in the real directory starts from what is there now. Elsewhere it finds its earlier checkpoints.
        owner = msgpack.encode(recipe) if assign.kind == "call" else assign.job
        parts = store_id, self._options.name, owner, project.snapshot, assign.number if shared_files else 0
        recipe.work_folder = hashlib.sha256(msgpack.encode(parts)).hexdigest()[:32]
        return msgpack.encode(recipe), Charge(recipe.work_folder, project, recipe.collect, account)

    def _open(self, charge: Charge, request: Deliver) -> _Folder:
        folder = self._folders[charge.key] = _Folder(charge, request)
        folder.task = asyncio.create_task(self._serve(folder))
        folder.task.add_done_callback(asyncio.Task.result)  # so that a bug ends the agent, and leaves no end held
        return folder

    def holds_back(self, end: Ended) -> bool:
        """Return whether an end must wait for its files. If so, it is given to `let_go` once they are delivered."""
        if not self._assignments or end.key[0] not in self._assignments:
            return False
        folder, request = self._assignments[end.key[0]]
        if end.cause is not Cause.LAUNCH_FAILED:
            end.source = folder.charge.project.version, True
        folder.ends.append((end, request))
        folder.woken.set()
        return True

    def recover(self, ends: list[Ended]) -> bool:
        """Deliver the files that an earlier agent's tasks have left. Return whether its ends are held back for that."""
        folders = []
        with suppress(FileNotFoundError):
            for name in os.listdir(self._saved):
                with suppress(msgspec.DecodeError), open(f"{self._saved}/{name}", "rb") as file:
                    folders.append(self._open(*msgpack.decode(file.read(), type=_SAVED)))
        self._recovering, self._recovered_ends = set(folders), ends
        return bool(folders)

    async def _serve(self, folder: _Folder) -> None:
        """Deliver a folder's files whenever attempts have ended, until it has been idle for a while."""
        await self._start(folder)  # now, so that it is ready by the first end
        if folder in self._recovering:
            answer = await self._ask(folder, folder.request)
            source = folder.charge.project.version, True
            _note(answer, [end for end in self._recovered_ends if end.source == source])
            self._recovering.remove(folder)
            if not self._recovering:
                for end in self._recovered_ends:
                    self._let_go(end)
        used_at = time.monotonic()
        while folder.ends or not (self._is_closing or time.monotonic() - used_at > _IDLE_SECONDS):
            timer = asyncio.get_running_loop().call_later(_FOLLOW_SECONDS, folder.woken.set)
            await folder.woken.wait()
            timer.cancel()
            folder.woken.clear()
            if folder.ends:
                pause_seconds = await self._deliver_ends(folder)
                used_at = time.monotonic()
                await self._pause(folder, used_at + pause_seconds)
            elif self._is_used(folder, self._queue().running.values()) and self._options.shared_files:
                await self._ask(folder, replace(folder.request, everything=False))
            if self._is_used(folder, self._queue().attempts()):
                used_at = time.monotonic()
            self._forget_assignments()
        del self._folders[folder.charge.key]
        self._assignments = {id: each for id, each in self._assignments.items() if each[0] is not folder}
        if folder.process and folder.process.stdin:
            folder.process.stdin.close()
            await folder.process.wait()
        if folder.charge.key not in self._folders:
            with suppress(FileNotFoundError):
                os.unlink(f"{self._saved}/{folder.charge.key}")

    async def _pause(self, folder: _Folder, until: float) -> None:
        """Let more ends gather, unless the folder's slots run out of work meanwhile."""
        while time.monotonic() < until and self._is_used(folder, self._queue().running.values()):
            await asyncio.sleep(min(until - time.monotonic(), _LEAST_PAUSE_SECONDS))

    def _is_used(self, folder: _Folder, attempts: Iterable[LocalAttempt]) -> bool:
        """Return whether any of these attempts has this folder."""
        return any((found := self._assignments.get(each.key[0])) and found[0] is folder for each in attempts)

    def _forget_assignments(self) -> None:
        """Drop the assignments that have no attempts left, once many have gathered."""
        if len(self._assignments) > 4096:
            current = {attempt.key[0] for attempt in self._queue().attempts()}
            self._assignments = {id: each for id, each in self._assignments.items() if id in current}

    async def _deliver_ends(self, folder: _Folder) -> float:
        """Deliver the files of the attempts that have ended, and let their ends go. Return how long to pause."""
        waiting, folder.ends = folder.ends, []
        working = (attempt for attempt in self._queue().running.values() if attempt.assign.kind != "replica")
        answer = await self._ask(folder, replace(waiting[0][1], everything=not self._is_used(folder, working)))
        _note(answer, [end for end, _ in waiting])
        for end, _ in waiting:
            self._let_go(end)
        return min(max(answer.scan_seconds * _PAUSE_FACTOR, _LEAST_PAUSE_SECONDS), _MOST_PAUSE_SECONDS)

    async def _start(self, folder: _Folder) -> None:
        """Start a folder's collector. If that fails, the folder has none.

        uvloop lets the collector inherit the worker's work.lock. If it outlives its supervisor, the next worker
        therefore waits for its last delivery before reporting any end. A living supervisor kills it with the agent.
        """
        command, pipe = python_command("taskyard.worker.work_folder", self._options), asyncio.subprocess.PIPE
        folder.process = None
        with suppress(OSError):
            folder.process = await asyncio.create_subprocess_exec(
                *command, stdin=pipe, stdout=pipe, cwd="/", start_new_session=True
            )
            assert folder.process.stdin is not None
            folder.process.stdin.write(msgspec.json.encode(folder.charge) + b"\n")

    async def _ask(self, folder: _Folder, request: Deliver) -> Delivered:
        """Have a folder's collector make one delivery. One that has died is replaced, once."""
        for _ in range(2):
            process = folder.process
            if process and process.stdin and process.stdout and not process.stdin.is_closing():
                process.stdin.write(msgspec.json.encode(request) + b"\n")
                with suppress(ValueError, OSError):
                    answer = msgspec.json.decode(await process.stdout.readline(), type=Delivered)
                    if answer.problem:
                        log.warning("job %d: %s", request.job, answer.problem)
                    return answer
            self._kill(folder)
            await self._start(folder)
        return Delivered(problem="its files could not be delivered, since the process that does so has died")

    def _kill(self, folder: _Folder) -> None:
        if folder.process and folder.process.returncode is None:
            with suppress(ProcessLookupError):
                folder.process.kill()

    async def close(self, seconds: float) -> None:
        """End the collectors before the agent exits. What they cannot deliver in time is left for the next agent."""
        self._is_closing, folders = True, list(self._folders.values())
        for folder in folders:
            folder.woken.set()
        if tasks := [folder.task for folder in folders if folder.task]:
            await asyncio.wait(tasks, timeout=seconds)
        for folder in folders:
            if folder.task:
                folder.task.remove_done_callback(asyncio.Task.result)
                folder.task.cancel()
            self._kill(folder)


def _note(answer: Delivered, ends: list[Ended]) -> None:
    """Put a delivery's outcome into the ends that waited for it. A command whose files are missing has failed."""
    for rank, end in enumerate(ends):
        if answer.problem and end.cause is Cause.EXITED and not end.exit_code and not end.values:
            end.cause = Cause.DISK_FULL
        end.detail = "; ".join(filter(None, [end.detail, answer.problem, "" if rank else answer.remark]))
