"""What `run` and `wait` say beyond the tasks' own output."""

from tests.rig import until


def test_leftover_processes_are_reported_though_the_task_succeeded(shared):
    assert "succeeded: it left 1 process" in shared.cli("run", "--shell", "sleep 999 &").stderr
    job = shared.submit(shell="test {} != 7 || (sleep 999 &)", array="6-8")
    assert f"{job}.7 succeeded: it left 1 process" in shared.cli("wait", job).stderr
    assert "exit status 3; it left" in shared.cli("run", "--shell", "sleep 999 & exit 3", status=3).stderr


def test_the_worker_on_which_tasks_failed_is_named(yard):
    yard.add_worker("odd", "--cpus", 2)
    job = yard.submit(shell="until test -e go; do sleep 0.05; done; test $TASKYARD_WORKER != odd", array="1-4")
    until(lambda: job.show().counts == {"running": 4})
    (yard.dir / "go").touch()
    assert "2 attempts failed on worker odd" in yard.cli("wait", job, status=1).stderr
