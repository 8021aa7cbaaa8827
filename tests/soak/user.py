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
from pathlib import Path

import taskyard
from taskyard.model.errors import Unavailable
from taskyard.system.home import account_name
from tests.soak import standing, work
from tests.soak.orders import Book, Order, until_answered

_PAUSE_SECONDS = 3.0  # at most, between the orders of one thread
_LARGE_BYTES = 100_000  # a value of this size travels as a file
_KINDS_OF_COMMANDS = ["array", "snapshot", "after", "array", "after", "cancel", "array", "run"]
_KINDS_OF_CALLS = ["map", "submit", "context", "detached", "futures", "resumed", "submit", "context"]


class User:
    def __init__(self, seed):
        self.name, self.seed, self.client = account_name(), seed, taskyard.Client()
        self.enough = threading.Event()
        self.note = Book(self.name).note
        self._numbers = itertools.count()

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
        (project := Path.cwd() / f"project-{self.name}-{thread}").mkdir()
        (project / ".gitignore").write_text("copy-*\n")
        subprocess.run(["git", "init", "--quiet", project], check=True)
        for order in self.orders(thread, _KINDS_OF_COMMANDS):
            if order.kind == "run":
                self._run(order)
                continue
            if order.kind == "snapshot":
                self._run_snapshot(order, project)
                continue
            order.after = earlier and earlier.id if order.kind == "after" else None
            options = order.options() | {"array": range(order.size), "key": order.tag, "after": order.after}
            job = until_answered(self.client.submit, shell=work.script(order), **options)
            order.job = job.id
            self.note(order)
            if order.kind == "cancel":
                time.sleep(order.seconds / 2)
                order.cancelled = True
                until_answered(job.cancel)
            if earlier:
                until_answered(earlier.wait)
            earlier = job

    def _run(self, order):
        done = _command("run", order, "--shell", work.script(order))
        if done.returncode == 0:
            _judge(order, 0, done.stdout.endswith(work.output(order, 0)))

    def _run_snapshot(self, order, project):
        """Edit the project as soon as the job is submitted. Each task copies the file that is edited."""
        (project / "version").write_text(order.tag)
        script = f"cp version copy-{order.tag}-$TASKYARD_INDEX; cd {Path.cwd()}\n{work.script(order)}"
        options = f"--array=0-{order.size - 1}", f"--key={order.tag}", "--snapshot", "--shell", script
        while (done := _command("submit", order, *options, cwd=project)).returncode:
            time.sleep(0.5)
        job = until_answered(self.client.job, id=int(done.stdout))
        (project / "version").write_text("edited")
        order.job = job.id
        self.note(order)
        if until_answered(job.wait) == "succeeded":
            fetched = until_answered(job.fetch, folder=project)  # from the worker that has no shared files
            for number in range(order.size):
                copy = project / f"copy-{order.tag}-{number}"
                found = copy.read_text() if copy.exists() else None
                _judge(order, number, found == order.tag)
                if found != order.tag:
                    order.wrong.append(f"its file has {found!r}, after {fetched} and {until_answered(job.show).tasks}")
                copy.unlink(missing_ok=True)

    def keep(self, kind):
        order = Order(tag=f"{self.name}-{kind}", kind=kind, size=1, rerun="if-dead")
        self.note(order)
        {"service": standing.keep_service, "schedule": standing.keep_schedule}[kind](self.client, order, self.enough)
        self.note(order)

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
                first = self._executor(resume=resume, **order.options())
                _submit_tree(first, rows[: len(rows) // 2 + 1])
                order.first_run = next(iter(first.jobs), None)
                first.shutdown(wait=False)
            with self._executor(resume=resume, **order.options()) as pool:
                futures = _submit_tree(pool, rows)
            yield from (
                (n, each.result()) for n, each in enumerate(futures) if not (each.cancelled() or each.exception())
            )
        elif order.kind == "map":
            with self._executor(**order.options()) as pool:
                yield from enumerate(pool.map(work.call, *zip(*rows, strict=True)))
        else:
            pool = self._executor(detach=True, **order.options())
            pool.map(work.call, *zip(*rows, strict=True))
            order.job = next(iter(pool.jobs), None)
            self.note(order)
            pool.shutdown(wait=False)
            yield from enumerate(self.client.job(order.job).results() if order.job else ())


def _command(name, order, *arguments, cwd=None):
    options = [f"--{option}={value}" for option, value in order.options().items()]
    command = [sys.executable, "-m", "taskyard", name, *options, *arguments]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, cwd=cwd)
    if b"Traceback" in done.stderr:
        order.wrong.append(done.stderr.decode())
    return done


def _submit_tree(pool, rows):
    futures = []
    for number, row in enumerate(rows):
        futures.append(pool.submit(work.call_after, futures[work.parent_of(number)] if number else None, *row))
    return futures


def _judge(order, number, is_right):
    if is_right:
        order.received.append(number)
    else:
        order.wrong.append(f"task {number} gave its user a wrong result")


if __name__ == "__main__":
    os.umask(0)  # tasks inherit it, and those on the shared worker write marks under another account
    user = User(sys.argv[1])
    threads = [threading.Thread(target=each, args=[n]) for n, each in enumerate([user.commands, user.calls] * 2)]
    threads += [threading.Thread(target=user.keep, args=[kind]) for kind in ("service", "schedule")]
    for thread in threads:
        thread.start()
    sys.stdin.read()
    user.enough.set()
    for thread in threads:
        thread.join()
