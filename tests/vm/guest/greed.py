"""Tasks that take all the CPUs or memory that they can get, and a gauge of what they got."""

import os
import subprocess
import sys
import time
from pathlib import Path

SETTLING_SECONDS, SECONDS = 15, 15


def cpu_seconds(pids):
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(each[11]) + int(each[12]) for each in fields) / os.sysconf("SC_CLK_TCK")


def idle_seconds():
    return int(Path("/proc/stat").read_text().split()[4]) / os.sysconf("SC_CLK_TCK")


def spin(count, name):
    """Run busy loops, each in a session of its own, and list them in a file."""
    loops = [subprocess.Popen(["sh", "-c", "while :; do :; done"], start_new_session=True) for _ in range(int(count))]
    Path(name).write_text(" ".join(str(loop.pid) for loop in loops))
    loops[0].wait()


def share(name):
    """Print how many cores the loops in a file get: of the time that is left for tasks, and of all the time.

    Under emulation, the server and the workers take far more time than on real CPUs.
    """
    while not (Path(name).exists() and (pids := Path(name).read_text().split())):
        time.sleep(0.5)
    time.sleep(SETTLING_SECONDS)
    everyone = [pid for path in Path(name).parent.glob("*.loops") for pid in path.read_text().split()]
    everyone = [pid for pid in everyone if Path(f"/proc/{pid}").exists()]
    began, before, offered = time.monotonic(), cpu_seconds(pids), cpu_seconds(everyone) + idle_seconds()
    time.sleep(SECONDS)
    used, offered = cpu_seconds(pids) - before, cpu_seconds(everyone) + idle_seconds() - offered
    print(os.cpu_count() * used / offered, used / (time.monotonic() - began))


def eat():
    eaten = []
    while True:
        eaten.append(b"x" * 2**22)


if __name__ == "__main__":
    {"spin": spin, "share": share, "eat": eat}[sys.argv[1]](*sys.argv[2:])
