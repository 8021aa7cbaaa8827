"""The part of `round_trip` that runs in a new network namespace. It prints the seconds of each of the three ways."""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import psutil

import taskyard
from benchmarks.confined_ray import DASHBOARD_PORT, MAKE_TOKEN, START_HEAD, confined_environment
from benchmarks.measuring import WrongOutcome, expect, medians, timed, until
from benchmarks.servers import running

_RAY = str(Path(sys.executable).with_name("ray"))


def square(number: int) -> int:
    return number * number


def _bring_up_loopback() -> None:
    """In a new namespace nothing is up, not even loopback."""
    up = [name for name, interface in psutil.net_if_stats().items() if interface.isup]
    expect(up, [], "Ray was not started, since this is no new network namespace. The interfaces that are up")
    timed(["ip", "link", "set", "lo", "up"], dict(os.environ))


def _confine_ray(home: str) -> None:
    """Through this process's own environment, since it is Ray's driver."""
    confined = confined_environment(home, version("ray"))
    os.environ.clear()
    os.environ.update(confined)


@contextmanager
def _ray_head(log: Path) -> Iterator[None]:
    timed([_RAY, *MAKE_TOKEN], dict(os.environ))
    with log.open("wb") as output:
        head = psutil.Popen([_RAY, *START_HEAD, "--num-cpus=2"], stdout=output, stderr=subprocess.STDOUT)

    def answers() -> bool:
        if head.poll() is not None:
            raise WrongOutcome(f"Ray ended as it started: {log.read_text()}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", DASHBOARD_PORT)) == 0

    try:
        until(answers, "Ray to start")
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            _stop(head, head.children(recursive=True))


def _stop(head: psutil.Process, others: list[psutil.Process]) -> None:
    """`ray stop` goes by name, and would also end any other Ray on this machine."""
    head.terminate()
    psutil.wait_procs([head], timeout=10)
    for process in (head, *others):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _median_seconds(call: Callable[[int], int], count: int) -> float:
    seconds = []
    for number in range(count):
        began = time.perf_counter()
        result = call(number)
        seconds.append(time.perf_counter() - began)
        expect(result, number * number, "the result")
    return statistics.median(seconds)


def main(count: int, repeats: int, disk: Path) -> None:
    _bring_up_loopback()
    # Ray's sockets lie in this folder, so its path must be short.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home, ProcessPoolExecutor(2) as standard:
        _confine_ray(home)
        standard.submit(square, 0).result()  # it forks here, before the others have threads
        with _ray_head(Path(home, "head.log")), running(disk) as server:
            import ray

            with ray.init(address="127.0.0.1:6379"), taskyard.Executor(client=server.client) as pool:
                remote = ray.remote(square)
                ways = (
                    lambda number: pool.submit(square, number).result(),
                    lambda number: ray.get(remote.remote(number)),
                    lambda number: standard.submit(square, number).result(),
                )
                seconds = medians(repeats, *(partial(_median_seconds, way, count) for way in ways))
    print(*seconds)


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
    except WrongOutcome as error:
        sys.exit(str(error))
