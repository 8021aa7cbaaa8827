"""The processes of one engine: in a network and a folder of their own, and all gone afterwards."""

import os
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.engines.network import own_network
from tests.rig import until

INSTALLED = Path(__file__).parents[2] / ".venv-engines"  # by scripts/engines.sh


class Daemons:
    def __init__(self, folder):
        self.dir = Path(folder)
        self._started = {}

    def start(self, name, command, env=None):
        with open(self.dir / f"{name}.log", "ab") as log:
            self._started[name] = subprocess.Popen(
                command, env=env, cwd=self.dir, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        return self._started[name]

    def until(self, condition, what):
        """Gives up at once if one of them has ended."""

        def met():
            for name, process in self._started.items():
                assert process.poll() is None, f"{name} ended:\n{self.log(name)}"
            return condition()

        return until(met, what, seconds=150)

    def log(self, name):
        return (self.dir / f"{name}.log").read_text(errors="replace")[-3000:]

    def stop(self, name):
        with self._started.pop(name) as process:
            process.kill()

    def close(self):
        """Slurm's step daemons and Ray's jobs leave their parents. But whatever is in this network was started here."""
        until(lambda: not [_kill(process) for process in in_this_network()], "the engine's processes to die")
        for name in list(self._started):
            print(f"--- {name}\n{self.log(name)}")
            self.stop(name)


def in_this_network():
    ours = os.stat("/proc/thread-self/ns/net")
    for process in psutil.process_iter():
        with suppress(OSError):
            if process.pid != os.getpid() and os.path.samestat(os.stat(f"/proc/{process.pid}/ns/net"), ours):
                yield process


def _kill(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()


@contextmanager
def daemons():
    # Sockets lie in the folder, so its path must be short.
    with own_network(), tempfile.TemporaryDirectory(prefix="e", dir="/tmp") as folder:
        made = Daemons(folder)
        try:
            yield made
        finally:
            made.close()
