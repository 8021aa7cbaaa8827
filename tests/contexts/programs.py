"""Users' programs, each run by a Python of its own in the rig's folder."""

import json
import subprocess
import sys
from textwrap import dedent

from tests.rig import PATIENCE_SECONDS, until

PRELUDE = """
import json, os, sys, time
import taskyard

def note(name, text):
    with open(name, "a") as file:
        print(text, file=file)

def load(name):
    note("loads", os.getpid())
    return {"name": name, "pid": os.getpid(), "worker": os.environ["TASKYARD_WORKER"]}

def field(held, name, *ignored):
    return held[name]

def tell(*values):
    print(json.dumps(values), flush=True)

def pause():
    sys.stdin.readline()
"""


class Program:
    """It passes values to the test with `tell`, and waits for `resume` in `pause`."""

    def __init__(self, rig, source, *arguments, env=None, prelude=PRELUDE):
        path = rig.dir / "program.py"
        if not path.exists() or path.read_text() != prelude + dedent(source):
            path.write_text(prelude + dedent(source))
        self._errors = rig.dir / "program.err"
        with self._errors.open("a") as errors:
            self.process = subprocess.Popen(
                [sys.executable, path, *arguments],
                cwd=rig.dir,
                env=rig.env | (env or {}),
                text=True,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
            )

    def __enter__(self):
        return self

    def __exit__(self, kind, *details):
        with self.process:
            try:
                if kind is None:
                    self.process.stdin.close()
                    assert self.process.wait(PATIENCE_SECONDS) == 0, self.errors
            finally:
                self.process.kill()

    @property
    def errors(self):
        return self._errors.read_text()

    def told(self):
        line = self.process.stdout.readline()
        assert line, self.errors
        return json.loads(line)

    def resume(self):
        print(file=self.process.stdin, flush=True)


def run(rig, source, *arguments, **options):
    with Program(rig, source, *arguments, **options) as program:
        return program.told()


def replicas(rig):
    return sorted((each.worker, each.state) for context in rig.client.contexts() for each in context.replicas)


def await_replicas(rig, *wanted):
    until(lambda: replicas(rig) == list(wanted), f"the replicas {wanted}")
