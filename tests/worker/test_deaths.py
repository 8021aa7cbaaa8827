"""`kill -9` of a worker's own processes, and what the next worker makes of the journal."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from taskyard.worker.host import tree
from tests.rig import is_alive, kill, until
from tests.worker.scenes import (
    UNTIL_GO,
    WITH_DAEMON,
    agent_behind,
    attempts,
    keeper_of,
    last_attempt,
    pids_of,
    survivors,
)

# A later attempt succeeds only if nothing is left of the first.
ONCE = f"""
if [ $TASKYARD_ATTEMPT = 1 ]; then echo first; {WITH_DAEMON}; fi
for pid in $(cat pids); do ! grep -qs '^State:.[^Z]' /proc/$pid/status || exit 1; done
"""


def kill_at_once(pids):
    """None of them can react to the death of another."""
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    until(lambda: all(psutil.Process(pid).status() == "stopped" for pid in pids))
    for pid in reversed(pids):  # children first: the kernel wakes a stopped process group that loses its parent
        kill(pid)


def kill_worker(rig, worker):
    kill_at_once([worker.pid, *(child.pid for child in psutil.Process(worker.pid).children())])


def journal_of(rig):
    return Path(rig.home.file("workers", "w", "journal"))


def edit_journal(rig, kind, **changes):
    records = [json.loads(line) for line in journal_of(rig).read_text().splitlines()]
    edited = [record | changes if record["type"] == kind else record for record in records]
    assert edited != records
    journal_of(rig).write_text("".join(json.dumps(record) + "\n" for record in edited))


@pytest.mark.parametrize(
    "victims",
    [
        "keeper",
        "agent",
        "supervisor",
        "agent keeper",
        "supervisor keeper",
        "supervisor agent",
        "supervisor agent keeper",
    ],
)
def test_after_kill_9_no_process_is_left_and_each_task_ends_as_its_rerun_says(server, victims):
    worker = server.add_worker("w", "--cpus", 3)
    jobs, pids, keepers = {}, [], []
    for rerun in ("never", "if-dead", "always"):
        (server.dir / rerun).mkdir()
        jobs[rerun] = server.submit(shell=ONCE, rerun=rerun, cwd=server.dir / rerun)
    for rerun, job in jobs.items():
        task, daemon = map(int, until(lambda rerun=rerun: server.lines(f"{rerun}/pids"))[0].split())
        pids += task, daemon
        keepers.append(keeper_of(task))
        until(job.logs)
    cast = {"supervisor": [worker.pid], "agent": [server.agent_pid(worker.pid)], "keeper": keepers}

    kill_at_once([pid for role in victims.split() for pid in cast[role]])

    if victims != "supervisor agent keeper":  # then nobody is left to do it, until the worker starts again
        until(lambda: not survivors(pids), "the tasks' processes to end")
    if victims in ("supervisor", "supervisor keeper"):
        assert jobs["never"].wait() == "lost"  # the agent's last report
    if "supervisor" in victims:
        server.add_worker("w", "--cpus", 3)
    assert {rerun: (job.wait(), [attempt.state for attempt in attempts(job)]) for rerun, job in jobs.items()} == {
        "never": ("lost", ["lost"]),
        "if-dead": ("succeeded", ["lost", "succeeded"]),
        "always": ("succeeded", ["lost", "succeeded"]),
    }
    assert survivors(pids + keepers) == []
    assert (last_attempt(jobs["never"]).cause, jobs["never"].logs()) == ("died", b"first\n")


def test_the_death_of_one_keeper_leaves_other_tasks_alone(yard):
    bystander = yard.submit(shell=UNTIL_GO, rerun="never")
    job = yard.submit(shell=WITH_DAEMON, rerun="never")
    kill(keeper_of(pids_of(yard)[0]))
    assert job.wait() == "lost"
    assert survivors(pids_of(yard)) == []
    (yard.dir / "go").touch()
    assert bystander.wait() == "succeeded"


def test_a_keeper_that_dies_idle_costs_no_task(yard):
    first = yard.submit(shell="echo $PPID")
    first.wait()
    with agent_behind(yard):
        kill(int(first.logs()))
        job = yard.submit(["true"], array="1-4", rerun="never")
    assert job.wait() == "succeeded"


@pytest.mark.parametrize("rerun", ["if-dead", "always"])
def test_a_task_that_always_kills_its_keeper_runs_again_three_times(yard, rerun):
    job = yard.submit(shell="echo $$ >> pids; kill -KILL $PPID; sleep 999", rerun=rerun)
    assert job.wait() == "lost"
    assert (len(attempts(job)), len(yard.lines("pids"))) == (4, 4)
    assert survivors(map(int, yard.lines("pids"))) == []


def test_a_task_that_ends_while_the_agent_hangs_keeps_its_result_when_the_agent_dies(yard):
    job = yard.submit(shell=f"echo $$ >> pids; {UNTIL_GO}; echo done")
    (pid,) = pids_of(yard)
    agent = yard.agent_pid(yard.worker().pid)
    os.kill(agent, signal.SIGSTOP)
    (yard.dir / "go").touch()
    until(lambda: not psutil.pid_exists(pid))
    kill(agent)
    assert (job.wait(), len(attempts(job)), job.logs()) == ("succeeded", 1, b"done\n")


def test_of_a_killed_workers_backlog_only_the_tasks_that_began_are_lost(server):
    server.client.config({"backlog.metric": "length"})  # sized in time, it is empty on a busy machine
    worker = server.add_worker("w", "--cpus", 1)
    agent = server.agent_pid(worker.pid)
    # With the agent stopped, the backlog cannot be handed back when the server sees it stall.
    script = f"echo {{}} >> began; [ {{}} != 300 ] || {{ kill -STOP {agent}; sleep 999; }}"
    job = server.submit(shell=script, array="1-400", rerun="never")
    until(lambda: psutil.Process(agent).status() == "stopped")
    until(lambda: (held := server.worker()).running + held.backlog > 1, "a backlog")
    kill_worker(server, worker)
    server.add_worker("w", "--cpus", 1)
    job.wait()
    assert job.show().counts == {"succeeded": 399, "lost": 1}
    assert sorted(map(int, server.lines("began"))) == list(range(1, 401))


def test_after_a_reboot_an_attempt_that_the_journal_lacks_is_dead_and_not_unstarted(server):
    worker = server.add_worker("w", "--cpus", 2)
    jobs = [server.submit(shell="echo $$ >> pids; [ -e go ] || exec sleep 999", rerun=r) for r in ("never", "if-dead")]
    pids = pids_of(server, 1) + pids_of(server, 2)
    kill_worker(server, worker)
    for pid in pids:
        kill(pid)
    journal_of(server).write_text(journal_of(server).read_text().partition("\n")[0] + "\n")  # appends are not synced
    edit_journal(server, "journal", boot_id="an earlier boot")
    (server.dir / "go").touch()
    server.add_worker("w", "--cpus", 2)
    assert [(job.wait(), len(attempts(job))) for job in jobs] == [("lost", 1), ("succeeded", 2)]


@pytest.mark.parametrize(
    ("same_boot", "same_start", "killed"), [(True, False, False), (False, True, False), (True, True, True)]
)
def test_a_pid_in_the_journal_is_signalled_only_if_boot_and_start_time_match(server, same_boot, same_start, killed):
    worker = server.add_worker("w")
    job = server.submit(shell="echo $$ >> pids; exec sleep 999", rerun="never")
    (pid,) = pids_of(server)
    kill_worker(server, worker)
    kill(pid)
    with subprocess.Popen(["sleep", "999"], env=server.env) as other:
        try:
            edit_journal(server, "start", pid=other.pid, start_ticks=tree.start_ticks(other.pid) - (not same_start))
            if not same_boot:
                edit_journal(server, "journal", boot_id="an earlier boot")
            server.add_worker("w")
            assert job.wait() == "lost"
            assert is_alive(other.pid) != killed
        finally:
            other.kill()
    assert last_attempt(job).detail == ("its worker died" if same_boot else "its host was restarted")


def test_the_rest_of_a_journal_with_a_torn_end_is_read(server):
    worker = server.add_worker("w", "--cpus", 2)
    ends = server.submit(shell=f"{UNTIL_GO}; echo result", rerun="never")
    dies = server.submit(shell=WITH_DAEMON, rerun="never")
    pids = pids_of(server)
    server.wait_for(ends, "running")
    kill(server.server_pid)
    (server.dir / "go").touch()
    until(lambda: '"type":"end"' in journal_of(server).read_text())
    kill_worker(server, worker)
    with journal_of(server).open("ab") as journal:
        journal.write(b'{"type":"end","end":[[2,0],"exi\xc3')
    server.start(worker=False)
    server.add_worker("w", "--cpus", 2)
    assert (ends.wait(), ends.logs(), dies.wait(), survivors(pids)) == ("succeeded", b"result\n", "lost", [])


def test_a_worker_whose_folder_is_deleted_ends_its_tasks_and_leaves(server):
    worker = server.add_worker("w")
    server.submit(shell=WITH_DAEMON)
    pids = pids_of(server)
    journal_of(server).parent.rename(server.dir / "moved")
    worker.wait()
    assert survivors(pids) == []


def test_a_worker_whose_folder_is_deleted_does_not_start_agents_for_ever(server):
    worker = server.add_worker("w")
    os.kill(agent := server.agent_pid(worker.pid), signal.SIGSTOP)
    journal_of(server).parent.rename(server.dir / "moved")
    kill(agent)
    assert worker.wait() == 1
    assert "was deleted" in server.logs()
