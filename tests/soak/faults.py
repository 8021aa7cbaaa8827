"""What the soak does to its cluster. Each fault returns once it has healed, and is noted for the audit."""

import random
import signal
import threading
import time
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from tests.soak.cluster import PATIENT, eventually
from tests.soak.work import now

_PAUSE_SECONDS = 5.0  # at most, between the faults of one series


class Blow(NamedTuple):
    kind: str
    began: float
    healed: float
    worker: str | None
    pids: frozenset[int]  # the processes that it killed


class Faults:
    """Three series run side by side: at the servers, at the workers, and at the cables and the workers' disks."""

    def __init__(self, cluster, seed):
        self._cluster, self._seed = cluster, seed
        self.blows = []
        self.abandoned = threading.Event()
        self.servers_whole = threading.Lock()  # whoever holds it finds the first server leading

    def deal(self, faults, deadline):
        """In shuffled rounds, until the deadline. The first round is always played out, however slow the machine."""
        dice, dealt = random.Random(f"{self._seed} {[fault.__name__ for fault in faults]}"), 0
        while True:
            for fault in dice.sample(faults, len(faults)):
                pause = dice.uniform(0.5, _PAUSE_SECONDS)
                if dealt >= len(faults) and now() + pause > deadline:
                    self.abandoned.wait(deadline - now())
                    return
                if self.abandoned.wait(pause):
                    return
                fault(random.Random(dice.random()))
                dealt += 1

    @contextmanager
    def _noting(self, kind, worker=None, victims=()):
        began = now()
        yield
        self.blows.append(Blow(kind, began, now(), worker and worker.name, frozenset(each.pid for each in victims)))

    def kill_server(self, dice):
        with self._noting("server killed"):
            server = self._cluster.leader()
            server.process.kill()
            server.process.wait()
            time.sleep(dice.uniform(0, 2))
            server.start()

    def freeze_leader(self, dice):
        with self._noting("leader frozen"), self.servers_whole:
            first, second = self._cluster.servers
            self.hand_lead_to(first)
            self.hand_lead_to(second, at_once=False)
            time.sleep(dice.uniform(0.5, 2))
            self.hand_lead_to(first)

    def crash_database(self, dice):
        with self._noting("database crashed"), self.servers_whole:
            self._cluster.postgresql.crash()
            time.sleep(dice.uniform(0, 2))
            self._cluster.postgresql.start()
            self.hand_lead_to(self._cluster.servers[0])

    def hand_lead_to(self, server, at_once=True):
        cluster = self._cluster
        if (leader := cluster.leader()) is server:
            return
        leader.process.send_signal(signal.SIGSTOP)
        if at_once:
            holder = "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory' AND granted"
            cluster.postgresql.ask(holder)
        eventually(lambda: server.status().leader, f"{server.name} to take over")
        leader.process.send_signal(signal.SIGCONT)
        eventually(lambda: not leader.status().leader, f"{leader.name} to stand by")

    def fill_servers_disk(self, dice):
        with self._noting("server's disk filled"), self.servers_whole:
            _keep_full(self._cluster.disk, dice)

    def kill_agent(self, dice):
        worker = dice.choice(self._cluster.workers[1:])
        self._kill_worker("agent killed", worker, worker.family("agent"))

    def kill_supervisor(self, dice):
        worker = dice.choice(self._cluster.workers[1:])
        self._kill_worker("supervisor killed", worker, [psutil.Process(worker.process.pid)])

    def kill_all_but_tasks(self, dice):
        worker = dice.choice(self._cluster.workers[1:])
        victims = [psutil.Process(worker.process.pid), *worker.family("agent"), *worker.keepers()]
        _send(victims, signal.SIGSTOP)  # so that none can clear up after another
        self._kill_worker("whole worker killed", worker, victims)

    def _kill_worker(self, kind, worker, victims):
        with self._noting(kind, worker, victims):
            _send(victims, signal.SIGKILL)
            if victims[0].pid == worker.process.pid:
                worker.process.wait()
                worker.start()
            eventually(lambda: worker.is_back(victims), f"a new agent of {worker.name} to attach")

    def kill_keeper(self, dice):
        self._kill_one("keeper killed", dice, lambda worker: [each for each in worker.keepers() if _is_busy(each)])

    def kill_runner(self, dice):
        self._kill_one("runner killed", dice, lambda worker: worker.family("runner"))

    def _kill_one(self, kind, dice, candidates):
        def find():
            return [(worker, each) for worker in self._cluster.workers for each in candidates(worker)]

        worker, victim = dice.choice(eventually(find, f"a chance to have a {kind}"))
        with self._noting(kind, worker, [victim]):
            _send([victim], signal.SIGKILL)

    def cut_cable(self, dice):
        cable = dice.choice(list(self._cluster.cables.values()))
        with self._noting("link cut"):
            cable.cut()
            time.sleep(dice.uniform(0.5, 4))
            cable.mend()

    def lose_workers(self, dice):
        """While the server is this impatient, a busy machine can make it give up on any worker."""
        cluster, machine = self._cluster, dice.choice(self._cluster.workers).machine
        with self._noting("link cut until lost"):
            cluster.cables[machine].cut()
            eventually(lambda: cluster.client.config(unreachable_after="2s", lost_after="3s"), "the settings")
            time.sleep(5)
            eventually(lambda: cluster.client.config(PATIENT), "the settings")
            cluster.cables[machine].mend()
            cluster.await_workers()

    def fill_workers_disk(self, dice):
        worker = dice.choice(self._cluster.workers)
        with self._noting("worker's disk filled", worker):
            _keep_full(worker.disk, dice)


def _keep_full(disk, dice):
    for _ in range(dice.randint(10, 40)):
        disk.fill()
        time.sleep(0.1)
    disk.free()


def _send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _is_busy(keeper):
    with suppress(psutil.NoSuchProcess):
        return keeper.children()
    return False
