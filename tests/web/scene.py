"""A made-up cluster on a real server: `python -m tests.web.scene FOLDER` saves a picture of every page of it.

Its workers speak the real protocol and launch nothing, so that they can have any hardware and any past.
"""

import math
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import msgspec
from websockets.exceptions import ConnectionClosed

from taskyard.model.addressing.spans import positions
from taskyard.model.messages import wire
from taskyard.model.messages.wire_use import CpuDemand, Figures, Sample, UseReport
from taskyard.model.protocol import WORKER_PATH
from taskyard.model.reporting.reports import Level
from taskyard.model.resources import Gpu, Load, Offer
from taskyard.model.states import Cause
from taskyard.store import saving
from taskyard.store.backends.sqlite import SqliteStore
from tests.access.peers import hello, send, websocket
from tests.access.site import Site
from tests.rig import Rig, until
from tests.web.browsing import Web, chromium, new_tab

GIB = 2**30
EMPTY = {"overview": "/", "jobs": "/jobs", "usage": "/usage"}
BUSY = EMPTY | {
    "waiting-line": "/waiting",
    "training": "/jobs/4",
    "sweep": "/jobs/3",
    "failed-task": "/jobs/3.16",
    "failed-job": "/jobs/2",
    "waiting": "/jobs/8",
    "too-big": "/jobs/9",
    "million": "/jobs/10",
    "no-match": "/jobs?q=nothing",
    "question": "/jobs/3/retry",
}
LOOKS = {"wide": {"width": 1280, "height": 800}, "narrow": {"width": 375, "height": 740}}
_GPU_PERCENT = {4: 97, 5: 64, 6: 12, 7: 0}  # by job
_TRAINING = "".join(f"epoch {n:2}  loss {2.4 / n**0.6:.4f}  accuracy {1 - 0.6 / n**0.5:.3f}\n" for n in range(1, 31))


