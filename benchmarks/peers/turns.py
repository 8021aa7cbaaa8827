"""Starts contestants, and lets them take turns."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measuring import Plan, WrongOutcome

ROOT = Path(__file__).parent.parent.parent
_LONG_SECONDS, _FEWEST_TURNS = 30.0, 3
Ask = Callable[[str, int], float]


def _in_a_new_network() -> list[str]:
    """Several peers listen on all addresses, and Ray speaks to the outside."""
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    if not (shutil.which("unshare") and shutil.which("ip")):
        raise WrongOutcome("nothing was started: peers need a network namespace. Install util-linux and iproute2.")
    if (tried := subprocess.run([*unshare, "true"], capture_output=True, text=True)).returncode:
        raise WrongOutcome(
            f"nothing was started: no network namespace could be made ({tried.stderr.strip()})."
            " Run this as root, or allow user namespaces."
        )
    return unshare


@contextmanager
def contestant(name: str, slots: int, plan: Plan, source: str = "") -> Iterator[Ask]:
    """Yield a function that has it do so much of a work, and returns the seconds.

    `source` is a folder that holds another release of Taskyard, to use in place of the installed one.
    """
    with tempfile.TemporaryDirectory(prefix="bench-", dir=plan.disk) as folder, tempfile.TemporaryFile() as log:
        command = [*_in_a_new_network(), sys.executable, "-m", "benchmarks.peers.driver", name, str(slots), folder]
        modules = f"{source}:{ROOT}" if source else str(ROOT)
        env = os.environ | {"PATH": f"{os.environ['PATH']}:{sys.prefix}/peers/usr/bin", "PYTHONPATH": modules}
        pipe = subprocess.PIPE
        with subprocess.Popen(command, cwd="/", env=env, stdin=pipe, stdout=pipe, stderr=log, bufsize=0) as driver:

            def ask(work: str, count: int) -> float:
                assert driver.stdin and driver.stdout
                driver.stdin.write(f"{work} {count}\n".encode())
                if answer := driver.stdout.readline():
                    return float(answer)
                driver.wait()
                log.seek(0)
                raise WrongOutcome(f"{name}: {log.read().decode(errors='replace')[-500:]}")

            yield ask


def take_turns(repeats: int, samplers: Mapping[str, Callable[[], float]]) -> dict[str, list[float]]:
    """Each round begins with the next contestant. One that is slow stops early, but has at least three turns."""
    names = list(samplers)
    samples: dict[str, list[float]] = {name: [] for name in names}
    spent = dict.fromkeys(names, 0.0)
    for turn in range(repeats * len(names)):
        name = names[(turn + turn // len(names)) % len(names)]
        if spent[name] < _LONG_SECONDS or len(samples[name]) < _FEWEST_TURNS or name == names[0]:
            began = time.monotonic()
            samples[name].append(samplers[name]())
            spent[name] += time.monotonic() - began
    return samples
