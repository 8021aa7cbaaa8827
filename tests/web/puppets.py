"""Workers that speak the real protocol and launch nothing, so that they can have any hardware."""

import threading
import time
from contextlib import ExitStack, suppress

import msgspec
from websockets.exceptions import ConnectionClosed

from taskyard.model.addressing.spans import positions
from taskyard.model.messages import wire
from taskyard.model.messages.wire_use import CpuDemand, Sample, UseReport
from taskyard.model.protocol import WORKER_PATH
from taskyard.model.resources import Gpu, Load, Offer
from taskyard.model.states import Cause
from tests.access.peers import hello, send, websocket
from tests.rig import until

GIB = 2**30


class Puppet:
    """Its tasks start at once, and run until they are cancelled."""

    def __init__(
        self,
        client,
        name,
        *,
        cpus=8,
        gpus=0,
        shared=True,
        memory_percent=10,
        free_disk_bytes=2**40,
        started_ago_seconds=0,
    ):
        self._stack, self.running, self._age_seconds = ExitStack(), {}, started_ago_seconds
        devices = tuple(Gpu(str(n), f"GPU-{name}-{n}", 16 * GIB, "T4") for n in range(gpus))
        offer = Offer(
            name=name, host=name, capacity=name, cpus=cpus * 1000, mem_bytes=32 * GIB, gpus=devices, max_tasks=999
        )
        self._link = self._stack.enter_context(websocket(client.endpoint, WORKER_PATH))
        send(self._link, hello(name, offer=offer, load=Load(memory_percent, free_disk_bytes), shared=shared))
        self._thread = threading.Thread(target=self._obey)
        self._thread.start()
        until(lambda: name in [worker.name for worker in client.workers()], f"worker {name}")

    def _obey(self):
        with suppress(ConnectionClosed):
            for number, frame in enumerate(self._link, 1):
                order, report, now = msgspec.msgpack.decode(frame, type=wire.Order), wire.Report(number), time.time()
                if isinstance(order, wire.Assign):
                    for key in ((order.id, position) for position in positions(order.spans)):
                        self.running[key] = order.job, now - self._age_seconds
                        report.started.append(wire.Started(key, now - self._age_seconds, self._age_seconds))
                elif isinstance(order, wire.Recall) and order.stop:
                    for key in {(order.assignment, each) for each in positions(order.spans)} & self.running.keys():
                        _, began = self.running.pop(key)
                        report.ended.append(wire.Ended(key, Cause.CANCELLED, began, now, seconds=now - began))
                if report.started or report.ended:
                    send(self._link, report)

    def measure(self, figures, idle_seconds=None):
        """Report that each of its tasks uses this much."""
        samples = [
            Sample(key, job, figures, figures, idle_seconds or {}) for key, (job, _) in list(self.running.items())
        ]
        send(self._link, UseReport(str(id(self)), "all", CpuDemand(), samples))

    def close(self):
        self._stack.close()
        self._thread.join()


class Theatre:
    """Puppets on one server, which are all forgotten after a test."""

    def __init__(self, site):
        self.site, self.client, self._puppets = site, site.client, []

    def attach(self, name, client=None, **hardware):
        self._puppets.append(Puppet(client or self.client, name, **hardware))
        return self._puppets[-1]

    def submit(self, counts, **options):
        job = self.client.submit(["true"], cwd="/", **options)
        until(lambda: self.client.wait(job.id, 0).counts == counts, f"job {job} to have {counts}")
        return job

    def clear(self):
        self.client.cancel("all")
        while self._puppets:
            self._puppets.pop().close()
        until(lambda: not any(worker.state.is_attached for worker in self.client.workers()))
        for worker in self.client.workers():
            self.client.forget(worker.name)
