"""A worker goes on working after a burst of launches, a flood of output, and a store that goes back in time."""

import os
import re
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.rig import TASKYARD, needs, until
from tests.worker.scenes import OWN_MOUNTS, UNTIL_GO, after, last_attempt, output_of, pids_of, survivors


@pytest.mark.slow
def test_hundreds_of_tasks_start_at_once(server):
    supervisor = psutil.Process(server.add_worker("w", "--cpus", 400).pid)
    supervisor.suspend()  # so that the requests for keepers pile up, however quick this machine is
    job = server.submit(["true"], array="1-400")
    journal = server.home.file("workers", "w", "journal")
    until(lambda: os.path.getsize(journal) > 400 * 40, "the agent to note the starts")
    supervisor.resume()
    assert job.wait(60) == "succeeded"
    assert {len(task.attempts) for task in job.show().tasks} == {1}


def test_idle_keepers_give_way_when_the_agent_is_short_of_descriptors(server):
    server.add_worker("w", "--cpus", 20, prefix=after("ulimit -n 60"))
    for limit in (51, 52, 53):  # each submitter needs keepers of its own
        command = [*after(f"ulimit -n {limit}"), *TASKYARD, "run", "--array", "1-20", "--", "sh", "-c", "ulimit -n"]
        done = subprocess.run(command, env=server.env, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
        assert done.stdout.split() == [b"%d" % limit] * 20


@pytest.mark.slow
@pytest.mark.parametrize(("size", "tasks"), [("200M", 1), ("80M", 1), ("200M", 16)])
def test_a_worker_goes_on_after_output_nearly_fills_the_disk_that_it_shares_with_the_server(rig, size, tasks):
    rig.home.create()
    mount = [*OWN_MOUNTS, *after(f"mount -t tmpfs -o size={size},mode=700 x '{rig.home.path}' || exit")]
    needs(subprocess.run([*mount, "true"]).returncode == 0, "root or user namespaces, to mount a small disk")
    script = f"""
        set -e
        taskyard server start
        taskyard config set min_free_disk 48M
        taskyard config set max_memory_percent 100
        taskyard run -- echo kept
        taskyard submit --array 1-{tasks} -- yes
        taskyard wait 2 || taskyard show 2
        echo "free: $(df --output=avail -k "$TASKYARD_HOME" | tail -1)"
        timeout 20 taskyard run -- echo went on
        taskyard prune 2
        echo "free: $(df --output=avail -k "$TASKYARD_HOME" | tail -1)"
        taskyard logs 1
    """
    done = subprocess.run(
        [*mount, "sh", "-c", script], env=rig.env, cwd=rig.dir, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    stopped_at = re.search(r"about to fill the.* disk \(([\d.]+)M left", done.stdout)
    assert float(stopped_at[1]) > 48 and "went on\n" in done.stdout, done.stderr
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "kept"), done.stderr
    before, pruned = map(int, re.findall(r"free: *(\d+)", done.stdout))
    assert pruned > before + 8 * 1024


def restore(rig, copy):
    rig.cli("server", "stop")
    shutil.rmtree(rig.home.store)
    shutil.copytree(copy, rig.home.store)
    rig.start(worker=False)


def test_a_worker_takes_new_tasks_each_time_one_backup_is_restored(yard):
    (backup := yard.dir / "backup").mkdir()
    yard.cli("server", "backup", backup / "taskyard.db")
    for word in ("once", "twice"):
        restore(yard, backup)
        job = yard.submit(["echo", word])
        assert (job.wait(20), job.logs().decode()) == ("succeeded", f"{word}\n")


@pytest.mark.slow
def test_tasks_that_a_restored_store_has_forgotten_are_stopped_and_not_mistaken_for_new_ones(yard):
    yard.cli("server", "stop")
    shutil.copytree(yard.home.store, copy := yard.dir / "copy")
    yard.start(worker=False)
    assert output_of(yard, ["echo", "forgotten"]) == b"forgotten\n"
    yard.submit(shell="echo $$ >> pids; sleep 999")
    forgotten = pids_of(yard)
    restore(yard, copy)
    job = yard.submit(shell=f"echo $$ >> pids; {UNTIL_GO}; echo new")
    pids_of(yard, 2)
    assert survivors(forgotten) == []

    # The journal still has the forgotten results, which a new agent reads.
    psutil.Process(yard.agent_pid(yard.worker().pid)).kill()
    pids_of(yard, 3)
    (yard.dir / "go").touch()
    assert (job.wait(), job.logs(), last_attempt(job).number) == ("succeeded", b"new\n", 2)


@pytest.mark.parametrize("kind", ["before Linux 5.3", "gVisor"])
def test_memory_is_measured_where_proc_has_fewer_fields(kind):
    hidden = {"before Linux 5.3": "Pss_[A-Z]", "gVisor": "Pss_[A-Z]|Rss[A-Z]|VmSwap|SwapPss"}[kind]
    code = f"""
import os, re, subprocess, sys
from taskyard.worker.host import tree
from taskyard.worker.keeper import memory
read = tree.read
tree.read = lambda pid, name: re.sub(rb"(?m)^({hidden}).*\\n", b"", read(pid, name))
FAMILY = '''
import mmap, os, sys
data = b"x" * (80 << 20)
(shared := mmap.mmap(-1, 20 << 20))[::4096] = b"x" * 5120
if all(os.fork() for _ in range(7)):
    print(flush=True)
sys.stdin.read()
'''
with subprocess.Popen([sys.executable, "-S", "-c", FAMILY], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as family:
    family.stdout.readline()
    watch = memory.MemoryWatch(0)
    watch.sample(), watch.sample()
    print(watch.peak_bytes >> 20)
    family.communicate()
"""
    assert 100 <= int(subprocess.check_output([sys.executable, "-c", code])) < 130


def test_an_agent_asks_a_supervisor_of_another_release_to_start_anew():
    """Release 0.1.0 passes no protocol, and starts itself again on status 4."""
    assert subprocess.run([sys.executable, "-m", "taskyard.worker.agent", "{}", "0"]).returncode == 4
