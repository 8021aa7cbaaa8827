"""One soak, on one store."""

import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress

from taskyard.model.states import UNFINISHED
from tests.rig import until
from tests.soak.audit import Audit
from tests.soak.cluster import Cluster, eventually, role_of
from tests.soak.faults import Faults
from tests.soak.gauges import Gauge
from tests.soak.work import now

_KILLING_SHARE = 0.4  # of the time. In the rest no server is killed, so that their growth can be measured


class Soak:
    def __init__(self, store, seed, seconds, folder):
        self._store, self._seed, self._seconds, self._folder = store, seed, seconds, folder
        self.report, self.problems = [], []
        self._gauges = []

    def run(self):
        with ExitStack() as stack:
            self._cluster = cluster = Cluster(stack, self._store, self._folder, self._seconds)
            self._faults = Faults(cluster, self._seed)
            cluster.upgrade()
            cluster.let_users_in(self._seed)
            self._storm()
            self._check(self._settle)
            audit = Audit(cluster.client, cluster.common, self._faults.blows).run()
            self.problems += audit.problems
            self.report += [_tally(Counter(blow.kind for blow in self._faults.blows)), _tally(audit.counts)]
            self._check(self._judge_gauges)
            self._check(self._shut_down)
        logs = [path.name for path in self._folder.glob("*.log") if "Traceback" in path.read_text()]
        self.problems += [f"{name} has a traceback" for name in logs]

    def _check(self, step):
        """What it waited for in vain is a problem, and the other checks may say why."""
        try:
            step()
        except AssertionError as error:
            self.problems.append(str(error))

    def _storm(self):
        faults, deadline = self._faults, now() + self._seconds
        kills = [faults.kill_agent, faults.kill_supervisor, faults.kill_all_but_tasks]
        kills += [faults.kill_keeper, faults.kill_runner] * 2
        cuts = [faults.cut_cable, faults.cut_cable, faults.lose_workers, faults.fill_workers_disk]
        with ThreadPoolExecutor(3) as threads:
            series = [threads.submit(faults.deal, each, deadline) for each in (kills, cuts)]
            series.append(threads.submit(self._strike_servers, deadline))
            try:
                while (state := wait(series, 0.5)).not_done and not any(each.exception() for each in state.done):
                    self._sample()
            finally:
                faults.abandoned.set()
        for each in series:
            self._check(each.result)
        self._storm_ended = not self.problems

    def _strike_servers(self, deadline):
        faults, cluster = self._faults, self._cluster
        others = [faults.fill_servers_disk, *([faults.freeze_leader, faults.crash_database] * bool(cluster.postgresql))]
        faults.deal([faults.kill_server], deadline - self._seconds * (1 - _KILLING_SHARE))
        for server in reversed(cluster.servers):  # a standby grows once, when it first leads
            faults.hand_lead_to(server)
        (agent,) = cluster.steady.family("agent")
        pids = {server.name: server.process.pid for server in cluster.servers}
        pids |= {"supervisor": cluster.steady.process.pid, "agent": agent.pid}
        pids |= {f"{name}'s client": process.pid for name, process in cluster.users.items()}
        self._gauges = [Gauge(name, pid) for name, pid in pids.items()]
        faults.deal(others, deadline)

    def _sample(self, but=()):
        if self._faults.servers_whole.acquire(blocking=False):
            try:
                for gauge in self._gauges[: len(self._gauges) - len(but)]:
                    gauge.sample()
            finally:
                self._faults.servers_whole.release()

    def _settle(self):
        cluster, client = self._cluster, self._cluster.client
        for user in cluster.users.values():
            user.stdin.close()
        for name, user in cluster.users.items():
            eventually(lambda user=user: user.poll() is not None, f"{name} to get all results")
            assert user.returncode == 0, f"{name}'s program exited with {user.returncode}"
        eventually(lambda: all(job.state not in UNFINISHED for job in client.jobs()), "all jobs to end")
        eventually(lambda: not any(each.cpus_used or each.mem_used for each in client.workers()), "all room to be free")
        for worker in cluster.workers:
            eventually(lambda worker=worker: not worker.family("runner"), f"the runners of {worker.name} to end")
            eventually(
                lambda worker=worker: not worker.family("work_folder"), f"the collectors of {worker.name} to end"
            )
            with suppress(AssertionError):
                until(lambda worker=worker: not any((worker.folder / "spool").iterdir()))
            self.problems += [
                f"{path} is left, of {path.stat().st_size} bytes" for path in worker.folder.glob("spool/*")
            ]
        servers = {server.process.pid for server in cluster.servers}
        left = [each for each in cluster.processes() if role_of(each) == "other" and each.pid not in servers]
        self.problems += [f"a task has left {each} behind: {each.cmdline()}" for each in left]
        self._sample(but=cluster.users)

    def _judge_gauges(self):
        assert self._gauges and self._storm_ended, "memory and descriptors were not judged"
        for line, is_flat in (gauge.judge(self._seconds) for gauge in self._gauges):
            self.report.append(line)
            self.problems += [] if is_flat else [f"not flat: {line}"]

    def _shut_down(self):
        cluster = self._cluster
        for group in (cluster.workers, cluster.servers[::-1]):
            for each in group:
                assert each.process.poll() is None, f"{each.name} has exited by itself"
                each.process.send_signal(signal.SIGTERM)
            for each in group:
                eventually(lambda each=each: each.process.poll() is not None, f"{each.name} to stop")
        self.problems += [f"{each} is left after all was stopped" for each in cluster.processes()]


def _tally(counts):
    return ", ".join(f"{name}: {count:,}" for name, count in sorted(counts.items()))
