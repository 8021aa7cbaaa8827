"""What counts against --mem, and what `show` says that a task used."""

import os

import pytest

from tests.rig import until
from tests.worker.scenes import UNTIL_GO, last_attempt, python

MIB = 2**20
HOG = "import time; data = b'x' * (200 << 20); time.sleep(999)"
HOGS = {
    "one process": HOG,
    "a daemon": f"import os, time; os.fork() and time.sleep(999); os.setsid(); os.fork() and os._exit(0); {HOG}",
    "four small processes": "import os, time; os.fork(); os.fork(); data = b'x' * (30 << 20); time.sleep(999)",
    "shared memory": "import mmap, time; (m := mmap.mmap(-1, 200 << 20))[::4096] = b'x' * 51200; time.sleep(999)",
}


@pytest.mark.parametrize("code", HOGS.values(), ids=HOGS)
def test_a_task_that_passes_its_limit_is_stopped_and_other_tasks_live(shared, code):
    bystander = shared.submit(shell=UNTIL_GO)
    job = shared.submit(python(code), mem="64M")
    assert job.wait(60) == "failed"
    attempt = last_attempt(job)
    assert attempt.cause == "memory-limit" and attempt.peak_memory > 64 * MIB
    assert "--mem limit of 64M" in shared.cli("show", job).stdout
    (shared.dir / "go").touch()
    assert bystander.wait() == "succeeded"


FORKS = """
children = [os.fork() or (time.sleep(1.5), os._exit(0)) for _ in range(6)]
for child in children: os.waitpid(child, 0)
"""
SHORT_FORKS = "for _ in range(150): os.waitpid(os.fork() or os._exit(0), 0)"
SUBPROCESSES = "for _ in range(300): subprocess.run(['true'])"


@pytest.mark.parametrize("code", [FORKS, SHORT_FORKS, SUBPROCESSES], ids=["forks", "short forks", "subprocesses"])
def test_pages_that_processes_share_count_once(shared, code):
    prelude = "import os, subprocess, time; data = b'x' * (100 << 20); time.sleep(0.3)\n"
    job = shared.submit(python(prelude + code), mem="150M")
    assert job.wait() == "succeeded"
    assert 95 * MIB < last_attempt(job).peak_memory < 150 * MIB


def test_a_child_that_lingers_between_vfork_and_exec_does_not_count_its_parents_memory_again(shared):
    os.mkfifo(shared.dir / "pipe")
    code = """
import os, subprocess
data = b'x' * (100 << 20)
subprocess.Popen('sleep 1.5; : > pipe', shell=True)
os.posix_spawnp('true', ['true'], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, 'pipe', os.O_RDONLY, 0)])
"""
    assert shared.submit(python(code), mem="150M").wait() == "succeeded"


def test_a_file_that_a_task_writes_and_maps_does_not_count(shared):
    code = """
import mmap, os, time
with open('big', 'w+b') as file:
    for _ in range(200): file.write(b'x' * (1 << 20))
    file.flush()
    time.sleep(0.3)
    mapped = mmap.mmap(file.fileno(), 0)
    mapped.find(b'y')
    time.sleep(1)
    print('mapped', flush=True)
    while not os.path.exists('go'): time.sleep(0.01)
os.unlink('big')
"""
    job = shared.submit(python(code), mem="64M")
    until(lambda: job.logs() or job.state == "failed")  # a keeper that passes this on also takes the sample that is due
    (shared.dir / "go").touch()
    assert job.wait() == "succeeded"
    assert last_attempt(job).peak_memory < 64 * MIB


def test_show_has_the_peak_of_a_task_with_no_limit_though_it_was_brief(shared):
    job = shared.submit(python("b'x' * int(150 * 2**20 + len(__name__))"))
    job.wait()
    assert 145 * MIB < last_attempt(job).peak_memory < 180 * MIB


def test_a_small_task_is_not_given_the_size_of_its_keeper(shared):
    job = shared.submit(["sleep", "999"], time="500ms")  # however late its keeper is, it measures before it stops it
    job.wait()
    assert last_attempt(job).peak_memory < 2 * MIB


def test_cpu_time_includes_that_of_daemons(shared):
    burn = "import time\nwhile time.process_time() < 0.4: pass\nopen('go', 'w')\ntime.sleep(999)"
    job = shared.submit(["sh", "-c", f'(setsid "$@" &); {UNTIL_GO}', "sh", *python(burn)])
    job.wait()
    assert 0.4 <= last_attempt(job).cpu_seconds < 2
    shown = shared.json("show", job)["tasks"][0]["attempts"][0]
    assert shown["cpu_seconds"] == last_attempt(job).cpu_seconds
