"""The worker that a local server keeps beside it. It has a session of its own, and outlives the server."""

import logging
import os
import signal
import subprocess
import time
from contextlib import suppress

from taskyard.core.scheduler import Scheduler
from taskyard.model.back_off import BackOff
from taskyard.system.home import Home, ServerOptions, lock_holder, private
from taskyard.worker.options import WorkerOptions

log = logging.getLogger("taskyard")
_BACK_OFF = BackOff(first_seconds=1.0, longest_seconds=60.0)


class AutomaticWorker:
    """Starts the automatic worker, starts it again when it exits, and drains it while there is a pool."""

    def __init__(self, home: Home, options: ServerOptions) -> None:
        self._home, self._options = home, options
        self._process: subprocess.Popen[bytes] | None = None  # the last that this server started
        self._next_start_at = 0.0  # on the monotonic clock
        self._failures = 0  # how often in a row it has exited with an error
        self.is_barred = False  # no worker may run here while there is a pool, since this may be a login node
        self._dismissed_pid: int | None = None  # the pid of the worker that was last told to drain
        self._was_barred = False  # it has been barred, and no new worker has started since

    def is_ready(self, scheduler: Scheduler) -> bool:
        """Whether the automatic worker is attached, or none is wanted."""
        pid = lock_holder(self._home.automatic_worker_lock)
        attached = any(offer.pid == pid for offer in scheduler.workers.connected_offers())
        return attached or not self._options.worker or bool(scheduler.settings.pools)

    def tend(self) -> None:
        """Start the worker if it is wanted and not running, or drain it if it is barred. This runs every second."""
        is_running = self._process is not None and self._process.poll() is None  # which reaps one that has exited
        if self.is_barred:
            self._was_barred = True
            if (pid := lock_holder(self._home.automatic_worker_lock)) and pid != self._dismissed_pid:
                log.info("draining the automatic worker, since there is a pool")
                self._dismissed_pid = pid
                self.dismiss()
            return
        if not self._options.worker or is_running:
            return
        pid = lock_holder(self._home.automatic_worker_lock)
        if pid and pid != self._dismissed_pid:
            self._was_barred = False
        # Under systemd, the unit is started here only if it ended because of a pool. Otherwise systemd restarts it, or
        # its owner has stopped it on purpose.
        if pid or lock_holder(self._home.stop_lock) or (self._options.systemd and not self._was_barred):
            return
        if time.monotonic() < self._next_start_at:
            return
        if self._process is not None and self._process.returncode > 0:
            self._next_start_at = time.monotonic() + _BACK_OFF.seconds(self._failures)
            self._failures += 1
        else:
            self._failures = 0
        log.info("starting the automatic worker")
        command = WorkerOptions(home=self._home.path, socket=self._home.socket, automatic=True).supervisor_command()
        if self._options.systemd:
            from taskyard.client.daemon.systemd import unit_name  # not before, since it brings the whole client along

            command = ["systemctl", "--user", "start", unit_name(self._home, "worker")]
        with open(self._home.automatic_worker_log, "ab", opener=private) as output:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd="/", start_new_session=True
            )

    def dismiss(self) -> None:
        """Tell the worker to finish what it runs, and then to exit."""
        if pid := lock_holder(self._home.automatic_worker_lock):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR1)
        elif self._process and self._process.poll() is None:
            self._process.kill()  # it has not come as far as its lock, so it has started nothing
