"""Run mixed work on real servers and workers while breaking them, and then check the promises. Needs root."""

import argparse
import multiprocessing
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from taskyard.model.units import format_duration, parse_duration
from tests.machines import need_machines
from tests.soak.run import Soak

STORES = ("sqlite", "postgresql")
_MOST_SHOWN = 20
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _end_early(*_):
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # or another would cut the clearing up short
    raise KeyboardInterrupt


def soak(store, seed, seconds):
    for number in _STOP_SIGNALS:
        signal.signal(number, _end_early)
    folder = Path(tempfile.mkdtemp(prefix=f"taskyard-soak-{store}-"))
    run = Soak(store, seed, seconds, folder)
    try:
        run.run()
    except BaseException as error:
        run.problems.append(f"the run ended early: {error!r}")
        raise
    finally:
        verdict = f"{len(run.problems)} problems. All are in {folder}, with the logs" if run.problems else "passed"
        lines = [*run.report, *(f"PROBLEM {problem}" for problem in run.problems[:_MOST_SHOWN])]
        print(f"{store}, seed {seed}, {format_duration(seconds)}: {verdict}", *lines, sep="\n  ", flush=True)
        (folder / "problems").write_text("\n".join(run.problems))
    if run.problems:
        sys.exit(1)
    shutil.rmtree(folder)


def main():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    parser.add_argument("--length", type=parse_duration, default="30m", help="such as 90s; 30m by default")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="picks the work and the faults")
    parser.add_argument("--store", choices=STORES, help="by default both, side by side")
    given = parser.parse_args()
    try:
        need_machines()
    except (pytest.skip.Exception, pytest.fail.Exception) as error:
        parser.error(f"it {error}")
    print(f"Soaking for {format_duration(given.length)}, with seed {given.seed}", flush=True)
    fork = multiprocessing.get_context("fork")
    stores = [given.store] if given.store else STORES
    runs = [fork.Process(target=soak, args=(store, given.seed, given.length)) for store in stores]
    for run in runs:
        run.start()
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: [run.terminate() for run in runs])
    for run in runs:
        run.join()
    sys.exit(any(run.exitcode for run in runs))


if __name__ == "__main__":
    main()
