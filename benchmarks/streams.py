"""The output and input of tasks: large streams, the logs of many failures, and clients that wait for output."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from benchmarks.measuring import Plan, Result, expect, medians, ms, timed, until
from benchmarks.servers import TASKYARD, Server, running
from taskyard.model.api import OutputQuery

_MEGABYTE = 10**6
_SETTLING_SECONDS, _IDLE_SECONDS = 60, 120  # a follower renews its request every two minutes


@contextmanager
def _random_file(plan: Plan, megabytes: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="taskyard-bench-", dir=plan.disk) as folder:
        with (path := Path(folder, "data")).open("wb") as file:
            for _ in range(megabytes):
                file.write(os.urandom(_MEGABYTE))
            os.fsync(file)
        yield path


def _counted(server: Server, script: str, count: int, *arguments: object) -> float:
    """Time a shell script that must print this count. Its `$0` is the `taskyard` command."""
    seconds, printed = timed(["sh", "-c", script, TASKYARD, *map(str, arguments)], server.env)
    expect(int(printed), count, f"the count from `{script}`")
    return seconds


def _ratio(work: str, ours: float, plain: float, target: float) -> Result:
    return Result(work, ours / plain, "at most", target, "x", f"{ms(ours)} and {ms(plain)}")


def large_output(plan: Plan) -> Iterator[Result]:
    """A task that prints a large file, against plain copies of that file."""
    megabytes = plan.size(1000)
    size = megabytes * _MEGABYTE
    with running(plan.disk) as server, _random_file(plan, megabytes) as path:

        def run() -> float:
            server.cli("prune", "--older-than", "0s")
            return _counted(server, '"$0" run -- cat "$1" | wc -c', size, path)

        def write_and_sync() -> float:
            script = 'dd if="$1" of="$1.copy" bs=1M conv=fsync && wc -c < "$1.copy"'
            seconds = _counted(server, script, size, path)
            os.unlink(f"{path}.copy")
            return seconds

        through_run, written = medians(plan.repeats, run, write_and_sync)
        through_logs, read = medians(
            plan.repeats,
            lambda: _counted(server, '"$0" logs last | wc -c', size),
            lambda: _counted(server, 'cat "$1" | wc -c', size, path),
        )
    work = f"{megabytes:,} MB of output"
    yield _ratio(f"{work} through `run`: time over writing and syncing it", through_run, written, 3)
    yield _ratio(f"{work} from `logs`: time over `cat`", through_logs, read, 4)


def large_input(plan: Plan) -> Iterator[Result]:
    """A large file that is piped into `run`, against a plain pipe."""
    megabytes = plan.size(300)
    size = megabytes * _MEGABYTE
    with running(plan.disk) as server, _random_file(plan, megabytes) as path:
        ours, plain = medians(
            plan.repeats,
            lambda: _counted(server, 'cat "$1" | "$0" run -- wc -c', size, path),
            lambda: _counted(server, 'cat "$1" | wc -c', size, path),
        )
    yield _ratio(f"{megabytes:,} MB piped into `run`: time over a plain pipe", ours, plain, 4)


def failed_logs(plan: Plan) -> Iterator[Result]:
    """The logs of an array in which every task has printed a line and failed, with `--failed` and without."""
    count = plan.size(100_000)
    with running(plan.disk) as server:
        job = server.client.submit(["sh", "-c", "echo line; exit 1"], array=range(count))
        job.wait()
        server.expect_counts(job.id, failed=count)
        failed, plain = medians(
            plan.repeats,
            lambda: _counted(server, '"$0" logs last --failed | wc -l', 2 * count),
            lambda: _counted(server, '"$0" logs last | wc -l', count),
        )
    yield _ratio(f"`logs --failed` of {count:,} failed tasks: time over plain `logs`", failed, plain, 2)


def _idle_cost(plan: Plan, who: str, server: Server, clients: list[psutil.Process]) -> Result:
    """Measure the share of a core that the server and these clients use, once they have settled."""
    groups = [server.process()], clients

    def used() -> list[float]:
        return [sum(sum(each.cpu_times()[:2]) for each in group) for group in groups]

    time.sleep(_SETTLING_SECONDS * min(plan.scale, 1))
    before, seconds = used(), _IDLE_SECONDS * min(plan.scale, 1)
    time.sleep(seconds)
    in_server, in_clients = (100 * (after - earlier) / seconds for after, earlier in zip(used(), before, strict=True))
    behind = f"the server {in_server:.2f}%, the clients {in_clients:.2f}%"
    return Result(f"{who}: share of a core", in_server + in_clients, "under", 3, "%", behind)


def _idle_runs(plan: Plan, count: int) -> Result:
    """Measure `run` commands with an open and silent stdin. A fifth of their tasks run, and the others wait."""
    command = [TASKYARD, "run", "--cpus", "0.02", "--", "sleep", "3600"]
    with running(plan.disk) as server, ExitStack() as stack:
        clients: list[subprocess.Popen[bytes]] = []
        for _ in range(count):
            client = subprocess.Popen(
                command, env=server.env, cwd="/", stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
            stack.enter_context(client)
            stack.callback(client.kill)
            clients.append(client)
            until(lambda: len(server.client.jobs()) == len(clients), "a submission")
        result = _idle_cost(plan, f"{count} idle `run` clients", server, [psutil.Process(each.pid) for each in clients])
        expect([each.poll() for each in clients], [None] * count, "the clients' exit statuses")
    return result


def _idle_followers(plan: Plan, count: int) -> Result:
    """Measure threads that each follow a job of their own, and then check that each gets its output."""
    with running(plan.disk) as server, ThreadPoolExecutor(count) as threads:

        def follow(job: int) -> bytes:
            pages = server.client.output(job, OutputQuery(), follow=True)
            return b"".join(piece.data for page in pages for piece in page.pieces)

        outputs = threads.map(follow, [server.client.submit(["echo", "late"], hold=True).id for _ in range(count)])
        try:
            result = _idle_cost(plan, f"{count} idle followers of `Client.output`", server, [psutil.Process()])
        finally:
            server.client.release("all")
        expect(list(outputs), [b"late\n"] * count, "the followers' output")
    return result


def idle_clients(plan: Plan) -> Iterator[Result]:
    """Clients that wait for output which does not come."""
    yield _idle_runs(plan, plan.size(500))
    yield _idle_followers(plan, plan.size(500))
