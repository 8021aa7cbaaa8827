"""An attempt ends with its whole process tree, and its cause is kept apart from its exit status."""

import os
import signal

import pytest

from tests.rig import is_alive, until
from tests.worker.scenes import UNTIL_GO, WITH_DAEMON, after, keeper_of, last_attempt, output_of, pids_of, survivors

DEAF = 'trap "" TERM; echo $$ >> pids; sleep 999'


def test_cancel_leaves_no_process(shared):
    job = shared.submit(shell=WITH_DAEMON)
    pids = pids_of(shared)
    assert survivors(pids) == pids
    job.cancel()
    assert job.wait() == "cancelled"
    assert survivors(pids) == []


def test_a_time_limit_leaves_no_process_and_is_named(shared):
    job = shared.submit(shell=WITH_DAEMON, time="1.5s")
    assert job.wait() == "timed-out"
    assert survivors(pids_of(shared)) == []
    attempt = last_attempt(job)
    assert attempt.signal == "SIGTERM" and "--time" in attempt.detail
    assert attempt.ended_at - attempt.started_at >= 1.5


@pytest.mark.parametrize("start", ["", "setsid", "env -i setsid", "nohup"])
def test_what_a_successful_task_leaves_running_ends_with_it(shared, start):
    assert not is_alive(int(output_of(shared, shell=f"({start} sleep 999 & echo $!)")))


def test_room_is_given_away_only_when_the_last_daemon_has_ended(yard):
    yard.client.config(kill_grace="1s")
    first = yard.submit(shell=f"setsid sh -c '{DEAF}' & until [ -s pids ]; do sleep 0.05; done", cpus=2)
    second = yard.submit(shell="test -s pids && ! kill -0 $(cat pids)", cpus=2)
    assert (first.wait(), second.wait()) == ("succeeded", "succeeded")


def test_a_task_that_ignores_term_is_killed_after_the_grace_period(yard):
    yard.client.config(kill_grace="500ms")
    job = yard.submit(shell=DEAF)
    pids = pids_of(yard)
    job.cancel()
    assert job.wait() == "cancelled"
    assert (last_attempt(job).signal, survivors(pids)) == ("SIGKILL", [])


def test_a_child_gets_the_whole_grace_period_though_its_shell_exits_on_term(shared):
    child = 'trap "sleep 3 && echo cleaned; exit" TERM; echo $$ >> pids; while :; do sleep 0.05; done'
    job = shared.submit(shell=f"sh -c '{child}' & wait")
    pids_of(shared)
    job.cancel()
    assert job.wait() == "cancelled"
    assert job.logs() == b"cleaned\n"


@pytest.mark.parametrize(("time", "state"), [("1.5s", "timed-out"), (None, "cancelled")])
def test_a_task_that_exits_0_on_term_has_not_succeeded(shared, time, state):
    job = shared.submit(shell='trap "exit 0" TERM; echo $$ >> pids; while :; do sleep 0.05; done', time=time)
    dependent = shared.submit(["true"], after=job)
    pids_of(shared)
    if not time:
        job.cancel()
    assert (job.wait(), last_attempt(job).exit_code, dependent.wait()) == (state, 0, "skipped")


def test_a_stopped_task_is_woken_to_hear_term(shared):
    job = shared.submit(shell='trap "echo heard; exit" TERM; echo $$ >> pids; while :; do sleep 0.05; done')
    (pid,) = pids_of(shared)
    shared.wait_for(job, "running")
    job.signal("STOP")
    until(lambda: any(p.pid == pid and p.status() in ("stopped", "disk-sleep") for p in shared.processes()))
    job.cancel()
    job.wait()
    assert job.logs() == b"heard\n"


def test_a_signal_reaches_the_task_which_may_live_on(shared):
    job = shared.submit(shell=f'trap "touch go" USR1; echo $$ >> pids; {UNTIL_GO}; true')
    pids_of(shared)
    shared.wait_for(job, "running")
    shared.cli("signal", job, "USR1")
    assert job.wait() == "succeeded"


@pytest.mark.parametrize(("script", "name"), [("kill -SEGV $$", "SIGSEGV"), ("kill -KILL 0", "SIGKILL")])
def test_a_fatal_signal_is_named_and_other_tasks_live(shared, script, name):
    bystander = shared.submit(shell=UNTIL_GO)
    shared.wait_for(bystander, "running")
    job = shared.submit(shell=f"ulimit -c 0; {script}")
    assert job.wait() == "failed"
    assert last_attempt(job).exit_code == 128 + signal.Signals[name]
    assert name in shared.cli("show", job).stdout
    (shared.dir / "go").touch()
    assert bystander.wait() == "succeeded"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP], ids=lambda number: number.name)
