"""`python -m tests.soak.user SEED`: one user, who submits work at a steady pace until stdin ends.

All that was asked, acknowledged and received goes into the file orders/USER, for the audit.
"""

import concurrent.futures
import itertools
import os
import random
import subprocess
import sys
import threading
import time
from contextlib import suppress

import msgspec

import taskyard
from taskyard.model.errors import Unavailable
from taskyard.system.home import account_name
from tests.soak import work

_PAUSE_SECONDS = 3.0  # at most, between the orders of one thread
_LARGE_BYTES = 100_000  # a value of this size travels as a file
_KINDS_OF_CALLS = ["map", "submit", "context", "detached", "futures", "resumed", "submit", "context"]


class Order(msgspec.Struct, kw_only=True):
    """One line before it is submitted, and another each time that more is known."""

    tag: str
    kind: str
    size: int
    rerun: str
    seconds: float = 0
    lines: int = 0
    daemon: bool = False
    failures: int = 0  # how many attempts of each task fail on purpose
    retries: int = 0
    after: int | None = None
    cancelled: bool = False
    job: int | None = None  # once the server has acknowledged it
    first_run: int | None = None  # the job that a resumed order joins
    received: list[int] = []  # the tasks whose right result came back
    wrong: list[str] = []


class User:
    def __init__(self, seed):
        self.name, self.seed, self.client = account_name(), seed, taskyard.Client()
        self.enough = threading.Event()
        self._book = os.open(f"orders/{self.name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._numbers = itertools.count()

    def note(self, order):
        os.write(self._book, msgspec.json.encode(order) + b"\n")

    def orders(self, thread, kinds):
        """Each kind in turn. An order is noted again when the next is asked for."""
        dice = random.Random(f"{self.seed} {self.name} {thread}")
        for kind in itertools.cycle(dice.sample(kinds, len(kinds))):
            if self.enough.wait(dice.uniform(0, _PAUSE_SECONDS)):
                return
            many = 200 if kind in ("map", "submit") else 30
            size, seconds = dice.choice([(many, 0), (many, 0.01), (6, 0.3), (2, 2), (1, 5)])
            failures, retries = dice.choice([(0, 0)] * 6 + [(0, 1), (1, 1), (1, 0)]) if size < 10 else (0, 0)
            order = Order(
                tag=f"{self.name}-{next(self._numbers)}",
                kind=kind,
                size=1 if kind == "run" else dice.randint(1, size),
                rerun=dice.choice(["never", "if-dead", "if-dead", "always"]),
                seconds=seconds,
                lines=dice.choice([0, 10, 5000]) if size < 10 else 0,
                daemon=size < 10 and dice.random() < 0.3,
                failures=failures,
                retries=retries,
            )
            self.note(order)
            yield order
            self.note(order)

    def commands(self, thread):
        earlier = None
        for order in self.orders(thread, ["array", "array", "after", "array", "after", "cancel", "array", "run"]):
            if order.kind == "run":
                self._run(order)
                continue
            order.after = earlier and earlier.id if order.kind == "after" else None
            options = _options(order) | {"array": range(order.size), "key": order.tag, "after": order.after}
            job = _until_answered(self.client.submit, shell=work.script(order), **options)
            order.job = job.id
            self.note(order)
            if order.kind == "cancel":
                time.sleep(order.seconds / 2)
                order.cancelled = True
                _until_answered(job.cancel)
            if earlier:
                _until_answered(earlier.wait)
            earlier = job

    def _run(self, order):
        options = [f"--{name}={value}" for name, value in _options(order).items()]
        command = [sys.executable, "-m", "taskyard", "run", *options, "--shell", work.script(order)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode == 0:
            _judge(order, 0, done.stdout.endswith(work.output(order, 0)))
        elif b"Traceback" in done.stderr:
            order.wrong.append(done.stderr.decode())

    def calls(self, thread):
        with self._executor() as lasting:  # its jobs stay open for the whole run
            for order in self.orders(thread, _KINDS_OF_CALLS):
                payload = order.tag.encode().ljust(_LARGE_BYTES if order.lines > 10 else 0)
                held = work.model(self.name) if order.kind == "context" else "held"
                rows = [(order.tag, n, order.seconds, order.failures, payload, held) for n in range(order.size)]
                wanted = payload[::-1], self.name if order.kind == "context" else "held"
                with suppress(
                    taskyard.CallFailed, work.Intended, Unavailable, OSError
                ):  # the audit asks the server why
                    for number, value in self._values(order, rows, lasting):
                        _judge(order, number, value == (order.tag, number, *wanted))

    def _executor(self, **options):
        """It does not echo, or the log would have the tracebacks of attempts that fail on purpose and are retried."""
        return taskyard.Executor(client=self.client, echo=False, **options)

    def _values(self, order, rows, lasting):
        if order.kind in ("submit", "context"):
            pool = lasting.options(rerun=order.rerun, retries=order.retries)
            futures = [pool.submit(work.call, *row) for row in rows]
            concurrent.futures.wait(futures)
            yield from ((n, future.result()) for n, future in enumerate(futures) if not future.exception())
        elif order.kind in ("futures", "resumed"):
            resume = order.tag if order.kind == "resumed" else None
            if resume:  # a first run gets halfway, and leaves its calls running or waiting
                first = self._executor(resume=resume, **_options(order))
                _submit_tree(first, rows[: len(rows) // 2 + 1])
                order.first_run = next(iter(first.jobs), None)
                first.shutdown(wait=False)
            with self._executor(resume=resume, **_options(order)) as pool:
                futures = _submit_tree(pool, rows)
            yield from (
                (n, each.result()) for n, each in enumerate(futures) if not (each.cancelled() or each.exception())
            )
        elif order.kind == "map":
            with self._executor(**_options(order)) as pool:
                yield from enumerate(pool.map(work.call, *zip(*rows, strict=True)))
        else:
            pool = self._executor(detach=True, **_options(order))
            pool.map(work.call, *zip(*rows, strict=True))
            order.job = next(iter(pool.jobs), None)
            self.note(order)
            pool.shutdown(wait=False)
            yield from enumerate(self.client.job(order.job).results() if order.job else ())


def _submit_tree(pool, rows):
    futures = []
    for number, row in enumerate(rows):
        futures.append(pool.submit(work.call_after, futures[work.parent_of(number)] if number else None, *row))
    return futures


def _options(order):
    return {"name": order.tag, "rerun": order.rerun, "retries": order.retries}


def _judge(order, number, is_right):
    if is_right:
        order.received.append(number)
    else:
        order.wrong.append(f"task {number} gave its user a wrong result")


def _until_answered(request, **options):
    while True:
        with suppress(Unavailable):
            return request(**options)
        time.sleep(0.5)


if __name__ == "__main__":
    os.umask(0)  # tasks inherit it, and those on the shared worker write marks under another account
    user = User(sys.argv[1])
    threads = [threading.Thread(target=each, args=[n]) for n, each in enumerate([user.commands, user.calls] * 2)]
    for thread in threads:
        thread.start()
    sys.stdin.read()
    user.enough.set()
    for thread in threads:
        thread.join()