class Scene:
    def __init__(self, stack, folder):
        self._stack, self._links = stack, {}
        self.rig = stack.enter_context(closing(Rig(folder)))
        self.site = stack.enter_context(closing(Site(self.rig)))

    def start(self, *, with_a_past):
        if with_a_past:
            self.rig.home.create()
            with closing(SqliteStore(self.rig.home.store)) as store:
                now = int(time.time() // 60)
                saving.commit(store, saving.Batch(levels={now - ago: _level(ago) for ago in range(1440)}), time.time())
        self.site.start(unreachable_after="1h", lost_after="2h")
        self.ada = self.site.user("ada", "admin")
        self.web = Web(self.ada)

    def fill(self):
        client, ada, ben, cleo = self.site.client, self.ada, self.site.user("ben"), self.site.user("cleo")
        client.config({"queues.vision.weight": 2, "queues.speech.weight": 1, "queues.speech.max_gpus": 6})
        self._attach("box-1", 64, 512, 4, "A100", 80)
        self._attach("box-2", 64, 512, 4, "A100", 80)
        self._attach("box-3", 32, 128, 4, "RTX 4090", 24, labels={"disk": "ssd"})

        def submit(user, command, counts, **options):
            job = user.client.submit(command.split(), cwd="/data/project", **options)
            until(lambda: client.wait(job.id, 0).counts == counts, f"{command} to have {counts}")

        submit(ben, "python prepare.py", {"succeeded": 1}, name="prepare-data", mem="8G", time="2h")
        submit(ada, "python fit.py --batch 512", {"failed": 1}, name="fit-large", mem="16G", gpus=1, queue="vision")
        clips = [f"clips/day-{n // 20:02}/take-{n % 20:02}.wav" for n in range(300)]
        counts = {"running": 24, "waiting": 96, "failed": 5, "succeeded": 175}
        sweep = {"each": clips, "cpus": 2, "mem": "6G", "max_running": 24, "queue": "speech", "time": "30m"}
        submit(cleo, "python transcribe.py {}", counts, name="transcribe", **sweep)
        gpu_job = {"cpus": 16, "mem": "120G", "time": "8h", "queue": "vision"}
        submit(ada, "python train.py --lr 3e-4", {"running": 1}, name="train-base", gpus=4, on=["box-1"], **gpu_job)
        submit(ben, "python tune.py", {"running": 1}, name="fine-tune", gpus=2, on=["box-2"], **gpu_job)
        submit(cleo, "python serve.py", {"running": 1}, name="demo", gpus=0.5, on=["box-3"], queue="speech")
        submit(ben, "python evaluate.py", {"running": 1}, name="evaluate", gpus=1, on=["box-2"], time="2h")
        submit(ben, "python train.py --wide", {"waiting": 1}, name="train-wide", gpus=4, gpu_mem="40G", **gpu_job)
        submit(cleo, "python train.py", {"waiting": 1}, name="train-huge", gpus=8)
        submit(ada, "python render.py {}", {"held": 1_000_000}, name="render-tiles", array="1-1000000", hold=True)

    def break_down(self):
        self.site.client.config({"pools.spare.provider": "local"})
        self.site.client.drain("box-3")
        for user in ("ben", "cleo"):
            self._attach(f"{user}@desk", 16, 64, 2, "RTX 4090", 24, host="desk")
        self.site.client.drain("ben@desk")
        self._links["box-2"].close()
        until(lambda: self.rig.worker("box-2").state == "unreachable")

    def _attach(self, name, cpus, mem_gib, gpu_count, model, gpu_gib, host=None, **more):
        host = host or name
        gpus = tuple(Gpu(str(n), f"GPU-{host}-{n}", gpu_gib * GIB, model) for n in range(gpu_count))
        room = {"cpus": cpus * 1000, "mem_bytes": mem_gib * GIB, "gpus": gpus, "max_tasks": 100}
        load = Load(40, 2**40, {gpu.uuid: 0 for gpu in gpus})
        link = self._links[name] = self._stack.enter_context(websocket(self.ada.client.endpoint, WORKER_PATH))
        send(
            link, hello(name, offer=Offer(name=name, host=host, capacity=host, **room, **more), load=load, shared=True)
        )
        (thread := threading.Thread(target=_work, args=[link, gpus, load])).start()
        self._stack.callback(thread.join)
        self._stack.callback(link.close)
        until(lambda: name in [worker.name for worker in self.site.client.workers()])


def _level(minutes_ago):
    wave = math.cos(minutes_ago / 50) + math.sin(minutes_ago / 13) / 3
    gpus = round(6 + 3 * wave)
    return Level(62 + 28 * wave, (370 + 130 * wave) * GIB, gpus, 4 * gpus, max(98 - minutes_ago % 170 // 2 * 2, 0))


def _work(link, gpus, load):
    running = []
    with suppress(ConnectionClosed):
        for number, frame in enumerate(link, 1):
            if isinstance(order := msgspec.msgpack.decode(frame, type=wire.Order), wire.Assign):
                report = wire.Report(number, load=load)
                for position in positions(order.spans):
                    _act(report, order, position)
                for gpu in gpus if order.job > 2 else ():
                    load.gpu_used_bytes[gpu.uuid] += (gpu.id in order.gpus) * gpu.mem_bytes * (11 - order.job) // 10
                    if gpu.id in order.gpus:
                        load.gpu_percent[gpu.uuid] = _GPU_PERCENT[order.job]
                send(link, report)
                running += [_sample(order, each.key) for each in report.started]
                send(link, UseReport(gpus[0].uuid, "all", CpuDemand(), running))


def _sample(order, key):
    """What a running task uses. The GPU of the seventh job is idle."""
    percent = _GPU_PERCENT[order.job] if order.gpus else None
    gpu_bytes = len(order.gpus) * (11 - order.job) * 2 * GIB if order.gpus else None
    figures = Figures(
        order.cpus / 1000 * (0.9 if percent != 0 else 0.02), order.mem_bytes // 3 or GIB, percent, gpu_bytes
    )
    return Sample(key, order.job, figures, figures, dict.fromkeys(order.gpus, 1500.0) if percent == 0 else {})


def _act(report, order, position):
    """The first jobs, and the first tasks of the third, ran a while ago. The rest still run."""
    key, now = (order.id, position), time.time()
    seconds = 240 + position * 37 % 170 if order.job == 3 else 1500
    began = now - (2700 - position // 24 * 300 - position * 53 % 90 if order.job == 3 else 9000 - 700 * order.job)
    fails = order.job == 2 or (order.job == 3 and position % 37 == 16)
    if order.job > 3 or position >= 180:
        report.started.append(wire.Started(key, began, now - began))
        report.output += [wire.Output(key, wire.STDOUT, 0, _TRAINING.encode())] * (order.job > 3)
        return
    stream, text = (wire.STDERR, b"ValueError: the file ends early\n") if fails else (wire.STDOUT, b"wrote 1 file\n")
    report.output.append(wire.Output(key, stream, 0, text))
    end = wire.Ended(key, Cause.EXITED, began, began + seconds, int(fails), seconds=seconds, output_bytes=(1, 1))
    end.cpu_seconds, end.peak_mem_bytes = seconds * order.cpus / 1000 * 0.29 * order.job, order.mem_bytes // 5
    if order.job == 2:
        end.cause, end.exit_code, end.peak_mem_bytes = Cause.MEMORY_LIMIT, 137, order.mem_bytes
        end.detail = "it used more than its --mem of 16G"
    report.ended.append(end)


@contextmanager
def staged(folder, *, with_a_past=True):
    with ExitStack() as stack:
        (scene := Scene(stack, folder)).start(with_a_past=with_a_past)
        yield scene


def _shoot(browser, scene, pages, folder):
    for size, viewport in LOOKS.items():
        for scheme in ("light", "dark"):
            with new_tab(browser, viewport=viewport, color_scheme=scheme) as tab:
                tab.goto(scene.web.origin)
                tab.screenshot(path=folder.parent / f"login-{size}-{scheme}.png")
                tab.goto(scene.web.link)
                for name, path in pages.items():
                    tab.goto(scene.web.origin + path)
                    tab.screenshot(path=folder / f"{name}-{size}-{scheme}.png", full_page=True)


def main(folder):
    with chromium() as browser:
        with tempfile.TemporaryDirectory() as place, staged(place, with_a_past=False) as scene:
            _shoot(browser, scene, EMPTY | {"missing": "/jobs/1"}, folder / "empty")
        with tempfile.TemporaryDirectory() as place, staged(place) as scene:
            scene.fill()
            _shoot(browser, scene, BUSY, folder / "busy")
            with new_tab(browser, viewport={"width": 1200, "height": 750}) as tab:
                tab.goto(scene.web.link)
                tab.screenshot(path=folder / "overview.png")
            scene.break_down()
            _shoot(browser, scene, {"overview": "/", "waiting": "/jobs/8"}, folder / "failing")
            with new_tab(browser, viewport=LOOKS["wide"]) as tab:
                tab.goto(f"{scene.web.link}&next=/jobs/3")
                tab.get_by_role("button", name="Cancel").click()
                tab.get_by_role("dialog").wait_for()
                scene.rig.cli("server", "stop")
                tab.locator("#stale").wait_for()
                tab.screenshot(path=folder / "failing/dialog.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