def test_a_worker_that_is_told_to_stop_ends_its_tasks_reports_them_and_leaves(server, number):
    worker = server.add_worker("w", prefix=["env", "--default-signal"])
    job = server.submit(shell=WITH_DAEMON)
    pids = pids_of(server)
    worker.send_signal(number)
    assert worker.wait() == 0
    assert (survivors(pids), server.client.workers(), job.state) == ([], [], "waiting")
    assert last_attempt(job).detail == "its worker was stopped"
    until(lambda: [process.pid for process in server.processes()] == [server.server_pid], "its keepers to go")


def test_a_second_ctrl_c_cuts_the_grace_period_short_and_the_task_is_still_reported(server):
    server.client.config(kill_grace="1h")
    worker = server.add_worker("w")
    job = server.submit(shell=DEAF, rerun="never")
    pids = pids_of(server)
    worker.send_signal(signal.SIGINT)
    until(lambda: server.worker().state == "draining")
    assert survivors(pids) == pids
    worker.send_signal(signal.SIGINT)
    assert (worker.wait(), job.state, survivors(pids)) == (0, "lost", [])


def test_on_usr1_a_worker_finishes_what_runs_starts_nothing_and_leaves(server):
    worker = server.add_worker("w", "--cpus", 1)
    job = server.submit(shell=f"echo $$ >> pids; {UNTIL_GO}; echo done", array="1-3")
    pids_of(server)
    worker.send_signal(signal.SIGUSR1)
    until(lambda: server.worker().state == "draining")
    (server.dir / "go").touch()
    assert worker.wait() == 0
    assert (job.show().counts, job.logs()) == ({"succeeded": 1, "waiting": 2}, b"done\n")


def test_a_worker_under_nohup_outlives_its_terminal(server):
    worker = server.add_worker("w", prefix=after('trap "" HUP'))
    worker.send_signal(signal.SIGHUP)
    assert output_of(server, ["echo", "here"]) == b"here\n"
    assert server.worker().state == "ready"


def test_a_worker_spares_the_processes_that_its_starter_left_it(server):
    orphan = f"(sleep 999 & echo $! >> others; {UNTIL_GO}) & echo $! > parent"
    worker = server.add_worker("w", prefix=after(f"setsid sleep 999 & echo $! >> others; {orphan}"))
    (server.dir / "go").touch()
    until(lambda: not is_alive(int(server.lines("parent")[0])))
    assert server.submit(shell="kill -KILL $PPID; sleep 999", rerun="never").wait() == "lost"
    worker.terminate()
    worker.wait()
    assert len(survivors(map(int, server.lines("others")))) == 2


def test_a_task_that_exits_0_on_a_term_for_every_process_has_not_succeeded(yard):
    """The agent gets none here, as when it is the last to hear."""
    job = yard.submit(shell='trap "exit 0" TERM; echo $$ >> pids; sleep 999 & wait', rerun="never")
    dependent = yard.submit(["true"], after=job)
    (task,) = pids_of(yard)
    keeper = keeper_of(task)
    os.kill(keeper, signal.SIGSTOP)
    for pid in (task, keeper):
        os.kill(pid, signal.SIGTERM)
    until(lambda: not is_alive(task))
    os.kill(keeper, signal.SIGCONT)
    assert (job.wait(), last_attempt(job).exit_code, dependent.wait()) == ("lost", 0, "skipped")
    os.kill(keeper, signal.SIGTERM)
    assert output_of(yard, shell="sleep 0.1; echo $PPID") == b"%d\n" % keeper


def test_ctrl_z_leaves_a_worker_running_and_its_tasks_can_still_be_suspended(server):
    worker = server.add_worker("w", process_group=0)
    worker.send_signal(signal.SIGTSTP)
    until(lambda: "cannot be suspended" in server.logs())
    ignored = output_of(server, ["grep", "^SigIgn", "/proc/self/status"]).split()[1]
    # Not the C library's own two signals, which `make` leaves ignored and no program may set.
    assert [number for number in signal.valid_signals() if int(ignored, 16) >> (number - 1) & 1] == []
