from contextlib import suppress

import psutil

from tests.rig import kill, until


def test_cancel_takes_tasks_ranges_and_all_that_waits(yard):
    running = yard.submit(["sleep", 999], cpus=2)
    yard.wait_for(running, "running")
    array, _, _ = (yard.submit(["true"], array="1-3", hold=hold) for hold in (False, False, True))
    assert yard.json("cancel", "2.2")["changed"] == 1
    assert [task.state for task in array.show().tasks] == ["waiting", "cancelled", "waiting"]
    assert [job["id"] for job in yard.json("cancel", "--waiting", "--dry-run")] == [2, 3, 4]
    assert yard.json("cancel", "--waiting")["changed"] == 8
    assert running.state == "running"
    assert "cancelled 1 task" in yard.cli("cancel", "1-4").stderr
    assert running.wait() == "cancelled"
    assert "nothing to cancel" in yard.cli("cancel", "last").stderr


def test_a_signal_reaches_a_running_task(yard):
    job = yard.submit(shell="trap 'echo got it; exit' USR1; echo up; while :; do sleep 0.05; done")
    until(job.logs)
    yard.cli("signal", job, "-usr1")
    job.wait()
    assert job.logs() == b"up\ngot it\n"


def test_retry_runs_what_failed_and_what_was_skipped_for_it(yard):
    first = yard.submit(shell="echo {} >> ran; test {} = 1 -o -e mended", array="1-2")
    second = yard.submit(["true"], after=first)
    assert second.wait() == "skipped"
    yard.cli("retry", first, "--wait", status=1)
    (yard.dir / "mended").touch()
    yard.cli("retry", first, "--wait", "--time", "1h", "--mem", "1G")
    assert second.wait() == "succeeded"
    assert sorted(yard.lines("ran")) == ["1", "2", "2", "2"]
    assert "nothing to retry" in yard.cli("retry", first).stderr


def test_held_work_can_be_changed_and_released(yard):
    job = yard.submit(["printenv", "TASKYARD_CPUS"], cpus=64)
    assert yard.json("hold", job)["counts"] == {"held": 1}
    yard.cli("update", job, "--cpus", 2, "--priority", "high", "--time", "1h")
    assert yard.json("show", job)["asks"].items() >= {"cpus": 2, "priority": 100, "time": 3600}.items()
    assert job.state == "held"
    yard.cli("release", job)
    assert (job.wait(), job.logs()) == ("succeeded", b"2\n")
    assert "taskyard retry" in yard.cli("update", job, "--cpus", 1, status=1).stderr


def test_prune_deletes_only_what_finished_long_enough_ago(yard):
    yard.submit(["echo", "a"]).wait()
    yard.submit(["true"], hold=True)
    assert yard.json("prune", "--older-than", "1d") == {"jobs": 0}
    assert yard.json("prune", "--older-than", "0s")["jobs"] == 1
    assert [job["id"] for job in yard.json("ls", "--all")] == [2]
    assert "pruned" in yard.cli("show", 1).stdout
    assert "pruned" in yard.cli("logs", 1, status=1).stderr


def test_a_drained_worker_takes_nothing_until_it_is_resumed(yard):
    assert yard.json("drain", "w")["state"] == "drained"
    job = yard.submit(["true"])
    assert "drained" in yard.cli("workers").stdout
    assert "drained" in yard.cli("why", job).stdout
    yard.cli("resume", "w")
    assert job.wait() == "succeeded"


def test_only_a_worker_that_is_gone_can_be_forgotten(yard):
    yard.cli("forget", "w", status=1)
    yard.client.config(unreachable_after="1s")
    supervisor = yard.worker().pid
    agent = yard.agent_pid(supervisor)
    psutil.Process(agent).suspend()  # or it would take its leave
    kill(supervisor)
    with suppress(ProcessLookupError):
        kill(agent)
    until(lambda: yard.worker().state == "unreachable")
    yard.cli("forget", "w")
    assert yard.json("workers") == []


def test_settings_are_changed_kept_and_restored(rig):
    rig.start(worker=False)
    rig.cli("config", "set", "kill_grace", "1m")
    rig.cli("config", "set", "exclude_workers", "a,b")
    rig.cli("server", "restart")
    assert rig.cli("config", "get", "kill_grace").stdout == "1m\n"
    assert rig.cli("config", "--json", "get", "exclude_workers").stdout == '["a", "b"]\n'
    assert ["kill_grace", "1m", "10s"] in [line.split() for line in rig.cli("config").stdout.splitlines()]
    rig.cli("config", "unset", "kill_grace")
    assert rig.json("config")["kill_grace"] == "10s"
