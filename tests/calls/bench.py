"""A rig, with executors in this process and client programs in others."""

import sqlite3
import subprocess
import sys
import tempfile
import textwrap
from contextlib import closing
from pathlib import Path

import taskyard
from tests.rig import PATIENCE_SECONDS, until


class Bench:
    def __init__(self, rig):
        self.rig, self.client, self.dir = rig, rig.client, rig.dir
        self._executors, self._programs = [], []

    def executor(self, *arguments, **options):
        self._executors.append(taskyard.Executor(*arguments, client=self.client, **options))
        return self._executors[-1]

    def start(self, code):
        """A client program, with its output in a pipe."""
        (self.dir / "script.py").write_text(textwrap.dedent(code))
        command = [sys.executable, "-u", "script.py"]
        self._programs.append(subprocess.Popen(command, env=self.rig.env, stdout=subprocess.PIPE, text=True))
        return self._programs[-1]

    def run(self, code):
        """The lines that a client program prints."""
        program = self.start(code)
        output, _ = program.communicate(timeout=2 * PATIENCE_SECONDS)
        assert program.returncode == 0
        return output.splitlines()

    def go(self):
        (self.dir / "go").touch()

    def started(self, count=1):
        """The runners of the calls of `work.wait_for_go`, once that many have begun."""
        until(lambda: len(self.rig.lines("pids")) >= count, f"{count} calls to start")
        return [int(pid) for pid in self.rig.lines("pids")]

    def job_of(self, future):
        return self.client.job(future.task.partition(".")[0])

    def stored(self):
        """How many rows of arguments and of results, and how many large values, the server has."""
        with tempfile.TemporaryDirectory() as folder:
            self.client.backup(path := Path(folder, "copy"))
            with closing(sqlite3.connect(path)) as db:
                rows = [db.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in ("calls", "results")]
        return *rows, len(list(Path(self.rig.home.path).glob("store/blobs/*")))

    def worker_files(self, folder):
        return list(Path(self.rig.home.path).glob(f"**/w/{folder}/*"))

    def close(self):
        self.go()
        for program in self._programs:
            with program:
                program.kill()
        for executor in self._executors:
            executor.shutdown(cancel_futures=True)


def result(future):
    return future.result(PATIENCE_SECONDS)


def failure(future):
    return future.exception(PATIENCE_SECONDS)


def reasons(future):
    return [reason.code for reason in future.why().reasons]
