"""A collector delivers the files that tasks write in one work folder: `python -m taskyard.worker.work_folder OPTIONS`.

The agent starts it, and it runs as the job's account. It answers each request on its standard input, and exits at the
end of that.
"""

import os
import signal
import sys
import time

import msgspec

from taskyard.model.errors import TaskyardError
from taskyard.model.text import printable
from taskyard.worker.host import accounts
from taskyard.worker.options import WorkerOptions, options_from
from taskyard.worker.preparation import cache, plan
from taskyard.worker.work_folder import layout, scanning
from taskyard.worker.work_folder.layout import WORK_FOLDERS, Ledger
from taskyard.worker.work_folder.messages import Charge, Deliver, Delivered
from taskyard.worker.work_folder.owner_api import OwnerApi
from taskyard.worker.work_folder.sending_back import SendBack
from taskyard.worker.work_folder.writing_back import WriteBack


class Collector:
    """Keeps one work folder's ledger, and delivers its changes."""

    def __init__(self, charge: Charge, *, shared_files: bool) -> None:
        self._charge, self._shared_files = charge, shared_files
        self._folder = WORK_FOLDERS.path(charge.key)
        self._held: int | None = None  # keeps the folder from being deleted; None until it has been built
        self._ledger = Ledger("", {}, set())
        self._has_failed = False  # the last delivery left files behind

    def deliver(self, request: Deliver) -> Delivered:
        """Deliver what has changed since the last time."""
        answer = Delivered()
        try:
            if self._held is None and (held := WORK_FOLDERS.hold(self._charge.key)) is not None:
                self._held, self._ledger = held, layout.read_ledger(self._folder)
            if self._held is not None:
                self._deliver(request, answer)
        except (OSError, TaskyardError) as error:
            cause = f"{os.fsdecode(error.filename or '')}: {error.strerror}" if isinstance(error, OSError) else error
            kept_in = os.fsdecode(layout.tree_of(self._folder) + self._charge.project.root)
            answer.problem = printable(f"its files could not be delivered ({cause}); they are still in {kept_in}")
        self._has_failed = bool(answer.problem)
        return answer

    def _deliver(self, request: Deliver, answer: Delivered) -> None:
        charge, ledger, began = self._charge, self._ledger, time.monotonic()
        changes = scanning.scan(
            layout.tree_of(self._folder), b"" if self._shared_files else charge.project.root, ledger
        )
        answer.scan_seconds = time.monotonic() - began
        if not (changes.written or changes.deleted or changes.folders != ledger.folders):
            return
        try:
            if self._shared_files:
                delivery = WriteBack(self._folder, ledger, request.job)
                delivery.deliver(changes, everything=request.everything)
                answer.remark = "; ".join(delivery.remarks[:3])
            else:
                api = OwnerApi(os.fsdecode(request.server), WORK_FOLDERS.path(".."))
                sending = SendBack(self._folder, ledger, charge.project, api, request.job)
                sending.deliver(changes, charge.patterns, everything=request.everything)
        finally:
            layout.write(self._folder, "ledger", ledger)

    def close(self) -> None:
        """Delete the work folder if the real directory has all of it.

        Otherwise it stays in its cache, where a later attempt finds the checkpoints of an earlier one.
        """
        if self._held is not None:
            layout.measure_again(self._folder, self._held)
            os.close(self._held)
            if self._shared_files and not self._has_failed:
                WORK_FOLDERS.discard(self._charge.key)


def main(options: WorkerOptions) -> None:
    """Serve the agent until it closes this process's input."""
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    charge = msgspec.json.decode(sys.stdin.buffer.readline(), type=Charge)
    if charge.account:
        import taskyard.transport.tls  # noqa: F401 - this Python's own files may be closed to the account

        accounts.become(charge.account)
    cache.use_root(plan.cache_root(options, charge.account))
    collector = Collector(charge, shared_files=options.shared_files)
    for line in sys.stdin.buffer:
        answer = collector.deliver(msgspec.json.decode(line, type=Deliver))
        os.write(1, msgspec.json.encode(answer) + b"\n")
    collector.close()


if __name__ == "__main__":
    main(options_from(sys.argv[1]))
