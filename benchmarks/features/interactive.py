"""The commands that a person waits for before typing: `exec` and `run --pty`."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress

from benchmarks.features.ratios import overhead
from benchmarks.measuring import Plan, Result, expect, until
from benchmarks.servers import TASKYARD, Server, running


def _seconds_in_terminal(server: Server) -> float:
    keyboard, screen = os.openpty()
    command, shown = ["setsid", "--ctty", "--wait", TASKYARD, "run", "--pty", "--", "tty"], b""
    began = time.perf_counter()
    with subprocess.Popen(command, env=server.env, cwd="/", stdin=screen, stdout=screen, stderr=screen) as process:
        os.close(screen)
        with suppress(OSError):  # a terminal that has closed gives an error, not an empty read
            while chunk := os.read(keyboard, 4096):
                shown += chunk
    seconds = time.perf_counter() - began
    os.close(keyboard)
    expect((process.returncode, b"/dev/pts/" in shown), (0, True), f"the status and the terminal in {shown!r}")
    return seconds


def interactive(plan: Plan) -> Iterator[Result]:
    """`run --pty` and `exec`, against a plain `run`."""
    with running(plan.disk) as server:
        work = "`run --pty -- tty`: time over `run -- true`"
        yield overhead(plan, work, 1.5, lambda: _seconds_in_terminal(server), server.seconds_to_run)

        job = server.submit(["sleep", "3600"], cpus=0.1, env={"INSIDE": "yes"})
        until(lambda: job.state == "running", "the job to start")

        def execute() -> float:
            seconds, output = server.cli("exec", str(job.id), "--", "printenv", "INSIDE")
            expect(output, "yes\n", "the task's variable")
            return seconds

        yield overhead(plan, "`exec -- printenv`: time over `run -- true`", 1.5, execute, server.seconds_to_run)
