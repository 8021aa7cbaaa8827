"""Cut the guest's power while it is busy with jobs, and audit the store after each boot."""

import json
import random
import time

from tests.vm import services
from tests.vm.audit import Promises, audit, missing_jobs

_LEAST_EVENTS, _MOST_EVENTS = 25, 50  # acknowledgements and successes before a cut

# eatmydata turns fsync and its relatives into calls that do nothing.
_STOP_SYNCING = """
set -e
cd .config/systemd/user
mkdir taskyard-server-guest.service.d
printf '[Service]\\nEnvironment=LD_PRELOAD=libeatmydata.so\\n' >taskyard-server-guest.service.d/no-sync.conf
systemctl --user daemon-reload
taskyard server restart
sync
"""


class PowerCuts:
    def __init__(self, machine, seed):
        self._machine, self._random = machine, random.Random(seed)
        self._promises = Promises()
        self._round = 0

    def cut_and_audit(self):
        """Return a summary of the store after the cut."""
        jobs = self._cut_under_load()
        problems = audit(self._promises, jobs)
        assert not problems, "\n".join(problems)
        services.wait_for_workers(self._machine)
        services.check_logs(self._machine)
        tasks, reruns = sum(len(job["outputs"]) for job in jobs), sum(job["reruns"] for job in jobs)
        return (
            f"all {len(self._promises.names)} acknowledged jobs and {tasks} outputs are whole; {reruns} tasks ran again"
        )

    def cut_without_syncing(self):
        """Show that this test can fail: a server that does not sync must lose acknowledged jobs. It ruins the store."""
        self._machine.run("alice", _STOP_SYNCING, login=True)
        missing = missing_jobs(self._promises, self._cut_under_load())
        assert missing, "the audit finds no job missing, although the server never synced"
        return f"the audit finds {len(missing)} acknowledged jobs missing, as it should"

    def _cut_under_load(self):
        """Return the server's jobs after the next boot."""
        self._round += 1
        # Every other cut comes straight after an answer, which is when a missing sync is most likely to show.
        last_event = self._random.randint(_LEAST_EVENTS, _MOST_EVENTS)
        delay_seconds = 0 if self._round % 2 else self._random.random()
        events = []
        for line in self._machine.lines("alice", f"python3 /usr/local/guest/load.py {self._round}"):
            if line.startswith("{"):
                events.append(line)
                self._promises.note(json.loads(line))
                if len(events) == last_event:
                    time.sleep(delay_seconds)
                    self._machine.cut_power()
        self._machine.boot()
        unsynced = self._machine.run("alice", f"cat unsynced-{self._round} 2>/dev/null || true")
        assert events[-1] not in unsynced, "the cut has not lost a write that was never synced"
        return [
            json.loads(line) for line in self._machine.run("alice", "python3 /usr/local/guest/report.py").splitlines()
        ]
