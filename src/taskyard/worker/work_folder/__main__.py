"""A collector delivers the files that tasks write in one work folder: `python -m taskyard.worker.work_folder OPTIONS`.

The agent starts it, and it runs as the job's account. It answers each request on its standard input, and exits at the
end of that.
"""

import os
import signal
import sys
import time
from contextlib import suppress

import msgspec

from taskyard.model.errors import TaskyardError
from taskyard.model.text import printable
from taskyard.worker.host import accounts
from taskyard.worker.options import WorkerOptions, options_from
from taskyard.worker.preparation import cache, plan
from taskyard.worker.work_folder import layout
from taskyard.worker.work_folder.layout import WORK_FOLDERS
from taskyard.worker.work_folder.messages import Charge, Deliver, Delivered
from taskyard.worker.work_folder.owner_api import OwnerApi
from taskyard.worker.work_folder.scanning import Changes, Scanner
from taskyard.worker.work_folder.sending_back import SendBack
from taskyard.worker.work_folder.writing_back import WriteBack

_SAVING_FACTOR = 20  # the ledger is saved again after this many times as long as saving it took


class Collector:
    """Keeps one work folder's ledger, and delivers its changes.

    The saved ledger may lag. After a crash, the files that it lacks are delivered once more.
    """

    def __init__(self, charge: Charge, held: int, *, shared_files: bool) -> None:
        """`held` is the descriptor that keeps the folder from being deleted."""
        self._charge, self._held, self._shared_files = charge, held, shared_files
        self._folder = WORK_FOLDERS.path(charge.key)
        self._ledger = layout.read_ledger(self._folder)
        top = b"" if shared_files else charge.project.root
        self._scanner = Scanner(layout.tree_of(self._folder), top, self._ledger)
        self._save_at = 0.0  # by the monotonic clock
        self._has_failed = False  # the last delivery left files behind
        self._request: Deliver | None = None  # the latest one

    def deliver(self, request: Deliver) -> Delivered:
        """Deliver what has changed since the last time."""
        answer, began, self._request = Delivered(), time.monotonic(), request
        try:
            changes = self._scanner.scan()
            answer.scan_seconds = time.monotonic() - began
            if changes.written or changes.deleted or changes.new_folders or changes.gone_folders:
                answer.remark = self._deliver(changes, request)
                if time.monotonic() >= self._save_at:
                    self._save()
        except (OSError, TaskyardError) as error:
            cause = f"{os.fsdecode(error.filename or '')}: {error.strerror}" if isinstance(error, OSError) else error
            kept_in = os.fsdecode(layout.tree_of(self._folder) + self._charge.project.root)
            answer.problem = printable(f"its files could not be delivered ({cause}); they are still in {kept_in}")
        self._has_failed = bool(answer.problem)
        return answer

    def _deliver(self, changes: Changes, request: Deliver) -> str:
        """Take the changes to the real directory or to the server, and return any remark for the job's owner."""
        if self._shared_files:
            writing = WriteBack(self._folder, self._ledger, request.job)
            writing.deliver(changes, everything=request.everything)
            return "; ".join(writing.remarks[:3])
        api = OwnerApi(os.fsdecode(request.server), WORK_FOLDERS.path(".."))
        sending = SendBack(self._folder, self._ledger, self._charge.project, api, request.job)
        sending.deliver(changes, self._charge.patterns, everything=request.everything)
        return ""

    def _save(self) -> None:
        began = time.monotonic()
        with suppress(OSError):
            layout.write(self._folder, "ledger", self._ledger)
        self._save_at = time.monotonic() + (time.monotonic() - began) * _SAVING_FACTOR

    def close(self) -> None:
        """Delete the work folder if the real directory has all of it.

        Otherwise it stays in its cache, where a later attempt finds the checkpoints of an earlier one.
        """
        self._save()
        layout.measure_again(self._folder, self._held)
        os.close(self._held)
        if self._shared_files and not self._has_failed:
            WORK_FOLDERS.discard(self._charge.key, self._deliver_the_rest)

    def _deliver_the_rest(self) -> bool:
        """Deliver what tasks have written since the last request, and return whether that succeeded.

        There are such files if the agent died before it could ask for them.
        """
        request = self._request
        return request is not None and not self.deliver(Deliver(request.job, request.server)).problem


def main(options: WorkerOptions) -> None:
    """Serve the agent until it closes this process's input."""
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    charge = msgspec.json.decode(sys.stdin.buffer.readline(), type=Charge)
    if charge.account:
        import taskyard.transport.tls  # noqa: F401 - this Python's own files may be closed to the account

        accounts.become(charge.account)
    cache.use_root(plan.cache_root(options, charge.account))
    collector = None  # until a keeper has built the folder
    for line in sys.stdin.buffer:
        if collector is None and (held := WORK_FOLDERS.hold(charge.key)) is not None:
            collector = Collector(charge, held, shared_files=options.shared_files)
        answer = collector.deliver(msgspec.json.decode(line, type=Deliver)) if collector else Delivered()
        try:
            os.write(1, msgspec.json.encode(answer) + b"\n")
        except BrokenPipeError:  # the agent has died, and the next one asks again
            break
    if collector:
        collector.close()


if __name__ == "__main__":
    main(options_from(sys.argv[1]))
