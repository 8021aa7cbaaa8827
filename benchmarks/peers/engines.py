"""The contestants that are used from Python. Each is given its slots, and a folder of its own.

Each imports its library only when it is set up, since that is part of the time to its first result.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from benchmarks.measuring import WrongOutcome, timed, until
from benchmarks.peers.ways import Calls, Ways, square, succeeds

_RAY_PORT = 6379
_SERVER_ADDRESS, _WORKER_ADDRESS = "10.77.0.1", "10.77.0.2"  # on a link between two namespaces that have no other


def _program(name: str) -> str:
    return str(Path(sys.executable).with_name(name))


@contextmanager
def taskyard(slots: int, folder: str) -> Iterator[Ways]:
    """With a slot for each core, nothing is set up: the first request starts the server and its worker."""
    import taskyard

    def cli(*arguments: str) -> str:
        return timed([_program("taskyard"), *arguments], dict(os.environ))[1]

    def commands(command: list[str], count: int) -> int:
        cli("run", "--array", f"1-{count}", "--", *command)
        return client.wait("last", timeout=0).counts.get("succeeded", 0)

    os.environ["TASKYARD_HOME"] = folder
    client = taskyard.Client()
    with ExitStack() as stack:
        stack.callback(cli, "server", "stop", "--kill")
        if slots != len(os.sched_getaffinity(0)):
            cli("server", "start", "--no-worker")
            worker = stack.enter_context(subprocess.Popen([_program("taskyard"), "worker", "--cpus", str(slots)]))
            stack.callback(worker.terminate)
            until(client.workers, "the worker")
        pool = stack.enter_context(taskyard.Executor(client=client))
        yield Ways(
            commands,
            lambda count: pool.map(square, range(count)),
            lambda number: pool.submit(square, number).result(),
            Calls(pool.submit),
            lines=lambda count, options: cli("run", *options, "--array", f"1-{count}", "--", "echo", "{}"),
        )


@contextmanager
def remote_taskyard(slots: int, folder: str) -> Iterator[Ways]:
    """The worker is in a second network namespace, with a folder of its own, and reaches the server over TLS."""
    import taskyard

    def run(*command: str) -> str:
        return timed(list(command), dict(os.environ))[1].strip()

    program, os.environ["TASKYARD_HOME"] = _program("taskyard"), f"{folder}/server"
    with ExitStack() as stack:
        holder = ["unshare", "-n", "sh", "-c", "echo; exec cat"]  # it keeps the namespace until its stdin closes
        network = stack.enter_context(subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert network.stdout and network.stdout.readline()
        there = "nsenter", "-n", "-t", str(network.pid)
        run("ip", "link", "add", "near", "type", "veth", "peer", "name", "far", "netns", str(network.pid))
        for place, device, address in ((), "near", _SERVER_ADDRESS), (there, "far", _WORKER_ADDRESS):
            run(*place, "ip", "address", "add", f"{address}/24", "dev", device)
            run(*place, "ip", "link", "set", device, "up")
        stack.callback(run, program, "server", "stop", "--kill")
        run(program, "server", "start", "--no-worker", "--listen", f"{_SERVER_ADDRESS}:7477")
        join = run(program, "token", "create", "far", "--role", "worker")
        env = os.environ | {"TASKYARD_HOME": f"{folder}/worker", "TASKYARD_JOIN": join}
        command = [*there, program, "worker", "--shared", "--cpus", str(slots)]
        stack.callback(stack.enter_context(subprocess.Popen(command, env=env)).terminate)
        client = taskyard.Client()
        until(client.workers, "the worker")
        pool = stack.enter_context(taskyard.Executor(client=client))
        yield Ways(calls=Calls(pool.submit, takes_futures=taskyard.__version__ != "0.1.0"))


@contextmanager
def process_pool(slots: int, folder: str) -> Iterator[Ways]:
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(slots) as pool:
        yield Ways(
            lambda command, count: sum(pool.map(succeeds, [command] * count)),
            lambda count: pool.map(square, range(count)),
            lambda number: pool.submit(square, number).result(),
            Calls(pool.submit, takes_futures=False),
        )


@contextmanager
def chunked_pool(slots: int, folder: str) -> Iterator[Ways]:
    """One chunk for each process, which is the best for calls that are all alike."""
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(slots) as pool:
        yield Ways(map=lambda count: pool.map(square, range(count), chunksize=-(-count // slots)))


@contextmanager
def dask(slots: int, folder: str) -> Iterator[Ways]:
    """A process for each core, since the calls hold the GIL. `pure=False` keeps it from merging equal tasks."""
    from distributed import Client

    cores, os.environ["DASK_TEMPORARY_DIRECTORY"] = len(os.sched_getaffinity(0)), folder
    with Client(n_workers=cores, threads_per_worker=slots // cores, host="127.0.0.1", dashboard_address=None) as client:
        yield Ways(
            lambda command, count: sum(client.gather(client.map(partial(succeeds, command), range(count), pure=False))),
            lambda count: client.gather(client.map(square, range(count), pure=False)),
            lambda number: client.submit(square, number, pure=False).result(),
            Calls(partial(client.submit, pure=False)),
        )


@contextmanager
def hyperqueue(slots: int, folder: str) -> Iterator[Ways]:
    """With no output files. Its Python tasks return nothing, so it runs commands only."""
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    def commands(command: list[str], count: int) -> int:
        job = Job()
        for _ in range(count):
            job.program(command, stdout=None, stderr=None)
        return count * client.wait_for_jobs([client.submit(job)], raise_on_error=False)

    with LocalCluster(folder, WorkerConfig(cores=slots)) as cluster:
        client = cluster.client()
        yield Ways(commands=commands)


@contextmanager
def ray(slots: int, folder: str) -> Iterator[Ways]:
    began = time.perf_counter()
    from importlib.metadata import version

    from benchmarks.confined_ray import MAKE_TOKEN, confined_environment

    # Its sockets lie in its home, so that path must be short.
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        confined = confined_environment(home, version("ray"))
        os.environ.clear()
        os.environ.update(confined)
        timed([_program("ray"), *MAKE_TOKEN], confined)
        uncounted_seconds = time.perf_counter() - began
        with _ray_head(slots):
            import ray

            with ray.init(address=f"127.0.0.1:{_RAY_PORT}"):
                remote = cache(ray.remote)
                run, call = remote(succeeds).remote, remote(square).remote
                yield Ways(
                    lambda command, count: sum(ray.get([run(command) for _ in range(count)])),
                    lambda count: ray.get([call(number) for number in range(count)]),
                    lambda number: ray.get(call(number)),
                    Calls(lambda function, *arguments: remote(function).remote(*arguments), ray.get),
                    uncounted_seconds,
                )


@contextmanager
def _ray_head(slots: int) -> Iterator[None]:
    import psutil

    from benchmarks.confined_ray import START_HEAD

    head = psutil.Popen([_program("ray"), *START_HEAD, f"--num-cpus={slots}"])

    def answers() -> bool:
        if head.poll() is not None:
            raise WrongOutcome("Ray ended as it started")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", _RAY_PORT)) == 0

    try:
        until(answers, "Ray to start")
        yield
    finally:
        # `ray stop` goes by name, and would also end any other Ray on this machine.
        with suppress(psutil.NoSuchProcess):
            processes = [head, *head.children(recursive=True)]
            head.terminate()
            psutil.wait_procs([head], timeout=10)
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
