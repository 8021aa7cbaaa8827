"""Run the benchmarks in a child process, and remove all their processes and temporary files however they end.

The benchmarks' own `finally` blocks cannot promise that: servers detach from the terminal, some are frozen on purpose,
and a signal may arrive while one is starting or being stopped.
"""

import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from taskyard.worker.host import tree

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def run_and_clean_up(work: Callable[[Path], int], disk: Path) -> int:
    """Call `work` with a new folder in `disk`. Return its result, or 128 plus the signal that interrupted it."""
    ending = {each for each in _ENDING_SIGNALS if signal.getsignal(each) != signal.SIG_IGN}  # as under nohup
    awaited = ending | {signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)  # for good, so that nothing interrupts the cleaning
    tree.become_subreaper()
    with (
        tempfile.TemporaryDirectory(prefix="bench-", dir=disk) as folder,
        tempfile.TemporaryDirectory(prefix="bench-", dir="/tmp") as temporary,  # a short path, for Ray's sockets
    ):
        sys.stdout.flush()
        if (child := os.fork()) == 0:
            for each in ending:
                signal.signal(each, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.environ["TMPDIR"] = tempfile.tempdir = temporary
            _exit_with(work, Path(folder))
        try:
            return _wait_for(child, awaited)
        finally:
            _kill_descendants()


def _exit_with(work: Callable[[Path], int], folder: Path) -> NoReturn:
    """Do the work in the forked child, which must never return into its parent's code."""
    status = 1
    try:
        status = work(folder)
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _wait_for(child: int, awaited: set[signal.Signals]) -> int:
    """Collect orphans as they end, until the child ends or another signal arrives. Return the exit status."""
    while (number := signal.sigwait(awaited)) == signal.SIGCHLD:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                status = os.waitstatus_to_exitcode(ended[1])
                return status if status >= 0 else 128 - status
    return 128 + number


def _kill_descendants() -> None:
    """Kill this process's children, then those that it inherits from them, and so on.

    A child's id cannot be reused before it has been waited for, so no other process can be hit.
    """
    while children := tree.children(os.getpid()):
        tree.send(children, signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)
